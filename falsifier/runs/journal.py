"""The interface through which a run records its results, and an in-memory implementation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from falsifier.runs.result import Counterexample, History, Result, RunMetadata, RunStatistics, sort_counterexamples


@dataclass(frozen=True)
class JournalEntry:
    """One step of a run, which is recorded atomically."""

    stats: RunStatistics  # after this step
    batch: History | None = None  # the last episodes that the tally counts
    confirmed: Sequence[Counterexample] = ()
    flaky: Sequence[int] = ()  # ids of episodes
    limit: int | None = None  # the argument of the strategy's `ask` for this batch


class StrategyInitialState(NamedTuple):
    """The strategy's initial arguments. New limits do not change them, so a resumed run can repeat its calls."""

    since: int  # batches before the strategy was created; 0 unless it was restarted
    budget: int | None
    wanted: int | None


@dataclass(frozen=True, eq=False)
class StoredBatch:
    """A batch that was read from the store."""

    limit: int  # the argument of the strategy's `ask`; the batch size if the run did not store it
    batch: History
    confirmed: np.ndarray  # (B,) bool
    flaky: np.ndarray  # (B,) bool


class Journal(Protocol):
    def append_entry(self, entry: JournalEntry) -> None: ...

    def get_stats(self) -> RunStatistics:
        """Return the statistics of the last entry."""

    def get_result(self) -> Result:
        """Return the result of all entries so far."""

    def close(self, *, keep: bool) -> None: ...


class MemoryJournal:
    """The journal of a run that writes nothing."""

    def __init__(self, plan: RunMetadata) -> None:
        self._plan = plan
        self._entries = [JournalEntry(RunStatistics())]

    def append_entry(self, entry: JournalEntry) -> None:
        self._entries.append(entry)

    def get_stats(self) -> RunStatistics:
        return self._entries[-1].stats

    def get_result(self) -> Result:
        return Result(
            **vars(self.get_stats()),
            counterexamples=sort_counterexamples(
                (each for entry in self._entries for each in entry.confirmed), self._plan
            ),
            plan=self._plan,
            history=partial(History.from_parts, [entry.batch for entry in self._entries if entry.batch], self._plan),
        )

    def close(self, *, keep: bool) -> None:
        self._entries = self._entries[:1]
