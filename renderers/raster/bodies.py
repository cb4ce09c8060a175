"""Places a body's mesh in the world, lights its vertices and projects them."""

import math
from typing import Any, NamedTuple

import numpy as np

from falsifier.jit import jit_function, jit_inline
from falsifier.renderers.meshes.shapes import DETAILS
from falsifier.renderers.raster.clipping import NEAR, NEARNESS_STEPS, ScreenVertex, Vertex
from falsifier.renderers.raster.light import Lighting, shade_surface
from falsifier.renderers.raster.maths import (
    Float,
    Vec,
    add_scaled,
    compute_norm,
    dot,
    floor,
    mul_vec,
    saturate,
    scale_vec,
    sub_vec,
    to_rgb,
    to_vec,
)
from falsifier.renderers.raster.records import LANES

WHITE_LEVEL = np.float32(512)
"""A sample's channel holds this times the square root of the linear colour, which leaves room for lamps."""


class CameraView(NamedTuple):
    """A camera, measured in samples of the canvas."""

    eye: Vec
    right: Vec
    down: Vec
    ahead: Vec
    focal: Float
    half_width: Float
    half_height: Float


class BodyTransform(NamedTuple):
    x: Float
    y: Float
    cos: Float
    sin: Float
    stretch: Vec
    middle: Vec  # and `radius`: a sphere around the body
    radius: Float


class ShadingParameters(NamedTuple):
    paint: Vec
    trim: Vec
    skin: Vec
    braking: Float
    shaded_to: Float  # other bodies keep the sun off it up to this height


@jit_inline
def make_view(frame: Any, width: int, height: int) -> CameraView:
    extent_x, extent_y = np.float32(width), np.float32(height)
    return CameraView(
        to_vec(frame.eye),
        to_vec(frame.right),
        to_vec(frame.down),
        to_vec(frame.ahead),
        frame.focal * extent_x,
        0.5 * extent_x,
        0.5 * extent_y,
    )


@jit_inline
def cast_ray(view: CameraView, column: Float, row: Float) -> Vec:
    """The direction through a point of the canvas, scaled so that it advances 1 in depth."""
    along_row = add_scaled(view.ahead, view.down, (row - view.half_height) / view.focal)
    return add_scaled(along_row, view.right, (column - view.half_width) / view.focal)


@jit_inline
def cast_unit_ray(view: CameraView, column: int, row: int) -> Vec:
    ray = cast_ray(view, np.float32(np.int32(column)) + 0.5, np.float32(row) + 0.5)
    return scale_vec(ray, 1.0 / compute_norm(ray))


@jit_inline
def make_transform(body: Any, model: Any) -> BodyTransform:
    stretch = (body.size[0] / model.size[0], body.size[1] / model.size[1], body.size[2] / model.size[2])
    radius = model.radius * max(stretch[0], stretch[1], stretch[2])
    middle = (body.x, body.y, 0.5 * body.size[2])
    return BodyTransform(body.x, body.y, math.cos(body.heading), math.sin(body.heading), stretch, middle, radius)


@jit_inline
def is_in_view(view: CameraView, middle: Vec, radius: Float, far: Float) -> bool:
    """Whether a sphere may reach into the view, nearer than `far`."""
    offset = sub_vec(middle, view.eye)
    depth = dot(offset, view.ahead)
    extent_x, extent_y = view.half_width / view.focal, view.half_height / view.focal
    beside = abs(dot(offset, view.right)) - depth * extent_x > radius * math.sqrt(1.0 + extent_x * extent_x)
    above = abs(dot(offset, view.down)) - depth * extent_y > radius * math.sqrt(1.0 + extent_y * extent_y)
    return not (beside | above | (depth < -radius) | (depth - radius > far))


@jit_inline
def get_mesh_index(body: Any, model: Any, detail: int) -> int:
    cycles = body.travelled / max(model.stride, 0.01)
    pose = min(max(int((cycles - floor(cycles)) * np.float32(model.poses)), 0), model.poses - 1)
    return model.first + pose * DETAILS + detail


@jit_inline
def select_detail(view: CameraView, body: Any, transform: BodyTransform, samples: Float) -> int:
    """The level of detail that a body's height in pixels calls for, with `samples` to a pixel's side."""
    pixels = body.size[2] * view.focal / (samples * compute_norm(sub_vec(transform.middle, view.eye)))
    if body.size[2] > 4.0:  # scenery has no fine features
        pixels *= 0.45
    return 0 if pixels > 24.0 else 1 if pixels > 9.0 else 2


@jit_inline
def transform_vertex(transform: BodyTransform, block: Any, lane: int) -> Vec:
    x, y, z = mul_vec((block.x[lane], block.y[lane], block.z[lane]), transform.stretch)
    return transform.x + transform.cos * x - transform.sin * y, transform.y + transform.sin * x + transform.cos * y, z


@jit_inline
def project_point(view: CameraView, point: Vec, colour: Vec) -> Vertex:
    offset = sub_vec(point, view.eye)
    depth = dot(offset, view.ahead)
    u = view.focal * dot(offset, view.right) + view.half_width * depth
    v = view.focal * dot(offset, view.down) + view.half_height * depth
    inverse = 1.0 / (depth if depth > NEAR else NEAR)
    return Vertex((u, v, depth), ScreenVertex(u * inverse, v * inverse, NEARNESS_STEPS * inverse, colour))


@jit_inline
def store_vertex(vertex: Vertex, out: Any, lane: int) -> None:
    out.u[lane], out.v[lane], out.depth[lane] = vertex.linear
    out.column[lane], out.row[lane], out.nearness[lane], colour = vertex.corner
    out.red[lane], out.green[lane], out.blue[lane] = colour


@jit_inline
def make_shading(body: Any, shaded_to: Float) -> ShadingParameters:
    return ShadingParameters(to_vec(body.paint), to_vec(body.trim), to_vec(body.skin), body.braking, shaded_to)


@jit_inline
def shade_vertex(
    view: CameraView, light: Lighting, shading: ShadingParameters, transform: BodyTransform, block: Any, lane: int
) -> Vertex:
    point = transform_vertex(transform, block, lane)
    x, y = block.nx[lane] / transform.stretch[0], block.ny[lane] / transform.stretch[1]
    normal = (
        transform.cos * x - transform.sin * y,
        transform.sin * x + transform.cos * y,
        block.nz[lane] / transform.stretch[2],
    )
    slot, (paint, trim, skin, braking, shaded_to) = block.tint[lane], shading
    tint = to_rgb(1.0, 1.0, 1.0) if slot < 0.5 else paint if slot < 1.5 else trim if slot < 2.5 else skin
    albedo = mul_vec((block.red[lane], block.green[lane], block.blue[lane]), mul_vec(tint, tint))
    glow = block.night_glow[lane] * light.night + block.brake_glow[lane] * braking
    sunlit = saturate((point[2] - shaded_to) * 2.0 + 0.5)
    normal = scale_vec(normal, 1.0 / compute_norm(normal))
    red, green, blue = shade_surface(light, view.eye, point, normal, albedo, block.gloss[lane], glow, sunlit)
    encoded = scale_vec((math.sqrt(abs(red)), math.sqrt(abs(green)), math.sqrt(abs(blue))), WHITE_LEVEL)
    return project_point(view, point, encoded)


@jit_inline
def project_flat_vertex(
    view: CameraView, transform: BodyTransform, shear: Vec, value: Float, block: Any, lane: int
) -> Vertex:
    """A vertex in one flat `value`, moved by `shear` times its height."""
    point = transform_vertex(transform, block, lane)
    return project_point(view, add_scaled(point, shear, point[2]), (value, 0.0, 0.0))


@jit_inline
def project_footprint(view: CameraView, body: Any, transform: BodyTransform, corner: int) -> Vertex:
    """One of the four corners, counter-clockwise, of the ground under a vehicle."""
    x = body.size[0] * (0.48 if corner == 0 or corner == 3 else -0.48)
    y = body.size[1] * (0.5 if corner < 2 else -0.5)
    point = (body.x + transform.cos * x - transform.sin * y, body.y + transform.sin * x + transform.cos * y, 0.0)
    return project_point(view, point, to_rgb(0.0, 0.0, 0.0))


@jit_function
def shade_blocks(
    view: CameraView, light: Lighting, shading: ShadingParameters, transform: BodyTransform, blocks: Any, out: Any
) -> None:
    for index in range(len(blocks)):
        block, result = blocks[index], out[index]
        for lane in range(LANES):
            store_vertex(shade_vertex(view, light, shading, transform, block, lane), result, lane)


@jit_function
def project_flat_blocks(
    view: CameraView, transform: BodyTransform, shear: Vec, value: Float, blocks: Any, out: Any
) -> None:
    for index in range(len(blocks)):
        block, result = blocks[index], out[index]
        for lane in range(LANES):
            store_vertex(project_flat_vertex(view, transform, shear, value, block, lane), result, lane)


@jit_inline
def compute_shadow_shear(light: Lighting) -> Vec:
    """The `lean` that lays a body flat on the ground as its own shadow."""
    rise = max(light.sun[2], 0.08)
    return -light.sun[0] / rise, -light.sun[1] / rise, -1.0


@jit_inline
def compute_shadow_height(shear: Vec, x: Float, y: Float, body: Any, transform: BodyTransform) -> Float:
    """How high the shadow of a body's box reaches over the point (x, y); 0 or less if it misses."""
    enter, leave = 0.0, body.size[2]
    for cos, sin, half in (
        (transform.cos, transform.sin, 0.5 * body.size[0]),
        (-transform.sin, transform.cos, 0.5 * body.size[1]),
    ):
        start = (x - transform.x) * cos + (y - transform.y) * sin
        slope = -(shear[0] * cos + shear[1] * sin)
        slope = slope if abs(slope) > 1e-6 else 1e-6
        one, other = (-half - start) / slope, (half - start) / slope
        enter, leave = max(enter, min(one, other)), min(leave, max(one, other))
    return body.size[2] - enter if 0.0 < enter < leave else -1.0
