"""Real Ultralytics exports, with random weights, give the boxes that Ultralytics reads from the same file."""

import numpy as np
import onnx
import pytest
import torch

from falsifier import CATEGORIES, InputError, load_detector

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CLASS_NAMES = ("person", "car")  # with two classes, rows and class scores have the same width


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        settings = {"OFFLINE": "true", "AUTOINSTALL": "false", "CONFIG_DIR": str(tmp_path_factory.mktemp("settings"))}
        for name, value in settings.items():
            patch.setenv(f"YOLO_{name}", value)
        yield pytest.importorskip("ultralytics")


def export_model(ultralytics, directory, config, **arguments):
    """Return the ONNX file, and the class that reads it."""
    reader = ultralytics.RTDETR if "rtdetr" in config else ultralytics.YOLO
    torch.manual_seed(0)
    model = reader(config)
    network = type(model.model)(config, nc=len(CLASS_NAMES), verbose=False)
    network.names, network.args, network.task = dict(enumerate(CLASS_NAMES)), model.model.args, model.task
    network.pt_path = str(directory / "model.pt")
    # Untrained, the activations vanish and every anchor ties. Batch statistics give each layer unit variance.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.rand(2, 3, 160, 160))
        for name, parameter in network.model[-1].named_parameters():
            if name.endswith("bias") and parameter.shape == (len(CLASS_NAMES),):
                parameter.fill_(-1.0)
    model.model = network.eval()
    return model.export(format="onnx", imgsz=160, simplify=False, **arguments), reader


def remove_metadata(path, *keys):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {each.key: each.value for each in model.metadata_props if each.key not in keys})
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ("yolov8n.yaml", {}),
        ("yolov10n.yaml", {"nms": False}),
        ("yolov8n-seg.yaml", {"nms": True}),
        ("yolov8n-seg.yaml", {}),
        ("yolov8n-pose.yaml", {}),
        ("yolov8n-rtdetr.yaml", {}),
    ],
)
def test_export_needs_no_options(ultralytics, tmp_path, config, arguments):
    path, reader = export_model(ultralytics, tmp_path, config, **arguments)
    # Neither side resamples a frame of this size, except to stretch it for RT-DETR, where its rows are all equal.
    frame = np.random.default_rng(0).integers(0, 256, (1 if "rtdetr" in config else 96, 160, 3), np.uint8)
    frame = np.broadcast_to(frame, (96, 160, 3))
    expected = predict_boxes(ultralytics, reader, path, frame)
    assert len(expected)
    for removed_keys in ((), ("head", "end2end")):  # older releases wrote neither
        remove_metadata(path, *removed_keys)
        detections = load_detector(path)(frame[None])
        labels = [CLASS_NAMES.index(CATEGORIES[label]) for label in detections.labels[0]]
        actual = np.column_stack([detections.boxes[0], detections.scores[0], labels])
        differences = np.abs(expected[:, None] - actual[None]).max(-1)
        assert differences.min(1).max() < 0.01
        assert differences.min(0).max() < 0.01


def predict_boxes(ultralytics, reader, path, frame):
    model = ultralytics.YOLO(path)
    predictor = ultralytics.models.rtdetr.RTDETRPredictor if reader is ultralytics.RTDETR else None
    (result,) = model.predict(frame[..., ::-1].copy(), predictor=predictor, imgsz=160, max_det=1000, verbose=False)
    rows = result.boxes.data.numpy()
    return np.column_stack([rows[:, :4].clip(0, [160, 96] * 2), rows[:, 4:]])


def test_oriented_boxes_are_refused(ultralytics, tmp_path):
    path, _ = export_model(ultralytics, tmp_path, "yolov8n-obb.yaml")
    with pytest.raises(InputError, match="task=obb"):
        load_detector(path)
