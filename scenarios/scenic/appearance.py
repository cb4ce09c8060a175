"""Selects the mesh, size and colours of each Scenic object."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from falsifier.renderers.meshes import CARS, MODELS, Mesh
from falsifier.renderers.meshes.shapes import PAINT, Material, make_box, make_tube
from falsifier.scenarios.driving.scripts import compute_skin_colour
from falsifier.world.state import BodyAsset

_PAINTED = Material(1, 1, 1, PAINT, gloss=0.1)
_UNPAINTED, _TRIM = (0.45, 0.42, 0.36), (0.17, 0.21, 0.31)
_CHILD_BELOW = 1.4  # metres


def _build_crate(detail: int, phase: float) -> Mesh:
    return make_box((-0.5, 0.5), (-0.5, 0.5), (0, 1), _PAINTED)


def _build_drum(detail: int, phase: float) -> Mesh:
    return make_tube(np.outer([0, 0.92, 0.98, 1], (0, 0, 1)), [0.44, 0.5, 0.45, 0], (10, 6, 4)[detail], _PAINTED)


_BY_NAME = MODELS | {
    "van": replace(MODELS["suv"], name="van"),
    "bus": replace(MODELS["truck"], name="bus", category="bus"),
    "bicycle": replace(MODELS["cyclist"], name="bicycle"),
    "motorcycle": replace(MODELS["cyclist"], name="motorcycle", category="motorcycle", stride=0.0),
    "drum": BodyAsset("obstacle", None, (1, 1, 1), _build_drum),
    "crate": BodyAsset("obstacle", None, (1, 1, 1), _build_crate),
}
ASSETS = tuple(_BY_NAME.values())
"""The built-in models, at their usual indices, and then those that only Scenic's objects need."""

_INDEX = {name: index for index, name in enumerate(_BY_NAME)}


class Appearance(NamedTuple):
    model: int
    size: tuple[float, float, float]
    colours: np.ndarray  # (3, 3)


EMPTY_APPEARANCE = Appearance(-1, (1.0, 1.0, 1.0), np.zeros((3, 3)))


def select_appearance(obj: Any, salt: str) -> Appearance:
    """Return the appearance of `obj`. Unspecified attributes are hashed from its blueprint, or else from `salt`."""
    name, bits = getattr(obj, "looks", "crate"), crc32(str(getattr(obj, "blueprint", None) or salt).encode())
    height = None if obj.height == max(obj.width, obj.length) else obj.height  # ignore Scenic's default
    if name == "car":
        name = CARS[bits % len(CARS)]
    elif name == "person":
        name = "child" if height and height < _CHILD_BELOW else "adult"
    model = _BY_NAME[name]
    size = (obj.length, obj.width, height or min(model.size[2], obj.height if model.category is None else np.inf))
    if model.category == "person":  # Scenic's box is a person's clearance, not their body size
        size = tuple(np.multiply(model.size, size[2] / model.size[2]))
    elif model.category in ("bicycle", "motorcycle"):  # Scenic's box excludes the rider
        size = model.size
    paint = _UNPAINTED if obj.color is None else np.clip(obj.color[:3], 0, 1)
    return Appearance(
        _INDEX[name], size, np.array([paint, _TRIM, compute_skin_colour(np.array((bits >> 8) % 100 / 99))])
    )
