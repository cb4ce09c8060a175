"""Validates a user's trace and converts it to the batch layout that the monitor uses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error

Trace = Mapping[str, Any]

NOT_SIGNALS = ("length", "rejected", "diagnosis")
DOUBLE_PRECISION = float(np.finfo(np.float64).eps)


class LogTrace(dict[str, np.ndarray]):
    """The trace of a log, with the unit that the log states for each signal that has one."""

    def __init__(self, arrays: Mapping[str, np.ndarray], units: Mapping[str, str]) -> None:
        super().__init__(arrays)
        self.units = units


@dataclass(frozen=True, eq=False)
class TraceBatch:
    """B episodes of at most T samples. The arrays may be the caller's own, so nothing writes to them."""

    time: np.ndarray
    """Seconds: (1, T) if the episodes share it, else (B, T)."""
    signals: Mapping[str, np.ndarray]
    """Each (B, T), float64."""
    length: np.ndarray
    """(B,), each from 1 to T."""
    single: bool = False
    """Whether the caller gave one episode with no batch axis."""
    precision: float = DOUBLE_PRECISION
    """The relative rounding error of the caller's timestamps."""
    errors: dict[int, str] = field(default_factory=dict)
    """The first error message of each episode that cannot be evaluated, by row index."""
    units: Mapping[str, str] = field(default_factory=dict)
    """As `LogTrace.units`."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.length), self.time.shape[1]

    @cached_property
    def valid(self) -> np.ndarray | bool:
        """(B, T), false on padding; simply True if there is none."""
        samples = self.shape[1]
        return bool((self.length == samples).all()) or np.arange(samples) < self.length[:, None]

    def get_time(self, row: int, sample: int) -> float:
        return float(self.time[row if len(self.time) > 1 else 0, sample])

    def format_time(self, row: int, sample: int) -> str:
        """A sample's time for a message, without the digits that are only rounding."""
        return f"{self.get_time(row, sample):.{13 if self.precision == DOUBLE_PRECISION else 7}g} s"

    def record_errors(self, invalid: np.ndarray, problem: str, advice: str = "") -> None:
        """Record `problem` as the error of each episode that has a true sample in `invalid`."""
        invalid = np.broadcast_to(invalid & self.valid, self.shape)
        for row in np.flatnonzero(invalid.any(axis=1)).tolist():
            self.errors.setdefault(
                row, f"{problem} at time {self.format_time(row, int(invalid[row].argmax()))}.{advice}"
            )

    def raise_errors(self) -> None:
        if self.errors:
            row = min(self.errors)
            raise InputError(self.errors[row] if self.single else f"Episode {row}: {self.errors[row]}")


def has_nan(values: np.ndarray) -> bool:
    """One pass and no temporary array, since a minimum is NaN if any value is."""
    return bool(np.isnan(values.min(initial=0.0)))


def read_signal(trace: Trace, name: str) -> np.ndarray:
    if name not in trace:
        raise make_unknown_name_error(
            "signal", name, (array for array in trace if array != "time" and array not in NOT_SIGNALS)
        )
    try:
        values = trace[name]
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.filled(values.astype(np.float64), np.nan)
        values = np.asarray(values)
        if values.dtype.kind not in "biufO":
            raise TypeError(f"its type is {values.dtype}")
        return np.asarray(values, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name!r} is not an array of numbers: {error}.") from None


def to_trace_batch(trace: Trace, names: Iterable[str]) -> TraceBatch:
    """Return the signals `names` as a batch. Errors of the whole trace are raised; those of episodes are recorded."""
    if not hasattr(trace, "keys"):
        raise InputError(f"A trace maps 'time' and each signal's name to an array, and is not {type(trace).__name__}.")
    if "time" not in trace:
        raise InputError("The trace has no 'time'. Give the time of each sample, in seconds.")
    time = read_signal(trace, "time")
    signals = {name: read_signal(trace, name) for name in names}
    episodes = _count_episodes(trace, time, signals)
    shape = (1 if episodes is None else episodes, time.shape[-1])
    errors: dict[int, str] = {}
    length = _read_length(None if "length" in signals else trace.get("length"), shape, episodes is None, errors)
    time = np.atleast_2d(time)
    _check_time(time, length, errors)
    batch = TraceBatch(
        time,
        {name: array if array.shape == shape else np.broadcast_to(array, shape) for name, array in signals.items()},
        length,
        single=episodes is None,
        precision=2.0**-23 if getattr(trace["time"], "dtype", None) == np.float32 else DOUBLE_PRECISION,
        errors=errors,
        units=trace.units if isinstance(trace, LogTrace) else {},
    )
    for name, values in signals.items():
        if has_nan(values):
            batch.record_errors(np.isnan(values), f"Signal {name!r} is NaN")
    return batch


def _count_episodes(trace: Trace, time: np.ndarray, signals: Mapping[str, np.ndarray]) -> int | None:
    """B, or None if the trace has no batch axis."""
    if time.ndim not in (1, 2):
        raise InputError(f"'time' has shape {time.shape}, and must have shape (T,) or (B, T).")
    samples = time.shape[-1]
    if samples == 0:
        raise InputError("The trace is empty: it has no samples.")
    episodes = len(time) if time.ndim == 2 else None
    for name, values in signals.items():
        if episodes is None and values.ndim == 2:
            episodes = len(values)
        if values.shape not in ((samples,), (episodes, samples)):
            expected = f"({samples},) or ({'B' if episodes is None else episodes}, {samples})"
            raise InputError(
                f"Signal {name!r} has shape {values.shape}. To match 'time' it must have shape {expected}."
            )
    if episodes is None and signals.keys() <= {"time"}:
        others = (np.asarray(trace[name]) for name in trace if name not in NOT_SIGNALS)
        return next((len(array) for array in others if array.shape[1:] == (samples,)), None)
    return episodes


def _read_length(raw_length: Any, shape: tuple[int, int], single: bool, errors: dict[int, str]) -> np.ndarray:
    episodes, samples = shape
    if raw_length is None or (single and np.size(raw_length) == samples > 1):  # A log's column may be called "length".
        return np.full(episodes, samples, dtype=np.int64)
    length = np.atleast_1d(raw_length)
    is_count = length.dtype.kind in "iuf" and np.all((length >= 0) & (length <= samples) & (length == length.round()))
    if length.shape != (episodes,) or not is_count:
        raise InputError(f"'length' must have shape ({episodes},) and hold whole numbers from 0 to {samples}.")
    errors.update(dict.fromkeys(np.flatnonzero(length == 0).tolist(), "The trace is empty: it has no samples."))
    return np.maximum(length, 1).astype(np.int64)


def _check_time(time: np.ndarray, length: np.ndarray, errors: dict[int, str]) -> None:
    increases = time[:, 1:] > time[:, :-1]
    if increases.all() and np.isfinite(time[:, 0]).all() and np.isfinite(time[:, -1]).all():
        return
    shared = len(time) != len(length)
    invalid = ~np.isfinite(time)
    invalid[:, 1:] |= ~increases
    invalid &= np.arange(time.shape[1]) < (length.max(initial=0) if shared else length[:, None])
    for row in np.flatnonzero(invalid.any(axis=1)).tolist():
        sample = int(invalid[row].argmax())
        now, before = time[row, sample], time[row, sample - 1]
        if not np.isfinite(now):
            problem = f"Time is {now} at sample {sample}."
        else:
            description = "runs backwards" if now < before else "stands still"
            problem = f"Time {description} at sample {sample}: {now:.12g} s follows {before:.12g} s. It must increase."
        if shared:
            raise InputError(problem)
        errors.setdefault(row, problem)
        length[row] = 1
