"""Definitions 1 and 2: find an admissible x* within a distance of x on which the model shows a target behaviour."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.robustness.admissible import Admissible, Box, GeneratedInputSet
from falsifier.robustness.classification import Misclassified
from falsifier.robustness.distances import UNBOUNDED, Apart, Ball, Distance
from falsifier.robustness.models import ACCESS, Access, NumpyModel, get_first_weight, has_access, list_models
from falsifier.robustness.targets import Target, Violates
from falsifier.robustness.tensors import is_in_box, to_2d, to_tensor
from falsifier.runs.validation import validate_integer
from falsifier.space import Space

Form = Literal["decision", "least-alpha", "greatest-beta"]


@dataclass(frozen=True, eq=False)
class Problem:
    """A robustness problem for each input of a batch, or one problem over a system's scenes.

    Args:
        model: A torch module, a function of tensors, a `NumpyModel`, or a list of them. Over scenes, a system.
        x: Floating-point inputs (B, ...), copied to the model's dtype and device. Over scenes, None.
        admissible: The allowed inputs, such as `Box(0, 1)`. Over scenes, a `Space`.
        distance: The distance constraint, such as `Ball("linf", 0.1)`. Over scenes, `Apart`.
        target: The behaviour to find, such as `Misclassified()`. Over scenes, `Violates`.
        access: What a method may observe: "labels", "scores" or "white-box".
        budget: The maximum number of queries per input or, over scenes, of episodes. None sets no limit.
        batch: The maximum number of points per model call.

    Raises:
        InputError: An argument is invalid, the parts are incompatible, or an input is not finite or not admissible.
    """

    model: Any
    x: Any = None
    admissible: Any = field(default_factory=Box)
    distance: Any = UNBOUNDED
    target: Any = field(default_factory=Misclassified)
    _: KW_ONLY
    access: Access = "white-box"
    budget: int | None = None
    batch: int = 256

    def __post_init__(self) -> None:
        if self.access not in ACCESS:
            raise make_unknown_name_error("access", self.access, ACCESS)
        object.__setattr__(self, "batch", validate_integer("batch", self.batch))
        if self.budget is not None:
            object.__setattr__(self, "budget", validate_integer("budget", self.budget))
        if isinstance(self.admissible, Space) or self.over_scenes:
            self._check_scenes()
            return
        self._check_parts()
        if self.access == "white-box" and any(isinstance(member, NumpyModel) for member in list_models(self.model)):
            object.__setattr__(self, "access", "scores")
        with torch.inference_mode(False):
            object.__setattr__(self, "x", _convert_inputs(self.x, get_first_weight(self.model)))
        self._check_admissible()

    @property
    def over_scenes(self) -> bool:
        return isinstance(self.target, Violates)

    @property
    def form(self) -> Form:
        if self.over_scenes:
            return "decision"
        if self.distance.radius is None:
            return "least-alpha"
        return "greatest-beta" if self.target.maximised else "decision"

    @property
    def family(self) -> GeneratedInputSet | None:
        """The part that makes the admissible inputs. With none, each value is free between its bounds."""
        parts = () if self.over_scenes else self.admissible.parts
        return next((part for part in parts if isinstance(part, GeneratedInputSet)), None)

    def get_region(self, radius: float | Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the bounding box (low, high) of the admissible points within `radius`, in float64 on the CPU.

        `radius` is a number or (B,), and defaults to the problem's. The box is exact for Linf with no `family`.
        """
        low, high = (bound.cpu().double() for bound in self.admissible.get_bounds(self.x))
        radius = self.distance.radius if radius is None else radius
        if radius is None or not isinstance(self.distance, Ball) or self.distance.norm == "l0":
            return low, high
        x = self.x.cpu().double()
        radii = torch.as_tensor(radius, dtype=torch.double, device="cpu").reshape(-1, *[1] * (x.ndim - 1))
        return low.maximum(x - radii), high.minimum(x + radii)

    def _check_scenes(self) -> None:
        if self.distance is UNBOUNDED:
            object.__setattr__(self, "distance", Apart())
        parts = (self.admissible, Space), (self.distance, Apart), (self.target, Violates)
        if self.x is not None or not all(isinstance(part, kind) for part, kind in parts):
            raise InputError(
                "A problem over scenes has no x, and takes admissible=Space(...), distance=Apart(alpha) and "
                "target=Violates(spec)."
            )

    def _check_parts(self) -> None:
        if not list_models(self.model) or not all(callable(member) for member in list_models(self.model)):
            raise InputError(
                f"The model must be callable, and a {type(self.model).__name__} is not. "
                "For scikit-learn, pass NumpyModel(classifier.predict_proba)."
            )
        for name, kind, example in (
            ("admissible", Admissible, "Box(0, 1)"),
            ("distance", Distance, "Ball('linf', 0.1)"),
            ("target", Target, "Misclassified()"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"{name} must be something like {example}, not {getattr(self, name)!r}.")
        if sum(isinstance(part, GeneratedInputSet) for part in self.admissible.parts) > 1:
            raise InputError("admissible may hold only one Transformations or Morphs. Merge the steps into one.")
        if self.distance.radius is None and self.target.maximised:
            raise InputError("Both alpha and beta are None. Set distance.radius or target.beta.")
        if not has_access(self.access, self.target.access):
            raise InputError(f"With labels only, an adversary cannot tell if {type(self.target).__name__} is met.")

    def _check_admissible(self) -> None:
        low, high = self.admissible.get_bounds(self.x)
        if not is_in_box(self.x, low, high).all():
            outside = to_2d((self.x < low) | (self.x > high))
            row, index = outside.nonzero()[0].tolist()
            value, lower, upper = (to_2d(values)[row, index].item() for values in (self.x, low, high))
            raise InputError(
                f"{int(outside.any(1).sum())} of {len(self.x)} inputs are outside the admissible set: input {row} "
                f"holds {value:.9g} where [{lower:.9g}, {upper:.9g}] is allowed. Scale or clip them, or widen the box."
            )


def _convert_inputs(values: Any, weight: Tensor | None) -> Tensor:
    """A copy of the inputs, in the model's dtype and on its device."""
    x = to_tensor("x", values)
    if x.ndim < 2 or not x.numel():
        raise InputError(f"x must be a batch of one or more inputs, (B, ...), not of shape {tuple(x.shape)}.")
    if not x.is_floating_point():
        raise InputError(f"x holds {x.dtype}. Convert it to floats, on the scale that the model takes.")
    x = (x if weight is None else x.to(weight)).contiguous()
    if not (largest := to_2d(x).abs().amax(1)).lt(math.inf).all():
        raise InputError(f"Input {int((~largest.isfinite()).nonzero()[0])} holds NaN or infinity.")
    return x
