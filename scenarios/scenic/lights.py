"""Traffic lights, for behaviours to read and set. They are not drawn."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from falsifier.errors import make_unknown_name_error

_GREEN, _YELLOW, _TURN = 10.0, 3.0, 15.0  # seconds: each road into a junction has its turn, and then all wait
_COLOURS = ("red", "yellow", "green", "off", "unknown")


@dataclass
class TrafficLights:
    """Those of one episode. A junction has lights if the map gives it any."""

    network: Any
    clock: float
    frozen: bool = False
    _overrides: dict[tuple[str, str], str] = field(default_factory=dict)  # by junction and road

    def advance_clock(self, seconds: float) -> None:
        self.clock += 0.0 if self.frozen else seconds

    def get_colour_ahead(self, vehicle: Any, distance: float) -> str | None:
        """The colour of the light at the end of a vehicle's lane, if there is one within `distance`."""
        if not (approach := self._find_approach(vehicle, distance)):
            return None
        junction, road = approach
        roads = [each.uid for each in junction.roads]
        phase, elapsed = divmod(self.clock, _TURN)
        is_active = roads[int(phase) % len(roads)] == road.uid
        timed = (
            "green"
            if is_active and elapsed < _GREEN
            else "yellow"
            if is_active and elapsed < _GREEN + _YELLOW
            else "red"
        )
        return self._overrides.get((junction.uid, road.uid), timed)

    def set_colour_ahead(self, vehicle: Any, distance: float, colour: str) -> None:
        if approach := self._find_approach(vehicle, distance):
            self._override_colour(*approach, colour)

    def set_junction_colour(self, junction: Any, colour: str) -> None:
        for road in junction.roads:
            self._override_colour(junction, road, colour)

    def _override_colour(self, junction: Any, road: Any, colour: str) -> None:
        if colour not in _COLOURS:
            raise make_unknown_name_error("colour of a traffic light", colour, _COLOURS)
        self._overrides[junction.uid, road.uid] = colour

    def _find_approach(self, vehicle: Any, distance: float) -> tuple[Any, Any] | None:
        lane = self.network.laneAt(vehicle.position)
        junction = lane.maneuvers[0].intersection if lane is not None and lane.maneuvers else None
        if junction is None or not any(signal.isTrafficLight for signal in junction.signals):
            return None
        near = math.dist(lane.centerline.points[-1][:2], vehicle.position[:2]) <= distance
        return (junction, lane.road) if near else None
