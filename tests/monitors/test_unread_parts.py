"""No part of a spec is left out of a verdict silently."""

import pickle
import re

import numpy as np
import pytest

from falsifier.errors import InputError
from falsifier.monitors import as_rulebook, parse

TRACE = {"time": [0, 1, 2], "gap": [10, 1, 10], "speed": [5, 50, 5], "hit": [0, 1, 0]}


@pytest.mark.parametrize(
    "text",
    [
        "safe = always (gap > 2)\nrule slow: always (speed < 100)",
        "safe = always (gap > 2)\nalways (speed < 100)",
        "safe = always (gap > 2)\nout = always (speed < 100)",
        "output float slow\nsafe = always (gap > 2)\nslow = always (speed < 100)",
        "rule slow { safe = always (gap > 2); always (speed < 100) }",
        "rule slow: always (speed < 100)\nsafe = always (gap > 2)",
    ],
)
def test_unused_formula_is_refused_in_a_verdict(text):
    with pytest.raises(InputError, match="no rule uses the formula 'safe'"):
        as_rulebook(text)
    with pytest.warns(UserWarning, match="no rule uses the formula 'safe'"):
        spec = parse(text)
    assert spec.robustness(TRACE) == 50
    with pytest.raises(InputError, match="no rule uses the formula 'safe'"):
        spec.explain(TRACE)
    assert as_rulebook(text, is_stored=True).check(TRACE).robustness.tolist() == [[50]]


def test_formula_that_one_rule_uses_is_not_unused_in_another():
    rulebook = as_rulebook("k = 7\nnear = gap < 2\nrule a { always not near }\nrule b: always speed < 100")
    assert as_rulebook({"b": rulebook.rules["b"]}).check(TRACE).robustness.tolist() == [[50]]
    assert pickle.loads(pickle.dumps(rulebook)).explain(TRACE).startswith("a: Failed with robustness -1")


@pytest.mark.parametrize(
    ("text", "conjunct", "robustness"),
    [
        ("gap > 2", "gap > 2", 8),
        ("not hit", "not hit", np.inf),
        ("gap > 2 or speed < 3", "gap > 2 or speed < 3", 8),
        ("always gap > 0 and speed < 30", "speed < 30", 1),
        ("slow = speed < 30; (slow and always gap > 0) and eventually hit", "speed < 30", 1),
    ],
)
def test_conjunct_without_temporal_operator_is_refused(text, conjunct, robustness):
    spec, rulebook = parse(text), as_rulebook(text)
    for judge in (spec.explain, rulebook.check, rulebook.explain, lambda trace: rulebook.watch(1)):
        with pytest.raises(InputError, match=re.escape(f"'always ({conjunct})'") + ".*'initially"):
            judge(TRACE)
    assert spec.robustness(TRACE) == spec.signal(TRACE)[0] == robustness


@pytest.mark.parametrize(
    "trace", [{"time": [0], "y": [[0.5], [0.9]]}, {"time": [0, 1], "y": [[0.5, 9], [0.9, 0]], "length": [1, 1]}]
)
def test_one_sample_needs_no_temporal_operator(trace):
    assert as_rulebook("y < 0.8").check(trace).failed.tolist() == [[False], [True]]


def test_initially_has_the_first_value_at_every_sample():
    assert parse("initially gap > 2").signal(TRACE).tolist() == [8, 8, 8]
    explanation = parse("always gap > 0 and initially speed > 30").explain(TRACE)
    assert (explanation.outcome, explanation.robustness, explanation.time) == ("failed", -25, 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("always (speed > 30) -> (gap > 5)", ("gap > 5",)),
        ("not (hit or always gap < 0)", ("hit",)),
        ("historically gap > 2", ("gap > 2",)),
        ("next next gap > 2", ("gap > 2",)),
        ("rise(gap > 2)", ("gap > 2",)),
        ("gap > 2 since speed < 9", ("gap > 2", "speed < 9")),
        ("always (initially speed < 9 implies gap > 0)", ("speed < 9",)),
        ("always historically gap > 2", ()),
        ("next historically gap > 2", ()),
        ("far = gap > 2; far implies always far", ()),
        ("true and gap > 2 until hit", ()),
    ],
)
def test_verdict_names_predicates_read_once(text, expected):
    explanation, summary = parse(text).explain(TRACE), as_rulebook(text).describe_single_reads()
    assert explanation.read_once == expected
    assert (summary is None) == (not expected)
    assert all(f"'{predicate}'" in summary and summary in str(explanation) for predicate in expected)


def test_stored_spec_keeps_its_meaning_and_logs_a_warning(caplog):
    rulebook = pickle.loads(pickle.dumps(as_rulebook("gap > 2.25", is_stored=True)))
    assert rulebook.check(TRACE).robustness.tolist() == [[7.75]]
    assert rulebook.explain(TRACE).startswith("Passed")
    assert caplog.text.count("'gap > 2.25' has no temporal operator") == 1
