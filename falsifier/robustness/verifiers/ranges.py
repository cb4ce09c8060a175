"""What a model's outputs can be over boxes of inputs."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.robustness.models import get_first_weight, run_model, use_eval_mode
from falsifier.robustness.verifiers import deepgo
from falsifier.robustness.verifiers.enclosures import Bounding, bound_clauses
from falsifier.robustness.verifiers.local_search import run_descent
from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.problem_encoding import read_network
from falsifier.robustness.verifiers.queries import Deadline, DeadlineError
from falsifier.robustness.verifiers.region import Region


class OutputRange(NamedTuple):
    """The result of `output_range`. Each field is (B, outputs).

    Attributes:
        low: A proved lower bound on each output.
        high: A proved upper bound.
        least: The smallest value that the search attained.
        most: The largest value that the search attained.
    """

    low: Tensor
    high: Tensor
    least: Tensor
    most: Tensor


@torch.inference_mode(False)
@torch.no_grad()
def output_bounds(model: Any, low: Any, high: Any, method: Bounding = "crown") -> tuple[Tensor, Tensor]:
    """Compute sound bounds on a model's outputs over boxes of inputs, without splitting.

    Args:
        model: A torch module, a function of tensors, or the result of `read_onnx`.
        low: The lower corners of the boxes, (B, ...).
        high: The upper corners, (B, ...).
        method: "intervals", "fast-lin", "fast-lip", "crown" or "lagrangian".

    Returns:
        The lower and upper bounds on the flattened outputs, each (B, outputs) in float64.

    Raises:
        InputError: A box is invalid, `method` is unknown, or the model has an unsupported operation.
    """
    low, high, centres = _convert_boxes(model, low, high)
    network = read_network(model, centres)
    rows = _make_signed_rows(network.widths[-1], low).expand(len(low), -1, -1, -1)
    below, above = bound_clauses(network, Region(low, high), rows, 0 * rows[..., 0], method).chunk(2, 1)
    return below, -above


@torch.inference_mode(False)
@torch.no_grad()
def output_range(
    model: Any,
    low: Any,
    high: Any,
    method: str = "sherlock",
    *,
    tolerance: float = 1e-3,
    lipschitz: float | None = None,
    timeout: float = 60,
) -> OutputRange:
    """Compute the range of each output over boxes of inputs, to within `tolerance`.

    Args:
        model: A torch module, a function of tensors, or the result of `read_onnx`.
        low: The lower corners of the boxes, (B, ...).
        high: The upper corners, (B, ...).
        method: "sherlock" for piecewise-linear networks, or "deepgo" for boxes with few free inputs.
        tolerance: The gap at which to stop, between a proved bound and an attained value, in output units.
        lipschitz: For "deepgo", the model's Lipschitz constant in Linf. With it, the model may be any function.
        timeout: Seconds for each end of each range. After a timeout the bound is sound but may be looser.

    Returns:
        The proved bounds and the attained extremes.

    Raises:
        InputError: A box or an option is invalid, or `method` does not support the model.
    """
    if method not in ("sherlock", "deepgo"):
        raise make_unknown_name_error("method", method, ("sherlock", "deepgo"))
    if not tolerance > 0 or (lipschitz is not None and method != "deepgo"):
        raise InputError("tolerance must be positive, and lipschitz requires method='deepgo'.")
    low, high, centres = _convert_boxes(model, low, high)
    network = read_network(model, centres) if lipschitz is None else None

    def compute_outputs(points: Tensor) -> Tensor:
        return run_model(model, points.reshape(-1, *centres.shape[1:]))

    def bound_outputs(low: Tensor, high: Tensor) -> Iterator[tuple[float, float]]:
        for row in rows:
            deadline, clause = Deadline(timeout), (row[None], row.new_zeros(1, 1))
            if network is None:
                estimate = deepgo.make_estimator(compute_outputs, centres.dtype, lipschitz or 0, *clause)
            elif method == "deepgo":
                estimate = deepgo.make_fast_lip_estimator(network, *clause)
            else:
                yield _minimise_by_milp(network, low, high, row, tolerance, deadline)
                continue
            yield deepgo.find_minimum(estimate, low, high, deadline, tolerance)[:2]

    with use_eval_mode(model):
        rows = _make_signed_rows(compute_outputs(centres[:1]).numel(), low)
        result = low.new_tensor([list(bound_outputs(*box)) for box in zip(low, high, strict=True)])
    below, above = result.chunk(2, 1)
    return OutputRange(below[..., 0], -above[..., 0], below[..., 1], -above[..., 1])


def _minimise_by_milp(
    network: Network, low: Tensor, high: Tensor, row: Tensor, tolerance: float, deadline: Deadline
) -> tuple[float, float]:
    """Local search gives a value, and the programme either finds a lower one or shows that there is none."""
    from falsifier.robustness.verifiers.milp import encode_network

    def get_output(points: Tensor) -> Tensor:
        return network(points) @ row[0]

    zero, rng = row.new_zeros(1), torch.Generator().manual_seed(0)
    bound, solved, point, best = -torch.inf, -torch.inf, None, float(get_output((low + high) / 2))
    with suppress(DeadlineError), deadline.set_active():
        region = Region(low[None], high[None])
        bound = float(bound_clauses(network, region, row[None, None], zero[None, None], "crown"))
        best = float(get_output(run_descent(get_output, low[None], high[None], sum(network.widths), rng)).min())
        if not best - bound <= tolerance:
            gap = tolerance / 2 / max(abs(bound), abs(best), 1)
            solved, point = encode_network(network, low, high).find_minimum(
                row, zero, (-torch.inf, best + tolerance), gap, deadline
            )
    best = best if point is None else min(best, float(get_output(point.clamp(low, high))))
    return (max(bound, solved) if solved <= best else bound), best


def _make_signed_rows(outputs: int, like: Tensor) -> Tensor:
    eye = torch.eye(outputs, dtype=like.dtype, device=like.device)
    return torch.cat([eye, -eye])[:, None]


def _convert_boxes(model: Any, low: Any, high: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return `low` and `high` as (B, inputs) in float64, and the box centres in the model's shape and dtype."""
    like = get_first_weight(model)
    if like is None:
        like = low if isinstance(low, Tensor) and low.is_floating_point() else torch.zeros(())
    low, high = (torch.as_tensor(side, dtype=torch.float64, device=like.device).detach() for side in (low, high))
    if low.shape != high.shape or low.ndim < 2 or not low.numel():
        raise InputError(f"low and high must be batches of one shape, not {tuple(low.shape)} and {tuple(high.shape)}.")
    if not (low.isfinite() & high.isfinite() & (low <= high)).all():
        raise InputError("low and high must be finite, with no low above its high.")
    return low.flatten(1), high.flatten(1), ((low + high) / 2).to(like.dtype)
