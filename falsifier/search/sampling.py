"""Non-adaptive baseline strategies, which ignore feedback."""

import numpy as np
from scipy.stats import qmc

from falsifier.search.strategy import Feedback, Task


class RandomSampler:
    """Independent uniform points."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def ask(self, limit: int) -> np.ndarray:
        return self._task.rng.random((limit, self._task.space.dims))

    def tell(self, feedback: Feedback) -> None:
        pass


class SobolSampler:
    """A scrambled Sobol sequence, which fills the cube more evenly than random points do."""

    def __init__(self, task: Task) -> None:
        self._engine = qmc.Sobol(task.space.dims, rng=task.rng)
        # SciPy warns unless the first draw is a power of two. The sequence is independent of the batch sizes.
        self._pending = self._engine.random(1)

    def ask(self, limit: int) -> np.ndarray:
        samples = np.vstack([self._pending, self._engine.random(limit)])
        self._pending = samples[limit:]
        return samples[:limit]

    def tell(self, feedback: Feedback) -> None:
        pass


class HaltonSampler:
    """A scrambled Halton sequence. Unscrambled, its later coordinates rise together for hundreds of points."""

    def __init__(self, task: Task) -> None:
        self._engine = qmc.Halton(task.space.dims, rng=task.rng)

    def ask(self, limit: int) -> np.ndarray:
        return self._engine.random(limit)

    def tell(self, feedback: Feedback) -> None:
        pass
