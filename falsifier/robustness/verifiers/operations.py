"""Operations that the torch and ONNX readers share, composed from the `Builder`'s primitives."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from falsifier.robustness.verifiers.activations import ELU, IDENTITY, RELU
from falsifier.robustness.verifiers.builder import Builder, Expr, Operand, Window

Reduction = Literal["sum", "mean", "max", "min"]


def take_with_fill(builder: Builder, value: Expr, positions: Tensor, fill_value: float) -> Expr:
    """Return the entries of `value` at flat `positions`, and `fill_value` where a position is -1."""
    taken = builder.take_entries(value, positions)
    return builder.add_values(taken, (positions < 0).double() * fill_value) if fill_value else taken


def transpose_matrix(builder: Builder, matrix: Operand) -> Operand:
    """Swap the last two axes."""
    if isinstance(matrix, Expr):
        return builder.take_entries(matrix, builder.get_indices(matrix).mT)
    return builder.to_constant(matrix).mT


def multiply_matrices(builder: Builder, left: Operand, right: Operand) -> Expr:
    """Return `left @ right`, with numpy's rules for vectors and batches. Exactly one operand must be a `Expr`."""
    if not isinstance(left, Expr):
        assert isinstance(right, Expr)
        weight = builder.to_constant(left)
        if len(right.shape) == 1:
            return multiply_matrices(builder, right, weight if weight.ndim == 1 else weight.mT)
        if weight.ndim == 1:
            return multiply_matrices(builder, transpose_matrix(builder, right), weight)
        product = multiply_matrices(builder, transpose_matrix(builder, right), weight.mT)
        return builder.take_entries(product, builder.get_indices(product).mT)
    weight = builder.to_constant(right)
    batch_shape = np.broadcast_shapes(left.shape[:-2], weight.shape[:-2])
    shape = (*batch_shape, *left.shape[-2:-1], *(weight.shape[-1:] if weight.ndim > 1 else ()))
    if math.prod(weight.shape[:-2]) == 1:
        product = builder.apply_dense(left, weight.reshape(weight.shape[-2:]).T if weight.ndim > 1 else weight[None])
    else:  # a different matrix for each entry of the batch
        rows = torch.atleast_2d(builder.get_indices(left))
        product = builder.combine_cells(left, *torch.broadcast_tensors(rows[..., None, :], weight.mT[..., None, :, :]))
    return replace(product, shape=shape)


def reduce_axes(builder: Builder, value: Expr, kind: Reduction, axes: Sequence[int], keep_axes: bool) -> Expr:
    """Reduce `value` over `axes`, or over all axes if there are none. With `keep_axes`, they remain with size 1."""
    if kind == "min":
        return builder.mul_values(reduce_axes(builder, builder.mul_values(value, -1), "max", axes, keep_axes), -1)
    axes = sorted(axis % len(value.shape) for axis in axes or range(len(value.shape)))
    cells = builder.get_indices(value).movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
    if kind == "sum":
        reduced = builder.combine_cells(value, cells, torch.ones_like(cells))
    else:
        reduced = builder.average_cells(value, cells) if kind == "mean" else builder.reduce_max(value, cells)
    shape = [1 if axis in axes else side for axis, side in enumerate(value.shape) if keep_axes or axis not in axes]
    return replace(reduced, shape=tuple(shape))


def reduce_operands(builder: Builder, kind: Reduction, operands: Sequence[Operand]) -> Expr:
    """Reduce `operands` elementwise, with broadcasting. At least one must be a `Expr`."""
    values = [operand if isinstance(operand, Expr) else builder.to_constant(operand) for operand in operands]
    shape = np.broadcast_shapes(*(operand.shape for operand in values))
    rows = [
        builder.take_entries(operand, builder.get_indices(operand).expand((1, *shape)))
        if isinstance(operand, Expr)
        else operand.expand((1, *shape))
        for operand in values
    ]
    return reduce_axes(builder, builder.concat_values(rows, 0), kind, [0], False)


def convolve_transposed(
    builder: Builder,
    value: Expr,
    weight: Operand,
    bias: Operand | None,
    window: Window,
    output_padding: Sequence[int],
    groups: int,
) -> Expr:
    """Return the transposed convolution by `weight` (in, out / groups, *kernel).

    It is the convolution, by the flipped kernel, of `value` with zeros inserted between its entries.
    """
    axis_count, positions = len(window.size), builder.get_indices(value)
    sides = [(side - 1) * stride + 1 for side, stride in zip(value.shape[2:], window.stride, strict=True)]
    dilated = positions.new_full((*value.shape[:2], *sides), -1)
    dilated[tuple(slice(None, None, stride) for stride in (1, 1, *window.stride))] = positions
    extents = [dilation * (size - 1) for size, dilation in zip(window.size, window.dilation, strict=True)]
    before = [extent - amount for extent, amount in zip(extents, window.before, strict=True)]
    after = [
        extent - amount + extra for extent, amount, extra in zip(extents, window.after, output_padding, strict=True)
    ]
    padded = builder.take_entries(value, replace(window, before=before, after=after).pad_positions(dilated))
    kernel = builder.to_constant(weight).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    unpadded = Window(window.size, [1] * axis_count, [0] * axis_count, [0] * axis_count, window.dilation)
    return builder.apply_conv(padded, kernel.flip(list(range(-axis_count, 0))), bias, unpadded, groups)


def apply_elu(builder: Builder, value: Expr, alpha: float) -> Expr:
    """Return z where it is positive, and alpha * (exp(z) - 1) elsewhere."""
    if alpha == 1:
        return builder.add_activation(value, ELU)
    value = builder.add_activation(value, IDENTITY)
    curved, linear = builder.add_activation(value, ELU), builder.add_activation(value, RELU)
    return builder.add_values(builder.mul_values(curved, alpha), builder.mul_values(linear, 1 - alpha))
