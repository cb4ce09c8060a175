"""Simulations to the first counterexample of each Chasing Cars requirement.

Every episode of the batch that holds the first failure is counted, and so is the replay that confirms it.
"""

import argparse
from pathlib import Path

from search_scores import format_mean_and_range, print_row, run_search

from falsifier import Rig
from falsifier.plugins import load_module

PUBLISHED = {"CC1": "396", "CC2": "76", "CC3": "122", "CC4": "1257, in 4 runs of 10"}  # FalCAuN, ARCH-COMP 2024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--specs", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--samplers", nargs="+", default=["default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(100, 110)))
    parser.add_argument("--budget", type=int, default=3000)
    parser.add_argument("--points", type=int, default=3, help="control points of each input")
    parser.add_argument("--interpolation", choices=["constant", "linear"], default="constant")
    options = parser.parse_args()

    cars = load_module(str(Path(__file__).parents[1] / "examples" / "chasing_cars.py"))
    scenario = cars.chasing_cars(options.points, options.interpolation)
    system = scenario.build(Rig())
    print_row("Spec", "Search", "Falsified", "Simulations", "FalCAuN's mean", header=True)
    for name in options.specs:
        for sampler in options.samplers:
            results = [
                run_search(
                    system, scenario.space, cars.SPECS[name], sampler, budget=options.budget, stop_at=1, seed=seed
                )
                for seed in options.seeds
            ]
            episode_counts = [result.episodes + result.replays for result in results if result.counterexamples]
            print_row(
                name,
                sampler,
                f"{len(episode_counts)} of {len(results)}",
                format_mean_and_range(episode_counts) if episode_counts else "",
                PUBLISHED[name],
            )


if __name__ == "__main__":
    main()
