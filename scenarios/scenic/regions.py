"""Maps the unit square onto a region of the ground, so that uniform numbers give uniform points."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any

import numpy as np
import shapely
from scenic.core.regions import PolygonalRegion, PolylineRegion
from scenic.core.vectors import Vector
from scipy.optimize import brentq


def get_coordinate_names(region: Any) -> tuple[str, ...]:
    """What the numbers that place a point in it are called. A region with none is sampled by Scenic."""
    return ("along",) if isinstance(region, PolylineRegion) else ("x", "y") * isinstance(region, PolygonalRegion)


def sample_region(region: Any, first: float, second: float) -> Any:
    if isinstance(region, PolylineRegion):
        return _sample_polyline(region, first)
    if not isinstance(region, PolygonalRegion):
        return region.uniformPointInner()
    if "_falsifier_outline" not in vars(region):
        vars(region)["_falsifier_outline"] = RegionSampler(region.polygons)
    return region.orient(Vector(*vars(region)["_falsifier_outline"].sample_point(first, second), region.z))


def _sample_polyline(line: Any, fraction: float) -> Any:
    lengths = line.cumulativeLengths
    index = bisect_left(lengths, fraction * lengths[-1])
    before = lengths[index - 1] if index else 0.0
    part = (fraction * lengths[-1] - before) / max(lengths[index] - before, 1e-12)
    start, end = (Vector(*point[:2]) for point in line.segments[index])
    return line.orient(start + (end - start) * part)


class RegionSampler:
    """The Knothe-Rosenblatt map: x is a quantile of the area, and y one of the upright section through x.

    Unlike a choice of triangle, it moves a point a little for a small step, wherever the shape allows.
    """

    def __init__(self, polygons: Any) -> None:
        rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(polygons)))
        points, ring = shapely.get_coordinates(rings, return_index=True)
        self._origin = points.min(0)
        points = points - self._origin
        edges = (ring[:-1] == ring[1:]) & (points[:-1, 0] != points[1:, 0])
        start, end = points[:-1][edges], points[1:][edges]
        rightwards = end[:, :1] > start[:, :1]
        left, right = np.where(rightwards, start, end), np.where(rightwards, end, start)
        self._x, self._y, self._width = left[:, 0], left[:, 1], right[:, 0] - left[:, 0]
        self._slope = (right[:, 1] - left[:, 1]) / self._width
        self._sign = np.where(rightwards[:, 0], -1.0, 1.0)  # the inside lies below an edge that runs leftwards
        self._span = float(right[:, 0].max())
        self._area = self._integrate_area(self._span)

    def _integrate_area(self, x: float) -> float:
        run = np.minimum(np.maximum(x - self._x, 0), self._width)
        return float((self._sign * run * (self._y + self._slope * run / 2)).sum())

    def sample_point(self, first: float, second: float) -> tuple[float, float]:
        target_area = min(max(first, 1e-9), 1 - 1e-9) * self._area
        x = brentq(lambda x: self._integrate_area(x) - target_area, 0, self._span, xtol=1e-9)
        run = x - self._x
        if not (cut := (run >= 0) & (run < self._width)).any():  # exactly at the end of one part, before a gap
            cut = (run > 0) & (run <= self._width + 1e-6)
        bottoms, tops = np.resize(np.sort((self._y + self._slope * run)[cut]), ((cut.sum() + 1) // 2, 2)).T
        ends = np.cumsum(tops - bottoms)
        index = np.searchsorted(ends, second * ends[-1])
        return float(x + self._origin[0]), float(tops[index] - ends[index] + second * ends[-1] + self._origin[1])
