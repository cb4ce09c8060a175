"""The cross-entropy method (Rubinstein, 1999), on a histogram for each coordinate."""

import numpy as np

from falsifier.search.bins import Bins
from falsifier.search.rounds import RoundGenerator, choose_batch_size, costs, in_rounds
from falsifier.search.strategy import Task

ELITE_FRACTION = 0.2  # the fraction of a round that the histograms move towards
LEARNING_RATE = 0.4
UNIFORM_FRACTION = 0.03  # mixed into each histogram, so that every bin keeps a positive probability


@in_rounds
def search_by_cross_entropy(task: Task) -> RoundGenerator:
    """Update p <- (1 - r) p + r q, with r the learning rate and q the histogram of the failures and the elite."""
    bins, size = Bins(task, 10), choose_batch_size(task)
    uniform = bins.exists / bins.exists.sum(axis=1, keepdims=True)
    histograms = uniform

    def sample_points() -> np.ndarray:
        # Gumbel-max trick: the argmax of log p plus Gumbel noise is a sample from p.
        logits = np.log((1 - UNIFORM_FRACTION) * histograms + UNIFORM_FRACTION * uniform + 1e-300)
        return bins.sample_best_bins(logits + task.rng.gumbel(size=(size, *histograms.shape)))

    while True:
        feedback = yield bins.cube.sample_admissible(sample_points)
        cost = costs(feedback)
        elite = feedback.failed.any(axis=1) | (cost < np.sort(cost)[int(ELITE_FRACTION * size)])
        if elite.any():  # empty when all costs are equal
            histograms = (1 - LEARNING_RATE) * histograms + LEARNING_RATE * bins.count_points(
                feedback.unit[elite]
            ) / elite.sum()
