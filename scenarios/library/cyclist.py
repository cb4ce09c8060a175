"""A cyclist crosses from the near side, or rides ahead in the lane. Covers Euro NCAP's CBNA and CBLA."""

import numpy as np

from falsifier.scenarios.driving import CONDITIONS, EGO_WIDTH, KMH, Actor, Stage, driving
from falsifier.space import Choice, Colour, Real, Scenes, Space

space = Space(
    path=Choice("ahead", "crossing"),
    speed=Real(10, 80, unit="km/h", nominal=45),
    cycling_speed=Real(10, 20, unit="km/h", nominal=15),
    impact=Real(20, 80, unit="%"),
    top=Colour(nominal="#202020"),
    skin=Real(0, 1),
    **CONDITIONS,
).where(lambda scenes: np.where(scenes["path"] == "ahead", scenes["speed"] >= 25, scenes["speed"] <= 60))

IMPACT_SECONDS = 4.0  # seconds until the two meet, if the ego does not brake


def build_stage(scenes: Scenes) -> Stage:
    speed, cycling, across = scenes["speed"] * KMH, scenes["cycling_speed"] * KMH, scenes["path"] == "crossing"
    rider = Actor(
        "cyclist",
        ahead=(speed - cycling * ~across) * IMPACT_SECONDS,
        left=(scenes["impact"] / 100 - 0.5) * EGO_WIDTH - across * cycling * IMPACT_SECONDS,
        heading_deg=90 * across,
        speed=cycling,
        colour=scenes["top"],
        skin=scenes["skin"],
    )
    return Stage(speed, [rider])


scenario = driving(space, build_stage, "always (gap > 0)", seconds=8)
