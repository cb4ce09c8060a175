"""An adult crosses the road, timed to meet the ego if it does not brake. Covers Euro NCAP's CPNA and CPFA."""

import numpy as np

from falsifier.scenarios.driving import CONDITIONS, KMH, Stage, crossing, driving
from falsifier.space import Choice, Colour, Real, Scenes, Space

space = Space(
    speed=Real(10, 60, unit="km/h", nominal=35),
    walking_speed=Real(3, 8, unit="km/h", nominal=5),
    side=Choice("near", "far"),
    start_aside=Real(4, 6, unit="m", nominal=4),
    impact=Real(20, 80, unit="%"),
    height=Real(1.55, 1.95, unit="m", nominal=1.8),
    top=Colour(nominal="#202020"),
    skin=Real(0, 1),
    **CONDITIONS,
)


def build_stage(scenes: Scenes) -> Stage:
    speed = scenes["speed"] * KMH
    walker = crossing(
        "adult",
        ego_speed=speed,
        speed=scenes["walking_speed"] * KMH,
        left=np.where(scenes["side"] == "near", -1, 1) * scenes["start_aside"],
        impact=scenes["impact"] / 100,
        scale=scenes["height"] / 1.8,
        colour=scenes["top"],
        skin=scenes["skin"],
    )
    return Stage(speed, [walker], lanes_right=0)


scenario = driving(space, build_stage, "always (gap > 0)", seconds=10)
