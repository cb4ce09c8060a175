"""The commands on the camera loop, as a user types them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from falsifier import Setup
from falsifier.cli import app
from falsifier.scenarios import load

MAIN_WITHOUT_EXTRAS = (
    "import sys; sys.modules.update(scenic=None, pybullet=None, skopt=None); from falsifier.cli import main; main()"
)


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def invoke_json(*arguments):
    result = invoke_cli(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_in_subprocess(*arguments):
    """Where scenic, pybullet and skopt cannot be imported."""
    process = subprocess.run(
        [sys.executable, "-c", MAIN_WITHOUT_EXTRAS, *map(str, arguments), "--json"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def get_perception_failures(summary):
    return [failure for failure in summary["counterexamples"] if failure["blame"] == "perception"]


def test_perception_failures_replay_and_pass_with_truth(tmp_path):
    hard = ["--set=speed=58:60", "--set=rain=0.7:1", "--set=fog=0:0.5", "--set=impact=25:45", "--set=walking_speed=3:5"]
    summary = invoke_json("run", "hidden-child", "--budget", 24, "--out", tmp_path, *hard)
    failures = get_perception_failures(summary)
    assert len(failures) >= 3 and summary["min_distance"] >= 0.1
    replayed = run_in_subprocess("replay", tmp_path, failures[0]["id"])
    assert (replayed["outcome"], replayed["robustness"]) == ("failed", failures[0]["robustness"])
    assert invoke_json("replay", tmp_path, failures[0]["id"], "--detector", "truth")["outcome"] == "passed"
    assert Image.open(tmp_path / "episode.gif").n_frames > 10
    assert np.asarray(Image.open(tmp_path / "sheet.png")).std() > 10


@pytest.mark.slow
def test_demo_finds_distinct_reproducible_failures(tmp_path):
    daylight = ["--set=fog=0:0.5", "--set=sun_elevation=5:80"]
    summary = run_in_subprocess("run", "phantom-braking", *daylight, "--budget", 400, "--out", tmp_path)
    failures = get_perception_failures(summary)
    space = load("phantom-braking").space.set(fog=(0, 0.5), sun_elevation=(5, 80))
    assert len(failures) >= 20
    scenes = space.scenes([each["scene"] for each in failures])
    assert space.distance(scenes, scenes)[np.triu_indices(len(failures), 1)].min() >= 0.1
    for each in failures[::4]:
        assert invoke_json("replay", tmp_path, each["id"])["robustness"] == each["robustness"]
        assert invoke_json("replay", tmp_path, each["id"], "--detector", "truth")["outcome"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lead-brake", "stopped-car", "slow-car", "cut-in"])
def test_search_finds_a_perception_failure_of_the_reference_detector(name):
    assert Setup(name).run(budget=1000, stop_at=1, workers=1).blame_counts.get("perception")


def test_new_scenario_runs_and_is_not_overwritten(tmp_path):
    path = invoke_json("new", tmp_path / "breakdown")["path"]
    summary = invoke_json("run", path, "--budget", 8, "--detector", "truth", "--out", tmp_path / "run")
    assert summary["episodes"] == 8 and summary["passed"] > 0
    assert invoke_cli("new", path).exit_code == 2


def test_render_writes_frames_whose_labels_match_their_masks(tmp_path):
    invoke_json(
        "render", "hidden-child", "--count", 5, "--size", "320x180", "--set", "fog=0", "--maps", "--out", tmp_path
    )
    coco = json.loads((tmp_path / "annotations.json").read_text())
    names = {each["id"]: each["name"] for each in coco["categories"]}
    assert len(coco["images"]) == 5 and {names[each["category_id"]] for each in coco["annotations"]} == {
        "car",
        "person",
    }
    for image in coco["images"]:
        assert Image.open(tmp_path / "images" / image["file_name"]).size == (320, 180)
        mask = np.asarray(Image.open(tmp_path / "masks" / image["file_name"]))
        depth = np.load((tmp_path / "depths" / image["file_name"]).with_suffix(".npy"))
        for each in (each for each in coco["annotations"] if each["image_id"] == image["id"]):
            rows, columns = np.nonzero(mask == each["instance"])
            assert each["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
            assert each["area"] == len(rows) and 0 < each["visible"] <= 1
            assert each["distance"] == pytest.approx(depth[rows, columns].mean(), abs=3)
    assert "already holds" in invoke_cli("render", "hidden-child", "--out", tmp_path).output


def test_run_accepts_trained_weights(tmp_path):
    from falsifier.perception.reference import WEIGHTS

    weights = tmp_path / "lane.safetensors"
    invoke_json("train", "lane", "--steps", 2, "--from", WEIGHTS / "lane.safetensors", "--out", weights)
    assert (
        invoke_json("run", "lane-keeping", "--budget", 4, "--detector", weights, "--out", tmp_path / "run")["passed"]
        > 0
    )
    assert "never overwritten" in invoke_cli("train", "lane", "--out", weights).output


@pytest.mark.parametrize(
    "words, hint",
    [
        (["lead-break"], "'lead-brake'"),
        (["lead-brake", "--set", "fgo=1"], "'fog'"),
        (["lead-brake", "--set", "fog=0.8:0.2"], "empty"),
        (["lead-brake", "--set", "body=sedna"], "'sedan'"),
        (["lead-brake", "--spec", "always (gapp > 0)"], "'gap'"),
        (["lead-brake", "--search", "sobel"], "'sobol'"),
        (["lead-brake", "--physics", "bulet"], "'bullet'"),
        (["lead-brake", "--renderer", "rastre"], "'raster'"),
        (["lead-brake", "--device", "cpuu"], "'cpu'"),
        (["lead-brake", "--detector", "thruth"], "'truth'"),
    ],
)
def test_invalid_input_exits_with_status_2(tmp_path, words, hint):
    result = invoke_cli("run", *words, "--budget", 2, "--out", tmp_path / "run")
    assert result.exit_code == 2 and hint in result.output and "Traceback" not in result.output
    assert not (tmp_path / "run").exists()
