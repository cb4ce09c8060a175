"""Zeroth-order optimisation: gradients from finite differences, a few coordinates at a time (Chen et al., 2017)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from falsifier.robustness.attacks.linearisation import find_min_change
from falsifier.robustness.attacks.pgd import run_ascent
from falsifier.robustness.attacks.query_batching import get_spatial_axes, get_value_range, probe_points, split_rows
from falsifier.robustness.method import check_fields, check_radius, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.robustness.tensors import to_2d
from falsifier.runs.validation import validate_integer, validate_number

_FINAL_STEPS = 12  # steps of one query each, which end on the far side of the boundary


@dataclass(frozen=True)
class ZOO:
    """Score-only attack that estimates gradients by finite differences.

    Args:
        steps: The number of gradient estimates.
        coordinates: The number of partial derivatives updated per step.
        cells: The maximum number of independent coordinates. A larger image is perturbed in blocks.
        nudge: The finite-difference step, as a fraction of the inputs' value range.
    """

    steps: int = 40
    coordinates: int = 128
    cells: int = 1024
    nudge: float = 0.01

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "steps", "coordinates", "cells")
        check_fields(self, validate_number, "nudge")

    def refusal(self, problem: Problem) -> str | None:
        if problem.form == "least-alpha":
            return unmet(problem, "scores", distances=("l2", "linf", "l1"))
        return check_radius(problem, "scores", ("l2", "linf", "l1"))

    def run(self, adversary: Adversary) -> None:
        slopes, cost = _GradientEstimates(adversary, self), adversary.target.cost
        steps = self.steps
        if adversary.budget is not None:  # the steps shrink to fit, so that the last are still small ones
            max_evaluations = max(adversary.budget // cost - _FINAL_STEPS, 2)
            slopes.count = min(slopes.count, max(max_evaluations // 8, 1))
            steps = max(min(steps, max_evaluations // (slopes.count + 1)), 1)
        if adversary.form == "least-alpha":
            return _minimise_distance(adversary, slopes, steps)
        x = run_ascent(adversary, adversary.x, steps, lambda x, rows: slopes.update_gradient(x, rows)[1], slopes.cost)
        rows = adversary.open(cost)
        adversary.probe(x[rows], rows)


class _GradientEstimates:
    """The latest finite-difference derivative for each cell. Cells are updated round-robin, in a random order."""

    def __init__(self, adversary: Adversary, options: ZOO) -> None:
        self._adversary, self._nudge = adversary, options.nudge * get_value_range(adversary.x)
        self._cell = _assign_cells(adversary.x, options.cells)
        free = self._cell[to_2d(adversary.high > adversary.low).any(0)].unique()
        self._queue = free[adversary.draw_uniform(len(free)).argsort()]
        self._slopes = adversary.x.new_zeros(len(adversary.x), int(self._cell.max()) + 1)
        self.count = min(options.coordinates, len(free))

    @property
    def cost(self) -> int:
        return (self.count + 1) * self._adversary.target.cost

    def get_gradient(self, rows: Tensor) -> Tensor:
        return self._slopes[rows][:, self._cell].view(-1, *self._adversary.x.shape[1:])

    def update_gradient(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The target's value at the points, and its gradient."""
        adversary, cells = self._adversary, self._queue[: self.count]
        self._queue = self._queue.roll(-self.count)
        members = (self._cell == cells[:, None]).to(x)
        value = adversary.probe(x, rows).value
        for part in split_rows(adversary, torch.arange(len(rows) if self.count else 0, device=x.device), self.count):
            part_rows, current = rows[part], to_2d(x[part])
            up = (to_2d(adversary.high[part_rows]) - current).clamp_max(self._nudge)
            down = (to_2d(adversary.low[part_rows]) - current).clamp_min(-self._nudge)
            # Each cell moves to the side where it has more room.
            rise, fall = up @ members.T, down @ members.T
            points = (
                torch.where((rise >= -fall)[..., None], up[:, None], down[:, None]).mul_(members).add_(current[:, None])
            )
            moved = rise.where(rise >= -fall, fall)
            gain = probe_points(adversary, points.unflatten(2, x.shape[1:]), part_rows).value - value[part, None]
            self._slopes[part_rows[:, None], cells] = (gain / moved).nan_to_num(0.0, 0.0, 0.0).to(x)
        return value, self.get_gradient(rows)


def _assign_cells(x: Tensor, max_cells: int) -> Tensor:
    """(N,): the cell of each value."""
    axes, side = get_spatial_axes(x), 1

    def get_grid_shape() -> list[int]:
        return [-(-size // side) if axis in axes else size for axis, size in enumerate(x.shape[1:], 1)]

    while math.prod(get_grid_shape()) > max_cells and any(x.shape[axis] > side for axis in axes):
        side += 1
    cells = torch.arange(math.prod(get_grid_shape()), device=x.device).view(get_grid_shape())
    for axis in axes:
        cells = cells.index_select(axis - 1, torch.arange(x.shape[axis], device=x.device) // side)
    return cells.flatten()


def _minimise_distance(adversary: Adversary, slopes: _GradientEstimates, steps: int) -> None:
    """Moves towards the least change that would cross the boundary, if the measured slopes held all the way."""
    origin, beta = adversary.x, getattr(adversary.target, "beta", None) or 0.0
    below, above, x = to_2d(adversary.low - origin), to_2d(adversary.high - origin), origin.clone()
    crossed = torch.zeros_like(adversary.solved)
    for step in range(steps + _FINAL_STEPS):
        measuring = step < steps
        rows = adversary.open(slopes.cost if measuring else adversary.target.cost)
        if not len(rows := rows[~crossed[rows]]):
            continue
        if measuring:
            value, gradient = slopes.update_gradient(x[rows], rows)
        else:
            probe = adversary.probe(x[rows], rows)
            value, gradient, crossed[rows] = probe.value, slopes.get_gradient(rows), probe.met
        change, gradient, deficit = to_2d(x[rows] - origin[rows]), to_2d(gradient), (beta - value).to(x)
        gain, norm = torch.linalg.vecdot(gradient, change), adversary.distance.kind
        if measuring:
            goal = find_min_change(gradient, gain + deficit + 0.02 * gain.abs(), below[rows], above[rows], norm)
            change = change.lerp(goal, 0.4 * (1 - step / steps) + 0.05)
        else:
            required = 1.05 * deficit + 2 * adversary.slack + gain.abs() * 1e-3 * 2 ** (step - steps)
            change = change + find_min_change(gradient, required, below[rows] - change, above[rows] - change, norm)
        x[rows] = adversary.project(origin[rows] + change.view(-1, *origin.shape[1:]), rows)
