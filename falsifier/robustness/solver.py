"""Runs a method on a problem, and checks its result."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from falsifier.errors import FalsifierError, InputError
from falsifier.robustness.checker import SolveResult, bind_target, check_candidates
from falsifier.robustness.classification import SingleOutputError
from falsifier.robustness.method import Method, MethodOutput, SceneMethod
from falsifier.robustness.model_oracle import Adversary, QueryBudgetExceededError
from falsifier.robustness.models import use_eval_mode
from falsifier.robustness.problem import Problem
from falsifier.robustness.registry import METHODS, get_name, load_method
from falsifier.runs.validation import validate_integer


def solve(problem: Problem, method: str | Method | SceneMethod | None = None, *, seed: int = 0) -> SolveResult:
    """Run an attack or verifier on `problem`, and check its result on the real model.

    Args:
        problem: The problem to solve.
        method: A name in `METHODS`, or a method instance. By default, the first in `METHODS` that supports `problem`.
        seed: A non-negative integer that seeds the method.

    Returns:
        The checked result, with one entry per input or, over scenes, per counterexample.

    Raises:
        InputError: `method` is unknown or does not support `problem`, or the model's outputs are invalid.
        SystemUnderTestError: The model raised on the inputs.
        FalsifierError: A counterexample contradicts the method's proof.

    >>> from falsifier.robustness import Ball, Box
    >>> problem = Problem(lambda x: x, torch.tensor([[0.6, 0.5], [0.9, 0.1]]), Box(0, 1), Ball("linf", 0.1))
    >>> solve(problem, "pgd").success.tolist()
    [True, False]
    """
    chosen, seed, start = (
        _resolve_method(problem, method),
        validate_integer("seed", seed, minimum=0),
        time.perf_counter(),
    )
    result = chosen.search_scenes(problem, seed) if problem.over_scenes else _run_method(problem, chosen, seed)
    return replace(result, method=get_name(chosen), seconds=time.perf_counter() - start)


def refusals(problem: Problem) -> dict[str, str | None]:
    """Report which built-in methods support `problem`.

    Args:
        problem: The problem to check.

    Returns:
        For each name in `METHODS`, the reason why the method does not support the problem, or None if it does.
    """
    return {name: load_method(name)().refusal(problem) for name in METHODS}


def _resolve_method(problem: Problem, method: Any) -> Any:
    if method is None:
        for name in METHODS:
            if (candidate := load_method(name)()).refusal(problem) is None:
                return candidate
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in refusals(problem).items())
        raise InputError(f"No method can serve this problem.{reasons}")
    chosen = load_method(method)() if isinstance(method, str) else method
    if isinstance(chosen, type) or not hasattr(chosen, "refusal"):
        raise InputError(f"The method must be a name such as 'pgd' or an instance such as PGD(), not {method!r}.")
    if (reason := chosen.refusal(problem)) is not None:
        names = ", ".join(name for name, refusal in refusals(problem).items() if refusal is None)
        raise InputError(
            f"{get_name(chosen)} cannot serve this problem: {reason}. Methods that can: {names or 'none'}."
        )
    return chosen


def _run_method(problem: Problem, method: Method, seed: int) -> SolveResult:
    with torch.inference_mode(False), torch.enable_grad(), use_eval_mode(problem.model):
        traced, output = getattr(method, "traced", False), None
        try:  # an ordinary classifier must not pay for an extra pass
            adversary = Adversary(problem, seed, traced=traced)
        except SingleOutputError:
            problem = bind_target(problem)[0]
            adversary = Adversary(problem, seed, traced=traced)
        with suppress(QueryBudgetExceededError):
            output = method.run(adversary)
        result = check_candidates(problem, adversary.target, adversary.best, adversary.witness)
    output = output or MethodOutput()
    proved = result.proved if output.proved is None else output.proved.to(result.proved)
    lower_bound = result.lower_bound if output.lower_bound is None else output.lower_bound.to(result.lower_bound)
    if (refuted := result.success & (proved | (result.distance < lower_bound * (1 - 1e-6)))).any():
        raise FalsifierError(
            f"{get_name(method)} gave a proof for input {int(refuted.nonzero()[0])}, but the model has a "
            "counterexample there. Do not rely on its other proofs for this model."
        )
    return replace(result, queries=adversary.queries, proved=proved, lower_bound=lower_bound, details=output.details)
