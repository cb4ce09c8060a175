import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from falsifier import InputError, Real, Rig, Setup, Space, falsify, open_run, replay
from falsifier.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"
SCENARIO = """
import numpy as np
from falsifier import Choice, Real, Scenario, Space
from falsifier.errors import make_unknown_name_error
from falsifier.plugins import load_object

space = Space(
    **{f"idle_factor_{index}": Real(0, 1) for index in range(12)},
    label=Choice("[/red]", "it's :smile:"),
    speed=Real(8, 20, unit="[m/s]", nominal=10),
    fog=Real(0, 1, nominal=0),
)

class Loop:
    def __init__(self, sees, grip):
        self.sees, self.grip = sees, grip

    def __call__(self, scenes):
        margin = np.maximum(self.sees(scenes["fog"]), (15 * self.grip - scenes["speed"]) / 12)
        return {"time": [0.0], "gap": np.where(margin < -0.2, -np.inf, margin)[:, None]}

    def references(self):
        return {"perception": Loop(np.ones_like, self.grip)}

def build(rig):
    if rig.physics not in (None, "bullet"):
        raise make_unknown_name_error("physics", rig.physics, ["bullet"])
    sees = {None: lambda fog: 0.7 - fog, "truth": np.ones_like}.get(rig.detector) or rig.detector
    return Loop(load_object(sees) if isinstance(sees, str) else sees, 0.9 if rig.physics else 1)

scenario = Scenario(space, "always (gap > 0)", build)
"""
MINIMAL_SCENARIO = """
import atexit, ctypes, os, time
from falsifier import Real, Scenario, Space

def system(scenes):
    {body}
    return {{"time": [0], "x": scenes["x"][:, None]}}

scenario = Scenario.of(system, Space(x=Real(0, 1)), "x < 0.8")
"""


def invoke_cli(*arguments, status=0, columns=80):
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": str(columns)}, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def parse_strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def invoke_json(*arguments, status=0):
    return parse_strict_json(invoke_cli(*arguments, "--json", status=status).stdout)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loop.py").write_text(SCENARIO)


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    """A run made with relative paths in a folder of its own, and what it printed."""
    root = tmp_path_factory.mktemp("home")
    (root / "scenario.py").write_text(SCENARIO)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        return root / "my [b] run", invoke_json("run", "scenario.py", "--budget", 600, "--out", "my [b] run")


def test_list_prints_builtin_scenarios():
    assert "lead-brake" in [each["name"] for each in invoke_json("list")]
    assert "lead-brake" in invoke_cli("list").stdout


def test_run_and_show_give_the_same_json(stored_run):
    directory, printed = stored_run
    assert invoke_json("show", directory) | {"pictures": [], "report": printed["report"]} == printed
    assert sum(printed[key] for key in ("passed", "failed", "rejected", "inconclusive", "errors")) == 600
    assert printed["episodes"] == printed["steps"] == 600 and printed["min_distance"] >= 0.1
    assert printed["counterexamples"][0]["robustness"] == "-inf"
    assert {each["blame"] for each in printed["counterexamples"]} == {"perception"}
    assert [each["factor"] for each in printed["modes"][0]["conditions"]] == ["speed", "fog"]


@pytest.mark.parametrize("columns", [80, 120])
def test_summary_fits_width_and_ranks_factors(stored_run, columns):
    *lines, _, replay_line, _ = invoke_cli("show", stored_run[0], columns=columns).stdout.splitlines()
    text = "\n".join(lines)
    assert max(map(len, lines)) <= columns and len(lines) < 30 and "…" not in text
    assert "[m/s]" in text and "fresh scenes" in text and text.index("fog") < text.index("idle_factor")
    assert "failed" in invoke_cli(*shlex.split(replay_line)[1:]).stdout


def test_show_farthest_increases_min_distance(stored_run):
    directory, printed = stored_run
    chosen = invoke_json("show", directory, "--farthest", 4)
    assert len(chosen["counterexamples"]) == 4 and chosen["min_distance"] > 2 * printed["min_distance"]


def test_replay_reproduces_and_applies_overrides(stored_run):
    directory, entry = stored_run[0], stored_run[1]["counterexamples"][-1]
    replayed = invoke_json("replay", directory, entry["id"])
    assert (replayed["outcome"], replayed["robustness"], replayed["diverged"]) == ("failed", entry["robustness"], False)
    assert invoke_json("replay", directory, entry["id"], "--detector", "truth")["outcome"] == "passed"
    assert invoke_json("replay", directory, entry["id"], "--spec", "initially (gap > -5)")["survives"] is False
    assert (
        "survives the change of physics" in invoke_cli("replay", directory, entry["id"], "--physics", "bullet").stdout
    )
    assert (
        "does not survive" in invoke_cli("replay", directory, entry["id"], "--set", "fog=0", "--out", "pictures").stdout
    )


def test_shrink_prints_a_command_that_replays_its_scene(stored_run):
    directory, entry = stored_run[0], stored_run[1]["counterexamples"]
    shrunk = invoke_json("shrink", directory, entry[0]["id"])
    assert shrunk["changes"] == {"speed": [10, pytest.approx(15, abs=0.02)], "fog": [0, pytest.approx(0.7, abs=0.002)]}
    replayed = invoke_json(*shlex.split(shrunk["command"])[1:])
    assert (replayed["outcome"], replayed["scene"]) == ("failed", shrunk["scene"])
    assert (
        "Nothing has to change" in invoke_cli("shrink", directory, entry[0]["id"], "--towards", entry[1]["id"]).stdout
    )
    assert "speed" not in invoke_json("shrink", directory, entry[0]["id"], "--towards", "speed=18")["changes"]


def test_risk_estimates_failure_probability():
    entry = invoke_json("risk", "loop.py", "--set", "speed=10:20")
    assert entry["low"] < entry["probability"] == pytest.approx(0.15, abs=0.03)
    assert "No failure was seen" in invoke_cli("risk", "loop.py", "--detector", "truth", "--budget", 100).stdout


def test_run_numbers_directories_and_sets_exit_status():
    invoke_cli("run", "loop.py", "--stop-at", 2, "--fail-on-violation", status=1)
    assert (
        "No counterexample"
        in invoke_cli("run", "loop.py", "--budget", 20, "--set", "fog=0", "--fail-on-violation").stdout
    )
    assert sorted(each.name for each in Path("runs").iterdir()) == ["loop-1", "loop-2"]


@pytest.mark.parametrize("detector", ["weak_model.py:sees", "weak_model:sees"])
def test_replay_resolves_paths_and_detects_divergence(detector, monkeypatch):
    root = Path.cwd()
    Path("weak_model.py").write_text("sees = lambda fog: 0.2 - fog")
    Path("spec.stl").write_text("always (gap > -0.01)")
    options = ("--detector", detector, "--spec", "spec.stl", "--set", "fog=0:0.3", "--stop-at", 1)
    id = invoke_json("run", "loop.py", *options, "--out", "run")["counterexamples"][0]["id"]
    sys.modules.pop("weak_model", None)
    Path("spec.stl").unlink()
    monkeypatch.chdir("run")
    replayed = invoke_json("replay", ".", id)
    assert (replayed["outcome"], replayed["diverged"]) == ("failed", False)
    (root / "loop.py").write_text(SCENARIO.replace("15 * self.grip", "150 * self.grip"))
    assert "DIVERGES" in invoke_cli("replay", ".", id).stdout
    sys.modules.pop("weak_model", None)


def test_python_objects_are_shown_but_not_rebuilt():
    falsify(lambda s: {"time": [0], "x": s["x"][:, None]}, Space(x=Real(0, 1)), "x < 0.7", budget=200, out="plain")
    before = Path("plain/run.sqlite").read_bytes()
    assert "x > 0.7" in invoke_cli("show", "plain").stdout and Path("plain/run.sqlite").read_bytes() == before
    assert "made by falsify()" in invoke_cli("replay", "plain", 1, status=2).stderr
    entry = Setup("loop.py", rig=Rig(detector=np.negative)).run(stop_at=1, out="own").counterexamples[0]
    with pytest.raises(InputError, match="Name it with --detector"):
        replay("own", entry.id)
    assert replay("own", entry.id, detector=np.negative).survives


def test_show_executes_nothing():
    invoke_cli("run", "loop.py", "--budget", 30, "--out", "run")
    Path("loop.py").write_text("open('executed', 'w')")
    assert invoke_json("show", "run")["episodes"] == 30 and not Path("executed").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run lead-break", "Did you mean 'lead-brake'"),
        ("run absent.py", "no file absent.py"),
        ("run loop.py --set fgo=0", "Did you mean 'fog'"),
        ("run loop.py --set fog", "NAME=VALUE"),
        ("run loop.py --set fog=0.5:0.2", "is empty"),
        ("run loop.py --spec gpa>0", "Did you mean 'gap'"),
        ("run loop.py --search sobel", "Did you mean 'sobol'"),
        ("run loop.py --physics bulet", "Did you mean 'bullet'"),
        ("run loop.py --detector ''", "--detector is empty"),
        ("run loop.py --budget 0", "budget must"),
        ("run loop.py --out loop.py", "Cannot make"),
        ("run loop.py --out {run}", "already holds a run"),
        ("risk loop.py --budget -1", "budget must"),
        ("show nowhere", "no run in nowhere"),
        ("replay {run} 601", "has no id 601"),
        ("shrink {run} 1 --detector truth", "Only a failure"),
    ],
)
def test_invalid_input_prints_one_line_without_output(words, message, stored_run):
    result = invoke_cli(*(word.format(run=stored_run[0]) for word in shlex.split(words)), "--json", status=2)
    assert message in result.stderr and result.stderr.count("\n") == 1 and not result.stdout
    assert not Path("runs").exists()


def test_system_error_exits_with_status_3():
    Path("broken.py").write_text(MINIMAL_SCENARIO.format(body="raise OSError('no [/b] licence')"))
    assert "OSError: no [/b] licence" in invoke_cli("run", "broken.py", status=3).stderr
    Path("unchecked.py").write_text(SCENARIO + "Loop.preflight = lambda self, nominal: 1 / 0")
    assert "could not start" in invoke_cli("run", "unchecked.py", status=3).stderr


def test_json_stdout_excludes_system_output():
    noise = (
        "print('python'); os.system('echo child'); ctypes.CDLL(None).puts(b'from C'); atexit.register(print, 'exit')"
    )
    Path("noisy.py").write_text(MINIMAL_SCENARIO.format(body=noise))
    arguments = [sys.executable, "-m", "falsifier", "risk", "noisy.py", "--budget", "5", "--json"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert parse_strict_json(result.stdout)["episodes"] == 5
    assert set(result.stderr.splitlines()) == {"python", "child", "from C", "exit"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_signalled_run_keeps_results(stop):
    body = "system.calls = getattr(system, 'calls', 0) + 1; system.calls < 6 or (open('busy', 'w'), time.sleep(60))"
    Path("slow.py").write_text(MINIMAL_SCENARIO.format(body=body))
    arguments = [
        sys.executable,
        "-m",
        "falsifier",
        "run",
        "slow.py",
        "--minutes",
        "1",
        "--search",
        "random",
        "--out",
        "run",
    ]
    restore_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 - a background job inherits it ignored
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, preexec_fn=restore_sigint) as process:
        while process.poll() is None and not Path("busy").exists():
            time.sleep(0.05)
        process.send_signal(stop)
        printed = process.communicate()[0]
    result = open_run("run")
    assert result.episodes == len(result.history().seeds) > 0
    if stop == signal.SIGINT:
        assert (process.returncode, result.stopped) == (130, "interrupted") and "interrupted" in printed
    else:
        assert result.stopped is None


@pytest.mark.parametrize("name", ["braking.py", "water_tank.py"])
def test_examples_find_counterexamples(name):
    assert invoke_json("run", EXAMPLES / name, "--budget", 300)["counterexamples"]
