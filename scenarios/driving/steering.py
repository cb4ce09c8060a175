"""Lane keeping: what its model must estimate, and the controller that steers by that."""

import numpy as np

from falsifier.loop.protocols import Command, Observation
from falsifier.scenarios.driving.dynamics import WHEELBASE
from falsifier.world.state import WorldState

LOOKAHEAD = np.array([6.0, 12.0, 20.0])
"""A lane model gives, at each of these distances ahead of the ego's middle, how far left the lane's middle lies."""


def compute_lane_offsets(state: WorldState) -> np.ndarray:
    """(B, 3): the truth that a lane model estimates, in metres."""
    ego = state.ego
    heading = ego.heading[:, None]
    x, y = ego.x[:, None] + LOOKAHEAD * np.cos(heading), ego.y[:, None] + LOOKAHEAD * np.sin(heading)
    offset, direction = state.road.to_road(x, y)
    return -offset / np.maximum(np.cos(direction - heading), 0.5)


def keep_lane(observation: Observation) -> Command:
    """Pure pursuit: holds its speed, and steers along the arc through the lane's middle about 0.6 s ahead."""
    arcs = 2 * observation.percepts / (LOOKAHEAD**2 + observation.percepts**2)
    distance = 0.6 * observation.speed
    weights = np.stack([np.interp(distance, LOOKAHEAD, only) for only in np.eye(len(LOOKAHEAD))], 1)
    return Command(np.zeros(len(arcs)), np.arctan(WHEELBASE * (weights * arcs).sum(1)))
