"""The CPU kernel that renders ground truth: instance masks, depths, boxes and visible fractions."""

import math
from typing import Any

import numpy as np

from falsifier.jit import jit_cpu_kernel, jit_function, jit_inline
from falsifier.renderers.raster.bodies import (
    CameraView,
    cast_ray,
    get_mesh_index,
    is_in_view,
    make_transform,
    make_view,
    project_flat_blocks,
    select_detail,
)
from falsifier.renderers.raster.clipping import NEAR, NEARNESS_STEPS
from falsifier.renderers.raster.maths import Float, Int, clamp, dot, sub_vec, to_rgb
from falsifier.renderers.raster.mesh_buffers import MeshBuffers, get_block_slice, get_triangle_slice
from falsifier.renderers.raster.mesh_selection import FAR
from falsifier.renderers.raster.records import LANES
from falsifier.renderers.raster.triangles import Framebuffer, clear_span, draw_triangles, find_sample

Window = tuple[Int, Int, Int, Int]


@jit_function
def draw_body_id(
    canvas: Framebuffer, view: CameraView, buffers: MeshBuffers, body: Any, body_id: int, far: Float, projected: Any
) -> int:
    """Draw a body with the colour `body_id`. Return the number of blocks written to `projected`; 0 if it is culled."""
    if body.model < 0:
        return 0
    model = buffers.models[body.model]
    transform = make_transform(body, model)
    if not is_in_view(view, transform.middle, transform.radius, far):
        return 0
    mesh = buffers.meshes[get_mesh_index(body, model, select_detail(view, body, transform, 1.0))]
    project_flat_blocks(
        view,
        transform,
        to_rgb(0.0, 0.0, 0.0),
        np.float32(body_id) + 0.5,
        buffers.blocks[get_block_slice(mesh)],
        projected,
    )
    draw_triangles(canvas, projected, buffers.triangles[get_triangle_slice(mesh)], np.int64(0))
    return mesh.blocks


@jit_function
def can_occlude(view: CameraView, buffers: MeshBuffers, body: Any, boxes: Any) -> bool:
    """Whether the sphere around a body reaches into the columns of any of the boxes."""
    if body.model < 0:
        return False
    transform = make_transform(body, buffers.models[body.model])
    offset = sub_vec(transform.middle, view.eye)
    aside, depth = dot(offset, view.right), dot(offset, view.ahead)
    for box in boxes:
        low, high = (box[0] - 1.0 - view.half_width) / view.focal, (box[2] + 1.0 - view.half_width) / view.focal
        to_the_left = low * depth - aside > transform.radius * math.sqrt(1.0 + low * low)
        to_the_right = aside - high * depth > transform.radius * math.sqrt(1.0 + high * high)
        if box[2] > box[0] and not (to_the_left or to_the_right):
            return True
    return False


@jit_function
def compute_whole_box(canvas: Framebuffer, projected: Any, box: Any) -> Float:
    """Write the box of the `projected` vertices, clipped to the canvas, and return the area fraction that remains."""
    left, top, right, bottom = 1e9, 1e9, -1e9, -1e9
    behind = False
    for block in projected:
        for lane in range(LANES):
            behind |= block.depth[lane] < NEAR
            if block.depth[lane] >= NEAR:
                left, right = min(left, block.column[lane]), max(right, block.column[lane])
                top, bottom = min(top, block.row[lane]), max(bottom, block.row[lane])
    width, height = np.float32(canvas.width), np.float32(canvas.height)
    box[0], box[1], box[2], box[3] = 0.0, 0.0, width, height
    if behind or right - left > 4.0 * width:  # the projected vertices are unreliable, so use the samples
        _, window = count_samples(canvas, (np.int64(0), np.int64(0), canvas.width, canvas.height), np.int64(-1))
        box[0], box[1], box[2], box[3] = window
    else:
        box[0], box[1] = clamp(left, 0.0, width), clamp(top, 0.0, height)
        box[2], box[3] = clamp(right, 0.0, width), clamp(bottom, 0.0, height)
    return min(1.0, (box[2] - box[0]) * (box[3] - box[1]) / max((right - left) * (bottom - top), 1e-6))


@jit_inline
def compute_window(canvas: Framebuffer, box: Any) -> Window:
    left, right = find_sample(box[0] - 1.0, canvas.width), find_sample(box[2] + 1.0, canvas.width)
    return left, find_sample(box[1] - 1.0, canvas.height), right, find_sample(box[3] + 1.0, canvas.height)


@jit_function
def count_samples(canvas: Framebuffer, window: Window, body_id: Int) -> tuple[int, Window]:
    """Return the count and the bounding window of the samples in `window` with the id `body_id`; -1 matches any id."""
    count, left, top, right, bottom = 0, canvas.width, canvas.height, 0, 0
    for row in range(window[1], window[3]):
        for column in range(window[0], window[2]):
            sample = canvas.colours[row, column]
            if sample != 0 and (body_id < 0 or sample & 1023 == body_id):
                count += 1
                left, top, right, bottom = min(left, column), min(top, row), max(right, column + 1), row + 1
    return count, (min(left, right), min(top, bottom), right, bottom)


@jit_function
def clear_window(canvas: Framebuffer, window: Window) -> None:
    for row in range(window[1], window[3]):
        clear_span(canvas, row, window[0], window[2])


@jit_function
def read_maps(canvas: Framebuffer, view: CameraView, mask: Any, depth: Any) -> None:
    for row in range(canvas.height):
        for column in range(canvas.width):
            sample = canvas.colours[row, column]
            mask[row, column] = sample & 1023
            drop = -cast_ray(view, np.float32(column) + 0.5, np.float32(row) + 0.5)[2]
            if sample != 0:
                depth[row, column] = NEARNESS_STEPS / np.float32(canvas.nearness[row, column])
            elif drop > 1e-6:
                depth[row, column] = view.eye[2] / drop


@jit_cpu_kernel
def draw_labels(
    first: int,
    stride: int,
    frames: Any,
    bodies: Any,
    buffers: MeshBuffers,
    canvas: Framebuffer,
    projected: Any,
    boxes: Any,
    whole_boxes: Any,
    visible: Any,
    masks: Any,
    depths: Any,
) -> None:
    """Labels every `stride`-th frame. `masks` and `depths` are filled only if they have a row for each frame."""
    actors, maps = boxes.shape[1], len(masks) > 0
    for index in range(first, len(frames), stride):
        view = make_view(frames[index], canvas.width, canvas.height)
        far = FAR if maps else 0.0
        # Each actor is first drawn alone, to learn how many samples it would have if nothing hid it.
        for actor in range(actors):
            body = bodies[index, actor]
            blocks = draw_body_id(canvas, view, buffers, body, actor + 1, 1e9, projected)
            if blocks:
                in_frame = compute_whole_box(canvas, projected[:blocks], whole_boxes[index, actor])
                window = compute_window(canvas, whole_boxes[index, actor])
                total_count, _ = count_samples(canvas, window, actor + 1)
                clear_window(canvas, window)
                visible[index, actor] = in_frame / np.float32(total_count) if total_count else 0.0
                far = max(far, dot(sub_vec((body.x, body.y, 0.0), view.eye), view.ahead) + body.size[0])
        has_scenery = False
        for body_index in range(bodies.shape[1]):
            body = bodies[index, body_index]
            if body_index < actors:
                draw_body_id(canvas, view, buffers, body, body_index + 1, 1e9, projected)
            elif maps or can_occlude(view, buffers, body, whole_boxes[index]):
                has_scenery |= draw_body_id(canvas, view, buffers, body, 0, min(far, FAR), projected) > 0
        for actor in range(actors):
            visible_count, window = count_samples(canvas, compute_window(canvas, whole_boxes[index, actor]), actor + 1)
            visible[index, actor] *= np.float32(visible_count)
            box = boxes[index, actor]
            box[0], box[1], box[2], box[3] = window
        if maps:
            read_maps(canvas, view, masks[index], depths[index])
        if has_scenery or maps:
            clear_window(canvas, (np.int64(0), np.int64(0), canvas.width, canvas.height))
        else:
            for actor in range(actors):
                clear_window(canvas, compute_window(canvas, whole_boxes[index, actor]))
