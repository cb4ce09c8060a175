"""Routes along a map's lanes, and the pure-pursuit controller that follows one."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import shapely
from scenic.domains.driving.roads import ManeuverType

from falsifier.scenarios.driving.dynamics import WHEELBASE

CRUISE = 10.0
"""m/s, for a vehicle that is given no speed: the default of Scenic's own behaviours."""

_SPACING = 1.0  # metres between a route's points
_SIDEWAYS, _EASING, _PICK_UP = 3.0, 1.5, 2.5  # m/s^2: lateral limit, deceleration before a curve, and acceleration
_HORIZON = 150  # points: a route is laid at least this far ahead


class LaneIndex:
    """A map's lanes, for finding the one that a vehicle is in."""

    def __init__(self, network: Any) -> None:
        self._lanes = network.lanes
        self._lines = np.array([lane.centerline.lineString for lane in network.lanes])
        self._tree = shapely.STRtree(self._lines)

    def find_lane(self, x: float, y: float, heading: float) -> tuple[Any, float, bool]:
        """The lane that suits a pose best, the offset to the left of its middle, and whether it runs the other way."""
        point = shapely.Point(x, y)
        near = self._tree.query(point, predicate="dwithin", distance=3.0)
        near = np.sort(near) if len(near) else self._tree.query_nearest(point)[:1]
        stations = shapely.line_locate_point(self._lines[near], point)
        behind, ahead = (
            shapely.get_coordinates(shapely.line_interpolate_point(self._lines[near], np.maximum(stations + step, 0)))
            for step in (-0.25, 0.25)
        )
        along = np.arctan2(*(ahead - behind).T[::-1])
        aside, agreement = shapely.distance(self._lines[near], point), np.cos(along - heading)
        best = np.argmin(aside - 1.5 * agreement)
        forward = along[best] + math.pi * (agreement[best] < 0)
        left = math.cos(forward) * (y - behind[best, 1]) - math.sin(forward) * (x - behind[best, 0])
        return self._lanes[near[best]], math.copysign(aside[best], left), bool(agreement[best] < -0.5)


get_lane_index = lru_cache(maxsize=4)(LaneIndex)


def compute_lane_width(lane: Any) -> float:
    return lane.polygons.area / lane.centerline.length


@lru_cache(maxsize=4096)
def _sample_centreline(lane: Any) -> np.ndarray:
    """(N, 3): x, y and the lane's width, from its start up to but not including its end."""
    line = lane.centerline.lineString
    shares = np.linspace(0, 1, max(round(line.length / _SPACING), 1), endpoint=False)
    points = shapely.get_coordinates(shapely.line_interpolate_point(line, shares, normalized=True))
    return np.column_stack([points, np.full(len(points), compute_lane_width(lane))])


def _choose_next_lanes(lane: Any) -> list[Any]:
    """Straight on where that is possible, as in Scenic's FollowLaneBehavior, or else any way."""
    manoeuvres = [
        manoeuvre for manoeuvre in lane.maneuvers if manoeuvre.type == ManeuverType.STRAIGHT
    ] or lane.maneuvers
    manoeuvre = random.choice(manoeuvres) if manoeuvres else None
    return [each for each in (manoeuvre.connectingLane, manoeuvre.endLane) if each is not None] if manoeuvre else []


class Route:
    """A sequence of lanes, extended as needed. Call `update_progress` once a step to update `offset` and `width`."""

    def __init__(self, lanes: Sequence[Any], x: float, y: float, *, backwards: bool = False) -> None:
        self._points = np.vstack([_sample_centreline(lane) for lane in lanes])[:: -1 if backwards else 1]
        self._last, self._initial_count = None if backwards else lanes[-1], len(self._points)
        self._index = int(np.hypot(self._points[:, 0] - x, self._points[:, 1] - y).argmin())
        self.offset, self.width = 0.0, 0.0
        self._extend_route()
        self.update_progress(x, y)

    def _extend_route(self) -> None:
        while self._last is not None and len(self._points) < self._index + 2 * _HORIZON:
            following = _choose_next_lanes(self._last)
            self._points = np.vstack([self._points, *map(_sample_centreline, following)])
            self._last = following[-1] if following else None
        if len(self._points) < 2:
            self._points = np.vstack([self._points, self._points + 1e-3])
        steps = np.diff(self._points[:, :2], axis=0)
        self._headings = np.unwrap(np.arctan2(steps[:, 1], steps[:, 0]))
        padded = np.pad(self._headings, 2, mode="edge")
        squared = _SIDEWAYS / np.maximum(np.abs(padded[4:] - padded[:-4]) / (4 * _SPACING), 1e-4)
        # The square of the speed from which every bend further on can still be taken.
        ramp = 2 * _EASING * _SPACING * np.arange(len(squared))
        self._limits = np.sqrt(np.minimum.accumulate((squared + ramp)[::-1])[::-1] - ramp)

    def update_progress(self, x: float, y: float) -> None:
        if self._last is not None and len(self._points) < self._index + _HORIZON:
            self._extend_route()
        start = min(self._index, len(self._headings) - 1)
        near = self._points[start : min(start + 30, len(self._headings))]
        self._index = index = start + int(np.hypot(near[:, 0] - x, near[:, 1] - y).argmin())
        (at_x, at_y, self.width), heading = self._points[index].tolist(), self._headings[index]
        self.offset = math.cos(heading) * (y - at_y) - math.sin(heading) * (x - at_x)

    @property
    def done(self) -> bool:
        """Whether the vehicle is within 5 points of the end of the initial lanes."""
        return self._index >= self._initial_count - 5

    @property
    def dead_end(self) -> bool:
        return self._last is None and self._index >= len(self._points) - 3

    def get_points_ahead(self, metres: float) -> np.ndarray:
        """(N, 2): its points over that distance."""
        return self._points[self._index : self._index + int(metres / _SPACING) + 1, :2]

    def compute_controls(self, x: float, y: float, heading: float, speed: float, cruise: float) -> tuple[float, float]:
        """The acceleration that holds `cruise`, bends allowing, and the steering of pure pursuit."""
        to_x, to_y = self.get_points_ahead(max(3.0, 0.6 * speed) + 3 * abs(self.offset))[-1].tolist()
        left = math.cos(heading) * (to_y - y) - math.sin(heading) * (to_x - x)
        curvature = 2 * left / max((to_x - x) ** 2 + (to_y - y) ** 2, 4.0)
        target_speed = min(cruise, self._limits[min(self._index + int(0.5 * speed), len(self._limits) - 1)])
        return min(max(2 * (target_speed - speed), -2 * _EASING), _PICK_UP), math.atan(WHEELBASE * curvature)
