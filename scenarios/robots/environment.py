"""The environment of a wheeled URDF robot among static actors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from falsifier.core.array_trees import SHARED, Batch
from falsifier.core.protocols import EpisodeStatus
from falsifier.errors import InputError
from falsifier.loop.camera import Camera
from falsifier.loop.protocols import Command, WorldEnvironment
from falsifier.renderers.meshes.shapes import PAINT, Material, Mesh, make_ellipsoid, make_tube
from falsifier.scenarios.driving.dynamics import EGO_LENGTH
from falsifier.scenarios.driving.environment import build_initial_state, check_seconds
from falsifier.scenarios.driving.scene_config import Actor, Stage
from falsifier.scenarios.driving.urdf_simulator import Motors, UrdfSimulator, compute_ego
from falsifier.space import Scenes
from falsifier.world.state import Bodies, BodyAsset, WorldState, rotate_vector

STANDOFF = 1.2
"""The robot is to park this many metres from the target's middle, measured from its own."""

TURNING_LENGTH = 0.5
"""A steering angle turns the robot as it would a bicycle with this wheelbase, in metres."""

_SUBSTEPS = 8
_MAX_STEERING = 1.0


@dataclass(frozen=True)
class Robot:
    """A differential-drive robot. Lengths are in metres.

    Args:
        urdf: The URDF file. Its root link has x forward and z up.
        wheels: The name of each driven joint, which rotates about +y, and its wheel's offset to the left.
        wheel_radius: The radius of the driven wheels.
        camera: The camera, mounted relative to the root link.
        torque: The maximum torque of each wheel, in N m.
        top_speed: The maximum speed, in m/s.
        casters: The joints of links that slide on the ground without friction.
    """

    urdf: Path  # its root link has x ahead and z up
    wheels: Mapping[str, float]  # each driven joint, which turns about +y, and how far to the left its wheel is
    wheel_radius: float
    camera: Camera
    torque: float = 8.0  # N m at each wheel
    top_speed: float = 2.0  # m/s
    casters: Sequence[str] = ()  # the joints of links that slide on the ground with no friction


def _build_beacon(detail: int, phase: float) -> Mesh:
    sides = (12, 8, 6)[detail]
    post = make_tube([(0, 0, 0), (0, 0, 0.06), (0, 0, 0.6)], [0.16, 0.045, 0.045], sides, Material(0.4, 0.4, 0.4))
    return post + make_ellipsoid((0, 0, 0.72), (0.18, 0.18, 0.18), sides, Material(1, 1, 1, PAINT, gloss=0.3))


BEACON = BodyAsset("beacon", None, (0.36, 0.36, 0.9), _build_beacon)
"""A ball on a post. The ball takes the actor's colour."""


def build_robot_state(actors: Sequence[Actor], scenes: Scenes) -> WorldState:
    """The first state. The robot stands at the origin, and `ahead` and `left` give each thing's middle."""
    if not actors:
        raise InputError("A robot needs at least one thing around it: the first is its target.")
    stage = Stage(0.0, actors, straight=EGO_LENGTH / 2, lanes_left=2, lanes_right=2, wear=0.6)
    state, _ = build_initial_state(stage, scenes, 0)
    ahead = np.stack([np.broadcast_to(np.asarray(actor.ahead, float), scenes.count) for actor in actors], 1)
    return replace(state, ego=replace(state.ego, x=np.zeros(scenes.count)), actors=replace(state.actors, x=ahead))


def compute_target_position(state: WorldState) -> np.ndarray:
    """(B, 2): how far the first actor is ahead of the robot, and to its left. A robot's model estimates this."""
    return np.stack(state.to_ego_frame(), -1)[:, 0]


@dataclass(frozen=True)
class RobotSimulation(Batch):
    state: WorldState
    body_states: np.ndarray
    has_collided: np.ndarray
    is_braking: np.ndarray
    simulator: UrdfSimulator = field(metadata=SHARED)
    wheels: list[int] = field(metadata=SHARED)


@dataclass(frozen=True)
class RobotEnvironment(WorldEnvironment[RobotSimulation]):
    """docs/pybullet.md defines the signals."""

    robot: Robot
    things: Callable[[Scenes], Sequence[Actor]]
    seconds: float
    step_seconds: float = 0.25

    def __post_init__(self) -> None:
        check_seconds(self.seconds, self.step_seconds)

    @property
    def max_step_count(self) -> int:
        return round(self.seconds / self.step_seconds)

    def reset(self, scenes: Scenes) -> RobotSimulation:
        state, robot = build_robot_state(self.things(scenes), scenes), self.robot
        frictions = {**dict.fromkeys(robot.wheels, 1), **dict.fromkeys(robot.casters, 0)}
        tyres = {joint: {"lateralFriction": friction} for joint, friction in frictions.items()}
        simulator = UrdfSimulator(robot.urdf, self.step_seconds, _SUBSTEPS, tyres)
        wheels, flags = simulator.get_joint_indices(list(robot.wheels)), np.zeros(state.count, bool)
        body_states = simulator.create_body_states(state.ego, wheels, robot.wheel_radius)
        return RobotSimulation(state, body_states, flags, flags, simulator, wheels)

    def compute_signals(self, simulation: RobotSimulation) -> dict[str, np.ndarray]:
        ego, (ahead, left) = simulation.state.ego, compute_target_position(simulation.state).T
        gap = _compute_distances(simulation.state.actors, ego.x, ego.y).min(1) - simulation.simulator.size[:2].max() / 2
        return {
            "miss": np.hypot(ahead - STANDOFF, left),
            "distance": np.hypot(ahead, left),
            "gap": np.where(simulation.has_collided, np.minimum(gap, -1e-3), np.maximum(gap, 1e-3)),
            "collision": simulation.has_collided.astype(float),
            "speed": ego.speed,
            "steering": ego.steering,
        }

    def get_status(self, simulation: RobotSimulation) -> EpisodeStatus:
        stopped = simulation.is_braking & (simulation.state.ego.speed == 0)
        return EpisodeStatus(simulation.has_collided, stopped & (not self.run_to_horizon))

    def step(self, simulation: RobotSimulation, action: Command) -> RobotSimulation:
        state, robot, simulator, wheels = simulation.state, self.robot, simulation.simulator, simulation.wheels
        steering = np.clip(action.steering, -_MAX_STEERING, _MAX_STEERING)
        # Shapes (B, substeps), then (B, substeps, wheels).
        times = np.arange(1, _SUBSTEPS + 1) * self.step_seconds / _SUBSTEPS
        speeds = np.clip(state.ego.speed[:, None] + action.acceleration[:, None] * times, 0, robot.top_speed)
        shares = 1 - np.outer(np.tan(steering) / TURNING_LENGTH, list(robot.wheels.values()))
        rates = (speeds[..., None] * shares[:, None] / robot.wheel_radius).tolist()
        client, torques = simulator.client, [robot.torque] * len(wheels)

        def build_motors(row: int) -> Motors:
            return lambda substep: client.setJointMotorControlArray(
                simulator.body, wheels, client.VELOCITY_CONTROL, targetVelocities=rates[row][substep], forces=torques
            )

        touched = simulator.advance_step(
            simulation.body_states, state.road.friction, build_motors, state.actors, state.actors
        )
        ego, step = compute_ego(simulation.body_states, state.ego, self.step_seconds, steering), state.step + 1
        state = replace(state, step=step, time=step * self.step_seconds, ego=ego)
        return replace(simulation, state=state, has_collided=touched.sum(1) > 0, is_braking=action.acceleration < 0)

    def select_episodes(self, simulation: RobotSimulation, mask: np.ndarray) -> RobotSimulation:
        return simulation.take(mask)

    def close(self, simulation: RobotSimulation) -> None:
        simulation.simulator.client.close()


def _compute_distances(actors: Bodies, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(B, A): from a point to each thing's footprint."""
    offsets = np.stack(rotate_vector(x[:, None] - actors.x, y[:, None] - actors.y, -actors.heading), -1)
    return np.linalg.norm(np.maximum(np.abs(offsets) - actors.size[..., :2] / 2, 0), axis=-1)
