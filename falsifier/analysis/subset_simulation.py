"""Estimates a rare probability of failure by subset simulation (Au and Beck, 2001).

A rare failure is reached through nested levels, each the least robust tenth of the one before, so its probability is a
product of shares that are easy to measure. The first level is drawn from the priors. Each later one is filled by Markov
chains that start from the survivors of the last. The chains find only the failures towards which robustness decreases.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import numpy as np
from scipy.special import gammaincinv

from falsifier.analysis.binomial import TAIL_PROBABILITY, ProbabilityEstimate, estimate_from_counts
from falsifier.analysis.prior_sampling import PriorSampler
from falsifier.runs import Outcome
from falsifier.space import SEED_LIMIT

LEVEL_PROBABILITY = 0.1  # the target fraction of a level's samples that start the next
DIRECT_ESTIMATE_RATE = 0.025  # a failure rate that is cheaper to measure directly than through another level
LEVEL_BUDGET_FRACTION = 0.3  # of the remaining budget, on each level
MIN_SURVIVOR_COUNT = 10
TARGET_ACCEPTANCE_RATE = 0.56  # above the usual 0.44, so that chains in the narrowest of several regions still move


def estimate_by_subset_simulation(sampler: PriorSampler) -> ProbabilityEstimate:
    """Spend the budget of `sampler` on nested levels. With one level, the estimate is that of plain sampling."""
    builder = _LevelBuilder(sampler)
    level = builder.build_level(None)
    plain = estimate_from_counts(np.bincount(level.outcome, minlength=len(Outcome)))
    reached, levels = 1.0, 1
    while sampler.remaining and (threshold := _select_threshold(level, sampler.remaining)) is not None:
        survives = level.score <= threshold
        reached, levels = reached * survives.mean(), levels + 1
        level = builder.build_level(_MarkovChains(level.select_rows(survives), threshold))
    failed, unsafe = level.outcome == Outcome.failed, level.outcome != Outcome.passed
    if levels == 1 or not unsafe.any():
        return replace(plain, levels=levels)
    weight = reached / len(failed)
    return ProbabilityEstimate(
        probability=float(reached * failed.mean()),
        low=_compute_gamma_interval(level.root[failed], weight)[0],
        high=min(1.0, _compute_gamma_interval(level.root[unsafe], weight)[1]),
        undecided=float(reached * (unsafe & ~failed).mean()),
        plain_high=plain.high,
        levels=levels,
    )


@dataclass(frozen=True, eq=False)
class _Level:
    """Admissible scenes that follow the priors, given that their score is at most some threshold."""

    normal: np.ndarray  # (N, dims): each coordinate as a standard normal variable
    seeds: np.ndarray
    outcome: np.ndarray
    score: np.ndarray  # scaled robustness; -inf for whatever did not pass, which is so in every level
    root: np.ndarray  # the scene of the first level that each descends from

    def select_rows(self, rows: np.ndarray) -> _Level:
        return _Level(*(getattr(self, field.name)[rows] for field in fields(self)))

    @staticmethod
    def concatenate_levels(parts: list[_Level]) -> _Level:
        return _Level(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(_Level)))


@dataclass
class _MarkovChains:
    state: _Level
    threshold: float


class _LevelBuilder:
    def __init__(self, sampler: PriorSampler) -> None:
        self.sampler = sampler
        self._step = 0.6
        self._scales: np.ndarray | None = None

    def build_level(self, chains: _MarkovChains | None) -> _Level:
        """Sample a level until it yields a threshold for the next one. The last level uses the remaining budget."""
        sampler, parts = self.sampler, [chains.state] if chains else []
        min_count = chains.state.seeds.size if chains else 1
        while True:
            until = int(sampler.remaining * (1 - LEVEL_BUDGET_FRACTION))
            while sampler.remaining > until and sampler.remaining >= min_count:
                parts.append(self._advance_chains(chains) if chains else self._sample_prior(sampler.remaining - until))
            parts = [_Level.concatenate_levels(parts)]
            if sampler.remaining < min_count:
                sampler.remaining = 0
            if not sampler.remaining or _select_threshold(parts[0], sampler.remaining) is not None:
                break
        sampler.check_has_trace()
        return parts[0]

    def _sample_prior(self, count: int) -> _Level:
        normal, seeds = self.sampler.draw_points(count)
        roots = self.sampler.remaining - np.arange(len(normal))  # unique ids
        level = self._evaluate_level(normal, seeds, roots)
        return level.select_rows(level.outcome != Outcome.rejected)

    def _advance_chains(self, chains: _MarkovChains) -> _Level:
        """One step of every chain, by adaptive conditional sampling (Papaioannou et al., 2015).

        The proposal leaves the priors unchanged, so it is accepted exactly if it stays in the level. Coordinates in
        which the level is wide move furthest. An episode's seed is one more coordinate, drawn afresh now and then.
        """
        state, rng = chains.state, self.sampler.rng
        count = len(state.seeds)
        widths = state.normal.std(axis=0) if count >= MIN_SURVIVOR_COUNT else 1.0
        sigma = np.minimum(self._step * np.maximum(widths, 1e-6), 1)
        normal = np.sqrt(1 - sigma**2) * state.normal + sigma * rng.standard_normal(state.normal.shape)
        seeds = np.where(rng.random(count) < 0.3, rng.integers(SEED_LIMIT, size=count), state.seeds)
        # An inadmissible proposal costs no episode, so it reduces the step size less than an evaluated one.
        rows, accepted = np.flatnonzero(self.sampler.is_admissible(normal)), np.empty(0, int)
        if len(rows):
            proposed = self._evaluate_level(normal[rows], seeds[rows], state.root[rows])
            accepted = np.flatnonzero((proposed.outcome != Outcome.rejected) & (proposed.score <= chains.threshold))
            successors = np.arange(count)
            successors[rows[accepted]] = count + accepted
            chains.state = _Level.concatenate_levels([state, proposed]).select_rows(successors)
        else:
            self.sampler.remaining -= 1  # guarantees termination if no proposal is ever admissible
        rate = len(accepted) / max(len(rows), count / 2)
        self._step = float(np.clip(self._step * np.exp(2 * (rate - TARGET_ACCEPTANCE_RATE)), 0.01, 10))
        return chains.state

    def _evaluate_level(self, normal: np.ndarray, seeds: np.ndarray, roots: np.ndarray) -> _Level:
        episodes = self.sampler.evaluate_points(normal, seeds)
        if self._scales is None:
            # Normalise per rule, so that the rule with the smallest scale does not dominate the minimum.
            usable = [column[np.isfinite(column) & (column > 0)] for column in episodes.robustness.T]
            self._scales = np.array([np.median(column) if len(column) else 1.0 for column in usable])
        margin = np.maximum((episodes.robustness / self._scales).min(axis=1), np.finfo(float).min)
        return _Level(normal, seeds, episodes.outcome, np.where(episodes.passed, margin, -np.inf), roots)


def _select_threshold(level: _Level, remaining: int) -> float | None:
    """Return the score threshold of the next level, or None if `level` should get more samples instead.

    Equal scores are kept or dropped together, so the surviving fraction can differ widely from `LEVEL_PROBABILITY`.
    """
    scores, counts = np.unique(level.score, return_counts=True)
    survivors = np.cumsum(counts)
    shares = survivors / max(len(level.score), 1)
    usable = (survivors >= MIN_SURVIVOR_COUNT) & (survivors <= remaining / 4) & (shares <= 0.6) & (scores > -np.inf)
    if not usable.any() or np.isneginf(level.score).mean() >= DIRECT_ESTIMATE_RATE:
        return None
    return float(scores[usable][np.abs(np.log(shares[usable] / LEVEL_PROBABILITY)).argmin()])


def _compute_gamma_interval(roots: np.ndarray, weight: float) -> tuple[float, float]:
    """Return the 95% interval for the total weight of last-level samples with the given `roots`.

    Samples with the same root are correlated and different roots are independent, so each root is one weighted event.
    The gamma interval of Fay and Feuer (1997) keeps its coverage when there are few roots.
    """
    cluster_sizes = np.unique(roots, return_counts=True)[1].astype(float)
    if not len(cluster_sizes):
        return 0.0, 0.0

    def compute_quantile(mean: float, variance: float, share: float) -> float:
        return float(weight * variance / mean * gammaincinv(mean**2 / variance, share))

    mean, variance, largest = cluster_sizes.sum(), np.square(cluster_sizes).sum(), cluster_sizes.max()
    return compute_quantile(mean, variance, TAIL_PROBABILITY), compute_quantile(
        mean + largest, variance + largest**2, 1 - TAIL_PROBABILITY
    )
