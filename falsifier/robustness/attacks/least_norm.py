"""The default for the least alpha: slide along the decision boundary towards the input."""

from dataclasses import dataclass

import torch
from torch import Tensor

from falsifier.robustness.attacks.linearisation import Boundaries, compute_norm, find_crossing, select_nearest
from falsifier.robustness.method import check_fields, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.robustness.tensors import filter_rows, take_rows, to_2d
from falsifier.runs.validation import validate_integer

_RESTORING = 12  # extra steps for points that have not crossed the boundary
_SHORT = {"l2": 5, "linf": 10, "l1": 5}  # steps of the first slide
_ROUGH = 0.1  # the relative linearisation error above which a boundary counts as curved


@dataclass(frozen=True)
class LeastNorm:
    """Minimises the distance by following the decision boundary towards the input.

    Each step shrinks the change, then makes the smallest move in the box that crosses the linearised boundary.
    Every input gets a short descent on its nearest boundary, and full descents follow unless that one suffices.

    Args:
        steps: Steps per full descent.
        starts: The number of nearest boundaries that get a full descent.
        candidates: The number of highest-scoring other labels to consider.
    """

    steps: int = 20
    starts: int = 3
    candidates: int = 9

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "steps", "starts", "candidates")

    def refusal(self, problem: Problem) -> str | None:
        return unmet(problem, "white-box", forms=("least-alpha", "decision"), distances=("l2", "linf", "l1"))

    def run(self, adversary: Adversary) -> None:
        boundaries = Boundaries.from_adversary(adversary, self.candidates)
        keys, first = _select_starts(boundaries, boundaries.get_keys(adversary.open(), within=1.5), 1)
        last, misses = _follow_boundary(boundaries, keys, first, min(_SHORT[adversary.distance.kind], self.steps))
        # On a planar boundary the linearisation is exact and converges at once, so all labels are compared.
        exact = (last - first).norm(dim=1) < 0.02 * last.norm(dim=1)
        # Curvature depends mostly on the model, so the batch median sets the threshold.
        rough = misses > (_ROUGH / 2 if misses.nanmedian() > _ROUGH else 5 * _ROUGH)
        settled = adversary.solved[keys[:, 0]] & ~exact & ~rough
        rows = adversary.open()
        if adversary.distance.kind != "l1":  # in L1 the support grows slowly, so a short descent never suffices
            rows = rows[~torch.isin(rows, keys[settled, 0])]
        _follow_boundary(boundaries, *_select_starts(boundaries, boundaries.get_keys(rows), self.starts), self.steps)


def _select_starts(boundaries: Boundaries, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    changes, lengths = boundaries.find_crossings(take_rows(boundaries.adversary.x, keys[:, 0]), keys)
    chosen = select_nearest(keys, lengths, count, within=1.3)
    return keys[chosen], take_rows(changes, chosen)


def _follow_boundary(boundaries: Boundaries, keys: Tensor, change: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Return the final changes (P, N), and the summed relative linearisation error (P,) of steps 1 to 3."""
    adversary, norm = boundaries.adversary, boundaries.adversary.distance.kind
    ends, misses, indices = change.clone(), change.new_zeros(len(keys)), torch.arange(len(keys), device=keys.device)
    for step in range(steps + _RESTORING):
        if not len(keys):
            break
        x, low, high = (to_2d(take_rows(values, keys[:, 0])) for values in (adversary.x, adversary.low, adversary.high))
        points = (x + change).clamp_(low, high).view(-1, *adversary.x.shape[1:])
        if step >= steps:  # most points have crossed by now, and checking that needs no gradient
            short = ~adversary.probe(points, keys[:, 0]).met
            keys, indices, points, change, x, low, high = filter_rows(
                short, keys, indices, points, change, x, low, high
            )
        probe = adversary.probe(points, keys[:, 0], boundaries.compute_margin, keys=keys)
        gradient, miss = to_2d(probe.gradient), probe.objective.abs()
        gain = torch.linalg.vecdot(gradient, change)
        beyond = 2 * adversary.slack + 2e-4 * gain.abs() + miss * 0.2 * 2 ** max(step - steps + 1, 0)
        pull, before = max(1 - (step + 1) / steps, 0), change
        change = _take_step(norm, change, gradient, gain - probe.objective + beyond, low - x, high - x, pull)
        ends.index_copy_(0, indices, change)
        if 1 <= step <= 3:
            misses[indices] += miss / gain.abs()
        converged = probe.met & ((change - before).norm(dim=1) < 2e-3 * pull * before.norm(dim=1))
        keys, indices, change = filter_rows(~converged & adversary.is_open(keys[:, 0]), keys, indices, change)
    return ends, misses


def _take_step(
    norm: str, change: Tensor, gradient: Tensor, goal: Tensor, low: Tensor, high: Tensor, pull: float
) -> Tensor:
    """A proximal step on the norm, from `change` to a point whose product with the gradient is `goal`."""
    rate = torch.linalg.vecdot(gradient, gradient)
    if norm == "l2":
        base = (1 - pull) * change
        return find_crossing(lambda t: base.addcmul(t, gradient).clamp_(low, high), gradient, goal, rate / 2)
    largest = compute_norm(change, "linf")[:, None]
    if norm == "l1":
        cut = 2 * pull**2 * largest

        def soft_threshold(t: Tensor) -> Tensor:
            moved = change.addcmul(t, gradient)
            return (moved - moved.clamp(-cut, cut)).clamp_(low, high)

        return find_crossing(soft_threshold, gradient, goal, rate / 10)
    direction, trusted = gradient.sign(), (pull + 0.01) * largest
    low, high = low.maximum(change - trusted), high.minimum(change + trusted)
    return find_crossing(lambda t: (t * direction).clamp_(low, high), gradient, goal, compute_norm(gradient, "l1"))
