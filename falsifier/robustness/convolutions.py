"""A faster CPU gradient for a network's first convolution. torch's kernels are optimised for many input channels.

The forward pass is unchanged, and the gradient differs only by rounding.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class FastGradientMode(TorchFunctionMode):
    """In this mode, a convolution with few input channels has a gradient for its input and none for its weights."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            function is torch.conv2d
            and len(args) == 7
            and not torch.compiler.is_compiling()
            and _is_few_channel_convolution(*args)
        ):
            return _FewChannelConvolution.apply(*args[:6])
        return function(*args, **(kwargs or {}))


def _is_few_channel_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, _: Any, padding: Any, __: Any, groups: int
) -> bool:
    is_cpu_float32 = x.is_cpu and x.ndim == 4 and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    has_constant_weights = weight.is_leaf and (bias is None or bias.is_leaf)  # a non-leaf may depend on `x`
    if not (is_cpu_float32 and has_constant_weights and x.requires_grad and groups == 1 and isinstance(padding, tuple)):
        return False
    outputs, channels, height, width = weight.shape
    return channels <= 3 and outputs >= max(10 * channels, channels * height * width / 4)


class _FewChannelConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        ctx.layer = x.shape[2:], weight.detach(), *geometry
        return torch.conv2d(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        size, weight, stride, padding, dilation = ctx.layer
        patches = torch.bmm(weight.flatten(1).T.expand(len(gradient), -1, -1), gradient.flatten(2))
        return functional.fold(patches, size, weight.shape[2:], dilation, padding, stride), *[None] * 5
