"""The interface between a run and its search strategy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from falsifier.space import Space


@dataclass(frozen=True)
class Task:
    """The search problem, which a strategy factory receives. `space.decode` maps its unit-cube points to scenes."""

    space: Space
    rng: np.random.Generator  # the strategy's only source of randomness
    alpha: float  # failures nearer to each other than this, under `space.distance`, count as one
    budget: int | None = None  # episodes; None if the run is bounded by time alone
    rules: int = 1  # R, how many named specs are checked
    wanted: int | None = None  # the run stops at this many counterexamples
    batch: int = 1  # the batch size that saturates the system, if above a few dozen episodes


@dataclass(frozen=True)
class Feedback:
    """The results of the B points of one `ask`, in the same order, under R rules."""

    unit: np.ndarray  # (B, dims), the points that were asked
    robustness: np.ndarray  # (B, R); may be infinite. NaN where rejected, in error, or failed with another blame
    failed: np.ndarray  # (B, R) bool: the rule was violated, with the blame that the search targets


class Strategy(Protocol):
    """Proposes points of the unit cube and receives their results. Each `ask` is followed by one `tell`."""

    def ask(self, limit: int) -> np.ndarray:
        """Return at most `limit` points, shape (B, dims). An empty array ends the search."""

    def tell(self, feedback: Feedback) -> None:
        """Receive the results of the points that the last `ask` returned."""


StrategyFactory = Callable[[Task], Strategy]
