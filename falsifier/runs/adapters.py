"""Adapts a function that simulates one scene to the batched system interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.core.system import System, Trace
from falsifier.errors import InputError
from falsifier.runs.evaluator import format_traceback
from falsifier.space import Scenes

Simulate = Callable[[Any], Mapping[str, Any] | None]


class Scene(dict[str, Any]):
    """One scene: each factor's value, and the `seed` of its episode."""

    seed: int

    def __init__(self, scenes: Scenes, row: int) -> None:
        super().__init__({name: each[row] if each.ndim > 1 else each.item(row) for name, each in scenes.items()})
        self.seed = int(scenes.seeds[row])


def batched(simulate: Simulate) -> System:
    """Return a system that calls `simulate(scene)` for each scene of a batch.

    Args:
        simulate: Takes a dictionary of factor values with a `seed` attribute, from which it should draw all random
            numbers. Returns `"time"` in seconds and each signal, all of shape (T,), or None to reject the scene. T may
            differ between scenes. An exception marks only that episode as an error.

    Returns:
        A system that returns NaN-padded arrays of shape (B, T). It raises InputError if a trace is malformed.

    >>> from falsifier import Integer, Space
    >>> system = batched(lambda scene: {"time": range(scene["n"]), "y": [1.0] * scene["n"]})
    >>> system(Space(n=Integer(1, 5)).scenes([{"n": 2}, {"n": 3}]))["length"].tolist()
    [2, 3]
    """
    return PerSceneSystem(simulate)


@dataclass(frozen=True, eq=False)
class PerSceneSystem:
    """A system that simulates scenes sequentially, so a worker pool can split its batches at no cost."""

    simulate: Simulate

    def __call__(self, scenes: Scenes) -> Trace:
        traces: dict[int, dict[str, np.ndarray]] = {}
        errors = np.full(scenes.count, None)
        for row in range(scenes.count):
            try:
                trace = self.simulate(Scene(scenes, row))
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                errors[row] = format_traceback(error)
            else:
                if trace is not None:
                    traces[row] = _parse_signals(trace)
        return _pad_traces(traces, errors)


def _parse_signals(trace: Any) -> dict[str, np.ndarray]:
    if not hasattr(trace, "keys") or "time" not in trace:
        raise InputError('The function must return a dictionary of "time" and its signals, or None to reject a scene.')
    try:
        arrays = {name: _copy_samples(values) for name, values in trace.items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"Each signal must be a sequence of numbers: {error}.") from None
    for name, values in arrays.items():
        if values.ndim != 1 or values.shape != arrays["time"].shape:
            raise InputError(f'{name!r} has shape {values.shape}; it and "time" must both have one value a sample.')
    return arrays


def _copy_samples(values: Any) -> np.ndarray:
    """A masked sample becomes NaN. float32 is kept, since it tells the monitor how far timestamps are rounded."""
    dtype = np.float32 if getattr(values, "dtype", None) == np.float32 else np.float64
    return np.ma.filled(values.astype(dtype), np.nan) if np.ma.is_masked(values) else np.array(values, dtype)


def _pad_traces(traces: Mapping[int, dict[str, np.ndarray]], errors: np.ndarray) -> Trace:
    """Stack the traces with NaN padding. An episode that lacks a signal of the spec thus becomes an error."""
    length = np.zeros(len(errors), np.int64)
    length[list(traces)] = [len(trace["time"]) for trace in traces.values()]
    names = dict.fromkeys(["time", *(name for trace in traces.values() for name in trace)])
    padded = {name: np.full((len(length), int(length.max(initial=1))), np.nan) for name in names}
    if traces and all(trace["time"].dtype == np.float32 for trace in traces.values()):
        padded["time"] = padded["time"].astype(np.float32)
    for row, trace in traces.items():
        for name, values in trace.items():
            padded[name][row, : len(values)] = values
        if not length[row]:
            errors[row] = "The trace has no samples."
    return padded | {"length": length, "rejected": length == 0, "exception": errors}
