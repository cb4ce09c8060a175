"""Samples scenes from a space's priors and evaluates them, within a budget of episodes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr

from falsifier.errors import InputError
from falsifier.runs import Episodes, Evaluator, Outcome
from falsifier.runs.evaluator import make_system_error
from falsifier.runs.search_loop import MAX_BATCH
from falsifier.space import SEED_LIMIT, Scenes

_MAX_DRAW_ROUNDS = 1000
_MIN_DRAW_COUNT = 256


class PriorSampler:
    """The scenes and episodes of one estimate. A point has shape (dims,), and is standard normal under the priors."""

    def __init__(
        self, subject: Evaluator, budget: int, rng: np.random.Generator, progress: Callable[[int], None] | None
    ) -> None:
        self.subject, self.remaining, self.rng, self.progress = subject, budget, rng, progress
        self.counts = np.zeros(len(Outcome), int)  # episodes played, by outcome
        self._first_error: str | None = None

    def draw_points(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return from 1 to `count` independent admissible points, shape (B, dims), and their seeds, shape (B,).

        Raises:
            InputError: No draw met the constraints.
        """
        points = np.empty((0, self.subject.space.dims))
        for _ in range(_MAX_DRAW_ROUNDS):
            drawn = self.rng.standard_normal((max(count, _MIN_DRAW_COUNT), points.shape[1]))
            points = np.vstack([points, drawn[self.is_admissible(drawn)]])[:count]
            if len(points) == count:
                break
        if not len(points):
            raise InputError("No scene sampled from the priors satisfies the constraints. Relax the constraints.")
        return points, self.rng.integers(SEED_LIMIT, size=len(points))

    def is_admissible(self, points: np.ndarray) -> np.ndarray:
        """Return which of `points`, shape (B, dims), meet the constraints; shape (B,)."""
        return self.subject.space.is_admissible(self._decode_points(points))

    def evaluate_points(self, points: np.ndarray, seeds: np.ndarray) -> Episodes:
        """Play `points`, shape (B, dims), with `seeds`, shape (B,), and subtract B from `remaining`."""
        scenes, parts = self._decode_points(points, seeds), []
        for start in range(0, scenes.count, MAX_BATCH):
            parts.append(
                self.subject.evaluate_scenes(scenes.take(slice(start, start + MAX_BATCH)), has_trace=self._has_trace())
            )
            self.counts += np.bincount(parts[-1].outcome, minlength=len(Outcome))
            if self.progress:
                self.progress(int(self.counts.sum()))
        episodes = Episodes.from_parts(parts)
        self.remaining -= scenes.count
        self._first_error = self._first_error or next(filter(None, episodes.error), None)
        return episodes

    def check_has_trace(self) -> None:
        """Check that some episode gave a trace.

        Raises:
            SystemUnderTestError: Every simulated episode ended in an error.
            InputError: The system rejected every scene.
        """
        if self._has_trace():
            return
        if self.counts[Outcome.error]:
            raise make_system_error(self._first_error)
        raise InputError("The system rejected every scene, so there is no probability to estimate.")

    def _has_trace(self) -> bool:
        return bool(self.counts[[Outcome.passed, Outcome.failed, Outcome.inconclusive]].any())

    def _decode_points(self, points: np.ndarray, seeds: np.ndarray | None = None) -> Scenes:
        space = self.subject.space
        return space.decode(space.apply_prior(ndtr(points)), seeds)
