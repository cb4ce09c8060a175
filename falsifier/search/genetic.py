"""A genetic algorithm with deterministic crowding (Mahfoud, 1995), which maintains several niches."""

from functools import partial

import numpy as np

from falsifier.search.rounds import RoundGenerator, choose_batch_size, costs, in_rounds
from falsifier.search.strategy import Task
from falsifier.search.unit_cube import UnitCube


@in_rounds
def search_by_evolution(task: Task) -> RoundGenerator:
    """Create one child per member, which replaces the member unless its cost is higher. All failures tie."""
    cube, size = UnitCube(task), choose_batch_size(task)
    population, fitness = cube.sample_uniform(size), np.full(size, np.inf)
    children = cube.sample_admissible(partial(cube.sample_uniform, size))
    while True:
        feedback = yield children
        cost = np.where(feedback.failed.any(axis=1), -np.inf, costs(feedback))
        population, fitness = np.where((cost <= fitness)[:, None], children, population), np.minimum(cost, fitness)
        children = cube.sample_admissible(partial(_create_children, cube, population, fitness))


def _create_children(cube: UnitCube, population: np.ndarray, fitness: np.ndarray) -> np.ndarray:
    """Cross over a third of the genes with a tournament winner, jitter some, and resample about one."""
    rng, size = cube.rng, len(population)
    tournament = rng.integers(size, size=(size, 3))
    mates = population[tournament[np.arange(size), fitness[tournament].argmin(axis=1)]]
    children = np.where(rng.random(population.shape) < 1 / 3, mates, population)
    children = cube.jitter_points(children, 0.08 * (rng.random(population.shape) < max(0.3, 2 / max(cube.dims, 1))))
    return np.where(rng.random(population.shape) < 1 / (cube.dims + 1), cube.sample_uniform(size), children)
