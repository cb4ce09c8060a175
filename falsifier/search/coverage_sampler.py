"""Samples failures that cover the known failure set."""

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier

from falsifier.search.archive import compute_squared_distances
from falsifier.search.history import History
from falsifier.search.rounds import LONG_RUN_EPISODES
from falsifier.search.unit_cube import UnitCube

MAX_TRAINING_ROWS = 2500  # at most half of them are failures
MAX_REFERENCE_FAILURES = 3000  # failures that coverage is measured against
BOUNDARY_FRACTION = 0.06  # of the proposals, which test the boundary of a region
CALIBRATION_WINDOW = 24  # recent uniform samples that calibrate the volume estimate


class CoverageSampler:
    """Estimates each scene's failure probability p with a forest, and selects from a pool of likely failures.

    The pool also represents the failure set. With d_j the distance from its member j to the nearest known failure, the
    next proposal c maximises p(c)^4 sum_j p(j) max(0, d_j - |c - j|): the greedy step of the k-median problem.
    """

    def __init__(self, cube: UnitCube, history: History) -> None:
        self.cube, self.history, self.rng = cube, history, cube.rng
        self._predicted_volume = 0.0  # the fraction of the space with p >= 0.5
        self._sampled = np.empty((0, cube.dims))  # unevaluated uniform samples with p >= 0.5
        self._calibration: list[bool] = []  # whether each recently evaluated one of those failed
        self._calibration_count = 0  # leading calibration points of the last proposal
        self._forest: ExtraTreesClassifier | None = None
        self._trained_count = 0
        self._uniform = np.empty((0, cube.dims))  # likely failures that were drawn uniformly

    @property
    def volume(self) -> float:
        """The estimated fraction of the space that fails.

        The forest overestimates small regions, so the estimate is scaled by the failure rate of calibration samples.
        """
        return self._predicted_volume * (sum(self._calibration) + 1) / (len(self._calibration) + 3)

    def record_feedback(self, rows: np.ndarray) -> None:
        """Record the calibration outcomes, given the history `rows` of the last proposal."""
        self._calibration = [*self._calibration, *self.history.failed[rows[: self._calibration_count]].any(axis=1)][
            -CALIBRATION_WINDOW:
        ]

    def update_classifier(self, growth: float) -> None:
        """Trains the forest again if the history has grown by the factor `growth`."""
        failed = np.asarray(self.history.failed.any(axis=1))
        if self.history.count < growth * self._trained_count or failed.sum() < 4:
            return
        self._trained_count = self.history.count
        failures = self.rng.permutation(np.flatnonzero(failed))[: MAX_TRAINING_ROWS // 2]
        rows = np.append(failures, self.rng.permutation(np.flatnonzero(~failed))[: MAX_TRAINING_ROWS - len(failures)])
        self._forest = ExtraTreesClassifier(20, max_features=0.7, random_state=self.rng.integers(2**31))
        self._forest.fit(self.cube.encode_features(self.history.unit[rows]), failed[rows])
        samples = self.cube.sample_uniform(8000)
        probabilities = self.predict_failure(samples)
        self._sampled = samples[probabilities >= 0.5]
        # Constraints can be slow (Scenic), so estimate the admissible fraction from 100 points.
        inside, overall = (self.cube.is_admissible(points[:100]).sum() + 1 for points in (self._sampled, samples))
        self._predicted_volume = min(
            len(self._sampled) / len(samples) * inside / (len(self._sampled[:100]) + 1) * 101 / overall, 1
        )
        self._uniform = np.vstack([samples[probabilities >= 0.35], self._uniform])[:600]

    def predict_failure(self, points: np.ndarray) -> np.ndarray:
        """Return the failure probability of each point, shape (B,); 0 before the first training."""
        if self._forest is None or not len(points):
            return np.zeros(len(points))
        return self._forest.predict_proba(self.cube.encode_features(points))[:, -1]

    def propose_points(self, count: int) -> np.ndarray:
        """At most `count` points, each of which would be a distinct counterexample if it failed."""
        self._calibration_count = 0
        if self._forest is None or count < 1:
            return np.empty((0, self.cube.dims))
        failure_points = self.history.unit[
            self.rng.permutation(np.flatnonzero(self.history.new))[:MAX_REFERENCE_FAILURES]
        ]
        local, uniform = (
            self._mutate_points(failure_points, 600 + 2 * count),
            self._mutate_points(self._uniform, 900 + 2 * count),
        )
        pool = np.vstack([local, uniform, self._uniform])
        # Known failures are biased towards searched areas, so their mutations get a lower weight.
        weights = np.where(np.arange(len(pool)) < len(local), 0.2, 1)
        shuffled = self.rng.permutation(len(pool))
        pool, weights, probabilities = pool[shuffled], weights[shuffled], self.predict_failure(pool[shuffled])
        uncertain = pool[(probabilities >= 0.25) & (probabilities < 0.6)][: self.rng.binomial(count, BOUNDARY_FRACTION)]
        likely = np.flatnonzero(probabilities >= 0.4)[: 800 + 2 * count]
        if self.history.count < LONG_RUN_EPISODES:
            order = self._select_k_medians(
                pool[likely], probabilities[likely], weights[likely], failure_points, 2 * count
            )
        else:  # known failures are denser than the pool, so sample in proportion to p^4
            order = np.argsort(self.rng.exponential(size=len(likely)) / probabilities[likely] ** 4)[
                : 2 * count
            ].tolist()
        calibration_count = 1 + count // (4 if len(self._calibration) < CALIBRATION_WINDOW else 16)
        calibration, self._sampled = self._sampled[:calibration_count], self._sampled[calibration_count:]
        proposals = np.vstack([calibration, uncertain, pool[likely[order]]])
        allowed = np.flatnonzero(self.cube.is_admissible(proposals))
        chosen = allowed[np.array(self.history.select_distinct(proposals[allowed])[:count], int)]
        self._calibration_count = int((chosen < len(calibration)).sum())
        return proposals[chosen]

    def _mutate_points(self, population: np.ndarray, count: int) -> np.ndarray:
        """Return `count` mutations of `population`, with some coordinates resampled and the others jittered."""
        if not len(population):
            return population
        parents = population[self.rng.integers(len(population), size=count)]
        resampled = self.rng.random(parents.shape) < self.rng.uniform(0.15, 0.8, (len(parents), 1))
        jittered = self.cube.jitter_points(parents, self.rng.uniform(0, 0.06, (len(parents), 1)))
        return np.where(resampled, self.cube.sample_uniform(len(parents)), jittered)

    def _select_k_medians(
        self, pool: np.ndarray, probabilities: np.ndarray, weights: np.ndarray, failure_points: np.ndarray, count: int
    ) -> list[int]:
        if not len(pool):
            return []
        features = self.cube.encode_features(pool).astype(np.float32)
        nearest = np.sqrt(
            compute_squared_distances(features, self.cube.encode_features(failure_points).astype(np.float32))
            .min(axis=1)
            .clip(0)
        )
        between = np.sqrt(compute_squared_distances(features, features).clip(0))
        # Discount a point's gain from covering itself, which would favour outliers.
        np.fill_diagonal(between, 0.8 * nearest)
        weights, confidence = weights * probabilities, probabilities**4
        gains = np.maximum(nearest - between, 0) @ weights
        order: list[int] = []
        for _ in range(min(count, len(pool))):
            index = int((gains * confidence).argmax())
            order.append(index)
            covered = np.flatnonzero(between[index] < nearest)
            before = np.maximum(nearest[covered] - between[:, covered], 0)
            nearest[covered] = between[index, covered]
            gains -= (before - np.maximum(nearest[covered] - between[:, covered], 0)) @ weights[covered]
            gains[order] = -np.inf
        return order
