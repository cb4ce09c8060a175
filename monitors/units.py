"""The physical units that a spec or a log may state."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from falsifier.errors import make_unknown_name_error

Dimension = tuple[float, float]
"""The exponents of length and of time. Angles and ratios have (0, 0)."""

RATIO: Dimension = (0, 0)
LENGTH: Dimension = (1, 0)
TIME: Dimension = (0, 1)
SPEED: Dimension = (1, -1)
ACCELERATION: Dimension = (1, -2)
JERK: Dimension = (1, -3)
FREQUENCY: Dimension = (0, -1)
CURVATURE: Dimension = (-1, 0)

ADDITIVE_OPERATORS = {"+", "-", "negative", "abs", "min", "max"}
"""Their arguments and their result all have the same unit."""


@dataclass(frozen=True)
class Unit:
    """`multiplier / divisor` of the SI unit. The divisor is separate so that 700 ms is exactly the float 0.7."""

    dimension: Dimension
    multiplier: float = 1
    divisor: float = 1

    @property
    def is_si(self) -> bool:
        return self.multiplier == self.divisor

    def convert_to_si(self, value: Any) -> Any:
        """Return a number or an array, given in this unit, in the SI unit."""
        return value * self.multiplier / self.divisor


_SPELLINGS_BY_UNIT = {
    Unit(LENGTH): "m meter meters metre metres",
    Unit(LENGTH, 1000): "km",
    Unit(LENGTH, divisor=100): "cm",
    Unit(LENGTH, divisor=1000): "mm",
    Unit(LENGTH, 0.3048): "ft",
    Unit(TIME): "s sec secs second seconds",
    Unit(TIME, divisor=10**3): "ms msec millis milliseconds",
    Unit(TIME, divisor=10**6): "us \u03bcs \u00b5s usec micros microseconds",
    Unit(TIME, divisor=10**9): "ns nsec nanos nanoseconds",
    Unit(TIME, 60): "min minutes",
    Unit(TIME, 3600): "h hours",
    Unit(TIME, 86_400): "days",
    Unit(SPEED): "m/s mps",
    Unit(SPEED, 1 / 3.6): "km/h kmh kph kmph",
    Unit(SPEED, 0.44704): "mph",
    Unit(ACCELERATION): "m/s2 m/s^2 m/s² m/s/s",
    Unit(ACCELERATION, 9.80665): "g",
    Unit(JERK): "m/s3 m/s^3 m/s³",
    Unit(RATIO): "rad 1",
    Unit(RATIO, math.pi / 180): "deg ° degrees",
    Unit(RATIO, divisor=100): "%",
    Unit(FREQUENCY): "rad/s Hz 1/s",
    Unit(FREQUENCY, math.pi / 180): "deg/s °/s",
    Unit(CURVATURE): "1/m",
    Unit(CURVATURE, divisor=1000): "1/km",
}
UNITS = {spelling: unit for unit, spellings in _SPELLINGS_BY_UNIT.items() for spelling in spellings.split()}
UNIT_NAMES = {unit: spellings.split()[0] for unit, spellings in _SPELLINGS_BY_UNIT.items()}
_UNITS_BY_LOWER_CASE = {spelling.lower(): unit for spelling, unit in UNITS.items()}


def find_unit(label: str) -> Unit | None:
    """Return the unit that a column or a factor states, ignoring case, spaces and brackets; None if it is unknown."""
    return _UNITS_BY_LOWER_CASE.get(re.sub(r"[\s()\[\]]", "", label).lower())


def get_si_unit(label: str) -> Unit:
    """Return the SI unit that is spelled `label`, or raise an InputError that lists the valid ones."""
    if label not in UNITS or not UNITS[label].is_si:
        raise make_unknown_name_error("SI unit", label, (name for unit, name in UNIT_NAMES.items() if unit.is_si))
    return UNITS[label]


def split_words(name: str) -> list[str]:
    """Split a name at punctuation and at camel-case boundaries, into lower-case words."""
    return [word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name) if word]


def format_dimension(dimension: Dimension) -> str:
    """Return the name of the SI unit of `dimension`."""
    if dimension == RATIO:
        return "rad or a ratio"
    return UNIT_NAMES.get(Unit(dimension), f"m^{dimension[0]:g} s^{dimension[1]:g}")


def is_conversion_factor(coefficient: float, dimension: Dimension) -> bool:
    """Whether `coefficient` converts to or from a non-SI unit of `dimension`, within 1%, as 3.6 does for a speed."""
    scales = (unit.convert_to_si(1) for unit in UNIT_NAMES if unit.dimension == dimension and not unit.is_si)
    return any(
        math.isclose(abs(coefficient), factor, rel_tol=0.01) for scale in scales for factor in (scale, 1 / scale)
    )


def combine_dimensions(operator: str, dimensions: Sequence[Dimension | None], exponent: float) -> Dimension | None:
    """Return the dimension of an arithmetic result, or None if it is unknown.

    Args:
        operator: A key of `formula.ARITHMETIC`.
        dimensions: The dimension of each argument; None where it is unknown.
        exponent: The second argument of `pow`; NaN if it is not constant.
    """
    first, last = dimensions[0], dimensions[-1]
    if operator in ADDITIVE_OPERATORS:
        return first or last
    if first and last and operator in ("*", "/"):
        sign = 1 if operator == "*" else -1
        return first[0] + sign * last[0], first[1] + sign * last[1]
    power = {"sqrt": 0.5, "pow": exponent}.get(operator, math.nan)
    return (first[0] * power, first[1] * power) if first and math.isfinite(power) else None
