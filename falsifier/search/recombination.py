"""Crossover and mutation of the lowest-robustness episodes, for rugged landscapes with many relevant factors."""

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from falsifier.search.surrogate_model import RobustnessSurrogate

MAX_PARENTS = 8
MIN_PARENT_DISTANCE = 0.15  # RMS distance in the unit cube, so that parents come from several local minima
MAX_TRAINING_ROWS = 400  # the most recent episodes, on which the forest is trained


def recombine_points(surrogate: RobustnessSurrogate, count: int) -> np.ndarray:
    """Return at most `count` offspring, ranked by a small forest's predicted mean minus its standard deviation."""
    cube, history, rng = surrogate.cube, surrogate.history, surrogate.cube.rng
    if count < 1 or not len(parents := _select_parents(surrogate)):
        return np.empty((0, cube.dims))
    shape = (4 * count, cube.dims)
    bases = parents[(len(parents) * rng.random(shape[0]) ** 2).astype(int)]
    donors = parents[rng.integers(len(parents), size=shape[0])]
    children = np.where((rng.random((shape[0], 1)) < 0.4) & (rng.random(shape) < 0.4), donors, bases)
    mutated = rng.random(shape) < 1.5 / cube.dims
    mutated[np.arange(shape[0]), rng.integers(cube.dims, size=shape[0])] = True
    children = cube.jitter_points(children, mutated * np.exp(rng.uniform(-4.5, -1, (shape[0], 1))))
    children = np.where(mutated & (rng.random(shape) < 0.3), cube.push_to_bounds(rng.random(shape)), children)
    children = np.unique(children[(children != bases).any(axis=1) & cube.is_admissible(children)], axis=0)
    if not len(children):
        return children
    rows = np.arange(history.count)[-MAX_TRAINING_ROWS:]
    forest = ExtraTreesRegressor(8, random_state=rng.integers(2**31))
    forest.fit(cube.encode_features(history.unit[rows]), surrogate.get_robustness(rows))
    features = cube.encode_features(children)
    predictions = np.array([tree.predict(features) for tree in forest.estimators_])
    return children[np.argsort(predictions.mean(axis=0) - predictions.std(axis=0), kind="stable")[:count]]


def _select_parents(surrogate: RobustnessSurrogate) -> np.ndarray:
    """Return well-separated points with robustness below the median, in ascending order of robustness."""
    values = surrogate.get_robustness(np.arange(surrogate.history.count))
    rows = np.argsort(values, kind="stable")[:200]
    points = surrogate.history.unit[rows[values[rows] < np.median(values)]]
    parents: list[np.ndarray] = []
    while len(points) and len(parents) < MAX_PARENTS:
        parents.append(points[0])
        offsets = surrogate.cube.compute_offsets(points, points[0], np.arange(surrogate.cube.dims))
        points = points[np.square(offsets).mean(axis=1) > MIN_PARENT_DISTANCE**2]
    return np.array(parents)
