"""The order of the blame table, and what follows from the blame that a search seeks."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from typer.testing import CliRunner

from falsifier import InputError, Real, Space, analyse, falsify, open_run, shrink
from falsifier.cli import app
from falsifier.runs import Evaluator
from falsifier.runs.blame import select_counterexamples

SPACE, SPEC = Space(x=Real(0, 1, nominal=0), y=Real(0, 1)), "always (margin > 0)"


def make_threshold_system(threshold):
    return lambda scenes: {"time": [0.0], "margin": threshold - scenes["x"][:, None]}


@dataclass
class LimitedSystem:
    """Fails above x = 0.3. Each better reference copes with 0.15 more."""

    default_blame = "perception"

    def __call__(self, scenes):
        return make_threshold_system(0.3)(scenes)

    def references(self):
        return {"perception": make_threshold_system(0.75), "controller": make_threshold_system(0.9)}

    def get_perception_limits(self):
        return [("sensor", make_threshold_system(0.6)), ("controller", make_threshold_system(0.45))]


def get_expected_blame(x):
    return [None, "perception", "controller", "sensor", "controller", "unavoidable"][
        np.digitize(x, [0.3, 0.45, 0.6, 0.75, 0.9])
    ]


def run_search(**options):
    return falsify(LimitedSystem(), SPACE, SPEC, **{"budget": 300, "alpha": 0.05} | options)


def test_blame_is_first_matching_table_row():
    result = run_search(search="sobol")
    frame = result.to_frame()
    expected = [get_expected_blame(x) for x in frame["x"]]
    assert list(result.history().episodes.blame) == expected
    assert result.blame_counts == {blame: expected.count(blame) for blame in set(expected) - {None}}
    for each in result.counterexamples:
        assert (each.diagnosis or {}).get("kind") == ("no_margin" if 0.45 < each.scene["x"] < 0.6 else None)


def test_exact_reference_decides_before_the_limits():
    class LuckyLimits(LimitedSystem):
        def get_perception_limits(self):
            return [("sensor", make_threshold_system(2))]

    assert Evaluator.from_spec(LuckyLimits(), SPACE, SPEC).judge(SPACE.scenes([{"x": 0.8}])).blame[0] == "controller"


def test_reference_that_breaks_only_a_lesser_rule_avoids_the_failure():
    class TwoRules:
        def __call__(self, scenes):
            return {"time": [0.0], "gap": -np.ones((scenes.count, 1)), "comfort": np.ones((scenes.count, 1))}

        def references(self):
            return {"perception": lambda scenes: self(scenes) | {"gap": [[1.0]], "comfort": [[-1.0]]}}

    subject = Evaluator.from_spec(TwoRules(), SPACE, {"safe": "always (gap > 0)", "smooth": "always (comfort > 0)"})
    assert subject.judge(SPACE.nominal()).blame[0] == "perception"


@pytest.mark.parametrize(("blame", "expected"), [(None, "perception"), ("sensor", "sensor")])
def test_search_prioritises_target_blame(blame, expected):
    result = run_search(blame=blame, alpha=0.01)
    assert result.blame_counts[expected] > result.failed / 2
    blames, target_count = [each.blame for each in result.counterexamples], len(result.target_counterexamples)
    assert set(blames[:target_count]) == {expected} and expected not in blames[target_count:]
    assert len(set(blames)) == 4 and blames[-1] == "unavoidable"
    assert select_counterexamples(result) == list(result.target_counterexamples)
    assert {mode.blame for mode in analyse(result).modes} == {expected}


def test_blame_any_targets_all_avoidable_blames():
    blames = {each.blame for each in run_search(blame="any").target_counterexamples}
    assert blames == {"perception", "sensor", "controller"}


def test_invalid_blame_raises_input_error():
    with pytest.raises(InputError, match="Did you mean 'sensor'"):
        run_search(blame="senser")
    with pytest.raises(InputError, match="No failure of this system can get the blame 'sensor'"):
        falsify(make_threshold_system(0.5), SPACE, SPEC, blame="sensor")


def test_resumed_run_equals_an_uninterrupted_one_and_keeps_its_blame(tmp_path, read_run_content):
    def raise_interrupt(tally):
        if tally.episodes > 100:
            raise KeyboardInterrupt

    run_search(out=tmp_path / "whole")
    assert run_search(out=tmp_path / "split", progress=raise_interrupt).stopped == "interrupted"
    with pytest.raises(InputError, match="blame was perception and is now any"):
        run_search(out=tmp_path / "split", resume=True, blame="any")
    run_search(out=tmp_path / "split", resume=True)
    assert read_run_content(tmp_path / "split") == read_run_content(tmp_path / "whole")
    extended = run_search(out=tmp_path / "split", resume=True, budget=400)
    assert sum(extended.blame_counts.values()) == extended.failed == open_run(tmp_path / "split").failed


def test_shrink_keeps_the_blame():
    shrunk = shrink(LimitedSystem(), SPACE, SPEC, {"x": 0.74})
    assert shrunk.blame == "sensor" and shrunk.scene["x"] == pytest.approx(0.6, abs=0.01)


def test_mode_precision_excludes_error_episodes():
    def simulate_batch(scenes):
        return make_threshold_system(0.5)(scenes) | {"exception": np.where(scenes.seeds % 2, "crashed", None)}

    (mode,) = analyse(falsify(simulate_batch, SPACE, SPEC, budget=600, search="sobol")).modes
    assert mode.precision > 0.95 and mode.undecided > 5


GATE_SCENARIO = """
import numpy as np
from falsifier import Real, Scenario, Space

def system(scenes):
    x = scenes["x"]
    return {"time": [0.0, 1.0], "gap": np.ones((scenes.count, 2))} | %s

scenario = Scenario.of(system, Space(x=Real(0, 1)), %r)
"""


@pytest.mark.parametrize(
    ("extra", "spec", "expected_status"),
    [
        ("{}", "always (gap > 0)", 0),
        ("{'rejected': x > 0.5}", "always (gap > 0)", 0),
        ("{}", "always (gap > 2)", 1),
        ("{'exception': np.where(x > 0.3, 'crashed', None)}", "always (gap > 0)", 1),
        ("{}", "eventually[0:5] (gap > 2)", 1),
        ("{'rejected': x >= 0}", "always (gap > 0)", 1),
    ],
)
def test_gate_passes_only_if_every_episode_was_judged_and_passed(tmp_path, extra, spec, expected_status):
    (tmp_path / "gate.py").write_text(GATE_SCENARIO % (extra, spec))
    arguments = ["run", tmp_path / "gate.py", "--budget=20", "--out", tmp_path / "run", "--fail-on-violation", "--json"]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == expected_status and json.loads(result.stdout)["episodes"] == 20


def test_show_reports_zero_episodes(tmp_path):
    def raise_interrupt(scenes):
        raise KeyboardInterrupt

    falsify(raise_interrupt, SPACE, SPEC, out=tmp_path / "run")
    assert "No episode was played." in CliRunner().invoke(app, ["show", str(tmp_path / "run")]).output
