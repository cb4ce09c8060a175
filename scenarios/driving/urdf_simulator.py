"""Simulates one URDF body on level ground in PyBullet, for each episode of a batch in turn.

A PyBullet world takes tens of megabytes, so the episodes share one. An episode's body state is a row of numbers. Each
step restores that state with an empty contact cache and reads it back afterwards, so episodes are independent.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.renderers.bullet_client import Client, suppress_native_output
from falsifier.scenarios.driving.dynamics import GRAVITY
from falsifier.world.state import Bodies, Ego, rotate_vector

Motors = Callable[[int], None]
"""Sets the joints' motors before the substep with this index."""

_POSITION, _ORIENTATION, _VELOCITY, _SPIN, _JOINTS = slice(0, 3), slice(3, 7), slice(7, 10), slice(10, 13), 13
_DENSITY = 130.0  # kg for each cubic metre of an actor's box, which is about right for cars and for people
_CONTACT_FREE_POSITION = (0, 0, 1e3)
_TICKS = 2  # to a substep. PyBullet's own `numSubSteps` would multiply the motors' torques by as much.
_SETTLING_TICKS = 100


class Obstacle(NamedTuple):
    """An actor as a solid box, for one step."""

    actor: int
    size: list[float]
    start: list[float]  # x, y and heading
    end: list[float]  # where its script takes it


class UrdfSimulator:
    """The URDF's root link has its centre of mass over the middle of its footprint, with x ahead and z up.

    `tyres` gives `changeDynamics` options for links, by the names of their joints.
    """

    def __init__(
        self, urdf: Path, step_seconds: float, substeps: int, tyres: Mapping[str, Mapping[str, float]]
    ) -> None:
        self.client = client = Client()
        self._seconds, self._substeps = step_seconds, substeps
        client.setGravity(0, 0, -GRAVITY)
        client.setPhysicsEngineParameter(
            fixedTimeStep=step_seconds / substeps / _TICKS, deterministicOverlappingPairs=1
        )
        self._ground = client.createMultiBody(0, client.createCollisionShape(client.GEOM_PLANE))
        try:
            with suppress_native_output():
                self.body = client.loadURDF(str(urdf), flags=client.URDF_USE_INERTIA_FROM_FILE)
        except Exception as error:
            raise InputError(f"PyBullet could not load the URDF file {urdf}.") from error
        joints = [client.getJointInfo(self.body, index) for index in range(client.getNumJoints(self.body))]
        self._names = {joint[1].decode(): joint[0] for joint in joints}
        self._moving = [joint[0] for joint in joints if joint[2] != client.JOINT_FIXED]
        links = range(-1, len(joints))
        self.mass = sum(client.getDynamicsInfo(self.body, link)[0] for link in links)
        client.changeDynamics(self.body, -1, linearDamping=0, angularDamping=0, maxJointVelocity=1e4)
        for link, options in zip(self.get_joint_indices(list(tyres)), tyres.values(), strict=True):
            client.changeDynamics(self.body, link, **options)
        # Find the resting height once, so that episodes start in equilibrium.
        (x, y, z), orientation = client.getBasePositionAndOrientation(self.body)
        lowest = min(client.getAABB(self.body, link)[0][2] for link in links)
        client.resetBasePositionAndOrientation(self.body, (x, y, z - lowest), orientation)
        for _ in range(_SETTLING_TICKS):
            client.stepSimulation()
        self._height = client.getBasePositionAndOrientation(self.body)[0][2]
        self.size = np.ptp([client.getAABB(self.body, link) for link in links], axis=(0, 1))

    def get_joint_indices(self, names: Sequence[str]) -> list[int]:
        for name in set(names) - self._names.keys():
            raise make_unknown_name_error("joint", name, self._names)
        return [self._names[name] for name in names]

    def create_body_states(self, ego: Ego, wheels: Sequence[int], radius: float) -> np.ndarray:
        """(B, N): upright where the ego is, and rolling straight ahead at its speed."""
        rows = np.zeros((len(ego.x), _JOINTS + 2 * len(self._moving)))
        rows[:, 0], rows[:, 1], rows[:, 2] = ego.x, ego.y, self._height
        rows[:, 5], rows[:, 6] = np.sin(ego.heading / 2), np.cos(ego.heading / 2)
        rows[:, 7], rows[:, 8] = rotate_vector(ego.speed, 0 * ego.speed, ego.heading)
        for wheel in wheels:
            rows[:, _JOINTS + len(self._moving) + self._moving.index(wheel)] = ego.speed / radius
        return rows

    def advance_step(
        self,
        body_states: np.ndarray,
        friction: np.ndarray,
        motors: Callable[[int], Motors],
        current: Bodies,
        target: Bodies,
    ) -> np.ndarray:
        """Advance `body_states` (B, N) by one step in place, while the actors move from `current` to `target`.

        `motors` returns the motor callback of a row. The result is (B, A) bool: the actors that the body touched.
        """
        touched = np.zeros(current.model.shape, bool)
        # An actor that is out of reach can touch nothing, and is left out of the world.
        reach = math.hypot(*self.size[:2]) / 2 + 0.5 + np.hypot(*body_states[:, 7:9].T) * self._seconds
        reach = (
            reach[:, None]
            + np.hypot(*current.size[..., :2].T).T / 2
            + np.hypot(target.x - current.x, target.y - current.y)
        )
        near = (current.model >= 0) & (
            np.hypot(current.x - body_states[:, :1], current.y - body_states[:, 1:2]) < reach
        )
        starts, ends = (np.stack([each.x, each.y, each.heading], -1) for each in (current, target))
        for row, body_state in enumerate(body_states.tolist()):
            obstacles = [
                Obstacle(actor, *(each[row, actor].tolist() for each in (current.size, starts, ends)))
                for actor in np.flatnonzero(near[row]).tolist()
            ]
            self._restore_body_state(body_state, float(friction[row]))
            touched[row, self._simulate_step(motors(row), obstacles)] = True
            body_states[row] = self._read_body_state()
        return touched

    def get_speed(self) -> float:
        """Return the ground speed in m/s of the episode that is being simulated."""
        return math.hypot(*self.client.getBaseVelocity(self.body)[0][:2])

    def _restore_body_state(self, body_state: list[float], friction: float) -> None:
        client, count = self.client, len(self._moving)
        client.resetBasePositionAndOrientation(self.body, _CONTACT_FREE_POSITION, (0, 0, 0, 1))
        client.performCollisionDetection()  # with no contact at that position, this clears the contact cache
        client.changeDynamics(self._ground, -1, lateralFriction=friction)
        client.resetBasePositionAndOrientation(self.body, body_state[_POSITION], body_state[_ORIENTATION])
        client.resetBaseVelocity(self.body, body_state[_VELOCITY], body_state[_SPIN])
        angles, rates = body_state[_JOINTS : _JOINTS + count], body_state[_JOINTS + count :]
        client.resetJointStatesMultiDof(self.body, self._moving, [[a] for a in angles], [[r] for r in rates])

    def _simulate_step(self, motors: Motors, obstacles: list[Obstacle]) -> list[int]:
        boxes, touched = {self._create_obstacle(obstacle): obstacle.actor for obstacle in obstacles}, []
        for substep in range(self._substeps):
            motors(substep)
            for _ in range(_TICKS):
                self.client.stepSimulation()
                points = self.client.getContactPoints(self.body) if boxes else ()
                touched += [boxes[point[2]] for point in points if point[2] in boxes and point[9] > 0]
        for box in reversed(boxes):
            self.client.removeBody(box)
        return touched

    def _create_obstacle(self, obstacle: Obstacle) -> int:
        """It slides on the ground with no friction, at the speed that takes it where its script says."""
        client, (x, y, heading), half = self.client, obstacle.start, [side / 2 for side in obstacle.size]
        shape = client.createCollisionShape(client.GEOM_BOX, halfExtents=half)
        orientation = (0, 0, math.sin(heading / 2), math.cos(heading / 2))
        box: int = client.createMultiBody(_DENSITY * math.prod(obstacle.size), shape, -1, (x, y, half[2]), orientation)
        client.changeDynamics(box, -1, lateralFriction=0, linearDamping=0, angularDamping=0)
        client.setCollisionFilterGroupMask(box, -1, 4, 3)  # scripts may cross, so actors pass through one another
        along, across, turn = ((end - start) / self._seconds for start, end in zip(*obstacle[2:], strict=True))
        client.resetBaseVelocity(box, (along, across, 0), (0, 0, turn))
        return box

    def _read_body_state(self) -> list[float]:
        position, orientation = self.client.getBasePositionAndOrientation(self.body)
        velocity, spin = self.client.getBaseVelocity(self.body)
        angles, rates, *_ = zip(*self.client.getJointStates(self.body, self._moving), strict=True)
        return [*position, *orientation, *velocity, *spin, *angles, *rates]


def compute_ego(body_states: np.ndarray, before: Ego, seconds: float, steering: np.ndarray) -> Ego:
    """The ego in `body_states`, so many seconds after `before`. Its acceleration is the mean over that time."""
    x, y, z, w = body_states[:, _ORIENTATION].T
    turn = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)) - before.heading
    heading = before.heading + (turn + np.pi) % (2 * np.pi) - np.pi
    speed = np.hypot(body_states[:, 7], body_states[:, 8])
    speed[speed < 0.02] = 0  # removes the solver's jitter at rest
    x, y, yaw_rate = body_states[:, [0, 1, 12]].T
    return Ego(x, y, heading, speed, (speed - before.speed) / seconds, yaw_rate, steering)
