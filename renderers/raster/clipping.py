"""Screen-space vertices, and triangle clipping against the near plane."""

from typing import Any, NamedTuple

import numpy as np

from falsifier.jit import jit_function, jit_inline
from falsifier.renderers.raster.maths import Float, Vec, mix_vec
from falsifier.renderers.raster.records import LANES

NEAR = np.float32(0.1)
NEARNESS_STEPS = np.float32(2e8)  # for each 1/m; a sample at the near plane just fits an int32


class ScreenVertex(NamedTuple):
    column: Float
    row: Float
    nearness: Float
    colour: Vec


class Vertex(NamedTuple):
    linear: Vec  # its column and row, each times its depth, and that depth: these are linear in space
    corner: ScreenVertex  # meaningless behind the near plane


@jit_inline
def load_screen_vertex(projected: Any, index: int) -> ScreenVertex:
    block, lane = projected[np.uint32(index) // np.uint32(LANES)], np.uint32(index) % np.uint32(LANES)
    colour = (block.red[lane], block.green[lane], block.blue[lane])
    return ScreenVertex(block.column[lane], block.row[lane], block.nearness[lane], colour)


@jit_inline
def load_clip_position(projected: Any, index: int) -> Vec:
    block, lane = projected[np.uint32(index) // np.uint32(LANES)], np.uint32(index) % np.uint32(LANES)
    return block.u[lane], block.v[lane], block.depth[lane]


@jit_inline
def load_vertex(projected: Any, index: int) -> Vertex:
    return Vertex(load_clip_position(projected, index), load_screen_vertex(projected, index))


@jit_function
def clip_edge(inside: Vertex, outside: Vertex) -> ScreenVertex:
    """Where an edge meets the near plane."""
    a, b = inside.linear, outside.linear
    share = (a[2] - NEAR) / (a[2] - b[2])
    u, v, _ = mix_vec(a, b, share)
    return ScreenVertex(
        u / NEAR, v / NEAR, NEARNESS_STEPS / NEAR, mix_vec(inside.corner.colour, outside.corner.colour, share)
    )


@jit_inline
def clip_triangle(
    i: Vertex, j: Vertex, k: Vertex
) -> tuple[bool, ScreenVertex, ScreenVertex, ScreenVertex, ScreenVertex]:
    """Clip a triangle with one or two vertices behind the near plane, and return (is a quad, a, b, c, d).

    The result is the triangle (a, c, d) and, if it is a quad, also (a, b, c).
    """
    while not (i.linear[2] >= NEAR and k.linear[2] < NEAR):
        i, j, k = j, k, i
    is_quad = j.linear[2] >= NEAR
    return is_quad, i.corner, j.corner, clip_edge(j, k) if is_quad else clip_edge(i, j), clip_edge(i, k)
