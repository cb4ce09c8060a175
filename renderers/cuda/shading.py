"""The CUDA kernels that make pixels of samples. A block takes a tile of one frame, and each thread a column of it."""

from typing import Any

import numpy as np
from numba import cuda

from falsifier.jit import jit_gpu_kernel, jit_inline
from falsifier.renderers.cuda.geometry import MARKS, THREADS
from falsifier.renderers.raster.bodies import cast_unit_ray, make_view
from falsifier.renderers.raster.ground import make_road, shade_road
from falsifier.renderers.raster.light import make_lighting, shade_sky
from falsifier.renderers.raster.mesh_buffers import MeshBuffers
from falsifier.renderers.raster.mesh_selection import compute_lens_sun
from falsifier.renderers.raster.pixels import (
    expose_pixel,
    make_sensor,
    read_out_pixel,
    resolve_samples,
    resolve_shadows,
)
from falsifier.renderers.raster.road_map import resolve_surfaces, shade_road_map

ROWS = 16
"""In a tile: enough that what a thread works out for the whole frame is a small part of its work."""


@jit_inline
def get_tile_rows(height: int) -> range:
    return range(cuda.blockIdx.y * ROWS, min((cuda.blockIdx.y + 1) * ROWS, height))


@jit_inline
def read_samples(plane: Any, column: int, row: int, shift: int, mask: int) -> Any:
    """A field of a pixel's samples, as the upper and the lower row of a canvas that is one pixel wide."""
    upper, lower, left, right = plane[2 * row], plane[2 * row + 1], 2 * column, 2 * column + 1
    return (
        (np.int32(upper[left] >> shift & mask), np.int32(upper[right] >> shift & mask)),
        (np.int32(lower[left] >> shift & mask), np.int32(lower[right] >> shift & mask)),
    )


@jit_gpu_kernel
def expose(frames: Any, bodies: Any, buffers: MeshBuffers, paved: bool, samples: Any, shade: Any, images: Any) -> None:
    """Fills `images` (frames, height, width + 2). If `paved`, the ground is a town whose marks are in the shade."""
    column, episode = cuda.blockIdx.x * THREADS + cuda.threadIdx.x, cuda.blockIdx.z
    height, width = images.shape[1], images.shape[2] - 2
    if column >= width:
        return
    frame = frames[episode]
    view, light, road = make_view(frame, width, height), make_lighting(frame), make_road(frame)
    sensor = make_sensor(frame, light, compute_lens_sun(view, light, buffers, bodies[episode]), view.focal)
    for row in get_tile_rows(height):
        ray = cast_unit_ray(view, column, row)
        if ray[2] < 0.0:
            upper, lower = read_samples(shade[episode], column, row, 0, (1 << MARKS) - 1)
            sunlit, open_ = resolve_shadows(upper, lower, 0)
            if paved:
                upper, lower = read_samples(shade[episode], column, row, MARKS, 255)
                coverage = resolve_surfaces(upper, lower, 0)
                background = shade_road_map(light, road, view.eye, ray, 1.0 / view.focal, sunlit, open_, coverage)
            else:
                background = shade_road(light, road, view.eye, ray, 1.0 / view.focal, sunlit, open_)
        else:
            background = shade_sky(light, ray)
        upper, lower = read_samples(samples[episode], column, row, 0, 0x7FFFFFFF)
        levels, out = (
            expose_pixel(light, sensor, ray, resolve_samples(upper, lower, 0, background), column, row),
            images[episode, row],
        )
        out[column + 1] = levels
        if column == 0:
            out[0] = levels
        if column == width - 1:
            out[width + 1] = levels


@jit_gpu_kernel
def sense(frames: Any, images: Any, output: Any) -> None:
    """Fills `output` (frames, height, width, 3)."""
    column, episode = cuda.blockIdx.x * THREADS + cuda.threadIdx.x, cuda.blockIdx.z
    height, width = output.shape[1], output.shape[2]
    if column >= width:
        return
    frame, image = frames[episode], images[episode]
    sensor = make_sensor(frame, make_lighting(frame), 0.0, 1.0)  # blur and noise depend on neither the sun nor the lens
    for row in get_tile_rows(height):
        red, green, blue = read_out_pixel(
            sensor, image[max(row - 1, 0)], image[row], image[min(row + 1, height - 1)], column, row
        )
        out = output[episode, row, column]
        out[0], out[1], out[2] = np.int32(red), np.int32(green), np.int32(blue)
