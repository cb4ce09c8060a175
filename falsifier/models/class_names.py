"""Maps a model's class names to CATEGORIES."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.world.state import CATEGORIES

_SYNONYMS = {
    "car": "vehicle, van, minivan, suv, sedan, taxi, auto, automobile, pickup, passenger car",
    "truck": "lorry, lorries, trailer, pickup truck",
    "person": "pedestrian, people, human, adult, child, children, walker, rider, person sitting",
    "bicycle": "cyclist, bike, bicyclist, cycle",
    "bus": "buses, coach, minibus",
    "motorcycle": "motorbike, motor, motorcyclist, moped, scooter",
}
_LABELS = {
    name + plural: label
    for label, category in enumerate(CATEGORIES)
    for name in (category, *_SYNONYMS[category].split(", "))
    for plural in ("", "s")
}

# COCO's road users all come before its first unused id, and its other classes are dropped whatever they are called.
_COCO = ("person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", *["other"] * 72)
PRESETS = {"coco80": _COCO, "coco91": ("background", *_COCO, *["other"] * 10), "falsifier": CATEGORIES}

_HEADER = re.compile(r"\b(class(es)?|names?|labels?|categor(y|ies)|ids?|classnames?)\b")
_MARKUP = re.compile(r"^\s*(#|//|```|sep=)|:\s*$")
_SEVERAL_FIELDS = re.compile(r"\w\W*[,;:=\t]\W*\w|^\W*\d+\W+[^\W\d]")


@cache
def normalize_name(name: str) -> str:
    """Return a class name in lower case, with single spaces between its words."""
    return re.sub(r"[\W_]+", " ", name).strip().lower()


def get_category_labels(names: Iterable[str], class_map: Mapping[str, int] | None = None) -> np.ndarray:
    """Return each name's index into CATEGORIES, or -1 if it has none. `class_map` is from `read_class_map`."""
    labels = {**_LABELS, **class_map} if class_map else _LABELS
    return np.array([labels.get(normalize_name(name), -1) for name in names], np.int64)


def read_class_map(text: str) -> dict[str, int]:
    """Return the label of each name in `NAME:CATEGORY,...`. The category `-` drops the class.

    >>> read_class_map("Ped:person, trailer:-")
    {'ped': 2, 'trailer': -1}
    """
    labels = {category: label for label, category in enumerate(CATEGORIES)} | {"-": -1}
    class_map = {}
    for entry in text.split(","):
        name, category = (part.strip().lower() for part in entry.split(":"))
        if category not in labels:
            raise make_unknown_name_error("category in class_map:", category, labels)
        class_map[normalize_name(name)] = labels[category]
    return class_map


def read_classes(text: str) -> tuple[str, ...]:
    """Return class names by id, from a preset, a comma-separated list, or a text file with one name per line."""
    if text in PRESETS:
        return PRESETS[text]
    if "," not in text and Path(text).suffix:
        return _read_classes_file(Path(text).expanduser())
    if "," not in text and get_category_labels([text])[0] < 0:
        raise make_unknown_name_error("classes", text, [*PRESETS, *CATEGORIES])
    return tuple(text.split(","))


def _read_classes_file(path: Path) -> tuple[str, ...]:
    """Read one name per line. The line index is the class id, so an ambiguous line raises instead of being skipped."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Could not read the class names in {path} as UTF-8 text: {error}") from error
    while lines and not normalize_name(lines[-1]):
        lines.pop()
    for index, line in enumerate(lines):
        name = normalize_name(line)
        if not name:
            problem = "has no name. Delete it, or write `unused` there if the model has a class with that id"
        elif _MARKUP.search(line) or (not index and _HEADER.search(name)):
            problem = f"is a header or a comment ({line.strip()!r}), which would shift every later id. Delete it"
        elif _SEVERAL_FIELDS.search(line):
            problem = f"holds more than one field ({line.strip()!r}). Keep only the name"
        elif line.count('"') % 2:
            problem = f"has a quotation mark that is not closed ({line.strip()!r}). Put the name on one line"
        else:
            continue
        raise InputError(f"{path}, line {index + 1}, {problem}. A classes file has one name a line, from id 0 on.")
    if not lines:
        raise InputError(f"{path} is empty. A classes file has one name a line, from id 0 on.")
    return tuple(line.strip() for line in lines)


def list_names_by_id(names: Mapping[Any, str]) -> tuple[str, ...]:
    """Return a mapping from id to name as a tuple, with an empty string for each unused id."""
    table = {int(key): str(name) for key, name in names.items()}
    return tuple(table.get(class_id, "") for class_id in range(max(table) + 1))
