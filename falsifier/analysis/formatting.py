"""Formats factor values, counts and commands for output."""

import math
import shlex
from typing import Any

from falsifier.space import Factor, Real


def count_decimals(factor: Real, steps: int = 1000) -> int:
    """Return the number of decimals that distinguishes at least `steps` values in the range of `factor`."""
    return math.ceil(math.log10(steps / (factor.high - factor.low)))


def format_value(factor: Factor, value: Any, steps: int = 1000) -> str:
    """Format `value` without its unit, with enough digits to distinguish `steps` values of the factor's range.

    >>> format_value(Real(0, 30), 17.123456)
    '17.12'
    """
    if isinstance(factor, Real) and isinstance(value, float):
        return f"{round(value, count_decimals(factor, steps)) + 0.0:.12g}"
    return str(value)


def append_unit(text: str, unit: str) -> str:
    return f"{text} {unit}".rstrip()


def format_command(*arguments: object) -> str:
    """Return a shell-quoted falsifier command line."""
    return shlex.join(["falsifier", *map(str, arguments)])


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
