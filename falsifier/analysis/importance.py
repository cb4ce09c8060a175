"""Permutation importance of the factors."""

from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import RandomForestRegressor

from falsifier.analysis.features import Feature

MIN_EPISODE_COUNT = 30


def compute_importance(
    features: Sequence[Feature], values: np.ndarray, target: np.ndarray, rng: np.random.Generator
) -> dict[str, float]:
    """Return each factor's normalised importance for `target`, in descending order; all 0 if it is unpredictable.

    Permutation importance (Breiman, 2001) is the increase in a random forest's held-out error when one factor is
    shuffled. A colour's columns are shuffled together, which scikit-learn's function does not support.
    """
    names = np.array([feature.name for feature in features])
    losses = dict.fromkeys(names.tolist(), 0.0)
    if len(target) < MIN_EPISODE_COUNT:
        return losses
    # Stratified by `target`, so that both halves get failures even if there are few.
    order = np.lexsort((rng.random(len(target)), target))
    explained = 0.0
    for train, test in ((order[::2], order[1::2]), (order[1::2], order[::2])):
        forest = RandomForestRegressor(16, max_features=0.5, min_samples_leaf=2, random_state=rng.integers(2**31))
        forest.fit(values[train], target[train])
        errors = np.square(forest.predict(values[test]) - target[test])
        explained += target[test].var() - errors.mean()
        test_values = values[test].astype(np.float32)
        used = set(names[forest.feature_importances_ > 0])
        for name in losses:
            columns, shuffled = np.flatnonzero(names == name), rng.permutation(test)
            if name not in used:
                continue
            test_values[:, columns] = values[np.ix_(shuffled, columns)]
            error_increase = np.square(forest.predict(test_values) - target[test]) - errors
            test_values[:, columns] = values[np.ix_(test, columns)]
            losses[name] += error_increase.mean() - error_increase.std() / np.sqrt(len(test))  # less its standard error
    total = sum(max(loss, 0) for loss in losses.values()) if explained > 0 else 0
    shares = {name: float(max(loss, 0) / total) if total else 0.0 for name, loss in losses.items()}
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))
