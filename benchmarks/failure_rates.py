"""How often each library scenario fails under uniform sampling, with the reference models, and whose fault it is.

.venv/bin/python benchmarks/failure_rates.py [--episodes N] [SCENARIO ...]
"""

import argparse

import numpy as np

from falsifier import Setup
from falsifier.analysis.binomial import ProportionEstimate
from falsifier.runs.episodes import BLAMES
from falsifier.scenarios import LIBRARY


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(LIBRARY))
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Scenario | Scenes | Perception | Sensor | Controller | Unavoidable | Perception failures (95% interval) |")
    print("|---" * 7 + "|")
    for name in arguments.scenarios:
        subject = Setup(name).build()
        scenes = subject.space.sample(arguments.episodes, np.random.default_rng(arguments.seed))
        blames = subject.judge(scenes).blame
        counts = [int((blames == blame).sum()) for blame in BLAMES]
        share = ProportionEstimate.from_counts(counts[0], scenes.count)
        print(f"| `{name}` | {scenes.count:,} | {' | '.join(map(str, counts))} | {share} |", flush=True)


if __name__ == "__main__":
    main()
