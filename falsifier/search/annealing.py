"""Simulated annealing, with one chain for each episode of a batch."""

from functools import partial

import numpy as np

from falsifier.search.rounds import RoundGenerator, choose_batch_size, costs, in_rounds
from falsifier.search.strategy import Task
from falsifier.search.unit_cube import UnitCube

MAX_COOLING_STEPS = 60  # per cooling schedule, after which the chains restart


@in_rounds
def search_by_annealing(task: Task) -> RoundGenerator:
    """Run Metropolis chains that accept a cost increase d with probability exp(-d / T).

    T falls from 0.3 to 0.003 times the median increase, so it is independent of the spec's units. The step size
    decreases with T.
    """
    cube, chain_count = UnitCube(task), max(choose_batch_size(task) // 2, 8)
    steps = int(np.clip((task.budget or np.inf) / chain_count - 1, 2, MAX_COOLING_STEPS))
    while True:
        points = cube.sample_admissible(partial(cube.sample_uniform, chain_count))
        cost = costs((yield points)).clip(-1e100, 1e100)
        for width, temperature in zip(np.geomspace(0.35, 0.04, steps), np.geomspace(0.3, 0.003, steps), strict=True):
            proposals = cube.sample_admissible(partial(cube.jitter_points, points, width))
            new_cost = costs((yield proposals)).clip(-1e100, 1e100)
            increase = new_cost - cost
            finite = increase[(increase > 0) & (increase < 1e99)]
            accepted = increase <= temperature * (np.median(finite) if len(finite) else 0) * task.rng.exponential(
                size=chain_count
            )
            points, cost = np.where(accepted[:, None], proposals, points), np.where(accepted, new_cost, cost)
