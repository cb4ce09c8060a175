"""Small operations on batches, whose first axis is the input."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from falsifier.errors import InputError


def to_tensor(name: str, values: Any) -> Tensor:
    """Copy the argument `name` to a tensor. Python floats become float64."""
    if isinstance(values, Tensor):
        return values.detach().clone()
    try:
        return torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers, in a tensor or an array, not {type(values).__name__}.") from error


def broadcast_to(name: str, values: Any, like: Tensor) -> Tensor:
    """Broadcast the argument `name` to the shape, dtype and device of `like`."""
    array = to_tensor(name, values)
    if array.isnan().any():
        raise InputError(f"{name} holds NaN.")
    try:
        return array.to(like).expand_as(like)
    except RuntimeError as error:
        raise InputError(f"{name} has shape {tuple(array.shape)}, which does not fit {tuple(like.shape)}.") from error


def to_2d(values: Tensor) -> Tensor:
    """Reshape (B, ...) to (B, N)."""
    return values.reshape(len(values), values.shape[1:].numel())


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, several times faster on a CPU."""
    return values.index_select(0, rows)


def concat_batches(batches: list[Tensor]) -> Tensor:
    return batches[0] if len(batches) == 1 else torch.cat(batches)


def filter_rows(mask: Tensor, *batches: Tensor) -> tuple[Tensor, ...]:
    """The rows of each batch where `mask` is true."""
    (indices,) = mask.nonzero(as_tuple=True)
    return batches if len(indices) == len(mask) else tuple(take_rows(batch, indices) for batch in batches)


def is_in_box(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Whether all the values of each input are finite and between their bounds."""
    return to_2d(x.clamp(low, high).sub_(x)).abs_().amax(1) == 0


def align_dims(values: Tensor, like: Tensor) -> Tensor:
    """One value for each input, shaped to broadcast over `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def to_double(values: Tensor) -> Tensor:
    """Cast to float64, or to float32 on MPS, which has no float64."""
    return values.float() if values.device.type == "mps" else values.double()


def round_towards(exact: Tensor, origin: Tensor) -> Tensor:
    """Cast `exact` to the dtype of `origin`, rounding towards `origin`."""
    rounded = exact.to(origin.dtype)
    farther = (rounded.to(exact.dtype) - exact) * (exact - origin) > 0
    return torch.where(farther, rounded.nextafter(origin), rounded)


def add_offset(x: Tensor, offset: float) -> Tensor:
    """Add `offset`, which the dtype must represent, rounding towards `x`. Knuth's two-sum gives the exact error."""
    total = x + offset
    added = total - x
    error = (x - (total - added)).add_(offset - added).mul_(math.copysign(1, offset))
    back = total.nextafter(x).sub_(total)
    return total.sub_(back.mul_(error.sign_().clamp_max_(0)))


def to_unit_norm(values: Tensor) -> Tensor:
    """Scale each row to an L2 norm of 1. A row of zeros stays zero."""
    tiny = torch.finfo(values.dtype).tiny
    scaled = values / align_dims(to_2d(values).abs().amax(1).clamp_min(tiny), values)  # the squares could underflow
    return scaled / align_dims(to_2d(scaled).norm(dim=1).clamp_min(tiny), values)
