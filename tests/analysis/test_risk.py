import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

from falsifier import InputError, Real, Space, SystemUnderTestError, risk
from falsifier.cli import app

SPACE = Space(**{name: Real(0, 1) for name in "abcdef"})
each_method = pytest.mark.parametrize("method", ["plain", "subset"])


def estimate_probability(margin, space=SPACE, **options):
    return risk(lambda scenes: {"time": [0], "m": margin(scenes)[:, None]}, space, "m > 0", **options)


def compute_two_squares_margin(scenes):
    """Together they take 1e-4 of the space."""
    offsets = (np.maximum(abs(scenes[x] - at), abs(scenes[y] - at)) for x, y, at in (("a", "b", 0.3), ("c", "d", 0.8)))
    return np.minimum(*offsets) - np.sqrt(5e-5) / 2


@pytest.mark.parametrize(
    "margin", [compute_two_squares_margin, lambda s: np.minimum(np.ceil(compute_two_squares_margin(s) * 100), 6)]
)
def test_subset_simulation_covers_rare_failures_with_a_tenth_of_plain_samplings_episodes(margin):
    actual = [estimate_probability(margin, budget=10_000, seed=seed, method="subset") for seed in range(30)]
    assert sum(each.low <= 1e-4 <= each.high for each in actual) >= 27
    assert np.mean([each.probability for each in actual]) == pytest.approx(1e-4, rel=0.12)
    plain = stats.binomtest(10, 100_000).proportion_ci()
    assert np.median([each.high / each.low for each in actual]) < plain.high / plain.low
    assert max(each.episodes for each in actual) <= 10_000


@pytest.mark.parametrize(
    ("margin", "probability"),
    [
        (lambda s: np.minimum(s["a"] - 1e-4, 100 * (s["b"] - 1e-3)), 1.1e-3),
        (lambda s: np.where(s["b"] < 1e-3, -1, s["a"] - 1e-5), 1.01e-3),
    ],
    ids=["mixed scales", "cliff"],
)
def test_default_interval_covers_failures_that_robustness_does_not_indicate(margin, probability):
    actual = [estimate_probability(margin, seed=seed) for seed in range(200)]
    assert sum(each.low <= probability <= each.high for each in actual) >= 186


@pytest.mark.parametrize("budget", [100, 2000])
def test_default_bound_equals_that_of_plain_sampling(budget):
    actual = estimate_probability(lambda scenes: 1 + scenes["a"], budget=budget)
    assert (actual.episodes, actual.high) == (budget, pytest.approx(1 - 0.025 ** (1 / budget)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 10**10}, "at most 100,000,000"),
        ({"budget": 10**400}, "at most 100,000,000"),
        ({"budget": 10**7, "method": "subset"}, "at most 8,333,333"),
        ({"method": "subsets"}, "Did you mean 'subset'"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        estimate_probability(compute_two_squares_margin, **options)


def test_command_validates_budget_before_loading_scenario():
    result = CliRunner().invoke(app, ["risk", "absent.py", "--budget", "10000000000"])
    assert result.exit_code == 2 and "budget must be at most" in result.stderr


@each_method
def test_command_states_the_assumption_of_subset_simulation(method, tmp_path):
    (tmp_path / "linear.py").write_text(
        "from falsifier import Real, Scenario, Space\n"
        "scenario = Scenario.of(lambda s: {'time': [0], 'm': s['a'][:, None]}, Space(a=Real(0, 1)), 'm > 0.001')\n"
    )
    result = CliRunner().invoke(app, ["risk", str(tmp_path / "linear.py"), "--method", method])
    assert result.exit_code == 0 and ("assumes" in result.stdout) == (method == "subset")


def test_default_budget_depends_on_the_method():
    actual = [estimate_probability(lambda scenes: scenes["a"] - 0.2, method=method) for method in ("plain", "subset")]
    assert [each.episodes for each in actual] == [2000, 10_000]


@each_method
def test_failed_preflight_stops_the_estimate(method):
    class BlindSystem:
        def __call__(self, scenes):
            return {"time": [0], "m": np.ones((scenes.count, 1))}

        def preflight(self, space):
            raise InputError("The model detects nothing.")

    with pytest.raises(InputError, match="detects nothing"):
        risk(BlindSystem(), SPACE, "m > 0", method=method)


@each_method
def test_common_failures_get_the_exact_binomial_interval(method):
    actual = estimate_probability(lambda scenes: scenes["a"] - 0.2, budget=2000, method=method)
    assert (actual.levels, actual.episodes) == (1, 2000)
    assert (actual.low, actual.high) == pytest.approx(tuple(stats.binomtest(actual.failed, 2000).proportion_ci()))


def test_priors_and_constraints_set_the_probability():
    space = Space(x=Real(-8, 8, prior=stats.norm())).where(lambda scenes: scenes["x"] > 0)
    actual = estimate_probability(lambda scenes: 3.5 - scenes["x"], space, budget=10_000, method="subset")
    assert actual.low < 2 * stats.norm.sf(3.5) < actual.high < 3 * actual.low


def test_zero_failures_yield_upper_bound():
    flat = estimate_probability(lambda scenes: np.ones(scenes.count), budget=1000, method="subset")
    assert (flat.probability, flat.low, flat.high) == (0, 0, pytest.approx(1 - 0.025 ** (1 / 1000)))
    sloped = estimate_probability(lambda scenes: 1 + scenes["a"], budget=1000, method="subset")
    assert sloped.probability == 0 and flat.high < sloped.high == sloped.plain_high < 0.02


@each_method
def test_upper_bound_includes_errors_and_inconclusive_episodes(method):
    actual = estimate_probability(lambda scenes: np.where(scenes["a"] < 0.3, np.nan, 1), method=method)
    assert (
        actual.probability == 0 and actual.undecided == pytest.approx(0.3, abs=0.04) and actual.high > actual.undecided
    )
    assert risk(lambda s: {"time": [0], "m": s["a"][:, None]}, SPACE, "always[0:5] m > -1", budget=50).high == 1


def test_probability_excludes_rejected_scenes():
    actual = risk(lambda s: {"time": [0], "m": s["a"][:, None] - 0.2, "rejected": s["a"] > 0.5}, SPACE, "m > 0")
    assert actual.low < 0.4 < actual.high


def test_subset_simulation_normalises_rule_scales():
    def simulate_scenes(scenes):
        return {"time": [0], "small": 1e-6 * (1 + scenes["b"][:, None]), "large": 1e3 * (scenes["a"][:, None] - 1e-4)}

    actual = risk(simulate_scenes, SPACE, {"one": "small > 0", "two": "large > 0"}, budget=10_000, method="subset")
    assert 0 < actual.low < 1e-4 < actual.high


@pytest.mark.parametrize("budget", [1, 2, 50, 150])
@each_method
def test_small_budget_yields_wide_interval(budget, method):
    actual = estimate_probability(compute_two_squares_margin, budget=budget, method=method)
    assert actual.episodes <= budget and actual.high > 1e-4


@each_method
def test_risk_raises_without_valid_episodes(method):
    with pytest.raises(SystemUnderTestError, match="ZeroDivisionError"):
        estimate_probability(lambda scenes: 1 / 0, method=method)
    with pytest.raises(InputError, match="constraints"):
        estimate_probability(
            compute_two_squares_margin, SPACE.where(lambda scenes: scenes["a"] > 1), budget=10, method=method
        )
    with pytest.raises(InputError, match="rejected every scene"):
        risk(lambda s: {"time": [0], "m": s["a"][:, None], "rejected": s["a"] > -1}, SPACE, "m > 0", method=method)
