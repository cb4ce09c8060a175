"""The commands, on the example programs."""

import json
import subprocess
import sys

import pytest

from falsifier.loop.system_config import Rig
from falsifier.run_config import Setup

pytestmark = pytest.mark.slow


def run_cli(*arguments):
    process = subprocess.run([sys.executable, "-m", "falsifier", *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout) if "--json" in arguments else process.stdout


@pytest.mark.parametrize("name", ["lead_car", "jaywalker", "junction", "own_brake", "rare_failure"])
def test_example_runs_with_reference_detector(examples, name):
    rig = Rig(controller="scenic" if name == "own_brake" else None)
    result = Setup(examples / f"{name}.scenic", rig=rig).run(budget=6)
    assert result.passed + result.failed >= 3 and not result.errors


def test_run_supports_replay_shrink_and_report(write_program, tmp_path):
    path = write_program("""
        pace = Range(4, 12)
        ego = new Car at Range(20, 40) @ -1.75, with speed pace
        other = new Car at 150 @ -1.75
        mutate other by 0.5
        record ego.position.x as x
        terminate after 2 seconds
    """)
    options = ["--detector", "truth", "--spec", "always (x < 52)"]
    run = run_cli("run", path, *options, "--budget", 40, "--search", "random", "--out", tmp_path / "run", "--json")
    counterexample = run["counterexamples"][0]
    replayed = run_cli("replay", tmp_path / "run", counterexample["id"], "--json")
    assert (replayed["outcome"], replayed["robustness"]) == ("failed", counterexample["robustness"])
    assert counterexample["robustness"] == pytest.approx(
        52 - counterexample["scene"]["ego.position"] - 2 * counterexample["scene"]["pace"]
    )
    minimised = run_cli("shrink", tmp_path / "run", counterexample["id"], "--budget", 150, "--json")["scene"]
    assert minimised["ego.position"] + 2 * minimised["pace"] == pytest.approx(52, abs=1)
    run_cli("report", tmp_path / "run")
    assert (tmp_path / "run/report.html").exists()
    risk = run_cli("risk", path, *options, "--budget", 300, "--json")
    assert risk["probability"] == pytest.approx(12 * 6 / 2 / (20 * 8), abs=0.08)  # a corner of the rectangle
    run_cli("render", path, "--count", 12, "--out", tmp_path / "frames")
    images = json.loads((tmp_path / "frames/annotations.json").read_text())["images"]
    subject = Setup(path, rig=Rig(detector="truth")).build()
    shown = subject.space.scenes([each["scene"] for each in images], [each["seed"] for each in images])
    assert len(images) == 12 and subject.space.is_admissible(shown).all()
