"""How often the 95% interval of `risk` covers a known probability, and how many plain samples it is worth.

    python benchmarks/risk.py [--trials 200] [--budget N] [--method plain] [PROBLEM ...]

"Saving" is the number of plain samples whose Clopper-Pearson interval, at the expected count of failures, is as wide
as the median interval of `risk`, over the episodes that `risk` took. With the default method, the exit status is 1 if
a problem's coverage is below 93%.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats

from falsifier import Choice, Circular, Real, Scenes, Space, risk
from falsifier.analysis.probability import METHODS

MIN_COVERAGE = 0.93


@dataclass(frozen=True)
class Problem:
    space: Space
    margin: Callable[[Scenes], np.ndarray]
    truth: float


def stack_columns(scenes: Scenes, indices: range) -> np.ndarray:
    return np.column_stack([scenes[f"x{index}"] for index in indices])


def make_uniform_space(count: int) -> Space:
    return Space(**{f"x{index}": Real(0, 1) for index in range(count)})


def make_normal_space(count: int) -> Space:
    return Space(**{f"x{index}": Real(-8, 8, prior=stats.norm()) for index in range(count)})


def compute_box_margin(scenes: Scenes, indices: range, centre: float, volume: float) -> np.ndarray:
    """Negative inside a cube of that volume."""
    return np.abs(stack_columns(scenes, indices) - centre).max(axis=1) - volume ** (1 / len(indices)) / 2


def compute_four_box_margin(scenes: Scenes) -> np.ndarray:
    regions = [(range(3), 0.3), (range(3, 6), 0.8), (range(6, 9), 0.55), (range(9, 12), 0.15)]
    return np.min([compute_box_margin(scenes, indices, centre, 2.5e-5) for indices, centre in regions], axis=0)


def compute_unequal_box_margin(scenes: Scenes) -> np.ndarray:
    """Regions of 2, 3 and 4 factors, whose surroundings differ in size."""
    regions = [(range(2), 0.3, 3e-5), (range(2, 5), 0.8, 5e-5), (range(5, 9), 0.4, 2e-5)]
    return np.min([compute_box_margin(scenes, *region) for region in regions], axis=0)


def compute_noisy_margin(scenes: Scenes) -> np.ndarray:
    noise = special.ndtri((scenes.seeds + 0.5) / 2**31)
    return BETA - (0.6 * scenes["x0"] + 0.6 * scenes["x1"] + np.sqrt(0.28) * noise)


BETA = stats.norm.isf(1e-4)
MIXED = Space(x0=Real(0, 1), x1=Real(0, 1), x2=Real(0, 1), weather=Choice("dry", "snow", prior=(9, 1)))
PROBLEMS = {
    "half-space": Problem(
        make_normal_space(10), lambda s: BETA - stack_columns(s, range(10)).sum(axis=1) / np.sqrt(10), 1e-4
    ),
    "one box": Problem(make_uniform_space(15), lambda s: compute_box_margin(s, range(3), 0.7, 1e-4), 1e-4),
    "four tails": Problem(
        make_normal_space(6), lambda s: stats.norm.isf(2.5e-5) - np.abs(stack_columns(s, range(2))).max(axis=1), 1e-4
    ),
    "four boxes": Problem(make_uniform_space(15), compute_four_box_margin, 1e-4),
    "unequal boxes": Problem(make_uniform_space(12), compute_unequal_box_margin, 1e-4),
    "steps": Problem(make_uniform_space(15), lambda s: np.ceil(compute_four_box_margin(s) * 40), 1e-4),
    "plateau": Problem(make_uniform_space(15), lambda s: np.minimum(compute_four_box_margin(s), 0.07), 1e-4),
    "noise": Problem(make_normal_space(4), compute_noisy_margin, 1e-4),
    "constraint": Problem(
        MIXED.where(lambda s: s["x0"] > s["x1"]),
        lambda s: np.maximum(1 - s["x1"] - 0.1, s["x2"] - 0.1) + 0.2 * (s["weather"] == "dry"),
        1e-4,
    ),
    # The margin of `x0 > 1e-4 and 100 * x1 > 0.1`: the likelier failure has the larger scale.
    "mixed scales": Problem(
        make_uniform_space(2), lambda s: np.minimum(s["x0"] - 1e-4, 100 * (s["x1"] - 1e-3)), 1.0999e-3
    ),
    "cliff": Problem(make_uniform_space(2), lambda s: np.where(s["x1"] < 1e-3, -1, s["x0"] - 1e-5), 1.00999e-3),
    "constrained cliff": Problem(
        make_uniform_space(3).where(lambda s: s["x0"] + s["x1"] < 0.2),
        lambda s: np.where(s["x0"] > 0.19, -1, s["x2"] + 0.01),
        2.5e-3,
    ),
    "common": Problem(make_uniform_space(2), lambda s: s["x0"] + s["x1"] - 0.5, 0.125),
    "circular prior": Problem(
        Space(heading=Circular(0, 360, prior=stats.norm(0, 20))), lambda s: 180 - s["heading"], 0.5
    ),
}


def count_plain_samples(width: float, truth: float) -> float:
    """Return how many plain samples give an interval of that `width`, at the expected count of failures."""

    def compute_excess_width(count: float) -> float:
        failed, passed = count * truth, count * (1 - truth)
        return special.betaincinv(failed + 1, passed, 0.975) - special.betaincinv(failed, passed + 1, 0.025) - width

    return optimize.brentq(compute_excess_width, 1, 1e10)


def measure_coverage(problem: Problem, trials: int, budget: int | None, method: str) -> tuple[float, str]:
    """Return the share of intervals that cover the truth, and the cells of the problem's table row."""

    def simulate_scenes(scenes: Scenes) -> dict[str, np.ndarray]:
        return {"time": np.zeros(1), "margin": problem.margin(scenes)[:, None]}

    estimates = [
        risk(simulate_scenes, problem.space, "margin > 0", budget=budget, seed=seed, method=method)
        for seed in range(trials)
    ]
    coverage = sum(estimate.low <= problem.truth <= estimate.high for estimate in estimates) / trials
    mean, episodes = (
        np.mean([estimate.probability for estimate in estimates]),
        np.mean([estimate.episodes for estimate in estimates]),
    )
    width = float(np.median([estimate.high - estimate.low for estimate in estimates]))
    saving = count_plain_samples(width, problem.truth) / episodes
    return coverage, f"{problem.truth:.3g} | {coverage:.1%} | {mean:.3g} | {width:.2g} | {saving:.1f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--budget", type=int)
    parser.add_argument("--method", choices=METHODS, default="plain")
    options = parser.parse_args()
    print("| Problem | Probability | Coverage | Mean estimate | Median width | Saving |\n|---|---|---|---|---|---|")
    undercovered = []
    for name in options.problems:
        coverage, cells = measure_coverage(PROBLEMS[name], options.trials, options.budget, options.method)
        print(f"| {name} | {cells} |", flush=True)
        if coverage < MIN_COVERAGE:
            undercovered.append(name)
    if undercovered and options.method == "plain":
        sys.exit(f"Coverage is below {MIN_COVERAGE:.0%} on: {', '.join(undercovered)}.")


if __name__ == "__main__":
    main()
