"""The CUDA kernels that draw triangles. A block takes one mesh of one frame, and each of its threads a triangle.

A sample is one int64, with its nearness above its colour, so the depth test is an atomic maximum. Shadows and marks
are atomic ORs. Neither depends on the order in which threads arrive, so a frame is the same in any batch.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from falsifier.jit import jit_gpu_kernel, jit_inline
from falsifier.renderers.raster.bodies import (
    CameraView,
    compute_shadow_shear,
    make_transform,
    make_view,
    project_flat_vertex,
    project_footprint,
    shade_vertex,
)
from falsifier.renderers.raster.clipping import NEAR, ScreenVertex, Vertex, clip_triangle
from falsifier.renderers.raster.light import make_lighting
from falsifier.renderers.raster.maths import Float, Int
from falsifier.renderers.raster.mesh_buffers import MeshBuffers
from falsifier.renderers.raster.mesh_selection import compute_shading, select_meshes
from falsifier.renderers.raster.pixels import CONTACT_SHADOW, SUN_SHADOW
from falsifier.renderers.raster.records import LANES, STAGGER
from falsifier.renderers.raster.road_map import is_patch_in_view, project_patch_vertex
from falsifier.renderers.raster.triangles import (
    MIN_AREA,
    compute_area,
    compute_gradients,
    compute_slopes,
    compute_span,
    find_sample,
    get_row_offset,
    interpolate_row,
    interpolate_sample,
    is_drawn,
    sort_vertices_by_row,
    to_columns,
)

THREADS = 32
"""In a block. With one warp a barrier costs nothing, and a mesh of a dozen triangles leaves few threads idle."""

LAYERS = 3
"""Blocks for each body."""
_SURFACE, _SHADOW, _FOOTPRINT = range(LAYERS)

MARKS = 8
"""The bit of a sample's shade at which a town's marks start."""

_MAX_SERIAL_AREA = np.float32(48)  # samples in the box around a triangle that its own thread fills
_ROW_THREADS = 8  # threads on one row of a larger one
_SLOTS = 2 * THREADS  # the near plane may cut each thread's triangle in two
_QUEUE = (_SLOTS, 3, 6)


class DeviceFramebuffer(NamedTuple):
    """One frame's samples. It is a `Grid`."""

    samples: Any  # (height, width) int64
    shade: Any  # the same shape, int32
    width: int
    height: int
    stagger: Float


class TriangleQueue(NamedTuple):
    """A ring of the triangles that a block's threads are to fill together."""

    corners: Any
    added: Any  # (1,): how many so far


@jit_inline
def make_framebuffer(samples: Any, shade: Any) -> DeviceFramebuffer:
    return DeviceFramebuffer(samples, shade, samples.shape[1], samples.shape[0], np.float32(STAGGER))


@jit_inline
def fill_triangle(
    canvas: DeviceFramebuffer, a: ScreenVertex, b: ScreenVertex, c: ScreenVertex, shadow: int, origin: Any, steps: Any
) -> None:
    """Fill every `steps` (row, column) sample of a triangle, starting at the offset `origin` within it."""
    a, b, c = sort_vertices_by_row(a, b, c)
    area = compute_area(a, b, c)
    if abs(area) < MIN_AREA:
        return
    slopes, (across, down) = compute_slopes(a, b, c), compute_gradients(a, b, c, area)
    row, bottom = find_sample(a.row, canvas.height) + origin[0], find_sample(c.row, canvas.height)
    while row < bottom:
        start, end = to_columns(canvas, compute_span(canvas, a, b, slopes, row))
        column, values = start + origin[1], interpolate_row(a, down, row)
        while column < end:
            if shadow:
                cuda.atomic.or_(canvas.shade, (row, column), np.int32(shadow))
            else:
                along = np.float32(np.int32(column)) + get_row_offset(canvas, row) - a.column
                nearness, colour = interpolate_sample(values, across, along)
                cuda.atomic.max(canvas.samples, (row, column), np.int64(nearness) << 32 | np.int64(colour))
            column += steps[1]
        row += steps[0]


@jit_inline
def store_vertex(slot: Any, corner: ScreenVertex) -> None:
    slot[0], slot[1], slot[2], (slot[3], slot[4], slot[5]) = corner


@jit_inline
def load_vertex(slot: Any) -> ScreenVertex:
    return ScreenVertex(slot[0], slot[1], slot[2], (slot[3], slot[4], slot[5]))


@jit_inline
def create_queue() -> TriangleQueue:
    corners = cuda.shared.array(_QUEUE, np.float32)
    added = cuda.shared.array(1, np.int32)
    if cuda.threadIdx.x == 0:
        added[0] = 0
    cuda.syncthreads()
    return TriangleQueue(corners, added)


@jit_inline
def submit_triangle(
    canvas: DeviceFramebuffer, queue: TriangleQueue, i: Vertex, j: Vertex, k: Vertex, shadow: int
) -> None:
    """Fill a small triangle in this thread, or queue a large one. Only its size decides, so rounding is stable."""
    if max(i.linear[2], j.linear[2], k.linear[2]) < NEAR:
        return
    is_quad, a, extra, b, c = False, i.corner, j.corner, j.corner, k.corner
    if min(i.linear[2], j.linear[2], k.linear[2]) < NEAR:
        is_quad, a, extra, b, c = clip_triangle(i, j, k)
    for _ in range(2 if is_quad else 1):
        if is_drawn(canvas, a, b, c):
            width = max(a.column, b.column, c.column) - min(a.column, b.column, c.column)
            height = max(a.row, b.row, c.row) - min(a.row, b.row, c.row)
            if (width + 1.0) * (height + 1.0) <= _MAX_SERIAL_AREA:
                fill_triangle(canvas, a, b, c, shadow, (0, 0), (1, 1))
            else:
                slot = queue.corners[cuda.atomic.add(queue.added, 0, 1) % _SLOTS]
                store_vertex(slot[0], a)
                store_vertex(slot[1], b)
                store_vertex(slot[2], c)
        b, c = extra, b


@jit_inline
def drain_queue(canvas: DeviceFramebuffer, queue: TriangleQueue, done: Int, shadow: int) -> Int:
    """Fills what was queued after the first `done` triangles, and gives the new count. All threads must call it."""
    cuda.syncthreads()
    added, origin = np.int64(queue.added[0]), (cuda.threadIdx.x // _ROW_THREADS, cuda.threadIdx.x % _ROW_THREADS)
    for index in range(done, added):
        slot = queue.corners[index % _SLOTS]
        fill_triangle(
            canvas,
            load_vertex(slot[0]),
            load_vertex(slot[1]),
            load_vertex(slot[2]),
            shadow,
            origin,
            (THREADS // _ROW_THREADS, _ROW_THREADS),
        )
    cuda.syncthreads()
    return added


@jit_inline
def project_vertex(
    layer: int, view: CameraView, light: Any, body: Any, transform: Any, shading: Any, blocks: Any, vertex_index: int
) -> Vertex:
    """`vertex_index` is a corner of the footprint, or a vertex counted from the first of all `blocks`."""
    if layer == _FOOTPRINT:
        return project_footprint(view, body, transform, vertex_index)
    if layer == _SHADOW:
        return project_flat_vertex(
            view, transform, compute_shadow_shear(light), 0.0, blocks[vertex_index // LANES], vertex_index % LANES
        )
    return shade_vertex(view, light, shading, transform, blocks[vertex_index // LANES], vertex_index % LANES)


@jit_gpu_kernel
def draw_bodies(frames: Any, bodies: Any, actors: int, buffers: MeshBuffers, samples: Any, shade: Any) -> None:
    """The grid is (bodies, LAYERS, frames). Whether a block returns early never depends on the thread."""
    index, layer, episode = cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
    body = bodies[episode, index]
    if body.model < 0:
        return
    model, canvas = buffers.models[body.model], make_framebuffer(samples[episode], shade[episode])
    if layer == _FOOTPRINT and not model.on_wheels:
        return
    view, light = make_view(frames[episode], canvas.width, canvas.height), make_lighting(frames[episode])
    transform = make_transform(body, model)
    body_mesh, flat = select_meshes(view, light, body, model, transform, index < actors)
    mesh_index = flat if layer == _SHADOW else body_mesh
    if mesh_index < 0:
        return
    mesh = buffers.meshes[mesh_index]
    shading = compute_shading(light, buffers, bodies[episode], body, layer == _SURFACE and index < actors)
    shadow = 0 if layer == _SURFACE else SUN_SHADOW if layer == _SHADOW else CONTACT_SHADOW | SUN_SHADOW
    count = 2 if layer == _FOOTPRINT else mesh.triangles
    queue, done, blocks = create_queue(), 0, buffers.blocks
    for first in range(0, count, THREADS):
        triangle = first + cuda.threadIdx.x
        if triangle < count:
            i, j, k = 0, triangle + 1, triangle + 2
            if layer != _FOOTPRINT:
                corners, base = buffers.triangles[mesh.first_triangle + triangle], mesh.first_block * LANES
                i, j, k = base + corners[0], base + corners[1], base + corners[2]
            a = project_vertex(layer, view, light, body, transform, shading, blocks, i)
            b = project_vertex(layer, view, light, body, transform, shading, blocks, j)
            c = project_vertex(layer, view, light, body, transform, shading, blocks, k)
            submit_triangle(canvas, queue, a, b, c, shadow)
        done = drain_queue(canvas, queue, done, shadow)


@jit_gpu_kernel
def mark_town(frames: Any, patches: Any, samples: Any, shade: Any) -> None:
    """The grid is (patches, 1, frames)."""
    patch, episode = patches[cuda.blockIdx.x], cuda.blockIdx.z
    canvas = make_framebuffer(samples[episode], shade[episode])
    view = make_view(frames[episode], canvas.width, canvas.height)
    if not is_patch_in_view(view, make_lighting(frames[episode]), patch):
        return
    queue, vertex_index, mark = create_queue(), 3 * cuda.threadIdx.x, patch.mark << MARKS
    if cuda.threadIdx.x < patch.triangles:
        a = project_patch_vertex(view, patch, vertex_index // LANES, vertex_index % LANES)
        b = project_patch_vertex(view, patch, (vertex_index + 1) // LANES, (vertex_index + 1) % LANES)
        c = project_patch_vertex(view, patch, (vertex_index + 2) // LANES, (vertex_index + 2) % LANES)
        submit_triangle(canvas, queue, a, b, c, mark)
    drain_queue(canvas, queue, 0, mark)
