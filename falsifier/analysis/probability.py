"""The probability of failure under a space's priors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.analysis.binomial import ProbabilityEstimate, estimate_from_counts
from falsifier.analysis.prior_sampling import PriorSampler
from falsifier.analysis.subset_simulation import estimate_by_subset_simulation
from falsifier.core.system import System
from falsifier.errors import InputError, make_unknown_name_error
from falsifier.runs import Evaluator, use_workers
from falsifier.runs.search_loop import MAX_BATCH
from falsifier.runs.validation import validate_integer
from falsifier.space import Space

DEFAULT_BUDGETS = {"plain": 2000, "subset": 10_000}  # shorter chains give intervals that are too narrow
MAX_BUDGET = 100_000_000
MAX_SUBSET_VALUES = 50_000_000  # budget times coordinates: subset simulation keeps every point of a level in memory


@dataclass(frozen=True)
class Risk(ProbabilityEstimate):
    """An estimate of the probability of failure, and the counts of the episodes that it took."""

    episodes: int
    failed: int  # episodes; with several levels, their share is not a probability
    rejected: int
    inconclusive: int
    errors: int


def _estimate_by_plain_sampling(sampler: PriorSampler) -> ProbabilityEstimate:
    while sampler.remaining:
        sampler.evaluate_points(*sampler.draw_points(min(sampler.remaining, MAX_BATCH)))
    sampler.check_has_trace()
    return estimate_from_counts(sampler.counts)


METHODS = {"plain": _estimate_by_plain_sampling, "subset": estimate_by_subset_simulation}


@dataclass(frozen=True)
class RiskOptions:
    """The `budget`, `seed` and `method` of `risk`, validated before any model is loaded."""

    budget: int
    seed: int
    method: str

    @staticmethod
    def from_arguments(budget: int | None, seed: int, method: str) -> RiskOptions:
        """Return the options, with the method's default if `budget` is None. Raises InputError if one is invalid."""
        if method not in METHODS:
            raise make_unknown_name_error("method", method, METHODS)
        budget = DEFAULT_BUDGETS[method] if budget is None else budget
        if isinstance(budget, int | float | np.number) and budget > MAX_BUDGET:
            raise InputError(f"budget must be at most {MAX_BUDGET:,}, not {budget:,}.")
        return RiskOptions(validate_integer("budget", budget), validate_integer("seed", seed, minimum=0), method)


def risk(
    system: System,
    space: Space,
    spec: Any,
    *,
    budget: int | None = None,
    seed: int = 0,
    method: str = "plain",
    workers: int | None = None,
    ray: str | None = None,
    timeout: float | None = None,
    progress: Callable[[int], None] | None = None,
) -> Risk:
    """Estimate the probability that an admissible scene, drawn from the priors of `space`, violates `spec`.

    Args:
        system, space, spec, seed, workers, ray, timeout: As for `falsify`.
        budget: The maximum number of episodes; by default 2,000, or 10,000 for the method "subset".
        method: "plain" plays independent scenes, and its interval holds for any system. "subset" gives a narrower
            interval for a rare failure, which holds only if the least robust scenes lead to every failure.
        progress: Called with the number of episodes played so far.

    Returns:
        The estimate and its 95% interval. With no failure seen, `probability` and `low` are 0.

    Raises:
        InputError: An argument or a prior is invalid, or no scene is admissible.
        SystemUnderTestError: The system could not start, or every episode ended in an error.

    >>> from falsifier import Real
    >>> found = risk(lambda s: {"time": [0], "x": s["x"][:, None]}, Space(x=Real(0, 1)), "x > 0.01")
    >>> found.low < 0.01 < found.high
    True
    """
    options = RiskOptions.from_arguments(budget, seed, method)
    with use_workers(Evaluator.from_spec(system, space, spec), workers=workers, ray=ray, timeout=timeout) as subject:
        return estimate_risk(subject, options, progress)


def estimate_risk(subject: Evaluator, options: RiskOptions, progress: Callable[[int], None] | None = None) -> Risk:
    """As `risk`, for a subject that is already built."""
    limit = MAX_SUBSET_VALUES // max(subject.space.dims, 5)  # a point also has a seed, a score and a root
    if options.method == "subset" and options.budget > limit:
        raise InputError(f"budget must be at most {limit:,} for method 'subset' on this space, not {options.budget:,}.")
    subject.preflight()
    sampler = PriorSampler(subject, options.budget, np.random.default_rng(options.seed), progress)
    estimate = METHODS[options.method](sampler)
    _, failed, rejected, inconclusive, errors = counts = sampler.counts.tolist()
    return Risk(
        **vars(estimate),
        episodes=sum(counts),
        failed=failed,
        rejected=rejected,
        inconclusive=inconclusive,
        errors=errors,
    )
