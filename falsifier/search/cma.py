"""CMA-ES (Hansen, 2016), by the cmaes library."""

import numpy as np
from cmaes import CMA
from scipy.stats import rankdata

from falsifier.search.rounds import RoundGenerator, choose_batch_size, costs, in_rounds
from falsifier.search.strategy import Task
from falsifier.search.unit_cube import UnitCube


@in_rounds
def search_by_cma(task: Task) -> RoundGenerator:
    """Run CMA-ES, restarting at a random point on convergence, on a plateau, or when over 90% of a round fails."""
    cube, size = UnitCube(task), max(choose_batch_size(task) // 2, 8)
    while True:
        # cmaes requires at least two coordinates; the extra one is ignored.
        start = task.rng.uniform(0.2, 0.8, max(cube.dims, 2))
        optimiser = CMA(start, 0.3, population_size=size, seed=int(task.rng.integers(2**31)))
        while True:
            samples = np.array([_sample_admissible(optimiser, cube) for _ in range(size)])
            feedback = yield _reflect_into_cube(samples, cube)
            cost = costs(feedback)
            if feedback.failed.any(axis=1).mean() > 0.9 or cost.min() == cost.max():
                break
            optimiser.tell(list(zip(samples, rankdata(cost), strict=True)))
            if optimiser.should_stop() or samples.std(axis=0).min() < 1e-3:
                break


def _reflect_into_cube(points: np.ndarray, cube: UnitCube) -> np.ndarray:
    """Reflect `points` at the cube's faces. Clipping would create a plateau outside, on which the mean drifts."""
    points = points[:, : cube.dims]
    return cube.snap_points(np.where(cube.circular, points, 1 - np.abs(1 - points % 2)))


def _sample_admissible(optimiser: CMA, cube: UnitCube) -> np.ndarray:
    for _ in range(50):
        point = optimiser.ask()
        if not cube.space.constraints or cube.is_admissible(_reflect_into_cube(point[None], cube))[0]:
            break
    return point
