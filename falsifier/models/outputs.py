"""Splits a detector's output by frame, and finds the role of each of its parts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from falsifier.errors import InputError
from falsifier.models.arrays import to_array, to_float_array
from falsifier.models.heads import EXPECTED_OUTPUT, TABLE_HEADS, get_column_indices
from falsifier.models.options import ModelOptions, make_missing_option_error

OUTPUT_NAMES = {
    "boxes": "boxes box bboxes bbox xyxy pred_boxes det_boxes detection_boxes dets",
    "scores": "scores score conf confs confidence confidences det_scores detection_scores",
    "labels": "labels label classes class cls class_id class_ids pred_classes det_classes detection_classes",
    "logits": "logits pred_logits",
    "count": "num_dets num_detections valid_detections bbox_num",
}
_ROLES = {name: role for role, names in OUTPUT_NAMES.items() for name in names.split()}


def split_by_frame(output: Any, frame_count: int, options: ModelOptions) -> list[Any]:
    """Return each frame's part of `output`: a table, a mapping or tuple of arrays, or a list of boxes."""
    if hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, Mapping | tuple) and len(output):
        outputs = dict(output if isinstance(output, Mapping) else enumerate(output))
        first = next(iter(outputs.values()))
        is_single_table = len(outputs) == 1 and (options.columns or _get_role(next(iter(outputs))) == "-")
        if (options.head in TABLE_HEADS and not options.outputs) or is_single_table:
            return split_by_frame(first, frame_count, options)
        if isinstance(output, tuple) and isinstance(first, Mapping):
            return split_by_frame(list(output), frame_count, options)
        return _split_named_outputs(assign_roles(outputs, options), frame_count)
    if _has_no_batch_axis(output):
        if options.columns and "batch" in options.columns:
            return _split_by_batch_column(to_float_array(output), frame_count, options.columns)
        if frame_count == 1:
            return [output]
    return _split_batch_axis(output, frame_count, "output")


def assign_roles(outputs: Mapping[Any, Any], options: ModelOptions) -> dict[str, Any]:
    """Return the outputs by their role, which comes from the option, their names, or else their shapes and types."""
    roles = options.outputs or [_get_role(name) for name in outputs]
    if not options.outputs and set(roles) == {"-"}:
        roles = _infer_roles([to_array(output) for output in outputs.values()], options)
    named = {role: value for role, value in zip(roles, outputs.values(), strict=False) if role != "-"}
    available = {*named, *(options.columns or ())}
    if getattr(named.get("boxes"), "shape", ())[-1:] == (5,):
        available.add("scores")
    has_unread_output = "-" in roles and not ("logits" in available or {"scores", "labels"} <= available)
    is_consistent = len(roles) == len(outputs) and len(named) == sum(role != "-" for role in roles) and "boxes" in named
    if not is_consistent or (has_unread_output and not options.outputs):
        reason = f"It is not clear what the model's {len(outputs)} outputs are: {list(outputs)}."
        raise make_missing_option_error("outputs", reason=reason, current=options)
    return named


def _get_role(name: object) -> str:
    return _ROLES.get(str(name).lower().removesuffix(":0"), "-")  # TensorFlow's exports add the suffix


def _infer_roles(outputs: list[np.ndarray], options: ModelOptions) -> list[str]:
    max_ndim = max(output.ndim for output in outputs)
    box_width = get_column_indices(options.columns)["end"] if options.columns else 4

    def infer_role(values: np.ndarray) -> str:
        if values.ndim == max_ndim:
            return "boxes" if values.shape[-1:] == (box_width,) else "logits"
        if values.dtype.kind == "f":
            return "scores"
        return "count" if "labels" in (options.columns or ()) else "labels"

    return [infer_role(output) for output in outputs]


def _has_no_batch_axis(values: Any) -> bool:
    return isinstance(values, np.ndarray | torch.Tensor) and values.ndim == 2


def _split_named_outputs(named: dict[str, Any], frame_count: int) -> list[dict[str, Any]]:
    box_counts = to_float_array(named.pop("count")).astype(int).ravel() if "count" in named else None
    boxes = named["boxes"]
    if box_counts is not None and _has_no_batch_axis(boxes):  # PaddleDetection joins the rows of all frames
        parts = [np.split(to_array(values), box_counts.cumsum())[:-1] for values in named.values()]
    elif frame_count == 1 and (_has_no_batch_axis(boxes) or (len(boxes) and to_array(boxes[0]).shape == (4,))):
        return [named]
    else:
        parts = list(named.values())
    parts = [_split_batch_axis(values, frame_count, role) for role, values in zip(named, parts, strict=True)]
    if box_counts is not None:  # the rows past a frame's count are padding, whatever they hold
        limits = _split_batch_axis(box_counts, frame_count, "count")
        parts = [[values[:limit] for values, limit in zip(part, limits, strict=True)] for part in parts]
    return [dict(zip(named, row, strict=True)) for row in zip(*parts, strict=True)]


def _split_by_batch_column(rows: np.ndarray, frame_count: int, columns: tuple[str, ...]) -> list[np.ndarray]:
    index = get_column_indices(columns)["batch"]
    frame_indices = rows[:, index : index + 1].ravel()
    if np.any(frame_indices % 1 != 0) or np.any(frame_indices >= frame_count):
        raise InputError(
            f"The model's rows were read with --detector-option columns={','.join(columns)}, but the batch column "
            f"holds values that are not indices of its {frame_count} frames. Give the role of each column in its order."
        )
    return [rows[frame_indices == frame_index] for frame_index in range(frame_count)]


def _split_batch_axis(values: Any, frame_count: int, role: str) -> list[Any]:
    if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0 or isinstance(values, str):
        raise InputError(f"The model's {role} is {type(values).__name__}. {EXPECTED_OUTPUT}")
    if len(values) not in (0, frame_count):
        raise InputError(
            f"The model was given {frame_count} frames, and its {role} has {len(values)} entries. {EXPECTED_OUTPUT}"
        )
    # One copy from a GPU, rather than one for each frame.
    return list(values.cpu() if isinstance(values, torch.Tensor) else values) or [[]] * frame_count
