"""Triangle meshes, and the few shapes from which every built-in model is made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

DETAILS = 3
"""Levels of detail: 0 for a body that is large in the frame, up to 2 for a speck or a shadow."""

PAINT, TRIM, SKIN = 1, 2, 3


class Material(NamedTuple):
    """A surface. Its linear albedo is multiplied by one of the body's own colours if `tint` names one."""

    red: float
    green: float
    blue: float
    tint: int = 0
    gloss: float = 0.0
    night_glow: float = 0.0  # light given off after dusk, as a multiple of the albedo
    brake_glow: float = 0.0

    def scale_albedo(self, factor: float) -> Material:
        return self._replace(red=self.red * factor, green=self.green * factor, blue=self.blue * factor)


@dataclass(frozen=True)
class Mesh:
    """An indexed triangle mesh, in metres. Front faces are wound counter-clockwise. `a + b` merges two meshes."""

    vertices: np.ndarray  # (V, 3)
    normals: np.ndarray  # (V, 3)
    materials: np.ndarray  # (V, 7), the fields of Material
    triangles: np.ndarray  # (F, 3)

    def __add__(self, other: Mesh) -> Mesh:
        return merge_meshes([self, other])

    def translate_vertices(self, offset: ArrayLike) -> Mesh:
        return replace(self, vertices=self.vertices + offset)

    def add_reflection(self) -> Mesh:
        """The mesh and its reflection from left to right."""
        flip = np.array([1, -1, 1])
        return self + Mesh(self.vertices * flip, self.normals * flip, self.materials, self.triangles[:, ::-1])


def merge_meshes(meshes: Sequence[Mesh]) -> Mesh:
    starts = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes])
    shifted = [replace(mesh, triangles=mesh.triangles + start) for mesh, start in zip(meshes, starts, strict=False)]
    return Mesh(*(np.concatenate([getattr(mesh, field.name) for mesh in shifted]) for field in fields(Mesh)))


def normalise_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt((vectors * vectors).sum(-1, keepdims=True)), 1e-12)


def _compute_cross_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """np.cross, at a fifth of its cost on arrays this small."""
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


def make_polygon(corners: ArrayLike, material: Material) -> Mesh:
    """A flat convex polygon, seen from the side on which its corners run counter-clockwise."""
    points = np.asarray(corners, float)
    normal = normalise_rows(_compute_cross_product(points[1] - points[0], points[2] - points[0]))
    fan = np.array([(0, i, i + 1) for i in range(1, len(points) - 1)])
    return Mesh(points, np.tile(normal, (len(points), 1)), np.tile(material, (len(points), 1)), fan)


def make_quad(side: str, at: float, across: tuple[float, float], up: tuple[float, float], material: Material) -> Mesh:
    """An upright rectangle that faces `+x`, `-x`, `+y` or `-y`, at that coordinate."""
    (first, last), (low, high) = sorted(across, reverse=side in ("-x", "+y")), up
    outline = [(first, low), (last, low), (last, high), (first, high)]
    return make_polygon([(at, a, z) if side[1] == "x" else (a, at, z) for a, z in outline], material)


def make_box(x: tuple[float, float], y: tuple[float, float], z: tuple[float, float], material: Material) -> Mesh:
    """Return an axis-aligned box between the limits `x`, `y` and `z`. It has no bottom face, which is never visible."""
    top = make_polygon([(x[0], y[0], z[1]), (x[1], y[0], z[1]), (x[1], y[1], z[1]), (x[0], y[1], z[1])], material)
    walls = [("-x", x[0], y), ("+x", x[1], y), ("-y", y[0], x), ("+y", y[1], x)]
    return merge_meshes([top, *(make_quad(side, at, across, z, material) for side, at, across in walls)])


def loft_rings(rings: np.ndarray, materials: Sequence[Material], which: ArrayLike = 0, closed: bool = True) -> Mesh:
    """A smooth skin over rings (S, R, 3) that run counter-clockwise about the direction in which they advance.

    `which`, broadcast to one number a quad, picks among the materials.
    """
    count, sides = rings.shape[:2]
    index = np.arange(count * sides).reshape(count, sides)
    if closed:
        index = np.hstack([index, index[:, :1]])
    a, b, c, d = index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]
    triangles = np.stack([a, b, c, a, c, d], -1).reshape(-1, 3)
    material = np.broadcast_to(np.asarray(which), a.shape).repeat(2)
    points = rings.reshape(-1, 3)
    corners = points[triangles]
    faces = _compute_cross_product(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    keep = np.abs(faces).sum(1) > 1e-9
    triangles, material = triangles[keep], material[keep]
    normals = np.zeros_like(points)
    np.add.at(normals, triangles, normalise_rows(faces[keep])[:, None])
    # A vertex is split where materials meet, but keeps one normal.
    keys, split = np.unique(material[:, None] * len(points) + triangles, return_inverse=True)
    of_key, source = np.divmod(keys, len(points))
    return Mesh(
        points[source], normalise_rows(normals)[source], np.array(materials, float)[of_key], split.reshape(-1, 3)
    )


def make_tube(
    path: ArrayLike, radii: ArrayLike, sides: int, *materials: Material, which: ArrayLike = 0, aspect: float = 1.0
) -> Mesh:
    """A round skin along a path, with one radius a point; `aspect` stretches it from left to right.

    `which` picks a material for each stretch between two points.
    """
    points = np.asarray(path, float)
    tangents = np.gradient(points, axis=0)
    overall = normalise_rows(points[-1] - points[0] + 1e-6 * tangents[0])
    tangents = normalise_rows(tangents + 1e-6 * overall)
    reference = np.array([0.0, 1.0, 0.0]) if abs(overall[1]) < 0.9 else np.array([1.0, 0.0, 0.0])
    first = normalise_rows(_compute_cross_product(reference, tangents))
    second = _compute_cross_product(tangents, first) * aspect
    angles = (np.arange(sides)[:, None] + 0.5) * 2 * np.pi / sides
    spokes = first[:, None] * np.cos(angles) + second[:, None] * np.sin(angles)
    rings = points[:, None] + spokes * np.broadcast_to(np.asarray(radii), len(points))[:, None, None]
    return loft_rings(rings, materials, np.reshape(which, (-1, 1)))


def make_ellipsoid(centre: ArrayLike, radii: tuple[float, float, float], sides: int, material: Material) -> Mesh:
    latitude = np.linspace(0, np.pi, max(sides // 2, 2) + 2)
    path = np.asarray(centre) - np.outer(np.cos(latitude), (0, 0, radii[2]))
    return make_tube(path, np.sin(latitude) * radii[0], sides, material, aspect=radii[1] / radii[0])


def make_disc(
    centre: ArrayLike, radius: float, sides: int, material: Material, turn: tuple[float, float] = (0, 1)
) -> Mesh:
    """A circle, or the part of one that a chord cuts off, facing left."""
    is_full = turn[1] - turn[0] == 1
    angles = (np.linspace(*turn, sides, endpoint=not is_full) + is_full * 0.5 / sides) * 2 * np.pi
    return make_polygon(
        np.asarray(centre) + radius * np.stack([-np.cos(angles), 0 * angles, np.sin(angles)], 1), material
    )
