"""Reads the output tensor of a detection head, for one frame, as boxes, scores and labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from falsifier.errors import InputError
from falsifier.models.arrays import require_finite
from falsifier.models.class_names import PRESETS
from falsifier.models.options import ModelOptions, make_missing_option_error

Fields = dict[str, np.ndarray]
"""One frame's "boxes" (N, 4), with any of "scores" (N,) or (N, classes), "labels" (N,) and "logits" (N, classes)."""

GRID_HEADS = ("yolov5", "yolov8", "yolox", "fastestdet")
"""The heads that give a candidate for each anchor, and so need non-maximum suppression."""

TABLE_HEADS = (*GRID_HEADS, "rows", "rtdetr")
"""The heads whose first output holds all that is read."""

# The settings of each head's upstream inference script. They apply where neither an option nor the file states another.
HEAD_INPUTS: dict[str | None, dict[str, Any]] = {
    "yolox": {"pixels": "0..255", "channels": "bgr", "resize": "pad", "size": (640, 640)},
    "fastestdet": {"pixels": "0..1", "channels": "bgr", "resize": "stretch", "size": (352, 352)},
}
_FRACTIONS = {"boxes": "cxcywh", "units": "fractions"}
HEAD_OUTPUTS: dict[str | None, dict[str, Any]] = {
    "yolov5": {"boxes": "cxcywh"},
    "yolov8": {"boxes": "cxcywh"},
    "yolox": {"boxes": "cxcywh", "threshold": 0.3},
    "fastestdet": {**_FRACTIONS, "threshold": 0.65},
    "rtdetr": _FRACTIONS,
    "detr": _FRACTIONS,
    "detr-sigmoid": _FRACTIONS,
}

EXPECTED_OUTPUT = (
    "A detector returns, for each frame, a dict of boxes (N, 4), scores (N,) and labels (N,), or (N, 6) rows of "
    "left, top, right, bottom, score and class."
)
_ROW_COLUMNS = ("boxes", "scores", "labels")
_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


def read_table(table: np.ndarray, options: ModelOptions, input_size: tuple[int, int]) -> Fields:
    """Return the fields of one frame's output tensor. `input_size` is the model's (width, height) in pixels."""
    if not table.size:
        return {"boxes": np.zeros((0, 4))}
    if options.head == "fastestdet" and table.ndim == 3:
        return _read_fastestdet(table, options)
    if options.columns and table.ndim == 3 and len(table) == 1:
        table = table[0]  # the DetectionOutput layer of Caffe and OpenVINO has shape (1, 1, N, 7)
    if table.ndim != 2:
        raise InputError(f"For one frame the model gave an array of shape {table.shape}. {EXPECTED_OUTPUT}")
    if options.columns:
        return split_columns(table, options.columns)
    if options.head in ("yolov5", "yolov8", "yolox"):
        return _read_yolo(table, options, input_size)
    # Ultralytics' RT-DETR gave a score for each class in older releases, and gives a score and a class id now.
    if options.head == "rtdetr" and (table.shape[1] != 6 or np.any(require_finite(table[:, 5]) % 1)):
        return _select_best_class(table[:, :4], table[:, 4:], options)
    if options.head in (None, "rows", "rtdetr"):
        rows = table[:, :6] if table.shape[1] == 6 + options.extra_column_count else table
        if rows.shape[1] in (4, 5, 6) and not np.any(require_finite(rows[:, 5:]) % 1):
            return split_columns(rows, _ROW_COLUMNS[: rows.shape[1] - 3])
    reason = f"For one frame the model gave an array of shape {table.shape}. {EXPECTED_OUTPUT}"
    raise make_missing_option_error("head", "columns", reason=reason, current=options, verb="Add one of")


def get_column_indices(columns: Sequence[str]) -> dict[str, int]:
    """Return the index of each role's first column, and the column count under the key "end"."""
    starts = np.cumsum([0, *(4 if role == "boxes" else 1 for role in columns)]).tolist()
    return dict(zip((*columns, "end"), starts, strict=True))


def split_columns(table: np.ndarray, columns: Sequence[str]) -> Fields:
    """Return the fields of rows (N, column count) whose columns have the roles `columns`."""
    indices, option = get_column_indices(columns), f"--detector-option columns={','.join(columns)}"
    if table.shape[1] != indices["end"]:
        raise InputError(
            f"{option} describes {indices['end']} columns, of which boxes takes 4, and the model's rows have "
            f"{table.shape[1]}."
        )
    fields: Fields = {role: table[:, indices[role]] for role in ("scores", "labels") if role in indices}
    if "labels" in fields and np.any(require_finite(fields["labels"]) % 1):
        raise InputError(
            f"The model's rows were read with {option}, but the labels column holds values that are not integers. "
            "Give the role of each column in its order."
        )
    return {"boxes": table[:, indices["boxes"] : indices["boxes"] + 4], **fields}


def read_logits(fields: Fields, options: ModelOptions) -> Fields:
    """Return the best class of each box, and its probability."""
    if options.head == "detr":
        class_scores = softmax(fields["logits"], -1)[:, :-1]  # the last class is "no object"
    elif options.head == "detr-sigmoid":
        class_scores = expit(fields["logits"])
    else:
        reason = "The model gives logits, which need a softmax (detr) or a sigmoid (detr-sigmoid)."
        raise make_missing_option_error(
            "head", reason=f"{reason} If they are probabilities, use the role scores in outputs."
        )
    return {"boxes": fields["boxes"], "scores": class_scores.max(1), "labels": class_scores.argmax(1)}


def read_class_scores(fields: Fields, options: ModelOptions) -> Fields:
    """Return the best class of each box from "scores" of shape (N, classes)."""
    if options.classes is None and fields["scores"].shape[1] == 1:
        return {"boxes": fields["boxes"], "scores": fields["scores"][:, 0]}
    return _select_best_class(fields["boxes"], fields["scores"], options)


def _select_best_class(boxes: np.ndarray, class_scores: np.ndarray, options: ModelOptions) -> Fields:
    class_count, label_ids = class_scores.shape[1], class_scores.argmax(1)
    if options.classes is None and options.head in HEAD_INPUTS and class_count == len(PRESETS["coco80"]):
        # YOLOX and FastestDet publish weights for COCO only.
        return {"boxes": boxes, "scores": class_scores.max(1), "labels": np.array(PRESETS["coco80"])[label_ids]}
    if options.classes is None:
        raise make_missing_option_error(
            "classes", reason=f"The model scores {class_count} classes, and does not name them."
        )
    if len(options.classes) != class_count:
        raise InputError(
            f"The model scores {class_count} classes for each box, and --detector-option classes names "
            f"{len(options.classes)}. Check the options head and classes."
        )
    return {"boxes": boxes, "scores": class_scores.max(1), "labels": label_ids}


def _read_yolo(table: np.ndarray, options: ModelOptions, input_size: tuple[int, int]) -> Fields:
    first_class = 4 if options.head == "yolov8" else 5  # the others have objectness between the box and the classes
    if options.classes is not None:
        column_count = first_class + len(options.classes)
        padded_count = column_count + options.extra_column_count
        # YOLOv8 has the anchors along its last axis. Some converters transpose either layout.
        layouts = (table.T, table) if options.head == "yolov8" else (table, table.T)
        matching = [layout for layout in layouts if layout.shape[1] in (column_count, padded_count)]
        if not matching:
            raise InputError(
                f"A {options.head} head with {len(options.classes)} classes gives {column_count} numbers for each box, "
                f"and this output has shape {table.shape}. Check --detector-option head and classes."
            )
        table = matching[0][:, :column_count]
    elif options.head != "yolox":
        raise make_missing_option_error("classes")
    boxes = _decode_yolox_boxes(table[:, :4], input_size) if options.head == "yolox" else table[:, :4]
    return _select_best_class(boxes, table[:, first_class:] * (table[:, 4:5] if first_class == 5 else 1), options)


def _decode_yolox_boxes(offsets: np.ndarray, input_size: tuple[int, int]) -> np.ndarray:
    """Return `cxcywh` boxes in pixels from each cell's offset and log size, which are in units of its stride."""
    width, height = input_size
    # Offsets average about 0.5. With --decode_in_inference these are centres, which average half of the input size.
    if offsets[:, 0].mean() > width / 4:
        return offsets
    for strides in _YOLOX_STRIDES:
        grids = [np.indices((height // stride, width // stride)).reshape(2, -1)[::-1].T for stride in strides]
        if sum(map(len, grids)) == len(offsets):
            cell_strides = np.repeat(strides, list(map(len, grids)))[:, None]
            return np.hstack([offsets[:, :2] + np.concatenate(grids), np.exp(offsets[:, 2:])]) * cell_strides
    raise InputError(
        f"The model gives {len(offsets)} boxes, which is not the cell count of YOLOX's grids on an input of "
        f"{width}x{height} pixels. Check --detector-option head and size."
    )


def _read_fastestdet(grid: np.ndarray, options: ModelOptions) -> Fields:
    """`grid` is (5 + classes, rows, columns): objectness, x, y, width, height and the class scores."""
    cells, table = np.indices(grid.shape[1:]).reshape(2, -1)[::-1].T, grid.reshape(len(grid), -1).T
    boxes = np.hstack([(cells + np.tanh(table[:, 1:3])) / grid.shape[:0:-1], expit(table[:, 3:5])])
    return _select_best_class(boxes, table[:, :1] ** 0.6 * table[:, 5:] ** 0.4, options)
