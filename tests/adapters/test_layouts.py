"""ONNX detectors in the layouts of other exporters. Each reports one car, at BOX in a frame of 128x64 pixels."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from falsifier import InputError, Rig, Setup, load_detector
from falsifier.loop.detections import compute_iou

BOX, CENTERED, SIZE = np.float32([16, 8, 56, 40]), np.float32([36, 24, 40, 32]), np.float32([128, 64, 128, 64])
RGB = {"pixels": "0..1", "channels": "rgb", "classes": "person,car"}
NAMES = {"names": {0: "person", 1: "car"}, "stride": 32}
ULTRALYTICS = {**NAMES, "author": "Ultralytics", "imgsz": [64, 128]}
DETECTORS = Path(__file__).parents[3] / "shared/data/detectors"


def write_onnx(path, constants, metadata=None, *, batch=1, size=(128, 64), inputs=(), nodes=(), outputs=None):
    """Write a graph of `constants` and `nodes`. Its outputs are the constants, or else `outputs` with their shapes."""
    values = {name: np.asarray(each) for name, each in constants.items()}
    values = {name: each.astype(np.float32) if each.dtype.kind == "f" else each for name, each in values.items()}
    graph = helper.make_graph(
        [
            *(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values[name])) for name in values),
            *nodes,
        ],
        "detector",
        [describe_tensor("images", np.float32, [batch, 3, *size[::-1]]), *inputs],
        outputs or [describe_tensor(name, each.dtype, each.shape) for name, each in values.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, {name: str(value) for name, value in (metadata or {}).items()})
    onnx.save(model, path)
    return path


def describe_tensor(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def pad_rows(*rows):
    return np.concatenate([rows, np.zeros((20, len(rows[0])))])[None]


def assert_finds_one_car(detect, scale=1):
    detections = detect(np.zeros((1, 64 * scale, 128 * scale, 3), np.uint8))
    np.testing.assert_allclose(detections.boxes[detections.valid], [BOX * scale], atol=0.01)
    assert detections.labels[detections.valid].tolist() == [0] and detections.scores[detections.valid] == pytest.approx(
        [0.9]
    )


LAYOUTS = {
    "yolov7": ({"output": [[0, *BOX, 1, 0.9]]}, {}, RGB),
    "yolov7_with_columns": ({"output": [[0, *BOX, 1, 0.9]]}, {}, RGB | {"columns": "-,boxes,labels,scores"}),
    "yolo_nas": ({"output": [[0, *BOX, 0.9, 1]]}, {}, RGB | {"columns": "batch,boxes,scores,labels"}),
    "detection_output": (
        {"detection_out": [[[[0, 1, 0.9, *BOX / SIZE]]]]},
        {},
        RGB | {"columns": "-,labels,scores,boxes", "units": "fractions"},
    ),
    "unnamed_count": ({"a": [[1, 0.9, *BOX]], "b": np.int32([1])}, {}, RGB | {"columns": "labels,scores,boxes"}),
    "mmdeploy": ({"dets": [[[*BOX, 0.9]]], "labels": [[1]], "masks": np.zeros((1, 1, 4, 4))}, {}, RGB),
    "mmdeploy_with_columns": ({"dets": [[[0.9, *BOX]]], "labels": [[1]]}, {}, RGB | {"columns": "scores,boxes"}),
    "class_scores": ({"scores": [[[0.1, 0.9], [0.1, 0.8]]], "boxes": [[BOX, BOX + 1]]}, {}, RGB),
    "stale_padding": (
        {"num_dets": [[1]], "det_boxes": [[BOX, BOX + 9]], "det_scores": [[0.9, 0.8]], "det_classes": [[1, 1]]},
        {},
        RGB,
    ),
    "rtdetr_class_scores": ({"output0": pad_rows([*CENTERED / SIZE, 0.1, 0.9])}, ULTRALYTICS, {}),
    "rtdetr_rows": ({"output0": pad_rows([*CENTERED / SIZE, 0.9, 1])}, ULTRALYTICS | {"head": "RTDETRDecoder"}, {}),
    "yolov10_without_end2end": ({"output0": pad_rows([*BOX, 0.9, 1])}, ULTRALYTICS, {}),
    "yolov8_on_detrac": (
        {"output0": pad_rows([*CENTERED, 0.1, 0.9]).mT},
        ULTRALYTICS | {"description": "Ultralytics YOLOv8n model trained on UA-DETRAC/data.yaml"},
        {},
    ),
    "yolov5_repository": ({"output0": pad_rows([*CENTERED, 0.9, 0.1, 1], [*CENTERED + 1, 0.8, 0, 1])}, NAMES, {}),
    "yolov5_one_class": ({"output0": pad_rows([*CENTERED, 0.9, 1])}, NAMES | {"names": ["car"]}, {}),
    "yolov5_segment": (
        {"output0": pad_rows([*CENTERED, 0.9, 0.1, 1, 5, 5, 5]), "output1": np.zeros((1, 3, 4, 4))},
        NAMES,
        {},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_true_box(tmp_path, name):
    constants, metadata, options = LAYOUTS[name]
    assert_finds_one_car(load_detector(write_onnx(tmp_path / "model.onnx", constants, metadata), **options))


def test_seven_columns_in_another_order_are_refused(tmp_path):
    detect = load_detector(write_onnx(tmp_path / "model.onnx", LAYOUTS["yolo_nas"][0]), **RGB)
    with pytest.raises(InputError, match="columns=batch,boxes,labels,scores"):
        assert_finds_one_car(detect)


def test_batch_column_assigns_rows_to_frames(tmp_path):
    path = write_onnx(tmp_path / "model.onnx", {"output": [[2, *BOX, 1, 0.9], [0, *BOX, 0, 0.8]]}, batch=3)
    detections = load_detector(path, **RGB)(np.zeros((3, 64, 128, 3), np.uint8))
    assert np.where(detections.valid, detections.labels, -1).tolist() == [[2], [-1], [0]]


def test_orig_target_sizes_is_width_then_height(tmp_path):
    nodes = [
        helper.make_node("Cast", ["orig_target_sizes"], ["size"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Concat", ["size", "size"], ["scale"], axis=1),
        helper.make_node("Mul", ["fractions", "scale"], ["boxes"]),
    ]
    outputs = [("labels", np.int64, [1, 1]), ("boxes", np.float32, [1, 1, 4]), ("scores", np.float32, [1, 1])]
    path = write_onnx(
        tmp_path / "model.onnx",
        {"fractions": [[BOX / SIZE]], "labels": [[1]], "scores": [[0.9]]},
        size=(96, 32),
        inputs=[describe_tensor("orig_target_sizes", np.int64, ["N", 2])],
        nodes=nodes,
        outputs=[describe_tensor(*each) for each in outputs],
    )
    assert_finds_one_car(load_detector(path, **RGB, resize="stretch"))


def test_paddle_inputs_give_boxes_in_frame_pixels(tmp_path):
    """As in PaddleDetection, boxes are scaled by im_shape / scale_factor, each of which is (height, width)."""
    nodes = [
        helper.make_node("Div", ["im_shape", "scale_factor"], ["original"]),
        helper.make_node("Gather", ["original", "axes"], ["scale"], axis=1),
        helper.make_node("Mul", ["fractions", "scale"], ["corners"]),
        helper.make_node("Concat", ["label_and_score", "corners"], ["nms.tmp_0"], axis=1),
    ]
    path = write_onnx(
        tmp_path / "model.onnx",
        {"fractions": [BOX / SIZE], "axes": [1, 0, 1, 0], "label_and_score": [[1, 0.9]], "nms.tmp_2": np.int32([1])},
        inputs=[describe_tensor(name, np.float32, [1, 2]) for name in ("im_shape", "scale_factor")],
        nodes=nodes,
        outputs=[describe_tensor("nms.tmp_0", np.float32, ["N", 6]), describe_tensor("nms.tmp_2", np.int32, [1])],
    )
    assert_finds_one_car(load_detector(path, **RGB), scale=2)


@pytest.mark.parametrize("is_decoded", [False, True])
def test_yolox_needs_only_its_head(tmp_path, is_decoded):
    table = np.zeros((16 * 8 + 8 * 4 + 4 * 2, 85))
    table[:, :4] = [64, 32, 8, 8] if is_decoded else [0.5, 0.5, 0, 0]
    cell = table[16 * 8 + 1 * 8 + 2]  # of stride 16, in row 1 and column 2
    cell[:4] = CENTERED if is_decoded else [0.25, 0.5, np.log(2.5), np.log(2)]
    cell[[4, 5 + 2]] = 0.9, 1
    assert_finds_one_car(load_detector(write_onnx(tmp_path / "model.onnx", {"output": table[None]}), head="yolox"))


@pytest.mark.slow
@pytest.mark.skipif(not DETECTORS.is_dir(), reason="needs the pretrained detectors in ../shared/data")
@pytest.mark.parametrize(("file", "head"), [("yolox_nano.onnx", "yolox"), ("FastestDet.onnx", "fastestdet")])
@pytest.mark.parametrize("scenario", ["stopped-car", "hidden-child"])
def test_pretrained_detector_finds_rendered_actor(file, head, scenario):
    rig = Rig(detector=DETECTORS / file, detector_options={"head": head}, camera={"size": "640x360"})
    subject = Setup(scenario, rig=rig).build()
    subject.preflight()
    states, ideal = [], subject.system.replace_perception()
    ideal(subject.space.nominal(), lambda rows, state, truth: states.append(state))
    overlaps = [
        compute_iou(subject.system.compute_percepts(each).boxes, ideal.compute_percepts(each).boxes).max(initial=0)
        for each in states[::8]
    ]
    assert max(overlaps) > 0.7
