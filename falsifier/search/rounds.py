"""Lets a strategy be written as a generator: `feedback = yield points`."""

from collections.abc import Callable, Generator
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from falsifier.search.strategy import Feedback, Task

RoundGenerator = Generator[np.ndarray, Feedback, None]

LONG_RUN_EPISODES = 50_000  # after this many episodes, the search minimises its overhead instead of the episode count


class GeneratorStrategy:
    """Adapts a generator to ask/tell. A round larger than `limit` is split over several calls of `ask`.

    The generator runs with one BLAS thread. Its matrices are small, and a sum that is split between threads rounds
    differently, which would make a run depend on the machine's cores.
    """

    def __init__(self, plan: RoundGenerator) -> None:
        self._generator = plan
        self._pending = np.empty((0, 0))
        self._feedback: list[Feedback] = []

    def ask(self, limit: int) -> np.ndarray:
        if not len(self._pending):
            parts = zip(
                *((feedback.unit, feedback.robustness, feedback.failed) for feedback in self._feedback), strict=True
            )
            with _get_threadpool_controller().limit(limits=1, user_api="blas"):
                try:
                    self._pending = (
                        self._generator.send(Feedback(*map(np.concatenate, parts)))
                        if self._feedback
                        else next(self._generator)
                    )
                except StopIteration:
                    return self._pending
            self._feedback = []
        points, self._pending = self._pending[:limit], self._pending[limit:]
        return points

    def tell(self, feedback: Feedback) -> None:
        self._feedback.append(feedback)


def in_rounds(plan: Callable[[Task], RoundGenerator]) -> Callable[[Task], GeneratorStrategy]:
    """Convert a generator function into a strategy factory. The search ends when the generator returns.

    Args:
        plan: Takes a `Task`, yields unit-cube points of shape (B, dims), and is sent their `Feedback`.

    Returns:
        A factory to pass as `search=`.

    >>> @in_rounds
    ... def shrinking(task):
    ...     centre = np.full(task.space.dims, 0.5)
    ...     for width in 0.9 ** np.arange(50):
    ...         points = np.clip(centre + width * task.rng.uniform(-1, 1, (32, len(centre))), 0, 1)
    ...         feedback = yield points
    ...         centre = points[costs(feedback).argmin()]
    """

    def create_strategy(task: Task) -> GeneratorStrategy:
        return GeneratorStrategy(plan(task))

    create_strategy.__name__, create_strategy.__doc__ = plan.__name__, plan.__doc__
    return create_strategy


def choose_batch_size(task: Task, episode_count: int = 0) -> int:
    """Return a batch size that saturates the system, reduced if the budget would allow too few rounds."""
    max_size = max(40, task.batch)
    size = int(np.clip(task.budget // 12, 12, max_size)) if task.budget else max_size
    if task.wanted is not None:
        size = min(size, max(16, task.wanted))  # episodes after the last requested counterexample are wasted
    return 1024 if episode_count >= LONG_RUN_EPISODES else max(size, min(episode_count // 48, 256))


def costs(feedback: Feedback) -> np.ndarray:
    """Reduce feedback to one objective to minimise.

    Args:
        feedback: The results of B episodes under R rules.

    Returns:
        The minimum robustness over the rules, shape (B,), with NaN treated as +inf.
    """
    return np.where(np.isnan(feedback.robustness), np.inf, feedback.robustness).min(axis=1)


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()
