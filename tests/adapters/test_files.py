"""A detector of red blocks, in each layout and file format, must give the same boxes. No file may run code."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from falsifier.errors import InputError
from falsifier.models.loader import load_perception
from falsifier.perception.networks import DetectorNetwork
from falsifier.perception.reference import Detector, save_weights

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:torch.tensor results are registered"
)

BASE_OPTIONS = {"pixels": "0..1", "channels": "rgb", "classes": "person,car"}


class RedBlockDetector(nn.Module):
    """Takes NCHW RGB from 0 to 1, unless `raw`: then NHWC BGR uint8."""

    def __init__(self, head="rows", raw=False):
        super().__init__()
        self.head, self.raw, self.level = head, raw, nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        x = x.permute(0, 3, 1, 2).flip(1) / 255 if self.raw else x
        red = (x[:, 0] - x[:, 2] > self.level).float()
        columns, rows = red.amax(1), red.amax(2)
        corner = torch.stack([columns.argmax(1), rows.argmax(1)], 1).float()[:, None]
        size = torch.stack([columns.sum(1), rows.sum(1)], 1)[:, None]
        score = 0.9 * rows.amax(1)[:, None, None]
        corners, centred = torch.cat([corner, corner + size], 2), torch.cat([corner + size / 2, size], 2)
        zero = score * 0
        if self.head == "rows":
            return torch.cat([corners, score, zero + 1], 2)
        if self.head == "unbatched":
            keep = score[0, :, 0] > 0
            return corners[0][keep], (zero + 1).long()[0, :, 0][keep], score[0, :, 0][keep]
        if self.head == "detr":
            logits = torch.cat([zero - 5, 10 * score - 4, zero], 2)
            return {"logits": logits, "pred_boxes": centred / torch.tensor([x.shape[3], x.shape[2]] * 2)}
        probabilities = [score, zero, zero + 1] if self.head == "yolov5" else [zero, score]
        best = torch.cat([centred, *probabilities], 2)
        grid = torch.cat([best * 0.98, best, best * 0], 1)  # the first is for non-maximum suppression to remove
        return grid if self.head == "yolov5" else grid.transpose(1, 2)


def export_model(model, example, path, dynamic=False, metadata=None):
    if path.suffix == ".pt2":
        shapes = ({0: torch.export.Dim("batch")},) if dynamic else None
        torch.export.save(torch.export.export(model, (example,), dynamic_shapes=shapes), path)
    else:
        axes = {"x": {0: "batch"}} if dynamic else None
        torch.onnx.export(model, (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
        stored = onnx.load(path)
        onnx.helper.set_model_props(stored, {name: str(value) for name, value in (metadata or {}).items()})
        onnx.save(stored, path)
    return path


def load_model(source, outputs=None, **options):
    return load_perception(source, "detector", outputs, "cpu", options)


def assert_blocks_detected(detections):
    assert detections.valid.tolist() == [[True], [False], [True]]
    np.testing.assert_allclose(detections.boxes[detections.valid], [[8, 12, 40, 28], [48, 20, 88, 44]], atol=0.01)
    assert detections.labels[detections.valid].tolist() == [0, 0]


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("head", ["rows", "yolov5", "yolov8", "detr", "unbatched"])
def test_head_decodes_in_each_file_format(frames, tmp_path, suffix, head):
    path = export_model(RedBlockDetector(head), torch.ones(1, 3, 48, 96), tmp_path / f"model{suffix}")
    options = {} if head in ("rows", "unbatched") else {"head": head}
    assert_blocks_detected(load_model(path, **BASE_OPTIONS, **options)(frames))


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_input_options_are_read_from_file(frames, tmp_path, suffix):
    raw = export_model(
        RedBlockDetector(raw=True), torch.zeros(2, 96, 192, 3, dtype=torch.uint8), tmp_path / f"raw{suffix}"
    )
    assert_blocks_detected(load_model(raw, channels="bgr", classes="person,car")(frames))
    with pytest.raises(InputError, match="fixes its batch at 2"):
        load_model(raw, channels="bgr", batch="4")
    half = export_model(
        RedBlockDetector().half(), torch.zeros(2, 3, 48, 96).half(), tmp_path / f"half{suffix}", dynamic=True
    )
    for batch in (1, 2, 5):
        assert_blocks_detected(load_model(half, **BASE_OPTIONS, batch=batch)(frames))


def test_missing_options_raise_input_error(frames, tmp_path):
    path = export_model(RedBlockDetector(), torch.zeros(1, 3, 192, 192), tmp_path / "model.onnx")
    with pytest.raises(InputError, match=r"(?s)pixels=0\.\.1.*channels=rgb"):
        load_model(path)
    with pytest.raises(InputError, match="resize=letterbox"):
        load_model(path, **BASE_OPTIONS)(frames)
    for resize in ("letterbox", "stretch", "pad"):
        assert_blocks_detected(load_model(path, **BASE_OPTIONS, resize=resize)(frames))


@pytest.mark.parametrize(
    ("head", "more"), [("yolov8", {}), ("rows", {"end2end": True}), ("rows", {"args": {"nms": 1}})]
)
def test_ultralytics_metadata_needs_no_options(frames, tmp_path, head, more):
    metadata = {"author": "Ultralytics", "task": "detect", "imgsz": [128, 192], "names": {0: "dog", 1: "car"}, **more}
    path = export_model(RedBlockDetector(head), torch.zeros(1, 3, 128, 192), tmp_path / "model.onnx", metadata=metadata)
    assert_blocks_detected(load_model(path)(frames))


def test_onnx_pixel_mask_is_filled(frames, tmp_path):
    class Masked(RedBlockDetector):
        def forward(self, x, mask):
            return super().forward(x * mask[:, None])

    example, path = (torch.ones(1, 3, 48, 96), torch.ones(1, 48, 96).long()), tmp_path / "model.onnx"
    torch.onnx.export(Masked("detr"), example, path, input_names=["pixel_values", "pixel_mask"], dynamo=False)
    assert_blocks_detected(load_model(path, **BASE_OPTIONS, head="detr")(frames))


@pytest.mark.parametrize(
    ("options", "red"),
    [
        ({"pixels": "0..255", "channels": "bgr", "mean": "1,2,5", "std": "1,1,2"}, [-1, -2, 125]),
        ({"pixels": "-1..1", "channels": "rgb"}, [1, -1, -1]),
        ({"pixels": "imagenet", "channels": "rgb"}, [0.515 / 0.229, -0.456 / 0.224, -0.406 / 0.225]),
    ],
)
def test_regression_file_input_is_normalised(frames, tmp_path, options, red):
    model = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten())
    path = export_model(model, torch.zeros(1, 3, 48, 96), tmp_path / "model.onnx")
    assert load_model(path, 3, **options)(frames)[0] == pytest.approx(red)


def test_module_is_unmodified_and_batch_independent(frames):
    model = nn.Sequential(nn.Conv2d(3, 4, 5, 4), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(1012, 2))
    model.double()[0].eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    perceive = load_model(model, 2, pixels="0..1", channels="rgb")
    assert np.array_equal(perceive(frames)[2:], perceive(frames[2:]))
    assert [layer.training for layer in model] == [False, True, True, True, True]
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_trained_weights_load_as_reference_detector(tmp_path):
    save_weights(DetectorNetwork(), "detector", tmp_path / "mine.safetensors")
    assert isinstance(load_model(tmp_path / "mine.safetensors"), Detector)
    with pytest.raises(InputError, match="take no --detector-option"):
        load_model(tmp_path / "mine.safetensors", boxes="xywh")


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2", "model.safetensors"])
def test_corrupt_file_raises_input_error(tmp_path, name):
    (tmp_path / name).write_bytes(b"not a model")
    with pytest.raises(InputError, match=name):
        load_model(tmp_path / name)


class FileCreatingPickle:
    """Unpickling it creates an empty file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def rewrite_archive(path, change):
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (records | change(records)).items():
            archive.writestr(f"model/{name}", content)
    return path


def test_pickled_model_is_rejected_without_unpickling(tmp_path):
    torch.save(FileCreatingPickle(tmp_path / "ran"), tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"torch\.export\.save"):
        load_model(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_pickled_example_inputs_are_never_read(frames, tmp_path):
    torch.save((FileCreatingPickle(tmp_path / "ran"),), tmp_path / "inputs.pt")
    path = export_model(RedBlockDetector(), torch.ones(1, 3, 48, 96), tmp_path / "model.pt2")
    rewrite_archive(path, lambda records: {"data/sample_inputs/model.pt": (tmp_path / "inputs.pt").read_bytes()})
    assert_blocks_detected(load_model(path, **BASE_OPTIONS)(frames))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("folder", "name"), [("weights", "weight_9"), ("constants", "opaque_obj_0")])
def test_pickled_weights_and_constants_are_refused(tmp_path, folder, name):
    table = {"config": {"x": {"path_name": name, "is_param": False, "use_pickle": True, "tensor_meta": None}}}
    extra = {
        f"data/{folder}/model_{folder}_config.json": json.dumps(table),
        f"data/{folder}/{name}": pickle.dumps(FileCreatingPickle(tmp_path / "ran")),
    }
    path = rewrite_archive(
        export_model(RedBlockDetector(), torch.ones(1, 3, 48, 96), tmp_path / "model.pt2"), lambda records: extra
    )
    with pytest.raises(InputError, match="pickled object"):
        load_model(path, **BASE_OPTIONS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("old", "new"), [(b"Symbol(", b"print("), (b"torch.ops.aten.amax.default", b"torch.seed")])
def test_non_tensor_call_in_graph_is_rejected(tmp_path, old, new):
    path = export_model(RedBlockDetector(), torch.ones(2, 3, 48, 96), tmp_path / "model.pt2", dynamic=True)
    rewrite_archive(path, lambda records: {"models/model.json": records["models/model.json"].replace(old, new)})
    with pytest.raises(InputError, match="no tensor operation"):
        load_model(path, **BASE_OPTIONS)


def test_torchscript_file_is_refused_with_conversion_steps(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        for name in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"model/{name}", b"")
    with pytest.raises(InputError, match=r"(?s)is a TorchScript file.*torch\.export\.save.*torch\.onnx\.export"):
        load_model(tmp_path / "model.pt", **BASE_OPTIONS)
