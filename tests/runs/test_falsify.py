import itertools
import subprocess
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from falsifier import Choice, InputError, Integer, Real, Space, SystemUnderTestError, batched, falsify
from falsifier.runs import Outcome

SPACE = Space(x=Real(0, 1), y=Real(0, 1))
SPEC = "always (x < 0.8)"


def simulate_identity(scenes):
    return {"time": np.arange(3.0), **{name: np.repeat(scenes[name][:, None], 3, axis=1) for name in ("x", "y")}}


def run_search(system=simulate_identity, space=SPACE, spec=SPEC, **options):
    return falsify(system, space, spec, **{"budget": 200, "search": "random"} | options)


def get_episodes(result):
    history = result.history()
    return result.plan.space.decode(history.points), history.episodes


class RecordingStrategy:
    """A random strategy that records its feedback."""

    def __init__(self):
        self.feedback = []

    def __call__(self, task):
        self.task = task
        return self

    def ask(self, limit):
        return self.task.rng.random((min(limit, 50), self.task.space.dims))

    def tell(self, feedback):
        self.feedback.append(feedback)


@dataclass(frozen=True)
class SystemWithReferences:
    """Fails above x = 0.5. Ideal perception copes up to 0.7, and the careful driver up to 0.9."""

    limit: float = 0.5
    diagnosed: bool = False

    def __call__(self, scenes):
        trace = {"time": [0.0], "margin": self.limit - scenes["x"][:, None]}
        diagnoses = [{"kind": "late", "time": 0.0, "text": f"x is {x}"} for x in scenes["x"]]
        return trace | ({"diagnosis": diagnoses} if self.diagnosed else {})

    def references(self):
        return {"perception": SystemWithReferences(0.7), "controller": SystemWithReferences(0.9)}

    def diagnosing(self):
        return replace(self, diagnosed=True)


@pytest.mark.parametrize("search", [None, "random"])
def test_counterexamples_are_failing_distinct_and_sorted(search):
    result = run_search(search=search, alpha=0.15)
    counterexamples, scenes = result.counterexamples, result.scenes()
    assert len(counterexamples) > 3 and (scenes["x"] >= 0.8).all()
    assert [each.robustness for each in counterexamples] == pytest.approx(sorted(0.8 - scenes["x"]))
    distances = SPACE.distance(scenes, scenes)[np.triu_indices(len(counterexamples), 1)]
    assert result.min_distance == pytest.approx(distances.min()) and distances.min() >= 0.15
    assert (result.episodes, result.steps, result.replays, result.stopped) == (200, 600, len(counterexamples), "budget")
    assert {each.blame for each in counterexamples} == {None}


def test_outcomes_are_assigned_per_episode():
    def simulate_batch(scenes):
        x = scenes["x"]
        assert (x >= 0.1).all(), "a scene that breaks a constraint was simulated"
        if ((x > 0.3) & (x < 0.35)).any():
            raise ZeroDivisionError("bad scene")
        signal = np.where((x > 0.4) & (x < 0.45), np.nan, x)
        extras = {"rejected": x < 0.2, "length": np.where((x > 0.5) & (x < 0.6), 1, 3)}
        return {"time": np.arange(3.0), "x": np.repeat(signal[:, None], 3, axis=1)} | extras

    result = run_search(simulate_batch, SPACE.where(lambda s: s["x"] >= 0.1), "always[0:2] (x < 0.8)", budget=400)
    scenes, episodes = get_episodes(result)
    edges = [0.2, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.8]
    names = np.array(["rejected", "passed", "error", "passed", "error", "passed", "inconclusive", "passed", "failed"])
    expected = names[np.digitize(scenes["x"], edges)].tolist()
    assert [Outcome(each).name for each in episodes.outcome] == expected
    counts = (result.passed, result.failed, result.rejected, result.inconclusive, result.errors)
    assert counts == tuple(expected.count(each.name) for each in Outcome)
    assert any("ZeroDivisionError: bad scene" in (each or "") for each in episodes.error)


def test_run_seed_determines_unique_episode_seeds():
    def simulate_with_noise(scenes):
        noise = np.array([np.random.default_rng(seed).normal(0, 0.2) for seed in scenes.seeds])
        return {"time": [0], "x": (scenes["x"] + noise)[:, None]}

    first, repeated, other = (run_search(simulate_with_noise, seed=seed, search=None) for seed in (1, 1, 2))
    assert first.counterexamples == repeated.counterexamples != other.counterexamples
    assert len(set(first.history().seeds)) == 200 and not first.flaky


def test_input_mutation_does_not_affect_result():
    def mutate_input(scenes):
        trace = simulate_identity(scenes)
        scenes["x"][:], scenes.seeds[:] = -1, 0
        return trace

    assert run_search(mutate_input).counterexamples == run_search().counterexamples


def test_flaky_failure_does_not_displace_counterexample():
    seen = set()

    def fail_on_first_call(scenes):
        first = np.array([x not in seen for x in scenes["x"]])
        seen.update(scenes["x"])
        return {"time": [0], "x": np.where((scenes["x"] > 0.9) & ~first, 0, scenes["x"])[:, None]}

    result = run_search(fail_on_first_call, alpha=1)
    assert result.flaky > 0 and [0.8 <= each.scene["x"] <= 0.9 for each in result.counterexamples] == [True]


def test_blame_determines_diagnosis_and_feedback():
    search = RecordingStrategy()
    result = run_search(SystemWithReferences(), spec="margin > 0", search=search, budget=600, alpha=0.01)
    for each in result.counterexamples:
        assert each.blame == ("perception", "controller", "unavoidable")[np.digitize(each.scene["x"], [0.7, 0.9])]
        text = each.diagnosis and each.diagnosis["text"]
        assert text == (f"x is {each.scene['x']}" if each.blame == "perception" else None)
    unavoidable = [each.blame == "unavoidable" for each in result.counterexamples]
    assert unavoidable == sorted(unavoidable) and sum(unavoidable) == 20
    x = get_episodes(result)[0]["x"]
    assert (result.failed, result.unavoidable) == ((x > 0.5).sum(), (x > 0.9).sum())
    assert np.array_equal(np.concatenate([np.isnan(each.robustness[:, 0]) for each in search.feedback]), x > 0.9)
    assert np.array_equal(np.concatenate([each.failed[:, 0] for each in search.feedback]), (x > 0.5) & (x < 0.9))


def test_unavoidable_failure_does_not_displace_avoidable():
    assert [
        c.blame != "unavoidable" for c in run_search(SystemWithReferences(), spec="margin > 0", alpha=1).counterexamples
    ] == [True]


def test_reference_error_leaves_blame_unset():
    class RaisingReferenceSystem(SystemWithReferences):
        def references(self):
            return {"perception": lambda scenes: 1 / 0}

    assert {each.blame for each in run_search(RaisingReferenceSystem(), spec="margin > 0").counterexamples} == {None}


def test_monitored_system_receives_rulebook():
    class MonitoredSystem:
        def __call__(self, scenes):
            raise AssertionError("not watched")

        def watching(self, rulebook):
            return simulate_identity if rulebook.signals == {"x"} else self

    assert run_search(MonitoredSystem()).counterexamples == run_search().counterexamples


def test_counterexamples_are_sorted_by_rule_priority():
    counterexamples = run_search(
        spec={"high": "always (x < 0.9)", "low": "always (100 * y < 70)"}, budget=400, alpha=0.05
    ).counterexamples
    for each in counterexamples:
        assert each.broken == ("high",) * (each.scene["x"] > 0.9) + ("low",) * (each.scene["y"] > 0.7)
    keys = [(each.broken[0] == "low", each.robustness) for each in counterexamples]
    assert keys == sorted(keys) and len({each.broken for each in counterexamples}) == 3


def test_run_reports_stop_reason():
    result = run_search(budget=None, stop_at=3)
    assert (len(result.counterexamples), result.stopped) == (3, "stop_at")
    assert run_search(budget=None, minutes=1e-9).stopped == "minutes"
    assert run_search(budget=None).episodes == 1000
    assert run_search(space=Space(x=Choice(0, 1), y=Integer(0, 2)), search="grid").stopped == "exhausted"
    assert run_search(space=SPACE.where(lambda s: s["x"] < 0), budget=None, stop_at=1).stopped == "exhausted"


def test_run_accepts_fully_fixed_space(tmp_path):
    result = run_search(space=SPACE.set(x=0.9, y=0), search=None, budget=20, out=tmp_path)
    assert [each.scene for each in result.counterexamples] == [{"x": 0.9, "y": 0.0}]


@pytest.mark.parametrize("stored", [False, True])
def test_keyboard_interrupt_returns_partial_result(stored, tmp_path):
    calls = itertools.count()

    def simulate_batch(scenes):
        if scenes.count == 50 and next(calls) == 2:
            raise KeyboardInterrupt
        return simulate_identity(scenes)

    result = run_search(simulate_batch, search=RecordingStrategy(), out=tmp_path if stored else None)
    assert (result.stopped, result.episodes, len(result.history().seeds)) == ("interrupted", 100, 100)
    assert result.counterexamples == run_search(search=RecordingStrategy(), budget=100).counterexamples


@pytest.mark.parametrize("budget", [3, 100_000])
def test_always_raising_system_aborts_without_output(budget, tmp_path):
    calls = itertools.count()
    with pytest.raises(SystemUnderTestError, match=r"(?s)Traceback.*ZeroDivisionError"):
        run_search(lambda scenes: next(calls) / 0, budget=budget, out=tmp_path / "a" / "b")
    assert next(calls) < 300 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"system": lambda s: [1]}, "must return a dictionary"),
        ({"system": lambda s: {"x": s["x"][:, None]}}, 'no "time"'),
        ({"system": lambda s: {"time": [0, 1], "x": np.zeros((2, s.count))}}, "'x' must have shape"),
        ({"system": lambda s: {"time": [0, 1], "x": [0, 1]}}, "falsifier.batched"),
        ({"system": lambda s: simulate_identity(s) | {"length": np.full(s.count, 4)}}, '"length"'),
        ({"system": lambda s: s["z"]}, "Unknown factor 'z'"),
        ({"system": None}, "A system is a function"),
        ({"spec": "always (xx > 0)"}, "Did you mean 'x'"),
        ({"search": "randm"}, "Did you mean 'random'"),
        ({"search": lambda task: SimpleNamespace(ask=lambda limit: [[0.5, 2]], tell=None)}, "numbers from 0 to 1"),
        ({"budget": 0}, "budget must"),
        ({"budget": 2.5}, "budget must"),
        ({"alpha": float("nan")}, "alpha must"),
        ({"minutes": -1}, "minutes must"),
        ({"seed": -1}, "seed must"),
    ],
)
def test_invalid_input_raises_without_output(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_search(**arguments, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_unknown_option_raises_type_error():
    with pytest.raises(TypeError, match="'budgte'"):
        run_search(budgte=10)


def test_batched_accepts_variable_length_traces():
    calls = []

    def simulate_scene(scene):
        calls.append(scene.seed)
        if scene["n"] < 2:
            return None if scene["n"] else 1 / 0
        return {"time": np.arange(scene["n"]) * 0.5, "error": list(range(scene["n"]))}

    result = run_search(batched(simulate_scene), Space(n=Integer(0, 5)), "always (error < 4)")
    scenes, episodes = get_episodes(result)
    expected = np.array([Outcome.error, Outcome.rejected, *[Outcome.passed] * 3, Outcome.failed])
    assert np.array_equal(episodes.outcome, expected[scenes["n"]])
    assert result.steps == scenes["n"][scenes["n"] > 1].sum() and "ZeroDivisionError" in result.first_error
    assert calls[:200] == result.history().seeds.tolist() and len(calls) == 200 + result.replays


def test_cli_import_skips_numeric_libraries():
    code = "import sys, falsifier.cli; print(*sorted({'numpy', 'scipy', 'torch', 'numba', 'lark'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
