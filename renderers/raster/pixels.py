"""From samples to pixels: the background behind the bodies, then the lens and the sensor."""

import math
from typing import Any, NamedTuple

import numpy as np

from falsifier.jit import jit_inline
from falsifier.renderers.raster.bodies import WHITE_LEVEL
from falsifier.renderers.raster.light import Lighting, compute_glare
from falsifier.renderers.raster.maths import (
    Float,
    Vec,
    add_scaled,
    add_vec,
    clamp,
    floor,
    hash_integers,
    hash_to_unit,
    mul_vec,
    scale_vec,
    to_rgb,
)
from falsifier.renderers.raster.triangles import DRAWN

SUN_SHADOW, CONTACT_SHADOW = 1, 16
"""Bits of a canvas's shade, far enough apart that a pixel's four samples can be added up."""


class SensorParameters(NamedTuple):
    gain: Float
    flare: Vec  # the sunlight that enters the lens
    spread: Float  # the weight of each neighbour in a 3-tap blur
    noise: Float  # in levels of 255
    rain: Float
    streak: Vec  # the colour of falling rain
    streak_scale: Float  # so that a streak covers the same angle at any resolution
    seed: Any


@jit_inline
def make_sensor(frame: Any, light: Lighting, sunlit: Float, focal: Float) -> SensorParameters:
    return SensorParameters(
        math.exp(0.6931472 * frame.exposure),
        scale_vec(light.sunlight, sunlit),
        min(0.3333, 0.04 + 0.3 * frame.blur + 0.1 * frame.rain),
        (0.8 + 7.0 * frame.noise) * (1.0 + 0.8 * light.night),  # the gain is turned up in the dark
        frame.rain,
        add_scaled((0.07 * light.night, 0.07 * light.night, 0.06 * light.night), light.horizon, 1.15),
        min(1.0, 330.0 / focal),
        hash_integers(frame.seed, frame.step),
    )


@jit_inline
def unpack_colour(packed: Any) -> Vec:
    bits = np.int32(packed)
    return (
        np.float32(np.int32(bits & 1023)),
        np.float32(np.int32(bits >> 10 & 1023)),
        np.float32(np.int32(bits >> 20 & 1023)),
    )


@jit_inline
def resolve_shadows(upper: Any, lower: Any, column: int) -> tuple[Float, Float]:
    """The shares of the sun and of the sky that reach the ground in a pixel, from its two rows of shade."""
    left, right = np.uint64(2 * column), np.uint64(2 * column + 1)
    marks = np.int32(upper[left] + upper[right] + lower[left] + lower[right])
    return 1.0 - 0.25 * np.float32(np.int32(marks & 15)), 1.0 - 0.2 * np.float32(np.int32(marks >> 4))


@jit_inline
def resolve_samples(upper: Any, lower: Any, column: int, background: Vec) -> Vec:
    """A pixel's linear colour, from its two rows of samples and what lies behind them."""
    left, right = np.uint64(2 * column), np.uint64(2 * column + 1)
    total, count = to_rgb(0.0, 0.0, 0.0), np.int32(0)
    for sample in (upper[left], upper[right], lower[left], lower[right]):
        colour = unpack_colour(sample)
        total, count = add_vec(total, mul_vec(colour, colour)), np.int32(count + (sample >> DRAWN))
    return add_scaled(scale_vec(total, 0.25 / (WHITE_LEVEL * WHITE_LEVEL)), background, 1.0 - 0.25 * np.float32(count))


@jit_inline
def sample_rain(sensor: SensorParameters, column: int, row: int) -> Float:
    """How much of a pixel a streak of rain covers."""
    x, y = np.float32(np.int32(column)) * sensor.streak_scale, np.float32(row) * sensor.streak_scale
    lane = np.int32(x + 0.15 * y)
    fall = y * 0.09 + np.float32(np.int32(lane * 37 & 63)) * (1.0 / 64.0)
    stretch = floor(fall)
    falling = hash_to_unit(lane + sensor.seed, np.int32(stretch)) < 0.13 * sensor.rain
    return 0.4 * (fall - stretch) if falling else 0.0


@jit_inline
def expose_pixel(light: Lighting, sensor: SensorParameters, ray: Vec, colour: Vec, column: int, row: int) -> Any:
    """Adds rain and glare, and encodes with gamma 2: three 8-bit levels, in fields of 10 bits."""
    drop = sample_rain(sensor, column, row)
    colour = add_scaled(scale_vec(colour, 1.0 - drop), sensor.streak, drop)
    red, green, blue = scale_vec(add_scaled(colour, sensor.flare, compute_glare(light, ray)), sensor.gain)
    return np.int32(encode_gamma(red) | encode_gamma(green) << 10 | encode_gamma(blue) << 20)


@jit_inline
def encode_gamma(linear: Float) -> Any:
    return np.int32(255.0 * math.sqrt(clamp(linear, 0.0, 1.0)) + 0.5)


@jit_inline
def read_out_pixel(sensor: SensorParameters, above: Any, current: Any, below: Any, column: int, row: int) -> Vec:
    """Blurs and adds noise. The rows are exposed pixels with a border of one, so that pixel 0 is at index 1."""
    left, middle, right = np.uint64(column), np.uint64(column + 1), np.uint64(column + 2)
    side, centre = sensor.spread, 1.0 - 2.0 * sensor.spread
    # Four 8-bit levels add up within their 10-bit field.
    edges = unpack_colour(above[middle] + below[middle] + current[left] + current[right])
    corners = unpack_colour(above[left] + above[right] + below[left] + below[right])
    colour = add_scaled(
        add_scaled(scale_vec(unpack_colour(current[middle]), centre * centre), edges, side * centre),
        corners,
        side * side,
    )
    # The sum of two uniform variates is triangular. The channels share one, as most noise is in luminance.
    bits = hash_integers(column + sensor.seed, row)
    shared = np.float32(np.int32(bits >> np.uint32(24))) - 255.0
    red = np.float32(np.int32(bits >> np.uint32(16) & np.uint32(255))) + shared
    green = np.float32(np.int32(bits >> np.uint32(8) & np.uint32(255))) + shared
    blue = np.float32(np.int32(bits & np.uint32(255))) + shared
    red, green, blue = add_scaled(colour, (red, green, blue), sensor.noise / 104.5)
    return clamp(red + 0.5, 0.0, 255.0), clamp(green + 0.5, 0.0, 255.0), clamp(blue + 0.5, 0.0, 255.0)
