"""Translates ONNX operators into `Builder` calls. Keyword parameters are the operator's attributes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from falsifier.robustness.verifiers import operations
from falsifier.robustness.verifiers.activations import RELU, SIGMOID, SOFTPLUS, TANH
from falsifier.robustness.verifiers.builder import Builder, Expr, Operand, UnsupportedError, Window

FLOAT_TYPES = {1: torch.float32, 11: torch.float64}  # by ONNX's numbers for them
_TYPE_NUMBERS = {dtype: number for number, dtype in FLOAT_TYPES.items()}
# ONNX's default attributes are float32.
_LEAK, _EPSILON, _HARD_SIGMOID_ALPHA = np.array([0.01, 1e-5, 0.2], np.float32).tolist()
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


def _make_window(
    x: Expr, kernel_shape: list[int], auto_pad: bytes = b"NOTSET", pads: Any = None, strides: Any = None,
    dilations: Any = None, ceil_mode: int = 0,
) -> Window:  # fmt: skip
    axes = len(kernel_shape)
    strides, dilations = strides or [1] * axes, dilations or [1] * axes
    if not auto_pad.startswith(b"SAME"):
        pads = pads if pads and auto_pad != b"VALID" else [0] * 2 * axes
        return Window(kernel_shape, strides, pads[:axes], pads[axes:], dilations, bool(ceil_mode))
    sides = zip(x.shape[2:], kernel_shape, strides, dilations, strict=True)
    totals = [max(gap * (size - 1) - (side - 1) % stride, 0) for side, size, stride, gap in sides]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    before, after = (less, more) if auto_pad == b"SAME_UPPER" else (more, less)
    return Window(kernel_shape, strides, before, after, dilations)


def _translate_conv(b: Builder, x: Expr, weight: Tensor, bias: Any = None, *, group: int = 1, **window: Any) -> Expr:
    window["kernel_shape"] = list(weight.shape[2:])
    return b.apply_conv(x, weight, bias, _make_window(x, **window), group)


def _translate_conv_transpose(
    b: Builder, x: Expr, weight: Tensor, bias: Any = None, *, group: int = 1, output_padding: Any = None,
    auto_pad: bytes = b"NOTSET", **attributes: Any,
) -> Expr:  # fmt: skip
    if auto_pad.startswith(b"SAME"):
        raise UnsupportedError(f"auto_pad={auto_pad.decode()} is not supported. Export it with explicit pads")
    attributes["kernel_shape"] = list(weight.shape[2:])
    output_padding = output_padding or [0] * (weight.ndim - 2)
    return operations.convolve_transposed(b, x, weight, bias, _make_window(x, **attributes), output_padding, group)


def _translate_max_pool(b: Builder, x: Expr, *, storage_order: int = 0, **window: Any) -> Expr:
    return b.reduce_max(x, _make_window(x, **window).get_cells(b.get_indices(x)))


def _translate_average_pool(b: Builder, x: Expr, *, count_include_pad: int = 0, **window: Any) -> Expr:
    return b.average_cells(x, _make_window(x, **window).get_cells(b.get_indices(x)), bool(count_include_pad))


def _translate_gemm(
    b: Builder, left: Operand, right: Operand, bias: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0,
    transB: int = 0,
) -> Expr:  # fmt: skip
    left = operations.transpose_matrix(b, left) if transA else left
    right = operations.transpose_matrix(b, right) if transB else right
    if isinstance(left, Expr):
        product = operations.multiply_matrices(b, left, alpha * b.to_constant(right))
    else:
        product = operations.multiply_matrices(b, alpha * b.to_constant(left), right)
    if bias is None:
        return product
    return b.add_values(product, b.mul_values(bias, beta) if isinstance(bias, Expr) else beta * b.to_constant(bias))


def _translate_batch_norm(
    b: Builder, x: Expr, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *,
    epsilon: float = _EPSILON, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0,
) -> Expr:  # fmt: skip
    if training_mode or not spatial:
        raise UnsupportedError("it must be spatial, and not in training mode")
    return b.apply_batch_norm(x, [mean, variance, scale, shift], epsilon)


def _translate_dropout(b: Builder, x: Expr, ratio: Any = None, training: Any = False, *, seed: int = 0) -> Expr:
    if training:
        raise UnsupportedError("it is random in training mode")
    return x


def _translate_flatten(b: Builder, x: Expr, *, axis: int = 1) -> Expr:
    rows = int(np.prod(x.shape[:axis]))
    return replace(x, shape=(rows, x.size // rows))


def _translate_reduction(
    kind: operations.Reduction, b: Builder, x: Expr, axes: Any = None, *, keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Expr:  # fmt: skip
    axes = [] if axes is None else [int(axis) for axis in axes]
    return x if noop_with_empty_axes and not axes else operations.reduce_axes(b, x, kind, axes, bool(keepdims))


def _translate_where(b: Builder, condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    mask = b.to_constant(condition)
    first, second = (
        b.mul_values(operand, weight) if isinstance(operand, Expr) else b.to_constant(operand) * weight
        for operand, weight in ((if_true, mask), (if_false, 1 - mask))
    )
    return b.add_values(first, second)


def _translate_cast(b: Builder, x: Expr, *, to: int, saturate: int = 1, round_mode: bytes = b"up") -> Expr:
    if to not in FLOAT_TYPES:
        raise UnsupportedError("its result is neither float32 nor float64")
    b.record_dtype(FLOAT_TYPES[to])
    return x


ANY_OPERAND_VARIES = {"Add", "Sub", "Mul", "Concat", "MatMul", "Gemm", "Sum", "Mean", "Max", "Min", "Where"}
"""In every other operator, only the first operand may depend on the input."""

# An attribute that a function here does not name is refused.
OPERATORS: dict[str | None, Callable[..., Expr]] = {
    "Gemm": _translate_gemm,
    "MatMul": operations.multiply_matrices,
    "Conv": _translate_conv,
    "ConvTranspose": _translate_conv_transpose,
    "BatchNormalization": _translate_batch_norm,
    "MaxPool": _translate_max_pool,
    "AveragePool": _translate_average_pool,
    "GlobalAveragePool": lambda b, x: operations.reduce_axes(b, x, "mean", range(2, len(x.shape)), True),
    "GlobalMaxPool": lambda b, x: operations.reduce_axes(b, x, "max", range(2, len(x.shape)), True),
    "ReduceMean": partial(_translate_reduction, "mean"),
    "ReduceSum": partial(_translate_reduction, "sum"),
    "ReduceMax": partial(_translate_reduction, "max"),
    "ReduceMin": partial(_translate_reduction, "min"),
    "Mean": lambda b, *parts: operations.reduce_operands(b, "mean", parts),
    "Sum": lambda b, *parts: operations.reduce_operands(b, "sum", parts),
    "Max": lambda b, *parts: operations.reduce_operands(b, "max", parts),
    "Min": lambda b, *parts: operations.reduce_operands(b, "min", parts),
    "Where": _translate_where,
    "Flatten": _translate_flatten,
    "Concat": lambda b, *parts, axis: b.concat_values(parts, axis),
    "Identity": lambda b, x: x,
    "Cast": _translate_cast,
    "CastLike": lambda b, x, like, **options: _translate_cast(b, x, to=_TYPE_NUMBERS.get(like.dtype, 0), **options),
    "Dropout": _translate_dropout,
    "Add": Builder.add_values,
    "Sub": Builder.sub_values,
    "Mul": Builder.mul_values,
    "Div": Builder.div_values,
    "Neg": lambda b, x: b.mul_values(x, -1),
    "Relu": lambda b, x: b.add_activation(x, RELU),
    "Sigmoid": lambda b, x: b.add_activation(x, SIGMOID),
    "Tanh": lambda b, x: b.add_activation(x, TANH),
    "Softplus": lambda b, x: b.add_activation(x, SOFTPLUS),
    "Elu": lambda b, x, alpha=1.0: operations.apply_elu(b, x, alpha),
    "Selu": lambda b, x, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: b.mul_values(operations.apply_elu(b, x, alpha), gamma),
    "HardSigmoid": lambda b, x, alpha=_HARD_SIGMOID_ALPHA, beta=0.5: b.clip_value(
        b.add_values(b.mul_values(x, alpha), beta), 0, 1
    ),
    "LeakyRelu": lambda b, x, alpha=_LEAK: b.apply_leaky(x, alpha),
    "PRelu": Builder.apply_leaky,
    "Abs": lambda b, x: b.apply_leaky(x, -1),
    "Clip": lambda b, x, min=None, max=None: b.clip_value(x, min, max),
}
