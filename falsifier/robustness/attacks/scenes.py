"""The last row of Table 1: `falsify`'s search for scenes that break a system's spec (Dreossi et al., 2017)."""

from dataclasses import dataclass

import numpy as np
import torch

from falsifier.robustness.checker import SolveResult
from falsifier.robustness.problem import Problem
from falsifier.runs.run import falsify
from falsifier.runs.store import DirectoryPath
from falsifier.search import StrategyFactory
from falsifier.space import Scenes, Space


@dataclass(frozen=True)
class SceneSearch:
    """Solves a problem over scenes with `falsify`.

    The result has one entry per counterexample: `x` is its scene, `distance` mu to the nearest other one, `value`
    the negated robustness, and `queries` its episode index. `details["result"]` is the result of the run.

    Args:
        strategy: The `search_scenes` argument of `falsify`.
        minutes: The time limit, in minutes.
        stop_at: The number of counterexamples at which to stop.
        out: The directory in which to store the run.
    """

    strategy: str | StrategyFactory | None = None
    minutes: float | None = None
    stop_at: int | None = None
    out: DirectoryPath | None = None

    def refusal(self, problem: Problem) -> str | None:
        return None if problem.over_scenes else "it searches scenes, and the problem is over a model's inputs"

    def search_scenes(self, problem: Problem, seed: int) -> SolveResult:
        result = falsify(
            problem.model,
            problem.admissible,
            problem.target.spec,
            budget=problem.budget,
            minutes=self.minutes,
            stop_at=self.stop_at,
            alpha=problem.distance.alpha,
            seed=seed,
            search=self.strategy,
            out=self.out,
        )
        failures, scenes = result.counterexamples, result.scenes()
        return SolveResult(
            x=scenes,
            success=torch.ones(len(failures), dtype=torch.bool),
            distance=torch.from_numpy(_compute_nearest_distances(problem.admissible, scenes)),
            value=torch.tensor([-failure.robustness for failure in failures], dtype=torch.double),
            queries=torch.tensor([failure.id for failure in failures], dtype=torch.long),
            proved=torch.zeros(len(failures), dtype=torch.bool),
            lower_bound=torch.zeros(len(failures), dtype=torch.double),
            details={"result": result},
        )


def _compute_nearest_distances(space: Space, scenes: Scenes) -> np.ndarray:
    nearest = np.empty(scenes.count)
    for start in range(0, scenes.count, 256):
        part = slice(start, start + 256)
        distances = np.array(space.distance(scenes.take(part), scenes))
        np.fill_diagonal(distances[:, start:], np.inf)
        nearest[part] = distances.min(1)
    return nearest
