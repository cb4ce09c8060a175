"""Translates torch functions into `Builder` calls. Each translation has the parameter names of its torch function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from falsifier.robustness.verifiers import operations
from falsifier.robustness.verifiers.activations import RELU, SIGMOID, TANH
from falsifier.robustness.verifiers.builder import Builder, Expr, UnsupportedError, Window


def _expand_setting(setting: int | Sequence[int], axis_count: int) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * (axis_count // len(values))


def _make_window(axes: int, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
    expand = partial(_expand_setting, axis_count=axes)
    size, dilation = expand(size), expand(dilation)
    if padding == "same":
        totals = [gap * (side - 1) for side, gap in zip(size, dilation, strict=True)]
    else:
        totals = [2 * amount for amount in expand(0 if padding == "valid" else padding)]
    before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return Window(size, expand(stride or size), before, after, dilation)


def _translate_conv(
    b: Builder, x: Expr, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1,
) -> Expr:  # fmt: skip
    window = _make_window(len(weight.shape) - 2, weight.shape[2:], stride, padding, dilation)
    return b.apply_conv(x, weight, bias, window, groups)


def _translate_conv_transpose(
    b: Builder, x: Expr, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    groups: int = 1, dilation: Any = 1,
) -> Expr:  # fmt: skip
    axis_count = len(weight.shape) - 2
    window = _make_window(axis_count, weight.shape[2:], stride, padding, dilation)
    return operations.convolve_transposed(
        b, x, weight, bias, window, _expand_setting(output_padding, axis_count), groups
    )


def _make_max_pool(axes: int) -> Callable[..., Expr]:
    def translate_pool(
        b: Builder, x: Expr, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
        ceil_mode: bool = False, return_indices: bool = False,
    ) -> Expr:  # fmt: skip
        # return_indices changes the type of the result, which the tracer checks.
        window = replace(_make_window(axes, kernel_size, stride, padding, dilation), ceil_mode=ceil_mode)
        return b.reduce_max(x, window.get_cells(b.get_indices(x)))

    return translate_pool


def _make_average_pool(axes: int) -> Callable[..., Expr]:
    def translate_pool(
        b: Builder, x: Expr, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
        count_include_pad: bool = True, divisor_override: int | None = None,
    ) -> Expr:  # fmt: skip
        if divisor_override:
            raise UnsupportedError("divisor_override is not supported")
        window = replace(_make_window(axes, kernel_size, stride, padding), ceil_mode=ceil_mode)
        return b.average_cells(x, window.get_cells(b.get_indices(x)), count_include_pad)

    return translate_pool


def _translate_adaptive_pool(b: Builder, x: Expr, output_size: Any) -> Expr:
    sizes = [output_size] * 2 if isinstance(output_size, int) else output_size
    steps = [divmod(side, count or side) for side, count in zip(x.shape[-2:], sizes, strict=True)]
    if any(rest for _, rest in steps):
        raise UnsupportedError("its output size must divide its input size")
    return _make_average_pool(2)(b, x, [step for step, _ in steps])


def _translate_batch_norm(
    b: Builder, x: Expr, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Expr:  # fmt: skip
    if training:
        raise UnsupportedError("it uses the statistics of the batch, as in training mode")
    scale, shift = 1.0 if weight is None else weight, 0.0 if bias is None else bias
    return b.apply_batch_norm(x, [running_mean, running_var, scale, shift], eps)


def _translate_dropout(b: Builder, x: Expr, p: float = 0.5, training: bool = True) -> Expr:
    if training and p:
        raise UnsupportedError("it is random in training mode")
    return x


def _translate_pad(b: Builder, x: Expr, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Expr:
    positions = torch.nn.functional.pad(b.get_indices(x).double() + 1, pad, mode).long() - 1
    return operations.take_with_fill(b, x, positions, value or 0)


def _translate_reduction(
    kind: operations.Reduction, b: Builder, x: Expr, dim: int | Sequence[int] | None = None, keepdim: bool = False
) -> Expr:
    return operations.reduce_axes(b, x, kind, [dim] if isinstance(dim, int) else dim or (), keepdim)


def _translate_interpolate(
    b: Builder, x: Expr, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Expr:
    if not mode.startswith("nearest"):
        raise UnsupportedError(f"mode={mode!r} is not supported, only 'nearest'")
    return b.take_entries(
        x, torch.nn.functional.interpolate(b.get_indices(x).float(), size, scale_factor, mode, **options).long()
    )


OPERATORS: dict[str, Callable[..., Expr]] = {
    "linear": Builder.apply_dense,
    "matmul": operations.multiply_matrices,
    "conv1d": _translate_conv,
    "conv2d": _translate_conv,
    "conv_transpose1d": _translate_conv_transpose,
    "conv_transpose2d": _translate_conv_transpose,
    "interpolate": _translate_interpolate,
    "batch_norm": _translate_batch_norm,
    "max_pool1d": _make_max_pool(1),
    "max_pool2d": _make_max_pool(2),
    "avg_pool1d": _make_average_pool(1),
    "avg_pool2d": _make_average_pool(2),
    "adaptive_avg_pool2d": _translate_adaptive_pool,
    "mean": partial(_translate_reduction, "mean"),
    "sum": partial(_translate_reduction, "sum"),
    "amax": partial(_translate_reduction, "max"),
    "amin": partial(_translate_reduction, "min"),
    "maximum": lambda b, x, other: operations.reduce_operands(b, "max", [x, other]),
    "minimum": lambda b, x, other: operations.reduce_operands(b, "min", [x, other]),
    "pad": _translate_pad,
    "cat": lambda b, parts, dim=0: b.concat_values(parts, dim),
    "dropout": _translate_dropout,
    "dropout2d": _translate_dropout,
    "add": Builder.add_values,
    "sub": Builder.sub_values,
    "rsub": lambda b, x, other: b.sub_values(other, x),
    "mul": Builder.mul_values,
    "div": Builder.div_values,
    "neg": lambda b, x: b.mul_values(x, -1),
    "relu": lambda b, x: b.add_activation(x, RELU),
    "sigmoid": lambda b, x: b.add_activation(x, SIGMOID),
    "tanh": lambda b, x: b.add_activation(x, TANH),
    "elu": lambda b, x, alpha=1.0: operations.apply_elu(b, x, alpha),
    "hardsigmoid": lambda b, x: b.div_values(b.clip_value(b.add_values(x, 3), 0, 6), 6),
    "leaky_relu": lambda b, x, negative_slope=0.01: b.apply_leaky(x, negative_slope),
    "prelu": lambda b, x, weight: b.apply_leaky(x, b.to_constant(weight).reshape(-1, *[1] * (len(x.shape) - 2))),
    "abs": lambda b, x: b.apply_leaky(x, -1),
    "relu6": lambda b, x: b.clip_value(x, 0, 6),
    "hardtanh": lambda b, x, min_val=-1.0, max_val=1.0: b.clip_value(x, min_val, max_val),
    "clamp": lambda b, x, min=None, max=None: b.clip_value(x, min, max),
    "clip": lambda b, x, min=None, max=None: b.clip_value(x, min, max),
    "clamp_min": lambda b, x, min: b.clip_value(x, min, None),
    "clamp_max": lambda b, x, max: b.clip_value(x, None, max),
}
