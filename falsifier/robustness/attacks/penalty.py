"""What L-BFGS, Carlini-Wagner and EAD share: each minimises distance + c shortfall, and searches for the least c."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from falsifier.robustness.attacks.linearisation import Boundaries, bisect_distance, select_nearest
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.tensors import to_2d

_CANDIDATES = 9


@dataclass
class PenaltySubproblem:
    """One minimisation for each of `rows`. Changes are (B, N)."""

    adversary: Adversary
    number: int
    rows: Tensor
    guess: Tensor  # the change that crosses the nearest linearised boundary, which also gives the problem's scale
    weight: Tensor  # c, for each unit of the distance term at `guess`

    def __post_init__(self) -> None:
        adversary, rows = self.adversary, self.rows
        self.x, self._low, self._high = (to_2d(values[rows]) for values in (adversary.x, adversary.low, adversary.high))
        self.low, self.high = self._low - self.x, self._high - self.x
        self.scale = self.guess.square().mean(1, keepdim=True).sqrt()
        self.met = torch.zeros_like(rows, dtype=torch.bool)

    def to_points(self, change: Tensor) -> Tensor:
        return (self.x + change).clamp(self._low, self._high).view(-1, *self.adversary.x.shape[1:])

    def compute_deficit(self, change: Tensor) -> tuple[Tensor, Tensor]:
        """Return the margin (B,) that each point lacks to meet the target, and its gradient (B, N)."""
        probe = self.adversary.probe(self.to_points(change), self.rows, self.adversary.target.get_margin)
        self.met |= probe.met
        return self.adversary.slack - probe.objective, -to_2d(probe.gradient)


def search_weight(adversary: Adversary, rounds: int, minimise: Callable[[PenaltySubproblem], None]) -> None:
    """c starts from the value that would be right for a linear model, and is bisected on a log scale."""
    boundaries, guess = Boundaries.from_adversary(adversary, _CANDIDATES), torch.zeros_like(to_2d(adversary.x))
    keys = boundaries.get_keys(adversary.open())
    if not len(keys):
        return
    changes, lengths = boundaries.find_crossings(adversary.x[keys[:, 0]], keys)
    chosen = select_nearest(keys, lengths)
    rows = keys[chosen, 0]
    guess[rows] = changes[chosen]
    weight = torch.ones_like(guess[:, 0])
    weight[rows] = 5 / adversary.probe(adversary.x[rows], rows, adversary.target.get_margin).objective.abs().clamp_min(
        1e-4
    )
    low, high = torch.zeros_like(weight), torch.full_like(weight, math.inf)
    for number in range(2 * rounds):
        rows = adversary.open()
        rows = rows[guess[rows].any(1)]  # skip inputs with a zero gradient
        if number >= rounds:  # the later rounds are for those whose c has been too small throughout
            rows = rows[~adversary.solved[rows]]
        if not len(rows):
            break
        minimise(task := PenaltySubproblem(adversary, number, rows, guess[rows], weight[rows]))
        high[rows[task.met]], low[rows[~task.met]] = task.weight[task.met], task.weight[~task.met]
        weight = torch.where(high.isinf(), 4 * low, torch.where(low > 0, (low * high).sqrt(), high * 0.6))
    bisect_distance(adversary, 8, 0.25)
