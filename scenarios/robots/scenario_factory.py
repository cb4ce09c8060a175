"""Makes a scenario from a robot, a space, and a function that places its target."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.loop.camera import Camera
from falsifier.loop.closed_loop import ClosedLoop, Job
from falsifier.loop.ground_truth import find_shown_actors
from falsifier.loop.protocols import Command, Observation, Renderer, StateReader
from falsifier.loop.system_config import Rig
from falsifier.scenarios.diagnosis import RegressionDiagnoser
from falsifier.scenarios.driving.scenario_factory import create_renderer
from falsifier.scenarios.driving.scene_config import Actor
from falsifier.scenarios.loop_factory import build_closed_loop, resolve_component
from falsifier.scenarios.robots.environment import STANDOFF, TURNING_LENGTH, Robot, compute_target_position
from falsifier.scenarios.scenario import Scenario
from falsifier.space import Scenes, Space
from falsifier.world.state import WorldState

ROVER = Robot(
    Path(__file__).with_name("rover.urdf"),
    wheels={"left_wheel": 0.22, "right_wheel": -0.22},
    wheel_radius=0.12,
    casters=("front_caster", "rear_caster"),
    camera=Camera(fov=90, x=0.1, z=0.5, pitch=3),
)

_PHYSICS = {"bullet": "falsifier.scenarios.robots.environment:RobotEnvironment"}
_ACCELERATION, _BRAKING = 2.5, 1.5  # m/s^2: the most that it asks for, and what it plans to stop with
_ARRIVAL_TOLERANCE = 0.06  # metres
_UNSEEN_TARGET = np.array([6.0, 0.0])  # the guess where a frame does not show the target: well ahead, so it drives on

POSITION_TOLERANCE_METRES = 0.02
"""The error in the target's position that the model in `benchmarks/blame_limits.py` does not beat, as a median."""


def drive_to_target(observation: Observation) -> Command:
    """Turns towards the target, at the speed from which it can still stop STANDOFF short of it."""
    ahead, left = observation.percepts.T
    distance = np.hypot(ahead, left) - STANDOFF - observation.speed * observation.step_seconds
    target_speed = np.sqrt(2 * _BRAKING * np.maximum(distance - _ARRIVAL_TOLERANCE, 0))
    acceleration = np.clip((target_speed - observation.speed) / observation.step_seconds, -_ACCELERATION, _ACCELERATION)
    steering = np.arctan(TURNING_LENGTH * np.arctan2(left, ahead))  # it takes about a metre to face the target
    return Command(np.where(target_speed > 0, acceleration, -_ACCELERATION), steering)


def build_visible_target_sensor(renderer: Renderer) -> StateReader:
    """Return `compute_target_position` where the delivered frame shows the target, and a fixed guess where it does
    not.
    """

    def measure_target(state: WorldState) -> np.ndarray:
        is_shown = find_shown_actors(renderer, state, state.actors.model >= 0)[:, :1]
        return np.where(is_shown, compute_target_position(state), _UNSEEN_TARGET)

    return measure_target


APPROACH = Job(
    "robot",
    2,
    lambda renderer: compute_target_position,
    drive_to_target,
    (compute_target_position, drive_to_target),
    partial(
        RegressionDiagnoser,
        compute_target_position,
        ["how far ahead the target was", "how far left the target was"],
        "m",
    ),
    build_visible_target_sensor,
    [partial(add, sign * POSITION_TOLERANCE_METRES) for sign in (-1, 1)],
)
"""A model estimates where the target is, and a controller drives up to it."""


def approach(
    robot: Robot,
    space: Space,
    things: Callable[[Scenes], Sequence[Actor]],
    spec: Any,
    *,
    seconds: float = 7.0,
    job: Job = APPROACH,
) -> Scenario:
    """Return a scenario in which a robot must park `STANDOFF` metres in front of a target.

    Args:
        robot: The robot, such as `ROVER`.
        space: The scenes to search.
        things: Returns the static actors of a batch of scenes. The first is the target. `ahead` and `left` are the
            metres from the robot's centre to each actor's.
        spec: The requirement, on the signals in docs/pybullet.md.
        seconds: The maximum length of an episode.
        job: The model's task and the default controller.
    """

    def build_loop(rig: Rig) -> ClosedLoop:
        world = resolve_component("physics", rig.physics, _PHYSICS)(robot, things, seconds)
        return build_closed_loop(world, create_renderer(rig, robot.camera, "bullet"), job, rig)

    return Scenario(space, spec, build_loop)
