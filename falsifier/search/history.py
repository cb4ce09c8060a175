"""The episodes that a search has evaluated."""

import numpy as np

from falsifier.search.archive import Archive
from falsifier.search.strategy import Feedback, Task

MAX_ARCHIVE_SIZE = 150_000  # distinct failures; a set this large is sparse, so duplicates of evicted ones are rare


class History:
    """A table with one row per episode. It mirrors the run's archive to determine which failures are distinct."""

    def __init__(self, task: Task) -> None:
        self.space, self.archive, self.count = task.space, Archive(task.space, task.alpha), 0
        rules = (task.rules,)
        self._table = np.zeros(
            1024, [("unit", float, (task.space.dims,)), ("value", float, rules), ("failed", bool, rules), ("new", bool)]
        )
        self._low, self._high = np.full(rules, np.inf), np.full(rules, -np.inf)

    def record_feedback(self, feedback: Feedback) -> np.ndarray:
        """Append a round's episodes and return their row indices."""
        rows = self.count + np.arange(len(feedback.unit))
        self.count += len(rows)
        if self.count > len(self._table):
            full, self._table = self._table, np.zeros(2 * self.count, self._table.dtype)  # allocated lazily
            self._table[: len(full)] = full
        self.unit[rows], self.failed[rows], self.new[rows] = feedback.unit, feedback.failed, False
        self._table["value"][rows] = feedback.robustness
        finite = np.isfinite(feedback.robustness)
        self._low = np.minimum(self._low, feedback.robustness.min(axis=0, where=finite, initial=np.inf))
        self._high = np.maximum(self._high, feedback.robustness.max(axis=0, where=finite, initial=-np.inf))
        failures = rows[feedback.failed.any(axis=1)]
        admitted = failures[self.select_distinct(self.unit[failures])]
        self.archive.append_members(self.space.decode(self.unit[admitted]), MAX_ARCHIVE_SIZE)
        self.new[admitted] = True
        return rows

    @property
    def unit(self) -> np.ndarray:
        return self._table["unit"][: self.count]

    @property
    def failed(self) -> np.ndarray:
        """(episodes, R) bool."""
        return self._table["failed"][: self.count]

    @property
    def new(self) -> np.ndarray:
        """(episodes,) bool: a failure at least alpha from every new one before it."""
        return self._table["new"][: self.count]

    def select_distinct(self, points: np.ndarray) -> list[int]:
        """Return the indices of the `points` that the archive would admit if they failed."""
        return self.archive.admits(self.space.decode(points))

    def has_robustness(self, rows: np.ndarray, rule: int) -> np.ndarray:
        """Return the mask, shape (B,), of the `rows` whose robustness for `rule` is not NaN."""
        return ~np.isnan(self._table["value"][rows, rule])

    def get_robustness(self, rows: np.ndarray | int, rule: int) -> np.ndarray:
        """Return robustness clipped to slightly beyond the finite range, with NaN treated as +inf."""
        low, high = np.clip([self._low[rule], self._high[rule]], -1e100, 1e100) if self._low[rule] < np.inf else (0, 0)
        margin = (high - low) / 4 or abs(high) or 1
        values = self._table["value"][rows, rule]
        return np.clip(np.where(np.isnan(values), np.inf, values), low - margin, high + margin)
