import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from falsifier import Choice, Circular, Colour, InputError, InputSignal, Integer, Real, Space

MIXED = Space(
    speed=Real(8, 20, unit="m/s", weight=2),
    lanes=Integer(1, 3),
    heading=Circular(-180, 180),
    body=Choice("car", "van", "suv"),
    odd=Choice(0, 2.5, "many"),
    lit=Choice(True, False),
    paint=Colour(),
)
quick = settings(max_examples=25, deadline=None, derandomize=True)


@quick
@given(st.lists(st.floats(0, 1), min_size=MIXED.dims, max_size=MIXED.dims))
def test_scene_round_trips_through_json_and_unit_cube(point):
    scenes = MIXED.decode(np.array([point]))
    stored = MIXED.scenes(json.loads(json.dumps(MIXED.plain(scenes))))
    assert all(np.array_equal(stored[name], scenes[name]) for name in scenes)
    assert MIXED.distance(MIXED.decode(MIXED.encode(scenes)), scenes)[0, 0] < 1e-12


@quick
@given(st.integers(0, 2**31))
def test_mu_is_a_metric_within_0_and_1(seed):
    scenes = MIXED.sample(12, np.random.default_rng(seed))
    mu = MIXED.distance(scenes, scenes)
    assert np.allclose(mu, mu.T) and not mu.diagonal().any() and mu.max() <= 1
    assert (mu[:, None, :] <= mu[:, :, None] + mu[None] + 1e-12).all()


def test_mu_is_the_weighted_root_mean_square():
    a = MIXED.scenes([{"speed": 8, "lanes": 1, "heading": -170, "body": "car", "paint": "black"}])
    b = MIXED.scenes([{"speed": 14, "lanes": 3, "heading": 170, "body": "van", "paint": "red"}])
    squares = 2 * 0.5**2 + 1 + (20 / 180) ** 2 + 1 + 1 / 3
    assert MIXED.distance(a, b)[0, 0] == pytest.approx(np.sqrt(squares / 8))


def test_fixed_factor_is_excluded_from_cube_and_distance():
    space = Space(x=Real(0, 1), y=Real(0, 1)).set(y="0.25")
    scenes = space.decode(np.array([[0.0], [0.5]]))
    assert scenes["y"].tolist() == [0.25, 0.25]
    assert space.distance(scenes, scenes)[0, 1] == 0.5


def test_set_narrows_without_changing_the_original():
    narrow = MIXED.set(speed="16:18", lanes=(2, 3), heading="-10:10", body="van,suv", lit="false")
    scenes = narrow.sample(200, np.random.default_rng(0))
    assert scenes["speed"].min() >= 16 and scenes["speed"].max() <= 18 and abs(scenes["heading"]).max() <= 10
    assert (set(scenes["lanes"]), set(scenes["body"]), set(scenes["lit"])) == ({2, 3}, {"van", "suv"}, {False})
    assert narrow.factors["speed"].nominal == 16 and MIXED.factors["speed"].low == 8


def test_option_matches_in_another_unicode_form_or_case_unless_ambiguous():
    assert Choice("caf\u00e9", "wet").validate_value("Cafe\u0301") == "caf\u00e9"
    with pytest.raises(InputError, match="Unknown option"):
        Choice("mW", "MW").validate_value("mw")


def test_space_round_trips_through_description():
    space = MIXED.set(lanes=2, paint="navy", speed="9:11")
    restored = Space.from_description(json.loads(json.dumps(space.describe())))
    assert (restored.factors, restored.fixed) == (space.factors, space.fixed)


def test_prior_is_truncated_to_range():
    space = Space(
        x=Real(0, 2, prior=stats.norm()), n=Integer(1, 3, prior=stats.poisson(2)), c=Choice(*"abc", prior=(3, 0, 1))
    )
    scenes = space.decode(space.apply_prior(np.random.default_rng(0).random((20_000, 3))))
    assert stats.kstest(scenes["x"], stats.truncnorm(0, 2).cdf).pvalue > 0.01
    assert np.bincount(scenes["n"])[1:] / 20_000 == pytest.approx([0.375, 0.375, 0.25], abs=0.015)
    assert (scenes["c"] == "a").mean() == pytest.approx(0.75, abs=0.015) and "b" not in scenes["c"]


def test_samples_satisfy_constraints():
    scenes = MIXED.where(lambda s: s["speed"] > 5 * s["lanes"]).sample(100, np.random.default_rng(0))
    assert scenes.count == 100 and (scenes["speed"] > 5 * scenes["lanes"]).all()


def test_scenes_are_a_mapping():
    nominal = MIXED.nominal()
    assert "speed" in nominal and nominal.get("fog") is None and nominal["paint"].shape == (1, 3)


def sample_scenes(space):
    return space.sample(2, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Real(2, 2), "is empty"),
        (lambda: Real(0, np.inf), "finite"),
        (lambda: Real(-1e308, 1e308), "too wide"),
        (lambda: Real(0, 1, nominal=2), "outside the range"),
        (lambda: Real(0, 1, prior="normal"), "scipy.stats"),
        (lambda: Integer(0, 1.5), "whole number"),
        (lambda: Choice(["a", "b"]), "one per argument"),
        (lambda: Choice("a", "a"), "twice"),
        (lambda: Choice(1, np.inf), "finite"),
        (lambda: Space(x=(0, 1)), "not a factor"),
        (lambda: Space(x=Colour), "not a factor"),
        (lambda: MIXED.set(sped=9), "Did you mean 'speed'"),
        (lambda: MIXED.set(speed="18:16"), "'speed'.*is empty"),
        (lambda: MIXED.set(speed="fast"), "not a number"),
        (lambda: MIXED.set(body="vna"), "Did you mean 'van'"),
        (lambda: MIXED.nominal()["lane"], "Did you mean 'lanes'"),
        (lambda: sample_scenes(MIXED.where(lambda s: s["speed"])), "one Boolean a scene"),
        (lambda: sample_scenes(MIXED.where(lambda s: 9 < s["speed"] < 10)), "whole batches"),
        (lambda: sample_scenes(Space(x=Real(0, 1)).where(lambda s: s["x"] > 1)), "meets the constraints"),
        (
            lambda: MIXED.measured_by(lambda a, b: 0).distance(sample_scenes(MIXED), sample_scenes(MIXED)),
            "must have shape",
        ),
        (lambda: InputSignal("u", 0, 1, points=0, duration=1), "at least one control point"),
        (lambda: InputSignal("u", 0, 1, points=2, duration=1, interpolation="linaer"), "Did you mean 'linear'"),
    ],
)
def test_invalid_usage_raises_input_error(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


@pytest.mark.parametrize("points", [1, 2, 5])
def test_linear_signal_matches_numpy_interp(points):
    signal, time = InputSignal("u", -1, 1, points=points, duration=10), np.linspace(-1, 11, 49)
    scenes = sample_scenes(Space(**signal.factors))
    knots = np.column_stack(list(scenes.values()))
    assert np.allclose(signal.at(scenes, time), [np.interp(time, np.linspace(0, 10, points), row) for row in knots])
    assert signal.at(scenes, 0.0).tolist() == knots[:, 0].tolist()


def test_constant_signal_switch_tolerates_rounding():
    signal = InputSignal("u", 0, 9, points=3, duration=2.4, interpolation="constant")
    time = np.cumsum([0] + [0.1] * 24)
    assert signal.at({"u_0": 1, "u_1": 2, "u_2": 3}, time).tolist() == [1] * 8 + [2] * 8 + [3] * 9


def test_restricted_colour_decodes_to_rgb():
    space = MIXED.set(paint="red, rgb(0, 0, 255)")
    scenes = space.sample(50, np.random.default_rng(0))
    assert {tuple(entry) for entry in scenes["paint"]} == {(1, 0, 0), (0, 0, 1)}
    stored = Space.from_description(json.loads(json.dumps(space.describe())))
    assert np.array_equal(stored.decode(space.encode(scenes))["paint"], scenes["paint"])
    assert space.set(paint="blue").fixed == MIXED.set(paint="rgb(0, 0, 255)").fixed == {"paint": "#0000ff"}


def test_numeric_option_matches_any_notation():
    space = Space(grip=Choice(0.5, 1.0, 2.0))
    assert space.set(grip="1").fixed == {"grip": 1.0}
    assert space.set(grip="0.50,2").factors["grip"].options == (0.5, 2.0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Choice(*range(100_001)), "at most 100,000 options"),
        (lambda: InputSignal("u", 0, 1, points=10**9, duration=1), "at most 1,000"),
        (lambda: Integer(0, 2**64), "64-bit"),
        (lambda: Real(0, 1, weight="2"), "weight is a number"),
    ],
)
def test_unsupported_space_raises_input_error(make, message):
    with pytest.raises(InputError, match=message):
        make()
