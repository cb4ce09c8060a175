"""The memory layout of all that the kernels read and write."""

import numpy as np

LANES = 16
"""Vertices and samples are worked on in runs of this many: a loop of fixed length compiles to plain SIMD."""

SAMPLES = 2
"""A picture has SAMPLES x SAMPLES coverage samples a pixel."""

STAGGER = 0.25
"""How far, in samples, a picture's rows are sampled to the left and to the right in turn."""


def _make_record_dtype(floats: str = "", ints: str = "", vectors: str = "", lanes: str = "") -> np.dtype:
    groups = [(floats, "f4", ()), (ints, "i4", ()), (vectors, "f4", (3,)), (lanes, "f4", (LANES,))]
    return np.dtype([(name, kind, shape) for names, kind, shape in groups for name in names.split()], align=True)


# One episode at one instant. `focal` is in widths of the frame, so that it holds at any resolution.
FRAME = _make_record_dtype(
    floats="focal sun_elevation sun_azimuth fog rain blur exposure noise "
    "curvature lane_width lanes_left lanes_right wear",
    ints="seed step",
    vectors="eye right down ahead bumper forward",
)

BODY = _make_record_dtype(floats="x y heading braking travelled", ints="model", vectors="size paint trim skin")

# `radius` is that of a sphere around the model, centred at half its height. Its meshes are at
# `first + pose * DETAILS + detail`.
MODEL = _make_record_dtype(floats="radius stride", ints="first poses shades on_wheels", vectors="size")

MESH = _make_record_dtype(ints="first_block blocks first_triangle triangles")

# Up to LANES triangles of a town that lie close together and bear one mark. `corners` holds their x, then their y.
PATCH = np.dtype(
    [*_make_record_dtype(floats="x y radius far", ints="mark triangles").descr, ("corners", "f4", (2, 3, LANES))],
    align=True,
)

VERTICES = _make_record_dtype(lanes="x y z nx ny nz red green blue tint gloss night_glow brake_glow")

# Vertices on their way to the screen. `u` and `v` are `column` and `row` times `depth`, and so are linear in space.
PROJECTED = _make_record_dtype(lanes="u v depth column row nearness red green blue")
