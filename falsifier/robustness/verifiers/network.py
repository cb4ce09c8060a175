"""The one form that every verifier reads: flat layers, each an affine function of earlier ones and an activation."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from falsifier.robustness.verifiers.activations import IDENTITY, RELU, Activation
from falsifier.robustness.verifiers.linear_maps import Diagonal, LinearMap, Sparse
from falsifier.robustness.verifiers.queries import check_deadline

UNIT = 2.0**-53
"""The greatest relative error of one float64 operation."""

_EXTRA_ROUNDINGS = 6  # per neuron, for weights that the runtime derives, such as the scale of a batch normalisation
_ACTIVATION_EPSILONS = 8  # the absolute error assumed of the runtime's smooth activations, in machine epsilons

Terms = tuple[tuple[int, LinearMap], ...]


@dataclass(frozen=True)
class Layer:
    """z = bias + the sum of map(h[source]) over the terms, and h = activation(z)."""

    terms: Terms
    bias: Tensor
    activation: Activation
    exact: bool = False
    """The layer is part of a maximum or a clip, which the model's runtime computes without rounding."""

    @cached_property
    def absolute(self) -> Terms:
        maps: list[tuple[int, Any]] = list(self.terms)
        return tuple((source, replace(item, weight=item.weight.abs())) for source, item in maps)

    @cached_property
    def base(self) -> Tensor:
        """The size of what does not depend on the input: the bias, and the activation's value at zero."""
        return self.bias.detach().abs() + self.activation(self.bias.new_zeros(()))


def sum_terms(terms: Terms, values: list[Tensor]) -> Tensor:
    check_deadline()
    first, *others = (item.apply_map(values[source]) for source, item in terms)
    return sum(others, first)


@dataclass(frozen=True)
class Network:
    """Layer 0 is the input and has no terms. The last layer is the output and has no activation."""

    layers: tuple[Layer, ...]
    input_shape: tuple[int, ...]
    """Of one input, as the model takes it: with its batch axis of 1, if it has one."""
    precision: torch.dtype | None = None
    """The dtype in which the model runs, whose rounding error every bound covers. None for real arithmetic."""

    def __call__(self, inputs: Tensor) -> Tensor:
        """Flat inputs (..., inputs) to flat outputs (..., outputs)."""
        values = [inputs]
        for layer in self.layers[1:]:
            values.append(layer.activation(sum_terms(layer.terms, values) + layer.bias))
        return values[-1]

    @cached_property
    def widths(self) -> list[int]:
        return [len(layer.bias) for layer in self.layers]

    @cached_property
    def columns(self) -> list[slice]:
        """Where each layer lies when all are laid side by side."""
        return [slice(end - width, end) for width, end in zip(self.widths, accumulate(self.widths), strict=True)]

    @property
    def like(self) -> Tensor:
        """A tensor of the network's type and device."""
        return self.layers[0].bias

    @property
    def piecewise_linear(self) -> bool:
        return all(layer.activation in (IDENTITY, RELU) for layer in self.layers)

    @cached_property
    def in_real_arithmetic(self) -> "Network":
        """The same layers, with bounds that omit the rounding error of the model's runtime."""
        return replace(self, precision=None)

    @cached_property
    def rounding(self) -> float:
        """Exceeds the rounding error of any sum that a bound forms, relative to the sum of its terms' sizes.

        A sum of n products, in any order, errs by less than 1.01 n UNIT. No sum is longer than a layer (or a sparse
        map) and all the terms. The factor of 8 and the 16 pay for the few other operations on each number.
        """
        maps = [item for layer in self.layers for _, item in layer.terms]
        longest = max(self.widths + [item.weight.numel() for item in maps if isinstance(item, Sparse)])
        return 8 * UNIT * (longest + len(maps) + 16)

    @cached_property
    def error_bounds(self) -> list[tuple[Tensor, Tensor]]:
        """For each layer, the (relative, absolute) error of its neurons before the activation, each of shape (width,).

        The relative part multiplies the sum of the magnitudes of a neuron's terms. It is `rounding`, plus the error of
        a sum of the neuron's nonzero terms in `precision`, in any order. The absolute part covers underflow in
        `precision`, and the error of the smooth activations that feed the neuron.
        """
        zeros = [self.like.new_zeros(width) for width in self.widths]
        if self.precision is None:
            return [(item + self.rounding, item) for item in zeros]
        limits, ones = torch.finfo(self.precision), [item + 1 for item in zeros]
        activation_errors = [
            item + (layer.activation not in (IDENTITY, RELU)) * _ACTIVATION_EPSILONS * limits.eps
            for layer, item in zip(self.layers, zeros, strict=True)
        ]
        counts, bounds = [zeros[0]], [(zeros[0], zeros[0])]
        for layer in self.layers[1:]:
            maps: list[tuple[int, Any]] = list(layer.absolute)
            pattern = tuple((source, replace(item, weight=item.weight.sign())) for source, item in maps)
            count = sum_terms(pattern, ones) + _EXTRA_ROUNDINGS
            # A runtime may fuse an elementwise operation into the preceding sum, and round it as often as that sum.
            fused = [
                counts[source]
                for source, item in maps
                if isinstance(item, Diagonal) and self.layers[source].activation is IDENTITY
            ]
            counts.append(torch.stack([count, *fused]).amax(0) * (not layer.exact))
            relative = torch.expm1(counts[-1] * limits.eps / 2) + self.rounding
            absolute = sum_terms(layer.absolute, activation_errors) + counts[-1] * limits.tiny
            bounds.append((relative, absolute * (1 + relative)))
        return bounds
