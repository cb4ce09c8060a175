"""Rules that are Python functions instead of formulas."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.monitors.traces import NOT_SIGNALS, Trace, TraceBatch


@dataclass(frozen=True)
class FunctionRule:
    """Maps a trace of n episodes to their n robustness values, of which those below 0 fail, or to n Booleans.

    The function never sees padding: it is called once for each length that the episodes have.
    """

    function: Callable[[Trace], Any]

    def evaluate_batch(self, trace: Trace, batch: TraceBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the robustness and the verdict sign of each episode, both of shape (B,), as `Spec` does."""
        robustness = np.full(batch.shape[0], np.nan)
        is_valid = np.ones(len(robustness), dtype=bool)
        is_valid[list(batch.errors)] = False
        for length in np.unique(batch.length[is_valid]):
            self._call_function(
                _EpisodeView(trace, batch, np.flatnonzero(is_valid & (batch.length == length))), robustness
            )
        for row in np.flatnonzero(np.isnan(robustness)).tolist():
            batch.errors.setdefault(row, "The spec function returned NaN.")
        return robustness, np.where(robustness < 0, -1.0, 1.0)

    def _call_function(self, episodes: _EpisodeView, robustness: np.ndarray) -> None:
        rows = episodes.rows
        try:
            result = np.asarray(self.function(episodes))
        except InputError:
            raise
        except Exception as error:
            if len(rows) == 1:
                episodes.batch.errors.setdefault(int(rows[0]), f"The spec function raised {error!r}.")
                return
            for half in np.array_split(rows, 2):
                self._call_function(_EpisodeView(episodes.trace, episodes.batch, half), robustness)
            return
        if result.shape != rows.shape or result.dtype.kind not in "biuf":
            raise InputError(
                f"A spec function must return one number for each episode, here of shape {rows.shape}, not "
                f"{result.dtype} of shape {result.shape}. Signals have shape (episodes, samples): reduce with axis=1."
            )
        robustness[rows] = np.where(result, np.inf, -np.inf) if result.dtype == bool else result


class _EpisodeView(Mapping[str, np.ndarray]):
    """Copies of some episodes of equal length, made on demand, so that a NaN counts only in a signal that is read."""

    def __init__(self, trace: Trace, batch: TraceBatch, rows: np.ndarray) -> None:
        self.trace, self.batch, self.rows = trace, batch, rows
        self.names = [name for name in trace if name not in NOT_SIGNALS]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.names else default

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise make_unknown_name_error("signal", name, self.names)
        array, length = np.asarray(self.trace[name]), self.batch.length[self.rows[0]]
        if name == "time" and array.ndim == 1:
            return array[:length].copy()
        values = (np.broadcast_to(array, self.batch.shape) if array.ndim < 2 else array)[self.rows, :length]
        if values.dtype.kind == "f":
            for index, sample, *_ in np.argwhere(np.isnan(values)).tolist():
                row = int(self.rows[index])
                self.batch.errors.setdefault(
                    row, f"Signal {name!r} is NaN at time {self.batch.format_time(row, sample)}."
                )
        return values
