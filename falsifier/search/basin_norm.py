"""The shape of a basin: a norm whose level sets follow those of robustness."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

MAX_FITTED_DIMS = 6  # with more coordinates, the norm has too many parameters for the available episodes


@dataclass(frozen=True)
class BasinNorm:
    """The radius |(offset - shift) matrix|_order, which spans balls, boxes, diamonds and tilted ellipsoids."""

    shift: np.ndarray  # (k,)
    matrix: np.ndarray  # (k, k)
    order: float = 2.0

    @staticmethod
    def create_euclidean(size: int) -> "BasinNorm":
        return BasinNorm(np.zeros(size), np.eye(size))

    def compute_radii(self, offsets: np.ndarray) -> np.ndarray:
        return np.linalg.norm((offsets - self.shift) @ self.matrix, self.order, axis=1)


def fit_basin_norm(offsets: np.ndarray, depths: np.ndarray, other_depths: np.ndarray, radius: float) -> BasinNorm:
    """Fits min(others, floor (1 - radius^power)) to depths (N,) at offsets (N, k), starting from a ball of `radius`.

    `other_depths` (N,) is the depth that other basins explain. The Cauchy loss tolerates the outliers that unknown
    basins
    cause, and each parameter is weakly regularised towards its initial value.
    """
    size, floor = offsets.shape[1], -depths.min()
    if size > MAX_FITTED_DIMS or floor <= 0 or radius <= 0:
        return BasinNorm.create_euclidean(size)
    upper = np.triu_indices(size, 1)
    depths, other_depths = np.minimum(depths / floor, 0), other_depths / floor

    def build_norm(parameters: np.ndarray) -> BasinNorm:
        matrix = np.diag(np.exp(parameters[size : 2 * size]))
        matrix[upper] = parameters[2 * size : -3]
        matrix += np.triu(matrix, 1).T
        return BasinNorm(0.3 * radius * parameters[:size], matrix / radius, 1 + np.exp(2 * parameters[-3]))

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        predicted = np.exp(parameters[-1] / 2) * (
            build_norm(parameters).compute_radii(offsets) ** np.exp(parameters[-2]) - 1
        )
        return np.append(np.minimum(predicted, other_depths) - depths, 0.05 * parameters)

    start = np.zeros(2 * size + len(upper[0]) + 3)
    return build_norm(
        least_squares(compute_residuals, start, bounds=(-1.4, 1.4), loss="cauchy", f_scale=0.1, max_nfev=8).x
    )
