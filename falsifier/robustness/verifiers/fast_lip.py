"""Fast-Lip (Weng et al., 2018): bounds the gradient over a region by intervals, and so how far a function can fall."""

import torch
from torch import Tensor

from falsifier.robustness.verifiers.bounds import Relaxation, relax_network
from falsifier.robustness.verifiers.queries import check_deadline
from falsifier.robustness.verifiers.region import Region, dot_rows


def bound_gradient(relaxation: Relaxation, rows: Tensor) -> tuple[Tensor, Tensor]:
    """For functions (B, R, outputs) of the output, return the greatest magnitude of each entry of their gradients,
    (B, R, inputs), and the greatest change (B, R) that the noise of all neurons can cause."""
    network, error = relaxation.network, torch.zeros_like(rows[..., 0])
    pending = {len(network.layers) - 1: (rows, torch.zeros_like(rows))}
    for i in range(len(network.layers) - 1, 0, -1):
        if i not in pending:
            continue
        check_deadline()
        layer, (middle, radius) = network.layers[i], pending.pop(i)
        lower, upper = (slope[:, None] for slope in layer.activation.bound_slope(relaxation.low[i], relaxation.high[i]))
        size = middle.abs() + radius
        error = error + dot_rows(size * upper, relaxation.noise[i])  # NaN where the slopes are unknown
        middle, radius = middle * (upper + lower) / 2, radius * upper + middle.abs() * (upper - lower) / 2
        radius = radius + network.rounding * size + 1e-100
        for (source, linear), (_, absolute) in zip(layer.terms, layer.absolute, strict=True):
            earlier = pending.get(source, (0, 0))
            pending[source] = linear.apply_transpose(middle) + earlier[0], absolute.apply_transpose(radius) + earlier[1]
    return (pending[0][0].abs() + pending[0][1]) * (1 + network.rounding), error * (1 + network.rounding)


def bound_by_lipschitz(relaxation: Relaxation, rows: Tensor, offsets: Tensor) -> Tensor:
    """Lower bounds (B, R) on rows @ output + offsets: the value at the centre, less the most that it can fall."""
    region = relaxation.region
    centre = (region.low + region.high) / 2 if region.centre is None else region.centre
    at_centre = relax_network(relaxation.network.in_real_arithmetic, Region(centre, centre), tighten=False)
    value = at_centre.bound_by_intervals(rows, offsets)
    radius = torch.maximum(region.high - centre, centre - region.low)
    moves = Region(-radius, radius, None if region.centre is None else 0 * centre, region.radius, region.order)
    gradient, error = bound_gradient(relaxation, rows)
    return value + moves.get_minimum(gradient) * (1 + relaxation.network.rounding) - error
