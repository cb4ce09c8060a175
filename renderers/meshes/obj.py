"""Reads Wavefront OBJ files and their MTL libraries. A statement is either understood or refused with its line."""

from __future__ import annotations

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from falsifier.errors import InputError
from falsifier.renderers.meshes.resources import decode_image, find_file, read_file, require_file
from falsifier.renderers.meshes.surfaces import (
    CLAMP,
    COLOUR,
    MIN_BLEND_ALPHA,
    NORMAL,
    REPEAT,
    UV,
    Surface,
    Texture,
    create_corners,
)

_VALUE_COUNTS = {"v": (3, 4, 6, 7), "vt": (1, 2, 3), "vn": (3,)}
# Groups, display attributes, points, lines and curves: none of them has an area.
_IGNORED_STATEMENT = re.compile(
    "g|o|s|mg|lod|bevel|[cd]_interp|usemap|maplib|shadow_obj|trace_obj|[cs]tech"
    "|p|l|vp|cstype|deg|bmat|step|curv2?|parm|end"
)
_PLACEHOLDER_MATERIALS = ("", "none", "(null)", "default", "initialshadinggroup")  # exporters' names for no material
_TEXTURE_OPTION = re.compile(r"-(?:([ost]|mm)((?:\s+[-+]?[\d.]+(?:e[-+]?\d+)?(?=\s)){1,3})|(\w+)\s+(\S+))\s+")


@dataclass
class _Material:
    library: Path
    colour: list[float] | None = None
    alpha: float = 1.0
    texture_arguments: str | None = None


def read_obj(path: Path, check_triangle_count: Callable[[int], None]) -> list[Surface]:
    """Return one surface for each material of an OBJ file.

    Args:
        path: The OBJ file.
        check_triangle_count: Called with a lower bound of the triangle count before the triangles are parsed.

    Raises:
        InputError: A statement is malformed or unsupported, or a referenced file or material is missing.
    """
    statements, triangle_count = [], 0
    for statement in _read_statements(path):
        statements.append(statement)
        if statement[1] == "f":
            check_triangle_count(triangle_count := triangle_count + len(_split_fields(statement[2])) - 2)
    tables: dict[str, list[list[float]]] = {keyword: [] for keyword in _VALUE_COUNTS}
    polygons: dict[str, dict[int, list[list[int]]]] = defaultdict(lambda: defaultdict(list))  # by material and size
    libraries, material_name = [], ""
    totals = [sum(statement[1] == keyword for statement in statements) for keyword in tables]
    for line_number, keyword, text in statements:
        try:
            if keyword in tables:
                tables[keyword].append(_parse_numbers(text, _VALUE_COUNTS[keyword]))
            elif keyword == "f":
                indices = _parse_face(text, [len(table) for table in tables.values()], totals)
                polygons[material_name][len(indices) // 3].append(indices)
            elif keyword == "usemtl":
                material_name = text
            elif keyword == "mtllib":
                libraries.append(text)
            elif keyword == "surf":
                raise ValueError("free-form surfaces (`surf`) are not supported. Export the model as polygons")
            elif not _IGNORED_STATEMENT.fullmatch(keyword):
                raise ValueError(f"{keyword[:40]!r} is not a supported OBJ statement")
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}: {error}.") from None
    materials = _load_materials(path, libraries, list(polygons))
    vertices, uvs, normals = _build_tables(*tables.values())
    surfaces = []
    for name, groups in polygons.items():
        faces = [
            _triangulate_polygons(np.reshape(group, (-1, size, 3)), vertices[:, :3]) for size, group in groups.items()
        ]
        vertex_indices, uv_indices, normal_indices = np.moveaxis(np.concatenate(faces), -1, 0)
        corners = create_corners(vertices[vertex_indices, :3])
        corners[..., UV], corners[..., NORMAL] = uvs[uv_indices], normals[normal_indices]
        material = materials.get(name, _Material(path))
        surfaces += _apply_material(material, corners, vertices[vertex_indices, 3:], (uv_indices > 0).all(axis=1))
    return surfaces


def _read_statements(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, the lower-case keyword and the arguments of each statement."""
    text = read_file(path).decode("utf-8-sig", "surrogateescape")  # comments and names come in any encoding
    if "\0" in text.rstrip("\0"):
        raise InputError(f"{path} is UTF-16 or binary. Save it as UTF-8 text.")
    pending = ""
    for line_number, line in enumerate(io.StringIO(text.rstrip("\0\x1a") + "\n\n", newline=None), start=1):
        line = pending + line.strip()
        pending = line[:-1] + " " if line.endswith("\\") and not line.startswith("#") else ""
        if line and not pending and not line.startswith("#"):
            # A name may contain "#", as in 3ds Max's "Material #25", so only "# " starts a comment after a name.
            keyword, *arguments = line.partition(" # ")[0].split(maxsplit=1)
            yield line_number, keyword.lower(), "".join(arguments).strip()


def _split_fields(text: str) -> list[str]:
    return text.partition("#")[0].split()


def _parse_numbers(text: str, counts: tuple[int, ...]) -> list[float]:
    fields = _split_fields(text)
    if any("," in field for field in fields):
        raise ValueError(f"{text!r} has a comma. Use a decimal point, and separate values with spaces")
    if len(fields) not in counts:
        raise ValueError(f"expected {' or '.join(map(str, counts))} numbers, got {text[:80]!r}")
    return [float(field) for field in fields]


def _parse_face(text: str, counts: list[int], totals: list[int]) -> list[int]:
    """Return the 1-based v, vt and vn index of each corner in turn, with 0 for an absent one.

    A negative index is relative to `counts`, the elements defined so far. `totals` counts those of the whole file.
    """
    fields, indices = _split_fields(text), []
    if len(fields) < 3:
        raise ValueError(f"a face needs at least 3 vertices, got {text!r}")
    for field in fields:
        for keyword, part, count, total in zip(_VALUE_COUNTS, f"{field}//".split("/"), counts, totals, strict=False):
            if keyword != "v" and not (part and total):
                indices.append(0)
            elif -count <= (index := int(part)) <= total and index:
                indices.append(index if index > 0 else count + 1 + index)
            else:
                raise ValueError(f"index {index} is out of range: the file has {total} `{keyword}`, numbered from 1")
    return indices


def _build_tables(
    vertex_rows: list[list[float]], uv_rows: list[list[float]], normal_rows: list[list[float]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return arrays with a placeholder in row 0. A vertex is its position and sRGB colour, which is NaN if absent."""
    vertices = np.array([row[:6] if len(row) >= 6 else row[:3] + [np.nan] * 3 for row in [[0.0] * 3, *vertex_rows]])
    if (vertices[:, 3:] > 2).any():
        vertices[:, 3:] /= 255
    uvs = np.array([[*row, 0.0][:2] for row in [[0.0], *uv_rows]])
    return vertices, uvs, np.array([[0.0] * 3, *normal_rows])


def _triangulate_polygons(polygons: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return (F, 3, 3) triangles for (P, N, 3) polygons, whose last axis holds a corner's v, vt and vn index."""
    import shapely

    points = positions[polygons[..., 0]]
    spokes = points[:, 1:] - points[:, :1]
    fan_normals = np.cross(spokes[:, :-1], spokes[:, 1:])
    normals = fan_normals.sum(axis=1)
    # A fan covers a polygon exactly unless one of its triangles is reversed, which only a concave polygon allows.
    is_concave = ((fan_normals * normals[:, None]).sum(axis=-1) < 0).any(axis=1)
    fan = [(0, index, index + 1) for index in range(1, polygons.shape[1] - 1)]
    triangles = [polygons[~is_concave][:, fan].reshape(-1, 3, 3)]
    for polygon, outline, normal in zip(polygons[is_concave], points[is_concave], normals[is_concave], strict=True):
        projected = np.delete(outline, np.abs(normal).argmax(), axis=1)
        pieces = shapely.constrained_delaunay_triangles(shapely.make_valid(shapely.Polygon(projected)))
        coordinates = shapely.get_coordinates(pieces).reshape(-1, 4, 2)[:, :3].reshape(-1, 2)
        nearest = shapely.STRtree(shapely.points(projected)).nearest(shapely.points(coordinates)).reshape(-1, 3)
        first, second, third = outline[nearest].swapaxes(0, 1)
        is_reversed = np.cross(second - first, third - first) @ normal < 0
        triangles.append(polygon[np.where(is_reversed[:, None], nearest[:, ::-1], nearest)])
    return np.concatenate(triangles)


def _load_materials(path: Path, libraries: list[str], used_names: list[str]) -> dict[str, _Material]:
    """Return the materials of the libraries by name. A library may be missing only if no material is used."""
    required = [name for name in used_names if name.lower() not in _PLACEHOLDER_MATERIALS]
    materials: dict[str, _Material] = {}
    for text in libraries:
        is_list = not find_file(text, path) and text.lower().count(".mtl") > 1  # else one name, perhaps with spaces
        for reference in text.split() if is_list else [text]:
            if library := (require_file if required else find_file)(reference, path):
                materials |= _read_library(library)
    if "" in used_names and len(materials) == 1 and not required:  # photogrammetry tools omit `usemtl`
        return dict.fromkeys(used_names, *materials.values())
    if libraries and (undefined := [name for name in required if name not in materials]):
        raise InputError(f"{path} uses the material {undefined[0]!r}, which {', '.join(libraries)} does not define.")
    return materials


def _read_library(path: Path) -> dict[str, _Material]:
    materials, material = {}, _Material(path)
    for line_number, keyword, text in _read_statements(path):
        try:
            if keyword == "newmtl":
                materials[text] = material = _Material(path)
            elif keyword == "kd":
                material.colour = _parse_numbers(text, (1, 3))
            elif keyword == "d":
                material.alpha = _parse_numbers(text.removeprefix("-halo"), (1,))[0]
            elif keyword == "map_kd":
                material.texture_arguments = text
            elif not re.fullmatch(r"\w+", keyword, re.ASCII):
                raise ValueError(f"{keyword[:40]!r} is not an MTL statement")
        except ValueError as error:
            raise InputError(f"{path}, line {line_number}: {error}.") from None
    return materials


def _apply_material(
    material: _Material, corners: np.ndarray, vertex_colours: np.ndarray, has_uv: np.ndarray
) -> list[Surface]:
    """Colour each triangle by its texture, or else its vertex colours, or else the material's `Kd`."""
    if material.alpha < MIN_BLEND_ALPHA:
        return []
    surfaces = []
    if material.texture_arguments:
        if not has_uv.any() and material.colour is None:
            raise InputError(f"{material.library} has a texture for faces that have no texture coordinates (`vt`).")
        surfaces.append(_apply_texture(material.texture_arguments, material.library, corners[has_uv]))
        corners, vertex_colours = corners[~has_uv], vertex_colours[~has_uv]
    is_missing = np.isnan(vertex_colours)
    colours = np.where(is_missing, material.colour or 1, vertex_colours)
    corners[..., COLOUR][..., :3] = np.clip(colours, 0, 1) ** 2
    has_colour = material.colour is not None or not is_missing.all()
    return [*surfaces, Surface(corners, has_colour)]


def _apply_texture(arguments: str, library: Path, corners: np.ndarray) -> Surface:
    """`arguments` are those of `map_Kd`: options, and then a file name that may contain spaces."""
    options = {}
    while match := _TEXTURE_OPTION.match(arguments):
        options[match[1] or match[3]] = (match[2] or match[4]).split()
        arguments = arguments[match.end() :]
    scale = np.array([*options.get("s", []), 1, 1][:2], float)
    offset = np.array([*options.get("o", []), 0, 0][:2], float)
    corners[..., UV] = (corners[..., UV] * scale + offset) * (1, -1) + (0, 1)  # v points up the image in OBJ
    path = require_file(arguments, library)
    pixels = decode_image(read_file(path), str(path))
    wrap_mode = CLAMP if options.get("clamp") == ["on"] else REPEAT
    return Surface(corners, True, Texture(pixels, (wrap_mode, wrap_mode)))
