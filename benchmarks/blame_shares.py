"""The blames of the failures that the default search finds with the reference models.

python benchmarks/blame_shares.py [--budget N] [SCENARIO ...]
"""

import argparse

from falsifier import Setup
from falsifier.runs.episodes import BLAMES, PERCEPTION
from falsifier.scenarios import LIBRARY


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(LIBRARY))
    parser.add_argument("--budget", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(
        "| Scenario | Perception | Sensor | Controller | Unavoidable | Share of failures | Share of counterexamples |"
    )
    print("|---" * 7 + "|")
    for name in arguments.scenarios:
        result = Setup(name).run(budget=arguments.budget, seed=arguments.seed, workers=1)
        counts = " | ".join(str(result.blame_counts.get(blame, 0)) for blame in BLAMES)
        of_failures = result.blame_counts.get(PERCEPTION, 0) / max(result.failed, 1)
        of_listed = len(result.target_counterexamples) / max(result.found, 1)
        print(f"| `{name}` | {counts} | {of_failures:.0%} | {of_listed:.0%} |", flush=True)


if __name__ == "__main__":
    main()
