"""A multi-armed bandit for each coordinate, whose arms are bins and whose reward is a failure."""

import numpy as np

from falsifier.search.bins import Bins
from falsifier.search.rounds import RoundGenerator, choose_batch_size, in_rounds
from falsifier.search.strategy import Task


@in_rounds
def search_by_bandit(task: Task) -> RoundGenerator:
    """Run Thompson sampling: each scene uses the bins with the highest samples of Beta(1 + failures, 1 + passes).

    An upper confidence bound would select the same bins for every scene of a batch.
    """
    bins, size = Bins(task, 5), choose_batch_size(task)
    failures, passes = np.ones((2, *bins.exists.shape))

    def sample_points() -> np.ndarray:
        return bins.sample_best_bins(task.rng.beta(failures, passes, (size, *failures.shape)))

    while True:
        # Count inadmissible points as passes. Otherwise a bin that is never evaluated keeps its optimistic prior.
        trial = sample_points()
        passes[:] += bins.count_points(trial[~bins.cube.is_admissible(trial)])
        feedback = yield bins.cube.sample_admissible(sample_points)
        failed = feedback.failed.any(axis=1)
        failures[:] += bins.count_points(feedback.unit[failed])
        passes[:] += bins.count_points(feedback.unit[~failed])
