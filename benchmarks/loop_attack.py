"""How many failures of the reference detector, under a pixel attack on every frame, become failures of the system.

    .venv/bin/python benchmarks/loop_attack.py

Only episodes that pass without the attack are counted. The radius is Linf, in levels out of 255.
"""

import argparse
import time

import torch

from falsifier.robustness.in_loop import attack_loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scenarios", nargs="+", default=["stopped-car", "pedestrian-crossing"])
    parser.add_argument("--radii", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--steps", type=int, default=5, help="of PGD, on each frame")
    options = parser.parse_args()
    torch.set_num_threads(1)

    print(f"{'scenario':22}radius  episodes  frames  missed  episodes with a miss  that break the spec  CPU seconds")
    for scenario in options.scenarios:
        for radius in options.radii:
            start = time.process_time()
            result = attack_loop(scenario, radius, episodes=options.episodes, steps=options.steps, device="cpu")
            safe = result.clean.passed
            frames, misses = result.frames[safe].sum(), result.misses[safe].sum()
            print(
                f"{scenario:22}{radius:6}{safe.sum():10}{frames:8}{misses / max(frames, 1):8.0%}"
                f"{result.model_failures.sum():22}{result.system_failures.sum():21}{time.process_time() - start:13.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
