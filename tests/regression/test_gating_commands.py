"""`suite check`, `compare` and the pytest plugin exit with 0 only if every case was judged and passed."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from falsifier import Rig, Setup, add_to_suite, check_suite, compare
from falsifier.cli import app
from falsifier.regression.cases import append_cases, read_suite

SCENARIO = """
from pathlib import Path
from falsifier import InputError, Real, Scenario, Space
from falsifier.plugins import load_object

class System:
    def __init__(self, rig):
        self.name, self.model = rig.detector, load_object(rig.detector)

    def __call__(self, scenes):
        return {"time": [0, 1]} | self.model(scenes["fog"][:, None].repeat(2, axis=1))

    def preflight(self, space):
        with Path("preflight.log").open("a") as log:
            print(self.name.split(":")[-1], space.nominal()["fog"][0], file=log)
        if self.name.endswith(":blind"):
            raise InputError("The model detects nothing.")

scenario = Scenario(Space(fog=Real(0, 1), length=Real(0, 1, unit="m")), "always[0:1] (gap > 0)", System)
"""
MODELS = """
import numpy as np
def weak(fog): return {"gap": 0.7 - fog}
def fixed(fog): return {"gap": 1.1 - fog}
def regressed(fog): return {"gap": fog - 0.2}
def partly_fixed(fog): return {"gap": 0.85 - fog}
def raising(fog): raise RuntimeError("out of memory")
def partly_nan(fog): return {"gap": np.where(fog > 0.85, np.nan, 1.0)}
def rejecting(fog): return fixed(fog) | {"rejected": np.ones(len(fog), bool)}
def truncated(fog): return fixed(fog) | {"length": np.ones(len(fog), int)}
blind = fixed
"""


def run_command(*arguments, exit_status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_status, result.output
    return result


def create_run(name, model="weak", *, seed=0, **setup):
    rig = Rig(detector=f"models.py:{model}")
    return Setup("foggy.py", rig=rig, **setup).run(budget=64, search="sobol", seed=seed, out=name)


def edit_file(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.fixture(autouse=True)
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("foggy.py").write_text(SCENARIO)
    Path("models.py").write_text(MODELS)
    result = create_run("run")
    add_to_suite("run", "cases.toml", count=3)
    Path("preflight.log").unlink()
    return result


@pytest.mark.parametrize("command", [("suite", "check", "cases.toml"), ("compare", "run")])
def test_failed_preflight_stops_the_command(command):
    assert "detects nothing" in run_command(*command, "--detector", "models.py:blind", exit_status=2).stderr


def test_preflight_runs_once_for_each_system():
    first, second, third = read_suite(Path("cases.toml"))
    cases = [first, replace(second, spec="always (gap > -9)"), replace(third, rig={"detector": "models.py:fixed"})]
    check_suite("cases.toml", cases=cases)
    check_suite("cases.toml", cases=cases, detector="models.py:regressed")
    assert Path("preflight.log").read_text().splitlines() == ["weak 0.5", "fixed 0.5", "regressed 0.5"]


def test_preflight_uses_the_settings_of_the_run():
    add_to_suite(create_run("narrow", settings={"fog": "0.75:1"}), "narrow.toml")
    check_suite("narrow.toml")
    compare("narrow", detector="models.py:fixed")
    assert Path("preflight.log").read_text().splitlines() == ["weak 0.75", "weak 0.75", "fixed 0.75"]


@pytest.mark.parametrize(("model", "exit_status"), [("weak", 0), ("raising", 3), ("rejecting", 1), ("truncated", 1)])
def test_known_failure_applies_only_to_violations(model, exit_status):
    add_to_suite("run", "known.toml", count=2, known_failure="not fixed")
    options = ("--detector", f"models.py:{model}", "--junit", "junit.xml")
    run_command("suite", "check", "known.toml", *options, exit_status=exit_status)
    tags = [child.tag for case in ElementTree.parse("junit.xml").iter("testcase") for child in case]
    assert tags == ["error" if exit_status else "skipped"] * 2


def test_known_failure_does_not_mask_neighbour_error():
    edit_file(
        "models.py", "blind =", 'def mixed(fog): return {"gap": np.where(fog > 0.5, np.nan, fog - 0.49)}\nblind ='
    )
    case = replace(read_suite(Path("cases.toml"))[0], scene={"fog": 0.495}, known_failure=True)
    result = check_suite("cases.toml", cases=[case], detector="models.py:mixed", neighbours=20)
    assert {each.outcome for each in result.cases[0].neighbours} == {"failed", "error"}
    assert not result.ok


def test_empty_selection_does_not_pass():
    assert not check_suite("cases.toml", cases=[]).ok


@pytest.mark.slow
def test_pytest_plugin_applies_the_gate():
    case = replace(read_suite(Path("cases.toml"))[0], known_failure=True)
    for model in ("weak", "raising", "truncated", "blind"):
        append_cases(Path(f"{model}.suite.toml"), [replace(case, name=model, rig={"detector": f"models.py:{model}"})])
    command = [sys.executable, "-m", "pytest", "-q", "--ignore", "cases.toml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "3 failed, 1 xfailed" in result.stdout and "detects nothing" in result.stdout


def test_junit_file_reports_a_failed_preflight():
    command = ("suite", "check", "cases.toml", "--junit", "junit.xml", "--detector")
    run_command(*command, "models.py:fixed")
    run_command(*command, "models.py:blind", exit_status=2)
    [case] = ElementTree.parse("junit.xml").iter("testcase")
    assert "detects nothing" in case.find("error").text


def test_case_follows_the_spec_of_its_scenario():
    assert check_suite("cases.toml", detector="models.py:fixed").ok
    edit_file("foggy.py", "gap > 0", "gap > 0.5")
    assert [each.outcome for each in check_suite("cases.toml", detector="models.py:fixed").cases] == ["failed"] * 3


def test_invalid_scenario_spec_is_rejected():
    edit_file("foggy.py", "always[0:1] (gap > 0)", "gap > 0")
    assert (
        "always" in run_command("suite", "check", "cases.toml", "--detector", "models.py:fixed", exit_status=2).stderr
    )


@pytest.mark.parametrize(
    ("sought", "requested", "expected"),
    [("sensor", None, "sensor"), (None, None, "perception"), ("sensor", "controller", "controller")],
)
def test_add_defaults_to_target_blame_of_run(stored_run, sought, requested, expected):
    blames = ("perception", "sensor", "controller")
    counterexample = tuple(
        replace(each, blame=blame) for each, blame in zip(stored_run.counterexamples, blames, strict=False)
    )
    result = replace(stored_run, counterexamples=counterexample, plan=replace(stored_run.plan, blame=sought))
    added = add_to_suite(result, "blamed.toml", blame=requested)
    assert [case.name for case in added.cases] == [f"foggy-{counterexample[blames.index(expected)].id}"]
    assert added.other_blame == (0 if requested else 2)


def test_case_preserves_spec_override():
    add_to_suite(create_run("explicit", spec="always (gap > 0.01)"), "explicit.toml")
    edit_file("foggy.py", "gap > 0", "gap > 0.5")
    assert check_suite("explicit.toml", detector="models.py:fixed").ok


def test_case_with_the_spec_as_text_and_no_units_is_a_duplicate(stored_run):
    cases = [replace(case, spec=stored_run.plan.spec, units={}) for case in read_suite(Path("cases.toml"))]
    append_cases(Path("old.toml"), cases)
    assert add_to_suite("run", "old.toml", count=3).duplicates == 3


@pytest.mark.parametrize("command", [("suite", "check", "cases.toml"), ("compare", "run")])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('unit="m"', 'unit="cm"', "'length' was stored with unit='m', and now has unit='cm'"),
        ("fog=Real(0, 1)", 'fog=Real(0, 100, unit="%")', "'fog' was stored with unit='', and now has unit='%'"),
    ],
)
def test_changed_unit_is_rejected(command, old, new, message):
    edit_file("foggy.py", old, new)
    assert message in run_command(*command, "--detector", "models.py:fixed", exit_status=2).stderr


def test_runs_with_different_units_are_not_compared():
    edit_file("foggy.py", 'unit="m"', 'unit="cm"')
    create_run("after")
    assert "unit='cm'" in run_command("compare", "run", "after", exit_status=2).stderr


@pytest.mark.parametrize(
    ("model", "exit_status", "cause"),
    [
        ("fixed", 0, ""),
        ("regressed", 1, "failed"),
        ("partly_fixed", 1, "failed"),
        ("partly_nan", 1, "ended in an error"),
        ("rejecting", 1, "rejected"),
        ("truncated", 1, "inconclusive"),
    ],
)
def test_compare_gates_on_every_scene(model, exit_status, cause):
    command = ("compare", "run", "--detector", f"models.py:{model}", "--json")
    assert json.loads(run_command(*command).stdout)["ok"] == (exit_status == 0)
    assert cause in run_command(*command, "--fail-on-violation", exit_status=exit_status).stderr


def test_compare_gate_does_not_pass_without_scenes():
    create_run("clean", "fixed")
    run_command("compare", "run", "clean", "--fail-on-violation")
    assert "no case" in run_command("compare", "clean", "clean", "--fail-on-violation", exit_status=1).stderr


def test_compare_gives_no_verdict_from_an_overwritten_model():
    edit_file("models.py", "0.7 - fog", "0.40 - fog")  # the counterexamples of the first run still fail
    after = create_run("after", seed=1)
    comparison = compare("run", "after")
    assert [each.id for each in comparison.having("undecided")] == [each.id for each in after.counterexamples]
    assert "has changed since the run" in comparison.notes[0]


def test_concurrent_additions_keep_every_case(stored_run):
    ids = [each.id for each in stored_run.counterexamples[:6]]
    barrier = Barrier(len(ids))

    def add_case(counterexample_id):
        barrier.wait()
        return add_to_suite(stored_run, "new/shared.toml", ids=[counterexample_id]).total

    with ThreadPoolExecutor(len(ids)) as executor:
        assert sorted(executor.map(add_case, ids)) == [1, 2, 3, 4, 5, 6]
    assert {case.name for case in read_suite(Path("new/shared.toml"))} == {f"foggy-{each}" for each in ids}
