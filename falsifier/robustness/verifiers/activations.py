"""The activations that bounds can pass through, each with the two lines that enclose it over an interval."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class LinearRelaxation(NamedTuple):
    """lower_slope * z + lower_shift <= activation(z) <= upper_slope * z + upper_shift. Slopes lie in [0, 1]."""

    lower_slope: Tensor
    upper_slope: Tensor
    lower_shift: Tensor
    upper_shift: Tensor


class Activation(Protocol):
    """A function that never falls, and rises at a rate of at most 1."""

    def __call__(self, z: Tensor) -> Tensor: ...

    def map_interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]: ...

    def get_lines(self, low: Tensor, high: Tensor, parallel: bool) -> LinearRelaxation: ...

    def bound_slope(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest derivative over the interval."""

    def get_nonlinearity(self, low: Tensor, high: Tensor) -> Tensor:
        """How far the function is from a line over the interval, roughly. Zero where it is one."""


class _Identity:
    def __call__(self, z: Tensor) -> Tensor:
        return z

    def map_interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return low, high

    def get_lines(self, low: Tensor, high: Tensor, parallel: bool) -> LinearRelaxation:
        return LinearRelaxation(*self.bound_slope(low, high), torch.zeros_like(low), torch.zeros_like(low))

    def bound_slope(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(low), torch.ones_like(low)

    def get_nonlinearity(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.zeros_like(low)


class _Relu:
    def __call__(self, z: Tensor) -> Tensor:
        return z.relu()

    def map_interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return low.relu(), high.relu()

    def get_lines(self, low: Tensor, high: Tensor, parallel: bool) -> LinearRelaxation:
        """Above, the chord. Below, its parallel through zero (Fast-Lin), or else the nearer of 0 and z (CROWN)."""
        below, above = low.clamp(max=0), high.relu()
        span = above - below
        chord = above / (span + (span == 0))
        return LinearRelaxation(chord if parallel else chord.round(), chord, torch.zeros_like(low), -below * chord)

    def bound_slope(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return ((low >= 0) & (high > 0)).to(low.dtype), (high > 0).to(low.dtype)

    def get_nonlinearity(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.minimum(-low, high).relu()


@dataclass(frozen=True)
class _SmoothCurve:
    """A curve whose derivative rises up to `peak` and falls after it. Its value is at most 1 + |z| in magnitude."""

    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]
    """In terms of the function's value."""
    peak: float = 0.0

    # The maths library is trusted to this absolute error, some hundred units in the last place. An error that is
    # relative to a large z is covered by the neuron's noise.
    ERROR = 2.0**-45

    def __call__(self, z: Tensor) -> Tensor:
        return self.function(z)

    def map_interval(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self(low) - self.ERROR, self(high) + self.ERROR

    def get_lines(self, low: Tensor, high: Tensor, parallel: bool) -> LinearRelaxation:
        """Less its least slope, the curve still rises: so it lies between the lines of that slope through its ends."""
        slope, _ = self.bound_slope(low, high)
        lower, upper = self.map_interval(low, high)
        return LinearRelaxation(slope, slope, lower - slope * low - self.ERROR, upper - slope * high + self.ERROR)

    def bound_slope(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        lower = self.derivative(self(low)).minimum(self.derivative(self(high)))
        upper = self.derivative(self(low.clamp(min=self.peak).minimum(high)))
        return (lower - 4 * self.ERROR).relu(), (upper + 4 * self.ERROR).clamp(max=1)

    def get_nonlinearity(self, low: Tensor, high: Tensor) -> Tensor:
        return high - low


IDENTITY: Activation = _Identity()
RELU: Activation = _Relu()
SIGMOID: Activation = _SmoothCurve(torch.sigmoid, lambda y: y * (1 - y))
TANH: Activation = _SmoothCurve(torch.tanh, lambda y: 1 - y * y)
ELU: Activation = _SmoothCurve(torch.nn.functional.elu, lambda y: (y + 1).clamp(max=1))
SOFTPLUS: Activation = _SmoothCurve(lambda z: z.logaddexp(z.new_zeros(())), lambda y: -(-y).expm1(), torch.inf)
