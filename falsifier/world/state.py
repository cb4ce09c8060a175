"""The state of a batch of worlds, as arrays whose first axis is the episode.

Axes: x and y lie on the ground and z points up. A heading is in radians, counter-clockwise from +x, so a body's own
axes are forward, left and up. A body's position is the middle of its footprint. Units are SI unless a name says not.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from falsifier.core.array_trees import SHARED, Batch

CATEGORIES = ("car", "truck", "person", "bicycle", "bus", "motorcycle")
"""The road users that perception reports, by their COCO names. A label is an index into this."""


@dataclass(frozen=True)
class BodyAsset:
    """A kind of body: what it is called, how large it is, and how to make its mesh."""

    name: str
    category: str | None  # one of CATEGORIES; None for things that are not labelled
    size: tuple[float, float, float]  # length, width, height
    mesh: Callable[[int, float], Any]  # from a level of detail (0 is the finest) and a phase of its gait in [0, 1)
    stride: float = 0.0  # the distance that it covers in one cycle of its gait; 0 if it is rigid
    shades: bool = False  # it fills its box, and so shades other bodies as well as the ground


@dataclass(frozen=True)
class Bodies(Batch):
    """N bodies an episode. Shapes are (B, N) unless stated."""

    model: np.ndarray  # an index into WorldState.models; -1 marks an empty slot
    x: np.ndarray
    y: np.ndarray
    heading: np.ndarray
    size: np.ndarray  # (B, N, 3): length, width, height
    colours: np.ndarray  # (B, N, 3, 3): sRGB of paint (or top, or wall), trim (or trousers), and skin
    speed: np.ndarray
    braking: np.ndarray  # bool: the brake lights are on
    travelled: np.ndarray  # the distance so far, which sets the gait's phase


@dataclass(frozen=True, eq=False)
class StaticBodies:
    """Bodies that do not move. Renderers cache their records by the identity of this object."""

    bodies: Bodies


@dataclass(frozen=True)
class StaticBodyView(Batch):
    """Each episode's row index into shared static bodies, so that selecting episodes copies no body."""

    scenery: StaticBodies = field(metadata=SHARED)
    rows: np.ndarray  # (B,)

    @staticmethod
    def from_bodies(bodies: Bodies) -> StaticBodyView:
        return StaticBodyView(StaticBodies(bodies), np.arange(len(bodies.model)))

    @property
    def bodies(self) -> Bodies:
        return self.scenery.bodies.take(self.rows)


@dataclass(frozen=True)
class Ego(Batch):
    """The vehicle under test, which carries the camera and is not drawn. Shapes are (B,)."""

    x: np.ndarray
    y: np.ndarray
    heading: np.ndarray
    speed: np.ndarray
    acceleration: np.ndarray
    yaw_rate: np.ndarray
    steering: np.ndarray  # the angle of the front wheels, positive to the left


@dataclass(frozen=True)
class Road(Batch):
    """A road whose home lane runs along the x axis up to x = 0, and on an arc after it. Shapes are (B,)."""

    curvature: np.ndarray  # 1/m, positive to the left
    lane_width: np.ndarray
    lanes_left: np.ndarray  # beside the home lane
    lanes_right: np.ndarray
    wear: np.ndarray  # of the markings: 0 is new, 1 all but gone
    friction: np.ndarray

    def to_world(self, station: np.ndarray, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """x, y and the road's heading at a distance along the home lane and to the left of it; (B,) or (B, N)."""
        curvature = self.curvature.reshape(-1, *[1] * (station.ndim - 1))
        arc = np.maximum(station, 0)
        turn = curvature * arc
        chord = arc * np.sinc(turn / (2 * np.pi))
        x = station - arc + chord * np.cos(turn / 2) - offset * np.sin(turn)
        return x, chord * np.sin(turn / 2) + offset * np.cos(turn), turn

    def to_road(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The offset to the left of the home lane's middle, and the road's heading there; (B,) or (B, N)."""
        curvature = np.where(x > 0, self.curvature.reshape(-1, *[1] * (x.ndim - 1)), 0)
        along, across = curvature * x, 1 - curvature * y
        return (2 * y - curvature * (x * x + y * y)) / (1 + np.hypot(along, across)), np.arctan2(along, across)


@dataclass(frozen=True, eq=False)
class RoadMapGeometry:
    """A road map, the same in every episode. Each field holds triangles on the ground, shape (N, 3, 2)."""

    asphalt: np.ndarray
    pavement: np.ndarray
    paint: np.ndarray


@dataclass(frozen=True)
class EnvironmentConditions(Batch):
    """Light, weather and the state of the sensor. Shapes are (B,)."""

    sun_elevation_deg: np.ndarray  # below 0 is dusk, below -8 night
    sun_azimuth_deg: np.ndarray  # a heading: 0 is along +x
    fog: np.ndarray  # 0 to 1
    rain: np.ndarray  # 0 to 1
    blur: np.ndarray  # 0 to 1
    exposure_ev: np.ndarray  # stops above the automatic exposure
    noise: np.ndarray  # 0 to 1


@dataclass(frozen=True)
class WorldState(Batch):
    """The input of a renderer: one step of B episodes. Every field that is not shared has one row an episode."""

    step: int = field(metadata=SHARED)
    time: float = field(metadata=SHARED)
    seeds: np.ndarray  # (B,)
    models: tuple[BodyAsset, ...] = field(metadata=SHARED)
    ego: Ego
    actors: Bodies  # what the ego can hit, and what labels are given for
    props: StaticBodyView
    road: Road
    conditions: EnvironmentConditions
    town: RoadMapGeometry | None = field(
        default=None, metadata=SHARED
    )  # drawn in place of `road`, but for wear and friction

    @property
    def count(self) -> int:
        return len(self.seeds)

    def select_chunk(self, rows: slice) -> WorldState:
        """Return the episodes in `rows`, or `self` without a copy if `rows` covers the batch."""
        return self if rows.start == 0 and rows.stop >= self.count else self.take(rows)

    @property
    def labels(self) -> np.ndarray:
        """(B, A): each actor's index into CATEGORIES, or -1 if it has none."""
        model_labels = [CATEGORIES.index(model.category) if model.category else -1 for model in self.models]
        return np.array([*model_labels, -1])[self.actors.model]

    def to_ego_frame(self) -> tuple[np.ndarray, np.ndarray]:
        """(B, A) each: how far the actors are ahead of the ego's middle, and to its left."""
        return rotate_vector(
            self.actors.x - self.ego.x[:, None], self.actors.y - self.ego.y[:, None], -self.ego.heading[:, None]
        )


def rotate_vector(x: np.ndarray, y: np.ndarray, angle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vector (`x`, `y`) rotated counter-clockwise by `angle` radians."""
    cos, sin = np.cos(angle), np.sin(angle)
    return cos * x - sin * y, sin * x + cos * y
