import numpy as np
import pytest

from falsifier import Choice, Circular, Colour, InputError, Integer, Real, Space, shrink

SPACE = Space(
    x=Real(0, 1, nominal=0),
    y=Real(0, 1, nominal=0),
    z=Real(0, 1, nominal=0),
    lanes=Integer(1, 6, nominal=2),
    heading=Circular(0, 360, unit="deg", nominal=10),
    body=Choice("car", "van"),
    paint=Colour(),
    **{f"idle{index}": Real(0, 3, nominal=1 / 3) for index in range(8)},
)
NOMINAL = SPACE.plain(SPACE.nominal())[0]
START = SPACE.plain(SPACE.sample(1, np.random.default_rng(0)))[0] | {"x": 0.95, "y": 0.9, "z": 0.97, "lanes": 6}


def make_system(margin):
    return lambda scenes: {"time": [0], "m": margin(scenes)[:, None]}


def run_shrink(margin, start=START, space=SPACE, **options):
    return shrink(make_system(margin), space, "m > 0", start, **options)


def test_shrink_finds_thresholds_and_resets_irrelevant_factors():
    def compute_margin(s):
        return np.where(
            (s["x"] >= 0.7) & (s["lanes"] >= 4) & (s["body"] == "van") & (abs(s["heading"] - 250) < 50), -1, 1
        )

    result = run_shrink(compute_margin, START | {"body": "van", "heading": 220})
    changed = {"x": pytest.approx(0.7, abs=0.002), "lanes": 4, "body": "van", "heading": pytest.approx(300, abs=0.5)}
    assert result.scene == NOMINAL | changed and result.changes.keys() == changed.keys()
    assert "lanes rises from 2 to 4" in result.text and "body changes from car to van" in result.text


@pytest.mark.parametrize(("flat", "tolerance"), [(False, 0.01), (True, 0.06)])
def test_shrink_finds_nearest_point_of_oblique_boundary(flat, tolerance):
    def compute_margin(s):
        value = 2.2 - s["x"] - 2 * s["y"] - s["z"]
        return np.where(value > 0, 1, -1) if flat else value

    result = run_shrink(compute_margin)
    assert result.distance == pytest.approx(2.2 / np.sqrt(6) / np.sqrt(15), rel=tolerance)
    assert result.changes.keys() <= {"x", "y", "z"} and result.robustness <= 0


def test_shrink_preserves_rule_constraints_and_blame():
    class System:
        def __call__(self, scenes):
            return {"time": [0], "m": 0.3 - scenes["x"][:, None], "near": 0.05 - scenes["z"][:, None]}

        def references(self):  # only where y is high could the failure have been avoided
            return {"perception": lambda s: {"time": [0], "m": s["y"][:, None] - 0.5, "near": np.ones((s.count, 1))}}

    space = SPACE.where(lambda scenes: scenes["lanes"] >= 3)
    result = shrink(System(), space, {"first": "m > 0", "second": "near > 0"}, START)
    assert (result.broken, result.blame) == ("first", "perception")
    assert result.scene == NOMINAL | {
        "x": pytest.approx(0.3, abs=0.003),
        "y": pytest.approx(0.5, abs=0.003),
        "lanes": 3,
    }


def test_shrink_accepts_passing_and_failing_targets():
    assert run_shrink(lambda s: 0.5 - s["x"], towards={"y": 0.4}).scene == NOMINAL | {"x": 0.5, "y": 0.4}
    assert run_shrink(lambda s: 0.5 - s["x"], towards={"x": 0.6}).text.startswith("Nothing has to change")


def test_shrink_respects_budget_and_preserves_seed():
    start = SPACE.scenes([START], [77])
    result = run_shrink(lambda s: np.where(s.seeds == 77, 0.5 - s["x"], 1), start, budget=40)
    assert result.episodes <= 41 and result.seed == 77 and result.distance < result.distance_before


def test_shrink_rejects_passing_scene():
    with pytest.raises(InputError, match="outcome is passed"):
        run_shrink(lambda scenes: 1 + scenes["x"])


def test_shrink_returns_input_if_all_factors_are_fixed():
    result = run_shrink(lambda s: 0.5 - s["x"], {"x": 0.9}, Space(x=Real(0, 1)).set(x=0.9))
    assert (result.scene, result.changes) == ({"x": 0.9}, {})
