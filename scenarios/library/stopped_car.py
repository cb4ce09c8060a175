"""A car stands in the ego's lane. Covers Euro NCAP's CCRs."""

import numpy as np

from falsifier.scenarios.driving import CARS, CONDITIONS, KMH, Actor, Stage, driving
from falsifier.space import Choice, Colour, Real, Scenes, Space

space = Space(
    speed=Real(10, 70, unit="km/h", nominal=40),
    headway=Real(3, 5, unit="s", nominal=5),
    offset=Real(-0.9, 0.9, unit="m"),
    angle=Real(-15, 15, unit="deg"),
    brake_lights=Choice("off", "on"),
    body=Choice(*CARS),
    paint=Colour(nominal="#b4b8bc"),
    **CONDITIONS,
)


def build_stage(scenes: Scenes) -> Stage:
    speed = scenes["speed"] * KMH
    car = Actor(
        scenes["body"],
        ahead=speed * scenes["headway"],
        left=scenes["offset"],
        heading_deg=scenes["angle"],
        brake_at=np.where(scenes["brake_lights"] == "on", 0, np.inf),
        colour=scenes["paint"],
    )
    return Stage(speed, [car])


scenario = driving(space, build_stage, "always (gap > 0)", seconds=10)
