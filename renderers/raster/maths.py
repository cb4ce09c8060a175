"""Small functions on numbers and 3-tuples. None branches or calls a maths library, so loops over them vectorise."""

import math
from typing import Any

import numpy as np

from falsifier.jit import jit_inline, multiply_uint32

Vec = tuple[Any, Any, Any]
Float = Any  # a float32

_HASH_X, _HASH_Y = np.uint32(0x9E3779B1), np.uint32(0x85EBCA77)
Int = Any  # an int or an np.int64, which keeps numba from compiling a routine anew for each literal


@jit_inline
def to_vec(array: Any) -> Vec:
    return array[0], array[1], array[2]


@jit_inline
def add_vec(a: Vec, b: Vec) -> Vec:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@jit_inline
def sub_vec(a: Vec, b: Vec) -> Vec:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@jit_inline
def mul_vec(a: Vec, b: Vec) -> Vec:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@jit_inline
def scale_vec(a: Vec, factor: Float) -> Vec:
    return a[0] * factor, a[1] * factor, a[2] * factor


@jit_inline
def add_scaled(a: Vec, b: Vec, factor: Float) -> Vec:
    return a[0] + b[0] * factor, a[1] + b[1] * factor, a[2] + b[2] * factor


@jit_inline
def mix_vec(a: Vec, b: Vec, share: Float) -> Vec:
    return add_scaled(a, sub_vec(b, a), share)


@jit_inline
def to_rgb(red: Float, green: Float, blue: Float) -> Vec:
    """Return a float32 tuple. A tuple literal would be folded into a float64 constant."""
    return red, green, blue


@jit_inline
def dot(a: Vec, b: Vec) -> Float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def compute_norm(a: Vec) -> Float:
    return math.sqrt(dot(a, a) + 1e-12)


@jit_inline
def clamp(value: Float, low: Float, high: Float) -> Float:
    value = value if value > low else low
    return value if value < high else high


@jit_inline
def saturate(value: Float) -> Float:
    return clamp(value, 0.0, 1.0)


@jit_inline
def smoothstep(value: Float, start: Float, end: Float) -> Float:
    """0 at `start`, rising smoothly to 1 at `end`."""
    t = saturate((value - start) / (end - start))
    return t * t * (3.0 - 2.0 * t)


@jit_inline
def floor(value: Float) -> Float:
    """For values under 2^22 in size: adding 1.5 * 2^23 rounds a float32 to a whole number. Ties may go either way."""
    return value - 0.5 + 12582912.0 - 12582912.0


@jit_inline
def compute_decay(x: Float) -> Float:
    """exp(-x) for x >= 0, to within 0.004."""
    root = 1.0 / (1.0 + x * (0.125 + x * 0.009))
    root *= root
    root *= root
    return root * root


@jit_inline
def hash_integers(a: Any, b: Any) -> Any:
    """32 well-mixed bits from two integers."""
    bits = np.uint32(multiply_uint32(a, _HASH_X) + multiply_uint32(b, _HASH_Y))
    bits = multiply_uint32(bits ^ (bits >> np.uint32(15)), 0x2C1B3C6D)
    return multiply_uint32(bits ^ (bits >> np.uint32(13)), 0x297A2D39)


@jit_inline
def hash_to_unit(a: Any, b: Any) -> Float:
    """Hash two integers to a pseudo-random float32 in [0, 1)."""
    return np.float32(np.int32(hash_integers(a, b) >> np.uint32(8))) * (1.0 / 16777216.0)


@jit_inline
def hash_lattice(key: Any) -> Float:
    """Like `hash_to_unit` but from -2^31 to 2^31, at a third of the cost. Its faint patterns do not show in a
    texture.
    """
    return np.float32(np.int32(multiply_uint32(key ^ (key >> np.uint32(15)), key | np.uint32(1))))


@jit_inline
def sample_noise(x: Float, y: Float) -> Float:
    """Value noise in [0, 1], with features about 1 across."""
    left, low = floor(x), floor(y)
    across, up = x - left, y - low
    across, up = across * across * (3.0 - 2.0 * across), up * up * (3.0 - 2.0 * up)
    key = np.uint32(multiply_uint32(np.int32(left), _HASH_X) + multiply_uint32(np.int32(low), _HASH_Y))
    a, b = hash_lattice(key), hash_lattice(np.uint32(key + _HASH_X))
    c, d = hash_lattice(np.uint32(key + _HASH_Y)), hash_lattice(np.uint32(key + _HASH_X + _HASH_Y))
    below, above = a + (b - a) * across, c + (d - c) * across
    return (below + (above - below) * up) * (1.0 / 4294967296.0) + 0.5
