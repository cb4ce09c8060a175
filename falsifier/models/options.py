"""Parses `--detector-option`: how a model's input is preprocessed and its output is decoded."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.loop.camera import parse_size
from falsifier.models.class_names import list_names_by_id, read_class_map, read_classes
from falsifier.world.state import CATEGORIES


@dataclass(frozen=True)
class ModelOptions:
    """Each field is the option of that name, or None if it is unset. docs/models.md describes them."""

    pixels: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: str | None = None
    layout: str = "nchw"
    dtype: str = "float32"
    size: tuple[int, int] | None = None  # width, height
    resize: str | None = None
    batch: int | None = None
    head: str | None = None
    outputs: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    boxes: str = "xyxy"
    units: str = "pixels"
    classes: tuple[str, ...] | None = None
    class_map: Mapping[str, int] | None = None
    threshold: float = 0.5
    nms: float = 0.45
    weights: str | None = None
    extra_column_count: int = 0  # internal: the mask coefficients or keypoints at the end of each row


PREPROCESSING_OPTIONS = ("pixels", "mean", "std", "channels", "layout", "dtype", "size", "resize")
POSTPROCESSING_OPTIONS = ("head", "outputs", "columns", "boxes", "units", "classes", "class_map", "threshold", "nms")

_CHOICES = {
    "pixels": ("0..1", "0..255", "-1..1", "imagenet"),
    "channels": ("rgb", "bgr"),
    "layout": ("nchw", "nhwc", "chw", "hwc", "list"),
    "dtype": ("float32", "float16", "bfloat16", "float64", "uint8"),
    "resize": ("letterbox", "stretch", "pad"),
    "head": ("rows", "yolov5", "yolov8", "yolox", "fastestdet", "rtdetr", "detr", "detr-sigmoid"),
    "boxes": ("xyxy", "xywh", "cxcywh", "yxyx"),
    "units": ("pixels", "fractions"),
}
_DESCRIPTIONS = {
    "pixels": "the range of the pixel values that it was trained on",
    "channels": "its colour channel order",
    "resize": "how a frame of another shape is fitted to its input",
    "head": "how its output is laid out",
    "classes": "what its class ids mean: in coco80 a car is 2, in coco91 it is 3",
    "class_map": f"the category of each class that has another name: one of {', '.join(CATEGORIES)}",
    "outputs": "what each output is, in order: boxes, scores, labels, logits, count, or - to ignore it",
    "columns": "what each column of a row is, in order: boxes (4 columns), scores, labels, batch, or - to ignore it",
}
_EXAMPLES = {
    "classes": "coco80|coco91|NAME,NAME,...",
    "class_map": "NAME:CATEGORY,...",
    "outputs": "boxes,scores,...",
    "columns": "labels,scores,boxes,...",
}


def make_missing_option_error(
    *names: str,
    reason: str = "The model does not say how it is to be used.",
    current: ModelOptions | None = None,
    verb: str = "Add",
) -> InputError:
    """Return the error that asks for the options `names`, where a wrong guess would test another model.

    If one of them is set in `current`, the message says that this value does not fit.
    """
    for name in names:
        if value := getattr(current, name, None):
            verb = f"{name}={_format_value(value)} does not fit this model. Replace it with"
    lines = [
        f"  --detector-option {name}={_EXAMPLES.get(name) or '|'.join(_CHOICES[name])}  ({_DESCRIPTIONS[name]})"
        for name in names
    ]
    return InputError("\n".join([f"{reason} {verb}:", *lines]))


def parse_options(raw_options: Mapping[str, Any], valid: Collection[str]) -> dict[str, Any]:
    """Return the parsed values of `raw_options`. Raises InputError for an invalid value or a name outside `valid`."""
    values = {}
    for name, value in raw_options.items():
        if name not in valid:
            raise make_unknown_name_error("option for this model:", name, valid)
        text = _format_value(list_names_by_id(value) if name == "classes" and isinstance(value, Mapping) else value)
        if name in _CHOICES:
            values[name] = _parse_choice(name, _CHOICES[name], text)
            continue
        read, expected = _PARSERS[name]
        try:
            values[name] = read(text)
        except InputError:
            raise
        except ValueError:
            raise InputError(f"--detector-option {name} must be {expected}, not {text!r}.") from None
    return values


def _format_value(value: Any) -> str:
    """Return an option's value as the command line would give it."""
    if isinstance(value, Mapping):
        value = [f"{key}:{item}" for key, item in value.items()]
    return (",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)).strip()


def _parse_choice(name: str, choices: Collection[str], text: str) -> str:
    if text.lower() not in choices:
        raise make_unknown_name_error(f"value of {name}:", text, choices)
    return text.lower()


def _parse_number(kind: Callable[[str], Any], low: float, high: float, text: str) -> Any:
    if not low <= kind(text) <= high:
        raise ValueError(text)
    return kind(text)


def _parse_triple(low: float, text: str) -> tuple[float, ...]:
    first, second, third = (_parse_number(float, low, 1e6, item) for item in text.split(","))
    return first, second, third


def _parse_input_size(text: str) -> tuple[int, int]:
    if min(size := parse_size(text)) < 1 or max(size) > 8192:
        raise ValueError(text)
    return size


def _read_roles(name: str, other_roles: tuple[str, ...], text: str) -> tuple[str, ...]:
    valid = ("boxes", "scores", "labels", *other_roles, "-")
    roles = tuple(_parse_choice(name, valid, item.strip()) for item in text.split(","))
    used = [role for role in roles if role != "-"]
    if "boxes" not in used or len(set(used)) < len(used):
        raise ValueError(text)
    return roles


_ROLE_LIST = "a list of roles with commas, which has boxes and repeats only -"
_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "mean": (partial(_parse_triple, -1e6), "three numbers with commas"),
    "std": (partial(_parse_triple, 1e-6), "three positive numbers with commas"),
    "size": (_parse_input_size, "WIDTHxHEIGHT, each from 1 to 8192"),
    "batch": (partial(_parse_number, int, 1, math.inf), "an integer, 1 or more"),
    "outputs": (partial(_read_roles, "outputs", ("logits", "count")), _ROLE_LIST),
    "columns": (partial(_read_roles, "columns", ("batch",)), _ROLE_LIST),
    "class_map": (read_class_map, "NAME:CATEGORY pairs with commas"),
    "classes": (read_classes, "a list with commas"),
    "threshold": (partial(_parse_number, float, 0, 1), "a number from 0 to 1"),
    "nms": (partial(_parse_number, float, 0, 1), "a number from 0 to 1"),
    "weights": (str, "a file"),
}
