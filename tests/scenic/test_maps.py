"""Frames of a map, against the map's own polygons."""

from pathlib import Path

import numpy as np
import pytest
import shapely

from falsifier.loop.system_config import Rig
from falsifier.run_config import Setup

TOWN = Path(__file__).parents[3] / "shared/data/maps/Town01.xodr"
WITH_DATA = [pytest.mark.slow, pytest.mark.skipif(not TOWN.exists(), reason="../shared/data is absent")]


@pytest.mark.parametrize(
    ("map", "renderer"),
    [
        ("crossroads.xodr", "raster"),
        pytest.param("crossroads.xodr", "bullet", marks=pytest.mark.slow),
        pytest.param(TOWN, "raster", marks=WITH_DATA),
    ],
)
def test_pixels_match_map_regions(write_program, map, renderer):
    clear = {"fog": 0, "rain": 0, "noise": 0, "blur": 0, "exposure": 0, "sun_elevation": 80}
    rig = Rig(detector="truth", renderer=renderer, camera={"z": "4", "pitch": "25", "fov": "80"})
    subject = Setup(write_program("ego = new Car\n", map=map), settings=clear, rig=rig).build()
    loop, camera = subject.system, subject.system.renderer.camera
    state = loop.world.start(subject.space.sample(6, np.random.default_rng(0))).state
    frames, network = loop.renderer.render(state).astype(float), loop.world.program.network
    columns, rows = np.meshgrid(np.arange(0, camera.width, 2), np.arange(32, camera.height, 2))
    rays = camera.compute_ray(columns + 0.5, rows + 0.5) @ camera.axes.T
    regions = [each.polygons for each in (network.drivableRegion, network.sidewalkRegion, network.shoulderRegion)]
    edges = shapely.union_all([road.forwardLanes.lanes[0].rightEdge.lineString for road in network.roads])
    areas = [
        regions[0].buffer(-0.4),
        regions[1].buffer(-0.4),
        shapely.union_all(regions).buffer(0.4),
        edges.buffer(0.03),
    ]
    seen = {name: [] for name in ("road", "sidewalk", "verge", "line")}
    for frame, eye, axes in zip(frames, *camera.compute_pose(state.ego), strict=True):
        directions = rays @ axes
        x, y, _ = np.moveaxis(eye - directions * eye[2] / directions[..., 2:], -1, 0)
        inside = [shapely.contains_xy(area, x, y) for area in areas]
        for name, mask in zip(seen, (inside[0], inside[1], ~inside[2], inside[3]), strict=True):
            seen[name].append(frame[rows[mask], columns[mask]])
    road, sidewalk, verge, line = (np.vstack(each) for each in seen.values())

    def measure_green_fraction(pixels):
        return (pixels[:, 1] > 1.2 * pixels[:, 2]).mean()

    assert (
        measure_green_fraction(road) < 0.01
        and measure_green_fraction(sidewalk) < 0.03
        and measure_green_fraction(verge) > 0.8
    )
    assert np.quantile(road, 0.8) < np.median(sidewalk) < np.median(line)
