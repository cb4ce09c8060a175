"""The emergency braking controller, and the UN R157 careful driver that is its reference."""

import numpy as np

from falsifier.core.chunking import AdaptiveChunker
from falsifier.loop.protocols import Command, Observation
from falsifier.scenarios.driving.contact import Footprints, intersects_box
from falsifier.scenarios.driving.dynamics import BRAKE_LAG, EGO_LENGTH, EGO_WIDTH, GRAVITY
from falsifier.scenarios.driving.tracking import Tracks, track
from falsifier.world.state import WorldState, rotate_vector

_STANDOFF = 2.5  # metres that it aims to leave
_CLEARANCE = 0.3  # metres beside the ego within which a road user is in its path
_PREDICTION_SECONDS = 3.0  # seconds for which sideways motion is extrapolated
_ENGAGE, _RELEASE = 2.8, 0.05  # m/s^2 of needed deceleration
_HOLD_SECONDS = 0.4

# UN R157's careful and competent driver.
_RISK_PERCEPTION_SECONDS, _REACTION_SECONDS, _RAMP_SECONDS = 0.4, 0.75, 0.6
_DRIVER_DECELERATION = 0.774 * GRAVITY
_DRIVER_THRESHOLD = 1.0  # m/s^2 of needed deceleration
_MAX_PAIR_COUNT = 1 << 17  # of actors, tested at once for whether one hides the other


def compute_required_deceleration(tracks: Tracks, speed: np.ndarray) -> np.ndarray:
    """Return the constant deceleration (B,), in m/s^2, that avoids every track in the ego's predicted path."""
    ego_speed, other, slowing = speed[:, None], np.maximum(tracks.speed, 0), np.maximum(-tracks.acceleration, 1e-6)
    closing = np.maximum(ego_speed - other, 0)
    distance = np.maximum(tracks.ahead - _STANDOFF - closing * (BRAKE_LAG + 0.1), 0.05)
    # Either the speeds match while the other still moves, or it stops first and the ego must stop behind it.
    matches_first = 2 * distance * slowing < closing * other
    required = np.where(
        matches_first, slowing + closing**2 / (2 * distance), ego_speed**2 / (2 * distance + other**2 / slowing)
    )
    until_past = np.minimum((tracks.ahead + EGO_LENGTH) / np.maximum(closing, 1e-3), _PREDICTION_SECONDS)
    later = tracks.left + tracks.sideways_speed * until_past
    corridor = tracks.half_width + EGO_WIDTH / 2 + _CLEARANCE
    in_path = intersects_box(tracks.left[None], later[None], corridor[None])
    return np.where(tracks.valid & in_path & (tracks.ahead > -1), required, 0).max(1, initial=0)


def apply_emergency_brake(observation: Observation) -> Command:
    """Hold speed and heading until the required deceleration exceeds `_ENGAGE`, then brake until it is released."""
    required = compute_required_deceleration(track(observation), observation.speed)
    hold = observation.memory.get("hold", np.zeros(len(required)))
    alarmed = required > np.where(hold > 0, _RELEASE, _ENGAGE)
    hold = observation.memory["hold"] = np.where(alarmed, _HOLD_SECONDS, hold - observation.step_seconds)
    return Command(np.where(hold > 0, -np.clip(1.25 * required, 3.3, GRAVITY), 0), np.zeros(len(required)))


def drive_carefully(observation: Observation) -> Command:
    """Takes `observe_as_driver` for its percepts. From 1.15 s after a danger appears, it ramps up to hard braking."""
    danger = compute_required_deceleration(observation.percepts, observation.speed) > _DRIVER_THRESHOLD
    since = np.where(danger, observation.time, np.inf)
    since = observation.memory["since"] = np.minimum(since, observation.memory.get("since", np.inf))
    # The ramp's value in the middle of the coming step.
    elapsed = observation.time + observation.step_seconds / 2 - since
    share = np.clip((elapsed - _RISK_PERCEPTION_SECONDS - _REACTION_SECONDS) / _RAMP_SECONDS, 0, 1)
    return Command(-_DRIVER_DECELERATION * share, np.zeros(len(share)))


def observe_as_driver(state: WorldState) -> Tracks:
    """The true motion of every actor that no taller one hides, all round and in any weather."""
    boxes, actors = Footprints.from_state(state), state.actors
    along, across = boxes.compute_extents()
    chunker = AdaptiveChunker(max(_MAX_PAIR_COUNT // max(boxes.x.shape[1], 1) ** 2, 1))
    hidden = np.concatenate(
        chunker.map_chunks(lambda rows: _find_occluded(boxes.take(rows), actors.size[rows, :, 2]), state.count)
    )
    # Brake lights say that a car is slowing but not how fast, so a careful driver takes it to be braking firmly.
    slowing = np.where(actors.braking, -6.0, 0)
    speed, sideways = rotate_vector(actors.speed, np.zeros_like(actors.speed), boxes.heading)
    return Tracks(~hidden, boxes.x - along - EGO_LENGTH / 2, boxes.y, across, speed, slowing, sideways)


def _find_occluded(boxes: Footprints, heights: np.ndarray) -> np.ndarray:
    # Is the line from the driver (at the origin) to actor i cut by actor j? Axes: (B, i, j).
    x, y, heading = boxes.x[:, None], boxes.y[:, None], boxes.heading[:, None]
    to_middle = np.stack(rotate_vector(boxes.x[..., None] - x, boxes.y[..., None] - y, -heading))
    halves = np.stack([boxes.half_length, boxes.half_width])[:, :, None]
    cut = intersects_box(np.stack(rotate_vector(-x, -y, -heading)), to_middle, halves)
    taller = heights[:, None] > 0.9 * heights[..., None]
    return (cut & taller & ~np.eye(cut.shape[1], dtype=bool)).any(2)
