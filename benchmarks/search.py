"""Scores searches on synthetic landscapes.

    python benchmarks/search.py regions                  small regions found, and their counterexample counts
    python benchmarks/search.py camera --budget 1000     how many failures of broad regions, and how well they cover
    python benchmarks/search.py cost                     the search's own time; run it on a quiet machine

With `--samplers peers`, run it in the environment of peers/search.txt.
"""

import argparse
import time

import numpy as np
from landscapes import FAMILIES, SPEC, make_camera_landscape, make_region_landscape
from search_peers import PEERS
from search_scores import compute_coverage, format_mean_and_range, get_avoidable_scenes, print_row, run_search

from falsifier import falsify
from falsifier.search import Feedback, Task, make_strategy

MAX_PER_REGION = 20  # counterexamples that count for each region


def score_regions(options: argparse.Namespace) -> None:
    print_row(
        "Family", "Search", "Regions found, %", f"Counterexamples, at most {MAX_PER_REGION} a region", header=True
    )
    totals: dict[str, list[tuple[float, int]]] = {sampler: [] for sampler in options.samplers}
    for family in options.families:
        landscapes = {seed: make_region_landscape(family, seed) for seed in options.seeds}
        for sampler, scores in totals.items():
            for seed, landscape in landscapes.items():
                result = run_search(landscape, landscape.space, SPEC, sampler, budget=options.budget, seed=seed)
                counts = landscape.inside(get_avoidable_scenes(result)).sum(axis=0)
                scores.append((100 * (counts > 0).mean(), np.minimum(counts, MAX_PER_REGION).sum()))
            print_row(family, sampler, *map(format_mean_and_range, zip(*scores[-len(landscapes) :], strict=True)))
    for sampler, scores in totals.items():
        print_row("all", sampler, *map(format_mean_and_range, zip(*scores, strict=True)))


def score_camera(options: argparse.Namespace) -> None:
    print_row("Search", "Counterexamples", "By landscape", "Mean distance to a failure", "By landscape", header=True)
    cases = []
    for seed in options.seeds:
        landscape = make_camera_landscape(seed)
        sample = landscape.space.sample(30_000, np.random.default_rng(seed))
        cases.append((seed, landscape, sample.take(landscape.margin(sample) < 0)))
    print_row("failing, %", "", " ".join(f"{reference.count / 300:.1f}" for *_, reference in cases), "", "")
    for sampler in options.samplers:
        counts, distances = [], []
        for seed, landscape, reference in cases:
            failures = get_avoidable_scenes(
                run_search(landscape, landscape.space, SPEC, sampler, budget=options.budget, seed=seed)
            )
            counts.append(failures.count)
            distances.append(compute_coverage(landscape.space, reference, failures))
        each = " ".join(f"{distance:.3f}" for distance in distances)
        print_row(
            sampler,
            format_mean_and_range(counts),
            " ".join(map(str, counts)),
            format_mean_and_range(distances, 3),
            each,
        )


class _TimedStrategy:
    """A strategy, and the time spent inside it."""

    def __init__(self, name: str) -> None:
        self.name, self.seconds = name, 0.0

    def __call__(self, task: Task) -> "_TimedStrategy":
        self._strategy = make_strategy(self.name, task)
        return self

    def ask(self, limit: int) -> np.ndarray:
        return self._time_call(self._strategy.ask, limit)

    def tell(self, feedback: Feedback) -> None:
        self._time_call(self._strategy.tell, feedback)

    def _time_call(self, method, argument):
        start = time.perf_counter()
        result = method(argument)
        self.seconds += time.perf_counter() - start
        return result


def score_cost(options: argparse.Namespace) -> None:
    print_row("Landscape", "Search", "Episodes", "Own time, ms an episode", header=True)
    makers = {
        "20 factors, small regions": lambda seed: make_region_landscape("noisy", seed, factors=20),
        "50 factors, small regions": lambda seed: make_region_landscape("noisy", seed, factors=50),
        "camera": make_camera_landscape,
    }
    for name, make in makers.items():
        for sampler in options.samplers:
            for budget in (options.budget, 10 * options.budget):
                times = []
                for seed in options.seeds:
                    landscape, timed = make(seed), _TimedStrategy(sampler)
                    result = falsify(landscape, landscape.space, SPEC, search=timed, budget=budget, seed=seed)
                    times.append(1000 * timed.seconds / result.episodes)
                print_row(name, sampler, budget, format_mean_and_range(times, 2))


def main() -> None:
    jobs = {"regions": score_regions, "camera": score_camera, "cost": score_cost}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--samplers", nargs="+", default=["default"], help="ours, a peer's, or `peers` for all those")
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(100, 105)), help="each is a new landscape")
    parser.add_argument("--budget", type=int, default=2000)
    options = parser.parse_args()
    options.samplers = [each for name in options.samplers for each in (PEERS if name == "peers" else [name])]
    jobs[options.job](options)


if __name__ == "__main__":
    main()
