"""JSMA (Papernot et al., 2016): change the most salient values, a few at a time, for a small L0 distance."""

import math
from dataclasses import dataclass

import torch

from falsifier.robustness.method import check_fields, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.robustness.tensors import to_2d
from falsifier.runs.validation import validate_integer, validate_number


@dataclass(frozen=True)
class JSMA:
    """Each step moves `values` values to their bound, or by `theta` if that is less.

    Saliency is taken on the probabilities, where what the target class gains the others lose. The paper's product of
    the two then ranks values as one gradient does. It is weighted by how far a value can move, in either direction.

    Args:
        steps: The maximum number of steps.
        values: The number of input values changed per step.
        theta: The maximum change of one value, in input units. None moves it to its bound.
    """

    steps: int = 200
    values: int = 2
    theta: float | None = None

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "steps", "values")
        if self.theta is not None:
            validate_number("theta", self.theta)

    def refusal(self, problem: Problem) -> str | None:
        reason = unmet(problem, "white-box", distances=("l0",))
        if reason is None and self.theta is None and not all(side.isfinite().all() for side in problem.get_region()):
            return "it needs a finite box, or a step such as JSMA(theta=1.0)"
        return reason

    def run(self, adversary: Adversary) -> None:
        origin, theta = adversary.x, self.theta or math.inf
        low, high = to_2d(adversary.low.maximum(origin - theta)), to_2d(adversary.high.minimum(origin + theta))
        x, radius = to_2d(origin).clone(), adversary.distance.radius
        allowed = int(min(math.inf if radius is None else radius, x.shape[1], self.steps * self.values))
        rows = adversary.open()
        for changed in range(0, allowed, self.values):
            if not len(rows := adversary.filter_by_budget(rows, adversary.target.cost)):
                return
            points = x[rows]
            probe = adversary.probe(points.view(-1, *origin.shape[1:]), rows, adversary.target.get_loss)
            gradient = to_2d(probe.gradient)
            ends = torch.where(gradient > 0, high[rows], low[rows])
            saliency, indices = (gradient * (ends - points)).topk(min(self.values, allowed - changed))
            moved = ends.gather(1, indices).where(saliency > 0, points.gather(1, indices))
            x[rows] = points.scatter(1, indices, moved)
            low[rows[:, None], indices] = high[rows[:, None], indices] = moved  # each value moves once
            rows = rows[(saliency[:, 0] > 0) & (~probe.met | (adversary.form == "greatest-beta"))]
        rows = adversary.filter_by_budget(rows, adversary.target.cost)
        adversary.probe(x[rows].view(-1, *origin.shape[1:]), rows)
