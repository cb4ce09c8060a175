"""Turns triangles into samples: coverage, interpolation and the depth test.

A sample is two int32 words: its nearness (1 / depth), and three 10-bit channels under the bit DRAWN. Both are 0 where
nothing is drawn. With nothing wider than 32 bits in it, a loop over samples gets all the SIMD lanes.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from falsifier.jit import jit_function, jit_inline
from falsifier.renderers.raster.clipping import (
    NEAR,
    ScreenVertex,
    clip_triangle,
    load_clip_position,
    load_screen_vertex,
    load_vertex,
)
from falsifier.renderers.raster.maths import Float, Int, Vec, add_scaled, clamp, scale_vec, sub_vec
from falsifier.renderers.raster.records import LANES

CHANNEL_MAX = np.float32(1023)
DRAWN = 30
MIN_AREA = np.float32(1e-6)


class SampleGrid(Protocol):
    """The sample positions of a `Framebuffer`."""

    @property
    def width(self) -> int: ...

    @property
    def height(self) -> int: ...

    @property
    def stagger(self) -> Float: ...


class Framebuffer(NamedTuple):
    nearness: Any  # (height, width + LANES) int32, as is `colours`
    colours: Any
    shade: Any  # the same shape, uint8: which kinds of shadow lie on the ground there
    width: int
    height: int
    stagger: Float  # odd rows are sampled this far to the right and even ones to the left, for finer upright edges


@jit_inline
def find_sample(position: Float, count: int) -> int:
    """The first of `count` samples whose middle is past `position`."""
    return int(clamp(position + 0.5, 0.0, np.float32(count)))


@jit_inline
def compute_area(a: ScreenVertex, b: ScreenVertex, c: ScreenVertex) -> Float:
    """Twice the area on the screen; negative if the triangle faces the camera."""
    return (b.column - a.column) * (c.row - a.row) - (c.column - a.column) * (b.row - a.row)


@jit_inline
def pack_colour(colour: Vec) -> Any:
    red = np.int32(clamp(colour[0], 0.0, CHANNEL_MAX))
    green = np.int32(clamp(colour[1], 0.0, CHANNEL_MAX))
    blue = np.int32(clamp(colour[2], 0.0, CHANNEL_MAX))
    return np.int32(red | green << 10 | blue << 20 | 1 << DRAWN)


@jit_inline
def interpolate_sample(start: ScreenVertex, slope: ScreenVertex, along: Float) -> tuple[Any, Any]:
    """The two words of the sample that lies `along` to the right of `start`."""
    return np.int32(start.nearness + slope.nearness * along), pack_colour(add_scaled(start.colour, slope.colour, along))


@jit_inline
def fill_run(
    canvas: Framebuffer, row: int, first: int, across: Float, span: Any, start: ScreenVertex, slope: ScreenVertex
) -> None:
    """LANES samples of a row, of which the `first` lies at `across` and those within `span` are in the triangle.

    `start` holds the row's values at the place from which `across` and `span` are measured.
    """
    nearest, colours = canvas.nearness[np.uint64(row)], canvas.colours[np.uint64(row)]
    for lane in range(LANES):
        index, along = np.uint64(first + lane), across + np.float32(np.int32(lane))
        (new, painted), old, behind = interpolate_sample(start, slope, along), nearest[index], colours[index]
        is_nearer = (
            (new > old)
            & (np.float32(np.int32(first + lane)) > span[0])
            & (np.float32(np.int32(first + lane)) <= span[1])
        )
        nearest[index], colours[index] = (new if is_nearer else old), (painted if is_nearer else behind)


@jit_inline
def clear_span(canvas: Framebuffer, row: int, start: int, end: int) -> None:
    for plane in (canvas.nearness, canvas.colours):
        line = plane[np.uint64(row)]
        for step in range(end - start):
            line[np.uint64(start + step)] = 0


@jit_function
def fill_triangle(canvas: Framebuffer, a: ScreenVertex, b: ScreenVertex, c: ScreenVertex, shadow: Int) -> None:
    """Draws a triangle with the depth test or, if `shadow` has a bit set, marks that bit in the canvas's shade."""
    a, b, c = sort_vertices_by_row(a, b, c)
    area = compute_area(a, b, c)
    if abs(area) < MIN_AREA:
        return
    slopes = compute_slopes(a, b, c)
    rows = range(find_sample(a.row, canvas.height), find_sample(c.row, canvas.height))
    if shadow:
        for row in rows:
            start, end = to_columns(canvas, compute_span(canvas, a, b, slopes, row))
            mark_span(canvas.shade[np.uint64(row)], start, end, shadow)
        return
    across, down = compute_gradients(a, b, c, area)
    first = find_sample(min(a.column, b.column, c.column) - canvas.stagger, canvas.width)
    # Most triangles are narrower than one run, and for those it is quicker not to ask where each row starts and ends.
    if max(a.column, b.column, c.column) + canvas.stagger < np.float32(first + LANES):
        for row in rows:
            offset = np.float32(first) + get_row_offset(canvas, row) - a.column
            fill_run(
                canvas,
                row,
                first,
                offset,
                compute_span(canvas, a, b, slopes, row),
                interpolate_row(a, down, row),
                across,
            )
        return
    for row in rows:
        span, values = compute_span(canvas, a, b, slopes, row), interpolate_row(a, down, row)
        first, end = to_columns(canvas, span)
        while first < end:
            fill_run(
                canvas, row, first, np.float32(first) + get_row_offset(canvas, row) - a.column, span, values, across
            )
            first += LANES


@jit_inline
def sort_vertices_by_row(
    a: ScreenVertex, b: ScreenVertex, c: ScreenVertex
) -> tuple[ScreenVertex, ScreenVertex, ScreenVertex]:
    if b.row < a.row:
        a, b = b, a
    if c.row < b.row:
        b, c = c, b
    if b.row < a.row:
        a, b = b, a
    return a, b, c


@jit_inline
def compute_slopes(a: ScreenVertex, b: ScreenVertex, c: ScreenVertex) -> Vec:
    """Columns a row, along the long edge, the upper one and the lower one, for vertices sorted by row."""
    return (
        (c.column - a.column) / max(c.row - a.row, 1e-6),
        (b.column - a.column) / max(b.row - a.row, 1e-6),
        (c.column - b.column) / max(c.row - b.row, 1e-6),
    )


@jit_inline
def get_row_offset(canvas: SampleGrid, row: int) -> Float:
    """Where the first sample of a row is taken."""
    return 0.5 + (canvas.stagger if row & 1 else -canvas.stagger)


@jit_inline
def compute_span(canvas: SampleGrid, a: ScreenVertex, b: ScreenVertex, slopes: Vec, row: int) -> tuple[Float, Float]:
    """A row's samples are in the triangle if their index is above the first number and not above the second.

    Two triangles work out the edge that they share from the same numbers, so that no crack opens between them.
    """
    y = np.float32(row) + 0.5
    one = a.column + (y - a.row) * slopes[0]
    upper, lower = a.column + (y - a.row) * slopes[1], b.column + (y - b.row) * slopes[2]
    other = upper if y < b.row else lower
    return min(one, other) - get_row_offset(canvas, row), max(one, other) - get_row_offset(canvas, row)


@jit_inline
def to_columns(canvas: SampleGrid, span: tuple[Float, Float]) -> tuple[int, int]:
    """The first sample in a span, and the first after it."""
    return find_sample(span[0] + 0.5, canvas.width), find_sample(span[1] + 0.5, canvas.width)


@jit_inline
def compute_gradients(
    a: ScreenVertex, b: ScreenVertex, c: ScreenVertex, area: Float
) -> tuple[ScreenVertex, ScreenVertex]:
    """How nearness and colour change from one column to the next, and from one row to the next."""
    across = compute_delta(a, b, c, (c.row - a.row) / area, (a.row - b.row) / area)
    return across, compute_delta(a, b, c, (a.column - c.column) / area, (b.column - a.column) / area)


@jit_inline
def compute_delta(a: ScreenVertex, b: ScreenVertex, c: ScreenVertex, of_b: Float, of_c: Float) -> ScreenVertex:
    """Return the change of nearness and colour for barycentric increments `of_b` and `of_c`."""
    colour = add_scaled(scale_vec(sub_vec(b.colour, a.colour), of_b), sub_vec(c.colour, a.colour), of_c)
    return ScreenVertex(0.0, 0.0, (b.nearness - a.nearness) * of_b + (c.nearness - a.nearness) * of_c, colour)


@jit_inline
def interpolate_row(a: ScreenVertex, down: ScreenVertex, row: int) -> ScreenVertex:
    """Return the interpolated values on `row`, in the column of the vertex `a`."""
    drop = np.float32(row) + 0.5 - a.row
    return ScreenVertex(
        a.column, a.row + drop, a.nearness + down.nearness * drop, add_scaled(a.colour, down.colour, drop)
    )


@jit_inline
def mark_span(shade: Any, start: int, end: int, bit: int) -> None:
    for step in range(end - start):
        shade[np.uint64(start + step)] |= np.uint8(bit)


@jit_inline
def is_drawn(canvas: SampleGrid, a: ScreenVertex, b: ScreenVertex, c: ScreenVertex) -> bool:
    """Whether a triangle faces the camera and reaches a row of samples on the canvas."""
    top, bottom = min(a.row, b.row, c.row), max(a.row, b.row, c.row)
    left, right = min(a.column, b.column, c.column), max(a.column, b.column, c.column)
    has_rows = find_sample(top, canvas.height) < find_sample(bottom, canvas.height)
    return (compute_area(a, b, c) < 0.0) & has_rows & (right > 0.0) & (left < np.float32(canvas.width))


@jit_function
def draw_clipped_triangle(canvas: Framebuffer, projected: Any, i: int, j: int, k: int, shadow: Int) -> None:
    """A triangle with one or two corners behind the near plane."""
    is_quad, a, b, c, last = clip_triangle(
        load_vertex(projected, i), load_vertex(projected, j), load_vertex(projected, k)
    )
    if is_quad and is_drawn(canvas, a, b, c):
        fill_triangle(canvas, a, b, c, shadow)
    if is_drawn(canvas, a, c, last):
        fill_triangle(canvas, a, c, last, shadow)


@jit_function
def draw_triangles(canvas: Framebuffer, projected: Any, triangles: Any, shadow: Int) -> None:
    for index in range(len(triangles)):
        i, j, k = triangles[index, 0], triangles[index, 1], triangles[index, 2]
        depths = (
            load_clip_position(projected, i)[2],
            load_clip_position(projected, j)[2],
            load_clip_position(projected, k)[2],
        )
        if min(depths[0], depths[1], depths[2]) >= NEAR:
            a, b, c = (
                load_screen_vertex(projected, i),
                load_screen_vertex(projected, j),
                load_screen_vertex(projected, k),
            )
            if is_drawn(canvas, a, b, c):
                fill_triangle(canvas, a, b, c, shadow)
        elif max(depths[0], depths[1], depths[2]) >= NEAR:
            draw_clipped_triangle(canvas, projected, i, j, k, shadow)
