"""Infers options from an ONNX model's inputs, outputs and metadata."""

import ast
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.models.class_names import list_names_by_id

_TASKS_WITH_BOXES = ("detect", "segment", "pose")
_BlankImageRunner = Callable[[tuple[int, int]], list[np.ndarray]]


def infer_onnx_options(path: Path, session: Any, run_blank_image: _BlankImageRunner) -> dict[str, Any]:
    """Return the default options of `session`. `run_blank_image((width, height))` returns its outputs for zeros."""
    defaults = _read_metadata(path, session.get_modelmeta().custom_metadata_map, run_blank_image)
    return defaults if "head" in defaults else defaults | _infer_columns(session)


def _infer_columns(session: Any) -> dict[str, Any]:
    """Return the `columns` of the two exporters whose rows have no batch axis."""
    shapes = [item.shape for item in session.get_outputs()]
    if any(item.name == "scale_factor" for item in session.get_inputs()) and any(item[1:] == [6] for item in shapes):
        return {"columns": ("labels", "scores", "boxes")}  # PaddleDetection
    if len(shapes) == 1 and shapes[0][1:] == [7]:
        return {"columns": ("batch", "boxes", "labels", "scores")}  # YOLOv7 with --end2end
    return {}


def _read_metadata(path: Path, metadata: Mapping[str, str], run_blank_image: _BlankImageRunner) -> dict[str, Any]:
    """Return the options that the exporter of Ultralytics or of the yolov5 repository states, each as its `repr`."""

    def read_value(name: str) -> Any:
        text = metadata.get(name, "")
        return ast.literal_eval(text) if text.startswith(("{", "[", "(")) else None

    names = read_value("names")
    classes = names and list_names_by_id(names if isinstance(names, dict) else dict(enumerate(names)))
    options: dict[str, Any] = {"classes": classes} if classes else {}
    is_ultralytics = metadata.get("author") == "Ultralytics"
    if not is_ultralytics and not (classes and "stride" in metadata):
        return options
    if metadata.get("task", "detect") not in _TASKS_WITH_BOXES:
        tasks = ", ".join(_TASKS_WITH_BOXES)
        raise InputError(f"{path} has task={metadata['task']}. Export a model whose task is one of {tasks}.")
    height, width = read_value("imgsz") or (640, 640)
    # The metadata of older releases does not name the head, and a dynamic export does not declare its output's shape.
    (table, *_), *other_outputs = run_blank_image((width, height))
    mask_count = sum(item.shape[1] for item in other_outputs if item.ndim == 4)
    extra_count = mask_count or math.prod(read_value("kpt_shape") or [0])
    column_count, class_count = table.shape[-1] - extra_count, len(classes or ())
    if not is_ultralytics and column_count == 5 + class_count:
        head = "yolov5"
    elif _is_rtdetr(metadata, table, class_count):
        head = "rtdetr"
    else:
        head = "rows" if column_count == 6 else "yolov8"
    return options | {
        "head": head,
        "extra_column_count": extra_count,
        "size": (width, height),
        "resize": "stretch" if head == "rtdetr" else "letterbox",
        "pixels": "0..1",
        "channels": "rgb",
        "threshold": 0.25,
        "nms": 0.7 if is_ultralytics else 0.45,
    }


def _is_rtdetr(metadata: Mapping[str, str], table: np.ndarray, class_count: int) -> bool:
    if "head" in metadata:
        return metadata["head"] == "RTDETRDecoder"
    model_name = metadata.get("description", "").partition(" trained on ")[0]
    has_fractional_boxes = table.shape[-1] in (6, 4 + class_count) and 0 < table[:, :4].max(initial=0) <= 1
    return has_fractional_boxes or bool(re.search(r"\brt-?detr", model_name, re.IGNORECASE))
