"""The light and weather that a program fixes or draws itself. The rest are factors."""

from collections.abc import Mapping
from typing import Any

from scenic.core.distributions import needsSampling

from falsifier.scenarios.driving.scene_config import CONDITIONS
from falsifier.scenarios.scenic.compiler import make_unsupported_error

# The words of CARLA's presets, such as MidRainSunset.
_SUN = {"Noon": 45.0, "Sunset": 10.0, "Night": -12.0, "Default": 45.0, "DustStorm": 45.0}
_RAIN = {"HardRain": 1.0, "MidRain": 0.6, "SoftRain": 0.3, "Wet": 0.15}


def parse_conditions(params: Mapping[str, Any]) -> dict[str, float]:
    """From `param weather`, as CARLA takes it, and from any `param` that is named after a condition."""
    weather, values = params.get("weather"), {}
    if isinstance(weather, Mapping):
        if any(map(needsSampling, weather.values())):  # Scenic does not look into a dictionary, and never draws them
            raise make_unsupported_error("random values inside `param weather` (write `param rain = Range(0, 1)`, say)")
        values = {
            "sun_elevation": min(max(weather.get("sun_altitude_angle", 45), -12), 80),
            "rain": weather.get("precipitation", 0) / 100,
            "fog": weather.get("fog_density", 0) / 100,
        }
    elif weather is not None:
        sun = next((value for word, value in _SUN.items() if word in str(weather)), None)
        if sun is None:
            raise make_unsupported_error(f"the weather {weather!r}")
        rain = next((value for word, value in _RAIN.items() if word in weather), 0.0)
        values = {"sun_elevation": sun, "rain": rain, "fog": 0.5 * (weather == "DustStorm")}
    values |= {name: params[name] for name in CONDITIONS if isinstance(params.get(name), int | float)}
    limits = {name: (factor.low, factor.high) for name, factor in CONDITIONS.items()}
    return {
        name: value % 360 if name == "sun_azimuth" else min(max(value, limits[name][0]), limits[name][1])
        for name, value in values.items()
    }
