"""The road of a driving scenario, as OpenDRIVE."""

from typing import Any

import numpy as np
from scenariogeneration import xodr

from falsifier.world.state import Road

_MARGIN = 50.0  # metres of road beyond all that happens on it


def build_road_network(road: Road, x: np.ndarray, y: np.ndarray) -> Any:
    """The road of one episode, long enough for the points (x, y). Its reference line is its left edge."""
    width, curvature = float(road.lane_width[0]), float(road.curvature[0])
    edge, lanes = (float(road.lanes_left[0]) + 0.5) * width, int(road.lanes_left[0] + road.lanes_right[0] + 1)
    start = min(float(x.min()), 0) - _MARGIN
    length = 1.6 * float(np.hypot(x, y).max()) + _MARGIN  # up to a half circle, an arc is under 1.6 times its chord
    plan = xodr.PlanView(start, edge, 0.0)
    plan.add_geometry(xodr.Line(-start))
    if bend := curvature / (1 - curvature * edge):
        plan.add_geometry(xodr.Arc(bend, length=min(length, 1.5 * np.pi / abs(bend))))
    else:
        plan.add_geometry(xodr.Line(length))
    centre = xodr.Lane()
    centre.add_roadmark(xodr.std_roadmark_solid())
    section, sections = xodr.LaneSection(0, centre), xodr.Lanes()
    for index in range(lanes):
        lane = xodr.Lane(a=width)
        lane.add_roadmark(xodr.std_roadmark_solid() if index == lanes - 1 else xodr.std_roadmark_broken())
        section.add_right_lane(lane)
    sections.add_lanesection(section)
    network = xodr.OpenDrive("falsifier", revMinor="7")
    network.add_road(xodr.Road(1, plan, sections))
    network.adjust_roads_and_lanes()
    return network
