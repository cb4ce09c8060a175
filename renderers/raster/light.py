"""Sun, sky, fog and headlights, and the colour that they give a surface.

Colours are linear, and already scaled by an automatic exposure: 1 is white in the picture.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from falsifier.jit import jit_function, jit_inline
from falsifier.renderers.raster.maths import (
    Float,
    Vec,
    add_scaled,
    add_vec,
    compute_decay,
    compute_norm,
    dot,
    mix_vec,
    mul_vec,
    sample_noise,
    saturate,
    scale_vec,
    smoothstep,
    sub_vec,
    to_rgb,
    to_vec,
)


class Lighting(NamedTuple):
    sun: Vec  # towards it
    sunlight: Vec
    ambient: Vec
    zenith: Vec
    horizon: Vec  # also the colour of fog
    extinction: Float  # per metre
    overcast: Float
    night: Float  # 0 by day; 1 once lamps are fully on
    wetness: Float
    bumper: Vec  # where the ego's headlights are
    forward: Vec  # and where they point
    drift: Float  # moves the clouds and the stains on the road from one seed to the next


@jit_inline
def compute_extinction(fog: Float, rain: Float) -> Float:
    """Per metre. Contrast falls to 5% at 3 / this: 5 km in clear air, 280 m in heavy rain, 25 m in the thickest fog."""
    return 0.0006 + 0.12 * fog * fog * fog + 0.01 * rain


@jit_function
def make_lighting(frame: Any) -> Lighting:
    elevation, azimuth = frame.sun_elevation * 0.017453292, frame.sun_azimuth * 0.017453292
    level = math.cos(elevation)
    sun = (level * math.cos(azimuth), level * math.sin(azimuth), math.sin(elevation))
    day, high = smoothstep(frame.sun_elevation, -10.0, 5.0), smoothstep(frame.sun_elevation, -1.0, 20.0)
    overcast = saturate(1.0 - (1.0 - frame.fog) * (1.0 - 0.95 * smoothstep(frame.rain, 0.0, 0.7)))
    direct = smoothstep(frame.sun_elevation, -1.0, 3.0) * (1.0 - overcast) * (1.0 - overcast)
    grey = scale_vec(to_rgb(0.5, 0.52, 0.55), (0.6 + 0.4 * high) * (1.0 - 0.3 * frame.rain))
    ambient = mix_vec(mix_vec(to_rgb(0.36, 0.33, 0.38), to_rgb(0.42, 0.47, 0.57), high), scale_vec(grey, 1.6), overcast)
    zenith = mix_vec(mix_vec(to_rgb(0.09, 0.14, 0.32), to_rgb(0.13, 0.3, 0.72), high), grey, overcast)
    horizon = mix_vec(mix_vec(to_rgb(0.7, 0.46, 0.32), to_rgb(0.6, 0.7, 0.82), high), grey, overcast)
    day *= day
    return Lighting(
        sun,
        scale_vec(mix_vec(to_rgb(1.15, 0.62, 0.3), to_rgb(1.05, 0.98, 0.86), high), direct),
        mix_vec(to_rgb(0.016, 0.018, 0.027), ambient, day),
        mix_vec(to_rgb(0.002, 0.003, 0.008), zenith, day),
        # At night, fog and rain throw the headlights back.
        mix_vec(add_scaled(to_rgb(0.007, 0.008, 0.014), to_rgb(0.022, 0.021, 0.017), overcast), horizon, day),
        compute_extinction(frame.fog, frame.rain),
        overcast,
        1.0 - smoothstep(frame.sun_elevation, -6.0, 3.0),
        smoothstep(frame.rain, 0.0, 0.5),
        to_vec(frame.bumper),
        to_vec(frame.forward),
        np.float32(frame.seed & 1023) * 0.731,
    )


@jit_inline
def sample_headlights(light: Lighting, point: Vec) -> Float:
    """How strongly the ego's dipped beams light a surface at `point` that faces them."""
    x, y, z = sub_vec(point, light.bumper)
    ahead = x * light.forward[0] + y * light.forward[1]
    aside = y * light.forward[0] - x * light.forward[1]
    reach = ahead * ahead + 1e-3
    spread = reach / (reach + 4.0 * aside * aside)
    dipped = 0.12 + 0.88 * saturate(1.0 - z * 2.0)
    return light.night * saturate(ahead) * spread * spread * dipped * 420.0 / (160.0 + reach)


@jit_inline
def apply_fog(light: Lighting, colour: Vec, distance: Float) -> Vec:
    return mix_vec(light.horizon, colour, compute_decay(light.extinction * distance))


@jit_inline
def shade_sky(light: Lighting, ray: Vec) -> Vec:
    """`ray` has length 1 and points upwards."""
    up = ray[2] + 0.06
    clear = mix_vec(light.horizon, light.zenith, saturate(ray[2] * 1.5 / (ray[2] + 0.25)))
    shape = sample_noise(1.6 * ray[0] / up + light.drift, 1.6 * ray[1] / up)
    cloud = smoothstep(shape, 0.55, 1.0) * saturate(ray[2] * 7.0)
    lit = add_scaled(scale_vec(light.horizon, 1.0 - 0.25 * light.overcast), light.sunlight, 0.2)
    return apply_fog(light, mix_vec(clear, lit, cloud), 20.0 / up)


@jit_inline
def compute_glare(light: Lighting, ray: Vec) -> Float:
    """The share of sunlight that the lens scatters over whatever lies along `ray`: a core and a wide veil."""
    separation = 1.0001 - dot(ray, light.sun)
    return 0.0016 / (separation + 0.0002) + 0.018 / (separation + 0.03) * saturate(1.0 - separation * 2.0)


@jit_inline
def shade_surface(
    light: Lighting, eye: Vec, point: Vec, normal: Vec, albedo: Vec, gloss: Float, glow: Float, sunlit: Float
) -> Vec:
    """Lambert's law for sun, sky and headlights, then what a glossy surface mirrors, its own light, and fog."""
    to_point = sub_vec(point, eye)
    distance = compute_norm(to_point)
    ray = scale_vec(to_point, 1.0 / distance)
    facing = -dot(ray, normal)
    openness = (0.72 + 0.28 * normal[2]) * (0.55 + 0.45 * saturate(point[2] * 1.3))
    irradiance = add_scaled(
        scale_vec(light.ambient, openness), light.sunlight, sunlit * saturate(dot(normal, light.sun))
    )
    beams = sample_headlights(light, point) * (0.15 + 0.85 * saturate(facing))
    colour = mul_vec(albedo, add_vec(irradiance, (beams + glow, 0.95 * beams + glow, 0.82 * beams + glow)))

    mirrored = add_scaled(ray, normal, 2.0 * facing)
    above = mix_vec(light.horizon, light.zenith, saturate(mirrored[2]) * 0.7)
    grazing = 1.0 - saturate(facing)
    fresnel = gloss * (0.09 + 0.55 * grazing * grazing * grazing)
    colour = mix_vec(colour, scale_vec(above, 0.12 + 0.88 * smoothstep(mirrored[2], -0.1, 0.3)), fresnel)
    highlight = compute_decay(28.0 * (1.0 - saturate(dot(mirrored, light.sun))))
    return apply_fog(light, add_scaled(colour, light.sunlight, 0.7 * gloss * sunlit * highlight), distance)
