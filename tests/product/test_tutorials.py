"""Types the tutorials into bash, as a reader would."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from falsifier import open_run

ROOT = Path(__file__).parents[2]
FIRST_ID = """first() {
    python -c 'import sys, falsifier; found = falsifier.open_run(sys.argv[1]).counterexamples
print(next((each for each in found if each.blame == "perception"), found[0]).id)' "$1"
}
"""


def run_tutorial(directory, *pages, until=None):
    """A block that starts with `# NAME.py` is saved. ID is a counterexample, and `# exits with N` is checked."""
    shutil.copytree(ROOT / "examples", directory / "examples")
    text = "".join((ROOT / "docs/tutorials" / page).read_text() for page in pages)
    text = text.partition(until)[0] if until else text
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.DOTALL):
        (directory / name).write_text(code)
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    script = re.sub(r"(\S+) ID\b", r"\1 $(first \1)", script)
    script = script.replace("# exits with 0 or 1", "|| [[ $? == 1 ]]")
    script = re.sub(r"(.*)# exits with (\d)", r"status=0; \1|| status=$?; [[ $status == \2 ]]", script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "-ec", FIRST_ID + script],
        cwd=directory,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    (directory / "screen.txt").write_text(process.stderr + process.stdout)
    return process.stdout


def test_simulator_tutorial_finds_failure_mode(tmp_path):
    output = run_tutorial(tmp_path, "own-system.md", until="## A Scenic program")
    assert re.search(r"1\. .*(power.*delay|delay.*power)", output) and "Probability of failure" in output


@pytest.mark.slow
def test_scenic_tutorial_finds_counterexamples(tmp_path):
    run_tutorial(tmp_path, "own-system.md")
    assert open_run(tmp_path / "runs/scenic").counterexamples


@pytest.mark.slow
def test_onnx_tutorial_reduces_failures(tmp_path):
    output = run_tutorial(tmp_path, "onnx.md", "retrain.md")
    assert "does not survive the change of detector" in output
    before, after = json.loads((tmp_path / "hardened/summary.json").read_text())["rounds"]
    assert after["failures"]["count"] < before["failures"]["count"]
    cases = tomllib.loads((tmp_path / "tests/fog.suite.toml").read_text())["case"]
    results = ElementTree.parse(tmp_path / "junit.xml")
    assert len(results.findall(".//failure")) < len(results.findall(".//testcase")) == len(cases)
