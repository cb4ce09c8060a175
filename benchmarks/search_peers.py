"""VerifAI's samplers and pyribs as strategies, so that they run through the same `falsify()` as ours.

They need the environment of peers/search.txt. Each comes in several settings, and a comparison takes the best.
VerifAI's adaptive samplers receive each result before they draw again, which suits them best. Its grid cannot vary more
than three factors within these budgets, and its Bayesian sampler needs GPyOpt, which it does not install.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from falsifier import Choice
from falsifier.search import Feedback, StrategyFactory, Task, costs

MAX_COST = 1e6  # stands for an infinite robustness, or for none


class VerifaiStrategy:
    def __init__(self, kind: str, buckets: int, memory: float, task: Task) -> None:
        from dotmap import DotMap
        from verifai.features import Box, DiscreteBox, Feature, FeatureSpace, Struct
        from verifai.samplers import FeatureSampler

        np.random.seed(task.rng.integers(2**31))  # noqa: NPY002 - VerifAI draws from the global state
        self._options = np.zeros(task.space.dims, int)
        for name, where in task.space.coordinates.items():
            if isinstance(factor := task.space.factors[name], Choice) and kind == "ce":
                self._options[where] = len(factor.options)
        parts = {f"x{i:04}": DiscreteBox([0, int(n) - 1]) if n else Box([0, 1]) for i, n in enumerate(self._options)}
        space = FeatureSpace({"scene": Feature(Struct(parts))})
        counting = DotMap(alpha=memory, thres=0.0, cont=DotMap(buckets=buckets, dist=None), disc=DotMap(dist=None))
        cooling = DotMap(
            T=0.1, decay_rate=0.97, iterations=100, num_epoch=10**6, temp_f=lambda temperature: 0.97 * temperature
        )
        factories: dict[str, Callable] = {
            "halton": lambda: FeatureSampler.haltonSamplerFor(
                space, DotMap(sample_index=int(task.rng.integers(10**6)), bases_skipped=0)
            ),
            "ce": lambda: FeatureSampler.crossEntropySamplerFor(space, counting),
            "mab": lambda: FeatureSampler.multiArmedBanditSamplerFor(space, counting),
            "sa": lambda: FeatureSampler.simulatedAnnealingSamplerFor(space, cooling),
        }
        self._sampler, self._names, self._adaptive = factories[kind](), list(parts), kind != "halton"
        if kind == "sa":  # as shipped it never leaves its first, random step, so we start its chain for it
            (chain,) = self._sampler.domainSampler.samplers
            chain.getVector()
            chain.is_first_sample = False

    def ask(self, limit: int) -> np.ndarray:
        self._drawn = [self._sampler.getSample() for _ in range(1 if self._adaptive else limit)]
        values = np.array([[getattr(sample.scene, name)[0] for name in self._names] for sample, _ in self._drawn])
        return np.where(self._options > 0, (values + 0.5) / np.maximum(self._options, 1), values)

    def tell(self, feedback: Feedback) -> None:
        with np.errstate(over="ignore"):  # in the annealer's acceptance probability
            for (sample, info), cost in zip(self._drawn, _compute_signed_costs(feedback), strict=True):
                self._sampler.update(sample, info, cost)


class PyribsStrategy:
    """Quality diversity, with the scene itself as the measures and less robustness as the objective."""

    def __init__(self, kind: str, cells: int, task: Task) -> None:
        from ribs.archives import CVTArchive, ProximityArchive
        from ribs.emitters import EvolutionStrategyEmitter, IsoLineEmitter
        from ribs.schedulers import Scheduler

        dims, rng = task.space.dims, task.rng
        seeds = iter(rng.integers(2**31, size=10).tolist())
        if kind == "novelty":
            archive = ProximityArchive(
                solution_dim=dims,
                measure_dim=dims,
                k_neighbors=1,
                novelty_threshold=task.alpha * np.sqrt(dims),
                local_competition=True,
                seed=next(seeds),
            )
        else:
            centroids = rng.uniform(0.25, 0.75, (cells, dims))
            archive = CVTArchive(solution_dim=dims, centroids=centroids, ranges=[(0, 1)] * dims, seed=next(seeds))
        if kind == "map-elites":
            starts, box = rng.random((100, dims)), [(0, 1)] * dims
            emitters = [
                IsoLineEmitter(
                    archive, iso_sigma=0.05, initial_solutions=starts, bounds=box, batch_size=32, seed=next(seeds)
                )
            ]
        else:
            ranker = "2imp" if kind == "cma-me" else "obj"
            emitters = [
                EvolutionStrategyEmitter(archive, x0=x0, sigma0=0.2, ranker=ranker, batch_size=12, seed=next(seeds))
                for x0 in rng.uniform(0.2, 0.8, (5, dims))
            ]
        self._scheduler = Scheduler(archive, emitters)

    def ask(self, limit: int) -> np.ndarray:
        self._points = 1 - np.abs(1 - self._scheduler.ask() % 2)  # reflected into the cube
        return self._points[:limit]

    def tell(self, feedback: Feedback) -> None:
        if len(feedback.unit) == len(self._points):  # a batch is cut short only by the end of the budget
            self._scheduler.tell(-_compute_signed_costs(feedback), self._points)


def _compute_signed_costs(feedback: Feedback) -> np.ndarray:
    """Finite robustness that is under zero exactly for the failures."""
    cost = costs(feedback).clip(-MAX_COST, MAX_COST)
    return np.where(feedback.failed.any(axis=1), np.minimum(cost, -1e-12), np.maximum(cost, 0))


PEERS: dict[str, StrategyFactory] = {
    "verifai-halton": partial(VerifaiStrategy, "halton", 5, 0.9),
    "verifai-ce": partial(VerifaiStrategy, "ce", 5, 0.9),  # its default settings, as are the first bandit's
    "verifai-ce-slow": partial(VerifaiStrategy, "ce", 10, 0.97),
    "verifai-ce-coarse": partial(VerifaiStrategy, "ce", 5, 0.985),
    "verifai-bandit": partial(VerifaiStrategy, "mab", 5, 0.9),
    "verifai-bandit-3": partial(VerifaiStrategy, "mab", 3, 0.9),
    "verifai-annealing": partial(VerifaiStrategy, "sa", 5, 0.9),
    "pyribs-map-elites": partial(PyribsStrategy, "map-elites", 100),
    "pyribs-cma-me": partial(PyribsStrategy, "cma-me", 100),
    "pyribs-novelty": partial(PyribsStrategy, "novelty", 0),
}
