"""DeepFool (Moosavi-Dezfooli et al., 2016): step to the linearised model's nearest boundary until one is passed."""

from dataclasses import dataclass

import torch

from falsifier.robustness.attacks.linearisation import Boundaries, bisect_distance, select_nearest
from falsifier.robustness.method import check_fields, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer, validate_number

_SHORT_STEPS = 4  # far from the boundary the linearisation is poor, and a full step would commit to it


@dataclass(frozen=True)
class DeepFool:
    """Steps to the nearest linearised decision boundary within the box, then bisects back towards the input.

    Args:
        steps: The maximum number of linearisations.
        candidates: The number of highest-scoring other labels to consider.
        overshoot: The fraction by which a step passes the boundary.
    """

    steps: int = 50
    candidates: int = 9
    overshoot: float = 0.02

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "steps", "candidates")
        check_fields(self, validate_number, "overshoot")

    def refusal(self, problem: Problem) -> str | None:
        return unmet(problem, "white-box", forms=("least-alpha", "decision"), distances=("l2", "linf", "l1"))

    def run(self, adversary: Adversary) -> None:
        x, boundaries = adversary.x.clone(), Boundaries.from_adversary(adversary, self.candidates)
        keys = boundaries.get_keys(adversary.open())
        for step in range(self.steps):
            if not len(keys):
                break
            changes, lengths = boundaries.find_crossings(x[keys[:, 0]], keys)
            chosen = select_nearest(keys, lengths)
            rows = keys[chosen, 0]
            fraction = 0.4 if step < min(_SHORT_STEPS, self.steps - 1) else 1 + self.overshoot
            moved = x[rows] + fraction * changes[chosen].view_as(x[rows])
            x[rows] = moved.clamp(adversary.low[rows], adversary.high[rows])
            active = ~adversary.probe(x[rows], rows).met & changes[chosen].any(1)
            keys = keys[torch.isin(keys[:, 0], rows[active])]
        bisect_distance(adversary, 8, 1)
