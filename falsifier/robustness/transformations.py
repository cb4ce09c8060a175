"""Changes of an input that have a meaning and a few parameters. Images are (B, C, H, W)."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from falsifier.errors import InputError
from falsifier.robustness.tensors import align_dims


class Transformation(Protocol):
    @property
    def ranges(self) -> tuple[tuple[float, float], ...]:
        """The least and the greatest value of each of its P parameters."""

    def __call__(self, x: Tensor, parameters: Tensor) -> Tensor:
        """The inputs, each changed by its own row of `parameters` (B, P)."""


@dataclass(frozen=True)
class _ScalarTransformation:
    low: float
    high: float

    @property
    def ranges(self) -> tuple[tuple[float, float], ...]:
        return ((self.low, self.high),)


class Brightness(_ScalarTransformation):
    """Adds one offset to every value of an input.

    Args:
        low: The minimum offset, in input units.
        high: The maximum offset.
    """

    def __call__(self, x: Tensor, parameters: Tensor) -> Tensor:
        return x + align_dims(parameters[:, 0], x)


class Gain(_ScalarTransformation):
    """Multiplies every value of an input by one factor.

    Args:
        low: The minimum factor.
        high: The maximum factor.
    """

    def __call__(self, x: Tensor, parameters: Tensor) -> Tensor:
        return x * align_dims(parameters[:, 0], x)


class Rotation(_ScalarTransformation):
    """Rotates images (B, C, H, W) about their centre.

    Args:
        low: The minimum angle, in degrees counter-clockwise.
        high: The maximum angle.
    """

    def __call__(self, x: Tensor, parameters: Tensor) -> Tensor:
        angle, aspect = parameters[:, 0] * (math.pi / 180), _get_height(x) / x.shape[3]
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        return _warp_affine(x, [cos, -sin * aspect, zero, sin / aspect, cos, zero])


class Zoom(_ScalarTransformation):
    """Scales images (B, C, H, W) about their centre.

    Args:
        low: The minimum magnification, where 1 is the identity.
        high: The maximum magnification.
    """

    def __call__(self, x: Tensor, parameters: Tensor) -> Tensor:
        inverse, zero = 1 / parameters[:, 0], torch.zeros_like(parameters[:, 0])
        return _warp_affine(x, [inverse, zero, zero, zero, inverse, zero])


@dataclass(frozen=True)
class Translation:
    """Shifts images (B, C, H, W). Its two parameters are the shifts to the right and down.

    Args:
        pixels: The maximum shift in either direction along each axis, in pixels.
    """

    pixels: float

    @property
    def ranges(self) -> tuple[tuple[float, float], ...]:
        return ((-self.pixels, self.pixels),) * 2

    def __call__(self, x: Tensor, parameters: Tensor) -> Tensor:
        down, right = 2 * parameters[:, 1] / _get_height(x), 2 * parameters[:, 0] / x.shape[3]
        one, zero = torch.ones_like(down), torch.zeros_like(down)
        return _warp_affine(x, [one, zero, -right, zero, one, -down])


@dataclass(frozen=True)
class Occlusion:
    """Covers a rectangle at any position in images (B, C, H, W) with one constant value.

    Args:
        height: The height of the rectangle, in pixels.
        width: The width of the rectangle, in pixels.
        low: The minimum fill value, in input units.
        high: The maximum fill value.
    """

    height: int
    width: int
    low: float = 0.0
    high: float = 1.0

    @property
    def ranges(self) -> tuple[tuple[float, float], ...]:
        return (0.0, 1.0), (0.0, 1.0), (self.low, self.high)

    def __call__(self, x: Tensor, parameters: Tensor) -> Tensor:
        down = _compute_coverage(_get_height(x), self.height, parameters[:, 0])
        across = _compute_coverage(x.shape[3], self.width, parameters[:, 1])
        return x.lerp(align_dims(parameters[:, 2], x), down[:, None, :, None] * across[:, None, None, :])


def _compute_coverage(pixels: int, size: int, position: Tensor) -> Tensor:
    """Return the occluded fraction of each pixel along one axis, which is differentiable in the position."""
    start, edges = position[:, None] * (pixels - size), torch.arange(pixels).to(position)
    return (torch.minimum(edges + 1, start + size) - torch.maximum(edges, start)).clamp(0, 1)


def _get_height(x: Tensor) -> int:
    if x.ndim != 4:
        raise InputError(f"This transformation needs images of shape (B, C, H, W), not {tuple(x.shape)}.")
    return x.shape[2]


def _warp_affine(x: Tensor, matrix: list[Tensor]) -> Tensor:
    """Resample `x` by the affine `matrix` from output to source coordinates, with border padding."""
    size = [len(x), x.shape[1], _get_height(x), x.shape[3]]
    grid = functional.affine_grid(torch.stack(matrix, 1).view(-1, 2, 3), size, align_corners=False)
    return functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
