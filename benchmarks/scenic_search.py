"""Distinct counterexamples of the default search and of random search, on a Scenic program with a rare failure.

python benchmarks/scenic_search.py [--detector truth] [--seeds 3]
"""

import argparse
from pathlib import Path

from falsifier.loop.system_config import Rig
from falsifier.run_config import Setup

PROGRAM = Path(__file__).parents[1] / "examples/scenic/rare_failure.scenic"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", nargs="?", default=PROGRAM)
    parser.add_argument("--spec", default="always (gap > 1)")
    parser.add_argument("--detector")
    parser.add_argument("--budget", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    setup = Setup(options.program, spec=options.spec, rig=Rig(detector=options.detector))
    totals = {"random": 0, "default": 0}
    for seed in range(options.seeds):
        for search in totals:
            result = setup.run(budget=options.budget, seed=seed, search=search, blame="any")
            avoidable = sum(counterexample.blame != "unavoidable" for counterexample in result.counterexamples)
            totals[search] += avoidable
            print(
                f"seed {seed}, {search}: {avoidable} distinct and avoidable, {len(result.counterexamples)} listed; "
                f"{result.failed} failed, {result.rejected} rejected, {result.seconds:.0f} s",
                flush=True,
            )
    print(f"default {totals['default']}, random {totals['random']}")


if __name__ == "__main__":
    main()
