"""Szegedy et al. (2013): box-constrained L-BFGS on |change|^2 + c loss, with a history and a step for each input."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from falsifier.robustness.attacks.penalty import PenaltySubproblem, search_weight
from falsifier.robustness.method import check_fields, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer

_MEMORY = 8


@dataclass(frozen=True)
class LBFGS:
    """Box-constrained L-BFGS on the squared L2 distance plus c times the softplus of the negated margin.

    Args:
        rounds: Bisection steps on the penalty weight c. Unsolved inputs get up to twice as many.
        steps: L-BFGS steps per round.
    """

    rounds: int = 6
    steps: int = 25

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "rounds", "steps")

    def refusal(self, problem: Problem) -> str | None:
        return unmet(problem, "white-box", forms=("least-alpha", "decision"), distances=("l2",))

    def run(self, adversary: Adversary) -> None:
        search_weight(adversary, self.rounds, self._minimise_penalty)

    def _minimise_penalty(self, task: PenaltySubproblem) -> None:
        weight = (task.weight * task.guess.square().sum(1))[:, None]

        def compute_objective(change: Tensor) -> tuple[Tensor, Tensor]:
            shortfall, slope = task.compute_deficit(change)
            value = _dot_rows(change, change) + weight * functional.softplus(shortfall[:, None])
            return value, 2 * change + weight * shortfall[:, None].sigmoid() * slope

        change, history = task.guess, deque[tuple[Tensor, Tensor, Tensor]](maxlen=_MEMORY)
        (value, gradient), size = compute_objective(change), torch.ones_like(weight)
        for _ in range(self.steps):
            free = change != torch.where(gradient > 0, task.low, task.high)
            candidate = (change - size * free * _get_newton_step(free * gradient, history)).clamp(task.low, task.high)
            new_value, new_gradient = compute_objective(candidate)
            # A rejected step still contributes a curvature pair.
            delta_x, delta_g = candidate - change, free * (new_gradient - gradient)
            curvature = _dot_rows(delta_x, delta_g)
            history.append((delta_x, delta_g, (1 / curvature).where(curvature > 0.1 * _dot_rows(delta_x, delta_x), 0)))
            accept = new_value < value
            change, value = candidate.where(accept, change), new_value.where(accept, value)
            gradient, size = new_gradient.where(accept, gradient), torch.where(accept, 2 * size, size / 3).clamp_max(1)


def _dot_rows(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _get_newton_step(gradient: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """The two-loop recursion. It starts from the inverse Hessian of the distance term, which is 1/2."""
    alphas = []
    for delta_x, delta_g, inverse in reversed(history):
        alphas.append(inverse * _dot_rows(delta_x, gradient))
        gradient = gradient - alphas[-1] * delta_g
    step = gradient / 2
    for (delta_x, delta_g, inverse), alpha in zip(history, reversed(alphas), strict=True):
        step = step + (alpha - inverse * _dot_rows(delta_g, step)) * delta_x
    return step.nan_to_num(0.0, 0.0, 0.0)
