"""Global minimisation of a Lipschitz function of a few inputs, after DeepGO (Ruan et al., 2018)."""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.verifiers.enclosures import bound_clauses
from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.queries import Deadline, DeadlineError, check_deadline
from falsifier.robustness.verifiers.region import Region

Estimator = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
"""From boxes (B, inputs) to a point of each, the function's value there, and a lower bound on it over the box."""

_BATCH, _MIN_WIDTH = 256, 2.0**-24


def make_fast_lip_estimator(network: Network, rows: Tensor, offsets: Tensor) -> Estimator:
    """Return an estimator of the minimum over clauses (C, R, outputs) of their largest row, bounded by Fast-Lip."""

    def estimate_minimum(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        clauses = rows.expand(len(low), *rows.shape), offsets.expand(len(low), *offsets.shape)
        bounds, points = bound_clauses(network, Region(low, high), *clauses, "fast-lip"), (low + high) / 2
        return points, _evaluate_rows(network(points), rows, offsets).amax(2).amin(1), bounds.amin(1)

    return estimate_minimum


def make_estimator(
    function: Callable[[Tensor], Tensor], dtype: torch.dtype, lipschitz: float, rows: Tensor, offsets: Tensor
) -> Estimator:
    """Like `make_fast_lip_estimator`, for any `function` with the Lipschitz constant `lipschitz` in Linf."""
    if not 0 <= lipschitz < math.inf:
        raise InputError(f"lipschitz must be a finite number, 0 or more, not {lipschitz!r}.")

    def estimate_minimum(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points = ((low + high) / 2).to(dtype)
        values = _evaluate_rows(function(points).reshape(len(low), -1).to(rows), rows, offsets)
        radius = torch.maximum(high - points, points - low).amax(1) * (1 + 1e-9)
        bounds = values - lipschitz * radius[:, None, None] * rows.abs().sum(2)
        return points, values.amax(2).amin(1), bounds.amax(2).amin(1)

    return estimate_minimum


def _evaluate_rows(outputs: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
    return torch.einsum("bo,cro->bcr", outputs, rows) + offsets


def find_minimum(
    estimate: Estimator, low: Tensor, high: Tensor, deadline: Deadline, tolerance: float | None = None
) -> tuple[float, float, Tensor]:
    """A lower bound on the minimum over a box, the least value seen, and where. It goes on until the two are within
    `tolerance`, or with none until the minimum's sign is known. The bound holds even if time runs out."""
    widths = (high - low).clamp(min=1e-300)
    minimum, best, bound = math.inf, (low + high) / 2, math.inf
    stack = [(low[None], high[None], -math.inf)]
    with suppress(DeadlineError), deadline.set_active():
        while stack and (tolerance is not None or minimum >= 0):
            check_deadline()
            points, values, bounds = estimate(*stack[-1][:2])
            low, high, _ = stack.pop()  # only now, so that a timeout in `estimate` keeps these boxes' bound
            values, bounds = values.where(values.isfinite(), math.inf), bounds.where(bounds.isfinite(), -math.inf)
            if values.min() < minimum:
                minimum, best = float(values.min()), points[values.argmin()]
            fraction, axis = ((high - low) / widths).max(1)
            done = (bounds > (0 if tolerance is None else minimum - tolerance)) | (fraction < _MIN_WIDTH)
            bound = min(bound, float(bounds.where(done, math.inf).min()))
            if done.all():
                continue
            remaining = (~done).nonzero()[:, 0]
            for part in remaining[bounds[remaining].argsort(descending=True)].split(_BATCH):
                cut = torch.nn.functional.one_hot(axis[part], len(widths)).bool()
                first, last = low[part], high[part]
                middle = (first + last) / 2
                halves = torch.cat([first, middle.where(cut, first)]), torch.cat([middle.where(cut, last), last])
                stack.append((*halves, float(bounds[part].min())))
    return min([bound, *(pending for *_, pending in stack)]), minimum, best
