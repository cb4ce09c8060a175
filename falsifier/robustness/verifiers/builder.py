"""Assembles a Network from operations on shaped values. The torch and ONNX readers both use it.

No two maps are multiplied together, since that would round the weights. A stored number differs from the model's own
by a few units in the last place of float64 at most (a batch norm's scale, say), which `Network.rounding` covers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from falsifier.errors import InputError
from falsifier.robustness.verifiers.activations import IDENTITY, RELU, Activation
from falsifier.robustness.verifiers.linear_maps import Convolution, Dense, Diagonal, LinearMap, Sparse
from falsifier.robustness.verifiers.network import Layer, Network

MAX_WIDTH = 2**24  # float32 represents every index up to this exactly
_MAX_CLIP_BOUND = 1e30  # no proof covers a larger neuron, so a clip beyond this never acts
_MIN_SPARSE_ENTRIES, _MIN_SPARSITY = 2**16, 64


class UnsupportedError(InputError):
    """The network does something that the verifiers cannot bound."""


def make_op_error(operator: str) -> UnsupportedError:
    hint = ". Leave it out and verify the logits, whose order it keeps" if "softmax" in operator.lower() else ""
    return UnsupportedError(f"it is not a supported operator{hint}")


@dataclass(frozen=True)
class Expr:
    """A tensor that depends on the input: a sum of maps of layers, and a bias. The map None is the layer itself."""

    terms: tuple[tuple[int, LinearMap | None], ...]
    bias: Tensor | None
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Operand = Expr | Tensor | float


@dataclass(frozen=True)
class Window:
    """A sliding window over the last one or two axes. It is padded by `before` and `after` on each."""

    size: Sequence[int]
    stride: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    dilation: Sequence[int]
    ceil_mode: bool = False

    def pad_positions(self, positions: Tensor) -> Tensor:
        amounts = [amount for pair in zip(self.before[::-1], self.after[::-1], strict=True) for amount in pair]
        return functional.pad(positions, amounts, value=-1)

    def get_cells(self, positions: Tensor) -> Tensor:
        """The positions under each window, along a new last axis. Padding is -1, or -2 if `ceil_mode` adds it."""
        cells, first = self.pad_positions(positions), positions.ndim - len(self.size)
        for axis, (size, stride, dilation) in enumerate(zip(self.size, self.stride, self.dilation, strict=True)):
            extent, length = dilation * (size - 1) + 1, cells.shape[first + axis]
            missing = (extent - length) % stride
            if self.ceil_mode and length + missing - extent < length - self.after[axis]:  # it starts in the input
                cells = functional.pad(cells, [0, 0] * (cells.ndim - first - axis - 1) + [0, missing], value=-2)
            cells = cells.unfold(first + axis, extent, stride)[..., ::dilation]
        return cells.flatten(positions.ndim)


class Builder:
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> None:
        self.precision = torch.float64
        """The narrowest dtype in which the model computes. The readers lower it with `record_dtype`."""
        self._exact = False
        self.input = Expr(((0, None),), None, tuple(shape))
        self._like = torch.zeros((), dtype=dtype, device=device)
        self._layers: list[Layer] = []
        self._add_layer(replace(self.input, terms=()), IDENTITY)

    def build_network(self, output: Expr) -> Network:
        self._add_layer(output, IDENTITY)
        return Network(tuple(self._layers), self.input.shape, self.precision)

    def record_dtype(self, dtype: torch.dtype) -> None:
        """Record that the model holds some value in `dtype`, which is float32 or float64."""
        if dtype == torch.float32:
            self.precision = dtype

    def to_constant(self, value: Operand) -> Tensor:
        if isinstance(value, Expr):
            raise UnsupportedError("an operand that must be constant depends on the input")
        tensor = torch.as_tensor(value, dtype=self._like.dtype, device=self._like.device)
        if not tensor.sum().isfinite():
            raise UnsupportedError("a weight or constant is NaN or infinite")
        return tensor

    def get_indices(self, value: Expr) -> Tensor:
        return torch.arange(value.size, device=self._like.device).reshape(value.shape)

    def take_entries(self, value: Expr, positions: Tensor) -> Expr:
        """The value's entries at flat `positions`, and zero where those are -1."""
        flat = positions.reshape(-1, 1).to(self._like.device)
        if torch.equal(flat[:, 0], self.get_indices(value).flatten()):
            return replace(value, shape=tuple(positions.shape))
        return self._apply_map(
            value, Sparse(self.to_constant(flat >= 0), flat.clamp(min=0), value.size), positions.shape
        )

    def concat_values(self, parts: Sequence[Operand], axis: int) -> Expr:
        values = [part if isinstance(part, Expr) else self._lift_constant(self.to_constant(part)) for part in parts]
        blanks = [torch.full_like(self.get_indices(value), -1) for value in values]
        placed = (
            self.take_entries(value, torch.cat([*blanks[:i], self.get_indices(value), *blanks[i + 1 :]], axis))
            for i, value in enumerate(values)
        )
        total, *others = sorted(placed, key=lambda value: not value.terms)
        for other in others:
            total = self.add_values(total, other)
        return total

    def add_values(self, left: Operand, right: Operand) -> Expr:
        left, right = (
            item if isinstance(item, Expr) else self._lift_constant(self.to_constant(item)) for item in (left, right)
        )
        shape = torch.broadcast_tensors(self.get_indices(left), self.get_indices(right))[0].shape
        left, right = self._broadcast_value(left, shape), self._broadcast_value(right, shape)
        if left.bias is not None and right.bias is not None:  # their sum could cancel, and round badly
            left, right = (self._to_layer(left), right) if left.terms else (left, self._to_layer(right))
        return Expr(left.terms + right.terms, right.bias if left.bias is None else left.bias, tuple(shape))

    def sub_values(self, left: Operand, right: Operand) -> Expr:
        return self.add_values(
            left, self.mul_values(right, -1) if isinstance(right, Expr) else -self.to_constant(right)
        )

    def mul_values(self, left: Operand, right: Operand) -> Expr:
        value, other = (left, right) if isinstance(left, Expr) else (right, left)
        assert isinstance(value, Expr)
        factor, positions = torch.broadcast_tensors(self.to_constant(other), self.get_indices(value))
        return self._apply_map(self.take_entries(value, positions), Diagonal(factor.flatten()), factor.shape)

    def div_values(self, left: Operand, right: Operand) -> Expr:
        return self.mul_values(left, 1 / self.to_constant(right))

    def apply_dense(self, value: Operand, weight: Operand, bias: Operand | None = None) -> Expr:
        """`weight` is (out, in)."""
        weight = self.to_constant(weight)
        if not isinstance(value, Expr) or weight.ndim != 2 or weight.shape[1] != value.shape[-1]:
            raise UnsupportedError("a product must be of the input and a constant matrix that fits it")
        linear = _create_matrix_map(weight, value.size // value.shape[-1])
        out = self._apply_map(value, linear, (*value.shape[:-1], len(weight)))
        return out if bias is None else self.add_values(out, bias)

    def apply_conv(self, value: Expr, weight: Operand, bias: Operand | None, window: Window, groups: int) -> Expr:
        weight, axes = self.to_constant(weight), len(window.size)
        if axes > 2 or len(value.shape) != axes + 2:
            raise UnsupportedError("only batches of 1-D and 2-D images can be convolved")
        sides = tuple(window.get_cells(self.get_indices(value)[0, 0]).shape[:-1])
        padding = tuple(window.before)
        if padding != tuple(window.after):
            value, padding = self.take_entries(value, window.pad_positions(self.get_indices(value))), (0,) * axes
        one, zero = (1,) * (2 - axes), (0,) * (2 - axes)
        convolution = Convolution(
            weight.reshape(*weight.shape[:2], *one, *window.size),
            (value.shape[1], *one, *value.shape[2:]),
            (len(weight), *one, *sides),
            (*one, *window.stride),
            (*zero, *padding),
            (*one, *window.dilation),
            groups,
        )
        out = self._apply_map(value, convolution, (value.shape[0], len(weight), *sides))
        return out if bias is None else self.add_values(out, self.to_constant(bias).reshape(-1, *[1] * axes))

    def apply_batch_norm(self, value: Expr, statistics: Sequence[Operand], epsilon: float) -> Expr:
        """Batch normalisation by its stored mean, variance, scale and shift."""
        shape = (-1, *[1] * (len(value.shape) - 2))
        mean, variance, scale, shift = (self.to_constant(item).reshape(shape) for item in statistics)
        return self.add_values(
            self.mul_values(self.sub_values(value, mean), scale / (variance + epsilon).sqrt()), shift
        )

    def combine_cells(self, value: Expr, cells: Tensor, weight: Tensor) -> Expr:
        """Return the sum over the last axis of `cells` of the entries of `value`, times `weight` of the same shape."""
        index, weight = (item.reshape(-1, cells.shape[-1]) for item in (cells, self.to_constant(weight) * (cells >= 0)))
        return self._apply_map(value, Sparse(weight, index.clamp(min=0), value.size), cells.shape[:-1])

    def average_cells(self, value: Expr, cells: Tensor, count_padding: bool = False) -> Expr:
        """The mean over the last axis of `cells`."""
        counts = (cells >= (-1 if count_padding else 0)).sum(-1, keepdim=True)
        return self.combine_cells(value, cells, 1 / self.to_constant(counts))

    def reduce_max(self, value: Expr, cells: Tensor) -> Expr:
        """The maximum over the last axis of `cells`, as a tournament of max(a, b) = b + relu(a - b)."""
        cells = torch.where(cells < 0, cells.amax(-1, keepdim=True), cells)  # padding never wins
        if (cells < 0).any():
            raise UnsupportedError("a pooling window holds nothing but padding")
        value = self._to_layer(value)
        with self._disable_rounding():
            while (count := cells.shape[-1]) > 1:
                first, second = cells[..., : (count + 1) // 2], cells[..., count // 2 :]
                signs = (first != second)[..., None] * cells.new_tensor([1, -1])
                lead = self.add_activation(self.combine_cells(value, torch.stack([first, second], -1), signs), RELU)
                value = self._to_layer(self.add_values(lead, self.take_entries(value, second)))
                cells = self.get_indices(value)
        return self.take_entries(value, cells[..., 0])

    def add_activation(self, value: Expr, activation: Activation) -> Expr:
        return Expr(((self._add_layer(value, activation), None),), None, value.shape)

    def apply_leaky(self, value: Expr, slope: Operand) -> Expr:
        """z where it is positive, and slope * z elsewhere."""
        value, slope = self._to_layer(value), self.to_constant(slope)
        return self.add_values(
            self.mul_values(value, slope), self.mul_values(self.add_activation(value, RELU), 1 - slope)
        )

    def clip_value(self, value: Expr, low: Operand | None, high: Operand | None) -> Expr:
        """Clip `value` to constant bounds. A bound that is None, or infinite on its own side, is absent."""
        value = self._to_layer(value)
        with self._disable_rounding():
            if low is not None and _is_active_bound(low, -1):
                value = self.add_values(self.add_activation(self.sub_values(value, low), RELU), low)
            if high is not None and _is_active_bound(high, 1):
                value = self.sub_values(high, self.add_activation(self.sub_values(high, value), RELU))
            return self._to_layer(value)

    @contextmanager
    def _disable_rounding(self) -> Iterator[None]:
        """Mark the layers that are added meanwhile as `exact`."""
        self._exact = True
        try:
            yield
        finally:
            self._exact = False

    def _lift_constant(self, constant: Tensor) -> Expr:
        is_needed = constant.requires_grad or bool(constant.any())
        return Expr((), constant.flatten() if is_needed else None, tuple(constant.shape))

    def _broadcast_value(self, value: Expr, shape: Sequence[int]) -> Expr:
        return self.take_entries(value, self.get_indices(value).expand(*shape) if shape else self.get_indices(value))

    def _apply_map(self, value: Expr, linear: LinearMap, shape: Sequence[int]) -> Expr:
        if not value.terms:  # a constant, to which only index maps are applied
            return Expr((), None if value.bias is None else linear.apply_map(value.bias), tuple(shape))
        return Expr(((self._to_layer(value).terms[0][0], linear),), None, tuple(shape))

    def _to_layer(self, value: Expr) -> Expr:
        plain = value.bias is None and len(value.terms) == 1 and value.terms[0][1] is None
        return value if plain else self.add_activation(value, IDENTITY)

    def _add_layer(self, value: Expr, activation: Activation) -> int:
        if not 0 < value.size <= MAX_WIDTH:
            raise UnsupportedError(f"A layer has {value.size:,} values. It must have from 1 to {MAX_WIDTH:,}")
        zeros = self._like.new_zeros(value.size)
        terms = tuple((source, item or Diagonal(zeros + 1)) for source, item in value.terms)
        self._layers.append(Layer(terms, zeros if value.bias is None else value.bias, activation, self._exact))
        return len(self._layers) - 1


def _is_active_bound(bound: Operand, sign: int) -> bool:
    return isinstance(bound, Expr) or not (sign * torch.as_tensor(bound, dtype=torch.double) > _MAX_CLIP_BOUND).all()


def _create_matrix_map(weight: Tensor, repeats: int) -> LinearMap:
    """Return a Sparse map for a large, fixed matrix (out, in) with few nonzero entries per row, else a Dense one."""
    if repeats == 1 and weight.numel() >= _MIN_SPARSE_ENTRIES and not weight.requires_grad:
        nonzero = (weight != 0).to(torch.uint8)
        if 0 < (entry_count := int(nonzero.sum(1, dtype=torch.int32).max())) <= weight.shape[1] // _MIN_SPARSITY:
            index = nonzero.topk(entry_count, 1).indices
            return Sparse(weight.gather(1, index), index, weight.shape[1])
    return Dense(weight, repeats)


def check_outputs(network: Network, model: Callable[[Tensor], Tensor], inputs: Tensor) -> None:
    """Refuses a network that differs from the model it was read from on any of the flat `inputs`."""
    with torch.no_grad():
        actual = network(inputs.to(network.like))
        expected = model(inputs).to(actual).reshape(len(inputs), -1)
    if expected.shape != actual.shape or ((actual - expected).abs() > 1e-3 * (actual.abs().max() + 1e-2)).any():
        raise UnsupportedError(
            "The model's outputs differ from those of the layers that were read from it. It may be random, mix the "
            "inputs of a batch, compute in low precision, or hold compiled code."
        )
