"""The target behaviour: what the model must do on x* for it to be a counterexample."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from falsifier.errors import InputError
from falsifier.robustness.models import Access
from falsifier.robustness.tensors import broadcast_to, to_2d, to_tensor

Query = Callable[[Tensor, Tensor], Tensor]
"""The model's outputs for some points, given those and the input that each belongs to."""


class Target:
    """The behaviour to find. In every method, `rows` (B,) holds the input index of each point."""

    access: ClassVar[Access] = "scores"
    """The least access with which an adversary can tell whether it is met."""

    @property
    def maximised(self) -> bool:
        """Whether beta is unset, so that the problem is to maximise it."""
        return False

    @property
    def cost(self) -> int:
        """The number of queries needed to evaluate one point."""
        return 1

    def bind_inputs(self, x: Tensor, clean: Tensor) -> Self:
        """Return a copy that is validated against, and specialised to, the inputs `x` and their outputs `clean`."""
        return self

    def observe_outputs(self, query: Query, x: Tensor, rows: Tensor) -> Any:
        """Query the model at `x`, and return the observation that the other methods take as their first argument."""
        return query(x, rows)

    def get_value(self, observed: Any, rows: Tensor) -> Tensor:
        """Return beta (B,) or, for a target without one, the margin."""
        raise NotImplementedError

    def is_met(self, observed: Any, rows: Tensor, slack: float = 0.0) -> Tensor:
        """Return (B,): whether the target is met with a margin of `slack`."""
        return self.get_value(observed, rows) > slack

    def evaluate_outputs(self, observed: Any, rows: Tensor, slack: float) -> tuple[Tensor, Tensor]:
        """Return the results of `is_met` and `get_value`. Subclasses may share computation between them."""
        return self.is_met(observed, rows, slack), self.get_value(observed, rows)

    def get_margin(self, observed: Any, rows: Tensor) -> Tensor:
        """Return a score (B,) that is positive where the target is met and negative elsewhere."""
        return self.get_value(observed, rows)

    def get_loss(self, observed: Any, rows: Tensor) -> Tensor:
        """Return the objective (B,) for gradient ascent: a smoother form of `get_value`, where one exists."""
        return self.get_value(observed, rows)

    def to_linear(self, clean: Tensor) -> "Linear | None":
        """Return linear constraints that are equivalent to this bound target except on ties, or None."""
        return None


class Threshold(Target):
    """A target that is met where its value is at least `beta`."""

    beta: float | None

    @property
    def maximised(self) -> bool:
        return self.beta is None

    def is_met(self, observed: Any, rows: Tensor, slack: float = 0.0) -> Tensor:
        return self.get_value(observed, rows) >= (-math.inf if self.beta is None else self.beta + slack)

    def get_margin(self, observed: Any, rows: Tensor) -> Tensor:
        return self.get_value(observed, rows) - (self.beta or 0)


@dataclass(frozen=True, eq=False)
class Linear(Target):
    """Target: in at least one of D clauses, all K rows satisfy `weights . y + offsets >= 0`.

    Args:
        weights: (D, K, C) or (B, D, K, C), where C is the size of the flattened output y.
        offsets: (D, K) or (B, D, K).
    """

    weights: Any
    offsets: Any

    def bind_inputs(self, x: Tensor, clean: Tensor) -> Self:
        weights, outputs = to_tensor("weights", self.weights), to_2d(clean)
        if weights.ndim not in (3, 4):
            raise InputError(f"weights must have shape (clauses, rows, outputs), not {tuple(weights.shape)}.")
        # Doubles, so that a property's constants are not rounded to the model's dtype.
        like = torch.empty((), dtype=torch.double).expand(len(clean), *weights.shape[-3:-1], outputs.shape[1])
        offsets = broadcast_to("offsets", self.offsets, like[..., 0])
        return replace(self, weights=broadcast_to("weights", weights, like), offsets=offsets)

    def get_value(self, observed: Tensor, rows: Tensor) -> Tensor:
        sides = torch.einsum("bdkc,bc->bdk", self.weights[rows.cpu()], to_2d(observed).cpu().double())
        return (sides + self.offsets[rows.cpu()]).amin(2).amax(1).to(observed)

    def is_met(self, observed: Tensor, rows: Tensor, slack: float = 0.0) -> Tensor:
        return self.get_value(observed, rows) >= slack

    def to_linear(self, clean: Tensor) -> "Linear":
        return self


@dataclass(frozen=True, eq=False)
class Outside(Target):
    """Target: at least one output is outside [`low`, `high`].

    Args:
        low: The lower limit: a number, or an array that broadcasts to the outputs (B, ...).
        high: The upper limit, in the same form. Each input needs at least one finite limit.
        relative: Treat the limits as offsets from the outputs on the original input.
    """

    low: Any = -math.inf
    high: Any = math.inf
    relative: bool = False

    def bind_inputs(self, x: Tensor, clean: Tensor) -> Self:
        if not clean.is_floating_point():
            raise InputError("Outside needs a model whose outputs are floats.")
        low, high = broadcast_to("Outside's low", self.low, clean), broadcast_to("Outside's high", self.high, clean)
        if (low > high).any() or not to_2d(low.isfinite() | high.isfinite()).any(1).all():
            raise InputError("Outside needs a finite low or high, and no low above its high.")
        base = clean if self.relative else 0
        return replace(self, low=to_2d(low + base), high=to_2d(high + base), relative=False)

    def get_margins(self, observed: Tensor, rows: Tensor) -> Tensor:
        """(B, 2 C): how far each output is below its low, and then above its high."""
        return torch.cat([self.low[rows] - to_2d(observed), to_2d(observed) - self.high[rows]], 1)

    def get_value(self, observed: Tensor, rows: Tensor) -> Tensor:
        return self.get_margins(observed, rows).max(1).values  # on a tie, amax's gradients would cancel

    def to_linear(self, clean: Tensor) -> Linear:
        """A side that only some inputs bound has an offset of -inf for the others."""
        offsets, eye = torch.cat([self.low, -self.high], 1).cpu(), torch.eye(self.low.shape[1])
        sides = offsets.isfinite().any(0)
        return Linear(torch.cat([-eye, eye])[sides, None], offsets[:, sides, None]).bind_inputs(clean, clean)


@dataclass(frozen=True, eq=False)
class Missed(Target):
    """Target: a detector reports no box on an object. The model returns (B, K, 5): left, top, right, bottom, score.

    Args:
        boxes: One object per input, (B, 4), in the model's box coordinates.
        threshold: The minimum score of a detection.
        overlap: The minimum IoU between a detection and the object.
    """

    boxes: Any
    threshold: float = 0.5
    overlap: float = 0.5
    access: ClassVar[Access] = "labels"

    def bind_inputs(self, x: Tensor, clean: Tensor) -> Self:
        if clean.ndim != 3 or clean.shape[2] < 5:
            raise InputError(f"Missed needs boxes with scores, (B, K, 5). The model returned {tuple(clean.shape)}.")
        return replace(self, boxes=broadcast_to("boxes", self.boxes, clean.new_empty(len(clean), 4)))

    def _get_scores(self, observed: Tensor, rows: Tensor) -> Tensor:
        boxes, true = observed[..., :4].detach(), self.boxes[rows, None]
        sides = torch.minimum(boxes[..., 2:], true[..., 2:]) - torch.maximum(boxes[..., :2], true[..., :2])
        overlap = sides.clamp_min(0).prod(-1)
        areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1) + (true[..., 2:] - true[..., :2]).prod(-1)
        return functional.pad(observed[..., 4] * (overlap >= self.overlap * (areas - overlap)), (0, 1))

    def get_value(self, observed: Tensor, rows: Tensor) -> Tensor:
        return self.threshold - self._get_scores(observed, rows).amax(1)

    def is_met(self, observed: Tensor, rows: Tensor, slack: float = 0.0) -> Tensor:
        return self.get_value(observed, rows) > min(slack, self.threshold / 100)  # slack is on the scale of the pixels

    def get_loss(self, observed: Tensor, rows: Tensor) -> Tensor:
        """Sum the scores of all boxes on the object, because each must fall below the threshold."""
        return -self._get_scores(observed, rows).sum(1)


@dataclass(frozen=True, eq=False)
class Predicate(Target):
    """Target: a user-defined condition.

    Args:
        holds: `holds(x, x_star, outputs)` maps three batches to booleans (B,).
        guide: Takes the same arguments, and returns scores (B,) that are positive where `holds` is true. Methods
            that use scores or gradients require it.
    """

    holds: Callable[[Tensor, Tensor, Tensor], Any]
    guide: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    _origin: Any = field(default=None, repr=False)
    access: ClassVar[Access] = "labels"

    def bind_inputs(self, x: Tensor, clean: Tensor) -> Self:
        return replace(self, _origin=x)

    def observe_outputs(self, query: Query, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._origin[rows], x, query(x, rows)

    def get_value(self, observed: Any, rows: Tensor) -> Tensor:
        if self.guide is None:
            return self.is_met(observed, rows).to(observed[1].dtype) * 2 - 1
        return _check_per_point("guide", self.guide(*observed), rows)

    def is_met(self, observed: Any, rows: Tensor, slack: float = 0.0) -> Tensor:
        return _check_per_point("predicate", self.holds(*(part.detach() for part in observed)), rows).bool()


def _check_per_point(name: str, returned: Any, rows: Tensor) -> Tensor:
    values = torch.as_tensor(returned, device=rows.device)
    if values.shape != rows.shape or values.isnan().any():
        raise InputError(f"The {name} must return one value, not NaN, for each of {len(rows)} inputs.")
    return values


@dataclass(frozen=True)
class Violates:
    """The target of a problem over scenes: the system's trace violates `spec`.

    Args:
        spec: A spec in any form that `falsify` accepts.
    """

    spec: Any
