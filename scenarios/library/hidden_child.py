"""A child crosses from behind two parked cars. Covers Euro NCAP's CPNCO."""

import numpy as np

from falsifier.scenarios.driving import CONDITIONS, EGO_WIDTH, KMH, MODELS, Actor, Stage, crossing, driving
from falsifier.space import Colour, Real, Scenes, Space

space = Space(
    speed=Real(10, 60, unit="km/h", nominal=25),
    walking_speed=Real(3, 6, unit="km/h", nominal=5),
    impact=Real(25, 75, unit="%"),
    clearance=Real(1, 2, unit="m", nominal=1),
    top=Colour(nominal="#202020"),
    skin=Real(0, 1),
    paint=Colour(nominal="#b4b8bc"),
    **CONDITIONS,
)


def build_stage(scenes: Scenes) -> Stage:
    speed = scenes["speed"] * KMH
    child = crossing(
        "child",
        ego_speed=speed,
        speed=scenes["walking_speed"] * KMH,
        left=-4,
        impact=scenes["impact"] / 100,
        colour=scenes["top"],
        skin=scenes["skin"],
    )
    actors, ahead = [child], np.asarray(child.ahead)
    for body, paint in (("hatchback", scenes["paint"]), ("suv", "#3a3f46")):
        length, width, _ = MODELS[body].size
        ahead = ahead - 1 - length
        left = -(EGO_WIDTH + width) / 2 - scenes["clearance"]
        actors.append(Actor(body, ahead=ahead, left=left, colour=paint, bystander=True))
    return Stage(speed, actors)


scenario = driving(space, build_stage, "always (gap > 0)", seconds=9)
