"""The triangles that the OBJ and glTF readers return, and their conversion to a `Mesh`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from falsifier.renderers.meshes.shapes import PAINT, Material, Mesh, normalise_rows

POSITION, NORMAL, UV, COLOUR = slice(0, 3), slice(3, 6), slice(6, 8), slice(8, 12)
"""The attributes of a corner. A zero normal is computed later, v points down the image, and colour is linear RGBA."""

REPEAT, CLAMP, MIRROR = 10497, 33071, 33648
"""Texture wrap modes, with the values of OpenGL and glTF."""

MIN_BLEND_ALPHA = 0.02
"""The renderers do not blend. A translucent surface is drawn opaque, or omitted if its alpha is below this."""

_CREASE_COSINE = 0.82  # a corner keeps its face's normal beyond about 35 degrees, so that a box is shaded flat
_MAX_SUBDIVIDED_TRIANGLES = 50_000
_ALPHA_SAMPLE_WEIGHTS = (np.array([(i, j, 4 - i - j) for i in range(5) for j in range(5 - i)]) + 1 / 3) / 5


@dataclass(frozen=True)
class Texture:
    """An sRGB image, (H, W, 4) uint8, with its wrap modes along u and v."""

    pixels: np.ndarray
    wrap_modes: tuple[int, int] = (REPEAT, REPEAT)

    def sample_colours(self, uv: np.ndarray) -> np.ndarray:
        """Return the linear RGBA (..., 4) of the texels at `uv` (..., 2)."""
        indices = []
        for axis, (mode, size) in enumerate(zip(self.wrap_modes, self.pixels.shape[1::-1], strict=True)):
            coordinate = uv[..., axis]
            if mode != CLAMP:
                coordinate = 1 - np.abs(coordinate % 2 - 1) if mode == MIRROR else coordinate % 1
            indices.append(np.clip(coordinate * size, 0, size - 1).astype(int))
        return (self.pixels[indices[1], indices[0]] / 255) ** (2, 2, 2, 1)


@dataclass(frozen=True)
class Surface:
    """Triangles that share a material."""

    corners: np.ndarray  # (F, 3, 12): POSITION, NORMAL, UV and COLOUR
    has_colour: bool  # if not, the surface takes the actor's colour
    texture: Texture | None = None
    alpha_cutoff: float = 0.0


def create_corners(positions: np.ndarray) -> np.ndarray:
    """Return white corners (..., 12) at `positions` (..., 3), with no normals or texture coordinates."""
    corners = np.zeros((*positions.shape[:-1], COLOUR.stop))
    corners[..., POSITION], corners[..., COLOUR] = positions, 1
    return corners


def transform_corners(corners: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return a copy of `corners` (..., 12) under the affine `matrix`: (4, 4), or one for each corner."""
    linear, result = matrix[..., :3, :3], corners.copy()
    result[..., POSITION] = np.einsum("...ij,...j->...i", linear, corners[..., POSITION]) + matrix[..., :3, 3]
    # The cofactor matrix is the inverse transpose times the determinant, and exists for a singular matrix too.
    cofactors = np.cross(linear[..., [1, 2, 0], :], linear[..., [2, 0, 1], :])
    signs = np.sign(np.linalg.det(linear))[..., None]
    result[..., NORMAL] = normalise_rows(np.einsum("...ij,...j->...i", cofactors, corners[..., NORMAL]) * signs)
    return result


def select_visible(surface: Surface) -> Surface:
    """Return `surface` without the triangles that have no area or are fully transparent."""
    extents = np.ptp(surface.corners[..., POSITION], axis=1).max(axis=1)
    corners = surface.corners[np.linalg.norm(_compute_area_vectors(surface.corners), axis=1) > 1e-12 * extents**2]
    if surface.alpha_cutoff:
        visible = np.zeros(len(corners), bool)
        for weights in _ALPHA_SAMPLE_WEIGHTS:
            samples = weights @ corners
            texel_alpha = surface.texture.sample_colours(samples[:, UV])[:, 3] if surface.texture else 1
            visible |= samples[:, COLOUR][:, 3] * texel_alpha >= surface.alpha_cutoff
        corners = corners[visible]
    return replace(surface, corners=corners)


def orient_surfaces(surfaces: Sequence[Surface]) -> list[Surface]:
    """Return the surfaces with unit normals, and visible from every side although the renderers cull back faces.

    A closed component is wound outwards. Any other component, such as a sign, gets a reversed copy of each triangle.
    """
    corners = np.concatenate([surface.corners for surface in surfaces])
    triangles = _find_unique_rows(corners[..., POSITION].reshape(-1, 3))[1].reshape(-1, 3)
    _assign_normals(corners, triangles)
    is_open, is_inverted = _classify_components(corners, triangles)
    boundaries = np.cumsum([len(surface.corners) for surface in surfaces])[:-1]
    pieces = (np.split(array, boundaries) for array in (corners, ~is_inverted, is_open | is_inverted))
    oriented = []
    for surface, part, needs_front, needs_back in zip(surfaces, *pieces, strict=True):
        back = part[needs_back, ::-1]
        back[..., NORMAL] *= -1
        oriented.append(replace(surface, corners=np.concatenate([part[needs_front], back])))
    return oriented


def build_mesh(surfaces: Sequence[Surface], max_edge_length: float) -> Mesh:
    """Return an indexed mesh of oriented surfaces, with their textures baked into vertex colours.

    Textured triangles are first subdivided to edges of at most `max_edge_length`, within a budget of triangles.
    """
    rows = []
    textured_count = sum(len(surface.corners) for surface in surfaces if surface.texture)
    for surface in surfaces:
        if surface.texture:
            budget = _MAX_SUBDIVIDED_TRIANGLES * len(surface.corners) // textured_count
            surface = select_visible(
                replace(surface, corners=_subdivide_triangles(surface.corners, max_edge_length, budget))
            )
        corners = surface.corners
        materials = np.tile(Material(1, 1, 1, 0 if surface.has_colour else PAINT, gloss=0.2), (len(corners), 3, 1))
        materials[..., :3] = corners[..., COLOUR][..., :3]
        if surface.texture:
            # Sampling just inside the triangle keeps a coordinate of exactly 1 from wrapping to the opposite edge.
            uv = 0.999 * corners[..., UV] + 0.001 * corners[..., UV].mean(axis=1, keepdims=True)
            materials[..., :3] *= surface.texture.sample_colours(uv)[..., :3]
        attributes = np.concatenate([corners[..., POSITION], normalise_rows(corners[..., NORMAL]), materials], axis=-1)
        rows.append(attributes.reshape(-1, attributes.shape[-1]))
    vertices, indices = _find_unique_rows(np.concatenate(rows))
    return Mesh(vertices[:, POSITION], vertices[:, NORMAL], vertices[:, NORMAL.stop :], indices.reshape(-1, 3))


def _compute_area_vectors(corners: np.ndarray) -> np.ndarray:
    first, second, third = corners[..., POSITION].swapaxes(0, 1)
    return np.cross(second - first, third - first) / 2


def _find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows and the index of each input row among them, faster than `np.unique(axis=0)`."""
    keys = np.ascontiguousarray(rows + 0.0).view(f"V{rows.shape[1] * rows.itemsize}").ravel()  # + 0.0 clears -0.0
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first], inverse


def _assign_normals(corners: np.ndarray, triangles: np.ndarray) -> None:
    """Replace each absent normal by the angle-weighted mean around its vertex, and flatten those at creases."""
    file_normals, flat = corners[..., NORMAL], normalise_rows(_compute_area_vectors(corners))[:, None]
    edges = normalise_rows(np.roll(corners[..., POSITION], -1, axis=1) - corners[..., POSITION])
    angles = np.arccos(np.clip(-(edges * np.roll(edges, 1, axis=1)).sum(axis=-1, keepdims=True), -1, 1))
    sums = np.zeros((triangles.max() + 1, 3))
    np.add.at(sums, triangles, angles * flat)
    smooth = normalise_rows(np.where(file_normals.any(axis=-1, keepdims=True), file_normals, sums[triangles]))
    corners[..., NORMAL] = np.where((smooth * flat).sum(axis=-1, keepdims=True) < _CREASE_COSINE, flat, smooth)


def _classify_components(corners: np.ndarray, triangles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two (F,) masks: the triangle's connected component is open; it is closed and wound inwards."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = triangles.ravel(), np.roll(triangles, 1, axis=1).ravel()
    edges = coo_array((np.ones(triangles.size), ends), shape=(triangles.max() + 1,) * 2).tocsr()
    component_count, vertex_components = connected_components(edges, directed=False)
    # In a closed component with consistent winding, each edge is traversed equally often in both directions.
    is_open = np.zeros(component_count, bool)
    is_open[vertex_components[(edges - edges.T).nonzero()[0]]] = True
    components = vertex_components[triangles[:, 0]]
    cone_volumes = (_compute_area_vectors(corners) * corners[:, 0, POSITION]).sum(axis=1) / 3
    is_inverted = ~is_open & (np.bincount(components, cone_volumes) < -1e-9)
    return is_open[components], is_inverted[components]


def _subdivide_triangles(corners: np.ndarray, max_edge_length: float, max_triangle_count: int) -> np.ndarray:
    """Bisect longest edges. Two neighbours split their shared edge at the same points, so no cracks open."""
    while True:
        positions = corners[..., POSITION]
        lengths = np.linalg.norm(np.roll(positions, -1, axis=1) - positions, axis=-1)
        is_long = lengths.max(axis=1) > max_edge_length
        if not is_long.any() or len(corners) + is_long.sum() > max_triangle_count:
            return corners
        order = (lengths[is_long].argmax(axis=1)[:, None] + np.arange(3)) % 3
        start, end, apex = np.take_along_axis(corners[is_long], order[..., None], axis=1).swapaxes(0, 1)
        middle = (start + end) / 2
        halves = np.stack([start, middle, apex], axis=1), np.stack([middle, end, apex], axis=1)
        corners = np.concatenate([corners[~is_long], *halves])
