"""The main job, from an installed copy, in a folder that has `scenarios/` and `monitors/` of its own."""

import json
import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HARD = ["--set=sun_elevation=-12", "--set=noise=1", "--set=fog=0", "--set=clearance=0.7", "--workers=1"]


def run_command(*arguments, **options):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_search(tmp_path, source):
    """The new environment borrows the libraries of this one, but not its falsifier."""
    venv.create(tmp_path / "env")
    python, project, package = tmp_path / "env/bin/python", tmp_path / "project", tmp_path / "source"
    libraries = Path(run_command(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    (libraries / "borrowed.pth").write_text(site.getsitepackages()[0])
    pip, options = [python, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        shutil.copytree(ROOT, package, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info"))
        run_command(*pip, "wheel", *options, "--wheel-dir", tmp_path, package)
    run_command(*pip, "install", *options, *(tmp_path.glob("*.whl") if source == "wheel" else [f"git+{ROOT.as_uri()}"]))
    run_command("chmod", "-R", "a-w", libraries / "falsifier")

    shutil.copytree(ROOT / "examples/scenic", project / "scenarios")
    for directory in ("scenarios", "monitors"):
        (project / directory).mkdir(exist_ok=True)
        (project / directory / "__init__.py").write_text("raise ImportError('this is not falsifier')")
    (project / "monitors/safe.stl").write_text("always (brake < 0.1)")
    inside = {"cwd": project, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}

    def run_falsifier(*arguments):
        return json.loads(run_command(python, "-m", "falsifier", *arguments, "--json", **inside))

    assert run_command(python, "-c", "import falsifier; print(falsifier.__file__)", **inside).startswith(str(libraries))
    summary = run_falsifier("run", "phantom-braking", "--budget=12", "--spec=monitors/safe.stl", *HARD)
    assert any(each["blame"] == "perception" for each in summary["counterexamples"])
    assert "It fails" in (project / summary["report"]).read_text()
    summary = run_falsifier("run", "scenarios/jaywalker.scenic", "--budget=2", "--workers=1")
    assert summary["passed"] + summary["failed"] > 0
    assert Path(project, run_falsifier("new", "scenarios/mine")["path"]).is_file()
