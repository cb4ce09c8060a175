"""Models from users' OBJ and glTF files."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.renderers.meshes.gltf import read_gltf
from falsifier.renderers.meshes.obj import read_obj
from falsifier.renderers.meshes.surfaces import (
    NORMAL,
    POSITION,
    Surface,
    build_mesh,
    orient_surfaces,
    select_visible,
    transform_corners,
)
from falsifier.world.state import CATEGORIES, BodyAsset

MAX_TRIANGLES = 1_000_000

_READERS = {".obj": read_obj, ".gltf": read_gltf, ".glb": read_gltf}
_AXES = {sign + name: np.eye(3)[i] * float(sign + "1") for i, name in enumerate("xyz") for sign in "+-"}
_MIN_EXTENT, _MAX_HEIGHT, _MAX_ROAD_USER_HEIGHT = 0.02, 100.0, 6.0  # metres
_TEXTURE_SAMPLE_COUNTS = (24, 12, 4)  # along the model's longest side, at each level of detail


def load_model(
    path: str | Path,
    category: str | None = None,
    *,
    height: float | None = None,
    forward: str | None = None,
    up: str | None = None,
) -> BodyAsset:
    """Load a mesh file as an actor's model, such as `load_model("van.glb", "truck", height=2.4)`.

    Args:
        path: An OBJ, glTF or GLB file. Parts with no colour of their own take the actor's.
        category: The label, one of `CATEGORIES`, or None for an unlabelled object.
        height: The height in metres to scale the model to. By default the file is in metres.
        forward: The file's forward axis, such as "-y". The default is glTF's, "+z".
        up: The file's up axis. The default is glTF's, "+y".

    Raises:
        InputError: The file or one that it references is missing, malformed, unsupported or over a limit; or the
            result has no visible area, or a size that shows the default unit or axes to be wrong.
    """
    path = Path(path).expanduser()
    if category is not None and category not in CATEGORIES:
        raise make_unknown_name_error("category", category, CATEGORIES)
    if height is not None and not _MIN_EXTENT <= height <= _MAX_HEIGHT:
        raise InputError(f"height must be from {_MIN_EXTENT} to {_MAX_HEIGHT:g} m, got {height}.")
    has_default_axes, forward, up = forward is None and up is None, forward or "+z", up or "+y"
    forward_axis, up_axis = _parse_axis(forward), _parse_axis(up)
    if forward_axis @ up_axis:
        raise InputError(f"forward ({forward}) and up ({up}) must be different axes.")
    surfaces = _read_surfaces(path)
    rotation = np.array([forward_axis, np.cross(up_axis, forward_axis), up_axis])
    positions = np.concatenate([surface.corners[..., POSITION].reshape(-1, 3) for surface in surfaces]) @ rotation.T
    low, extents = positions.min(axis=0), np.ptp(positions, axis=0)
    if extents[2] <= 1e-6 * extents.max():
        raise InputError(f"{path} is flat along up={up}, so it has no height. Pass its vertical axis as `up`.")
    if height is None:
        _check_unit(path, category, extents[2])
    if has_default_axes:
        _check_axes(path, category, extents)
    scale = 1.0 if height is None else height / extents[2]
    matrix = np.eye(4)
    matrix[:3] = scale * np.column_stack([rotation, -low - extents * (0.5, 0.5, 0)])
    surfaces = orient_surfaces([replace(each, corners=transform_corners(each.corners, matrix)) for each in surfaces])
    length, width, model_height = np.maximum(extents * scale, _MIN_EXTENT).tolist()  # a flat sign needs a box too
    if any(surface.texture for surface in surfaces):
        meshes = [build_mesh(surfaces, extents.max() * scale / count) for count in _TEXTURE_SAMPLE_COUNTS]
    else:
        meshes = [build_mesh(surfaces, math.inf)] * len(_TEXTURE_SAMPLE_COUNTS)
    return BodyAsset(path.stem, category, (length, width, model_height), lambda detail, phase: meshes[detail])


def _parse_axis(name: str) -> np.ndarray:
    signed = name.lower().rjust(2, "+")
    if signed not in _AXES:
        raise make_unknown_name_error("axis", name, _AXES)
    return _AXES[signed]


def _read_surfaces(path: Path) -> list[Surface]:
    """Return the file's visible triangles, of which there is at least one."""

    def check_triangle_count(count: int) -> None:
        if count > MAX_TRIANGLES:
            raise InputError(f"{path} has {count:,} triangles or more, and the limit is {MAX_TRIANGLES:,}.")

    if path.suffix.lower() not in _READERS:
        raise make_unknown_name_error("mesh format", path.suffix, _READERS)
    try:
        surfaces = _READERS[path.suffix.lower()](path, check_triangle_count)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Could not read the mesh {path}: it is malformed ({error!r}).") from error
    for surface in surfaces:
        normals = surface.corners[..., NORMAL]
        normals[~np.isfinite(normals).all(axis=-1)] = 0  # exporters write NaN for the normal of a degenerate face
        if not np.isfinite(surface.corners).all():
            raise InputError(f"{path} has coordinates or colours that are not finite numbers.")
    if not (visible := [surface for surface in map(select_visible, surfaces) if len(surface.corners)]):
        raise InputError(f"{path} has 0 triangles that have an area and are not transparent.")
    return visible


def _check_unit(path: Path, category: str | None, height: float) -> None:
    if not _MIN_EXTENT <= height <= (_MAX_ROAD_USER_HEIGHT if category else _MAX_HEIGHT):
        raise InputError(f"{path} would be {height:g} m tall. Give its real height: load_model(..., height=1.5).")


def _check_axes(path: Path, category: str | None, extents: np.ndarray) -> None:
    """Refuse a solid road user whose clearly longest side is not its length or, for a person, its height."""
    shortest, middle, longest = np.sort(extents)
    is_misaligned = extents.argmax() != (2 if category == "person" else 0)
    if category and is_misaligned and 1.8 * middle <= longest <= 8 * shortest:
        raise InputError(
            f"With the default axes, forward='+z' and up='+y', the {category} in {path} has length {extents[0]:.3g}, "
            f"width {extents[1]:.3g} and height {extents[2]:.3g}. Pass the file's axes, as in "
            "load_model(..., forward='-y', up='+z')."
        )
