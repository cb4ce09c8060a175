"""Compares searches on the library's scenarios, at equal episodes. Run it in the environment of peers/search.txt.

    python benchmarks/search_library.py lead-brake --budget 1000 --reference 10000

The reference failures come from a uniform sample with a seed of its own. VerifAI's adaptive samplers need each result
before the next draw, and a camera loop is slow one episode at a time. So all the searches advance together, and
their episodes share batches; no search sees another's.
"""

import argparse

import numpy as np
from search_peers import PEERS
from search_scores import VERIFAI, compute_coverage, format_mean_and_range, print_row

from falsifier import Setup
from falsifier.runs import Evaluator
from falsifier.runs.search_loop import MAX_BATCH, build_feedback
from falsifier.search import Archive, Task, make_strategy
from falsifier.space import SEED_LIMIT

REFERENCE_SEED = 1_000_003


class SearchTrial:
    """One search with one seed, and the distinct avoidable failures that it has found."""

    def __init__(self, evaluator: Evaluator, sampler: str, seed: int, budget: int, alpha: float) -> None:
        rng, self.seeds = np.random.default_rng(seed).spawn(2)
        self.strategy = make_strategy(
            PEERS.get(sampler, sampler), Task(evaluator.space, rng, alpha, budget, len(evaluator.rulebook.names))
        )
        self.space, self.archive, self.remaining, self.failures = (
            evaluator.space,
            Archive(evaluator.space, alpha),
            budget,
            [],
        )

    def ask(self, limit: int = MAX_BATCH // 8) -> tuple[np.ndarray, np.ndarray]:
        self.points = self.strategy.ask(min(self.remaining, limit))
        self.remaining -= len(self.points)
        return self.points, self.seeds.integers(SEED_LIMIT, size=len(self.points))

    def tell(self, episodes) -> None:
        failing = self.points[episodes.sort_by_severity(np.flatnonzero(episodes.avoidable))]
        new = failing[self.archive.admits(self.space.decode(failing))]
        self.archive.add(self.space.decode(new))
        self.failures.append(new)
        self.strategy.tell(build_feedback(self.points, episodes, None))

    def get_scenes(self):
        return self.space.decode(np.vstack(self.failures))


def run_trials(evaluator: Evaluator, trials: list[SearchTrial]) -> None:
    while running := [trial for trial in trials if trial.remaining]:
        points, seeds = zip(*(trial.ask() for trial in running), strict=True)
        episodes = evaluator.judge(evaluator.space.decode(np.vstack(points), np.concatenate(seeds)))
        rows = np.split(np.arange(len(episodes.outcome)), np.cumsum(list(map(len, points)))[:-1])
        for trial, trial_rows in zip(running, rows, strict=True):
            trial.tell(episodes.take_rows(trial_rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="+", help="built-in names, or scenario files")
    parser.add_argument("--samplers", nargs="+", default=["default", "random", *VERIFAI])
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument("--budget", type=int, default=1000)
    parser.add_argument("--reference", type=int, default=10_000, help="episodes of the uniform sample")
    parser.add_argument("--alpha", type=float, default=0.1)
    options = parser.parse_args()

    print_row("Scenario", "Search", "Distinct avoidable counterexamples", "Mean distance to a failure", header=True)
    for name in options.scenarios:
        evaluator = Setup(name).build()
        uniform = SearchTrial(evaluator, "random", REFERENCE_SEED, options.reference, 0)
        trials_by_sampler = {
            sampler: [SearchTrial(evaluator, sampler, seed, options.budget, options.alpha) for seed in options.seeds]
            for sampler in options.samplers
        }
        run_trials(evaluator, [uniform, *(trial for trials in trials_by_sampler.values() for trial in trials)])
        reference = uniform.get_scenes()
        print_row(name, f"reference, {options.reference} uniform episodes", reference.count, "")
        for sampler, trials in trials_by_sampler.items():
            failures = [trial.get_scenes() for trial in trials]
            distances = [compute_coverage(evaluator.space, reference, trial) for trial in failures if reference.count]
            print_row(
                name,
                sampler,
                format_mean_and_range([trial.count for trial in failures]),
                format_mean_and_range(distances, 3) if distances else "none",
            )


if __name__ == "__main__":
    main()
