"""The default search on small landscapes whose regions are known."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from falsifier import Choice, Circular, Integer, Real, Space, falsify
from falsifier.search import Archive, Feedback, Task, make_strategy
from falsifier.search.basin_norm import fit_basin_norm

SPACE = Space(**{f"x{i}": Real(0, 1) for i in range(9)}, n=Integer(1, 9), turn=Circular(0, 1), kind=Choice(*"abc"))


def compute_radii(scenes):
    """(B, 3): under 1 inside a ball, a box that needs an option, and a region across the seam of a circle."""
    ball = np.sqrt((scenes["x0"] - 0.3) ** 2 + (scenes["x1"] - 0.7) ** 2 + (scenes["x2"] - 0.5) ** 2) / 0.06
    box = np.maximum(np.abs(scenes["x3"] - 0.8), np.abs(scenes["x4"] - 0.2)) / 0.03 + 1.5 * (scenes["kind"] != "b")
    seam = np.hypot(np.minimum(scenes["turn"], 1 - scenes["turn"]), scenes["x5"] - 0.4) / 0.022
    return np.column_stack([ball, box, seam])


def compute_cone_margin(scenes):
    return np.minimum(compute_radii(scenes).min(axis=1), 4) - 1


def run_search(margin, space=SPACE, **settings):
    return falsify(lambda scenes: {"time": [0], "y": margin(scenes)[:, None]}, space, "y > 0", **settings)


def sample_noise(scenes):
    return np.array([np.random.default_rng(seed).normal() for seed in scenes.seeds])


VARIANTS = {
    "plain": compute_cone_margin,
    "steps": lambda scenes: np.floor(compute_cone_margin(scenes) * 2) + 0.5,
    "noise": lambda scenes: compute_cone_margin(scenes) + 0.1 * sample_noise(scenes),
    "infinite": lambda scenes: np.where(compute_cone_margin(scenes) < 3, compute_cone_margin(scenes), np.inf),
    "tiny units": lambda scenes: 1e-12 * compute_cone_margin(scenes),
    "misleading trend": lambda scenes: compute_cone_margin(scenes) * (1 + 0.3 * scenes["x7"] + 0.3 * scenes["x8"]),
    "decoy": lambda scenes: np.minimum(
        compute_cone_margin(scenes), 0.2 + 9 * np.hypot(scenes["x6"] - 0.5, scenes["x7"] - 0.5)
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_search_finds_and_samples_every_small_region(variant):
    result = run_search(VARIANTS[variant], budget=1600)
    assert ((compute_radii(result.scenes()) < 1).sum(axis=0) >= 15).all()


def test_search_finds_region_among_fifty_factors():
    space = Space(**SPACE.factors, **{f"idle{i}": Real(0, 1) for i in range(38)})
    assert (compute_radii(run_search(compute_cone_margin, space, budget=600).scenes())[:, 0] < 1).sum() >= 20


def test_search_follows_linear_trend_to_corner():
    space = Space(**{f"x{i}": Real(0, 1) for i in range(20)})
    assert run_search(lambda scenes: 18.5 - sum(scenes.values()), space, budget=1500, stop_at=1).counterexamples


def test_search_falsifies_rule_with_higher_robustness():
    def simulate_scenes(scenes):
        return {"time": [0], "easy": scenes["x8"][:, None] - 0.2, "hard": 100 * (compute_radii(scenes)[:, :1] - 1)}

    result = falsify(simulate_scenes, SPACE, {"easy": "easy > 0", "hard": "hard > 0"}, budget=700)
    assert sum("hard" in failures.broken for failures in result.counterexamples) >= 15


def test_search_covers_broad_region():
    def compute_margin(scenes):
        return np.where((scenes["x0"] > 0.8) & (scenes["x1"] > 0.85), -1, 5 - scenes["x2"] + 0.2 * sample_noise(scenes))

    sample = SPACE.sample(8000, np.random.default_rng(1))
    reference = sample.take(compute_margin(sample) < 0)

    def score_search(search):
        archive = Archive(SPACE, 0)
        archive.add(run_search(compute_margin, budget=600, search=search).scenes())
        return len(archive), archive.compute_nearest_distances(reference).mean()

    (count, distance), (_, random_baseline) = score_search("default"), score_search("random")
    assert count > 300
    assert distance < 0.75 * random_baseline


def test_search_avoids_duplicates_under_custom_distance():
    space = SPACE.measured_by(lambda a, b: np.abs(np.subtract.outer(a["x8"], b["x8"])))
    result = run_search(lambda scenes: compute_radii(scenes)[:, 0] - 1, space, budget=600)
    assert len(result.counterexamples) >= 6
    assert result.failed < 60


def test_search_is_independent_of_thread_count():
    def search_with_threads(threads):
        with threadpool_limits(threads):
            return [failures.scene for failures in run_search(compute_cone_margin, budget=400).counterexamples]

    assert search_with_threads(1) == search_with_threads(2) != []


@pytest.mark.parametrize(
    ("budget", "wanted", "size"), [(2000, None, 40), (None, None, 40), (100, None, 12), (2000, 1, 16)]
)
def test_batch_size_scales_with_budget(budget, wanted, size):
    strategy = make_strategy(None, Task(SPACE, np.random.default_rng(0), 0.1, budget, wanted=wanted))
    for _ in range(3):
        unit = strategy.ask(1000)
        assert len(unit) == size
        strategy.tell(Feedback(unit, np.ones((size, 1)), np.zeros((size, 1), bool)))


def test_fully_fixed_space_yields_one_counterexample():
    space = Space(x=Real(0, 1)).set(x=0.5)
    assert len(run_search(lambda scenes: -scenes["x"], space, budget=100).counterexamples) == 1


def test_basin_norm_fits_rotated_ellipse():
    offsets = np.random.default_rng(0).uniform(-0.4, 0.4, (400, 2))
    true = np.linalg.norm((offsets - 0.02) @ [[5, 2.5], [2.5, 5]], axis=1)
    shape = fit_basin_norm(offsets, np.minimum(true - 1, 0), np.zeros(400), radius=0.2)
    assert np.abs(shape.compute_radii(offsets) - true)[true < 1].max() < 0.1


@pytest.mark.slow
def test_long_run_continues_to_find_counterexamples():
    result = run_search(compute_cone_margin, budget=20_000)
    assert ((compute_radii(result.scenes()) < 1).sum(axis=0) >= 500).all()
