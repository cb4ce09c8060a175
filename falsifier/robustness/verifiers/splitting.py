"""How a domain is made smaller: by clipping its box, and by the choice of an input or a ReLU to split."""

import torch
from torch import Tensor

from falsifier.robustness.verifiers.bounds import LinearBounds, Relaxation
from falsifier.robustness.verifiers.lagrangian import Dual
from falsifier.robustness.verifiers.network import sum_terms
from falsifier.robustness.verifiers.region import dot_rows, round_down, round_up

_SLACK = 0.4  # a discount, since slack that is carried through absolute weights is overstated


def clip_box(relaxation: Relaxation, linear: LinearBounds) -> tuple[Tensor, Tensor]:
    """The part of each box where every one of the linear lower bounds can be at most 0. It may be empty."""
    low, high = relaxation.low[0][:, None], relaxation.high[0][:, None]
    max_width = round_up(-relaxation.get_minimum(linear)[..., None] / linear.slope.abs()).nan_to_num(torch.inf)
    lows = torch.where(linear.slope < 0, round_down(high - max_width), low)
    highs = torch.where(linear.slope > 0, round_up(low + max_width), high)
    return lows.maximum(low).amax(1), highs.minimum(high).amin(1)


def score_neurons(relaxation: Relaxation, dual: Dual) -> dict[int, Tensor]:
    """Return, by layer, each unstable neuron's contribution (B, width) to the relaxation error of the bound."""
    scores = {}
    for i, rows in dual.linear.through.items():
        lines, rows = relaxation.lines[i], rows[:, 0]
        height = lines.upper_shift - lines.lower_shift
        scores[i] = (rows.clamp(max=0).abs() + 0.5 * rows.relu()) * height * relaxation.is_unstable(i)
    return scores


def score_inputs(relaxation: Relaxation, dual: Dual, free: Tensor) -> Tensor:
    """For each of the `free` inputs, what the bound loses per unit of its width.

    A neuron's cost is shared among the inputs by how much of its range is due to each: directly, and through the slack
    of earlier neurons. Without the second, a deep network's boxes become thin without a tighter bound.
    """
    network, widths = relaxation.network, (relaxation.high[0] - relaxation.low[0])[:, free]
    costs, scores = score_neurons(relaxation, dual), torch.zeros_like(widths)
    tangents = [torch.nn.functional.one_hot(free, network.widths[0]) * widths[..., None]]
    slacks = [torch.zeros_like(tangents[0])]
    for i, layer in enumerate(network.layers[1:-1], 1):
        lines = relaxation.lines[i]
        tangent, slack = sum_terms(layer.terms, tangents), sum_terms(layer.absolute, slacks)
        fractions = tangent.abs().add_(slack, alpha=_SLACK)
        fractions /= fractions.sum(1, keepdim=True) + 1e-100
        slope, height = lines.upper_slope[:, None], (lines.upper_shift - lines.lower_shift)[:, None]
        tangents.append(tangent * slope)
        slacks.append((slack * slope).addcmul_(fractions, height))
        if i in costs:
            scores += dot_rows(fractions, costs[i])
    return scores / (widths + 1e-200)
