"""The configuration of a driving scene: the road, the ego's initial state, and each actor's script.

Every number is either a scalar for all B scenes, or an array of shape (B,).
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from falsifier.scenarios.driving.dynamics import EGO_WIDTH
from falsifier.space import Circular, Real

KMH = 1 / 3.6
"""Multiply by this to turn km/h into m/s."""

LANE = 3.5
"""The usual width of a lane, in metres."""

CONDITIONS: dict[str, Any] = {
    "sun_elevation": Real(-12, 80, unit="deg", nominal=45),
    "sun_azimuth": Circular(0, 360, unit="deg", nominal=135),
    "fog": Real(0, 1, nominal=0),
    "rain": Real(0, 1, nominal=0),
    "blur": Real(0, 1, nominal=0.1),
    "exposure": Real(-1.5, 1.5, unit="EV", nominal=0),
    "noise": Real(0, 1, nominal=0.1),
}
"""Light, weather and sensor. A world reads these factors by name, and takes the nominal value of any that is absent."""


@dataclass(frozen=True)
class Actor:
    """A road user with an open-loop script: it does not react to the ego.

    Each numeric field is a scalar or has shape (B,). Lengths are in metres, times in seconds, speeds in m/s and
    `deceleration` in m/s^2.
    """

    model: Any  # the name of a built-in model, an array of names, or a Model from `load_model`
    _: KW_ONLY
    ahead: ArrayLike  # metres along the road, from the ego's front bumper to the actor's nearest side
    left: ArrayLike = 0.0  # of the middle of the ego's lane
    heading_deg: ArrayLike = 0.0  # against the road: 90 crosses from right to left, 180 comes towards the ego
    speed: ArrayLike = 0.0
    start_at: ArrayLike = 0.0  # seconds; it stands still until then
    brake_at: ArrayLike = np.inf  # seconds
    deceleration: ArrayLike = 6.0
    swerve_at: ArrayLike = 0.0  # seconds
    swerve_by: ArrayLike = 0.0  # metres to the left, along half a cosine
    swerve_speed: ArrayLike = 1.0  # its greatest sideways speed
    colour: Any = "#8a8d91"  # of paint or top: a colour's name, "#rrggbb", or a Colour factor's values
    trim: Any = "#2b3550"  # of trousers, or of a truck's box
    skin: ArrayLike = 0.3  # from 0, the lightest, to 1, the darkest
    scale: ArrayLike = 1.0
    bystander: bool = False  # the ego is meant to pass close by, so it counts in `gap` only if hit


@dataclass(frozen=True)
class Stage:
    """The initial state of a batch of episodes: the ego, the actors and the road.

    Each numeric field is a scalar or has shape (B,). Lengths are in metres.
    """

    speed: ArrayLike  # the ego's, in m/s
    actors: Sequence[Actor] = ()
    _: KW_ONLY
    left: ArrayLike = 0.0  # where the ego starts in its lane
    heading_deg: ArrayLike = 0.0
    curvature: ArrayLike = 0.0  # 1/m, positive to the left
    straight: ArrayLike = 0.0  # metres before the curve begins
    lane_width: ArrayLike = LANE
    lanes_left: ArrayLike = 1
    lanes_right: ArrayLike = 1
    wear: ArrayLike = 0.15  # of the markings, from 0 to 1
    friction: ArrayLike = 0.9  # when dry; the heaviest rain takes a third of it


def crossing(model: Any, *, ego_speed: Any, speed: Any, left: Any, impact: Any = 0.5, **looks: Any) -> Actor:
    """Return an actor that crosses the road, timed to collide with an ego that keeps its speed.

    Numeric arguments are scalars or have shape (B,).

    Args:
        model: As for `Actor`.
        ego_speed: The ego's speed in m/s.
        speed: The actor's speed in m/s.
        left: Its initial offset in metres, to the left of the lane centre.
        impact: The fraction of the ego's width that it has crossed at the collision.
        **looks: Further fields of `Actor`.
    """
    seconds = (np.abs(left) + (impact - 0.5) * EGO_WIDTH) / speed
    meeting = np.maximum(seconds, 3.5)
    return Actor(
        model,
        ahead=ego_speed * meeting,
        left=left,
        heading_deg=-90 * np.sign(left),
        speed=speed,
        start_at=meeting - seconds,
        **looks,
    )
