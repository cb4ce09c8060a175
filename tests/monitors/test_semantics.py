"""The monitor against the definitions, written out naively in exact time, and against RTAMT's answers."""

import json
import math
import operator
import random
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from falsifier.monitors import as_rulebook, parse

CASES = Path(__file__).parents[3] / "shared" / "data" / "stl" / "cases.jsonl"
INF = math.inf
RELATIONS = {
    "<": (operator.lt, lambda a, b: b - a),
    "<=": (operator.le, lambda a, b: b - a),
    ">": (operator.gt, lambda a, b: a - b),
    ">=": (operator.ge, lambda a, b: a - b),
    "==": (operator.eq, lambda a, b: -abs(a - b)),
    "!=": (operator.ne, lambda a, b: abs(a - b)),
}
UNARY = ["not", "next", "prev", "s_next", "s_prev", "rise", "fall", "initially"]
WINDOWS = ["always", "eventually", "historically", "once"]
BINARY = ["and", "or", "implies", "iff", "xor"]
BINARY_TEMPORAL = ["until", "since", "unless"]


def sample_formula(rng, depth):
    """A tree of (operator, window, arguments...). Small whole numbers make ties common."""
    if depth == 0:
        return rng.choice(list(RELATIONS)), None, rng.choice("xy"), rng.randint(-2, 2)
    op = rng.choice(UNARY + WINDOWS * 3 + BINARY + BINARY_TEMPORAL * 2)
    low = Fraction(rng.choice([0, 0, 1, 3, 7]), 10)
    high = rng.choice([INF, low, low + Fraction(rng.randint(1, 12), 10), low + Fraction(3, 10)])
    arguments = [sample_formula(rng, rng.randrange(depth)) for _ in range(2 if op in BINARY + BINARY_TEMPORAL else 1)]
    return op, (low, high) if op in WINDOWS + BINARY_TEMPORAL else None, *arguments


def format_formula(tree):
    op, window, *args = tree
    if op in RELATIONS:
        return f"{args[0]} {op} {args[1]}"
    op += f"[{float(window[0])}:{float(window[1])}]" if window else ""
    return (
        f"({format_formula(args[0])}) {op} ({format_formula(args[1])})"
        if len(args) == 2
        else f"{op} ({format_formula(args[0])})"
    )


def evaluate_naively(tree, time, signals, verdict=False):
    """The robustness at each sample, or Kleene's truth value as a number above, at or below 0."""
    op, window, *args = tree
    size = len(time)
    if op in RELATIONS:
        holds, margin = RELATIONS[op]
        return [(1 if holds(x, args[1]) else -1) if verdict else margin(x, args[1]) for x in signals[args[0]][:size]]
    if op == "unless":
        either = ("or", None, ("always", (0, window[1]), args[0]), ("until", window, *args))
        return evaluate_naively(either, time, signals, verdict)
    a, b = (evaluate_naively(entry, time, signals, verdict) for entry in (args[0], args[-1]))

    def evaluate_sample(i):
        before = a[i - 1] if i else None
        after = a[i + 1] if i + 1 < size else None
        if not window:
            same = max(min(a[i], b[i]), min(-a[i], -b[i]))
            return {
                "not": -a[i],
                "initially": a[0],
                "and": min(a[i], b[i]),
                "or": max(a[i], b[i]),
                "implies": max(-a[i], b[i]),
                "iff": same,
                "xor": -same,
                "next": INF if after is None else after,
                "s_next": -INF if after is None else after,
                "prev": INF if before is None else before,
                "s_prev": -INF if before is None else before,
                "rise": a[i] if before is None else min(-before, a[i]),
                "fall": -a[i] if before is None else min(before, -a[i]),
            }[op]
        low, high = window
        future = op in ("always", "eventually", "until")
        inside = [j for j in range(size) if low <= (time[j] - time[i] if future else time[i] - time[j]) <= high]
        unseen = [0] if verdict and future and time[i] + (low if high == INF else high) > time[-1] else []
        if op in ("always", "historically"):
            return min([a[j] for j in inside] + unseen, default=INF)
        if op in ("eventually", "once"):
            return max([a[j] for j in inside] + unseen, default=-INF)
        if op == "until":
            return max([min([b[j], *a[i:j]]) for j in inside] + [min(0, *a[i:]) for _ in unseen], default=-INF)
        return max([min([b[j], *a[j + 1 : i + 1]]) for j in inside], default=-INF)

    return [evaluate_sample(i) for i in range(size)]


def sample_batch(rng, shared_time, episodes=4, samples=14):
    """Irregular times in exact tenths, and a trace of the same as floats that were added up step by step."""
    rows = 1 if shared_time else episodes
    steps = np.array([[rng.choice([1, 1, 1, 2, 5]) for _ in range(samples)] for _ in range(rows)])
    exact = [
        [Fraction(int(entry), 10) for entry in row] for row in np.broadcast_to(steps.cumsum(1), (episodes, samples))
    ]
    time = rng.choice([0, -3, 1000]) + (steps * 0.1).cumsum(1)
    trace = {name: np.array([[rng.randint(-3, 3) for _ in range(samples)] for _ in exact], float) for name in "xy"}
    length = np.array([samples, *(rng.randint(1, samples) for _ in range(episodes - 1))])
    for values in [*trace.values(), *([] if shared_time else [time])]:
        values[np.arange(samples) >= length[:, None]] = rng.choice([np.nan, -99, INF])
    trace |= {"time": time[0] if shared_time else time, "length": length}
    return [row[:size] for row, size in zip(exact, length, strict=True)], trace


@pytest.mark.skipif(not CASES.exists(), reason="../shared/data/stl is absent")
def test_rtamt_cases_match_at_every_sample():
    cases = [json.loads(line) for line in CASES.read_text().splitlines()]
    assert len(cases) == 300
    for case in cases:
        spec, trace = parse(case["formula"]), {"time": case["time"], **case["signals"]}
        expected = np.array(case["robustness"], dtype=float)
        np.testing.assert_allclose(spec.signal(trace), expected, atol=1e-9, err_msg=case["formula"])
        assert spec.robustness(trace) == pytest.approx(expected[0], abs=1e-9)


@pytest.mark.parametrize("shared_time", [True, False])
def test_robustness_verdicts_and_explanations_follow_the_definitions(shared_time):
    rng = random.Random(shared_time)
    seen = set()
    for _ in range(250):
        tree = sample_formula(rng, rng.randint(1, 4))
        times, trace = sample_batch(rng, shared_time)
        spec = parse(format_formula(tree))
        signal, robustness = spec.signal(trace), spec.robustness(trace)
        if spec.formula.untimed_conjunct:
            spec = parse(f"initially ({spec.text})")
        verdicts = as_rulebook(spec).check(trace)
        assert not verdicts.errors
        for row, time in enumerate(times):
            signals = {name: trace[name][row, : len(time)] for name in "xy"}
            expected, truth = (
                evaluate_naively(tree, time, signals),
                evaluate_naively(tree, time, signals, verdict=True)[0],
            )
            assert signal[row, : len(time)].tolist() == expected, spec.text
            assert np.isnan(signal[row, len(time) :]).all()
            assert robustness[row] == verdicts.robustness[row, 0] == expected[0], spec.text
            assert (verdicts.failed[row, 0], verdicts.inconclusive[row, 0]) == (truth < 0, truth == 0), spec.text
            explanation = spec.explain({"time": [float(entry) for entry in time], **signals})
            assert explanation.outcome == ("failed" if truth < 0 else "passed" if truth else "inconclusive")
            assert explanation.predicate in spec.text
            for name, value in explanation.values.items():
                assert value == signals[name][[float(entry) for entry in time].index(explanation.time)]
            seen.add(explanation.outcome)
    assert seen == {"passed", "failed", "inconclusive"}


@pytest.mark.filterwarnings("ignore:.*no rule uses the formula")
def test_named_subformula_matches_inlined_formula():
    rng = random.Random(3)
    for _ in range(150):
        part = format_formula(sample_formula(rng, 2))
        whole = re.sub(r"[xy] [<>]=? -?\d", "part", format_formula(sample_formula(rng, 4)))
        trace = sample_batch(rng, shared_time=False)[1]
        named, inlined = parse(f"part = {part}; {whole}"), parse(whole.replace("part", part))
        np.testing.assert_array_equal(named.signal(trace), inlined.signal(trace))
        np.testing.assert_array_equal(named.robustness(trace), inlined.robustness(trace))


def test_online_stops_never_change_an_outcome():
    rng = random.Random(2)
    stopped = 0
    for _ in range(200):
        trees = [sample_formula(rng, rng.randint(0, 3)) for _ in range(rng.choice([1, 1, 2]))]
        texts = [rng.choice(["{}", "always ({})"]).format(format_formula(tree)) for tree in trees]
        texts = [f"initially ({text})" if parse(text).formula.untimed_conjunct else text for text in texts]
        rulebook = as_rulebook({f"rule{index}": text for index, text in enumerate(texts)})
        time = np.cumsum([rng.choice([0.1, 0.1, 0.3]) for _ in range(24)])
        signals = {name: np.array([[rng.randint(-3, 3) for _ in time] for _ in range(5)], float) for name in "xy"}
        monitor, rows, length = rulebook.watch(5), np.arange(5), np.full(5, len(time))
        for step, now in enumerate(time):
            stop = monitor.update(now, {name: values[rows, step] for name, values in signals.items()}, rows)
            length[rows[stop]] = step + 1
            rows = rows[~stop]
        full, cut = (rulebook.check({"time": time, **signals, **extra}) for extra in ({}, {"length": length}))
        assert (cut.failed == full.failed).all(), texts
        assert (cut.inconclusive == full.inconclusive).all(), texts
        assert (cut.robustness == full.robustness)[~full.failed].all(), texts
        stopped += (length < len(time)).sum()
    assert stopped > 500


@pytest.mark.parametrize(
    ("time", "rate"),
    [
        (np.arange(3000) / 30, 30),
        (np.arange(3000) * (1 / 40), 40),
        (np.cumsum(np.full(200_000, 0.1)), 10),
        (np.cumsum(np.full(3000, 1 / 30)), 30),
        (1.7e9 + np.arange(3000) / 1000, 1000),
        (np.arange(3000, dtype=np.float32) * np.float32(0.1), 10),
        (np.round(np.arange(3000) / 30, 3), 30),
    ],
)
def test_window_bound_is_exact_at_any_sample_rate(time, rate):
    count = np.arange(len(time), dtype=float)
    trace, steps = {"time": time, "count": count}, 3 * rate // 10
    for formula in ("eventually[0:0.3] count > 0", "always[0.3:1] count > 0", "true until[300ms:300ms] count > 0"):
        assert (parse(formula).signal(trace) == count + steps)[:-steps].all()
    for formula in ("historically[0:0.3] count > 0", "once[0.3:1] count > 0"):
        assert (parse(formula).signal(trace) == count - steps)[steps:].all()


@pytest.mark.parametrize(
    ("formula", "x", "outcome"),
    [
        ("always x > 0", [1, 0, 1], "failed"),
        ("always x >= 0", [1, 0, 1], "passed"),
        ("not eventually x <= 0", [1, 0, 1], "failed"),
        ("always x == 1", [1, 1, 1], "passed"),
        ("x > 0 iff x > -5", [3], "passed"),
        ("x > 0 xor x > -5", [3], "failed"),
        ("eventually x > 5", [1, 2, 3], "failed"),
        ("eventually[0:2] x > 5", [1, 2, 3], "failed"),
        ("eventually[0:2.5] x > 5", [1, 2, 3], "inconclusive"),
        ("eventually[0:9] x > 2", [1, 2, 3], "passed"),
        ("always[0:9] x > 0", [1, 2, 3], "inconclusive"),
        ("always[0:9] x > 1", [1, 2, 3], "failed"),
        ("always[5:inf] x > 9", [1, 2, 3], "inconclusive"),
        ("x < 2 until[0:9] x > 5", [1, 2, 3], "failed"),
        ("x < 4 until[0:9] x > 5", [1, 2, 3], "inconclusive"),
        ("always (x > 2 implies eventually[1:2] x < 0)", [1, 2, 3], "inconclusive"),
        ("always x > 2", [INF, INF], "passed"),
        ("always x >= inf", [INF, INF], "passed"),
        ("always x < inf", [1, INF], "failed"),
        ("always x >= x", [-INF, INF], "passed"),
        ("always (x implies next not x)", [True, False, True], "passed"),
        ("always x == true", [True, False], "failed"),
        ("always (time >= 1 implies x > 0)", [-1, 1, 1], "passed"),
    ],
)
def test_boundary_cases_have_expected_outcome(formula, x, outcome):
    trace = {"time": np.arange(len(x)), "x": x}
    verdicts = as_rulebook(formula).check(trace)
    assert verdicts.errors == {}
    assert (verdicts.failed.item(), verdicts.inconclusive.item()) == (outcome == "failed", outcome == "inconclusive")
    assert parse(formula).explain(trace).outcome == outcome
