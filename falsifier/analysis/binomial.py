"""The estimate of a probability of failure from independent episodes, with its exact interval."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from falsifier.runs import Outcome

TAIL_PROBABILITY = 0.025  # the probability outside each end of the interval


@dataclass(frozen=True)
class ProportionEstimate:
    """`count` of `total`, with the 95% Clopper-Pearson interval of that proportion."""

    count: int
    total: int
    share: float
    low: float
    high: float

    @staticmethod
    def from_counts(count: int, total: int) -> ProportionEstimate:
        low = betaincinv(count, total - count + 1, TAIL_PROBABILITY) if count else 0.0
        high = betaincinv(count + 1, total - count, 1 - TAIL_PROBABILITY) if count < total else 1.0
        return ProportionEstimate(count, total, count / max(total, 1), float(low), float(high))

    def __str__(self) -> str:
        return f"{self.share:.1%} ({100 * self.low:.1f}-{100 * self.high:.1f})"


@dataclass(frozen=True)
class ProbabilityEstimate:
    """The probability that an admissible scene, sampled from the priors, fails."""

    probability: float
    low: float  # the 95% interval
    high: float  # which counts every error and inconclusive episode as a failure
    undecided: float  # the probability of an error or an inconclusive episode
    plain_high: float  # the upper end from the independent episodes alone, which holds for any system
    levels: int  # 1 is plain sampling


def estimate_from_counts(counts: np.ndarray) -> ProbabilityEstimate:
    """Return the share of failures and its Clopper-Pearson interval.

    Args:
        counts: Independent episodes by `Outcome`, shape (5,). Rejected episodes are ignored; there must be another.
    """
    total, failed = int(counts.sum() - counts[Outcome.rejected]), int(counts[Outcome.failed])
    unsafe = total - int(counts[Outcome.passed])
    low, high = ProportionEstimate.from_counts(failed, total).low, ProportionEstimate.from_counts(unsafe, total).high
    return ProbabilityEstimate(failed / total, low, high, (unsafe - failed) / total, plain_high=high, levels=1)
