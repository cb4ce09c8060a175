"""The unit cube of a space, with sampling and mutation operators for each factor type."""

from collections.abc import Callable

import numpy as np

from falsifier.search.strategy import Task
from falsifier.space import Choice, Circular, Integer


class UnitCube:
    """Points are arrays (B, dims); `columns` are indices of coordinates."""

    def __init__(self, task: Task) -> None:
        self.space, self.rng, self.dims = task.space, task.rng, task.space.dims
        self.levels = np.zeros(self.dims, int)  # the number of values per coordinate; 0 if continuous
        self.unordered, self.circular = np.zeros(self.dims, bool), np.zeros(self.dims, bool)
        for name, coordinates in self.space.coordinates.items():
            factor = self.space.factors[name]
            self.circular[coordinates] = isinstance(factor, Circular)
            if isinstance(factor, Choice):
                self.levels[coordinates], self.unordered[coordinates] = len(factor.options), True
            elif isinstance(factor, Integer):
                self.levels[coordinates] = min(factor.high - factor.low + 1, 2**52)

    def snap_points(self, points: np.ndarray) -> np.ndarray:
        """Clip `points` to the cube and centre discrete values in their cells, so equal scenes are equal points."""
        points = np.clip(np.where(self.circular, points % 1, points), 0, 1)
        levels = np.maximum(self.levels, 1)
        return np.where(self.levels > 0, (np.minimum(np.floor(points * levels), levels - 1) + 0.5) / levels, points)

    def sample_uniform(self, count: int) -> np.ndarray:
        return self.snap_points(self.rng.random((count, self.dims)))

    def push_to_bounds(self, points: np.ndarray) -> np.ndarray:
        """Stretch uniform `points` so that most coordinates lie on a bound, where failures are common."""
        return self.snap_points(np.where(self.circular | self.unordered, points, 3 * points - 1))

    def is_admissible(self, points: np.ndarray) -> np.ndarray:
        """(B,) bool: which points meet the space's constraints."""
        if not self.space.constraints or not len(points):
            return np.ones(len(points), bool)
        return self.space.is_admissible(self.space.decode(points))

    def sample_admissible(self, draw: Callable[[], np.ndarray], max_attempts: int = 50) -> np.ndarray:
        """Return `draw()`, with inadmissible rows resampled at most `max_attempts` times."""
        points = np.array(draw())
        rejected = np.flatnonzero(~self.is_admissible(points))
        for _ in range(max_attempts):
            if not len(rejected):
                break
            points[rejected] = draw()[rejected]
            rejected = rejected[~self.is_admissible(points[rejected])]
        return points

    def jitter_points(self, points: np.ndarray, width: np.ndarray | float) -> np.ndarray:
        """Add Gaussian noise of standard deviation `width`. Discrete values also change with probability `width`."""
        width = np.broadcast_to(width, points.shape)
        step = self.rng.normal(size=points.shape) * width
        if self.levels.any():
            levels = np.maximum(self.levels, 1)
            hops = self.rng.random(points.shape) < width
            step = np.where(hops & (self.levels > 0), np.copysign(np.maximum(np.abs(step), 1 / levels), step), step)
            step = np.where(self.unordered, hops * (self.rng.random(points.shape) - points), step)
        return self.snap_points(points + step)

    def shift_points(self, points: np.ndarray) -> np.ndarray:
        """Shift every coordinate by 0.35 to 0.65 of its range, or to another option."""
        levels = np.maximum(self.levels, 2)
        hop = self.rng.integers(1, levels, points.shape) / levels
        shift = np.where(self.unordered | (self.levels == 2), hop, self.rng.uniform(0.35, 0.65, points.shape))
        return self.snap_points((points + shift) % 1)

    def compute_offsets(self, points: np.ndarray, centre: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return `points - centre` in `columns`: the shorter arc if circular, and 0.4 between different options."""
        offsets = points[:, columns] - centre[columns]
        offsets -= np.rint(offsets) * self.circular[columns]
        return np.where(self.unordered[columns], 0.4 * (np.abs(offsets) > 1e-9), offsets)

    def encode_features(self, points: np.ndarray) -> np.ndarray:
        """Return model inputs: options are one-hot encoded, and circular values are mapped onto a circle."""
        angle = 2 * np.pi * points[:, self.circular]
        parts = [points[:, ~(self.circular | self.unordered)], np.cos(angle) / np.pi, np.sin(angle) / np.pi]
        for column in np.flatnonzero(self.unordered):
            options = np.arange(self.levels[column])
            parts.append((np.floor(points[:, [column]] * len(options)) == options) / np.sqrt(2))
        return np.hstack(parts)
