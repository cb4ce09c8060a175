"""The ground: a plane with the road painted on it, worked out for each pixel."""

import math
from typing import Any, NamedTuple

import numpy as np

from falsifier.jit import jit_inline
from falsifier.renderers.raster.light import Lighting, apply_fog, sample_headlights
from falsifier.renderers.raster.maths import (
    Float,
    Vec,
    add_scaled,
    add_vec,
    clamp,
    compute_decay,
    floor,
    hash_to_unit,
    mix_vec,
    mul_vec,
    sample_noise,
    saturate,
    scale_vec,
    to_rgb,
)

SHOULDER = np.float32(0.5)
"""Metres of asphalt outside the edge lines."""

PAVEMENT = np.float32(2.6)


class RoadParameters(NamedTuple):
    curvature: Float
    lane_width: Float
    middle: Float  # the offset of the carriageway's middle from the home lane's
    half_width: Float
    wear: Float
    asphalt: Float  # its albedo
    verge: Vec


@jit_inline
def make_road(frame: Any) -> RoadParameters:
    return RoadParameters(
        frame.curvature,
        frame.lane_width,
        0.5 * (frame.lanes_left - frame.lanes_right) * frame.lane_width,
        0.5 * (frame.lanes_left + frame.lanes_right + 1.0) * frame.lane_width,
        frame.wear,
        0.085 + 0.07 * hash_to_unit(frame.seed, 1),
        mix_vec(to_rgb(0.06, 0.115, 0.03), to_rgb(0.16, 0.155, 0.07), hash_to_unit(frame.seed, 2)),
    )


@jit_inline
def to_road_frame(road: RoadParameters, x: Float, y: Float) -> tuple[Float, Float]:
    """The distance along the road (near enough to space the dashes), and the exact offset to its left."""
    curvature = road.curvature if x > 0.0 else 0.0
    along, across = curvature * x, 1.0 - curvature * y
    radius = math.sqrt(along * along + across * across)
    # 2 atan(z) / curvature, with z the tangent of half the turn and atan(z) close to z / (1 + 0.28 z^2).
    run = across + radius
    station = 2.0 * x * run / (run * run + 0.28 * along * along + 1e-6)
    return station, (2.0 * y - curvature * (x * x + y * y)) / (1.0 + radius)


@jit_inline
def sample_stripe(offset: Float, half_width: Float, sharpness: Float) -> Float:
    """How much of a pixel, 1 / `sharpness` metres wide and `offset` from a stripe's middle, the stripe covers."""
    return saturate((half_width - abs(offset)) * sharpness + 0.5) - saturate(
        0.5 - (half_width + abs(offset)) * sharpness
    )


@jit_inline
def sample_markings(
    road: RoadParameters, station: Float, offset: Float, sharp_across: Float, sharp_along: Float
) -> Float:
    """How much of a pixel is paint: dashes between the lanes, and a solid line at each edge."""
    outside = abs(offset - road.middle) - road.half_width
    lanes = offset / road.lane_width
    from_line = (lanes - floor(lanes) - 0.5) * road.lane_width
    cycle = station * (1.0 / 9.0)
    dash = sample_stripe((cycle - floor(cycle) - 0.5) * 9.0, 1.75, sharp_along if sharp_along > 0.11 else 0.11)
    line = sample_stripe(from_line, 0.075, sharp_across)
    return line * (dash if outside < -1.0 else 1.0 if outside < 1.0 else 0.0)


@jit_inline
def intersect_ground(eye: Vec, ray: Vec) -> tuple[Float, Float, Vec]:
    """How steeply a ray dips, how far it goes, and where it meets the ground."""
    dip = clamp(-ray[2], 0.0004 * eye[2], 1.0)
    distance = eye[2] / dip
    return dip, distance, (eye[0] + ray[0] * distance, eye[1] + ray[1] * distance, 0.0)


@jit_inline
def sample_texture(light: Lighting, station: Float, offset: Float, sharpness: Float) -> tuple[Float, Float]:
    """Broad stains and fine grain, each from -0.5 to 0.5, which fade as they get smaller than a pixel."""
    stains = (sample_noise(station * 0.3 + light.drift, offset * 0.9) - 0.5) * saturate(sharpness * 2.0)
    grain = hash_to_unit(np.int32(floor(station * 14.0)), np.int32(floor(offset * 30.0))) - 0.5
    return stains, grain * saturate(sharpness * 0.09)


@jit_inline
def compute_paint_opacity(road: RoadParameters, stains: Float, grain: Float) -> Float:
    return saturate(1.0 - road.wear * (1.0 + 1.6 * stains + 0.8 * grain))


@jit_inline
def shade_verge(road: RoadParameters, stains: Float, grain: Float) -> Vec:
    return scale_vec(road.verge, 1.0 + 0.6 * stains + 0.7 * grain)


@jit_inline
def shade_road(
    light: Lighting, road: RoadParameters, eye: Vec, ray: Vec, pixel: Float, sunlit: Float, open_: Float
) -> Vec:
    """`ray` has length 1 and points downwards; a pixel is `pixel` radians wide; `open_` is the share of sky seen."""
    dip, distance, point = intersect_ground(eye, ray)
    station, offset = to_road_frame(road, point[0], point[1])
    sharp_along = dip / (distance * pixel)
    sideways = abs(ray[1] - ray[0] * clamp(road.curvature * station, -1.0, 1.0) * saturate(station))
    sharp_across = sharp_along / (dip + sideways)

    stains, grain = sample_texture(light, station, offset, sharp_along)
    lanes = offset / road.lane_width + 0.5
    tracks = abs(abs(lanes - floor(lanes) - 0.5) - 0.23)  # wheels polish two strips of each lane
    tone = road.asphalt * (0.9 + 0.7 * tracks + 0.22 * stains + 0.3 * grain)
    opacity = compute_paint_opacity(road, stains, grain)
    paint = sample_markings(road, station, offset, sharp_across, sharp_along) * opacity
    albedo = mix_vec((tone, tone, 1.04 * tone), to_rgb(0.68, 0.68, 0.64), paint)

    beyond = abs(offset - road.middle) - road.half_width - SHOULDER
    off_road = saturate(beyond * sharp_across + 0.5)
    slabs = 1.0 + 0.15 * stains + 0.15 * grain + 0.45 * sample_stripe(beyond - 0.12, 0.12, sharp_across)
    green = saturate((beyond - PAVEMENT) * sharp_across + 0.5)
    side = mix_vec(scale_vec(to_rgb(0.25, 0.24, 0.22), slabs), shade_verge(road, stains, grain), green)
    albedo = mix_vec(albedo, side, off_road)
    return light_ground(light, ray, (dip, distance, point), albedo, (paint, green, stains), sunlit, open_)


@jit_inline
def light_ground(light: Lighting, ray: Vec, hit: Any, albedo: Vec, finish: Vec, sunlit: Float, open_: Float) -> Vec:
    """Lights, wets and fogs a `intersect_ground`. `finish` holds the shares of paint and of grass, and the stains."""
    dip, distance, point = hit
    paint, green, stains = finish
    wet = light.wetness * (1.0 - green) * (0.8 - 0.5 * stains)
    beams = sample_headlights(light, point) * (0.55 + paint)  # paint throws light back to where it came from
    irradiance = add_scaled(scale_vec(light.ambient, open_), light.sunlight, sunlit * saturate(light.sun[2] + 0.08))
    colour = mul_vec(scale_vec(albedo, 1.0 - 0.55 * wet), add_vec(irradiance, (beams, 0.95 * beams, 0.82 * beams)))
    grazing = (1.0 - dip) * (1.0 - dip)
    grazing *= grazing
    colour = mix_vec(colour, scale_vec(light.horizon, open_), 0.5 * wet * grazing * grazing)
    mirrored = ray[0] * light.sun[0] + ray[1] * light.sun[1] + dip * light.sun[2]
    sheen = sunlit * (0.12 + 2.0 * wet) * (1.0 - green) * grazing * compute_decay(45.0 * abs(1.0 - mirrored))
    return apply_fog(light, add_scaled(colour, light.sunlight, sheen), distance)
