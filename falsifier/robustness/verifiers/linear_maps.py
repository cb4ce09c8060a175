"""Linear maps between flat layers. Each acts on the last axis of a tensor, whatever axes come before it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional


class LinearMap(Protocol):
    @property
    def weight(self) -> Tensor:
        """The map's entries. With their absolute values in their place, it is the entrywise absolute map."""

    def apply_map(self, values: Tensor) -> Tensor: ...

    def apply_transpose(self, rows: Tensor) -> Tensor:
        """Turns linear functions of the map's output into the same functions of its input."""


@dataclass(frozen=True)
class Dense:
    """One matrix (out, in), applied to each of `repeats` consecutive runs of the input."""

    weight: Tensor
    repeats: int = 1

    def apply_map(self, values: Tensor) -> Tensor:
        return self._multiply_blocks(values, self.weight.T)

    def apply_transpose(self, rows: Tensor) -> Tensor:
        return self._multiply_blocks(rows, self.weight)

    def _multiply_blocks(self, values: Tensor, matrix: Tensor) -> Tensor:
        if self.repeats == 1:
            return values @ matrix
        return (values.unflatten(-1, (self.repeats, -1)) @ matrix).flatten(-2)


@dataclass(frozen=True)
class Diagonal:
    weight: Tensor

    def apply_map(self, values: Tensor) -> Tensor:
        return values * self.weight

    def apply_transpose(self, rows: Tensor) -> Tensor:
        return rows * self.weight


@dataclass(frozen=True)
class Sparse:
    """Output i is the sum over k of weight[i, k] * input[index[i, k]]: pooling, padding, slicing and the like."""

    weight: Tensor
    index: Tensor
    inputs: int

    def apply_map(self, values: Tensor) -> Tensor:
        return (values[..., self.index] * self.weight).sum(-1)

    def apply_transpose(self, rows: Tensor) -> Tensor:
        spread = (rows[..., None] * self.weight).flatten(-2)
        return rows.new_zeros(*rows.shape[:-1], self.inputs).index_add(-1, self.index.flatten(), spread)


@dataclass(frozen=True)
class Convolution:
    """From images of shape `source` to images of shape `result`, both (channels, height, width)."""

    weight: Tensor
    source: tuple[int, ...]
    result: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def apply_map(self, values: Tensor) -> Tensor:
        images = values.reshape(-1, *self.source)
        with _disable_cudnn(values):
            out = functional.conv2d(images, self.weight, None, self.stride, self.padding, self.dilation, self.groups)
        return out.reshape(*values.shape[:-1], -1)

    def apply_transpose(self, rows: Tensor) -> Tensor:
        images = rows.reshape(-1, *self.result)
        output_padding = [
            (self.source[1 + axis] + 2 * self.padding[axis] - self.dilation[axis] * (size - 1) - 1) % self.stride[axis]
            for axis, size in enumerate(self.weight.shape[2:])
        ]
        with _disable_cudnn(rows):
            out = functional.conv_transpose2d(
                images, self.weight, None, self.stride, self.padding, output_padding, self.groups, self.dilation
            )
        return out.reshape(*rows.shape[:-1], -1)


def _disable_cudnn(values: Tensor) -> AbstractContextManager[None]:
    """cuDNN may convolve by FFT, whose rounding is not that of a sum of products, on which proofs rest."""
    proving = values.is_cuda and values.dtype == torch.float64
    return torch.backends.cudnn.flags(enabled=False) if proving else nullcontext()
