"""Decodes a detector's output into boxes, scores and labels."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.loop.detections import compute_iou
from falsifier.models.arrays import require_finite, to_array, to_float_array
from falsifier.models.class_names import get_category_labels
from falsifier.models.frame_boxes import FrameBoxes
from falsifier.models.heads import (
    EXPECTED_OUTPUT,
    GRID_HEADS,
    Fields,
    read_class_scores,
    read_logits,
    read_table,
    split_columns,
)
from falsifier.models.options import ModelOptions, make_missing_option_error
from falsifier.models.outputs import OUTPUT_NAMES, assign_roles, split_by_frame
from falsifier.models.preprocessing import ResizeTransform

_MAX_CANDIDATES = 1000  # boxes per frame that enter non-maximum suppression


def decode_detections(
    output: Any, frame_count: int, options: ModelOptions, transform: ResizeTransform
) -> list[FrameBoxes]:
    """Return the boxes of each of the `frame_count` frames that gave `output`."""
    if isinstance(output, Mapping | tuple) and len(output) == 2:
        _, second = output.values() if isinstance(output, Mapping) else output
        if getattr(second, "ndim", 0) == 4:  # a segmentation head's prototypes: each box has a coefficient for each
            options = replace(options, extra_column_count=second.shape[1])
    return [_decode_frame(item, options, transform) for item in split_by_frame(output, frame_count, options)]


def _decode_frame(frame_output: Any, options: ModelOptions, transform: ResizeTransform) -> FrameBoxes:
    fields = _read_fields(frame_output, options, transform)
    has_class_scores = "scores" in fields and fields["scores"].ndim == 2
    if has_class_scores:
        fields = read_class_scores(fields, options)
    scores = require_finite(fields.get("scores", np.ones(len(fields["boxes"]))))
    if np.any(scores > 1.001):
        raise InputError(
            f"The model gave a score of {scores.max():g}, and scores lie from 0 to 1. "
            "Check the order of its outputs (--detector-option head, outputs and columns)."
        )
    kept_indices = np.argsort(-scores, kind="stable")[: np.sum((scores > 0) & (scores >= options.threshold))]
    boxes = _convert_to_corners(require_finite(fields["boxes"][kept_indices]), options, transform)
    model_labels = fields["labels"][kept_indices] if "labels" in fields else None
    class_names = _get_class_names(model_labels, len(kept_indices), options)
    labels = get_category_labels(class_names, options.class_map)
    selected = np.arange(len(kept_indices))
    if options.head in GRID_HEADS or has_class_scores:
        selected = np.argsort(labels < 0, kind="stable")[:_MAX_CANDIDATES]  # other classes displace no road user
        classes = labels if model_labels is None else model_labels
        selected = selected[_suppress_non_maxima(boxes[selected], classes[selected], options.nms)]
    return FrameBoxes(
        transform.to_frame_boxes(boxes[selected]).astype(np.float32),
        scores[kept_indices][selected].astype(np.float32),
        labels[selected],
        class_names[selected],
    )


def _read_fields(frame: Any, options: ModelOptions, transform: ResizeTransform) -> Fields:
    if isinstance(frame, list) and frame and all(isinstance(item, Mapping) for item in frame):
        frame = {name: [item[name] for item in frame] for name in frame[0]}  # a dict for each box
    if frame is None or (isinstance(frame, list | tuple | Mapping) and not frame):
        return {"boxes": np.zeros((0, 4))}
    if isinstance(frame, tuple):
        frame = dict(enumerate(frame))
    if not isinstance(frame, Mapping):
        return read_table(to_float_array(frame), options, transform.canvas)
    named = frame if frame.keys() <= OUTPUT_NAMES.keys() and "boxes" in frame else assign_roles(frame, options)
    fields = {role: to_array(value) if role == "labels" else to_float_array(value) for role, value in named.items()}
    boxes = fields["boxes"]
    if not boxes.size:
        return {"boxes": np.zeros((0, 4))}
    if "count" in fields:
        box_count = int(fields.pop("count").item())
        return _read_fields({role: values[:box_count] for role, values in fields.items()}, options, transform)
    if boxes.ndim == 2 and (options.columns or fields.keys() == {"boxes"}):
        fields |= read_table(boxes, options, transform.canvas)
    elif boxes.shape[1:] == (5,) and "scores" not in fields:  # MMDeploy puts the score beside the box
        fields |= split_columns(boxes, ("boxes", "scores"))
    for role, values in fields.items():
        has_class_axis = role == "logits" or (role == "scores" and values.ndim == 2 and "labels" not in fields)
        tail = (4,) if role == "boxes" else values.shape[-1:] if has_class_axis else ()
        if values.shape != (*fields["boxes"].shape[:1], *tail):
            shapes = ", ".join(f"{name} {item.shape}" for name, item in fields.items())
            raise InputError(f"For one frame the model gave {shapes}. {EXPECTED_OUTPUT}")
    return read_logits(fields, options) if "logits" in fields else fields


def _convert_to_corners(boxes: np.ndarray, options: ModelOptions, transform: ResizeTransform) -> np.ndarray:
    """Return left, top, right and bottom, in the pixels of the model's input."""
    first, second = boxes[:, :2], boxes[:, 2:]
    corners = {
        "xyxy": (first, second),
        "xywh": (first, first + second),
        "cxcywh": (first - second / 2, first + second / 2),
        "yxyx": (first[:, ::-1], second[:, ::-1]),
    }[options.boxes]
    return np.hstack(corners) * (transform.canvas * 2 if options.units == "fractions" else 1)


def _get_class_names(model_labels: np.ndarray | None, box_count: int, options: ModelOptions) -> np.ndarray:
    if not box_count:
        return np.zeros(0, str)
    if model_labels is None:
        if options.classes is None:
            warnings.warn(
                "The model gives no labels, so each box is taken for a car. --detector-option classes=NAME says what "
                "it finds.",
                stacklevel=1,
            )
        elif len(options.classes) > 1:
            raise InputError("The model gives no labels, so --detector-option classes must name just one class.")
        return np.repeat(options.classes or ["car"], box_count)
    if model_labels.dtype.kind in "UO":
        return model_labels.astype(str)
    if options.classes is None:
        raise make_missing_option_error("classes", reason="The model gives class ids, and not their names.")
    is_invalid = (require_finite(model_labels) % 1 != 0) | (model_labels >= len(options.classes))
    if is_invalid.any():
        raise InputError(
            f"The model gave class {model_labels[is_invalid][0]:g}, and its classes have the ids 0 to "
            f"{len(options.classes) - 1}. Check --detector-option classes."
        )
    return np.array([options.classes[int(item)] if item >= 0 else "" for item in model_labels])


def _suppress_non_maxima(boxes: np.ndarray, classes: np.ndarray, max_iou: float) -> np.ndarray:
    """Return the (N,) mask of greedy non-maximum suppression within each class, whose boxes descend in score."""
    overlaps = np.triu((compute_iou(boxes, boxes) > max_iou) & (classes[:, None] == classes), 1)
    is_kept = np.ones(len(boxes), bool)
    for index, suppressed in enumerate(overlaps):
        if is_kept[index]:
            is_kept &= ~suppressed
    return is_kept
