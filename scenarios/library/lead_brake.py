"""The car ahead, driving at the ego's speed, brakes to a stop. Covers Euro NCAP's CCRb."""

from falsifier.scenarios.driving import CARS, CONDITIONS, KMH, Actor, Stage, driving
from falsifier.space import Choice, Colour, Real, Scenes, Space

space = Space(
    speed=Real(30, 70, unit="km/h", nominal=50),
    gap=Real(12, 40, unit="m", nominal=25),
    brake_at=Real(0.5, 2, unit="s", nominal=1),
    deceleration=Real(2, 6, unit="m/s2", nominal=4),
    offset=Real(-0.9, 0.9, unit="m"),
    body=Choice(*CARS),
    paint=Colour(nominal="#b4b8bc"),
    **CONDITIONS,
)


def build_stage(scenes: Scenes) -> Stage:
    speed = scenes["speed"] * KMH
    lead = Actor(
        scenes["body"],
        ahead=scenes["gap"],
        left=scenes["offset"],
        speed=speed,
        brake_at=scenes["brake_at"],
        deceleration=scenes["deceleration"],
        colour=scenes["paint"],
    )
    return Stage(speed, [lead])


scenario = driving(space, build_stage, "always (gap > 0)", seconds=10)
