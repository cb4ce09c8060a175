"""A batch of sets of inputs, and the least of a linear function over each."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_DUALS = {1.0: math.inf, 2.0: 2.0}


def round_down(values: Tensor) -> Tensor:
    """The next float below: at most the exact result of the one operation that gave `values`."""
    return values.nextafter(values.new_tensor(-math.inf))


def round_up(values: Tensor) -> Tensor:
    return values.nextafter(values.new_tensor(math.inf))


def dot_rows(rows: Tensor, vector: Tensor) -> Tensor:
    """(B, R, n) and (B, n) to (B, R)."""
    return torch.bmm(vector[:, None], rows.mT)[:, 0]


@dataclass(frozen=True)
class Region:
    """Boxes (B, inputs). With a `centre`, which lies in its box, each is cut to an L1 or L2 ball of `radius` (B,)."""

    low: Tensor
    high: Tensor
    centre: Tensor | None = None
    radius: Tensor | None = None
    order: float = math.inf

    def __getitem__(self, index: Tensor | slice) -> "Region":
        box = replace(self, low=self.low[index], high=self.high[index])
        if self.centre is None or self.radius is None:
            return box
        return replace(box, centre=self.centre[index], radius=self.radius[index])

    def get_minimum(self, rows: Tensor) -> Tensor:
        """The least of each of the functions (B, R, inputs), or less."""
        lower = dot_rows(rows, (self.high + self.low) / 2) - dot_rows(rows.abs(), (self.high - self.low) / 2)
        if self.centre is None or self.radius is None:
            return lower
        dual_norm = torch.linalg.vector_norm(rows * (self.high > self.low)[:, None], _DUALS[self.order], -1)
        # The constant term outweighs squares that underflow, and the factor the rounding of their sum.
        dual_norm = (dual_norm + 1e-150) * (1 + rows.shape[-1] * 2.0**-50)
        return torch.maximum(lower, dot_rows(rows, self.centre) - self.radius[:, None] * dual_norm)

    def get_minimiser(self, row: Tensor) -> Tensor:
        """Where `get_minimum` is reached, for one function (B, inputs) of each region."""
        corner = torch.where(row > 0, self.low, self.high)
        if self.centre is None or self.radius is None:
            return corner
        free = row * (self.high > self.low)
        direction = free if self.order == 2 else free * (free.abs() == free.abs().amax(1, keepdim=True))
        surface = self.centre - self.radius[:, None] * torch.nn.functional.normalize(direction, self.order)
        return torch.where(((surface - corner) * row).sum(1, keepdim=True) > 0, surface, corner)
