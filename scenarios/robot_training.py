"""What the robot's reference model is trained on."""

from dataclasses import replace
from functools import cache

import numpy as np
from torch import Tensor

from falsifier.perception.networks import RegressorNetwork
from falsifier.perception.training import TrainingTask, compute_regression_loss
from falsifier.renderers.bullet import BulletRenderer
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.library.robot_approach import build_actors, space
from falsifier.scenarios.robots.environment import build_robot_state, compute_target_position
from falsifier.scenarios.robots.scenario_factory import ROVER
from falsifier.world.state import WorldState

_FROM_PYBULLET = 8  # one frame in so many. The rasteriser, which draws nearly the same and far faster, makes the rest.


def sample_training_states(count: int, rng: np.random.Generator) -> WorldState:
    """Random scenes of `robot-approach`, in all its conditions, with the robot somewhere on its way."""
    scenes = space.sample(count, rng)
    for name in ("fog", "rain"):
        scenes[name][rng.random(count) < 0.2] = 0
    state = build_robot_state(build_actors(scenes), scenes)
    distance = 0.8 + 8.7 * rng.random(count) ** 1.3
    direction = np.radians(scenes["bearing"]) + rng.normal(0, 0.12, count)
    x = state.actors.x[:, 0] - distance * np.cos(direction)
    y = state.actors.y[:, 0] - distance * np.sin(direction)
    heading = direction + np.radians(rng.uniform(-38, 38, count))
    return replace(state, ego=replace(state.ego, x=x, y=y, heading=heading))


@cache
def _get_bullet_renderer() -> BulletRenderer:
    return BulletRenderer(ROVER.camera)


def _sample_batch(count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    state, split = sample_training_states(count, rng), -(-count // _FROM_PYBULLET)
    frames = Rasteriser(ROVER.camera).render(state)
    frames[:split] = _get_bullet_renderer().render(state.take(slice(split)))
    return frames, compute_target_position(state)


def _compute_relative_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """An error counts for more the nearer the target is."""
    distance = targets.norm(dim=1, keepdim=True).float()
    return compute_regression_loss(outputs * 3 / distance, targets * 3 / distance)


ROBOT = TrainingTask(lambda: RegressorNetwork(2), _sample_batch, _compute_relative_loss)
