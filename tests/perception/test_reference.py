import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from falsifier.core.devices import Device
from falsifier.errors import InputError
from falsifier.loop.camera import Camera
from falsifier.perception import training
from falsifier.perception.networks import PackedConv
from falsifier.perception.reference import WEIGHTS, Regressor, load_reference, load_weights, save_weights
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.driving import lessons
from falsifier.scenarios.driving.random_states import sample_states
from falsifier.scenarios.driving.steering import compute_lane_offsets

CPU = torch.device("cpu")


def test_detector_meets_recall_and_precision_on_unseen_scenes():
    scores = lessons.score_detector(
        load_reference("detector", CPU), Camera(), 1000, np.random.default_rng(2027), **lessons.CLEAR_DAYLIGHT
    )
    assert scores["car"]["count"] > 500
    assert scores["car"]["recall"] >= 0.98 and scores["car"]["precision"] >= 0.98


def test_detector_accepts_other_frame_size():
    scores = lessons.score_detector(
        load_reference("detector", CPU), Camera(640, 360), 100, np.random.default_rng(1), **lessons.CLEAR_DAYLIGHT
    )
    assert scores["car"]["recall"] > 0.9


def test_lane_model_meets_error_bound_on_unseen_scenes():
    state = sample_states(200, np.random.default_rng(2027), steering=True, **lessons.CLEAR_DAYLIGHT)
    errors = np.abs(load_reference("lane", CPU)(Rasteriser(Camera()).render(state)) - compute_lane_offsets(state))
    assert np.median(errors) < 0.15


def test_shipped_weights_are_small():
    sizes = {path.stem: path.stat().st_size for path in WEIGHTS.glob("*.safetensors")}
    assert sizes.keys() == {"detector", "lane", "robot"} and max(sizes.values()) < 2_000_000


def test_training_reduces_loss_and_weights_round_trip(tmp_path):
    losses, before = [], torch.get_rng_state()
    network = training.train_network(lessons.DETECTOR, 40, 0, CPU, progress=losses.append)
    assert np.mean(losses[-5:]) < 0.85 * np.mean(losses[:5])
    assert torch.equal(torch.get_rng_state(), before)
    save_weights(network, "detector", tmp_path / "new.safetensors")
    frames = Rasteriser(Camera()).render(sample_states(4, np.random.default_rng(0)))
    with torch.no_grad():
        expected = network(torch.from_numpy(frames)).numpy()
    assert Regressor(load_weights(tmp_path / "new.safetensors", "detector"), CPU)(frames) == pytest.approx(
        expected, abs=1e-3
    )
    with pytest.raises(FileExistsError):
        save_weights(network, "detector", tmp_path / "new.safetensors")


@pytest.mark.parametrize(
    "metadata, message",
    [
        (None, "not written by `falsifier train`"),
        ({"falsifier_format": "2", "task": "detector"}, "has format 2"),
        ({"falsifier_format": "1", "task": "lane"}, "holds a lane model"),
        ({"falsifier_format": "1", "task": "detector"}, "does not hold the tensors"),
    ],
)
def test_incompatible_weights_raise_input_error(tmp_path, metadata, message):
    save_file({"weight": torch.zeros(1)}, tmp_path / "other.safetensors", metadata)
    with pytest.raises(InputError, match=message):
        load_weights(tmp_path / "other.safetensors", "detector")


def test_truncated_weights_raise_input_error(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes((WEIGHTS / "detector.safetensors").read_bytes()[:50_000])
    with pytest.raises(InputError, match="Could not read the weights"):
        load_weights(tmp_path / "cut.safetensors", "detector")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch build has no oneDNN.")
def test_private_onednn_operators_match_conv2d():
    """Fails if torch removes or changes the private operators that `PackedConv` calls."""
    conv, x = torch.nn.Conv2d(3, 8, 3, 2, 1), torch.rand(2, 3, 16, 32)
    with torch.no_grad():
        torch.testing.assert_close(PackedConv(conv, relu=True)(x), conv(x).relu())


def test_device_and_model_source_are_parsed_without_torch():
    code = (
        "import sys; from falsifier.core.devices import Device; from falsifier.models.source import ModelSource\n"
        "assert Device('cuda:1').is_cuda and ModelSource.from_value('truth').kind == 'truth'\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("cuda, mps, expected", [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_auto_device_prefers_cuda_then_mps_then_cpu(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert Device("auto").to_torch().type == expected
    if not cuda:
        with pytest.raises(InputError, match="no cuda device"):
            Device("cuda").to_torch()
