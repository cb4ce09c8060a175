import json
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from falsifier import Rig, Setup, add_to_suite, check_suite, compare
from falsifier.cli import app
from falsifier.regression.cases import append_cases, read_suite

SCENARIO = """
from falsifier import Choice, Real, Scenario, Space
from falsifier.plugins import load_object

def build(rig):
    sees = load_object(rig.detector)
    return lambda scenes: {"time": [0], "gap": sees(scenes["fog"])[:, None]}

scenario = Scenario(Space(fog=Real(0, 1), idle=Real(0, 1), tag=Choice('<a b="霧">')), "always (gap > 0)", build)
"""
MODELS = """
import numpy as np
def weak(fog): return 0.7 - fog
def good(fog): return 2 - fog
def moved(fog): return np.minimum(0.85 - fog, fog - 0.1)
"""


def run_command(*arguments, status=0):
    process = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert process.exit_code == status, process.output
    return process


def run_pytest(*arguments):
    return subprocess.run([sys.executable, "-m", "pytest", "-q", *arguments], capture_output=True, text=True)


@pytest.fixture
def suite(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("foggy.py").write_text(SCENARIO)
    Path("models.py").write_text(MODELS)
    Setup("foggy.py", rig=Rig(detector="models.py:weak")).run(budget=64, search="sobol", out="run")
    run_command("suite", "add", "run", "tests/cases.yaml", "--count", 3)
    return Path("tests/cases.yaml")


def test_relocated_suite_fails_until_model_is_fixed(suite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("project").rename("moved")
    run_command("suite", "check", "moved" / suite, "--junit", "junit.xml", status=1)
    assert ["'gap > 0' is false" in each.text for each in ElementTree.parse("junit.xml").iter("failure")] == [True] * 3
    run_command("suite", "check", "moved" / suite, "--detector", "moved/models.py:good", "--neighbours", 4)
    failing = run_pytest("moved/tests").stdout
    assert "3 failed" in failing and "'gap > 0' is false" in failing
    Path("moved/tests/conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--set')")
    assert "3 passed" in run_pytest("moved" / suite, "--detector", "moved/models.py:good", "--set", "theirs").stdout


def test_add_preserves_edits_and_skips_duplicates(suite):
    text = suite.read_text().replace("note =", '# mine\nknown_failure = "later"\nnote =')
    edited = ("\ufeff" + text).replace("\n", "\r\n").encode()
    suite.write_bytes(edited)
    assert "3 known failure" in run_command("suite", "check", suite).stdout
    assert "now passes" in run_command("suite", "check", suite, "--detector", "models.py:good").stdout
    added = add_to_suite("run", suite, count=5)
    assert (len(added.cases), added.duplicates) == (2, 3)
    assert suite.read_bytes().startswith(edited[: edited.index(b"[end]")])
    assert len(tomllib.loads(suite.read_text("utf-8-sig"))["case"]) == 5
    run_command("suite", "check", suite, status=1)


def test_truncated_suite_is_rejected(suite):
    text = suite.read_text()
    for offset in range(text.index("[[case]]"), text.index("[end]") + 4, 7):
        suite.write_text(text[:offset])
        assert "truncated" in run_command("suite", "check", suite, status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("suite = 1", "suite = 2", "newer"),
        ("suite = 1", 'suite = "1"', "no quotes"),
        ("[case.units]", '[case.units]\nspec = "always (gap > 1)"', "`spec` is in [case.units]"),
        ("seed =", "sead =", "'seed'?"),
        ("[end]", "[end]\nseed = 1", "after [end]"),
    ],
)
def test_invalid_suite_is_reported_and_not_modified(suite, old, new, message):
    suite.write_text(text := suite.read_text().replace(old, new))
    assert message in run_command("suite", "add", "run", suite, status=2).stderr
    assert "not a JUnit file" in run_command("suite", "check", suite, "--junit", suite, status=2).stderr
    assert suite.read_text() == text


def test_suite_accepts_new_factor_and_reports_removed_factor(suite):
    Path("foggy.py").write_text(SCENARIO.replace("Space(", "Space(rain=Real(0, 1), "))
    assert check_suite(suite, detector="models.py:good").ok
    Path("foggy.py").write_text(SCENARIO.replace("idle=Real(0, 1), ", ""))
    assert "'idle'" in run_command("suite", "check", suite, status=2).stderr


def test_neighbours_detect_overfitted_model(suite):
    fogs = [case["scene"]["fog"] for case in tomllib.loads(suite.read_text())["case"]]

    def compute_memorised_margin(fog):
        return f"import numpy as np\ndef sees(fog): return np.where(np.isin(fog, {fog}), 1, 0.7 - fog)"

    Path("cheat.py").write_text(compute_memorised_margin(fogs))
    assert check_suite(suite, detector="cheat.py:sees").ok
    result = check_suite(suite, detector="cheat.py:sees", neighbours=8)
    assert not result.ok
    assert all(abs(near.scene["fog"] - c.case.scene["fog"]) <= 0.05 for c in result.cases for near in c.neighbours)


def test_compare_accepts_two_runs_or_two_models(suite):
    Setup("foggy.py", rig=Rig(detector="models.py:moved")).run(budget=64, search="sobol", seed=1, out="after")
    for compared in (compare("run", "after"), compare("run", detector="models.py:moved")):
        for change, low, high in (("fixed", 0.7, 0.85), ("still_failing", 0.85, 1), ("newly_failing", 0, 0.1)):
            assert compared.having(change) and all(low <= c.scene["fog"] <= high for c in compared.having(change))
    assert "Newly failing" in run_command("compare", "run", "after").stdout
    assert json.loads(run_command("compare", "run", "run", "--json").stdout)["fixed"] == 0


def test_plugin_import_loads_no_large_dependencies():
    code = "import sys, falsifier.regression.plugin; sys.exit(bool({'numpy', 'typer'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_demo_suite_fails_with_reference_detector_and_passes_with_truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_to_suite(Setup("lead-brake").run(stop_at=5, budget=1000), "demo.toml")
    run_command("suite", "check", "demo.toml", status=1)
    run_command("suite", "check", "demo.toml", "--detector", "truth")
    assert run_pytest("demo.toml", "--detector", "truth").returncode == 0


def test_compare_accepts_settings_and_seed(suite):
    clear = json.loads(run_command("compare", "run", "--set", "fog=0.1", "--json").stdout)
    assert clear["fixed"] > 0 and clear["still_failing"] == clear["newly_failing"] == 0
    assert "one value" in run_command("compare", "run", "--set", "fog=0:0.5", status=2).stderr
    assert "either a second run" in run_command("compare", "run", "run", "--set", "fog=0.1", status=2).stderr
    drawn = [compare("run", settings={"fog": 1}, passes=10, seed=seed).having("newly_failing") for seed in (1, 1, 2)]
    assert len(drawn[0]) == 10 and drawn[0] == drawn[1] != drawn[2]


def test_neighbours_accept_value_outside_run_range(suite):
    Setup("foggy.py", {"fog": "0.6:1"}, rig=Rig("models.py:weak")).run(budget=16, search="sobol", out="narrow")
    add_to_suite("narrow", "narrow.toml", count=2)
    result = check_suite("narrow.toml", settings={"fog": 0.1}, neighbours=600)
    assert result.ok and [each.tried for each in result.cases] == [600, 600]


@pytest.mark.parametrize("name", ['<a href="x">&amp;]]>', "霧 'é' 🚗", "a\x00\x1b[31m\uffff", "two\nlines\t"])
def test_junit_escapes_case_names(suite, name):
    first, second, _ = read_suite(suite)
    odd = Path("tests/<&'\">.toml")
    append_cases(odd, [replace(first, name=name), replace(second, known_failure=name)])
    run_command("suite", "check", odd, "--junit", "junit.xml", status=1)
    failing, excused = ElementTree.parse("junit.xml").iter("testcase")
    kept = name.translate(dict.fromkeys((0, 0x1B, 0xFFFF), "\ufffd"))
    assert (failing.get("name"), failing.get("classname"), [each.tag for each in failing]) == (
        kept,
        odd.name,
        ["failure"],
    )
    assert excused.find("skipped").get("message") == f"Known failure: {kept}"


@pytest.mark.parametrize("limit", ["CASES", "BYTES"])
def test_suite_over_size_limit_is_neither_written_nor_read(suite, monkeypatch, limit):
    before = suite.read_bytes()
    maximum = {"CASES": 3, "BYTES": len(before)}[limit]
    monkeypatch.setattr(f"falsifier.regression.cases.MAX_{limit}", maximum)
    assert f"limit of {maximum:,}" in run_command("suite", "add", "run", suite, "--count", 5, status=2).stderr
    assert suite.read_bytes() == before
    monkeypatch.setattr(f"falsifier.regression.cases.MAX_{limit}", maximum - 1)
    assert "past the limit" in run_command("suite", "check", suite, status=2).stderr
