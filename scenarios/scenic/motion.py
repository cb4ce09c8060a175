"""How Scenic's objects move: vehicles on the driving dynamics, and the rest in straight lines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from falsifier.loop.protocols import Command
from falsifier.scenarios.driving.dynamics import GRAVITY, MAX_STEERING, WHEELBASE, KinematicPhysics
from falsifier.scenarios.scenic.routes import Route
from falsifier.world.state import Ego, WorldState

QUARTER_TURN = math.pi / 2
"""Scenic's headings are from +y and ours from +x, so ours are larger by this."""

_FULL_THROTTLE, FULL_BRAKE = 5.6, 8.0  # m/s^2 commanded, before the engine and friction limits
_DAMPING, _BEND_SECONDS = 0.75, 0.2


@dataclass(slots=True)
class PathError:
    """The last path error of a steering controller. All values are positive to the left."""

    offset: float
    drift: float | None
    turning: float  # the vehicle's sideways acceleration
    bend: float  # the sideways acceleration that the line calls for
    age: int = 0  # in steps


@dataclass(slots=True, eq=False)
class Body:
    """An object's motion, in our axes, and the controls that its behaviour has set."""

    x: float
    y: float
    heading: float
    steers: bool
    walks: bool
    speed: float = 0.0  # negative in reverse
    slip: float = 0.0  # from the heading to the direction of motion, for what neither steers nor walks
    acceleration: float = 0.0
    yaw_rate: float = 0.0
    steering: float = 0.0
    travelled: float = 0.0
    throttle: float = 0.0
    brake: float = 0.0
    steer: float = 0.0  # as Scenic has it: from -1, full left, to 1
    handbrake: bool = False
    reverse: bool = False
    easing: float = 0.0  # m/s^2 of braking that a speed controller asked for, in this step alone
    moved: bool = False  # since Scenic was last told where it is
    jumped: bool = False  # an action set its position or velocity directly
    route: Route | None = None  # if we drive it
    cruise: float = 0.0
    path_error: PathError | None = None
    reported: tuple[Any, Any, float] = (None, None, 0.0)  # the position, velocity and heading that Scenic last got

    def set_position(self, x: float, y: float) -> None:
        self.x, self.y, self.moved, self.jumped = x, y, True, True

    def set_heading(self, scenic_heading: float) -> None:
        """Turn to a heading. Only a vehicle's velocity turns with it."""
        self.slip += 0.0 if self.steers else self.heading - scenic_heading - QUARTER_TURN
        self.heading, self.moved = scenic_heading + QUARTER_TURN, True

    def set_velocity(self, x_speed: float, y_speed: float) -> None:
        """Wheels keep the part of a velocity that is along them, and a walker turns to face it."""
        speed, slip = math.hypot(x_speed, y_speed), math.atan2(y_speed, x_speed) - self.heading
        self.speed, self.moved, self.jumped = speed * math.cos(slip) if self.steers else speed, True, True
        if self.walks:
            self.heading, self.slip = self.heading + (slip if speed else 0.0), 0.0
        elif not self.steers:
            self.slip = slip

    @property
    def backwards(self) -> bool:
        return self.speed < 0 or (self.speed == 0 and self.reverse)

    def set_controls(self, acceleration: float, wheel_angle: float) -> None:
        """Set the pedals and the steering to those that ask for `acceleration` (m/s^2) and `wheel_angle` (rad)."""
        self.throttle = min(max(acceleration / _FULL_THROTTLE, 0.0), 1.0)
        self.brake = min(max(-acceleration / FULL_BRAKE, 0.0), 1.0)
        self.steer = min(max(-wheel_angle / MAX_STEERING, -1.0), 1.0)

    def compute_command(self) -> tuple[float, float]:
        """The acceleration along its motion, and the angle of its wheels."""
        if self.route:
            return self.route.compute_controls(self.x, self.y, self.heading, self.speed, self.cruise)
        braking = FULL_BRAKE * max(self.brake, self.handbrake) or self.easing
        drive = _FULL_THROTTLE * self.throttle * (1 if self.reverse == self.backwards else -1)
        return -braking if braking else drive, -MAX_STEERING * self.steer


def advance_bodies(bodies: Sequence[Body], rows: Sequence[int], state: WorldState, seconds: float) -> None:
    """One step for bodies of the episodes `rows`. A vehicle in reverse is one that has been turned round."""
    driven = []
    for body, row in zip(bodies, rows, strict=True):
        acceleration, angle = body.compute_command() if body.steers else (0.0, 0.0)
        body.easing = 0.0
        if body.steers and (body.speed or acceleration > 0 or body.yaw_rate):
            sign = -1.0 if body.backwards else 1.0
            motion = (body.heading + math.pi * (sign < 0), abs(body.speed), body.acceleration, 0, sign * body.steering)
            driven.append((body, row, (body.x, body.y, *motion, acceleration, sign * angle, sign)))
        elif body.speed or body.yaw_rate:
            body.x += body.speed * seconds * math.cos(body.heading + body.slip)
            body.y += body.speed * seconds * math.sin(body.heading + body.slip)
            body.heading, body.slip = body.heading + body.yaw_rate * seconds, body.slip - body.yaw_rate * seconds
            body.travelled, body.moved = body.travelled + abs(body.speed) * seconds, True
    if not driven:
        return
    vehicles, episodes, values = zip(*driven, strict=True)
    *before, acceleration, angle, sign = np.array(values).T
    batch = replace(state, ego=Ego(*before), road=state.road.take(list(episodes)))
    after, _, _ = KinematicPhysics(batch, seconds).advance_step(batch, Command(acceleration, angle), state.actors)
    heading = after.heading - np.pi * (sign < 0)
    update_bodies(
        vehicles, replace(after, heading=heading, speed=sign * after.speed, steering=sign * after.steering), seconds
    )


def update_bodies(bodies: Sequence[Body], after: Ego, seconds: float) -> None:
    """Copies the rows of `after` to the bodies."""
    for body, row in zip(bodies, np.stack(list(vars(after).values()), 1).tolist(), strict=True):
        body.x, body.y, body.heading, body.speed, body.acceleration, body.yaw_rate, body.steering = row
        body.travelled, body.moved = body.travelled + abs(body.speed) * seconds, True


def as_ego(bodies: Sequence[Body]) -> Ego:
    rows = [
        (body.x, body.y, body.heading, body.speed, body.acceleration, body.yaw_rate, body.steering) for body in bodies
    ]
    return Ego(*np.array(rows, float).T)


@dataclass
class SpeedController:
    """For Scenic's behaviours, which ask a simulator for controllers that suit its dynamics."""

    body: Body

    def run_step(self, speed_error: Any) -> float:
        target = 2.0 * float(speed_error)
        self.body.easing = min(max(-target, 0.0), FULL_BRAKE / 2)  # Scenic's action drops a negative throttle
        return min(max(target / _FULL_THROTTLE, -1.0), 1.0)


@dataclass
class SteeringController:
    """Makes the lateral offset from a path decay at `rate` rad/s, at any speed.

    Its only input is the offset, so it estimates the path's curvature from the offset's history and the yaw rate.
    Behaviours replace controllers during a turn, so that estimate is stored on the body.
    """

    body: Body
    seconds: float
    rate: float

    def run_step(self, offset: Any) -> float:
        body, last = self.body, self.body.path_error
        drift, bend = None, 0.0
        if last and last.age == 1 and abs(offset - last.offset) < 0.2 + body.speed * self.seconds / 2:  # the same line
            drift = (offset - last.offset) / self.seconds
            measured = 0.0 if last.drift is None else last.turning - (drift - last.drift) / self.seconds
            bend = last.bend + min(self.seconds / _BEND_SECONDS, 1) * (
                min(max(measured, -GRAVITY), GRAVITY) - last.bend
            )
        body.path_error = PathError(offset, drift, body.speed * body.yaw_rate, bend)
        rightwards = self.rate * (self.rate * offset + 2 * _DAMPING * (drift or 0.0)) - bend
        return min(max(rightwards * WHEELBASE / max(body.speed, 4.0) ** 2 / MAX_STEERING, -1.0), 1.0)
