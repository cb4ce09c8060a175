import json
import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from falsifier import InputError, Real, Rig, Setup, Space, SystemUnderTestError, batched, falsify, risk
from falsifier.runs import Evaluator, Outcome, adaptive_pool, host_resources, use_workers
from falsifier.runs.parallel_evaluation import WorkerConfig
from falsifier.scenarios.replication import is_safe_to_replicate, is_self_contained

SPACE = Space(x=Real(0, 1), y=Real(0, 1))
SPEC = "x < 0.8"


def make_scenes(*values):
    return SPACE.scenes([{"x": each} for each in values])


def simulate_identity(scenes):
    return {"time": [0], "x": scenes["x"][:, None]}


def test_worker_count_does_not_change_result(scenario, read_run_content, tmp_path):
    for workers in (1, 2):
        Setup(scenario).run(budget=300, out=tmp_path / str(workers), workers=workers)
    serial = read_run_content(tmp_path / "1")
    assert serial == read_run_content(tmp_path / "2")
    assert {each.blame for each in serial[0].counterexamples} == {"perception", "unavoidable"}


def test_worker_runs_closure_with_thread_limit():
    driver = os.getpid()

    def simulate_batch(scenes):
        if (scenes["x"] == 0.5).any():
            raise ZeroDivisionError("half")
        if (scenes["x"] == 0.6).any():
            return scenes["typo"]
        signals = {"pid": os.getpid(), "threads": int(os.environ["OPENBLAS_NUM_THREADS"])}
        return simulate_identity(scenes) | {name: np.full((scenes.count, 1), value) for name, value in signals.items()}

    space = SPACE.where(lambda scenes: scenes["x"] > 0.1)
    with use_workers(Evaluator.from_spec(simulate_batch, space, SPEC), workers=2) as subject:
        episodes, traces = subject.trace_scenes(make_scenes(0.2, 0.0, 0.5, 0.9, 0.3))
        with pytest.raises(InputError, match="Unknown factor 'typo'"):
            subject.evaluate_scenes(make_scenes(0.6))
    assert [Outcome(each).name for each in episodes.outcome] == ["passed", "rejected", "error", "failed", "passed"]
    assert "ZeroDivisionError: half" in episodes.error[2]
    assert [each and each["x"][0] for each in traces] == [0.2, None, None, 0.9, 0.3]
    assert traces[0]["pid"][0] != driver and traces[0]["threads"][0] == max(1, host_resources.count_cores() // 2)


def test_user_system_runs_in_process_by_default():
    seen = []
    result = falsify(lambda scenes: seen.extend(scenes["x"]) or simulate_identity(scenes), SPACE, SPEC, search="random")
    assert len(seen) == result.episodes + result.replays


def test_crash_or_timeout_affects_only_its_episode(tmp_path):
    def simulate_batch(scenes):
        if 0.1 in scenes["x"]:
            os.kill(os.getpid(), signal.SIGKILL)
        if 0.2 in scenes["x"]:
            time.sleep(1000)
        if 0.3 in scenes["x"] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return simulate_identity(scenes)

    with use_workers(Evaluator.from_spec(simulate_batch, SPACE, SPEC), workers=2, timeout=1) as subject:
        subject.evaluate_scenes(make_scenes(0.5, 0.5))
        episodes = subject.evaluate_scenes(make_scenes(0.1, 0.9, 0.5, 0.2, 0.3, 0.4))
    assert [Outcome(each).name for each in episodes.outcome] == [
        "error",
        "failed",
        "passed",
        "error",
        "passed",
        "passed",
    ]
    assert "signal 9" in episodes.error[0] and "within 1 s" in episodes.error[3]


@pytest.mark.slow
@pytest.mark.parametrize("one_by_one", [False, True])
def test_timeout_applies_per_episode(one_by_one):
    def simulate_batch(scenes):
        time.sleep(0.05 * scenes.count)
        return simulate_identity(scenes)

    chosen = (
        batched(lambda scene: time.sleep(0.05) or {"time": [0], "x": [scene["x"]]}) if one_by_one else simulate_batch
    )
    result = falsify(chosen, SPACE, SPEC, budget=60, search="random", timeout=1)
    assert (result.episodes, result.errors) == (60, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "message"),
    [(lambda scenes: 1 / 0, "(?s)Traceback.*ZeroDivisionError"), (lambda scenes: os._exit(7), "exit status 7")],
)
def test_always_failing_worker_aborts_run(system, message, tmp_path):
    with pytest.raises(SystemUnderTestError, match=message):
        falsify(system, SPACE, SPEC, budget=10**6, search="random", workers=2, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_risk_is_the_same_on_workers():
    assert risk(simulate_identity, SPACE, "x > 0.001", workers=2) == risk(simulate_identity, SPACE, "x > 0.001")


@pytest.mark.slow
def test_worker_rejects_modified_scenario(scenario):
    with Setup(scenario).spread(workers=2) as subject:
        scenario.write_text(scenario.read_text().replace("System(0.5)", "System(0.55)"))
        with pytest.raises(InputError, match="differs from the one that the run started with"):
            subject.evaluate_scenes(subject.space.nominal())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers must"),
        ({"workers": 5000}, "at most 1024"),
        ({"timeout": -1}, "timeout must"),
        ({"ray": ""}, "ray must"),
        ({"workers": 2}, "cannot be sent to a worker.*lock"),
    ],
)
def test_invalid_options_raise_without_output(options, message, tmp_path):
    lock = threading.Lock()
    with pytest.raises(InputError, match=message):
        falsify(lambda scenes: lock and simulate_identity(scenes), SPACE, SPEC, out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("start", [["script.py"], ["-c", "import script"]])
def test_script_needs_no_main_guard(start, start_python, tmp_path):
    (tmp_path / "neighbour.py").write_text("def shift(x): return x + 0.1")
    (tmp_path / "script.py").write_text(
        "import neighbour\n"
        "from falsifier import Real, Space, batched, falsify\n"
        "print('started')\n"
        "def simulate(scene): return {'time': [0], 'x': [neighbour.shift(scene['x'])]}\n"
        "a, b = (falsify(batched(simulate), Space(x=Real(0, 1)), lambda t: 0.8 - t['x'][:, 0], search='random',\n"
        "    workers=n) for n in (1, 2))\n"
        "print(a.counterexamples == b.counterexamples != ())\n"
    )
    assert start_python(*start).communicate() == ("started\nTrue\n", "")


HANGING = """
import ctypes, os, pathlib, subprocess, sys
from falsifier import Real, Scenario, Space
def system(scenes):
    simulator = subprocess.Popen(["sleep", "300"])
    pathlib.Path(f"{os.getpid()}.pid").touch()
    pathlib.Path(f"{simulator.pid}.pid").touch()
    ctypes.PyDLL(None).sleep(300)  # holds the GIL
scenario = Scenario.of(system, Space(x=Real(0, 1)), "x > 0")
"""


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_workers_exit_with_driver(stop, start_python, wait_until, is_alive, tmp_path):
    (tmp_path / "hanging.py").write_text(HANGING)
    command = start_python("-m", "falsifier", "run", "hanging.py", "--workers", 2, "--search", "random", "--json")
    wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 4)
    command.send_signal(stop)
    output, errors = command.communicate(timeout=60)
    wait_until(lambda: not any(is_alive(each.stem) for each in tmp_path.glob("*.pid")))
    if stop == signal.SIGINT:
        assert (command.returncode, json.loads(output)["stopped"], errors) == (130, "interrupted", "")


@pytest.mark.slow
def test_adaptive_pool_adds_workers_only_to_long_runs(monkeypatch):
    monkeypatch.setattr(host_resources, "count_cores", lambda: 2)

    def simulate_batch(scenes):
        time.sleep(0.01 * scenes.count)
        return simulate_identity(scenes) | {"pid": np.full((scenes.count, 1), os.getpid())}

    def count_processes(expected, batches):
        subject, seen = Evaluator.from_spec(simulate_batch, SPACE, SPEC), set()
        with use_workers(
            subject, episodes=expected, config=WorkerConfig(lambda: subject, is_replicable=True)
        ) as parallel:
            for _ in range(batches):
                parallel.evaluate_scenes(make_scenes(*[0.5] * 20))
                seen |= {each["pid"][0] for each in parallel.trace_scenes(make_scenes(*[0.5] * 8))[1]}
                if len(seen) > 1:
                    break
            return len(seen), len(parallel.pool._threads)

    assert count_processes(expected=adaptive_pool.FIRST_WORKER_SECONDS * 10, batches=3) == (1, 0)
    assert count_processes(expected=100_000, batches=200) == (2, 1)


@pytest.mark.parametrize("obstacle", ["pickle", "interpreter"])
def test_adaptive_pool_tolerates_start_failure(obstacle, monkeypatch, caplog, wait_until):
    monkeypatch.setattr(host_resources, "count_cores", lambda: 2)
    monkeypatch.setattr("sys.executable", "/nonexistent")
    subject, lock = (
        Evaluator.from_spec(simulate_identity, SPACE, SPEC),
        threading.Lock() if obstacle == "pickle" else True,
    )
    with use_workers(
        subject, episodes=10**12, config=WorkerConfig(lambda: lock and subject, is_replicable=True)
    ) as parallel:
        assert parallel.evaluate_scenes(make_scenes(*[0.5] * 20)).passed.all()
        wait_until(lambda: caplog.text)
        assert parallel.evaluate_scenes(make_scenes(*[0.9] * 20)).failed.all()
    assert caplog.text.count("Continuing without a worker") == 1


@pytest.mark.slow
def test_driver_survives_preflight_crash(start_python, tmp_path):
    (tmp_path / "model.py").write_text(
        "import os, numpy as np\n"
        "def detect(frames):\n"
        "    if np.median(frames[:, :8], axis=(1, 2, 3)).max() > 80:  # by day\n"
        "        os._exit(9)\n"
        "    return [[] for _ in frames]\n"
    )
    code = (
        "from falsifier import Rig, Setup\n"
        "with Setup('lead-brake', rig=Rig(detector='model.py:detect')).spread(timeout=60) as subject:\n"
        "    subject.preflight()\n"
        "    print(*subject.evaluate_scenes(subject.space.scenes([{}, {'sun_elevation': -10}])).error, sep='|')\n"
    )
    day, night = start_python("-c", code).communicate()[0].strip().split("|")
    assert "exit status 9" in day and night == "None"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lead-brake", str(Path(__file__).parents[2] / "examples/scenic/lead_car.scenic")])
def test_camera_loop_is_identical_on_workers(name):
    serial, parallel = (Setup(name, {"fog": (0.8, 1)}).run(budget=24, workers=workers) for workers in (1, 2))
    assert replace(serial, seconds=0) == replace(parallel, seconds=0)
    assert np.array_equal(serial.history().episodes.robustness, parallel.history().episodes.robustness, equal_nan=True)


def test_only_builtin_code_is_replicable(tmp_path):
    assert is_safe_to_replicate(Rig(detector="truth"))
    for rig in (Rig(detector="model.onnx"), Rig(detector=print), Rig(detector="truth", controller="mine.py:brake")):
        assert not is_safe_to_replicate(rig)
    program = tmp_path / "a.scenic"
    for line, expected in [
        ("import math, numpy as np  # fine\n# open the door", True),
        ("import math, mine", False),
        ("from mine import log", False),
        ("model mine.world", False),
        ("log = open('log', 'w')", False),
    ]:
        program.write_text(f"model scenic.domains.driving.model\n{line}\n")
        assert is_self_contained(program) == expected
