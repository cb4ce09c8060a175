"""Validates numeric arguments."""

import math
from numbers import Integral, Real
from typing import Any

from falsifier.errors import InputError


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise InputError unless it is an integer of at least `minimum`."""
    if not (isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())) or value < minimum:
        raise InputError(f"{name} must be a whole number, {minimum} or more, not {value!r}.")
    return int(value)


def validate_number(name: str, value: Any, *, allow_zero: bool = False) -> float:
    """Return `value` as a float, or raise InputError unless it is finite and positive, or 0 with `allow_zero`."""
    if not isinstance(value, Real) or not math.isfinite(value) or value < 0 or (value == 0 and not allow_zero):
        raise InputError(f"{name} must be a number, {'0 or more' if allow_zero else 'above 0'}, not {value!r}.")
    return float(value)
