"""Carlini and Wagner (2017): Adam on distance^2 + c max(shortfall, 0)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.attacks.penalty import PenaltySubproblem, search_weight
from falsifier.robustness.method import check_fields, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer, validate_number


@dataclass(frozen=True)
class CarliniWagner:
    """The Carlini-Wagner attack, for L2, expected and semantic distances.

    It enforces the box by projection, because the paper's tanh has almost no gradient at black or white pixels.

    Args:
        rounds: Bisection steps on the penalty weight c. Unsolved inputs get up to twice as many.
        steps: Adam steps per round.
        rate: Adam's initial step, as a multiple of the root mean square of the change that a linear model would
            need.
    """

    rounds: int = 3
    steps: int = 60
    rate: float = 3.0

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "rounds", "steps")
        check_fields(self, validate_number, "rate")

    def refusal(self, problem: Problem) -> str | None:
        return unmet(problem, "white-box", forms=("least-alpha", "decision"), distances=("l2", "expected", "semantic"))

    def run(self, adversary: Adversary) -> None:
        search_weight(adversary, self.rounds, self._minimise_penalty)

    def _minimise_penalty(self, task: PenaltySubproblem) -> None:
        weight = (task.weight * _compute_square_mu(task, task.guess)[0])[:, None]
        rate = self.rate * task.scale
        change = mean = square = torch.zeros_like(task.guess)
        if task.number % 2:  # even rounds explore from the input; odd rounds refine the linearised guess
            change, rate = task.guess, rate / 4
        for step in range(1, self.steps + 1):
            shortfall, slope = task.compute_deficit(change)
            gradient = _compute_square_mu(task, change)[1] + weight * (shortfall > 0)[:, None] * slope
            mean, square = mean.lerp(gradient, 0.3), square.lerp(gradient.square(), 0.01)
            rms = (square / (1 - 0.99**step)).sqrt().clamp_min(torch.finfo(change.dtype).tiny)
            size = rate * ((1 - step / self.steps) ** 2 / (1 - 0.7**step))
            change = (change - size * mean / rms).clamp(task.low, task.high)


def _compute_square_mu(task: PenaltySubproblem, change: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared distance (B,) of `change` (B, N), and its gradient."""
    adversary = task.adversary
    if adversary.distance.kind == "l2":
        return change.square().sum(1), 2 * change
    change = change.detach().requires_grad_()
    squared = adversary.distance.compute_mu(adversary.x[task.rows], task.to_points(change)).square()
    if not squared.requires_grad:
        raise InputError("carlini-wagner needs a mu that torch can differentiate.")
    return squared.detach().to(change), torch.autograd.grad(squared.sum(), change)[0].nan_to_num(0.0)
