"""Steepest ascent of the loss within a radius: one step (Goodfellow et al., 2014) or many (Madry et al., 2017)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from falsifier.robustness.classification import LabelledTarget, Misclassified
from falsifier.robustness.method import check_fields, check_radius
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.models import are_probabilities
from falsifier.robustness.problem import Problem
from falsifier.robustness.tensors import align_dims, filter_rows, take_rows, to_2d, to_unit_norm
from falsifier.runs.validation import validate_integer


def get_direction(adversary: Adversary, gradient: Tensor, x: Tensor, rows: Tensor) -> Tensor:
    """Return the steepest unit step. Except in Linf, it omits the values that are blocked by their bounds."""
    if adversary.distance.kind == "linf":
        return gradient.sign()
    signs = take_rows(adversary.low, rows).sub_(x).sign_(), take_rows(adversary.high, rows).sub_(x).sign_()
    return to_unit_norm(gradient.abs().mul_(gradient.sign().clamp_(*signs)))


def get_step_size(adversary: Adversary) -> Tensor:
    """The length of a step from an input to the edge of its region: for each value in Linf, and else in L2."""
    x, radius, kind = adversary.x, adversary.distance.radius, adversary.distance.kind
    assert radius is not None
    widths = adversary.high - adversary.low
    if kind == "linf":
        return widths.clamp_max(radius)
    diameter = align_dims(to_2d(widths).norm(dim=1), x)
    if kind == "l2":
        return diameter.clamp_max(radius)
    diameter = diameter.nan_to_num(posinf=10 * (radius + to_2d(x).norm(dim=1).max().item()))
    edge = adversary.distance.project_points(x, x + diameter * to_unit_norm(adversary.normal(*x.shape)))
    return align_dims(to_2d(edge - x).norm(dim=1), x)


def run_ascent(
    adversary: Adversary, x: Tensor, steps: int, slope: Callable[[Tensor, Tensor], Tensor], cost: int
) -> Tensor:
    """Moves `x` along the gradients that `slope(points, rows)` gives for `cost` queries each, in steps that shrink."""
    lengths, x = get_step_size(adversary), x.clone()
    for step in range(steps):
        if not len(rows := adversary.open(cost)):
            break
        points = take_rows(x, rows)
        ray = get_direction(adversary, slope(points, rows), points, rows)
        x.index_copy_(
            0, rows, adversary.project(points.addcmul(take_rows(lengths, rows), ray, value=1 - step / steps), rows)
        )
    return x


@dataclass(frozen=True)
class FGSM:
    """The fast gradient method: x + radius * sign(gradient) in Linf, or one normalised gradient step in L2."""

    traced: ClassVar[bool] = True

    def refusal(self, problem: Problem) -> str | None:
        return check_radius(problem, "white-box", ("linf", "l2"))

    def run(self, adversary: Adversary) -> None:
        if len(rows := adversary.open(adversary.target.cost)):
            x = take_rows(adversary.x, rows)
            ray = get_direction(adversary, adversary.probe_inputs(rows).gradient, x, rows)
            adversary.submit_points(
                adversary.project(x.addcmul_(take_rows(get_step_size(adversary), rows), ray), rows), rows
            )


@dataclass(frozen=True)
class PGD:
    """Projected gradient ascent, with a step size that decays from the region's diameter to 0.

    Args:
        steps: The maximum number of gradient steps. A solved input makes no further queries.
        random_start: Start from a random point of the region instead of the input.
        give_up: Stop early on inputs whose margin is not predicted to reach 0. It applies only to classifiers that
            return logits or probabilities.
    """

    steps: int = 30
    random_start: bool = False
    give_up: bool = True

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "steps")

    @property
    def traced(self) -> bool:
        return not self.random_start

    def refusal(self, problem: Problem) -> str | None:
        return check_radius(problem, "white-box")

    def run(self, adversary: Adversary) -> None:
        x, target, lengths = adversary.x, adversary.target, get_step_size(adversary)
        if self.random_start:
            x = adversary.project(x + lengths * (2 * adversary.draw_uniform(*x.shape) - 1), adversary.rows)
        rows, goal = adversary.open(target.cost), getattr(target, "beta", None) or 0
        # Large signed steps jump between corners of the box, so the linear gain estimates the attainable gain.
        corners = adversary.distance.kind == "linf" and isinstance(target, Misclassified)
        give_up = self.give_up and adversary.form == "decision" and _has_logit_margin(adversary)
        x = slope = take_rows(x, rows)
        best, gains = x.new_full((2, len(rows), self.steps), -math.inf)  # the highest margin by each step
        for step in range(self.steps):
            if not len(rows):
                return
            guide = target.get_value if corners and step else target.get_loss
            probe = adversary.probe(x, rows, guide) if step or self.random_start else adversary.probe_inputs(rows)
            # Corner steps oscillate, and the sum of consecutive gradients damps the oscillation.
            slope = probe.gradient.add(slope, alpha=0.7) if corners and step in (2, 3) else probe.gradient
            ray, size = get_direction(adversary, slope, x, rows), 2 * (1 - step / self.steps) ** 2
            if step == 0 and (stalled := ~to_2d(ray).any(1)).any():  # the input may be a minimum of the loss
                ray[stalled] = 0.01 * get_direction(adversary, adversary.normal(*x.shape), x, rows)[stalled]
            before, x = x, adversary.project(x.addcmul(take_rows(lengths, rows), ray, value=size), rows)
            active = adversary.is_open(rows, target.cost)
            if give_up:
                best[:, step] = best[:, step - 1].maximum(probe.value - goal)
                gains[:, step] = torch.linalg.vecdot(to_2d(probe.gradient), to_2d(x - before))
                active &= self._predict_convergence(best, gains, step, corners)
            x, rows, slope, best, gains = filter_rows(active, x, rows, slope, best, gains)
        adversary.probe(x, rows)

    def _predict_convergence(self, best: Tensor, gains: Tensor, step: int, corners: bool) -> Tensor:
        """Return (B,): whether each margin can still reach 0, from its trend and the next step's linear gain.

        A gain that has doubled since step 0 indicates saturated layers, for which both estimates are too low.
        """
        margin, gain, window = best[:, step], gains[:, step], max(self.steps // 10, 2)
        max_gain = 3 * gain if corners and step else torch.full_like(margin, math.inf)
        if step >= window:
            trend = (margin - best[:, step - window]) * ((self.steps - step) / window)
            max_gain = max_gain.minimum(trend + gain + 0.02 * (margin - best[:, 0]))
        return (margin + max_gain >= 0) | (gain > 2 * gains[:, 0])


def _has_logit_margin(adversary: Adversary) -> bool:
    """Whether the target's margin is in logits. After a sigmoid or a tanh it hardly moves until the last step."""
    clean = adversary.clean
    return isinstance(adversary.target, LabelledTarget) and bool(clean.abs().max() > 1 or are_probabilities(clean))
