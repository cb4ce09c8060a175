import csv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import scenariogeneration
import xmlschema
from typer.testing import CliRunner

from falsifier import Choice, InputError, Real, Rig, Setup, Space, export_csv, export_openscenario, falsify, replay
from falsifier.cli import app
from falsifier.scenarios.driving import Actor, Stage, driving

SCHEMAS = Path(scenariogeneration.__file__).parents[1] / "schemas"
SCENARIO = """
from falsifier import Choice, Real, Space
from falsifier.scenarios.driving import Actor, Stage, driving

def stage(scenes):
    others = [Actor("adult", ahead=80, left=6), Actor("cone", ahead=80, left=-6)]
    return Stage(20, [Actor("suv", ahead=scenes["gap"], speed=5), *others], curvature=0.002, straight=100)

def coast(seen):
    return {"acceleration": -1.0}

scenario = driving(Space(gap=Real(20, 30), tag=Choice('<&"霧')), stage)
"""


def test_csv_contains_all_episodes_and_escapes_formulas(tmp_path):
    space = Space(**{"id": Real(-1, 1), "=name": Choice('=1+1,"霧"')})
    result = falsify(lambda s: {"time": [0], "y": s["id"][:, None]}, space, "y > 0", budget=20, search="sobol")
    with export_csv(result, tmp_path).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["id"]) for row in rows] == list(range(1, 21))
    assert {row["'=name"] for row in rows} == {'\'=1+1,"霧"'}
    assert all(float(row["scene.id"]) == float(row["robustness"]) for row in rows)
    with pytest.raises(InputError, match="already holds"):
        export_csv(result, tmp_path)


def test_openscenario_is_valid_and_matches_the_replay(tmp_path):
    (file := tmp_path / "road.py").write_text(SCENARIO)
    result = Setup(file, rig=Rig(detector="truth", controller=f"{file}:coast")).run(budget=1, out=tmp_path)
    CliRunner().invoke(app, ["export", str(tmp_path), "--format", "openscenario"], catch_exceptions=False)
    play = ElementTree.parse(tmp_path / "openscenario/counterexample-1.xosc")
    xmlschema.validate(play, SCHEMAS / "OpenSCENARIO_1_2.xsd")
    road = tmp_path / "openscenario" / play.find("RoadNetwork/LogicFile").get("filepath")
    xmlschema.XMLSchema11(SCHEMAS / "opendrive_17_core.xsd").validate(road)
    assert '<&\\"霧' in play.find("FileHeader").get("description")

    def compute_bumper_position(index, side):
        box, line = play.findall(".//BoundingBox")[index], play.findall(".//Polyline")[index]
        reach = float(box.find("Center").get("x")) + side * float(box.find("Dimensions").get("length")) / 2
        return np.array([float(each.get("x")) for each in line.iter("WorldPosition")]) + reach

    trace = replay(tmp_path, result.counterexamples[0].id).trace
    assert [float(each.get("time")) for each in play.find(".//Polyline")] == pytest.approx(trace["time"])
    gap = compute_bumper_position(1, -1)[: len(trace["time"])] - compute_bumper_position(0, 1)
    assert gap[:-1] == pytest.approx(trace["gap"][:-1], abs=1e-6)


def test_openscenario_runs_to_the_time_limit(tmp_path):
    def build_stage(scenes):
        return Stage(30, [Actor("suv", ahead=scenes["gap"], speed=10, brake_at=4, deceleration=5)])

    scenario = driving(Space(gap=Real(20, 21)), build_stage, seconds=9)
    result = Setup(scenario, rig=Rig(detector="truth", controller=lambda observation: {"acceleration": 0.0})).run(
        budget=1
    )
    play, road = map(ElementTree.parse, export_openscenario(result, tmp_path))
    assert float(play.find("Storyboard/StopTrigger//SimulationTimeCondition").get("value")) == pytest.approx(9)
    ego, lead = play.findall(".//Polyline")
    assert float(ego[-1].get("time")) < 1.2 and float(lead[-1].get("time")) == pytest.approx(9)
    # The lead car brakes after the recorded crash: 4 s at 10 m/s, then 10 m to stop.
    positions = [float(each.get("x")) for each in lead.iter("WorldPosition")]
    assert positions[-1] - positions[0] == pytest.approx(50)
    assert float(road.find("road").get("length")) > 30 * 9
