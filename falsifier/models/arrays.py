"""Converts what a model returns to numpy arrays."""

from typing import Any

import numpy as np
import torch

from falsifier.errors import InputError


def to_array(value: Any) -> np.ndarray:
    """Return a tensor, array or nested list as a numpy array. Raises InputError if it is ragged."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, list | tuple):
        try:
            return np.asarray(value)
        except ValueError as error:  # such as Ultralytics' Results, whose items are Results again
            raise InputError(f"The model returned {type(value).__name__} where an array was expected.") from error
    parts = [to_array(item) for item in value]
    if len(shapes := {part.shape for part in parts}) > 1:
        raise InputError(f"The model returned a list of arrays whose shapes differ: {sorted(shapes)}.")
    return np.array(parts)


def to_float_array(value: Any) -> np.ndarray:
    """Return `value` as a float64 array. Raises InputError if it is not numeric."""
    values = to_array(value)
    if values.dtype.kind not in "biuf":
        raise InputError(f"The model returned {type(value).__name__} where an array of numbers was expected.")
    return values.astype(float)


def require_finite(values: np.ndarray) -> np.ndarray:
    """Return `values`. NaN or infinity raises FloatingPointError, not InputError, so only that episode is an error."""
    if not np.isfinite(values).all():
        raise FloatingPointError("The model's output holds NaN or infinity.")
    return values
