"""Random instants of traffic, in all conditions, on which the reference models are trained and measured."""

from dataclasses import replace
from typing import Any

import numpy as np

from falsifier.renderers.meshes import CARS
from falsifier.scenarios.driving.contact import Footprints
from falsifier.scenarios.driving.environment import build_initial_state
from falsifier.scenarios.driving.scene_config import CONDITIONS, Actor, Stage
from falsifier.space import Space
from falsifier.world.state import WorldState

_KINDS = np.array([*CARS, "truck", "adult", "child", "cyclist", "cone"])
_PROBABILITIES = np.array([*[0.38 / len(CARS)] * len(CARS), 0.05, 0.19, 0.17, 0.16, 0.05])
_ACTORS = 14


def sample_states(count: int, rng: np.random.Generator, *, steering: bool = False, **conditions: Any) -> WorldState:
    """`conditions` fix or narrow factors, as `Space.set` does. With `steering`, the ego strays on roads that curve."""
    scenes = Space(**CONDITIONS).set(**conditions).sample(count, rng)
    for name in sorted({"fog", "rain"} - conditions.keys()):
        scenes[name][rng.random(count) < 0.3] = 0
    if "sun_elevation" not in conditions:  # light changes fastest around dusk
        scenes["sun_elevation"][: count // 4] = rng.uniform(-12, 10, count // 4)
    lane_width = rng.uniform(2.5 if steering else 3.0, 3.9, count)
    stage = Stage(
        0.0,
        [] if steering else [_sample_actor(index, lane_width, rng) for index in range(_ACTORS)],
        left=rng.uniform(-1, 1, count) * (1.3 if steering else 0.6),
        heading_deg=rng.normal(0, 3.5 if steering else 1.5, count),
        curvature=rng.uniform(-1, 1, count) * (1 / 60 if steering else (rng.random(count) < 0.2) / 200),
        straight=rng.uniform(-40, 30, count),
        lane_width=lane_width,
        lanes_left=rng.integers(0 if steering else 1, 3, count),
        lanes_right=rng.integers(0, 2, count),
        wear=rng.uniform(0, 1 if steering else 0.7, count),
    )
    state, _ = build_initial_state(stage, scenes, 0)
    shape = state.actors.model.shape
    actors = replace(
        state.actors,
        model=np.where(
            _find_overlaps(state) | (rng.random(shape) < rng.random((count, 1)) ** 3), -1, state.actors.model
        ),
        braking=rng.random(shape) < 0.3,
        travelled=rng.uniform(0, 100, shape),
    )
    return replace(state, actors=actors)


def _sample_actor(index: int, lane_width: np.ndarray, rng: np.random.Generator) -> Actor:
    count = len(lane_width)
    model = rng.choice(_KINDS, count, p=_PROBABILITIES)
    vehicle = np.isin(model, [*CARS, "truck"])
    lane = rng.choice([-1, 0, 1], count, p=[0.1, 0.8, 0.1] if index == 0 else [0.45, 0.1, 0.45])
    in_lane = lane * lane_width + rng.normal(0, 0.6, count)
    aligned = rng.normal(0, 5, count) + 180 * (rng.random(count) < 0.1 + 0.25 * (lane > 0))
    crossing = rng.choice([-90, 90, 0, 180], count, p=[0.35, 0.35, 0.2, 0.1]) + rng.normal(0, 10, count)
    ahead = np.where(vehicle, 80, 55) * rng.random(count) ** 1.15 + np.where(vehicle & (lane != 0), -1.5, 0.3)

    def sample_colour() -> np.ndarray:
        return np.where(rng.random((count, 1)) < 0.35, rng.random((count, 1)) ** 1.5, rng.random((count, 3)))

    return Actor(
        model,
        ahead=ahead,
        left=np.where(vehicle, in_lane, rng.uniform(-1, 1, count) * np.minimum(2 + 0.5 * ahead, 11)),
        heading_deg=np.where(
            rng.random(count) < 0.12, rng.uniform(0, 360, count), np.where(vehicle, aligned, crossing)
        ),
        colour=sample_colour(),
        trim=sample_colour(),
        skin=rng.random(count),
        scale=rng.uniform(0.9, 1.08, count),
    )


def _find_overlaps(state: WorldState) -> np.ndarray:
    """(B, A): the actors that overlap an earlier one, or the ego."""
    boxes = Footprints.from_state(state)
    along, across = boxes.compute_extents()
    overlap = np.abs(boxes.x[:, :, None] - boxes.x[:, None]) < along[:, :, None] + along[:, None] + 0.2
    overlap &= np.abs(boxes.y[:, :, None] - boxes.y[:, None]) < across[:, :, None] + across[:, None] + 0.1
    return np.tril(overlap, -1).any(2) | ((boxes.x - along < 2.3) & (np.abs(boxes.y) - across < 1.0))
