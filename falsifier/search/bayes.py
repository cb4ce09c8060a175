"""Bayesian optimisation by scikit-optimize, for systems whose episodes cost seconds or more."""

import warnings
from functools import partial

import numpy as np
from scipy.stats import norm, rankdata
from sklearn.exceptions import ConvergenceWarning
from skopt.acquisition import gaussian_ei
from skopt.learning import GaussianProcessRegressor
from skopt.learning.gaussian_process.kernels import ConstantKernel, Matern

from falsifier.search.history import History
from falsifier.search.rounds import RoundGenerator, costs, in_rounds
from falsifier.search.strategy import Task
from falsifier.search.unit_cube import UnitCube

BATCH_SIZE = 4
MAX_TRAINING_ROWS = 120  # half have the lowest costs; fitting takes cubic time in this count
CANDIDATE_COUNT = 1000


@in_rounds
def search_by_bayes(task: Task) -> RoundGenerator:
    """Maximises the expected improvement under a Gaussian process with one length scale per coordinate.

    We use the library's model and acquisition but not its `Optimizer`, which keeps every point, proposes repeats, knows
    no constraints and crashes when all values are equal. The model fits the normal scores of the robustness's ranks,
    so it tolerates infinities and discontinuities.
    """
    cube, history = UnitCube(task), History(task)
    cost, evaluated = np.empty(0), set[bytes]()
    points = cube.sample_admissible(partial(cube.sample_uniform, int(np.clip(2 * cube.dims, 8, 32))))
    while True:
        feedback = yield points
        history.record_feedback(feedback)
        evaluated.update(point.tobytes() for point in points)
        cost = np.append(cost, np.where(feedback.failed.any(axis=1), -np.inf, costs(feedback)))
        order = np.lexsort((task.rng.random(len(cost)), cost))
        rows = np.append(
            order[: MAX_TRAINING_ROWS // 2],
            task.rng.permutation(order[MAX_TRAINING_ROWS // 2 :])[: MAX_TRAINING_ROWS // 2],
        )
        lowest = history.unit[task.rng.choice(rows[:5], CANDIDATE_COUNT // 2)]
        nearby = cube.jitter_points(lowest, task.rng.uniform(0.01, 0.25, (len(lowest), 1)))
        candidates = np.vstack([cube.sample_uniform(CANDIDATE_COUNT // 2), nearby])
        candidates = candidates[
            cube.is_admissible(candidates) & [point.tobytes() not in evaluated for point in candidates]
        ]
        if cost.min() < cost.max() and len(candidates):
            gain = _compute_expected_improvement(cube, history.unit[rows], cost[rows], candidates)
            candidates = candidates[np.argsort(-gain, kind="stable")]
        points = candidates[history.select_distinct(candidates)[:BATCH_SIZE]]
        if not len(points):
            points = cube.sample_admissible(partial(cube.sample_uniform, BATCH_SIZE))


def _compute_expected_improvement(
    cube: UnitCube, points: np.ndarray, cost: np.ndarray, candidates: np.ndarray
) -> np.ndarray:
    features, scores = cube.encode_features(points), norm.ppf(rankdata(cost) / (len(cost) + 1))
    kernel = ConstantKernel(1.0, (0.1, 10)) * Matern(np.ones(features.shape[1]), (0.05, 20), nu=2.5)
    model = GaussianProcessRegressor(kernel, noise="gaussian", alpha=1e-6, random_state=int(cube.rng.integers(2**31)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # irrelevant coordinates reach the length scale's bound
        model.fit(features, scores)
    return gaussian_ei(cube.encode_features(candidates), model, scores.min())
