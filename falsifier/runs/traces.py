"""Checks what a system returns, before a monitor reads it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from falsifier.core.system import Trace
from falsifier.errors import InputError

PER_EPISODE = ("length", "rejected", "diagnosis", "exception")


def validate_trace(trace: Any, count: int, required: Iterable[str]) -> dict[str, np.ndarray]:
    """Return the trace of `count` episodes as arrays, or raise an InputError that names the wrong shape.

    The signals in `required` must have shape (B, T). Other signals with another shape are dropped.
    """
    if not isinstance(trace, Mapping):
        raise InputError(f'A system must return a dictionary of "time" and its signals, not {type(trace).__name__}.')
    if "time" not in trace:
        raise InputError(f'The system returned no "time" (in seconds), only: {", ".join(map(str, trace))}.')
    time = _to_array("time", trace["time"])
    if not time.size or time.shape[:-1] not in ((), (count,)) or not time.ndim:
        raise InputError(f'"time" must have shape (T,) or ({count}, T) for {count} scenes, and has shape {time.shape}.')
    shape = (count, time.shape[-1])
    arrays, required = {"time": time}, set(required) - {"time"}
    for name, values in trace.items():
        if name in required:
            arrays[name] = _to_array(name, values)
            if arrays[name].shape != shape:
                raise InputError(
                    f"The signal {name!r} must have shape {shape}, one row for each of {count} scenes and one column "
                    f"for each of {shape[1]} times, and has shape {arrays[name].shape}. "
                    "The number of scenes is scenes.count, not len(scenes). "
                    "For a function that simulates one scene, use falsifier.batched."
                )
        elif name in PER_EPISODE or (name != "time" and _get_shape(values) == shape):
            arrays[name] = _to_array(name, values) if np.ma.is_masked(values) else np.asarray(values)
    _check_extras(arrays, shape)
    return arrays


def select_signals(trace: Trace, rows: np.ndarray | slice) -> dict[str, np.ndarray]:
    """Return the time, lengths and signals of `rows` of a validated trace."""
    part = {name: values[rows] for name, values in trace.items() if values.ndim == 2 or name == "length"}
    return {"time": trace["time"]} | part


def extract_episode(trace: Trace, row: int) -> dict[str, np.ndarray]:
    """The time and signals of one episode of a checked trace, each of shape (T,), without padding."""
    end = trace["length"][row] if "length" in trace else None
    return {"time": trace["time"][:end]} | {name: each[row, :end] for name, each in trace.items() if each.ndim == 2}


def _get_shape(values: Any) -> tuple[int, ...] | None:
    try:
        return np.shape(values)
    except ValueError:  # ragged
        return None


def _to_array(name: str, values: Any) -> np.ndarray:
    try:
        array = np.ma.filled(values.astype(float), np.nan) if np.ma.is_masked(values) else np.asarray(values)
    except ValueError:
        raise InputError(
            f'The rows of {name!r} differ in length. Pad them and return "length", or use falsifier.batched.'
        ) from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"The system must return real numbers for {name!r}, not {array.dtype}.")
    return array


def _check_extras(arrays: Mapping[str, np.ndarray], shape: tuple[int, int]) -> None:
    for name in PER_EPISODE:
        if name in arrays and arrays[name].shape != shape[:1]:
            raise InputError(f'"{name}" must have shape {shape[:1]}, and has shape {arrays[name].shape}.')
    length = arrays.get("length")
    if length is not None and (length.dtype.kind not in "iu" or length.min() < 0 or length.max() > shape[1]):
        raise InputError(f'"length" must hold whole numbers of samples, at most {shape[1]}.')
