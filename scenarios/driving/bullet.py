"""The ego as a rigid body in PyBullet, on four wheels that are steered, driven and braked by torque."""

import math
from pathlib import Path

import numpy as np

from falsifier.loop.protocols import Command
from falsifier.scenarios.driving.dynamics import (
    BRAKE_LAG,
    GRAVITY,
    MAX_ACCELERATION,
    MAX_STEERING,
    STEERING_LAG,
    WHEELBASE,
)
from falsifier.scenarios.driving.urdf_simulator import Motors, UrdfSimulator, compute_ego
from falsifier.world.state import Bodies, Ego, WorldState

_URDF = Path(__file__).with_name("car.urdf")
# As in that file: metres, and kg m^2 for each wheel.
_RADIUS, _HALF_TRACK, _CENTRE_HEIGHT, _WHEEL_INERTIA = 0.32, 0.77, 0.485, 1.0
_WHEELS = ("front_left", "front_right", "rear_left", "rear_right")
_LEFT, _FRONT = np.array([1, -1, 1, -1]), np.array([1, 1, -1, -1])
# Compliant tyres replace the suspension. On four rigid ones the loads would be statically indeterminate.
_TYRE = {"lateralFriction": 1.0, "contactStiffness": 2e5, "contactDamping": 1e4}
_SUBSTEP_SECONDS = 0.025
_SLIP, _CREEP = 0.1, 0.5  # the anti-lock lets a tread differ from the road by this share of the speed, plus this in m/s
_STEERING_TORQUE = 2e4


class BulletPhysics:
    """Commands lag as in `KinematicPhysics`. What the wheels then do to the car is left to their friction with the
    road.
    """

    def __init__(self, first: WorldState, step_seconds: float) -> None:
        self._seconds, self._substeps = step_seconds, math.ceil(step_seconds / _SUBSTEP_SECONDS)
        self._simulator = UrdfSimulator(_URDF, step_seconds, self._substeps, dict.fromkeys(_WHEELS, _TYRE))
        self._wheels = self._simulator.get_joint_indices(_WHEELS)
        self._steering = self._simulator.get_joint_indices(("left_steering", "right_steering"))
        self._body_states = self._simulator.create_body_states(first.ego, self._wheels, _RADIUS)
        self._acceleration = first.ego.acceleration  # m/s^2 from the brakes and the engine, before tyre slip

    def advance_step(self, state: WorldState, command: Command, scripted: Bodies) -> tuple[Ego, Bodies, np.ndarray]:
        grip = state.road.friction * GRAVITY
        accelerations = self._apply_lag(
            self._acceleration, np.clip(command.acceleration, -grip, np.minimum(grip, MAX_ACCELERATION)), BRAKE_LAG
        )
        angles = self._apply_lag(
            state.ego.steering, np.clip(command.steering, -MAX_STEERING, MAX_STEERING), STEERING_LAG
        )
        self._acceleration, acceleration = accelerations[:, -1], (accelerations[:, :-1] + accelerations[:, 1:]) / 2
        torques, directions = self._compute_torques(acceleration, state.ego).tolist(), np.sign(acceleration).tolist()
        # Ackermann's geometry: both front wheels turn about one point on the line of the rear axle.
        tangent = np.tan(angles[:, 1:, None])
        steers = np.arctan(tangent / (1 - _LEFT[:2] * tangent * _HALF_TRACK / WHEELBASE)).tolist()

        def build_motors(row: int) -> Motors:
            return lambda substep: self._set_motors(
                steers[row][substep], directions[row][substep], torques[row][substep]
            )

        touched = self._simulator.advance_step(
            self._body_states, state.road.friction, build_motors, state.actors, scripted
        )
        return compute_ego(self._body_states, state.ego, self._seconds, angles[:, -1]), scripted, touched

    def select_episodes(self, rows: np.ndarray) -> None:
        self._body_states, self._acceleration = self._body_states[rows], self._acceleration[rows]

    def close(self) -> None:
        self._simulator.client.close()

    def _apply_lag(self, now: np.ndarray, target: np.ndarray, lag: float) -> np.ndarray:
        """(B, 1 + substeps): now, and at the end of each substep."""
        decay = np.exp(-np.linspace(0, self._seconds, self._substeps + 1) / lag)
        return target[:, None] + (now - target)[:, None] * decay

    def _compute_torques(self, acceleration: np.ndarray, ego: Ego) -> np.ndarray:
        """(B, substeps, 4): each wheel's share follows its load, which braking moves forwards and turning outwards."""
        acceleration, sideways = acceleration[..., None], (ego.speed * ego.yaw_rate)[:, None, None]
        moved = _FRONT * acceleration * 2 / WHEELBASE + _LEFT * sideways / _HALF_TRACK
        shares = np.maximum(1 - moved * _CENTRE_HEIGHT / GRAVITY, 0) / 4
        return np.abs(acceleration) * (self._simulator.mass * shares * _RADIUS + _WHEEL_INERTIA / _RADIUS)

    def _set_motors(self, angles: list[float], direction: float, torques: list[float]) -> None:
        """Each wheel's motor aims at the greatest slip allowed, and so gives all its torque until the tyre lets go."""
        simulator, client = self._simulator, self._simulator.client
        speed = simulator.get_speed()
        rate = max(speed + direction * (_SLIP * speed + _CREEP), 0) / _RADIUS
        client.setJointMotorControlArray(
            simulator.body, self._wheels, client.VELOCITY_CONTROL, targetVelocities=[rate] * 4, forces=torques
        )
        client.setJointMotorControlArray(
            simulator.body,
            self._steering,
            client.POSITION_CONTROL,
            targetPositions=angles,
            forces=[_STEERING_TORQUE] * 2,
            positionGains=[0.8] * 2,
        )
