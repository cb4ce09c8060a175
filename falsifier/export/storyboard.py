"""One recorded episode as an OpenSCENARIO 1.2 scenario, in which every body follows its trajectory in time."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scenariogeneration import xosc

from falsifier.files import sanitize_xml_text
from falsifier.renderers.raster.light import compute_extinction
from falsifier.world.state import WorldState
from falsifier.world.trajectories import Trajectory

_REAR_AXLE = 0.3  # of a vehicle's length, behind its centre: OpenSCENARIO's reference point
_VEHICLE_CATEGORIES = {"car": "car", "truck": "truck", "bus": "bus", "bicycle": "bicycle", "motorcycle": "motorbike"}


def build_scenario(
    description: str, first: WorldState, time: np.ndarray, trajectories: Sequence[Trajectory], road_file: str
) -> Any:
    """Return a scenario that stops at `time[-1]` seconds. A track of N samples covers `time[:N]`."""
    entities, init, act = xosc.Entities(), xosc.Init(), xosc.Act("Replay", _build_time_trigger(0, "start"))
    init.add_global_action(xosc.EnvironmentAction(_build_environment(first)))
    step_dynamics = xosc.TransitionDynamics(xosc.DynamicsShapes.step, xosc.DynamicsDimension.time, 0)
    for index, trajectory in enumerate(trajectories):
        name = re.sub(r"\W", "_", f"{trajectory.name}_{index}") if index else "Ego"
        axle_offset = _REAR_AXLE * trajectory.size[0] if trajectory.category in _VEHICLE_CATEGORIES else 0.0
        x, y = (
            trajectory.x - axle_offset * np.cos(trajectory.heading),
            trajectory.y - axle_offset * np.sin(trajectory.heading),
        )
        positions = [
            xosc.WorldPosition(*pose[:2], 0, pose[2]) for pose in np.stack([x, y, trajectory.heading], 1).tolist()
        ]
        entities.add_scenario_object(name, _build_entity(name, trajectory, axle_offset))
        init.add_init_action(name, xosc.TeleportAction(positions[0]))
        init.add_init_action(name, xosc.AbsoluteSpeedAction(float(trajectory.speed[0]), step_dynamics))
        # A polyline needs two points, and an episode may end at its first sample.
        times = np.round(time[: len(positions)], 9).tolist() if len(positions) > 1 else [0.0, 0.001]
        act.add_maneuver_group(_build_maneuver_group(name, times, positions if len(positions) > 1 else positions * 2))
    story, board = xosc.Story("Counterexample"), xosc.StoryBoard(init, _build_time_trigger(float(time[-1]), "stop"))
    story.add_act(act)
    board.add_story(story)
    parts = (xosc.ParameterDeclarations(), entities, board, xosc.RoadNetwork(road_file), xosc.Catalog())
    return xosc.Scenario(sanitize_xml_text(description), "falsifier", *parts, osc_minor_version=2)


def _build_time_trigger(seconds: float, point: str) -> Any:
    condition = xosc.SimulationTimeCondition(seconds, xosc.Rule.greaterOrEqual)
    return xosc.ValueTrigger(point, 0, xosc.ConditionEdge.none, condition, point)


def _build_maneuver_group(name: str, times: list[float], positions: list[Any]) -> Any:
    path, event = xosc.Trajectory(f"{name}_path", False), xosc.Event(f"{name}_event", xosc.Priority.override)
    path.add_shape(xosc.Polyline(times, positions))
    follow = xosc.FollowTrajectoryAction(path, xosc.FollowingMode.position, xosc.ReferenceContext.absolute, 1, 0)
    event.add_action(f"{name}_follows", follow)
    event.add_trigger(_build_time_trigger(0, "start"))
    maneuver, group = xosc.Maneuver(f"{name}_maneuver"), xosc.ManeuverGroup(f"{name}_group")
    maneuver.add_event(event)
    group.add_actor(name)
    group.add_maneuver(maneuver)
    return group


def _build_entity(name: str, trajectory: Trajectory, axle_offset: float) -> Any:
    length, width, height = trajectory.size
    box = xosc.BoundingBox(width, length, height, axle_offset, 0, height / 2)
    if trajectory.category == "person":
        return xosc.Pedestrian(name, round(23 * height**2), xosc.PedestrianCategory.pedestrian, box)
    if trajectory.category not in _VEHICLE_CATEGORIES:
        return xosc.MiscObject(name, 10, xosc.MiscObjectCategory.obstacle, box)
    front, rear = xosc.Axle(0.6, 0.65, 0.85 * width, 2 * axle_offset, 0.325), xosc.Axle(0, 0.65, 0.85 * width, 0, 0.325)
    return xosc.Vehicle(
        name, getattr(xosc.VehicleCategory, _VEHICLE_CATEGORIES[trajectory.category]), box, front, rear, 120, 15, 15
    )


def _build_environment(state: WorldState) -> Any:
    conditions = state.conditions
    fog, rain, elevation = (
        float(conditions.fog[0]),
        float(conditions.rain[0]),
        float(np.radians(conditions.sun_elevation_deg[0])),
    )
    azimuth = float(np.radians((90 - conditions.sun_azimuth_deg[0]) % 360))  # the standard's runs clockwise from +y
    weather = xosc.Weather(
        sun=xosc.Sun(1e5 * max(float(np.sin(elevation)), 0), azimuth, elevation),
        fog=xosc.Fog(3 / float(compute_extinction(fog, rain))),
        precipitation=xosc.Precipitation(
            xosc.PrecipitationType.rain if rain else xosc.PrecipitationType.dry, 50 * rain
        ),
    )
    return xosc.Environment(
        "Conditions", weather=weather, roadcondition=xosc.RoadCondition(float(state.road.friction[0]))
    )
