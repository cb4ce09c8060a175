"""The ego's kinematic bicycle model, with first-order actuator lags and a friction limit."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from falsifier.loop.protocols import Command
from falsifier.world.state import Bodies, Ego, WorldState

GRAVITY = 9.81
EGO_LENGTH, EGO_WIDTH, EGO_HEIGHT = 4.358, 1.815, 1.577
WHEELBASE = 2.67
BRAKE_LAG = 0.15  # seconds: the time constant with which acceleration follows its command
STEERING_LAG = 0.1
MAX_ACCELERATION = 3.0
MAX_STEERING = 0.6

_SUBSTEPS = 4


class Physics(Protocol):
    """Moves one batch of episodes. It is built from their first state and the length of a step."""

    def advance_step(
        self, state: WorldState, command: Command, scripted: Bodies
    ) -> tuple[Ego, Bodies, np.ndarray | None]:
        """The ego and the actors one step on, given where the actors' scripts would put them.

        Last comes which actors the ego touched, (B, A) bool, or None to leave that to their boxes.
        """

    def select_episodes(self, rows: np.ndarray) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class KinematicPhysics:
    """From speed v, full braking at a = friction * g stops in v^2 / 2a + v lag - a lag^2 / 2."""

    first: WorldState
    step_seconds: float

    def advance_step(self, state: WorldState, command: Command, scripted: Bodies) -> tuple[Ego, Bodies, None]:
        ego, dt = state.ego, self.step_seconds / _SUBSTEPS
        x, y, heading, speed, push, steering = ego.x, ego.y, ego.heading, ego.speed, ego.acceleration, ego.steering
        grip = state.road.friction * GRAVITY
        target = np.clip(command.acceleration, -grip, np.minimum(grip, MAX_ACCELERATION))
        target_angle = np.clip(command.steering, -MAX_STEERING, MAX_STEERING)
        brake_decay, steering_decay = np.exp(-dt / BRAKE_LAG), np.exp(-dt / STEERING_LAG)
        for _ in range(_SUBSTEPS):
            mean_push = target + (push - target) * (1 - brake_decay) * BRAKE_LAG / dt
            push, steering = (
                target + (push - target) * brake_decay,
                target_angle + (steering - target_angle) * steering_decay,
            )
            after = np.maximum(speed + mean_push * dt, 0)
            mean_speed, speed = (speed + after) / 2, after
            # The friction circle: what braking leaves of the grip bounds the sideways acceleration.
            limit = np.sqrt(np.maximum(grip**2 - mean_push**2, 0)) / np.maximum(mean_speed, 1e-3)
            yaw_rate = np.minimum(np.maximum(mean_speed * np.tan(steering) / WHEELBASE, -limit), limit)
            course = heading + yaw_rate * dt / 2
            x, y = x + mean_speed * dt * np.cos(course), y + mean_speed * dt * np.sin(course)
            heading = heading + yaw_rate * dt
        return (
            Ego(x, y, heading, speed, np.where((speed > 0) | (push > 0), push, 0), yaw_rate, steering),
            scripted,
            None,
        )

    def select_episodes(self, rows: np.ndarray) -> None:
        """Do nothing: all per-episode data is in the `WorldState`."""

    def close(self) -> None:
        """Do nothing: there are no resources to release."""
