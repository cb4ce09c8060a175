"""Controllers of your own: one for a batch of episodes, and two for one episode.

falsifier run stopped-car --controller examples/my_controller.py:brake_on_time
"""

import numpy as np

from falsifier.loop.per_episode import per_episode
from falsifier.loop.protocols import Observation
from falsifier.scenarios.driving.tracking import track


def brake_on_time(observation: Observation) -> dict:
    """Brakes to a stop once a tracked road user in the lane is under 2 s away. Arrays have a row an episode."""
    tracks = track(observation)
    closing = observation.speed[:, None] - tracks.speed
    danger = (tracks.valid & (np.abs(tracks.left) < 1.5) & (tracks.ahead < 2 * closing + 2)).any(axis=1)
    braking = observation.memory["braking"] = danger | observation.memory.get("braking", False)
    return {"acceleration": np.where(braking, -8.0, 0.0)}


def is_near(observation: Observation) -> bool:
    """Whether one episode has a box that spans the middle of the frame and is a tenth of it wide."""
    width = observation.camera.width
    boxes = observation.percepts.boxes
    return any(left < width / 2 < right and right - left > width / 10 for left, _, right, _ in boxes)


@per_episode
def brake_when_near(observation: Observation) -> dict:
    return {"acceleration": -8.0 if is_near(observation) else 0.0}


class BrakeOnSecondSight:
    """Each episode gets an instance of its own."""

    def __init__(self) -> None:
        self.sightings = 0

    def __call__(self, observation: Observation) -> dict:
        self.sightings += is_near(observation)
        return {"acceleration": -8.0 if self.sightings >= 2 else 0.0}
