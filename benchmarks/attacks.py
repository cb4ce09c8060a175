"""The white-box attacks beside foolbox, torchattacks and ART, on an ordinary and an adversarially trained MNIST CNN.

    make .peers/attacks/installed && .peers/attacks/bin/python benchmarks/attacks.py

We run with our defaults. Each peer runs at several settings, on the same inputs. Our quality is set against the
best that any setting reaches, and our time against the fastest setting that comes within 2% of that. Times are CPU
seconds on one thread, and include one pass that judges the result, since ours always makes it.
"""

import argparse
import logging
import math
import time
import warnings
from dataclasses import dataclass

import mnist
import torch
from attack_peers import BENCHMARKS, AttackBenchmark

from falsifier.robustness import Box, Label, Misclassified, Problem, solve

TOLERANCE = 0.02


@dataclass(frozen=True)
class Score:
    name: str
    successes: int
    median: float  # of the distance, where that is what is asked for. A failure counts as infinitely far
    seconds: float

    def is_within_tolerance(self, other: "Score") -> bool:
        enough = self.successes >= (1 - TOLERANCE) * other.successes
        return enough and not self.median > (1 + TOLERANCE) * other.median


def measure_time(run, time_limit: float):
    """The result and the least time of up to seven runs, or of fewer once they have taken `get_time_limit` seconds."""
    times = []
    while not times or (len(times) < 7 and sum(times) < time_limit):
        torch.manual_seed(0)
        start = time.process_time()
        result = run()
        times.append(time.process_time() - start)
    return result, min(times)


def score_attack(name: str, benchmark: AttackBenchmark, model, x, labels, attack, time_limit: float) -> Score:
    """`labels` are the ones to reach in a targeted attack, and otherwise the true labels."""

    def check_success(adversarial):
        with torch.no_grad():
            return (model(adversarial).argmax(1) == labels) == benchmark.targeted

    adversarial, seconds = measure_time(lambda: attack(model, x, labels).detach(), time_limit)
    hit, check_seconds = measure_time(lambda: check_success(adversarial), time_limit)
    distance, radius = benchmark.distance.compute_mu(x, adversarial), benchmark.distance.radius
    hit &= ((adversarial >= 0) & (adversarial <= 1)).flatten(1).all(1)
    if radius is not None:
        hit &= distance <= radius * (1 + 1e-4)  # the peers round past the radius
    median = distance.where(hit, math.inf).median().item() if radius is None else math.nan
    return Score(name, int(hit.sum()), median, seconds + (0 if name == "ours" else check_seconds))


def make_falsifier_attack(benchmark: AttackBenchmark):
    def run_attack(model, x, labels):
        target = Label(labels) if benchmark.targeted else Misclassified(labels)
        return solve(Problem(model, x, Box(0, 1), benchmark.distance, target), benchmark.method).x

    return run_attack


def main(benchmarks: dict[str, AttackBenchmark], description: str) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--models", nargs="+", choices=mnist.KINDS, default=mnist.KINDS)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of inputs")
    parser.add_argument("--patience", type=float, default=0.4, help="seconds for which a timing is repeated")
    parser.add_argument("--verbose", action="store_true", help="show every setting of every peer")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    print(f"{'':25}{'':7}{'successes':>12}{'median norm':>18}{'seconds':>17}")
    print(f"{'contest':13}{'model':12}{'inputs':>7}" + "  ours  peer     ours     peer    ours     peer  speed-up")
    for name in options.only:
        benchmark = benchmarks[name]
        for kind in options.models:
            model = mnist.load_trained_model(kind).requires_grad_(
                False
            )  # some peers would compute the weights' gradients
            x, labels = mnist.select_correct_images(model, max(round(benchmark.inputs * options.scale), 2))
            labels = (labels + 1 + torch.arange(len(x)) % 9) % 10 if benchmark.targeted else labels
            configured = benchmark.adapt_to_model(kind)
            attacks = {"ours": make_falsifier_attack(configured), **configured.peers(configured.distance)}
            score, *peers = (
                score_attack(n, configured, model, x, labels, a, options.patience) for n, a in attacks.items()
            )
            max_successes = max(peer.successes for peer in peers)
            successful = [peer for peer in peers if peer.successes >= (1 - TOLERANCE) * max_successes]
            best = min(
                successful, key=lambda peer: peer.median if configured.distance.radius is None else -peer.successes
            )
            fastest = min((peer for peer in peers if peer.is_within_tolerance(best)), key=lambda peer: peer.seconds)
            print(
                f"{name:13}{kind:12}{len(x):7}{score.successes:6}{best.successes:6}{score.median:9.4f}{best.median:9.4f}"
                f"{score.seconds:8.3f}{fastest.seconds:9.3f}{fastest.seconds / score.seconds:9.1f}x  {fastest.name}"
                f"{'' if score.is_within_tolerance(best) else '  WORSE'}".replace("nan", "  -"),
                flush=True,
            )
            for peer in peers if options.verbose else ():
                print(f"    {peer.name:44}{peer.successes:5}{peer.median:9.4f}{peer.seconds:9.3f}")


if __name__ == "__main__":
    main(BENCHMARKS, __doc__)
