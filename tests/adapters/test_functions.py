"""What a plain function may return, and the options."""

import sys

import numpy as np
import pytest
import torch

from falsifier import load_detector
from falsifier.errors import InputError
from falsifier.loop.detections import Detections
from falsifier.models.class_names import get_category_labels
from falsifier.models.loader import load_perception
from falsifier.world.state import CATEGORIES

BOX = [8.0, 12.0, 40.0, 28.0]
ROW = [*BOX, 0.9, 2]
BOXES, SCORES, IDS = np.array([[BOX]] * 3), np.array([[0.9], [0], [0.9]]), np.full((3, 1), 2)
ONE = {"boxes": torch.tensor([BOX], requires_grad=True), "scores": torch.tensor([0.9]), "labels": torch.tensor([2])}
NAMED = {"boxes": [BOX], "scores": [0.9], "labels": ["Van"]}


def load_model(source, outputs=None, **options):
    return load_perception(source, "detector", outputs, "cpu", options)


def load_constant_model(output, outputs=None, **options):
    return load_model(lambda frames: output, outputs, **options)


@pytest.mark.parametrize(
    "output",
    [
        {"boxes": BOXES, "scores": SCORES, "labels": IDS},
        {"bboxes": torch.tensor(BOXES).bfloat16(), "conf": torch.tensor(SCORES), "cls": IDS * 1.0, "masks": None},
        {"boxes": [[BOX], [], [BOX]], "scores": [[0.9], [], [0.9]], "labels": [["car"], [], ["car"]]},
        (BOXES, IDS, SCORES),
        [ONE, {name: value[:0] for name, value in ONE.items()}, ONE],
        (NAMED, {}, NAMED),
        [([BOX], [0.9], [2]), None, ([BOX], [0.9], [2])],
        [[{"box": BOX, "score": 0.9, "label": "car"}], [], [{"box": BOX, "score": 0.9, "label": "car"}]],
        [np.array([ROW]), np.zeros((0, 6)), [ROW]],
        np.array([[ROW], [[0] * 6], [ROW]]),
    ],
)
def test_output_formats_give_same_detections(frames, output):
    detections = load_constant_model(output, classes="coco80")(frames)
    assert detections.valid.tolist() == [[True], [False], [True]]
    assert detections.boxes[detections.valid].tolist() == [BOX, BOX]
    assert detections.labels[detections.valid].tolist() == [0, 0]
    assert detections.scores[detections.valid] == pytest.approx(0.9)


def test_detections_output_needs_no_classes(frames):
    detections = load_constant_model(Detections(BOXES, SCORES, IDS))(frames)
    assert detections.labels[detections.valid].tolist() == [2, 2]


@pytest.mark.parametrize("output", [[], {}, [None] * 3, np.zeros((3, 0, 6)), {"boxes": [], "scores": []}])
def test_empty_output_gives_no_boxes(frames, output):
    assert load_constant_model(output)(frames).boxes.shape == (3, 0, 4)


def test_unlabelled_boxes_emit_warning(frames):
    with pytest.warns(UserWarning, match="classes=NAME"):
        assert load_constant_model(BOXES)(frames).labels.tolist() == [[0]] * 3
    assert load_constant_model({"boxes": BOXES}, classes="pedestrian")(frames).labels.tolist() == [[2]] * 3


@pytest.mark.parametrize(
    ("box", "options"),
    [
        ([8, 12, 32, 16], {"boxes": "xywh"}),
        ([24, 20, 32, 16], {"boxes": "cxcywh"}),
        ([12 / 48, 8 / 96, 28 / 48, 40 / 96], {"boxes": "yxyx", "units": "fractions"}),
    ],
)
def test_box_formats_convert_to_corners(frames, box, options):
    assert load_constant_model([{**NAMED, "boxes": [box]}] * 3, **options)(frames).boxes[0, 0] == pytest.approx(BOX)


def test_classes_and_threshold_filter_boxes(frames, tmp_path):
    rows = [[[*BOX, 0.3, 3], [*BOX, 0.8, 1], [*BOX, 0.9, 0]]] * 3

    def get_category_names(**options):
        return [CATEGORIES[label] for label in load_constant_model(rows, **options)(frames).labels[0]]

    (tmp_path / "names.txt").write_text("traffic light\nCyclist\nsign\nlorry\n")
    assert get_category_names(classes="coco80") == ["person", "bicycle", "motorcycle"]
    assert get_category_names(classes="coco91") == ["person", "car"]
    assert get_category_names(classes="coco91", threshold="0.5") == ["person"]
    assert get_category_names(classes=tmp_path / "names.txt") == ["bicycle", "truck"]
    assert get_category_labels(["Person_sitting", "cars", "carrot"]).tolist() == [2, 0, -1]


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ([[ROW]] * 3, {}, "classes=coco80"),
        ([[ROW]] * 3, {"classes": "car,bus"}, "gave class 2"),
        ([[ROW]] * 2, {}, "given 3 frames"),
        (None, {}, "NoneType"),
        (np.zeros((3, 10)), {}, r"shape \(10,\)"),
        (np.zeros((3, 84, 50)), {}, "head="),
        ([[[*BOX, 0.9, 0.7]]] * 3, {}, "head="),
        ([[[*BOX, 2, 1]]] * 3, {}, "score of 2"),
        ([{**NAMED, "scores": [0.9, 0.8]}] * 3, {}, r"scores \(2,\)"),
        ({"boxes": BOXES, "sureness": SCORES}, {}, "outputs="),
        ((BOXES, SCORES, IDS * 1.0), {}, "outputs="),
        ({"logits": np.zeros((3, 1, 5)), "pred_boxes": BOXES}, {}, "detr-sigmoid"),
        ([], {"treshold": "0.3"}, "Did you mean 'threshold'"),
        ([], {"pixels": "0..1"}, "Unknown option"),
        ([], {"boxes": "xyhw"}, "Did you mean"),
        ([], {"classes": "coco"}, "Did you mean 'coco"),
        ([], {"classes": "cat,dog"}, "None of the model's classes"),
        ([], {"columns": "scores,labels"}, "which has boxes"),
        ([], {"columns": "boxes,scores", "head": "yolov8"}, "fixes the order"),
        ([[ROW]] * 3, {"columns": "-,labels,scores,boxes"}, "describes 7 columns.*have 6"),
        ([[ROW]] * 3, {"columns": "boxes,labels,scores"}, "not integers"),
        (np.ones((3, 9, 84)), {"head": "detr"}, "head=detr does not fit"),
        ([], {"class_map": "ped"}, "NAME:CATEGORY"),
        ([], {"class_map": "ped:persn"}, "Did you mean 'person'"),
        ([], {"classes": "absent.txt"}, "Could not read"),
        ([], {"threshold": "nan"}, "from 0 to 1"),
    ],
)
def test_invalid_output_or_option_raises_input_error(frames, output, options, message):
    with pytest.raises(InputError, match=message):
        load_constant_model(output, **options)(frames)


@pytest.mark.parametrize("text", ["\ufeffperson\r\nbike\r\ncar\r\n\r\n", '"person",\n"bike",\n car \n,\n'])
def test_classes_file_variant_gives_same_ids(frames, tmp_path, text):
    (tmp_path / "names.txt").write_bytes(text.encode())
    assert load_constant_model([[ROW]] * 3, classes=tmp_path / "names.txt")(frames).labels.tolist() == [[0]] * 3


@pytest.mark.parametrize(
    ("first_line", "message"),
    [
        ("", "has no name"),
        ("class_name", "is a header"),
        ("Labels", "is a header"),
        ("sep=;", "is a header"),
        ("```csv", "is a header"),
        ('"traffic', "has a quotation mark"),
        ("# exported from CVAT", "is a header or a comment"),
        ("0: background", "holds more than one field"),
        ("0 background", "holds more than one field"),
    ],
)
def test_classes_file_line_that_shifts_ids_is_refused(tmp_path, first_line, message):
    (tmp_path / "names.txt").write_text(f"{first_line}\nperson\nbike\ncar\n")
    with pytest.raises(InputError, match=f"line 1, {message}"):
        load_constant_model([], classes=tmp_path / "names.txt")


def test_class_map_adds_and_overrides_names(frames):
    output = [{"boxes": [BOX] * 3, "labels": ["Ped", "trailer", "van"]}] * 3
    assert load_constant_model(output, class_map="ped:person,trailer:-")(frames).labels[0].tolist() == [2, 0]


def test_load_detector_takes_python_values(frames):
    rows = [[[7, 1, 0.9, *BOX]]] * 3
    options = {"columns": ["-", "labels", "scores", "boxes"], "classes": {1: "ped"}, "class_map": {"ped": "person"}}
    detections = load_detector(lambda frames: rows, **options)(frames[..., ::-1])
    assert detections.boxes.tolist() == [[BOX]] * 3 and detections.labels.tolist() == [[2]] * 3


def test_load_detector_checks_its_arguments(frames):
    detect = load_detector("reference", device="cpu")
    assert len(detect(list(frames)).boxes) == 3 and len(detect(frames[:0]).boxes) == 0
    assert not hasattr(detect, "reset")
    for invalid in (frames[0], frames / 255):
        with pytest.raises(InputError, match="frames must be uint8 of shape"):
            detect(invalid)
    with pytest.raises(InputError, match="simulated world"):
        load_detector("truth")


def test_logits_decode_by_softmax_or_sigmoid(frames):
    output = {"pred_logits": np.log([[[1, 6, 3]]] * 3), "pred_boxes": np.full((3, 1, 4), 0.5)}
    for head, score in [("detr", 6 / 10), ("detr-sigmoid", 6 / 7)]:
        detections = load_constant_model(output, head=head, classes="person,car,bus")(frames)
        assert detections.scores[0] == pytest.approx([score])
        assert detections.boxes[0].tolist() == [[24, 12, 72, 36]]


def test_outputs_can_be_named_by_position(frames):
    detections = load_constant_model((IDS * 1.0, "unused", SCORES, BOXES), outputs=None, classes="coco80")
    with pytest.raises(InputError, match="outputs="):
        detections(frames)
    options = {"outputs": "labels,-,scores,boxes", "classes": "coco80"}
    detections = load_perception(lambda frames: (IDS * 1.0, "unused", SCORES, BOXES), "detector", None, "cpu", options)
    assert detections(frames).valid.sum() == 2


@pytest.mark.parametrize("column", [0, 4, 5])
def test_nan_output_raises_floating_point_error(frames, column):
    rows = np.array([[ROW]] * 3)
    rows[1, 0, column] = np.nan
    with pytest.raises(FloatingPointError):
        load_constant_model(rows, classes="coco80")(frames)


def test_regression_output_is_validated(frames):
    assert load_constant_model(torch.ones(3, 2), 2)(frames).tolist() == [[1, 1]] * 3
    assert load_constant_model([1, 2, 3], 1)(frames).tolist() == [[1], [2], [3]]
    with pytest.raises(InputError, match=r"shape \(3, 2\)"):
        load_constant_model(np.ones((2, 3)), 2)(frames)
    with pytest.raises(FloatingPointError):
        load_constant_model(np.full((3, 2), np.inf), 2)(frames)
    with pytest.raises(InputError, match="Unknown option"):
        load_constant_model(None, 2, threshold="0.5")


def test_model_loads_from_python_file(frames, tmp_path):
    (tmp_path / "mine.py").write_text("size = 3\ndef means(x): return x.mean((1, 2))\ndef build(): return means\n")
    for name in ("means", "build"):
        assert np.array_equal(load_model(f"{tmp_path}/mine.py:{name}", 3)(frames), frames.mean((1, 2)))
    for source, message in [("mine.py:size", "not int"), ("mine.py", "mine.py:NAME"), ("absent.onnx", "no file")]:
        with pytest.raises(InputError, match=message):
            load_model(f"{tmp_path}/{source}")


@pytest.mark.parametrize(
    ("source", "package", "extra"),
    [
        ("m.onnx", "onnxruntime", "onnx"),
        ("hf:a", "transformers", "hf"),
        ("torchvision:a", "torchvision", "torchvision"),
    ],
)
def test_missing_dependency_error_names_extra(tmp_path, monkeypatch, source, package, extra):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / "m.onnx").touch()
    with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
        load_model(source)
