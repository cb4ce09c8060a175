"""Equal-width bins over each coordinate, for strategies that keep a score per bin."""

import numpy as np

from falsifier.search.strategy import Task
from falsifier.search.unit_cube import UnitCube


class Bins:
    """`count` bins per coordinate, or one per option or integer value. Tables have shape (dims, max_bins)."""

    def __init__(self, task: Task, count: int) -> None:
        self.cube = cube = UnitCube(task)
        self.counts = np.where(cube.unordered | ((cube.levels > 0) & (cube.levels < count)), cube.levels, count)
        self.exists = np.arange(self.counts.max(initial=1)) < self.counts[:, None]

    def sample_best_bins(self, scores: np.ndarray) -> np.ndarray:
        """Return points (B, dims) sampled uniformly from the bins that maximise `scores`, shape (B, dims, max_bins)."""
        chosen = np.where(self.exists, scores, -np.inf).argmax(axis=2)
        return (chosen + self.cube.rng.random(chosen.shape)) / self.counts

    def count_points(self, points: np.ndarray) -> np.ndarray:
        """Return the number of `points` in each bin, shape (dims, max_bins)."""
        cells = np.minimum((points * self.counts).astype(int), self.counts - 1)
        return (cells[:, :, None] == np.arange(self.exists.shape[1])).sum(axis=0)
