"""JSON that every parser reads: infinities are the strings "inf" and "-inf", and NaN is null."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def to_json(value: Any) -> str:
    """
    >>> to_json({"robustness": np.array([-np.inf, np.nan, 1])})
    '{"robustness": ["-inf", null, 1.0]}'
    """
    return json.dumps(_to_json_value(value), allow_nan=False)


def parse_number(stored: float | str | None) -> float:
    """The number that `to_json` wrote as this value."""
    return math.nan if stored is None else float(stored)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, list | tuple):
        return [_to_json_value(each) for each in value]
    if isinstance(value, Mapping):
        return {key: _to_json_value(each) for key, each in value.items()}
    return value
