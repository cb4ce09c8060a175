"""Helpers for gradient-free methods, which query many points per input."""

import torch
from torch import Tensor

from falsifier.robustness.model_oracle import Adversary, QueryResult

_MAX_BATCH_VALUES = 1 << 23


def split_rows(adversary: Adversary, rows: Tensor, points: int) -> tuple[Tensor, ...]:
    """`rows` in parts that are small enough to hold `points` points for each."""
    return rows.split(max(_MAX_BATCH_VALUES // (points * adversary.x[0].numel()), 1)) if len(rows) else ()


def probe_points(adversary: Adversary, points: Tensor, rows: Tensor, witness: Tensor | None = None) -> QueryResult:
    """Probe K `points` (B, K, ...) for each of `rows`. The result's `met` and `value` are (B, K)."""
    shape, witness = points.shape[:2], None if witness is None else witness.flatten(0, 1)
    probe = adversary.probe(points.flatten(0, 1), rows.repeat_interleave(shape[1]), witness=witness)
    return QueryResult(probe.met.view(shape), probe.value.view(shape), probe.objective, probe.gradient)


def get_spatial_axes(x: Tensor) -> list[int]:
    """Return the spatial axes of the batch `x`: those longer than 4, if there are at least two."""
    axes = [axis for axis in range(1, x.ndim) if x.shape[axis] > 4]
    return axes if len(axes) > 1 else []


def get_value_range(x: Tensor) -> float:
    """The scale of the inputs' values."""
    return float(x.max() - x.min()) or 1.0


def take_at(values: Tensor, columns: Tensor) -> Tensor:
    """`values[b, columns[b]]` for each b."""
    return values[torch.arange(len(values), device=values.device), columns]
