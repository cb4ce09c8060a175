"""Re-checks the result of every method against the constraints and the real model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from falsifier.errors import FalsifierError, InputError, SystemUnderTestError
from falsifier.robustness.classification import SingleOutputError
from falsifier.robustness.models import run_model, use_eval_mode
from falsifier.robustness.problem import Problem
from falsifier.robustness.single_output import adapt_problem
from falsifier.robustness.targets import Target
from falsifier.robustness.tensors import align_dims, concat_batches, is_in_box, to_tensor


@dataclass(frozen=True, eq=False)
class SolveResult:
    """The result of `solve` or `check`. Each tensor has one entry per input or, over scenes, per counterexample.

    `x` has the shape of the inputs, `witness` is (B, witness size), and the other tensors are (B,).
    """

    x: Any  # always admissible and within the radius; where there is no success, the best attempt or the input itself
    success: Tensor  # all three constraints hold
    distance: Tensor  # mu between the input and `x`
    value: Tensor  # beta, or the target's margin
    queries: Tensor
    proved: Tensor  # a verifier has shown that there is no counterexample
    lower_bound: Tensor  # a verifier has shown that none is nearer than this; 0 otherwise
    method: str = ""
    seconds: float = 0.0
    witness: Tensor | None = None  # generates `x`, if there is a `Family`; NaN for an unchanged input
    details: Mapping[str, Any] = field(default_factory=dict)  # method-specific results

    @property
    def upper_bound(self) -> Tensor:
        """The upper bound (B,) on the minimum alpha: `distance` where `success` is true, and infinity elsewhere."""
        return self.distance.where(self.success, torch.inf)


def run_in_batches(problem: Problem, x: Tensor) -> Tensor:
    return concat_batches([run_model(problem.model, part) for part in x.split(problem.batch)])


def get_clean_outputs(problem: Problem) -> Tensor:
    with wrap_model_errors(problem), torch.no_grad():
        return run_in_batches(problem, problem.x)


def bind_target(problem: Problem) -> tuple[Problem, Target, Tensor]:
    """Return the problem, adapted if its classifier has one output; its bound target; and its outputs on `problem.x`.

    Raises:
        InputError: The target does not accept the model's outputs.
        SystemUnderTestError: The model raised.
    """
    with use_eval_mode(problem.model):
        try:
            return problem, problem.target.bind_inputs(problem.x, clean := get_clean_outputs(problem)), clean
        except SingleOutputError:
            with wrap_model_errors(problem):
                problem = adapt_problem(problem)
            return problem, problem.target.bind_inputs(problem.x, clean := get_clean_outputs(problem)), clean


@contextmanager
def wrap_model_errors(problem: Problem) -> Iterator[None]:
    try:
        yield
    except FalsifierError:
        raise
    except Exception as error:
        inputs = f"{problem.x.dtype} inputs of shape {tuple(problem.x.shape)}"
        raise SystemUnderTestError(f"The model could not run on {inputs}: {error}") from error


def check(problem: Problem, x: Any, witness: Tensor | None = None) -> SolveResult:
    """Check candidate counterexamples from any source against the constraints and the model of `problem`.

    Args:
        problem: A problem over a model's inputs.
        x: One candidate per input, with the shape of `problem.x`. A candidate that is inadmissible or outside the
            radius is replaced by its input.
        witness: (B, witness size). With `Transformations` or `Morphs`, the candidates are regenerated from it.

    Returns:
        The checked candidates, with their success, distance and target value.

    Raises:
        InputError: `problem` is over scenes, `x` has the wrong shape, or the model's outputs do not fit the target.
        SystemUnderTestError: The model raised on the inputs.
    """
    if problem.over_scenes:
        raise InputError("check() does not support a problem over scenes. Use falsifier.replay instead.")
    candidates = to_tensor("The candidates", x).to(problem.x)
    if candidates.shape != problem.x.shape:
        raise InputError(f"The candidates have shape {tuple(candidates.shape)}, not {tuple(problem.x.shape)}.")
    problem, target, _ = bind_target(problem)
    with use_eval_mode(problem.model):
        return check_candidates(problem, target, candidates, witness)


@torch.no_grad()
def check_candidates(problem: Problem, target: Target, x: Tensor, witness: Tensor | None) -> SolveResult:
    origin, (low, high) = problem.x, problem.admissible.get_bounds(problem.x)
    if (family := problem.family) is not None:
        witness = torch.full((len(x), family.size), torch.nan) if witness is None else witness
        witness, x = witness.to(origin.device), origin.clone()
        if (mask := family.is_valid_witness(witness)).any():
            x[mask] = family.generate_inputs(origin[mask], witness[mask]).clamp(low[mask], high[mask])
    valid = is_in_box(x, low, high)
    x = x if valid.all() else x.where(align_dims(valid, x), origin)
    distance = problem.distance.compute_mu(origin, x)
    if problem.distance.radius is not None and not (near := distance <= problem.distance.radius).all():
        valid, x = valid & near, x.where(align_dims(near, x), origin)
        distance = problem.distance.compute_mu(origin, x)
    if witness is not None and family is not None:
        witness = witness.where((valid & mask)[:, None], torch.nan)

    met, values = [], []
    for rows in torch.arange(len(x), device=x.device).split(max(problem.batch // target.cost, 1)):
        outputs = target.observe_outputs(lambda points, _: run_in_batches(problem, points), x[rows], rows)
        met.append(target.is_met(outputs, rows))
        values.append(target.get_value(outputs, rows))
    success = torch.cat(met)
    if problem.distance.radius is not None:
        success &= distance <= problem.distance.radius  # a semantic mu need not be 0 at the input itself
    return SolveResult(
        x=x,
        success=success,
        distance=distance.to(torch.promote_types(x.dtype, torch.float32)),
        value=torch.cat(values),
        queries=torch.zeros_like(success, dtype=torch.long),
        proved=torch.zeros_like(success),
        lower_bound=torch.zeros_like(distance),
        witness=witness,
    )
