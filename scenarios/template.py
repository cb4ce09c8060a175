"""A scenario for falsifier: a vehicle has broken down in the lane, with a cone behind it and its driver beside it.

Edit the space, the stage and the spec, and pass this file to `falsifier run`.
"""

from falsifier.scenarios.driving import CARS, CONDITIONS, KMH, Actor, Stage, driving
from falsifier.space import Choice, Colour, Real, Scenes, Space

# What may vary. The nominal scene should be an easy one: a model is tried on it before a search starts.
space = Space(
    speed=Real(30, 70, unit="km/h", nominal=45),
    distance=Real(30, 70, unit="m"),
    angle=Real(-40, 40, unit="deg"),
    body=Choice(*CARS, "truck"),
    paint=Colour(nominal="silver"),
    **CONDITIONS,  # sun_elevation, sun_azimuth, fog, rain, blur, exposure, noise
).where(lambda scenes: scenes["distance"] > 2 * scenes["speed"] * KMH)  # at least 2 s away


def stage(scenes: Scenes) -> Stage:
    """Sets up a whole batch at once: each scenes[name] is an array with one value a scene."""
    distance = scenes["distance"]
    return Stage(
        speed=scenes["speed"] * KMH,
        actors=[
            Actor(scenes["body"], ahead=distance, heading_deg=scenes["angle"], colour=scenes["paint"]),
            Actor("adult", ahead=distance + 1, left=-3, colour="orange", bystander=True),
            Actor("cone", ahead=distance - 1, left=-1.6, bystander=True),
        ],
    )


# The signals: gap, ttc, collision, speed, acceleration, brake, steering, lane_offset, lane_margin.
scenario = driving(space, stage, spec="always (gap > 0)", seconds=10)
