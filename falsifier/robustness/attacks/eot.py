"""Expectation over transformation (Athalye et al., 2018): examples that keep their label when they are transformed."""

from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from falsifier.robustness.attacks.pgd import run_ascent
from falsifier.robustness.classification import ExpectedLabel
from falsifier.robustness.method import check_fields, check_radius
from falsifier.robustness.model_oracle import Adversary, get_gradient
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer

_CHECK_INTERVAL = 20


@dataclass(frozen=True)
class EOT:
    """Projected gradient ascent on the mean log probability of the label under random transformations.

    Args:
        steps: The number of gradient steps.
        samples: The number of new transformations per step.
    """

    steps: int = 100
    samples: int = 8

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "steps", "samples")

    def refusal(self, problem: Problem) -> str | None:
        return check_radius(problem, "white-box", targets=(ExpectedLabel,))

    def run(self, adversary: Adversary) -> None:
        target, steps, mean = adversary.target, count(1), torch.zeros_like(adversary.x)
        assert isinstance(target, ExpectedLabel)

        def compute_gradient(x: Tensor, rows: Tensor) -> Tensor:
            if next(steps) % _CHECK_INTERVAL == 0 and adversary.form == "decision":
                adversary.probe(x, rows)
            size = max(adversary.problem.batch // self.samples, 1)
            for points, batch_rows in zip(x.split(size), rows.split(size), strict=True):
                points = points.detach().requires_grad_()
                views = target.over.sample_views(points, self.samples, adversary.generator)
                outputs = adversary.query_scores(views.flatten(0, 1), batch_rows.repeat_interleave(self.samples))
                gradient = get_gradient(target.get_value(outputs.unflatten(0, views.shape[:2]), batch_rows), points)
                mean[batch_rows] = mean[batch_rows].lerp(gradient, 0.3)  # a few samples make a noisy gradient
            return mean[rows]

        cost = self.samples + (target.cost if adversary.form == "decision" else 0)
        adversary.submit_points(run_ascent(adversary, adversary.x, self.steps, compute_gradient, cost), adversary.rows)
