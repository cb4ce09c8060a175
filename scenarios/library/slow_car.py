"""A slow car drives ahead in the ego's lane. Covers Euro NCAP's CCRm."""

from falsifier.scenarios.driving import CARS, CONDITIONS, KMH, Actor, Stage, driving
from falsifier.space import Choice, Colour, Real, Scenes, Space

space = Space(
    speed=Real(30, 80, unit="km/h", nominal=50),
    lead_speed=Real(10, 25, unit="km/h", nominal=20),
    time_to_collision=Real(3, 5, unit="s", nominal=5),
    offset=Real(-0.9, 0.9, unit="m"),
    body=Choice(*CARS, "truck"),
    paint=Colour(nominal="#b4b8bc"),
    **CONDITIONS,
)


def build_stage(scenes: Scenes) -> Stage:
    speed, slow = scenes["speed"] * KMH, scenes["lead_speed"] * KMH
    gap = (speed - slow) * scenes["time_to_collision"]
    lead = Actor(scenes["body"], ahead=gap, left=scenes["offset"], speed=slow, colour=scenes["paint"], trim="gainsboro")
    return Stage(speed, [lead])


scenario = driving(space, build_stage, "always (gap > 0)", seconds=8)
