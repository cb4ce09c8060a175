from dataclasses import replace

import numpy as np
import pytest

from falsifier import Analysis, Choice, Circular, Colour, Integer, Real, Space, analyse, falsify, open_run, write_report
from falsifier.analysis.pruning import prune_modes
from falsifier.analysis.rules import Condition, Rule

IRRELEVANT_FACTORS = {f"idle{index}": Real(0, 1) for index in range(9)}
SPACE = Space(
    speed=Real(8, 20, unit="m/s"),
    fog=Real(0, 1),
    lanes=Integer(1, 6),
    azimuth=Circular(0, 360, unit="deg"),
    body=Choice("car", "van", "suv", "bus"),
    paint=Colour(),
    **IRRELEVANT_FACTORS,
)


def run_search(margin, space=SPACE, **options):
    return falsify(lambda scenes: {"time": [0], "m": margin(scenes)[:, None]}, space, "m > 0", **options)


def compute_fog_margin(scenes):
    return np.maximum(0.7 - scenes["fog"], (15 - scenes["speed"]) / 12)


def compute_glare_margin(scenes):
    distance = np.minimum(scenes["azimuth"], 360 - scenes["azimuth"])
    return np.maximum((distance - 40) / 180, np.where(np.isin(scenes["body"], ["van", "bus"]), -1, 0.1))


def compute_darkness_margin(scenes):
    return np.maximum(scenes["paint"] @ [0.299, 0.587, 0.114] - 0.3, (4.5 - scenes["lanes"]) / 6)


def compute_overlap(rule, margin, space=SPACE):
    """Intersection over union, with the true region."""
    scenes = space.sample(40_000, np.random.default_rng(0))
    description, true = rule.holds(scenes), margin(scenes) < 0
    return (description & true).sum() / (description | true).sum()


@pytest.mark.parametrize("search", [None, "random"])
def test_rule_of_broad_region_uses_factor_units(search):
    result = run_search(compute_fog_margin, search=search)
    analysis = analyse(result)
    (mode,) = analysis.modes
    assert mode.rule.factors == ("speed", "fog") and " m/s and fog > 0.7" in str(mode.rule)
    assert compute_overlap(mode.rule, compute_fog_margin) > 0.9 and mode.precision > 0.9
    assert set(mode.members) == {each.id for each in result.counterexamples} and mode.representative in mode.members
    assert analysis.importance["speed"] + analysis.importance["fog"] > 0.9
    assert mode.tried <= analysis.episodes <= 150


def test_analysis_finds_multiple_regions_for_all_factor_types():
    regions = {
        ("speed", "fog"): compute_fog_margin,
        ("azimuth", "body"): compute_glare_margin,
        ("lanes", "paint"): compute_darkness_margin,
    }
    result = run_search(lambda scenes: np.min([each(scenes) for each in regions.values()], axis=0), budget=2000)
    modes = analyse(result).modes
    assert sorted(mode.rule.factors for mode in modes) == sorted(regions)
    assert all(compute_overlap(mode.rule, regions[mode.rule.factors]) > 0.8 for mode in modes)


def test_analysis_finds_small_regions_after_adaptive_search():
    space = Space(**{f"x{index}": Real(0, 1) for index in range(12)})
    planted = {("x0", "x1"): 0.2, ("x2", "x3", "x4"): 0.8, ("x1", "x5"): 0.6, ("x6", "x7", "x8"): 0.35}

    def compute_margin(scenes):
        offsets = (np.abs([scenes[name] - centre for name in names]) for names, centre in planted.items())
        return np.min([each.max(axis=0) / (0.002 ** (1 / len(each)) / 2) - 1 for each in offsets], axis=0)

    modes = analyse(run_search(compute_margin, space, budget=2000)).modes
    assert sorted(mode.rule.factors for mode in modes) == sorted(planted)
    assert np.mean([mode.precision for mode in modes]) > 0.7


def test_precision_is_measured_on_new_samples():
    (mode,) = analyse(
        run_search(lambda s: np.where(s.seeds % 2, compute_fog_margin(s), 1), search="random"), episodes=400
    ).modes
    assert mode.rule.factors == ("speed", "fog") and mode.precision == pytest.approx(0.5, abs=0.1)


def test_random_failures_yield_no_rule():
    result = run_search(lambda scenes: scenes.seeds % 20 - 0.5, search="random")
    analysis = analyse(result)
    assert not analysis.modes and not any(analysis.importance.values())
    assert len(analysis.unexplained) == len(result.counterexamples) > 0


def test_analysis_handles_all_failed_and_all_passed_runs():
    (mode,) = analyse(run_search(lambda scenes: -scenes["fog"], budget=60)).modes
    assert (str(mode.rule), mode.precision) == ("any scene", 1)
    safe = analyse(run_search(lambda scenes: 1 + scenes["fog"], budget=100))
    assert not safe.modes and next(iter(safe.importance)) == "fog"


def test_modes_include_blame_and_diagnosis_and_exclude_unavoidable_failures():
    def build_trace(margin):
        return lambda scenes: {"time": [0], "m": margin(scenes)[:, None]}

    class System:
        def __call__(self, scenes):
            return build_trace(lambda s: np.minimum(compute_fog_margin(s), s["idle0"] - 0.1))(scenes)

        def references(self):
            return {"perception": build_trace(lambda s: s["idle0"] - 0.1)}

        def diagnosing(self):
            kinds = lambda s: [{"kind": k, "text": k} for k in np.where(s["fog"] > 0.95, "missed", "late").tolist()]  # noqa: E731
            return lambda scenes: self(scenes) | {"diagnosis": kinds(scenes)}

    (mode,) = analyse(falsify(System(), SPACE, "m > 0", search="random")).modes
    assert (mode.rule.factors, mode.blame, mode.diagnosis["kind"]) == (("speed", "fog"), "perception", "late")


def test_modes_are_separate_per_spec_rule():
    def simulate_scenes(scenes):
        return {"time": [0], "a": compute_fog_margin(scenes)[:, None], "b": compute_glare_margin(scenes)[:, None]}

    modes = analyse(falsify(simulate_scenes, SPACE, {"first": "a > 0", "second": "b > 0"}, search="random")).modes
    assert [(m.broken, m.rule.factors) for m in modes] == [("first", ("speed", "fog")), ("second", ("azimuth", "body"))]


def test_analysis_is_stored_with_run(tmp_path):
    result = run_search(compute_glare_margin, search="random", budget=500, out=tmp_path)
    assert Analysis.stored(tmp_path) is None
    assert analyse(result) == Analysis.stored(tmp_path)
    assert analyse(open_run(tmp_path)).modes[0].precision is None


def test_rule_samples_are_uniform_and_admissible():
    rule = Rule(
        (Condition("azimuth", 350.0, 30.0, unit="deg"), Condition("lanes", 2, 3), Condition("body", options=("van",)))
    )
    assert str(rule) == "(azimuth > 350 deg or azimuth < 30 deg) and 2 <= lanes <= 3 and body = van"
    scenes = rule.sample_scenes(SPACE.where(lambda s: s["fog"] > 0.5), 400, np.random.default_rng(0))
    assert scenes.count == 400 and rule.holds(scenes).all() and scenes["fog"].min() > 0.5
    assert (scenes["azimuth"] > 180).mean() == pytest.approx(0.25, abs=0.06)


def test_pruning_removes_irrelevant_factor():
    result = run_search(compute_fog_margin, search="random", budget=300)
    (mode,) = analyse(result, episodes=0).modes
    idle = Condition("idle3", high=0.5)
    padded = [replace(mode, rule=Rule((*mode.rule.conditions, idle))), replace(mode, rule=Rule((idle,)))]
    assert prune_modes(padded, result, result.subject, 40, np.random.default_rng(0))[0] == [mode]
    assert prune_modes(padded, result, result.subject, 3, np.random.default_rng(0)) == (padded, 3)


def test_restricted_colour_is_categorical_in_rules_and_reports(tmp_path):
    space = Space(fog=Real(0, 1), paint=Colour()).set(paint="red,blue,white")
    result = run_search(lambda scenes: scenes["paint"][:, 0] - 0.5, space, budget=100, search="random", out=tmp_path)
    assert [(str(mode.rule), mode.precision) for mode in analyse(result).modes] == [("paint = #0000ff", 1)]
    assert "3 of 3" in write_report(tmp_path).read_text()
