"""A road map as the ground. Its triangles are marked in a buffer, as shadows are, and coloured pixel by pixel."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from falsifier.jit import jit_function, jit_inline
from falsifier.renderers.raster.bodies import CameraView, is_in_view, project_point, store_vertex
from falsifier.renderers.raster.clipping import Vertex
from falsifier.renderers.raster.ground import (
    RoadParameters,
    compute_paint_opacity,
    intersect_ground,
    light_ground,
    sample_texture,
    shade_verge,
)
from falsifier.renderers.raster.light import Lighting
from falsifier.renderers.raster.maths import Float, Vec, mix_vec, scale_vec, to_rgb
from falsifier.renderers.raster.records import LANES, PATCH, PROJECTED
from falsifier.renderers.raster.triangles import Framebuffer, draw_triangles
from falsifier.world.state import RoadMapGeometry

ASPHALT, PAVEMENT, PAINT = 1, 8, 64
"""Bits of a sample's marks, far enough apart that a pixel's four samples can be added up."""

_CELL = 40.0  # metres: the triangles of a patch have their middles in one square of this side
_FAR = {ASPHALT: 400.0, PAVEMENT: 250.0, PAINT: 100.0}
_TRIANGLES = np.arange(3 * LANES, dtype=np.int32).reshape(LANES, 3)


class RoadMapBuffers(NamedTuple):
    """A town, and what one thread needs to draw it."""

    patches: Any  # PATCH
    canvas: Framebuffer  # its `shade` holds the marks
    projected: Any  # PROJECTED, for one patch


def allocate_road_map(town: RoadMapGeometry | None, canvas: Framebuffer) -> RoadMapBuffers | None:
    if town is None:
        return None
    return RoadMapBuffers(
        build_patches(town), canvas._replace(shade=np.zeros_like(canvas.shade)), np.empty(3, PROJECTED)
    )


@lru_cache(maxsize=4)
def build_patches(town: RoadMapGeometry) -> np.ndarray:
    groups = []
    for mark, triangles in ((ASPHALT, town.asphalt), (PAVEMENT, town.pavement), (PAINT, town.paint)):
        clockwise = np.linalg.det(triangles[:, 1:] - triangles[:, :1]) < 0
        triangles = np.where(clockwise[:, None, None], triangles[:, ::-1], triangles)
        cells, cell = np.unique(triangles.mean(1) // _CELL, axis=0, return_inverse=True)
        for inside in (triangles[cell == cell_index] for cell_index in range(len(cells))):
            groups += [(mark, inside[start : start + LANES].reshape(-1, 2)) for start in range(0, len(inside), LANES)]
    patches = np.zeros(len(groups), PATCH)
    for index, (mark, corners) in enumerate(groups):
        middle = (corners.min(0) + corners.max(0)) / 2
        radius = np.linalg.norm(corners - middle, axis=1).max()
        filled = np.resize(corners, (3, LANES, 2)).transpose(2, 0, 1)
        patches[index] = (*middle, radius, _FAR[mark], mark, len(corners) // 3, filled)
    return patches


@jit_inline
def is_patch_in_view(view: CameraView, light: Lighting, patch: Any) -> bool:
    return is_in_view(view, (patch.x, patch.y, 0.0), patch.radius, min(patch.far, 7.0 / light.extinction))


@jit_inline
def project_patch_vertex(view: CameraView, patch: Any, block: int, lane: int) -> Vertex:
    return project_point(
        view, (patch.corners[0, block, lane], patch.corners[1, block, lane], 0.0), to_rgb(0.0, 0.0, 0.0)
    )


@jit_function
def mark_road_map(road_map: RoadMapBuffers, view: CameraView, light: Lighting) -> None:
    """Marks the patches in view. The others cost one test each, so the size of a town hardly matters."""
    for patch in road_map.patches:
        if is_patch_in_view(view, light, patch):
            for block in range(3):
                out = road_map.projected[block]
                for lane in range(LANES):
                    store_vertex(project_patch_vertex(view, patch, block, lane), out, lane)
            draw_triangles(road_map.canvas, road_map.projected, _TRIANGLES[: patch.triangles], np.int64(patch.mark))


@jit_inline
def resolve_surfaces(upper: Any, lower: Any, column: int) -> Vec:
    """The shares of a pixel that are asphalt, pavement and paint, from its two rows of marks."""
    left, right = np.uint64(2 * column), np.uint64(2 * column + 1)
    marks = np.int32(upper[left] + upper[right] + lower[left] + lower[right])
    counts = (np.float32(np.int32(marks & 7)), np.float32(np.int32(marks >> 3 & 7)), np.float32(np.int32(marks >> 6)))
    return scale_vec(counts, 0.25)


@jit_inline
def shade_road_map(
    light: Lighting, road: RoadParameters, eye: Vec, ray: Vec, pixel: Float, sunlit: Float, open_: Float, coverage: Vec
) -> Vec:
    """As `shade_road`, for a pixel of which `coverage` are asphalt, pavement and paint."""
    asphalt, pavement, painted = coverage
    dip, distance, point = intersect_ground(eye, ray)
    stains, grain = sample_texture(light, point[0] * 1.7, point[1] * 0.6, dip / (distance * pixel))
    tone = road.asphalt * (1.0 + 0.22 * stains + 0.3 * grain)
    paint = painted * compute_paint_opacity(road, stains, grain)
    slabs = scale_vec(to_rgb(0.25, 0.24, 0.22), 1.0 + 0.15 * stains + 0.15 * grain)
    side = mix_vec(shade_verge(road, stains, grain), slabs, min(1.0, pavement / max(1.0 - asphalt, 0.25)))
    albedo = mix_vec(mix_vec(side, (tone, tone, 1.04 * tone), asphalt), to_rgb(0.68, 0.68, 0.64), paint)
    green = max(1.0 - asphalt - pavement, 0.0)
    return light_ground(light, ray, (dip, distance, point), albedo, (paint, green, stains), sunlit, open_)
