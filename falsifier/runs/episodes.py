"""The outcomes of a batch of episodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np

PERCEPTION, SENSOR, CONTROLLER, UNAVOIDABLE = BLAMES = ("perception", "sensor", "controller", "unavoidable")
ANY = "any"  # as the blame that a search seeks: every blame but UNAVOIDABLE


def matches_blame(blame: Any, target_blame: str | None) -> Any:
    """Whether a failure with `blame`, a name or an array of names, is one that a search for `target_blame` seeks.

    A failure with no blame always is, since nothing rules it out. A `target_blame` of None means ANY.
    """
    if target_blame in (None, ANY):
        return blame != UNAVOIDABLE
    return (blame == target_blame) | (blame == None)  # noqa: E711  # elementwise


class Outcome(IntEnum):
    """Only `failed` is a counterexample, and only `passed` is safe. Files and messages use the names."""

    passed = 0
    failed = 1
    rejected = 2  # the scene is not admissible
    inconclusive = 3  # the trace ended before the spec was decided
    error = 4  # an exception, a NaN, a time-out or a crash


@dataclass(frozen=True, eq=False)
class Episodes:
    """The results of B episodes: one row per episode, and one column for each of the R rules, by priority."""

    outcome: np.ndarray  # (B,) int8, values of Outcome
    robustness: np.ndarray  # (B, R); NaN where rejected or in error
    broken: np.ndarray  # (B, R) bool
    steps: np.ndarray  # (B,) samples simulated
    blame: np.ndarray  # (B,) str or None
    error: np.ndarray  # (B,) str or None; for an exception, its traceback
    diagnosis: np.ndarray  # (B,) dict or None

    @staticmethod
    def allocate_rows(count: int, rule_count: int) -> Episodes:
        """Return `count` rows for `rule_count` rules, with the outcome `rejected` and NaN robustness."""
        return Episodes(
            outcome=np.full(count, Outcome.rejected, np.int8),
            robustness=np.full((count, rule_count), np.nan),
            broken=np.zeros((count, rule_count), bool),
            steps=np.zeros(count, np.int64),
            blame=np.full(count, None),
            error=np.full(count, None),
            diagnosis=np.full(count, None),
        )

    @staticmethod
    def from_parts(parts: Sequence[Episodes]) -> Episodes:
        return Episodes(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Episodes)))

    def take_rows(self, rows: np.ndarray | slice | list[int]) -> Episodes:
        return Episodes(*(getattr(self, each.name)[rows] for each in fields(self)))

    def put_rows(self, rows: np.ndarray | slice, part: Episodes) -> None:
        for each in fields(self):
            getattr(self, each.name)[rows] = getattr(part, each.name)

    @property
    def judged(self) -> np.ndarray:
        """(B,) bool: gave a usable trace."""
        return (self.outcome != Outcome.rejected) & (self.outcome != Outcome.error)

    @property
    def passed(self) -> np.ndarray:
        return self.outcome == Outcome.passed

    @property
    def failed(self) -> np.ndarray:
        return self.outcome == Outcome.failed

    @property
    def avoidable(self) -> np.ndarray:
        """(B,) bool: failed, and not known to be unavoidable."""
        return self.failed & (self.blame != UNAVOIDABLE)

    def is_target(self, target_blame: str | None) -> np.ndarray:
        """(B,) bool: failed, with a blame that `matches_blame`."""
        return self.failed & matches_blame(self.blame, target_blame)

    @property
    def leading_rule(self) -> np.ndarray:
        """(B,): the broken rule of highest priority, or, where none is broken, the least robust one."""
        return np.where(self.failed, self.broken.argmax(axis=1), self.robustness.argmin(axis=1))

    @property
    def leading_robustness(self) -> np.ndarray:
        """(B,): the robustness of the leading rule, which is the one number that is shown for an episode."""
        return self.robustness[np.arange(len(self.outcome)), self.leading_rule]

    def sort_by_severity(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` sorted by the priority of the leading rule, then by increasing robustness."""
        return rows[np.lexsort((self.leading_robustness[rows], self.leading_rule[rows]))]
