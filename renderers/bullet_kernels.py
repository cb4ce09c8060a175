"""What comes before and after PyBullet's camera: the choice of meshes, and the weather, lens and sensor.

Both are the rasteriser's own functions, so that a condition means the same under either renderer.
"""

from typing import Any

import numpy as np

from falsifier.jit import jit_cpu_kernel, jit_function, jit_inline
from falsifier.renderers.bullet_scene import FOOTPRINT, GROUND, SURFACE
from falsifier.renderers.raster.bodies import (
    WHITE_LEVEL,
    CameraView,
    cast_ray,
    compute_shadow_shear,
    get_mesh_index,
    is_in_view,
    make_transform,
    make_view,
    select_detail,
)
from falsifier.renderers.raster.colour_pass import expose_frame, read_out_frame
from falsifier.renderers.raster.light import Lighting, make_lighting, shade_surface
from falsifier.renderers.raster.maths import Float, Vec, add_scaled, compute_norm, mul_vec, scale_vec
from falsifier.renderers.raster.mesh_buffers import MeshBuffers
from falsifier.renderers.raster.mesh_selection import FAR, compute_lens_sun, is_sunny
from falsifier.renderers.raster.pixels import CONTACT_SHADOW, SUN_SHADOW, make_sensor
from falsifier.renderers.raster.records import SAMPLES
from falsifier.renderers.raster.road_map import RoadMapBuffers
from falsifier.renderers.raster.triangles import Framebuffer, pack_colour

AMBIENT = np.float32(0.4)
"""The level at which PyBullet draws white in the shade. The rest of its range is left for the sun."""

_SHADOW_REACH = np.float32(25)  # metres from the camera within which a body out of view is kept for its shadow


@jit_cpu_kernel
def choose_meshes(
    frames: Any, bodies: Any, actors: int, buffers: MeshBuffers, width: int, height: int, lit: bool, meshes: Any
) -> None:
    """Writes each body's mesh, counted from its model's first, or -1. Unless `lit`, fog and shadows play no part."""
    for index in range(len(frames)):
        view, light = make_view(frames[index], width, height), make_lighting(frames[index])
        for body_index in range(bodies.shape[1]):
            body = bodies[index, body_index]
            meshes[index, body_index] = -1
            if body.model >= 0:
                model = buffers.models[body.model]
                transform = make_transform(body, model)
                far = min(1e9 if body_index < actors else FAR, 6.0 / light.extinction if lit else 1e9)
                shadow = add_scaled(transform.middle, compute_shadow_shear(light), transform.middle[2])
                if is_in_view(view, transform.middle, transform.radius, far):
                    meshes[index, body_index] = (
                        get_mesh_index(body, model, select_detail(view, body, transform, 1.0)) - model.first
                    )
                elif lit and is_sunny(light) and is_in_view(view, shadow, transform.radius, _SHADOW_REACH):
                    meshes[index, body_index] = get_mesh_index(body, model, 2) - model.first


@jit_cpu_kernel
def compute_sun_colours(frames: Any, colours: Any) -> None:
    """The light that makes PyBullet, which shades in gamma-encoded levels, give the sun its ratio to the sky."""
    for index in range(len(frames)):
        light = make_lighting(frames[index])
        for channel in range(3):
            ratio = light.sunlight[channel] / (0.72 * light.ambient[channel])
            colours[index, channel] = min(AMBIENT * (np.sqrt(1.0 + ratio) - 1.0), 1.0 - AMBIENT)


@jit_inline
def shade_sample(
    light: Lighting, view: CameraView, ray: Vec, depth: Float, levels: Any, part: Any, braking: Float
) -> int:
    """PyBullet's colour has the sun in it already. This adds the sky, headlights, the surface's own glow, and fog."""
    shaded = scale_vec((np.float32(levels[0]), np.float32(levels[1]), np.float32(levels[2])), 1.0 / (255.0 * AMBIENT))
    glow = part.night_glow * light.night + part.brake_glow * braking
    point, facing = add_scaled(view.eye, ray, depth), scale_vec(ray, -1.0 / compute_norm(ray))
    red, green, blue = shade_surface(light, view.eye, point, facing, mul_vec(shaded, shaded), part.gloss, glow, 0.0)
    return pack_colour(scale_vec((np.sqrt(abs(red)), np.sqrt(abs(green)), np.sqrt(abs(blue))), WHITE_LEVEL))


@jit_function
def copy_samples(
    canvas: Framebuffer,
    view: CameraView,
    light: Lighting,
    bodies: Any,
    levels: Any,
    depths: Any,
    parts: Any,
    shadowed: Any,
) -> None:
    for row in range(depths.shape[0]):
        for column in range(depths.shape[1]):
            part, sample, shade = parts[row, column], 0, 0
            if part.kind == SURFACE:
                ray = cast_ray(view, np.float32(column) + 0.5, np.float32(row) + 0.5)
                braking = bodies[part.owner].braking
                sample = shade_sample(light, view, ray, depths[row, column], levels[row, column], part, braking)
            elif part.kind == FOOTPRINT:
                shade = CONTACT_SHADOW | SUN_SHADOW
            elif part.kind == GROUND and shadowed[row, column]:
                shade = SUN_SHADOW
            for line in range(SAMPLES * row, SAMPLES * (row + 1)):
                for at in range(SAMPLES * column, SAMPLES * (column + 1)):
                    canvas.colours[line, at], canvas.shade[line, at] = sample, shade


@jit_cpu_kernel
def postprocess_frame(
    frames: Any,
    bodies: Any,
    buffers: MeshBuffers,
    levels: Any,
    depths: Any,
    parts: Any,
    shadowed: Any,
    canvas: Framebuffer,
    road_map: RoadMapBuffers | None,
    image: Any,
    output: Any,
) -> None:
    """Apply weather, lens and sensor to PyBullet's buffers for `frames[0]`, and write `output` (height, 3 * width)."""
    frame = frames[0]
    view, light = make_view(frame, depths.shape[1], depths.shape[0]), make_lighting(frame)
    copy_samples(canvas, view, light, bodies, levels, depths, parts, shadowed)
    sensor = make_sensor(frame, light, compute_lens_sun(view, light, buffers, bodies), view.focal)
    expose_frame(canvas, view, light, frame, road_map, sensor, image)
    read_out_frame(sensor, image, output)
