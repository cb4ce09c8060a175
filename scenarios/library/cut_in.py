"""A slower vehicle in the next lane changes into the ego's. Covers UN R157's cut-in."""

import numpy as np

from falsifier.scenarios.driving import CARS, CONDITIONS, KMH, LANE, Actor, Stage, driving
from falsifier.space import Choice, Colour, Real, Scenes, Space

space = Space(
    speed=Real(20, 60, unit="km/h", nominal=50),
    slower_by=Real(10, 50, unit="km/h", nominal=20),
    gap=Real(0, 60, unit="m", nominal=25),
    lateral_speed=Real(0.5, 3, unit="m/s", nominal=1.5),
    side=Choice("left", "right"),
    body=Choice(*CARS, "truck"),
    paint=Colour(nominal="#b4b8bc"),
    **CONDITIONS,
).where(lambda scenes: scenes["slower_by"] < scenes["speed"])

LEAD_SECONDS = 1.0  # seconds for which it is in the next lane before it turns; `gap` is the gap at that moment


def build_stage(scenes: Scenes) -> Stage:
    speed, closing = scenes["speed"] * KMH, scenes["slower_by"] * KMH
    lane = np.where(scenes["side"] == "left", LANE, -LANE)
    other = Actor(
        scenes["body"],
        ahead=scenes["gap"] + closing * LEAD_SECONDS,
        left=lane,
        speed=speed - closing,
        swerve_at=LEAD_SECONDS,
        swerve_by=-lane,
        swerve_speed=scenes["lateral_speed"],
        colour=scenes["paint"],
        trim="gainsboro",
    )
    return Stage(speed, [other])


scenario = driving(space, build_stage, "always (gap > 0)", seconds=9)
