"""Checks an OpenDRIVE file for what Scenic's reader would misread, and Scenic's network against the file."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from numpy.polynomial import Polynomial

from falsifier.errors import InputError

MAX_ROAD_KM = 1000
MAX_REACH_KM = 50  # the renderer works in float32, whose steps are 4 mm there, and 0.5 m at a UTM coordinate

_DRIVABLE_TYPES = ("driving", "entry", "exit", "offRamp", "onRamp", "connectingRamp")  # as in Scenic's reader


def check_document(root: Element, path: Path) -> None:
    """Raise InputError if the map `root`, parsed from `path`, is over a limit or uses an unsupported feature."""
    _check_extent(root, path)
    if root.find(".//include") is not None:
        raise InputError(f"{path} uses <include>, which is not supported. Merge the files into one.")
    for road_id, count in Counter(road.get("id") for road in root.iter("road")).items():
        if count > 1:
            raise InputError(f"{path} has {count} roads with id={road_id}. Give each road its own id.")
    for road in root.iter("road"):
        for feature in _find_unsupported_features(road):
            raise InputError(f"Road {road.get('id')} of {path} has {feature}, which is not supported.")
    # OpenDRIVE 1.4 has no `rule`, and RoadRunner writes each lane's direction as user data.
    left, right = (
        Counter(each.get("travelDir") for each in root.iterfind(f".//{side}/lane[@type='driving']/userData/vectorLane"))
        for side in ("left", "right")
    )
    if left["forward"] + right["backward"] > left["backward"] + right["forward"]:
        raise InputError(f"{path} has left-hand traffic (by the travelDir of its lanes), which is not supported.")


def check_network(network: Any, root: Element, path: Path) -> None:
    """Raise InputError unless the lanes of each road in Scenic's `network` have about the area that `root` gives."""
    if not network.lanes:
        raise InputError(f"{path} has no drivable lane. The drivable types are {', '.join(_DRIVABLE_TYPES)}.")
    areas = {road.id: sum(lane.polygons.area for lane in road.lanes) for road in network.allRoads}
    for road in root.iter("road"):
        expected, actual = _integrate_lane_widths(road), areas.get(int(road.attrib["id"]), 0.0)
        # The lanes of a tight bend are much longer or shorter than the reference line, so the tolerance is wide.
        if abs(actual - expected) > 0.5 * max(actual, expected) + 20:
            raise InputError(
                f"Scenic misreads road {road.get('id')} of {path}: its drivable lanes cover {actual:,.0f} m2, "
                f"but their widths and the road's length={road.get('length')} give {expected:,.0f} m2."
            )


def _check_extent(root: Element, path: Path) -> None:
    """Scenic's time and memory grow with the length of the roads, however short the file."""
    length = 0.0
    for element in root.iter("geometry"):
        x, y, metres = (abs(float(element.get(name, 0))) for name in ("x", "y", "length"))
        if (length := length + metres) > MAX_ROAD_KM * 1000:
            raise InputError(f"{path} is over the limit of {MAX_ROAD_KM:,} km of road for a map.")
        if (reach := max(x, y) / 1000) > MAX_REACH_KM:
            raise InputError(
                f"{path} has a road {reach:,.0f} km from its origin, and the limit is {MAX_REACH_KM} km. "
                "Export it in local coordinates, with the origin near its roads."
            )


def _list_lanes(section: Element) -> list[Element]:
    return [*section.findall("left/lane"), *section.findall("right/lane")]


def _find_unsupported_features(road: Element) -> Iterator[str]:
    """Yield what Scenic's reader ignores although it changes the direction of traffic or the drivable area."""
    if road.get("rule", "RHT").upper() != "RHT":
        yield f'left-hand traffic (rule="{road.get("rule")}")'
    for section in road.iter("laneSection"):
        if section.get("singleSide") == "true":
            yield 'a one-sided lane section (singleSide="true")'
        for lane in _list_lanes(section):
            if lane.find("border") is not None and lane.find("width") is None:
                yield "a lane that is defined by <border> instead of <width>"
            if lane.get("type") in _DRIVABLE_TYPES and lane.get("direction") == "reversed":
                yield 'a lane with direction="reversed"'


def _integrate_lane_widths(road: Element) -> float:
    """Return the area in m2 of a road's drivable lanes, as if its reference line were straight."""
    area, sections = 0.0, list(road.iter("laneSection"))
    stations = [*(float(section.attrib["s"]) for section in sections), float(road.attrib["length"])]
    for section, start, end in zip(sections, stations, stations[1:], strict=False):
        for lane in _list_lanes(section):
            widths = lane.findall("width") if lane.get("type") in _DRIVABLE_TYPES else []
            offsets = [*(float(width.attrib["sOffset"]) for width in widths), end - start]
            for width, first, last in zip(widths, offsets, offsets[1:], strict=False):
                area += Polynomial([float(width.attrib[name]) for name in "abcd"]).integ()(last - first)
    return area
