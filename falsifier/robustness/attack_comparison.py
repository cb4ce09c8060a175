"""Runs several attacks on one classifier, and measures its accuracy under each at every radius up to a given one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.checker import SolveResult, bind_target, get_clean_outputs
from falsifier.robustness.classification import Misclassified
from falsifier.robustness.distances import Ball
from falsifier.robustness.models import to_labels, use_eval_mode
from falsifier.robustness.problem import Problem
from falsifier.robustness.registry import METHODS, load_method
from falsifier.robustness.solver import solve

DEFAULTS = {
    "white-box": ("fgsm", "pgd", "deepfool", "least-norm", "jsma"),
    "scores": ("zoo", "genetic", "feature-game"),
    "labels": ("substitute", "ensemble", "extraction"),
}
_RADIUS_COUNT = 6  # the number of radii for a method that cannot minimise the distance


@dataclass(frozen=True, eq=False)
class AttackResult:
    """The result of one method on the correctly classified inputs."""

    found: SolveResult  # `success` is within the radius; where there is none, `x` is the input
    labels: Tensor  # the model's, on `found.x`
    broken_at: Tensor  # the least distance of any example, at this radius or a smaller one; infinity with none
    radii: np.ndarray | None  # the radii that were evaluated, if the method needs a fixed radius


@dataclass(frozen=True, eq=False)
class AttackComparison:
    problem: Problem
    labels: Tensor
    correct: Tensor  # the rows of the inputs that the model gets right
    attempts: dict[str, AttackResult]

    def compute_accuracy(self, radii: np.ndarray, method: str | None = None) -> np.ndarray:
        """Return the robust accuracy at each of `radii`, against `method` or, by default, against all methods."""
        attempts = self.attempts.values() if method is None else [self.attempts[method]]
        min_distances = torch.stack([attempt.broken_at for attempt in attempts]).amin(0).cpu().numpy()
        return (min_distances > radii[:, None]).sum(1) / len(self.labels)

    def to_dict(self) -> dict[str, Any]:
        radius = self.problem.distance.radius
        radii, methods = _make_radius_grid(self.problem.distance), []
        for name, attempt in self.attempts.items():
            result = attempt.found
            distances = result.distance[result.success].double()
            methods.append(
                {
                    "method": name,
                    "successes": len(distances),
                    "success": len(distances) / len(self.correct),
                    "distance": distances.quantile(0.5).item() if len(distances) else None,
                    "queries": result.queries.double().mean().item(),
                    "seconds": result.seconds,
                    "robust_accuracy": self.compute_accuracy(radii, name),
                }
            )
        return {
            "inputs": len(self.labels),
            "attacked": len(self.correct),
            "accuracy": len(self.correct) / len(self.labels),
            "norm": self.problem.distance.kind,
            "radius": radius,
            "access": self.problem.access,
            "radii": radii,
            "robust_accuracy": self.compute_accuracy(radii),
            "methods": methods,
        }


def compare_attacks(
    problem: Problem, methods: Sequence[str] = (), seed: int = 0, progress: Callable[[float, str], None] | None = None
) -> AttackComparison:
    """Run `methods` on a misclassification `problem` within a `Ball`. `DEFAULTS` applies if `methods` is empty."""
    problem, _, clean = bind_target(problem)
    labels = problem.target.bind_inputs(problem.x, clean).labels
    if not len(correct := (to_labels(clean) == labels).nonzero()[:, 0]):
        raise InputError(
            f"The model gets none of the {len(labels)} inputs right, so there is nothing to attack. Check --bounds, "
            "--mean, --std and --classes."
        )
    attacked = replace(problem, x=problem.x[correct], target=Misclassified(labels[correct]))
    names, attempts = _select_methods(attacked, methods), {}
    for index, name in enumerate(names):
        if progress:
            progress(index / len(names), name)
        attempts[name] = _run_attack(attacked, name, seed)
    return AttackComparison(problem, labels, correct, attempts)


def _remove_radius(problem: Problem) -> Problem:
    return replace(problem, distance=replace(problem.distance, radius=None))


def _select_methods(problem: Problem, methods: Sequence[str]) -> list[str]:
    min_norm_problem = _remove_radius(problem)

    def get_refusal(name: str) -> str | None:
        method = load_method(name)()
        if not METHODS[name].startswith("attacks."):  # a failed proof gives no counterexample to compare
            return "it is a verifier, and this compares attacks"
        return method.refusal(min_norm_problem) and method.refusal(problem)

    def list_valid() -> list[str]:
        return [name for name, path in METHODS.items() if path.startswith("attacks.") and not get_refusal(name)]

    for name in methods:
        if reason := get_refusal(name):
            raise InputError(
                f"{name} cannot serve here: {reason}. Methods that can: {', '.join(list_valid()) or 'none'}."
            )
    chosen = (
        list(dict.fromkeys(methods))
        or [name for name in DEFAULTS[problem.access] if not get_refusal(name)]
        or list_valid()
    )
    if not chosen:
        raise InputError(f"No method works in {problem.distance.kind} with {problem.access} access.")
    return chosen


def _make_radius_grid(ball: Ball) -> np.ndarray:
    assert ball.radius is not None
    radii = np.linspace(0, ball.radius, _RADIUS_COUNT + 1)
    return np.unique(radii.astype(int)) if ball.norm == "l0" else radii


def _run_attack(problem: Problem, name: str, seed: int) -> AttackResult:
    ball, radii = problem.distance, None
    searches = load_method(name)().refusal(_remove_radius(problem)) is None
    result = solve(_remove_radius(problem) if searches else problem, name, seed=seed)
    distances = ball.compute_mu(problem.x, result.x)  # in doubles, as the checker compared them
    success = result.success & (distances <= ball.radius)
    broken_at = distances.where(success, math.inf)
    x = result.x.where(success.view(-1, *[1] * (result.x.ndim - 1)), problem.x)
    result = replace(result, x=x, success=success, distance=result.distance * success)
    if not searches:
        radii, rows = _make_radius_grid(ball), success.nonzero()[:, 0]
        for radius in radii[-2:0:-1].tolist():
            if not len(rows):
                break
            target = Misclassified(problem.target.labels[rows])
            smaller = replace(problem, x=problem.x[rows], distance=replace(ball, radius=radius), target=target)
            retry = solve(smaller, name, seed=seed)
            rows, distances_found = rows[retry.success], ball.compute_mu(smaller.x, retry.x)[retry.success]
            broken_at[rows] = broken_at[rows].minimum(distances_found)
    with use_eval_mode(problem.model):
        return AttackResult(result, to_labels(get_clean_outputs(replace(problem, x=x))), broken_at, radii)
