"""Selects the frames of a training set from counterexamples, their variations, and uniformly sampled scenes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.export.perception_errors import (
    compute_perception_error,
    extract_ego_commands,
    score_perception_errors,
    select_worst_steps,
)
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.loop.protocols import Command, DeviceRenderer, Observation
from falsifier.loop.recording import RecordedStep, Recording, record_episodes
from falsifier.runs import Counterexample, Evaluator
from falsifier.space import SEED_LIMIT, Scenes, Space
from falsifier.world.state import WorldState

VARIATION_STD = 0.2  # of each factor's range: the standard deviation of a variation
_MAX_RESAMPLE_COUNT = 50


@dataclass(frozen=True)
class FrameSelection:
    """World states to render, and the metadata of each."""

    state: WorldState
    metadata: list[dict[str, Any]]


def require_camera_loop(subject: Evaluator) -> ClosedLoop:
    if not isinstance(subject.system, ClosedLoop):
        raise InputError("This scenario has no camera, so there is nothing to render.")
    return subject.system


def select_failure_frames(
    loop: ClosedLoop,
    space: Space,
    counterexamples: Sequence[Counterexample],
    frames: int,
    variations: int,
    candidates: int,
    rng: np.random.Generator,
) -> Iterator[FrameSelection]:
    """Yield up to `frames` frames of each counterexample, and one frame of each of its `variations`.

    Each variation is chosen from `candidates` samples, with a probability that increases with the model's error.
    """
    batch_size = _get_batch_size(loop)
    for start in range(0, len(counterexamples), batch_size // 4):
        batch = counterexamples[start : start + batch_size // 4]
        scenes, ids = space.scenes([c.scene for c in batch], [c.seed for c in batch]), np.array([c.id for c in batch])
        failure = record_episodes(loop, scenes)
        scores = score_perception_errors(loop, scenes, failure)
        episodes, steps = select_worst_steps(scores, failure.trace["time"], frames)
        yield from _build_selections(space, scenes, failure, episodes, steps, "counterexample", ids)
        commands, origins = extract_ego_commands(failure), np.tile(np.flatnonzero(scores.any(1)), variations)
        for first in range(0, len(origins), size := max(batch_size // candidates, 1)):
            rows = np.repeat(origins[first : first + size], candidates)
            varied = _sample_variations(space, scenes.take(rows), rng)
            recording = record_episodes(_build_replay_loop(loop, commands[rows]), varied)
            episodes = np.flatnonzero(~_find_empty_episodes(recording))
            # Sample each variation's step in proportion to its counterexample's error score.
            cumulative = np.cumsum(scores[rows[episodes]], 1)
            steps = (cumulative < cumulative[:, -1:] * rng.random((len(cumulative), 1))).sum(1)
            steps = np.minimum(steps, np.maximum(recording.trace["length"][episodes] - 2, 0))
            if candidates > 1:
                kept = _rank_by_error(loop, recording, episodes, steps, rng)[: len(rows) // candidates]
                episodes, steps = episodes[kept], steps[kept]
            yield from _build_selections(space, varied, recording, episodes, steps, "variation", ids[rows])


def select_uniform_frames(
    loop: ClosedLoop, space: Space, count: int, per_episode: int, rng: np.random.Generator
) -> Iterator[FrameSelection]:
    """Yield `count` frames of uniformly sampled scenes, at `per_episode` stratified random steps per episode."""
    for start in range(0, count, per_episode * _get_batch_size(loop)):
        episodes, part = np.divmod(np.arange(min(per_episode * _get_batch_size(loop), count - start)), per_episode)
        scenes, recording = _record_uniform_scenes(loop, space, int(episodes[-1]) + 1, rng)
        share = (part + rng.random(len(part))) / per_episode
        steps = (share * (recording.trace["length"][episodes] - 1)).astype(int)
        yield from _build_selections(space, scenes, recording, episodes, steps, "ordinary", None)


def _get_batch_size(loop: ClosedLoop) -> int:
    """Return the episode count per batch. A GPU renderer needs many episodes that share a step."""
    return 2048 if isinstance(loop.renderer, DeviceRenderer) else 256


def _rank_by_error(
    loop: ClosedLoop, recording: Recording, episodes: np.ndarray, steps: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a random permutation of the candidates, weighted by the squared perception error."""
    errors = np.zeros(len(episodes))
    for members, instant in recording.iterate_steps(episodes, steps):
        try:
            percepts = loop.compute_percepts(instant.state)
        except Exception as raised:  # the labels do not depend on the model, so these candidates keep error 0
            warnings.warn(f"The model raised {type(raised).__name__} on some candidates. They come last.", stacklevel=1)
        else:
            errors[members] = compute_perception_error(loop, RecordedStep(instant.state, percepts))
    return np.argsort(rng.exponential(size=len(errors)) / (errors**2 + 1e-6))


def _build_selections(
    space: Space,
    scenes: Scenes,
    recording: Recording,
    episodes: np.ndarray,
    steps: np.ndarray,
    kind: str,
    ids: np.ndarray | None,
) -> Iterator[FrameSelection]:
    plain, seeds = space.plain(scenes), scenes.seeds.tolist()
    for members, instant in recording.iterate_steps(episodes, steps):
        shared = {"kind": kind, "time": round(instant.state.time, 6)}
        notes = [
            shared | {"counterexample": None if ids is None else int(ids[row]), "scene": plain[row], "seed": seeds[row]}
            for row in episodes[members]
        ]
        yield FrameSelection(instant.state, notes)


def _sample_variations(space: Space, scenes: Scenes, rng: np.random.Generator) -> Scenes:
    """Sample an admissible scene near each of `scenes`, with a new seed. If none is found, only the seed changes."""
    centre = space.encode(scenes)
    points, pending = centre.copy(), np.arange(scenes.count)
    for _ in range(_MAX_RESAMPLE_COUNT):
        drawn = centre[pending] + rng.normal(0, VARIATION_STD, (len(pending), space.dims))
        drawn = 1 - np.abs(1 - drawn % 2)  # mirrored at the ends of each range
        allowed = space.is_admissible(space.decode(drawn))
        points[pending[allowed]], pending = drawn[allowed], pending[~allowed]
        if not len(pending):
            break
    return space.decode(points, rng.integers(SEED_LIMIT, size=scenes.count))


def _build_replay_loop(loop: ClosedLoop, commands: np.ndarray) -> ClosedLoop:
    """Return a loop that applies the recorded `commands`, shape (B, T, 2), without running the model."""

    def replay_commands(observation: Observation) -> Command:
        rows = observation.memory.setdefault("rows", np.arange(len(commands)))
        return Command(*commands[rows, round(observation.time / observation.step_seconds) + 1].T)

    return replace(loop.replace_perception(lambda state: None), controller=replay_commands, rulebook=None)


def _find_empty_episodes(recording: Recording) -> np.ndarray:
    """Return which episodes were rejected or raised before their first step, shape (B,)."""
    trace = recording.trace
    none = np.zeros(len(trace["length"]), bool)
    return (trace.get("rejected", none) | trace.get("exception", none).astype(bool)) & (trace["length"] == 1)


def _record_uniform_scenes(
    loop: ClosedLoop, space: Space, count: int, rng: np.random.Generator
) -> tuple[Scenes, Recording]:
    """Sample and record `count` scenes, resampling those that yield no frame."""
    scenes = space.sample(count, rng)
    for _ in range(_MAX_RESAMPLE_COUNT):
        recording = record_episodes(loop, scenes)
        if not (empty := _find_empty_episodes(recording)).any():
            return scenes, recording
        fresh, scenes = space.sample(int(empty.sum()), rng), scenes.take(np.arange(scenes.count))
        scenes.seeds[empty] = fresh.seeds
        for name, values in scenes.items():
            values[empty] = fresh[name]
    raise InputError("The scenario rejects too many of its scenes, or fails in them, to render. Try `falsifier run`.")
