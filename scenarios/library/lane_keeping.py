"""A learned model steers into and along a curve with worn markings. The ego must stay within its lane."""

import numpy as np

from falsifier.scenarios.driving import CONDITIONS, KMH, STEERING, Stage, driving
from falsifier.space import Integer, Real, Scenes, Space

space = Space(
    speed=Real(40, 130, unit="km/h", nominal=60),
    curvature=Real(-14, 14, unit="1/km", nominal=4),
    straight=Real(0, 25, unit="m"),
    wear=Real(0, 1, nominal=0.2),
    lane_width=Real(2.6, 3.75, unit="m", nominal=3.5),
    lanes_left=Integer(0, 2),
    lanes_right=Integer(0, 1, nominal=0),
    offset=Real(-0.25, 0.25, unit="m"),
    drift=Real(-0.6, 0.6, unit="m/s"),
    **CONDITIONS,
).where(lambda scenes: (scenes["speed"] * KMH) ** 2 * abs(scenes["curvature"]) / 1000 <= 4)  # m/s2, sideways


def build_stage(scenes: Scenes) -> Stage:
    return Stage(
        scenes["speed"] * KMH,
        left=scenes["offset"],
        heading_deg=np.degrees(scenes["drift"] / (scenes["speed"] * KMH)),
        curvature=scenes["curvature"] / 1000,
        straight=scenes["straight"],
        lane_width=scenes["lane_width"],
        lanes_left=scenes["lanes_left"],
        lanes_right=scenes["lanes_right"],
        wear=scenes["wear"],
    )


scenario = driving(space, build_stage, "always (lane_margin > 0)", seconds=5, job=STEERING)
