"""Priors of numeric factors: a distribution truncated to a range, after wrapping if the factor is circular."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from falsifier.errors import InputError

WRAPPED_PERIODS = 4096  # on each side of the median; beyond them even a Cauchy tail adds a relative error below 1e-4


class Prior(Protocol):
    """How often values occur in the world. Any frozen `scipy.stats` distribution is one."""

    def cdf(self, x: Any) -> Any: ...

    def ppf(self, q: Any) -> Any: ...


@dataclass(frozen=True)
class WrappedPrior:
    """The distribution of a value drawn from `prior`, modulo `period`."""

    prior: Prior
    period: float


def check_prior(prior: Any) -> None:
    """Raise InputError unless `prior` is None or a distribution."""
    if not (prior is None or isinstance(prior, WrappedPrior) or (hasattr(prior, "cdf") and hasattr(prior, "ppf"))):
        raise InputError(f"A prior needs `cdf` and `ppf`, as scipy.stats.norm(0, 1) has, and is {prior!r}.")


class TruncatedPrior:
    """A prior conditioned on the closed range from `low` to `high`.

    That range is one segment of a plain prior, and one segment in each period of a wrapped prior.

    Raises:
        InputError: The prior gives the range no probability.
    """

    def __init__(self, prior: Prior | WrappedPrior, low: float, high: float) -> None:
        start = min(low - 1e-12 * (high - low), np.nextafter(low, -np.inf))  # includes a point mass at `low`
        end, offsets = high, np.zeros(1)
        self._prior: Any = prior
        if isinstance(prior, WrappedPrior):
            self._prior, end = prior.prior, min(high, start + prior.period)
            median_period = np.floor((self._prior.ppf(0.5) - low) / prior.period)
            offsets = (median_period + np.arange(-WRAPPED_PERIODS, WRAPPED_PERIODS + 1)) * prior.period
        edges = np.stack([start + offsets, end + offsets])
        levels = np.clip(self._prior.cdf(edges), 0, 1)  # the cdf of scipy's vonmises is unbounded
        # In the upper tail the cdf rounds to 1, so the negated survival function replaces it there.
        in_upper_tail = (levels[0] > 0.5) & hasattr(self._prior, "sf") & hasattr(self._prior, "isf")
        if in_upper_tail.any():
            levels[:, in_upper_tail] = -np.clip(self._prior.sf(edges[:, in_upper_tail]), 0, 1)
        masses = levels[1] - levels[0]
        kept = masses > 0
        if not kept.any():
            raise InputError(f"The prior gives no probability to the range {low:g}:{high:g}.")
        self._offsets, self._levels, self._in_upper_tail = offsets[kept], levels[:, kept], in_upper_tail[kept]
        self._cumulative_masses = np.cumsum([0, *masses[kept]])
        self._range = low, high

    def transform_uniform(self, uniform: np.ndarray) -> np.ndarray:
        """Map uniform numbers in [0, 1], shape (B,), to values that follow this distribution, shape (B,).

        Raises:
            InputError: The prior's quantile function returned NaN.
        """
        mass = np.clip(uniform, 1e-15, 1 - 1e-15) * self._cumulative_masses[-1]
        segment = np.searchsorted(self._cumulative_masses[1:-1], mass)
        level = np.minimum(
            self._levels[0, segment] + (mass - self._cumulative_masses[segment]), self._levels[1, segment]
        )
        values, in_upper_tail = np.empty(len(uniform)), self._in_upper_tail[segment]
        values[~in_upper_tail] = self._prior.ppf(level[~in_upper_tail])
        if in_upper_tail.any():
            values[in_upper_tail] = self._prior.isf(-level[in_upper_tail])
        if np.isnan(values).any():
            raise InputError("The prior's quantile function returned NaN.")
        return np.clip(values - self._offsets[segment], *self._range)
