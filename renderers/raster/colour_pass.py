"""The CPU kernel that renders colour frames. One thread runs all the passes of a frame."""

from typing import Any

import numpy as np

from falsifier.jit import jit_cpu_kernel, jit_function
from falsifier.renderers.raster.bodies import (
    CameraView,
    cast_ray,
    cast_unit_ray,
    compute_shadow_shear,
    make_transform,
    make_view,
    project_flat_blocks,
    project_footprint,
    shade_blocks,
    store_vertex,
)
from falsifier.renderers.raster.ground import RoadParameters, make_road, shade_road
from falsifier.renderers.raster.light import Lighting, make_lighting, shade_sky
from falsifier.renderers.raster.maths import Int
from falsifier.renderers.raster.mesh_buffers import MeshBuffers, get_block_slice, get_triangle_slice
from falsifier.renderers.raster.mesh_selection import compute_lens_sun, compute_shading, select_meshes
from falsifier.renderers.raster.pixels import (
    CONTACT_SHADOW,
    SUN_SHADOW,
    SensorParameters,
    expose_pixel,
    make_sensor,
    read_out_pixel,
    resolve_samples,
    resolve_shadows,
)
from falsifier.renderers.raster.records import SAMPLES
from falsifier.renderers.raster.road_map import RoadMapBuffers, mark_road_map, resolve_surfaces, shade_road_map
from falsifier.renderers.raster.triangles import Framebuffer, clear_span, draw_triangles, find_sample

_FOOTPRINT = np.array([(0, 1, 2), (0, 2, 3)], np.int32)


@jit_function
def draw_bodies(
    canvas: Framebuffer,
    view: CameraView,
    light: Lighting,
    buffers: MeshBuffers,
    bodies: Any,
    actors: int,
    projected: Any,
) -> None:
    """The first `actors` of the bodies are actors, and the rest scenery."""
    for index in range(len(bodies)):
        body = bodies[index]
        if body.model < 0:
            continue
        model = buffers.models[body.model]
        transform = make_transform(body, model)
        body_mesh, shadow = select_meshes(view, light, body, model, transform, index < actors)
        if body_mesh >= 0:
            mesh, shading = buffers.meshes[body_mesh], compute_shading(light, buffers, bodies, body, index < actors)
            shade_blocks(view, light, shading, transform, buffers.blocks[get_block_slice(mesh)], projected)
            draw_triangles(canvas, projected, buffers.triangles[get_triangle_slice(mesh)], np.int64(0))
            if model.on_wheels:
                for corner in range(4):
                    store_vertex(project_footprint(view, body, transform, corner), projected[0], corner)
                draw_triangles(canvas, projected, _FOOTPRINT, np.int64(CONTACT_SHADOW | SUN_SHADOW))
        if shadow >= 0:
            mesh = buffers.meshes[shadow]
            project_flat_blocks(
                view, transform, compute_shadow_shear(light), 0.0, buffers.blocks[get_block_slice(mesh)], projected
            )
            draw_triangles(canvas, projected, buffers.triangles[get_triangle_slice(mesh)], np.int64(SUN_SHADOW))


@jit_function
def expose_sky(
    canvas: Framebuffer,
    view: CameraView,
    light: Lighting,
    sensor: SensorParameters,
    row: int,
    start: Int,
    end: Int,
    out: Any,
) -> None:
    upper, lower = canvas.colours[2 * row], canvas.colours[2 * row + 1]
    for step in range(end - start):
        column = start + step
        ray = cast_unit_ray(view, column, row)
        colour = resolve_samples(upper, lower, column, shade_sky(light, (ray[0], ray[1], abs(ray[2]))))
        out[np.uint64(column + 1)] = expose_pixel(light, sensor, ray, colour, column, row)


@jit_function
def expose_ground(
    canvas: Framebuffer,
    view: CameraView,
    light: Lighting,
    road: RoadParameters,
    sensor: SensorParameters,
    row: int,
    start: Int,
    end: Int,
    out: Any,
) -> None:
    upper, lower = canvas.colours[2 * row], canvas.colours[2 * row + 1]
    upper_shade, lower_shade = canvas.shade[2 * row], canvas.shade[2 * row + 1]
    for step in range(end - start):
        column = start + step
        ray = cast_unit_ray(view, column, row)
        sunlit, open_ = resolve_shadows(upper_shade, lower_shade, column)
        colour = resolve_samples(
            upper, lower, column, shade_road(light, road, view.eye, ray, 1.0 / view.focal, sunlit, open_)
        )
        out[np.uint64(column + 1)] = expose_pixel(light, sensor, ray, colour, column, row)


@jit_function
def expose_road_map(
    road_map: RoadMapBuffers,
    canvas: Framebuffer,
    view: CameraView,
    light: Lighting,
    road: RoadParameters,
    sensor: SensorParameters,
    span: Any,
    out: Any,
) -> None:
    """As `expose_ground`, for the `span` (row, start, end). It also wipes the row's marks."""
    row, start, end = span
    upper, lower = canvas.colours[2 * row], canvas.colours[2 * row + 1]
    upper_shade, lower_shade = canvas.shade[2 * row], canvas.shade[2 * row + 1]
    upper_marks, lower_marks = road_map.canvas.shade[2 * row], road_map.canvas.shade[2 * row + 1]
    for step in range(end - start):
        column = start + step
        ray = cast_unit_ray(view, column, row)
        sunlit, open_ = resolve_shadows(upper_shade, lower_shade, column)
        coverage = resolve_surfaces(upper_marks, lower_marks, column)
        ground = shade_road_map(light, road, view.eye, ray, 1.0 / view.focal, sunlit, open_, coverage)
        out[np.uint64(column + 1)] = expose_pixel(
            light, sensor, ray, resolve_samples(upper, lower, column, ground), column, row
        )
    for column in range(canvas.width):
        upper_marks[column] = 0
    for column in range(canvas.width):
        lower_marks[column] = 0


@jit_function
def expose_frame(
    canvas: Framebuffer,
    view: CameraView,
    light: Lighting,
    frame: Any,
    road_map: RoadMapBuffers | None,
    sensor: SensorParameters,
    image: Any,
) -> None:
    """Fills `image`, which has a border of one pixel, and wipes the canvas behind it for the next frame.

    numba compiles one version with `road_map` and one without, so that neither pays for the other.
    """
    road = make_road(frame)
    if road_map is not None:
        mark_road_map(road_map, make_view(frame, canvas.width, canvas.height), light)
    height, width = image.shape[0] - 2, image.shape[1] - 2
    zero = np.int64(0)
    for row in range(height):
        # The horizon cuts a row at most once. Each side gets a loop of its own, with no branch in it.
        y, out = np.float32(row) + 0.5, image[row + 1]
        left, right = cast_ray(view, 0.0, y)[2], cast_ray(view, np.float32(width), y)[2]
        split = (
            width if (left < 0.0) == (right < 0.0) else find_sample(np.float32(width) * left / (left - right), width)
        )
        ground, sky = ((zero, split), (split, width)) if left < 0.0 else ((split, width), (zero, split))
        if road_map is None:
            expose_ground(canvas, view, light, road, sensor, row, ground[0], ground[1], out)
        else:
            expose_road_map(road_map, canvas, view, light, road, sensor, (row, ground[0], ground[1]), out)
        expose_sky(canvas, view, light, sensor, row, sky[0], sky[1], out)
        out[0], out[width + 1] = out[1], out[width]
        for line in range(2 * row, 2 * row + 2):
            clear_span(canvas, line, 0, canvas.width)
            shade = canvas.shade[line]
            for column in range(canvas.width):
                shade[column] = 0
    for column in range(width + 2):
        image[0, column], image[height + 1, column] = image[1, column], image[height, column]


@jit_function
def read_out_frame(sensor: SensorParameters, image: Any, output: Any) -> None:
    for row in range(len(output)):
        above, current, below, out = image[row], image[row + 1], image[row + 2], output[row]
        for column in range(len(current) - 2):
            red, green, blue = read_out_pixel(sensor, above, current, below, column, row)
            out[np.uint64(3 * column)] = np.int32(red)
            out[np.uint64(3 * column + 1)] = np.int32(green)
            out[np.uint64(3 * column + 2)] = np.int32(blue)


@jit_cpu_kernel
def draw_frames(
    first: int,
    stride: int,
    frames: Any,
    bodies: Any,
    actors: int,
    buffers: MeshBuffers,
    canvas: Framebuffer,
    projected: Any,
    road_map: RoadMapBuffers | None,
    image: Any,
    output: Any,
) -> None:
    """Draws every `stride`-th frame into `output` (B, height, 3 * width). The canvas starts blank, and ends so."""
    for index in range(first, len(frames), stride):
        frame = frames[index]
        light = make_lighting(frame)
        draw_bodies(
            canvas, make_view(frame, canvas.width, canvas.height), light, buffers, bodies[index], actors, projected
        )
        view = make_view(frame, canvas.width // SAMPLES, canvas.height // SAMPLES)
        sensor = make_sensor(frame, light, compute_lens_sun(view, light, buffers, bodies[index]), view.focal)
        expose_frame(canvas, view, light, frame, road_map, sensor, image)
        read_out_frame(sensor, image, output[index])
