"""The admissibility constraint: which inputs may be given to the model at all. Parts compose with `&`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.tensors import broadcast_to
from falsifier.robustness.transformations import Transformation
from falsifier.runs.validation import validate_integer


class Admissible:
    def get_bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the elementwise lower and upper bounds for the inputs `x` (B, ...), in their shape and dtype."""
        return torch.full_like(x, -math.inf), torch.full_like(x, math.inf)

    @property
    def parts(self) -> tuple["Admissible", ...]:
        return (self,)

    def __and__(self, other: "Admissible") -> "Admissible":
        return AllOf(self.parts + other.parts) if isinstance(other, Admissible) else NotImplemented


@dataclass(frozen=True)
class AllOf(Admissible):
    members: tuple[Admissible, ...]

    @property
    def parts(self) -> tuple[Admissible, ...]:
        return self.members

    def get_bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        lows, highs = zip(*(part.get_bounds(x) for part in self.members), strict=True)
        return torch.stack(lows).amax(0), torch.stack(highs).amin(0)


@dataclass(frozen=True, eq=False)
class Box(Admissible):
    """Constrains every input value to the interval [`low`, `high`].

    Args:
        low: The lower bound: a number, or an array that broadcasts to the inputs (B, ...).
        high: The upper bound, in the same form.

    Raises:
        InputError: When a problem is built, if `low` exceeds `high`, or either is NaN or does not broadcast.
    """

    low: Any = -math.inf
    high: Any = math.inf

    def get_bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        low, high = broadcast_to("The box's low", self.low, x), broadcast_to("The box's high", self.high, x)
        if (high - low).amin() < 0:
            raise InputError("The box is empty: Box.low exceeds Box.high.")
        return low, high


@dataclass(frozen=True, eq=False)
class Mask(Admissible):
    """Allows changes only to the input values where `free` is true.

    Args:
        free: A boolean array that broadcasts to the inputs (B, ...).
    """

    free: Any

    def get_bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fixed = broadcast_to("The mask", self.free, x) == 0
        return x.where(fixed, -math.inf), x.where(fixed, math.inf)


class GeneratedInputSet(Admissible):
    """Inputs that are generated from the original input by a witness, a vector of `size` numbers.

    The checker regenerates each candidate from its witness, and clips it to the bounds of the other admissible
    parts.
    """

    @property
    def size(self) -> int:
        """The length of a witness."""
        raise NotImplementedError

    def generate_inputs(self, x: Tensor, witness: Tensor) -> Tensor:
        raise NotImplementedError

    def is_valid_witness(self, witness: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, init=False)
class Transformations(GeneratedInputSet):
    """Admits the inputs that result from applying `steps` in order.

    A witness is a point of the unit cube, with one coordinate per parameter. Sampling is uniform over each range.

    Args:
        *steps: Transformations, each with `ranges` for its P parameters and `__call__(x, parameters)`, where
            `parameters` is (B, P).

    Raises:
        InputError: `steps` is empty, a step is not a transformation, or a range is infinite or reversed.
    """

    steps: tuple[Transformation, ...]

    def __init__(self, *steps: Transformation) -> None:
        if not steps or not all(hasattr(step, "ranges") and callable(step) for step in steps):
            raise InputError("Transformations takes one or more transformations, such as Rotation(-10, 10).")
        for step in steps:
            if not all(-math.inf < low <= high < math.inf for low, high in step.ranges):
                raise InputError(f"{step} needs finite ranges that run from low to high.")
        object.__setattr__(self, "steps", steps)

    @property
    def size(self) -> int:
        return sum(len(step.ranges) for step in self.steps)

    def decode_witness(self, witness: Tensor) -> Tensor:
        """Map `witness` (B, size) from the unit cube to the transformations' parameter units."""
        low, high = witness.new_tensor([span for step in self.steps for span in step.ranges]).T
        return low.lerp(high, witness)

    def generate_inputs(self, x: Tensor, witness: Tensor) -> Tensor:
        parameters = self.decode_witness(witness).to(x).split([len(step.ranges) for step in self.steps], 1)
        for step, step_parameters in zip(self.steps, parameters, strict=True):
            x = step(x, step_parameters)
        return x

    def is_valid_witness(self, witness: Tensor) -> Tensor:
        return ((witness >= 0) & (witness <= 1)).all(1)

    def sample_views(self, x: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Return (B, count, ...): each input of `x` under the same `count` random transformations."""
        witness = torch.rand(count, self.size, generator=generator).to(x.device)
        return self.generate_inputs(x.repeat_interleave(count, 0), witness.repeat(len(x), 1)).unflatten(
            0, (len(x), count)
        )


@dataclass(frozen=True)
class Morphs(GeneratedInputSet):
    """Admits the results of up to `steps` calls of a black-box `morpher`.

    A witness lists the seeds in order, with -1 for a skipped step. Seeds are below 2**24, so float32 holds them
    exactly.

    Args:
        morpher: `morpher(x, seeds)` maps inputs (B, ...) and integer seeds (B,) to random variants (B, ...). Each
            variant must depend only on its input and seed.
        steps: The maximum number of calls.

    Raises:
        InputError: `steps` is not a positive integer.
    """

    morpher: Callable[[Tensor, Tensor], Tensor]
    steps: int = 50

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", validate_integer("steps", self.steps))

    @property
    def size(self) -> int:
        return self.steps

    def generate_inputs(self, x: Tensor, witness: Tensor) -> Tensor:
        x = x.clone()
        for seeds in witness.long().T:
            if (taken := seeds >= 0).any():
                x[taken] = self.morpher(x[taken], seeds[taken]).to(x)
        return x

    def is_valid_witness(self, witness: Tensor) -> Tensor:
        return (witness >= -1).all(1)
