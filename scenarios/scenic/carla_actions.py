"""Stands in for the actions of Scenic's CARLA interface."""

from collections.abc import Callable
from typing import Any

from scenic.domains.driving.actions import *  # noqa: F403
from scenic.domains.driving.actions import SteeringAction

from falsifier.scenarios.scenic.compiler import make_unsupported_error as _unsupported
from falsifier.scenarios.scenic.routes import CRUISE as _CRUISE


class SetAutopilotAction(SteeringAction):
    """The vehicle follows the lanes, keeps its distance and stops at red lights."""

    def __init__(self, enabled: bool, speed: float = _CRUISE, **others: Any) -> None:
        for name in others:
            raise _unsupported(f"the autopilot's option {name}")
        self.enabled, self.speed = enabled, speed

    def applyTo(self, obj: Any, sim: Any) -> None:
        sim.set_autopilot(obj, self.speed if self.enabled else None)


class SetTrafficLightAction(SteeringAction):
    def __init__(self, color: str, distance: float = 100, group: bool = False) -> None:
        self.color, self.distance = color, distance

    def applyTo(self, obj: Any, sim: Any) -> None:
        sim.lights.set_colour_ahead(obj, self.distance, self.color)


def _make_unsupported_stub(name: str) -> Callable[..., None]:
    def raise_unsupported(*args: Any, **kwargs: Any) -> None:
        raise _unsupported(f"CARLA's {name}")

    return raise_unsupported


globals().update(
    (name, _make_unsupported_stub(name))
    for name in (
        "SetAngularVelocityAction",
        "SetGearAction",
        "SetJumpAction",
        "SetManualFirstGearShiftAction",
        "SetManualGearShiftAction",
        "SetTransformAction",
        "SetVehicleLightStateAction",
        "SetWalkAction",
        "TrackWaypointsAction",
        "getTrafficLightStatus",
        "setTrafficLightStatus",
    )
)
