"""One step of a local search, guided by a Gaussian process over the relevant coordinates."""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

MAX_TRAINING_ROWS = 48  # bounds the cost of fitting


class LocalModel:
    """Robustness near a centre, from the nearest episodes' offsets (N, k) and values (N,).

    The length scale and the noise maximise the likelihood among three presets, which is faster than optimising them.
    """

    def __init__(self, offsets: np.ndarray, values: np.ndarray, width: float) -> None:
        self.near = np.argsort(np.linalg.norm(offsets, axis=1), kind="stable")[
            : max(MAX_TRAINING_ROWS, 3 * offsets.shape[1])
        ]
        self._offsets, values = offsets[self.near], values[self.near]
        # Compress high values, so that a discontinuity does not dominate the local slope.
        scale = np.median(values) - values.min() or np.ptp(values) or 1
        targets = np.log1p((values - values.min()) / scale)
        targets = (targets - np.quantile(targets, 0.75)) / (targets.std() or 1)
        length = min(width, 0.2) * np.sqrt(offsets.shape[1])
        models = [
            GaussianProcessRegressor(Matern(stretch * length, "fixed", nu=2.5), alpha=noise, optimizer=None)
            for stretch, noise in [(1.5, 0.005), (3.5, 0.005), (2.5, 0.15)]
        ]
        fitted = (model.fit(self._offsets, targets) for model in models)
        self._model = max(fitted, key=lambda model: model.log_marginal_likelihood_value_)

    def predict_mean(self, offsets: np.ndarray) -> np.ndarray:
        return self._model.predict(offsets)

    def find_minimum(self) -> int:
        """Return the index of the episode with the lowest posterior mean. Ties go to the one nearest the centre."""
        return int(self.near[self.predict_mean(self._offsets).argmin()])

    def select_batch(self, offsets: np.ndarray, count: int) -> list[int]:
        """Candidates that minimise mean - kappa * deviation, for kappa rising from 0 to 2.

        Each choice lowers the deviation around it as if it had been observed, so that the batch is diverse.
        """
        mean, covariance = self._model.predict(offsets, return_cov=True)
        selected: list[int] = []
        for kappa in np.linspace(0, 2, min(count, len(offsets))):
            bound = mean - kappa * np.sqrt(np.diag(covariance).clip(0))
            bound[selected] = np.inf
            index = int(bound.argmin())
            selected.append(index)
            covariance = covariance - np.outer(covariance[index], covariance[index]) / (covariance[index, index] + 1e-3)
        return selected
