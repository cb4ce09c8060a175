"""Grid search with progressive refinement, so that any prefix of its points covers the space."""

import math
from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from falsifier.search.strategy import Feedback, Task
from falsifier.search.unit_cube import UnitCube

MAX_SKIPPED_BATCHES = 200  # after this many inadmissible batches, `ask` returns one so that the run terminates


class GridSampler:
    """Successive grids of 2, 3, 5, 9... nodes per coordinate, with both ends included. No node is tried twice.

    A grid is never built: its nodes are numbered, and visited by a stride coprime to their count. So a grid too large
    to finish still varies every factor. The search ends if every factor is discrete and every scene has been tried.
    """

    def __init__(self, task: Task) -> None:
        self._cube = UnitCube(task)
        self._nodes = self._generate_nodes()

    def ask(self, limit: int) -> np.ndarray:
        for _ in range(MAX_SKIPPED_BATCHES):
            points = np.array(list(islice(self._nodes, limit)))
            if not len(points) or (admissible := self._cube.is_admissible(points)).all():
                break
            if admissible.any():
                return points[admissible]
        return points.reshape(len(points), self._cube.dims)

    def tell(self, feedback: Feedback) -> None:
        pass

    def _generate_nodes(self) -> Iterator[list[float]]:
        coarser: list[set[float]] | None = None
        for depth in count():
            axes = [self._build_axis(column, 2**depth) for column in range(self._cube.dims)]
            if coarser == list(map(set, axes)) and all(map(self._is_axis_complete, range(len(axes)), axes)):
                return
            for node in self._iterate_grid(axes):
                if coarser is None or not all(value in axis for value, axis in zip(node, coarser, strict=True)):
                    yield node
            coarser = list(map(set, axes))

    def _is_axis_complete(self, column: int, axis: list[float]) -> bool:
        return len(axis) == self._cube.levels[column]

    def _build_axis(self, column: int, interval_count: int) -> list[float]:
        levels = int(self._cube.levels[column])
        if self._cube.unordered[column]:
            return [(cell + 0.5) / levels for cell in range(levels)]
        if levels:
            return sorted(
                {(node * (levels - 1) // interval_count + 0.5) / levels for node in range(interval_count + 1)}
            )
        if self._cube.circular[column]:
            return [node / (2 * interval_count) for node in range(2 * interval_count)]
        return [node / interval_count for node in range(interval_count + 1)]

    def _iterate_grid(self, axes: list[list[float]]) -> Iterator[list[float]]:
        total = math.prod(map(len, axes))
        stride = (math.isqrt(5 * total**2) - total) // 2  # the golden section, in exact integers
        while math.gcd(stride, total) != 1:
            stride += 1
        for step in range(total):
            number, node = step * stride % total, []
            for axis in axes:
                number, digit = divmod(number, len(axis))
                node.append(axis[digit])
            yield node
