import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from falsifier import Effort, Frames, InputError, Rig, Setup, SystemUnderTestError, harden, open_run
from falsifier.analysis.binomial import ProportionEstimate
from falsifier.cli import app
from falsifier.hardening.fine_tuning import _crop_examples, create_dataset_sampler, fine_tune_network
from falsifier.hardening.html_report import render_page
from falsifier.hardening.results import Hardening, RoundResult
from falsifier.perception.reference import WEIGHTS

SMALL_EFFORT = Effort(budget=6, frames=24, steps=2, trials=6)
STEERING_MODEL_OPTIONS = {"pixels": "0..1", "channels": "rgb", "batch": "8"}


class ConstantModel(torch.nn.Module):
    """A lane model that sees nothing, and says that the lane lies `left` metres aside."""

    def __init__(self, left):
        super().__init__()
        self.left = torch.nn.Parameter(torch.full((3,), left))

    def forward(self, frames):
        return self.left.expand(len(frames), 3)


def make_constant_model_setup(left):
    return Setup(
        "lane-keeping",
        rig=Rig(detector=ConstantModel(left), detector_options=STEERING_MODEL_OPTIONS, camera={"size": "32x16"}),
    )


def test_command_trains_reference_detector_without_modifying_packaged_weights(tmp_path):
    shipped = (WEIGHTS / "detector.safetensors").read_bytes()
    arguments = [
        "harden",
        "phantom-braking",
        *["--set=sun_elevation=-12", "--set=noise=1", "--set=fog=0", "--set=clearance=0.7", "--set=speed=60:70"],
        "--spec=always (brake < 0.1)",
        f"--out={tmp_path}",
        "--workers=1",
        "--json",
    ]
    arguments += [f"--{name}={value}" for name, value in vars(SMALL_EFFORT).items()]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output
    summary = json.loads(result.stdout)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    before, after = summary["rounds"]
    assert before["model"] == "reference" and before["counterexamples"] > 0
    assert after["failures"]["count"] == before["failures"]["count"] - after["mended"] + after["broken"]
    assert open_run(after["run"]).plan.setup["rig"]["detector"] == after["model"]
    new, old = load_file(after["model"]), load_file(WEIGHTS / "detector.safetensors")
    assert new.keys() == old.keys() and not torch.equal(new["out.weight"], old["out.weight"])
    assert (WEIGHTS / "detector.safetensors").read_bytes() == shipped

    frames = Frames(tmp_path / "round-1/data")
    pixels, boxes, _, _ = create_dataset_sampler([frames])(len(frames), np.random.default_rng(0))
    drawn = {each.tobytes(): own[own[:, 2] > 0].tolist() for each, own in zip(pixels, boxes, strict=True)}
    assert drawn == {frames.read_pixels(i).tobytes(): frames[i][1]["whole_boxes"].tolist() for i in range(len(frames))}

    again = CliRunner().invoke(app, arguments)
    assert again.exit_code == 2 and "already holds summary.json" in again.output


def test_custom_trainer_receives_model_copy_and_all_datasets(tmp_path):
    setup, calls = make_constant_model_setup(3.0), []

    def train_model(model, data, out):
        calls.append((model.left[0].item(), data, list(out.iterdir()), Frames(data[-1])[0][1].shape))
        model.left.data -= 1
        return model

    result = harden(setup, tmp_path, 2, SMALL_EFFORT, train=train_model)
    data = [tmp_path / f"round-{number}/data" for number in (1, 2)]
    assert calls == [(3, data[:1], [], (3,)), (2, data, [], (3,))]
    assert [each.model.left[0].item() for each in result.rounds] == [3, 2, 1]
    assert result.before.model is setup.rig.detector
    assert load_file(tmp_path / "round-2/model/state.safetensors")["left"].tolist() == [1, 1, 1]
    assert result.after.accuracy["error"] < result.before.accuracy["error"]

    network = fine_tune_network("lane", None, create_dataset_sampler([Frames(data[0])]), 2, 0, torch.device("cpu"))
    change = (network.out - load_file(WEIGHTS / "lane.safetensors")["out"]).abs().max()
    assert 0 < change < 0.01


@pytest.mark.parametrize(
    ("train", "error", "message"),
    [
        (lambda model, data, out: None, InputError, "returned nothing"),
        (lambda model, data, out: 1 / 0, SystemUnderTestError, "ZeroDivisionError"),
    ],
)
def test_trainer_error_preserves_earlier_results(tmp_path, train, error, message):
    with pytest.raises(error, match=message):
        harden(make_constant_model_setup(3.0), tmp_path, 1, SMALL_EFFORT, train=train)
    assert len(json.loads((tmp_path / "summary.json").read_text())["rounds"]) == 1
    assert len(Frames(tmp_path / "round-1/data")) > 0


def test_harden_stops_without_perception_failures(tmp_path):
    setup = replace(make_constant_model_setup(0.0), spec="always (speed > -1 m/s)")
    result = harden(setup, tmp_path, 3, SMALL_EFFORT, train=lambda model, data, out: 1 / 0)
    assert len(result.rounds) == 1 and "Nothing was trained" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("setup", "train", "message"),
    [
        (make_constant_model_setup(0.0), None, "--train file.py:name"),
        (make_constant_model_setup(0.0), lambda model: model, r"must take \(model, data, out\)"),
        (Setup("lead-brake", rig=Rig(detector="truth")), None, "nothing to harden"),
        (Setup("examples/water_tank.py"), None, "no camera"),
    ],
)
def test_untrainable_setup_is_rejected_before_search(tmp_path, setup, train, message):
    with pytest.raises(InputError, match=message):
        harden(setup, tmp_path, train=train)
    assert not list(tmp_path.iterdir())


def test_crop_keeps_boxes_aligned_with_pixels():
    frames, boxes = np.zeros((1, 128, 256, 3), np.uint8), np.float32([[[10, 20, 30, 50], [50, 100, 60, 120]]])
    frames[0, 20:50, 10:30] = frames[0, 100:120, 50:60] = 1
    strip, cut, _, weights = _crop_examples((frames, boxes, np.zeros((1, 2), int), np.ones((1, 2))), 64)
    rows, columns = np.nonzero(strip[0, ..., 0])
    assert cut[0].tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], [0, 0, 0, 0]]
    assert weights.tolist() == [[1, 0]]


@pytest.mark.parametrize(("mended", "broken", "verdict"), [(6, 0, "fell"), (5, 0, "chance"), (1, 9, "rose")])
def test_report_claims_only_significant_changes(tmp_path, mended, broken, verdict):
    # Six of six is the least that a two-sided sign test accepts at 5%: 2 / 2**6.
    def make_round(number, failed, *changes):
        rate = ProportionEstimate.from_counts(failed, 100)
        return RoundResult(number, "<script>.onnx", 0, tmp_path, 10, 1, rate, rate, *changes, {"recall": 0.9})

    html = render_page(
        Hardening(tmp_path, (make_round(0, 20, 0, 0), make_round(1, 20 - mended + broken, mended, broken))),
        Setup("<b>"),
    )
    assert verdict in html.partition("<h1")[2].partition("</h1>")[0]
    assert "<script>" not in html and "&lt;script&gt;.onnx" in html and "&lt;b&gt;" in html
