"""Selects the mesh of a body and of its shadow, and computes the shadows that bodies cast on each other."""

from typing import Any

import numpy as np

from falsifier.jit import jit_function, jit_inline
from falsifier.renderers.meshes.shapes import DETAILS
from falsifier.renderers.raster.bodies import (
    BodyTransform,
    CameraView,
    ShadingParameters,
    compute_shadow_height,
    compute_shadow_shear,
    get_mesh_index,
    is_in_view,
    make_shading,
    make_transform,
    select_detail,
)
from falsifier.renderers.raster.light import Lighting
from falsifier.renderers.raster.maths import Float, Vec, add_scaled, compute_norm, saturate
from falsifier.renderers.raster.mesh_buffers import MeshBuffers
from falsifier.renderers.raster.records import SAMPLES

FAR = np.float32(220)
"""Scenery farther than this is not drawn. Actors are, unless fog hides them."""


@jit_inline
def is_sunny(light: Lighting) -> bool:
    return light.sunlight[0] > 0.004


@jit_inline
def select_meshes(
    view: CameraView, light: Lighting, body: Any, model: Any, transform: BodyTransform, is_actor: bool
) -> tuple[int, int]:
    """The catalogue's mesh for a body, and that for its shadow. Each is -1 if it is not to be drawn."""
    far = 7.0 / light.extinction if is_actor else min(FAR, 6.0 / light.extinction)
    detail, shear = select_detail(view, body, transform, np.float32(SAMPLES)), compute_shadow_shear(light)
    body_mesh, shadow = -1, -1
    if is_in_view(view, transform.middle, transform.radius, far):
        body_mesh = get_mesh_index(body, model, detail)
    reach = transform.radius + transform.middle[2] * compute_norm(shear)
    if is_sunny(light) and is_in_view(
        view, add_scaled(transform.middle, shear, transform.middle[2]), reach, min(far, 110.0)
    ):
        # The faces that the sun sees keep their winding when laid flat, and the others are culled.
        shadow = get_mesh_index(body, model, DETAILS - 1 if model.shades else min(detail + 1, DETAILS - 1))
    return body_mesh, shadow


@jit_function
def find_shade_height(buffers: MeshBuffers, bodies: Any, shear: Vec, x: Float, y: Float) -> Float:
    """The height up to which buildings and trucks keep the sun off the point (x, y)."""
    height = -1.0
    for body in bodies:
        if body.model >= 0 and buffers.models[body.model].shades:
            reach = body.size[0] + body.size[2] * (abs(shear[0]) + abs(shear[1]))
            if abs(body.x - x) < reach and abs(body.y - y) < reach:
                transform = make_transform(body, buffers.models[body.model])
                height = max(height, compute_shadow_height(shear, x, y, body, transform))
    return height


@jit_inline
def compute_shading(light: Lighting, buffers: MeshBuffers, bodies: Any, body: Any, is_actor: bool) -> ShadingParameters:
    """Only actors are shaded by other bodies."""
    shaded = is_sunny(light) and is_actor
    return make_shading(
        body, find_shade_height(buffers, bodies, compute_shadow_shear(light), body.x, body.y) if shaded else -1.0
    )


@jit_inline
def compute_lens_sun(view: CameraView, light: Lighting, buffers: MeshBuffers, bodies: Any) -> Float:
    return saturate(
        view.eye[2] - find_shade_height(buffers, bodies, compute_shadow_shear(light), view.eye[0], view.eye[1]) + 0.5
    )
