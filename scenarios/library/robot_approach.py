"""A URDF robot finds a beacon with a learned model, and must park in front of it without touching anything.

For a robot of your own, put a `Robot` with your URDF in the place of ROVER.
"""

import numpy as np

from falsifier.scenarios.robots import BEACON, CONDITIONS, ROVER, Actor, approach
from falsifier.space import Choice, Colour, Real, Scenes, Space

space = Space(
    distance=Real(4, 9, unit="m", nominal=6),
    bearing=Real(-35, 35, unit="deg", nominal=15),
    paint=Colour(nominal="#d8402c"),
    distractor=Choice("cone", "child", "adult", "cyclist"),
    distractor_side=Choice(1, -1),
    distractor_aside=Real(1.2, 3, unit="m", nominal=2),  # of the line to the beacon
    distractor_beyond=Real(-1.5, 3, unit="m", nominal=1),
    distractor_paint=Colour(nominal="#3060b0"),
    **CONDITIONS,
)


def build_actors(scenes: Scenes) -> list[Actor]:
    direction = np.exp(1j * np.radians(scenes["bearing"]))  # a place is ahead + 1j * left
    beacon = direction * scenes["distance"]
    other = beacon + direction * (
        scenes["distractor_beyond"] + 1j * scenes["distractor_side"] * scenes["distractor_aside"]
    )
    return [
        Actor(BEACON, ahead=beacon.real, left=beacon.imag, colour=scenes["paint"]),
        Actor(
            scenes["distractor"],
            ahead=other.real,
            left=other.imag,
            heading_deg=scenes["bearing"],
            colour=scenes["distractor_paint"],
        ),
    ]


scenario = approach(ROVER, space, build_actors, "always (gap > 0) and eventually always (miss < 0.3)")
