"""Distances and collisions between the ego's box and the actors' boxes, seen from above."""

from dataclasses import dataclass

import numpy as np

from falsifier.core.array_trees import Batch
from falsifier.scenarios.driving.dynamics import EGO_LENGTH, EGO_WIDTH
from falsifier.world.state import WorldState, rotate_vector

_CORNERS = np.array([(1, 1, -1, -1), (1, -1, -1, 1)])[:, :, None, None]


@dataclass(frozen=True)
class Footprints(Batch):
    """The actors' footprints in the ego's axes. Shapes are (B, A)."""

    x: np.ndarray
    y: np.ndarray
    heading: np.ndarray
    half_length: np.ndarray
    half_width: np.ndarray

    @staticmethod
    def from_state(state: WorldState) -> "Footprints":
        actors = state.actors
        heading = actors.heading - state.ego.heading[:, None]
        return Footprints(*state.to_ego_frame(), heading, actors.size[..., 0] / 2, actors.size[..., 1] / 2)

    def compute_extents(self) -> tuple[np.ndarray, np.ndarray]:
        """How far each extends from its middle along the ego's two axes."""
        return _rotate_extents(self.half_length, self.half_width, self.heading)


def _rotate_extents(
    length: np.ndarray | float, width: np.ndarray | float, angle: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    cos, sin = np.abs(np.cos(angle)), np.abs(np.sin(angle))
    return length * cos + width * sin, length * sin + width * cos


def compute_distance(boxes: Footprints) -> np.ndarray:
    """From the ego to each box that does not overlap it. The nearest point of one or the other is a corner."""
    x, y = rotate_vector(_CORNERS[0] * boxes.half_length, _CORNERS[1] * boxes.half_width, boxes.heading)
    corner_distances = _compute_box_distance(boxes.x + x, boxes.y + y, EGO_LENGTH / 2, EGO_WIDTH / 2)
    x, y = rotate_vector(_CORNERS[0] * EGO_LENGTH / 2 - boxes.x, _CORNERS[1] * EGO_WIDTH / 2 - boxes.y, -boxes.heading)
    return np.minimum(corner_distances, _compute_box_distance(x, y, boxes.half_length, boxes.half_width)).min(0)


def _compute_box_distance(
    x: np.ndarray, y: np.ndarray, half_x: np.ndarray | float, half_y: np.ndarray | float
) -> np.ndarray:
    return np.hypot(np.maximum(np.abs(x) - half_x, 0), np.maximum(np.abs(y) - half_y, 0))


def detect_contacts(before: Footprints, after: Footprints) -> np.ndarray:
    """Return (B, A) bool: whether each box overlapped the ego at any time between `before` and `after`.

    This is a swept separating-axis test. Under linear motion each of the four axes gives a time interval of overlap,
    and the boxes collide if the intervals intersect.
    """
    along, across = after.compute_extents()
    ego_along, ego_across = _rotate_extents(EGO_LENGTH / 2, EGO_WIDTH / 2, after.heading)
    limit = np.stack(
        [along + EGO_LENGTH / 2, across + EGO_WIDTH / 2, after.half_length + ego_along, after.half_width + ego_across]
    )
    start, end = (np.stack([at.x, at.y, *rotate_vector(at.x, at.y, -after.heading)]) for at in (before, after))
    return intersects_box(start, end, limit)


def intersects_box(start: np.ndarray, end: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """Whether a segment has a point within +-`limit` on every axis. The axes run along the first dimension."""
    delta = np.where(np.abs(end - start) > 1e-12, end - start, 1e-12)
    one, other = (-limit - start) / delta, (limit - start) / delta
    return np.maximum(np.minimum(one, other).max(0), 0) <= np.minimum(np.maximum(one, other).min(0), 1)
