"""Raises a bound by ascent on the multipliers of its Lagrangian relaxation (Dvijotham et al. 2018).

There are three kinds: the slope of the line under each undecided ReLU, a weight for each inequality of a conjunction,
and a multiplier (`pushes`) for each ReLU with a fixed phase. Any feasible values give a sound bound.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from falsifier.robustness.verifiers.activations import RELU
from falsifier.robustness.verifiers.bounds import LinearBounds, Relaxation
from falsifier.robustness.verifiers.network import sum_terms
from falsifier.robustness.verifiers.region import dot_rows

_SLOPE_RATE, _WEIGHT_RATE, _PUSH_RATE, _DECAY = 0.4, 0.5, 0.05, 0.9


class Dual(NamedTuple):
    bound: Tensor
    """(B,). Where it is positive, no input of the region with these phases meets every inequality."""
    linear: LinearBounds
    """One row for each step."""
    weights: Tensor
    pushes: Tensor
    before: dict[int, Tensor]
    """Each layer before its activation, at the relaxed network's last minimum."""


@dataclass
class _Adam:
    """torch.optim takes longer to import than most proofs take."""

    rate: float
    mean: Tensor | float = 0.0
    square: Tensor | float = 0.0
    steps: int = 0

    def compute_step(self, gradient: Tensor) -> Tensor:
        self.steps += 1
        self.mean, self.square = gradient + 0.5 * self.mean, gradient * gradient + 0.9 * self.square
        scale = self.rate * _DECAY**self.steps * 0.5 / (1 - 0.5**self.steps) * (10 * (1 - 0.9**self.steps)) ** 0.5
        return self.mean * (self.square + 1e-60).rsqrt_().mul_(scale)


def optimise_dual(
    relaxation: Relaxation,
    rows: Tensor,
    offsets: Tensor,
    steps: int,
    *,
    weights: Tensor | None = None,
    phases: Tensor | None = None,
    pushes: Tensor | None = None,
) -> Dual:
    """Bounds a weighted sum of rows (B, R, outputs) @ output + offsets (B, R) from below.

    `phases` and `pushes` hold all layers side by side. A phase is 1 where z >= 0 is assumed, -1 for z <= 0, else 0.
    """
    network, last = relaxation.network, len(relaxation.low) - 1
    relaxation = replace(relaxation, lines=dict(relaxation.lines))
    offsets = relaxation.subtract_error(rows, offsets)
    weights = torch.ones_like(offsets) if weights is None else weights
    pushes = offsets[:, :0] if pushes is None else pushes.clone()
    relus = {i: network.columns[i] for i, layer in enumerate(network.layers) if layer.activation is RELU}
    fixed = {i: phases[:, part].to(rows) for i, part in relus.items() if phases is not None and phases[:, part].any()}
    free = {i: relaxation.is_unstable(i).to(rows) for i in relus} if steps else {}
    slope_steps, push_steps = {i: _Adam(_SLOPE_RATE) for i in free}, {i: _Adam(_PUSH_RATE) for i in fixed}
    weight_steps, history = _Adam(_WEIGHT_RATE), []
    for step in range(steps + 1):
        targets = {i: (-phase * pushes[:, relus[i]])[:, None] for i, phase in fixed.items()}
        linear = relaxation.substitute_layers({**targets, last: weights[:, None] @ rows}, keep=True)
        history.append((linear.slope, linear.shift + dot_rows(weights[:, None], offsets)))
        before = _evaluate_minimiser(relaxation, linear)
        if step == steps:
            break
        for i in free.keys() & linear.through.keys():
            lines, gradient = relaxation.lines[i], linear.through[i][:, 0].relu() * before[i] * free[i]
            slope = (lines.lower_slope + slope_steps[i].compute_step(gradient)).clamp_(0, 1)
            relaxation.lines[i] = lines._replace(lower_slope=slope)
        for i, phase in fixed.items():
            pushes[:, relus[i]] = (pushes[:, relus[i]] + push_steps[i].compute_step(-phase * before[i])).relu()
        if rows.shape[1] > 1:
            values = dot_rows(rows, before[last]) + offsets
            weights = weights * weight_steps.compute_step(values - dot_rows(weights[:, None], values)).exp()
            weights = weights / weights.sum(1, keepdim=True)
    slopes, shifts = zip(*history, strict=True)
    linear = LinearBounds(torch.cat(slopes, 1), torch.cat(shifts, 1), linear.through)
    return Dual(relaxation.get_minimum(linear).amax(1), linear, weights, pushes, before)


def _evaluate_minimiser(relaxation: Relaxation, linear: LinearBounds) -> dict[int, Tensor]:
    """Runs the relaxed network where its bound is least, which gives the bound's gradient in every multiplier."""
    values = [relaxation.region.get_minimiser(linear.slope[:, 0])]
    before = {0: values[0]}
    for i, layer in enumerate(relaxation.network.layers[1:], 1):
        before[i] = z = sum_terms(layer.terms, values) + layer.bias
        if i in linear.through:
            lines = relaxation.lines[i]
            below = lines.lower_shift.addcmul(lines.lower_slope, z)
            above = lines.upper_shift.addcmul(lines.upper_slope, z)
            z = torch.where(linear.through[i][:, 0] >= 0, below, above)
        values.append(z)
    return before
