"""Factors: the typed axes of a scene space.

Each factor maps `dims` coordinates of the unit cube to its values, uniformly, and measures how far apart two of its
values are on a scale from 0 to 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np

from falsifier.errors import InputError
from falsifier.space.priors import Prior, TruncatedPrior, WrappedPrior, check_prior


class Factor(Protocol):
    """One axis of a space. `unit` arrays are points of the unit cube, shape (B, dims)."""

    dims: ClassVar[int]

    @property
    def unit(self) -> str: ...

    @property
    def weight(self) -> float: ...

    @property
    def nominal(self) -> Any: ...

    def decode(self, unit: np.ndarray) -> np.ndarray:
        """Return the values at the points `unit`."""

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Points of the cube that decode to `values`."""

    def apply_prior(self, unit: np.ndarray) -> np.ndarray:
        """Transform the uniform points `unit` so that their decoded values follow the prior."""

    def compute_squared_distance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the pairwise squared distances, in [0, 1], with shape (len(a), len(b))."""

    def validate_value(self, value: Any) -> Any:
        """Return a typed or stored `value` as its canonical JSON value, or raise an InputError if it is invalid."""

    def to_array(self, values: Sequence[Any]) -> np.ndarray:
        """Convert JSON values to the array that a system receives."""

    def to_json_values(self, values: np.ndarray) -> list[Any]:
        """Convert an array of values to a list of JSON values."""

    def to_dict(self) -> dict[str, Any]:
        """The factor as JSON, without its prior."""


def parse_number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{value!r} is not a number") from None
    if not math.isfinite(number):
        raise InputError(f"{value!r} is not a finite number")
    return number


def check_weight(weight: float) -> None:
    if isinstance(weight, str) or parse_number(weight) < 0:
        raise InputError(f"A factor's weight is a number, 0 or more, and not {weight!r}.")


def compute_cell_index(unit: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` equal cells of [0, 1] each coordinate lies in."""
    return np.clip((unit * count).astype(np.int64), 0, count - 1)


@dataclass(frozen=True)
class Real:
    """A continuous factor.

    Args:
        low: The inclusive lower bound, in `unit`.
        high: The inclusive upper bound, greater than `low`.
        unit: The label of the unit, such as "m/s". Values are not converted.
        nominal: The default value; the midpoint if None.
        weight: The factor's non-negative weight in the distance between scenes.
        prior: A distribution with `cdf` and `ppf`, which is truncated to the range; uniform if None.

    Raises:
        InputError: The range is empty or not finite, or `nominal`, `weight` or `prior` is invalid.

    >>> Real(8, 20, unit="m/s").nominal
    14.0
    """

    low: float
    high: float
    _: KW_ONLY
    unit: str = ""
    nominal: Any = None
    weight: float = 1.0
    prior: Prior | WrappedPrior | None = None
    dims: ClassVar[int] = 1

    def __post_init__(self) -> None:
        for end in ("low", "high"):
            object.__setattr__(self, end, self._parse_value(getattr(self, end)))
        if self.low >= self.high:
            raise InputError(f"The range {self.low:g}:{self.high:g} is empty: its low end must be below its high end")
        if not math.isfinite(self.high - self.low):
            raise InputError(f"The range {self.low:g}:{self.high:g} is too wide to compute with")
        check_prior(self.prior)
        check_weight(self.weight)
        middle = self.decode(np.full((1, 1), 0.5))[0]
        object.__setattr__(self, "nominal", self.validate_value(middle if self.nominal is None else self.nominal))

    def _parse_value(self, value: Any) -> float:
        return parse_number(value)

    def _get_edges(self) -> tuple[float, float]:
        """Return the values at the coordinates 0 and 1."""
        return self.low, self.high

    def decode(self, unit: np.ndarray) -> np.ndarray:
        return np.clip(self.low + unit[:, 0] * (self.high - self.low), self.low, self.high)

    def encode(self, values: np.ndarray) -> np.ndarray:
        low, high = self._get_edges()
        return ((values - low) / (high - low))[:, None]

    def _get_effective_prior(self) -> Prior | WrappedPrior | None:
        return self.prior

    @cached_property
    def _truncated_prior(self) -> TruncatedPrior | None:
        prior = self._get_effective_prior()
        return None if prior is None else TruncatedPrior(prior, *self._get_edges())

    def apply_prior(self, unit: np.ndarray) -> np.ndarray:
        if self._truncated_prior is None:
            return unit
        return np.clip(self.encode(self._truncated_prior.transform_uniform(unit[:, 0])), 0, 1)

    def compute_squared_distance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        span = self.high - self.low
        return np.square(np.subtract.outer((a - self.low) / span, (b - self.low) / span))

    def validate_value(self, value: Any) -> Any:
        number = self._parse_value(value)
        if not self.low <= number <= self.high:
            raise InputError(f"{number:g} is outside the range {self.low:g}:{self.high:g} {self.unit}".rstrip())
        return number

    def to_array(self, values: Sequence[Any]) -> np.ndarray:
        return np.array(values, dtype=type(self.low))

    def to_json_values(self, values: np.ndarray) -> list[Any]:
        return values.tolist()

    def restrict_values(self, low: Any, high: Any) -> Real:
        """Return the factor restricted to [`low`, `high`], with the nominal value clipped to that range."""
        low, high = self.validate_value(low), self.validate_value(high)
        return replace(self, low=low, high=high, nominal=min(max(self.nominal, low), high))

    def to_dict(self) -> dict[str, Any]:
        fields = ("low", "high", "unit", "nominal", "weight")
        return {"kind": type(self).__name__.lower()} | {name: getattr(self, name) for name in fields}


@dataclass(frozen=True)
class Integer(Real):
    """An integer factor from `low` to `high` inclusive. The arguments are those of `Real`.

    Raises:
        InputError: As for `Real`, or a bound is not a 64-bit integer.
    """

    def __post_init__(self) -> None:
        low, high = self._parse_value(self.low), self._parse_value(self.high)
        if max(abs(low), abs(high), high - low) >= 2**63:
            raise InputError(f"The range {low:g}:{high:g} does not fit in 64-bit integers")
        super().__post_init__()

    def _parse_value(self, value: Any) -> int:
        number = parse_number(value)
        if not number.is_integer():
            raise InputError(f"{value!r} is not a whole number")
        return int(number)

    def _get_edges(self) -> tuple[float, float]:
        return self.low - 0.5, self.high + 0.5

    def decode(self, unit: np.ndarray) -> np.ndarray:
        return int(self.low) + compute_cell_index(unit[:, 0], int(self.high - self.low) + 1)


@dataclass(frozen=True)
class Circular(Real):
    """A periodic factor, such as an angle: `low` and `high` are the same point, and opposite points are 1 apart.

    The arguments and errors are those of `Real`. The prior is wrapped around the circle.
    """

    def _get_effective_prior(self) -> Prior | WrappedPrior | None:
        if self.prior is None or isinstance(self.prior, WrappedPrior):
            return self.prior
        return WrappedPrior(self.prior, self.high - self.low)

    def compute_squared_distance(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        turns = np.subtract.outer(a, b) / (self.high - self.low)
        return np.square(2 * (turns - np.rint(turns)))

    def restrict_values(self, low: Any, high: Any) -> Real:
        """Return the arc from `low` to `high` as a non-periodic factor."""
        prior = self._get_effective_prior()
        arc = Real(self.low, self.high, unit=self.unit, nominal=self.nominal, weight=self.weight, prior=prior)
        return arc.restrict_values(low, high)
