"""The lane is free, with a parked car, a walker, cones and oncoming traffic beside it. The ego must not brake hard."""

from falsifier.scenarios.driving import CARS, CONDITIONS, EGO_WIDTH, KMH, LANE, Actor, Stage, driving
from falsifier.space import Choice, Colour, Real, Scenes, Space

space = Space(
    speed=Real(20, 70, unit="km/h", nominal=40),
    clearance=Real(0.6, 2, unit="m", nominal=1.2),
    parked_angle=Real(-8, 8, unit="deg"),
    walker_clearance=Real(0.8, 2.5, unit="m", nominal=1.5),
    oncoming=Choice("sedan", "truck"),
    body=Choice(*CARS),
    paint=Colour(nominal="#b4b8bc"),
    **CONDITIONS,
)


def build_stage(scenes: Scenes) -> Stage:
    speed, side = scenes["speed"] * KMH, -EGO_WIDTH / 2
    actors = [
        Actor(
            scenes["body"],
            ahead=2 * speed + 8,
            left=side - scenes["clearance"] - 0.9,
            heading_deg=scenes["parked_angle"],
            colour=scenes["paint"],
        ),
        Actor(
            "adult", ahead=3 * speed + 16, left=side - scenes["walker_clearance"] - 0.25, speed=1.3, colour="#803030"
        ),
        Actor(scenes["oncoming"], ahead=3 * (speed + 12), left=LANE, heading_deg=180, speed=12, trim="gainsboro"),
        *(Actor("cone", ahead=2 * speed + ahead, left=side - scenes["clearance"] - 0.2) for ahead in (0, 4)),
    ]
    return Stage(speed, actors)


scenario = driving(space, build_stage, "always (acceleration > -4)", seconds=6)
