import pickle

import numpy as np
import pytest

from falsifier.errors import InputError
from falsifier.monitors import as_rulebook, online_monitor, parse, plot

NAN = np.nan
RESPONSE = "always (brake > 0 implies eventually[0:2] speed < 1)"
BRAKING = {"time": np.arange(5.0), "brake": np.array([0, 4, 0, 0, 0.0]), "speed": np.array([9, 8, 5, 3, 0.0])}


def test_rules_preserve_order_and_local_definitions():
    rulebook = as_rulebook({"no crash": "const k = 0; G x > k // hard", "calm": parse("k = 3\nG y < k")})
    trace = {"time": [0, 1], "x": [[1, 2], [1, -1]], "y": [[5, 0], [0, 0]]}
    from_file = as_rulebook("const k = 3\nrule `no crash`: G x > 0\nrule calm: G y < k")
    for entry in (rulebook, as_rulebook(rulebook.text), pickle.loads(pickle.dumps(rulebook)), from_file):
        assert (entry.names, entry.signals) == (("no crash", "calm"), {"x", "y"})
        assert entry.check(trace).robustness.tolist() == [[1, -2], [-1, 3]]
        assert entry.check(trace).failed.tolist() == [[False, True], [True, False]]


def test_extracted_rule_is_reusable_in_another_rulebook():
    for text in ("const k = 3\nrule a: G x > 0\nrule b { m = k\n G y < m }", "k = 3; a = G x > 0; b = G y < k"):
        rulebook = as_rulebook(as_rulebook({"calm": as_rulebook(text).rules["b"]}).text)
        assert rulebook.names == ("calm",)
        assert rulebook.check({"time": [0], "y": [1]}).robustness.item() == 2


def test_no_named_formula_is_dropped_silently():
    text = "near = x < 1\nsafe = G not near\ncalm = G y < 3"
    assert as_rulebook(text).names == ("safe", "calm")
    with pytest.raises(InputError, match="safe, calm"):
        parse(text)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [({}, "at least one"), (3, "not int"), ({1: "x > 0"}, "name"), ({"a": "x >"}, "Rule 'a'.*column 4"),
     ({"a": {"b": "x > 0", "c": "x > 1"}}, "several rules")],
)  # fmt: skip
def test_invalid_rulebook_raises_input_error(spec, cause):
    with pytest.raises(InputError, match=cause):
        as_rulebook(spec)


def test_invalid_episode_does_not_affect_batch():
    trace = {
        "time": np.array([[0, 0.5, 1]] * 5 + [[0, 2, 1]]),
        "x": np.array([[1, 1, 1], [1, NAN, 1], [-1, 1, NAN], [1, 1, 0], [1, 1, 1], [1, 1, 1]]),
        "length": [3, 3, 2, 3, 0, 3],
        "unused": np.full((6, 3), NAN),
        "diagnosis": [None] * 6,
    }
    verdicts = as_rulebook("always (x > 0 and once[0:1] x / x > 0)").check(trace)
    assert verdicts.errors == {
        1: "Signal 'x' is NaN at time 0.5 s.",
        3: "The arithmetic in 'x / x > 0' gives NaN at time 1 s.",
        4: "The trace is empty: it has no samples.",
        5: "Time runs backwards at sample 2: 1 s follows 2 s. It must increase.",
    }
    np.testing.assert_array_equal(verdicts.robustness[:, 0], [1, NAN, -1, NAN, NAN, NAN])
    assert verdicts.failed[:, 0].tolist() == [False, False, True, False, False, False]
    assert not verdicts.inconclusive.any()


@pytest.mark.parametrize(
    ("trace", "cause"),
    [
        ({"time": [0, 1], "gaps": [1, 1]}, "Unknown signal 'gap'. Did you mean 'gaps'"),
        ({"gap": [1, 1]}, "no 'time'"),
        ({"time": [], "gap": []}, "empty"),
        ({"time": [0, 1], "gap": [1, NAN]}, "'gap' is NaN at time 1 s"),
        ({"time": [0, 1], "gap": np.ma.array([1, 1], mask=[0, 1])}, "'gap' is NaN at time 1 s"),
        ({"time": [0, 1], "gap": [[1, 1], [NAN, 1]]}, "Episode 1: Signal 'gap' is NaN at time 0 s"),
        ({"time": [1, 0], "gap": [[1, 1], [1, 1]]}, "runs backwards"),
        ({"time": [1, 1], "gap": [1, 1]}, "stands still"),
        ({"time": [0, NAN], "gap": [1, 1]}, "Time is nan"),
        ({"time": [0, 1], "gap": [1, 1, 1]}, r"shape \(3,\)"),
        ({"time": [0, 1], "gap": ["a", "b"]}, "not an array of numbers"),
        ({"time": [0, 1], "gap": [[1, 1]], "length": [3]}, "'length'"),
        ([1, 2], "not list"),
    ],
)
def test_invalid_trace_raises_input_error(trace, cause):
    with pytest.raises(InputError, match=cause):
        parse("always gap > 0").robustness(trace)


def test_boolean_signal_rejects_other_values():
    with pytest.raises(InputError, match="'x' is used as a Boolean, but is neither 0 nor 1 at time 1 s"):
        parse("always x").robustness({"time": [0, 1], "x": [1, -3]})


@pytest.mark.parametrize(
    "formula", ["initially x > 0", "initially not b", "G (x > 0 U[0.5:2] next x == 1)", "H[0:1] -x < 0"]
)
def test_input_arrays_are_not_modified(formula):
    trace = {"time": np.arange(4.0), "x": np.ones((2, 4)), "b": np.ones((2, 4)), "length": np.array([4, 2])}
    for values in trace.values():
        values.flags.writeable = False
    assert not np.shares_memory(parse(formula.removeprefix("initially")).signal(trace), trace["x"])
    assert as_rulebook(formula).check(trace).errors == {}


def test_rulebook_accepts_empty_batch():
    verdicts = as_rulebook("G F[0:1] x > 0").check({"time": [0, 1], "x": np.empty((0, 2))})
    assert verdicts.robustness.shape == (0, 1)


def test_function_rule_receives_unpadded_copies():
    def compute_clearance(trace):
        x = trace["x"]
        x -= 2
        return x.min(axis=1)

    trace = {"time": [0, 1, 2], "x": np.array([[5, 3, NAN], [4, 1, 9], [NAN, 3, 3]]), "length": [2, 3, 3]}
    rulebook = as_rulebook({"function": compute_clearance, "formula": "G x >= 2", "test": lambda t: t["x"][:, 0] > 4})
    verdicts = rulebook.check(trace)
    assert verdicts.robustness[:2].tolist() == [[1, 1, np.inf], [-1, -1, -np.inf]]
    assert (
        verdicts.errors == as_rulebook(compute_clearance).check(trace).errors == {2: "Signal 'x' is NaN at time 0 s."}
    )
    assert (rulebook.text, as_rulebook(compute_clearance).names) == (None, ("compute_clearance",))
    assert rulebook.explain({"time": [0], "x": [1]}).startswith("function: Failed with robustness -1")


def test_function_rule_exception_affects_one_episode():
    def evaluate_or_raise(trace):
        if (trace["x"] == 3).any():
            raise ValueError("three")
        return trace["x"][:, 0]

    trace = {"time": [0], "x": np.arange(6.0)[:, None]}
    verdicts = as_rulebook(evaluate_or_raise).check(trace)
    assert verdicts.errors == {3: "The spec function raised ValueError('three')."}
    assert np.nansum(verdicts.robustness) == 12
    with pytest.raises(InputError, match="one number for each episode"):
        as_rulebook(lambda trace: trace["x"].min()).check(trace)


def test_explanation_reports_predicate_time_and_trigger():
    explanation = parse(RESPONSE).explain(BRAKING)
    assert (explanation.outcome, explanation.robustness) == ("failed", -2)
    assert (explanation.predicate, explanation.time, explanation.values) == ("speed < 1", 3, {"speed": 3})
    assert str(explanation) == (
        "Failed with robustness -2: 'speed < 1' is false at 3 s (speed = 3, the best from 1 s to 3 s), "
        "and 'brake > 0' is true at 1 s (brake = 4)."
    )
    cut = str(parse(RESPONSE).explain({name: values[:3] for name, values in BRAKING.items()}))
    assert "the trace ends at 2 s, before 'eventually[0:2] speed < 1' at 1 s is decided" in cut


def test_plot_titles_are_plain_text(tmp_path):
    figure = plot("always (`$x^$` > 1 or ok)", {"time": [0, 1], "$x^$": [3, 0], "ok": [0, 1]}, tmp_path / "why.png")
    panels = {axes.get_title("left"): axes.lines[0].get_ydata().tolist() for axes in figure.axes}
    assert panels["$x^$"] == [3, 0]
    assert panels["`$x^$` > 1"] == [2, -1]
    assert "always (`$x^$` > 1 or ok)" in panels
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")


def find_stop_step(spec, x):
    """The sample at which one episode with a step of 1 s may stop, or None."""
    online = as_rulebook(spec).watch(1)
    return next((i for i, value in enumerate(x) if online.update(i, {"x": np.array([value])}, np.array([0]))[0]), None)


DIP = [3, 1, -1, -2, -4, -3, -3, -2, 0, 1, 2, 3, 3, 3, 3]


@pytest.mark.parametrize(
    ("spec", "x", "step"),
    [
        ("always x > 0", DIP, 7),  # Three steps after the deepest point, not at the first violation.
        ("always x > 0 and always x < 9", DIP, 7),
        ("always x > 0", [1, 0, 0, 0, 0, 0], 4),
        ("always x >= 0", [1, 0, 0, 0, 0, 0], None),
        ("always not x", [0, 0, 1, 0], 2),
        ("eventually x", [0, 0, 1, 0], 2),
        ("always x > -9", DIP, None),
        ("eventually x > 0", DIP, None),  # Passed, but the robustness could still rise.
        ("always[0:5] x > -9", DIP, 5),
        ({"a": "always x > 0", "b": "always x > -9"}, DIP, None),
        ({"a": "always x > 0", "b": lambda trace: trace["x"][:, 0]}, DIP, None),
        ("always eventually[0:2] x > 0", [1, 1, NAN, 1], 2),
    ],
)
def test_online_monitor_stops_at_expected_step(spec, x, step):
    assert find_stop_step(spec, x) == step


def test_online_monitor_cost_is_linear_in_steps(monkeypatch):
    samples, original = [], online_monitor.evaluate_first_sample
    monkeypatch.setattr(
        online_monitor, "evaluate_first_sample", lambda *args: samples.append(args[1].shape[1]) or original(*args)
    )
    assert find_stop_step("always (x > 0 implies eventually[0:2] x > 0)", np.ones(3000)) is None
    assert sum(samples) < 10 * 3000
