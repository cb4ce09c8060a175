"""Looks for counterexamples of a `BoxQuery`, which is far cheaper than to find them by splitting."""

from collections.abc import Callable

import torch
from torch import Tensor

from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.queries import BoxQuery, check_deadline

_NEURONS, _STARTS, _STEPS, _TRIALS = 2**19, 32, 16, 8
_MARGIN_TOLERANCE = 1e-6  # relative to the outputs: the model's rounding error can flip the sign of such a margin
_ROUNDING_TRIALS = 256


def run_descent(
    objective: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, size: int, rng: torch.Generator
) -> Tensor:
    """Points where `objective` is low: the best of many samples of the boxes (B, inputs), after signed gradient steps.
    `size` is the number of neurons that one evaluation takes."""
    box = torch.randint(len(low), (max(_NEURONS // size, _STARTS),), generator=rng).to(low.device)
    # A third of the coordinates fall on a face, where the extremes of a piecewise-linear function tend to lie.
    fractions = (torch.rand(len(box), low.shape[1], generator=rng).to(low) * 1.5 - 0.25).clamp(0, 1)
    points = low[box].lerp(high[box], fractions)
    lowest, chosen = objective(points).topk(_STARTS, largest=False)
    best = points = points[chosen]
    low, high = low[box[chosen]], high[box[chosen]]
    stride = (high - low) * torch.logspace(-0.5, -2, _STARTS)[:, None].flip(0).to(low)
    for _ in range(_STEPS):
        with torch.enable_grad():
            values = objective(points := points.detach().requires_grad_())
            (gradient,) = torch.autograd.grad(values.sum(), points)
        best, lowest = torch.where((values < lowest)[:, None], points, best), values.fmin(lowest)
        points, stride = (points - stride * gradient.sign()).clamp(low, high), stride * 0.8
    return best


def confirm_points(network: Network, query: BoxQuery, points: Tensor) -> tuple[Tensor | None, Tensor]:
    """A counterexample among the points, once they are rounded into the case's box, if any; and their margins."""
    points = query.clamp_points(points)
    outputs = network(points.to(query.low))
    margins = query.get_margin(outputs)
    lowest, order = margins.topk(min(_TRIALS, len(margins)), largest=False)
    near = order[lowest <= _MARGIN_TOLERANCE * (1 + outputs[order].abs().amax(1))]
    return next((points[i] for i in near if query.confirm(points[i])), None), margins


def find_violation(network: Network, query: BoxQuery, low: Tensor, high: Tensor, rng: torch.Generator) -> Tensor | None:
    points = run_descent(lambda x: query.get_margin(network(x)), low, high, sum(network.widths), rng)
    return confirm_points(network, query, points)[0]


def search_rounding_errors(query: BoxQuery, point: Tensor, rng: torch.Generator) -> Tensor | None:
    """Return a counterexample near `point` (inputs,), where the margin is within the model's rounding error, or None.

    The Network cannot predict that error, so every candidate runs on the real model. The last candidate is `point`
    rounded to the nearest value of the model's dtype, which may be just outside `case.inner`.
    """
    scales = torch.logspace(-7, 0, _ROUNDING_TRIALS, dtype=torch.double)[:, None]
    steps = (torch.randn(_ROUNDING_TRIALS, len(point), generator=rng) * scales).to(point) * (query.high - query.low)
    for candidate in (query.clamp_points(point), *query.clamp_points(point + steps), point.to(query.inner[0])):
        check_deadline()
        if query.confirm(candidate):
            return candidate
    return None
