"""Reads an OpenDRIVE map, and makes from it what the renderer draws: the ground and the scenery."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import shapely
from scenic.core.geometry import triangulatePolygon
from scenic.domains.driving.roads import Network
from scenic.formats.opendrive.xodr_parser import OpenDriveWarning

from falsifier.errors import InputError
from falsifier.renderers.meshes import MODELS
from falsifier.scenarios.driving.scenery import ROWS
from falsifier.scenarios.scenic.opendrive import check_document, check_network
from falsifier.world.state import Bodies, RoadMapGeometry

MAX_BYTES = 100_000_000

_TILE = 40.0  # metres: no triangle is larger, so that those out of view can be left out
_LINE_WIDTH, _DASH, _DASH_CYCLE = 0.15, 3.5, 9.0  # as on the analytic road
_SETBACK = 3.0  # the metres of shoulder and pavement that `ROWS` count from the carriageway's edge


def read_map(path: Any, useCache: bool = False, writeCache: bool = False, **options: Any) -> Any:
    """Takes the place of `Network.fromFile`, which loads a pickle that lies beside the map and writes one there."""
    path = Path(path).resolve()
    path = path if path.suffix else path.with_suffix(".xodr")
    if path.suffix.lower() != ".xodr":
        raise InputError(f"Only OpenDRIVE maps (.xodr) are supported, and `param map` names {path}.")
    if not path.is_file():
        raise InputError(f"The map {path} is missing. Put the OpenDRIVE file there, or correct `param map`.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a map.")
    try:
        return _parse_map(path, path.stat().st_mtime_ns, tuple(sorted(options.items())))
    except InputError:
        raise
    except Exception as error:
        with path.open("rb") as file:
            pointer = file.read(32).startswith(b"version https://git-lfs")
        problem = "It is a Git LFS pointer: run `git lfs pull`." if pointer else f"{type(error).__name__}: {error}"
        raise InputError(f"Scenic cannot read {path} as an OpenDRIVE map. {problem}") from error


@lru_cache(maxsize=4)
def _parse_map(path: Path, modified: int, options: tuple[tuple[str, Any], ...]) -> Any:
    root = ElementTree.parse(path).getroot()
    check_document(root, path)
    # A town gives dozens of warnings about slivers of its geometry, on which no user can act.
    with warnings.catch_warnings(action="ignore", category=OpenDriveWarning):
        network = Network.fromOpenDrive(path, **dict(options))
    check_network(network, root, path)
    return network


@lru_cache(maxsize=4)
def build_road_map(network: Any) -> RoadMapGeometry:
    asphalt = _merge_regions(network.drivableRegion, network.shoulderRegion)
    dashes = [_triangulate_line(line) for line in _iterate_markings(network)]
    return RoadMapGeometry(
        _triangulate_tiles(asphalt),
        _triangulate_tiles(_merge_regions(network.sidewalkRegion)),
        np.concatenate([np.empty((0, 3, 2)), *dashes]),
    )


def _merge_regions(*regions: Any) -> Any:
    """Their union, with the slivers between them closed."""
    parts = [region.polygons for region in regions if hasattr(region, "polygons")]
    return (
        shapely.union_all(shapely.buffer(parts, 0.06, join_style="mitre")).simplify(0.02)
        if parts
        else shapely.Polygon()
    )


def _triangulate_tiles(area: Any) -> np.ndarray:
    if area.is_empty:
        return np.empty((0, 3, 2))
    left, low, right, high = area.bounds
    x = np.arange(left, right, _TILE)
    rows = (shapely.box(x, y, x + _TILE, y + _TILE) for y in np.arange(low, high, _TILE))
    shapely.prepare(area)
    tiles = np.concatenate([row[shapely.intersects(area, row)] for row in rows])
    pieces = shapely.get_parts(shapely.intersection(area, tiles))
    triangles = [each for piece in pieces if piece.area > 1e-6 for each in triangulatePolygon(piece)]
    return shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]


def _iterate_markings(network: Any) -> Iterator[np.ndarray]:
    """Scenic does not read `roadMark`, so lanes are parted by dashes and the carriageway is edged by solid lines."""
    for section in network.roadSections:
        lanes = [lane for _, lane in sorted(section.lanesByOpenDriveID.items())]
        for index, lane in enumerate(lanes):
            # From the road's right to its left, whichever way each lane runs.
            right, left = (lane.rightEdge, lane.leftEdge) if lane.isForward else (lane.leftEdge, lane.rightEdge)
            joined = index + 1 < len(lanes) and lane.polygons.distance(lanes[index + 1].polygons) < 0.3
            if index == 0 or lane.polygons.distance(lanes[index - 1].polygons) >= 0.3:
                yield _sample_solid_line(right.lineString)
            if not joined:
                yield _sample_solid_line(left.lineString)
                continue
            for start in np.arange(1.0, left.length - _DASH / 2, _DASH_CYCLE):
                ends = shapely.line_interpolate_point(left.lineString, [start, start + _DASH])
                yield shapely.get_coordinates(ends)


def _sample_solid_line(line: Any) -> np.ndarray:
    return shapely.get_coordinates(line.simplify(0.02).segmentize(_TILE / 2))


def _triangulate_line(points: np.ndarray) -> np.ndarray:
    along = np.gradient(points, axis=0)
    across = along[:, ::-1] * (-1, 1) * _LINE_WIDTH / 2 / np.maximum(np.hypot(*along.T), 1e-9)[:, None]
    left, right = points + across, points - across
    return np.vstack([np.stack([left[:-1], right[:-1], right[1:]], 1), np.stack([left[:-1], right[1:], left[1:]], 1)])


@lru_cache(maxsize=4)
def build_scenery(network: Any) -> Bodies:
    """Buildings, trees and lamp posts beside the roads, clear of all that is paved; shapes are (N,)."""
    paved = _merge_regions(network.drivableRegion, network.shoulderRegion, network.sidewalkRegion)
    shapely.prepare(paved)
    rng, names = np.random.default_rng(0), list(MODELS)
    rows: list[tuple[Any, ...]] = []
    for kinds, spacing, occupancy, (nearest, farthest), palette in ROWS:
        back = max((nearest + farthest) / 2 - _SETBACK, 0.4)
        for ring in shapely.get_rings(shapely.get_parts(shapely.orient_polygons(paved.buffer(back, quad_segs=3)))):
            for station in np.arange(spacing / 2, ring.length - spacing / 2, spacing):
                (x, y), ahead = shapely.get_coordinates(shapely.line_interpolate_point(ring, [station, station + 0.5]))
                model = MODELS[rng.choice(kinds)]
                # The road is on the ring's left, and a lamp's arm reaches over it.
                heading = np.arctan2(ahead[1] - y, ahead[0] - x) + np.pi / 2 * (model.name == "lamp-post")
                size = np.multiply(model.size, rng.uniform(0.85, 1.1))
                paint = palette[rng.integers(len(palette))] * rng.uniform(0.85, 1.1)
                if rng.random() < occupancy:
                    rows.append((names.index(model.name), x, y, heading, size, [paint] * 3, 0.0, False, 0.0))
    rows.append((-1, 0.0, 0.0, 0.0, np.ones(3), np.zeros((3, 3)), 0.0, False, 0.0))  # so that there always is one
    return Bodies(*map(np.array, zip(*rows, strict=True)))
