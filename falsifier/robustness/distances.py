"""The distance constraint: mu(x, x*) <= alpha. With no radius, a distance asks for the least alpha."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.robustness.admissible import Transformations
from falsifier.robustness.tensors import align_dims, round_towards, to_2d, to_double
from falsifier.runs.validation import validate_integer

NORMS = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}
_SAFETY = 1 - 1e-6  # so that a norm which is summed in float32 is within the radius too


class Distance:
    radius: float | None

    def __post_init__(self) -> None:
        if self.radius is not None and not (isinstance(self.radius, Real) and self.radius >= 0):
            raise InputError(f"radius must be a number, 0 or more, or None to minimise it, not {self.radius!r}.")

    @property
    def kind(self) -> str:
        """The name by which methods declare support for this distance."""
        raise NotImplementedError

    def compute_mu(self, origin: Tensor, x: Tensor) -> Tensor:
        """Return the distance mu (B,) between each row of `origin` and `x`, both (B, ...)."""
        raise NotImplementedError

    def project_points(self, origin: Tensor, x: Tensor) -> Tensor:
        """`x` if it is within the radius, or else a point that is. No value moves away from the origin or past it,
        so a point in a box around the origin stays in it."""
        if self.radius is None or self.radius == math.inf:
            return x
        start = to_double(origin)
        return round_towards(start + self._shrink_change(start, to_double(x) - start, self.radius), origin)

    def _shrink_change(self, origin: Tensor, change: Tensor, radius: float) -> Tensor:
        """Scale `change` to within `radius` by bisection, which works for any mu."""
        within = self.compute_mu(origin, origin + change) <= radius
        low = within.to(change.dtype)
        for halving in range(0 if within.all() else 16):
            middle = low + 0.5 ** (halving + 1)
            fits = self.compute_mu(origin, origin + align_dims(middle, change) * change) <= radius * _SAFETY
            low = middle.where(fits & ~within, low)
        return change * align_dims(low, change)


@dataclass(frozen=True)
class Ball(Distance):
    """The distance as a norm of x* - x.

    Args:
        norm: "l0" (the number of values that differ), "l1", "l2" or "linf".
        radius: The maximum distance, in input units. None minimises the distance.

    Raises:
        InputError: `norm` is unknown, or `radius` is negative or not a number.
    """

    norm: str
    radius: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm not in NORMS:
            raise make_unknown_name_error("norm", self.norm, NORMS)

    @property
    def kind(self) -> str:
        return self.norm

    def compute_mu(self, origin: Tensor, x: Tensor) -> Tensor:
        change = to_2d(to_double(x) - to_double(origin))
        return change.abs().amax(1) if self.norm == "linf" else torch.linalg.vector_norm(change, NORMS[self.norm], 1)

    def project_points(self, origin: Tensor, x: Tensor) -> Tensor:
        if self.norm != "l2" or self.radius is None or x.dtype.itemsize < 4:
            return super().project_points(origin, x)
        # In the model's own dtype, which is much faster, with a margin for its rounding error.
        safe_radius = self.radius * (1 - 1e-5) - torch.finfo(x.dtype).eps * to_2d(origin).norm(dim=1)
        return origin.lerp(x, align_dims((safe_radius / to_2d(x - origin).norm(dim=1).clamp_min(1e-30)).clamp(0, 1), x))

    def _shrink_change(self, origin: Tensor, change: Tensor, radius: float) -> Tensor:
        if self.norm == "linf":
            return change.clamp(-radius, radius)
        sizes = to_2d(change).abs()
        if self.norm == "l2":
            return change * align_dims((radius * _SAFETY / sizes.norm(dim=1).clamp_min(1e-30)).clamp_max(1), change)
        if self.norm == "l0":
            largest = sizes.topk(min(int(radius), sizes.shape[1])).indices
            return change * torch.zeros_like(sizes).scatter_(1, largest, 1).view_as(change)
        # The nearest point of an L1 ball takes the same amount off every value (Duchi et al., 2008).
        excess = sizes.sort(descending=True).values.cumsum(1) - radius * _SAFETY
        cut = (excess / torch.arange(1, sizes.shape[1] + 1, device=sizes.device)).amax(1, keepdim=True).clamp_min(0)
        return change.sign() * (sizes - cut).clamp_min(0).view_as(change)


@dataclass(frozen=True)
class ElasticNet(Distance):
    """The distance `l1_weight` * |x* - x|_1 + |x* - x|_2^2 (Chen et al., 2018).

    Args:
        l1_weight: The weight of the L1 term.
        radius: The maximum distance. None minimises the distance.

    Raises:
        InputError: `l1_weight` is negative or infinite, or `radius` is negative.
    """

    l1_weight: float = 0.01
    radius: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.l1_weight < math.inf:
            raise InputError(f"l1_weight must be a number, 0 or more, not {self.l1_weight!r}.")

    @property
    def kind(self) -> str:
        return "elastic-net"

    def compute_mu(self, origin: Tensor, x: Tensor) -> Tensor:
        change = to_2d(to_double(x) - to_double(origin))
        return self.l1_weight * change.abs().sum(1) + change.square().sum(1)


@dataclass(frozen=True)
class ExpectedDistance(Distance):
    """The distance E_t |t(x*) - t(x)|, over a fixed sample of transformations t (Athalye et al., 2018).

    Args:
        over: The distribution of transformations.
        radius: The maximum distance, in input units. None minimises the distance.
        norm: As in `Ball`.
        samples: The sample size.

    Raises:
        InputError: `norm` is unknown, `radius` is negative, or `samples` is not a positive integer.
    """

    over: Transformations
    radius: float | None = None
    norm: str = "l2"
    samples: int = 32

    def __post_init__(self) -> None:
        Ball(self.norm, self.radius)
        validate_integer("samples", self.samples)

    @property
    def kind(self) -> str:
        return "expected"

    def compute_mu(self, origin: Tensor, x: Tensor) -> Tensor:
        views = (
            self.over.sample_views(to_double(side), self.samples, torch.Generator().manual_seed(0))
            for side in (origin, x)
        )
        return Ball(self.norm).compute_mu(*(view.flatten(0, 1) for view in views)).view(-1, self.samples).mean(1)

    def _shrink_change(self, origin: Tensor, change: Tensor, radius: float) -> Tensor:
        # Where the transformations are affine in the input, as the built-in ones are, one scaling is exact.
        scale = radius * _SAFETY / self.compute_mu(origin, origin + change).clamp_min(1e-30)
        return super()._shrink_change(origin, change * align_dims(scale.clamp_max(1), change), radius)


@dataclass(frozen=True)
class Semantic(Distance):
    """A user-defined distance, such as one between embeddings.

    Args:
        mu: `mu(x, x_star)` maps two batches (B, ...) to distances (B,), none of which may be NaN.
        radius: The maximum distance, in the units of `mu`. None minimises the distance.

    Raises:
        InputError: `radius` is negative or not a number.
    """

    mu: Callable[[Tensor, Tensor], Tensor]
    radius: float | None = None

    @property
    def kind(self) -> str:
        return "semantic"

    def compute_mu(self, origin: Tensor, x: Tensor) -> Tensor:
        distances = torch.as_tensor(self.mu(origin, x), device=x.device)
        if distances.shape != x.shape[:1] or distances.isnan().any():
            raise InputError(f"mu must return one number, not NaN, for each of {len(x)} inputs.")
        return to_double(distances)

    def project_points(self, origin: Tensor, x: Tensor) -> Tensor:
        # The user's mu takes the model's dtype.
        return x if self.radius is None else origin + self._shrink_change(origin, x - origin, self.radius)


@dataclass(frozen=True)
class Apart:
    """The distance constraint of a problem over scenes.

    Args:
        alpha: The minimum distance between any two counterexamples, under the space's mu.
    """

    alpha: float = 0.1


UNBOUNDED = Ball("linf", math.inf)
