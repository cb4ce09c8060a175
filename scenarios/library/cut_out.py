"""The car ahead swerves out of the lane, and reveals a stopped one. Covers UN R157's cut-out."""

import numpy as np

from falsifier.scenarios.driving import CARS, CONDITIONS, KMH, LANE, Actor, Stage, driving
from falsifier.space import Choice, Colour, Real, Scenes, Space


def can_lead_pass(scenes: Scenes) -> np.ndarray:
    """It is 2 m aside, and so clear of the stopped car, after 3 / lateral_speed seconds."""
    return scenes["obstacle_gap"] > scenes["speed"] * KMH * 3 / scenes["lateral_speed"]


space = Space(
    speed=Real(5, 70, unit="km/h", nominal=50),
    headway=Real(1, 2, unit="s", nominal=2),
    obstacle_gap=Real(10, 100, unit="m", nominal=40),
    lateral_speed=Real(0.5, 3, unit="m/s", nominal=2),
    side=Choice("left", "right"),
    lead_body=Choice("suv", "sedan", "truck"),
    body=Choice(*CARS),
    paint=Colour(nominal="#b4b8bc"),
    **CONDITIONS,
).where(can_lead_pass)


def build_stage(scenes: Scenes) -> Stage:
    speed = scenes["speed"] * KMH
    gap = 3 + speed * scenes["headway"]
    lead = Actor(
        scenes["lead_body"],
        ahead=gap,
        speed=speed,
        swerve_by=np.where(scenes["side"] == "left", LANE, -LANE),
        swerve_speed=scenes["lateral_speed"],
        colour="#30507a",
        trim="gainsboro",
        bystander=True,
    )
    past_lead = gap + np.where(scenes["lead_body"] == "truck", 7.5, 4.6)
    return Stage(speed, [Actor(scenes["body"], ahead=past_lead + scenes["obstacle_gap"], colour=scenes["paint"]), lead])


scenario = driving(space, build_stage, "always (gap > 0)", seconds=11)
