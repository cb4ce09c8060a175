"""Records the state at every step of a batch of episodes, so that any step can be rendered afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.core.array_trees import Batch
from falsifier.core.system import Trace
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.space import Scenes
from falsifier.world.state import WorldState


@dataclass(frozen=True)
class RecordedStep:
    """One sample of some episodes. The last of an episode has no percepts."""

    state: WorldState
    percepts: Any


@dataclass(frozen=True)
class Recording:
    trace: Trace
    _samples: list[tuple[np.ndarray, WorldState, Any]]
    _sample_indices: np.ndarray  # (B, T, 2): which of the samples holds an episode's step, and in which row

    def iterate_steps(self, episodes: np.ndarray, steps: np.ndarray) -> Iterator[tuple[np.ndarray, RecordedStep]]:
        """Group the pairs (`episodes[i]`, `steps[i]`) by sample, and yield each group's indices i and its data."""
        samples, rows = self._sample_indices[episodes, steps].T
        for sample in np.unique(samples):
            members = np.flatnonzero(samples == sample)
            (_, state, percepts), selected = self._samples[sample], rows[members]
            if percepts is not None:
                percepts = percepts.take(selected) if isinstance(percepts, Batch) else percepts[selected]
            yield members, RecordedStep(state.take(selected), percepts)

    def get_step(self, episode: int, step: int) -> RecordedStep:
        """Return one step of one episode, as a batch of one."""
        return next(self.iterate_steps(np.array([episode]), np.array([step])))[1]

    def get_episode(self, episode: int) -> list[RecordedStep]:
        return [self.get_step(episode, step) for step in range(self.trace["length"][episode])]


def record_episodes(loop: ClosedLoop, scenes: Scenes) -> Recording:
    """Simulate `scenes` and return their states. Frames are not stored, since rendering a state is deterministic."""
    samples: list[tuple[np.ndarray, WorldState, Any]] = []
    trace = loop(scenes, lambda rows, state, percepts: samples.append((rows, state, percepts)))
    indices = np.zeros((scenes.count, trace["length"].max(), 2), np.int64)
    for index, (rows, state, _) in enumerate(samples):
        indices[rows, state.step, 0], indices[rows, state.step, 1] = index, np.arange(len(rows))
    return Recording(trace, samples, indices)
