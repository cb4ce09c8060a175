"""The nearest point past a decision boundary, if the model were linear. Changes and gradients here are (B, N)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from falsifier.robustness.classification import Misclassified
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.targets import Outside
from falsifier.robustness.tensors import take_rows, to_2d


def find_crossing(path: Callable[[Tensor], Tensor], gradient: Tensor, goal: Tensor, rate: Tensor) -> Tensor:
    """The first point of `path(t)`, t >= 0, whose product with the gradient reaches `goal`, by a bracketed secant.

    The product must not fall as t grows, and `rate` is a guess of how fast it rises.
    """
    low = last = torch.zeros_like(goal)
    high = torch.full_like(goal, math.inf)
    deficit = goal - torch.linalg.vecdot(path(low[:, None]), gradient)
    tolerance = (1e-3 * deficit).where(deficit > 0, math.inf)
    t = (deficit.clamp_min(0) / rate).nan_to_num(0.0, 0.0)  # t = 0 where the rate is 0
    for _ in range(12):
        point = path(t[:, None])
        before, deficit = deficit, goal - torch.linalg.vecdot(point, gradient)
        if (close := deficit.abs() <= tolerance).all():
            break
        low, high = t.where(deficit > 0, low), high.where(deficit > 0, t)
        secant, limit = t + deficit * (t - last) / (before - deficit), high.minimum(16 * t).nan_to_num()
        last, t = t, t.where(close, secant.where((secant > low) & (secant < limit), low.lerp(limit, 0.5)))
    return point


def find_min_change(gradient: Tensor, goal: Tensor, low: Tensor, high: Tensor, norm: str) -> Tensor:
    """Return the minimum-norm change in [`low`, `high`] whose product with `gradient` is closest to `goal`."""
    if norm == "l1":  # all the way in the steepest values, one after another
        slopes, order = gradient.abs().sort(descending=True)
        limits = (
            high.where(gradient > 0, -low).gather(1, order).minimum((goal[:, None] / slopes).nan_to_num(0.0, 0.0, 0.0))
        )
        gains = slopes * limits
        sizes = ((goal[:, None] - gains.cumsum(1) + gains) / slopes).nan_to_num(0.0).clamp_min(0).minimum(limits)
        return gradient.sign() * torch.empty_like(sizes).scatter_(1, order, sizes)
    ray = gradient.sign() if norm == "linf" else gradient
    return find_crossing(lambda t: (t * ray).clamp_(low, high), gradient, goal, torch.linalg.vecdot(ray, gradient))


def compute_norm(changes: Tensor, norm: str) -> Tensor:
    if norm == "linf":
        return changes.abs().amax(1)
    return changes.abs().sum(1) if norm == "l1" else changes.norm(dim=1)


@dataclass(frozen=True)
class Boundaries:
    """The K boundaries past which an input meets the target. For a misclassification there is one for each of the
    likeliest other labels, for `Outside` one for each of the nearest sides, and for any other target one.

    A key is a row and the rank of one of its boundaries.
    """

    adversary: Adversary
    ranked: Tensor  # (B, K): columns of the target's `get_margins`

    @classmethod
    def from_adversary(cls, adversary: Adversary, count: int) -> "Boundaries":
        target, ranked = adversary.target, torch.zeros_like(adversary.rows)[:, None]
        if isinstance(target, Misclassified | Outside) and adversary.clean.is_floating_point():
            margins = target.get_margins(adversary.clean, adversary.rows)
            count = min(count, max(adversary.budget // 3, 1)) if adversary.budget else count
            ranked = margins.topk(min(count, int((margins > -math.inf).sum(1).amin().clamp_min(1)))).indices
        return cls(adversary, ranked)

    def get_keys(self, rows: Tensor, within: float = math.inf) -> Tensor:
        """(P, 2): of the boundaries whose margin at the input is at most `within` times that of the first."""
        count = self.ranked.shape[1]
        keys = torch.cartesian_prod(rows, torch.arange(count, device=rows.device))
        if count == 1:
            return keys
        gaps = self.compute_margin(self.adversary.clean[keys[:, 0]], keys).abs().view(len(rows), count)
        return keys[~(gaps > within * gaps[:, :1]).flatten()]

    def compute_margin(self, outputs: Tensor, keys: Tensor) -> Tensor:
        target, (rows, ranks) = self.adversary.target, keys.T
        if self.ranked.shape[1] == 1 or not isinstance(target, Misclassified | Outside):
            return target.get_margin(outputs, rows)
        return target.get_margins(outputs, rows).gather(1, self.ranked[rows, ranks, None])[:, 0]

    def find_crossings(self, x: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The least change (P, N) that takes each point across its boundary, and its length. Where none gets across,
        the length is scaled up by how far it falls short."""
        adversary, rows = self.adversary, keys[:, 0]
        probe = adversary.probe(x, rows, self.compute_margin, keys=keys)
        goal, gradient = 2 * adversary.slack - probe.objective, to_2d(probe.gradient)
        low, high = to_2d(take_rows(adversary.low, rows) - x), to_2d(take_rows(adversary.high, rows) - x)
        changes = find_min_change(gradient, goal, low, high, adversary.distance.kind)
        reached = torch.linalg.vecdot(changes, gradient)
        lengths = compute_norm(changes, adversary.distance.kind) * goal / reached
        return changes, lengths.where(reached > 0, math.inf).where(goal > 0, 0)


def select_nearest(keys: Tensor, lengths: Tensor, count: int = 1, within: float = math.inf) -> Tensor:
    """Return the indices of each row's `count` smallest `lengths` that are at most `within` times its minimum."""
    order = lengths.argsort(stable=True)
    order = order[keys[order, 0].argsort(stable=True)]
    rows = keys[order, 0].contiguous()
    first = torch.searchsorted(rows, rows)
    ranks = torch.arange(len(rows), device=rows.device) - first
    return order[(ranks < count) & ~(lengths[order] > within * lengths[order[first]])]


def bisect_distance(adversary: Adversary, steps: int, span: float) -> None:
    """Bisects the last `span` of the line from each input to its best counterexample."""
    if adversary.form != "least-alpha":
        return
    rows = adversary.open(steps * adversary.target.cost)
    rows = rows[adversary.solved[rows]]
    start, end = adversary.x[rows], adversary.best[rows]
    fraction = torch.ones_like(rows, dtype=start.dtype).view(-1, *[1] * (start.ndim - 1))
    for step in range(1, steps + 1):
        candidate = fraction - span * 0.5**step
        fraction = candidate.where(adversary.probe(start.lerp(end, candidate), rows).met.view_as(fraction), fraction)
