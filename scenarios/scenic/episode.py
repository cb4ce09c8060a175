"""One Scenic simulation on our dynamics: the simulator interface that behaviours call."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scenic.core.geometry import normalizeAngle
from scenic.core.vectors import Vector
from scenic.domains.driving.actions import Steers, Walks
from scenic.syntax.veneer import simulation

from falsifier.loop.protocols import Observation
from falsifier.scenarios.driving.ranging import estimate_positions
from falsifier.scenarios.scenic.appearance import Appearance, select_appearance
from falsifier.scenarios.scenic.compiler import check_ego, make_unsupported_error
from falsifier.scenarios.scenic.internals import CompiledProgram, SteppableSimulation
from falsifier.scenarios.scenic.lights import TrafficLights
from falsifier.scenarios.scenic.motion import QUARTER_TURN, Body, SpeedController, SteeringController
from falsifier.scenarios.scenic.routes import CRUISE, Route, get_lane_index
from falsifier.scenarios.scenic.subscenarios import has_running_timer
from falsifier.world.state import CATEGORIES

DEFAULT_SECONDS = 15.0
"""The length of an episode, not counting the time in which one of the program's own timers is running."""

_HEADWAY, _STANDOFF = 1.5, 2.0  # the seconds and the metres that the autopilot keeps


def count_steps(seconds: float, timestep: float) -> int:
    """Return the number of steps, at least 1, that cover `seconds`."""
    return max(math.ceil(seconds / timestep - 1e-9), 1)


class Detection(NamedTuple):
    """A detection as the ego's behaviour receives it. Its position is estimated from its box alone."""

    category: str
    score: float
    ahead: float  # metres from the ego's bumper to its near end
    left: float  # metres, of its middle
    box: tuple[float, ...]  # left, top, right, bottom, in pixels


class ScenicEpisode(SteppableSimulation):
    """One simulation. Unless `keeps` is set, the ego's behaviour only selects its route and cruise speed."""

    def __init__(self, scene: Any, timestep: float, seed: int, *, keeps_behaviour: bool) -> None:
        super().__init__(scene, timestep, seed)
        self.network, self.keeps_behaviour = scene.workspace.network, keeps_behaviour
        self.lights = TrafficLights(self.network, random.Random(seed).uniform(0, 180))
        self.bodies: list[Body] = []  # the ego's is the first
        self.looks: list[Appearance] = []
        self.flat: list[bool] = []
        self.seen: tuple[Observation, int] | None = None  # what perception reports now, and our row of it
        self._autopilots: dict[int, tuple[Any, float]] = {}
        self._untimed_steps_left = count_steps(DEFAULT_SECONDS, timestep)

    def createObjectInSimulator(self, obj: Any) -> None:
        if obj.sensors:
            raise make_unsupported_error("sensors of its own (the ego has the camera that --camera describes)")
        x, y, _ = obj.position
        obj.body = body = Body(x, y, obj.heading + QUARTER_TURN, isinstance(obj, Steers), isinstance(obj, Walks))
        body.set_velocity(obj.velocity.x, obj.velocity.y)
        body.jumped, body.yaw_rate = False, 0.0 if body.steers else obj.angularSpeed
        body.reported = obj.position, obj.velocity, obj.heading
        self.looks.append(select_appearance(obj, f"{self.seed}.{len(self.bodies)}"))
        self.flat.append(getattr(obj, "flat", False))
        self.bodies.append(body)
        if obj is self.scene.egoObject:
            self._start_ego(obj)

    def _start_ego(self, ego: Any) -> None:
        """Move the ego to index 0 and, if it is under test, give it a route."""
        index = self.bodies.index(ego.body)
        sequences: list[list[Any]] = [self.objects, self.bodies, self.looks, self.flat]
        for sequence in sequences:
            sequence.insert(0, sequence.pop(index))
        if not self.keeps_behaviour:
            self._assign_route(ego.body, ego.body.speed or (0.0 if ego.behavior else CRUISE))

    def evaluate_step(self) -> tuple[dict[str, Any], bool]:
        records, ended = super().evaluate_step()
        if self.currentTime == 0 and self.scene.egoObject is None:
            check_ego(self.ego)
            self._start_ego(self.ego)
        if not has_running_timer(self):
            self._untimed_steps_left -= 1
        return records, ended or self._untimed_steps_left < 0

    def updateObjects(self) -> None:
        super().updateObjects()
        for obj in self.objects:
            obj.body.reported = obj.position, obj.velocity, obj.heading

    def _read_assignments(self) -> None:
        """Copy to the bodies what the program has assigned to its objects, as Scenic's Newtonian simulator uses it."""
        for obj, body in zip(self.objects, self.bodies, strict=True):
            position, velocity, heading = body.reported
            if obj.position is not position:
                body.set_position(obj.position[0], obj.position[1])
            if obj.heading != heading:
                body.set_heading(obj.heading)
            if obj.velocity is not velocity:
                body.set_velocity(obj.velocity[0], obj.velocity[1])
            if body.steers:
                body.throttle, body.brake, body.steer = obj.throttle, obj.brake, obj.steer
                body.handbrake, body.reverse = obj.hand_brake, bool(obj.reverse)

    def getProperties(self, obj: Any, properties: set[str]) -> dict[str, Any]:
        body, course = obj.body, obj.body.heading + obj.body.slip
        values = {
            "position": Vector(body.x, body.y, obj.position.z),
            "yaw": normalizeAngle(body.heading - QUARTER_TURN - obj.parentOrientation.yaw),
            "velocity": Vector(body.speed * math.cos(course), body.speed * math.sin(course), 0),
            "speed": abs(body.speed),
            "angularSpeed": body.yaw_rate,
            "angularVelocity": Vector(0, 0, body.yaw_rate),
            "elevation": 0.0,
        }
        return {name: values[name] if name in values else getattr(obj, name) for name in properties}

    def step(self) -> None:
        """Update the Scenic objects from their bodies, after the dynamics have advanced one step."""
        self.lights.advance_clock(self.timestep)
        if not self.keeps_behaviour:
            ego, controls = self.ego, self.bodies[0]
            ego.throttle, ego.brake, ego.steer = controls.throttle, controls.brake, controls.steer
        self.refresh_objects([obj for obj, body in zip(self.objects, self.bodies, strict=True) if body.moved])
        for body in self.bodies:
            body.moved = False
            if body.path_error:
                body.path_error.age += 1
            if body.route:
                body.route.update_progress(body.x, body.y)

    def run_behaviours(self) -> bool:
        """Run one step of every behaviour, and return whether one of them ended the simulation."""
        ego = self.bodies[0]
        pose, speed_before, throttle_before = (ego.x, ego.y, ego.heading), ego.speed, ego.throttle
        ended = self.execute_behaviours(None if self.keeps_behaviour else self.ego)
        self._read_assignments()
        if not self.keeps_behaviour:
            if ego.speed != speed_before:
                ego.cruise = max(ego.speed, 0.0)
            elif ego.throttle not in (0, throttle_before) and not ego.cruise:
                ego.cruise = CRUISE
            ego.x, ego.y, ego.heading, ego.speed, ego.jumped = *pose, speed_before, False
        elif ego.reverse or ego.speed < 0:
            raise make_unsupported_error("an ego that reverses")
        for obj, speed in self._autopilots.values():
            obj.body.cruise = min(speed, self._compute_safe_speed(obj))
        return ended

    def getLaneFollowingControllers(self, agent: Any) -> tuple[SpeedController, SteeringController]:
        return SpeedController(agent.body), SteeringController(agent.body, self.timestep, rate=2.0)

    getTurningControllers = getLaneFollowingControllers

    def getLaneChangingControllers(self, agent: Any) -> tuple[SpeedController, SteeringController]:
        return SpeedController(agent.body), SteeringController(agent.body, self.timestep, rate=1.1)

    def list_detections(self) -> list[Detection]:
        if self.seen is None:
            return []
        observation, row = self.seen
        percepts = observation.percepts.take([row])
        ranges = estimate_positions(percepts, observation.camera)
        columns = (percepts.labels, percepts.scores, ranges.ahead, ranges.left, percepts.boxes)
        rows = zip(*(each[ranges.valid].tolist() for each in columns), strict=True)
        listed = [Detection(CATEGORIES[kind], score, ahead, left, tuple(box)) for kind, score, ahead, left, box in rows]
        return sorted(listed, key=lambda each: each.ahead)

    def set_autopilot(self, obj: Any, speed: float | None) -> None:
        if obj.body is self.bodies[0] and not self.keeps_behaviour:
            obj.body.cruise = obj.body.cruise if speed is None else speed
        elif speed is None:
            obj.body.route = None
            self._autopilots.pop(id(obj), None)
        else:
            if id(obj) not in self._autopilots:
                self._assign_route(obj.body, speed)
            self._autopilots[id(obj)] = obj, speed

    def _assign_route(self, body: Body, speed: float, lanes: list[Any] | None = None, backwards: bool = False) -> Route:
        if lanes is None:
            lane, _, backwards = get_lane_index(self.network).find_lane(body.x, body.y, body.heading)
            lanes = [lane]
        body.route, body.cruise = Route(lanes, body.x, body.y, backwards=backwards), speed
        return body.route

    def _compute_safe_speed(self, obj: Any) -> float:
        body = obj.body
        if body.route.dead_end or self.lights.get_colour_ahead(obj, 4 + _HEADWAY * body.speed) in ("red", "yellow"):
            return 0.0
        others = [
            (other.x, other.y, look.size[0])
            for other, look, flat in zip(self.bodies, self.looks, self.flat, strict=True)
            if other is not body and not flat
        ]
        x, y, length = np.array(others).reshape(-1, 3).T[..., None]
        path = body.route.get_points_ahead(50)
        is_blocking = np.hypot(path[:, 0] - x, path[:, 1] - y) < obj.width / 2 + 0.8
        distance = np.where(is_blocking, np.arange(len(path)) - (length + obj.length) / 2, np.inf).min(initial=np.inf)
        return max(distance - _STANDOFF, 0) / _HEADWAY

    # For the ego under test, these take the place of the driving domain's behaviours, with the same arguments.

    def follow_lane(
        self, target_speed: float = 10, laneToFollow: Any = None, is_oppositeTraffic: bool = False
    ) -> Iterator[Any]:
        lanes = None if laneToFollow is None else [getattr(laneToFollow, "lane", laneToFollow)]
        if is_oppositeTraffic and lanes is None:
            lanes = [self.ego.lane]
        self._assign_route(self.bodies[0], target_speed, lanes, is_oppositeTraffic)
        while True:
            yield ()

    def follow_trajectory(
        self, target_speed: float = 10, trajectory: Any = None, turn_speed: Any = None
    ) -> Iterator[Any]:
        route = self._assign_route(self.bodies[0], target_speed, list(trajectory))
        yield ()
        while not route.done:
            yield ()

    def change_lane(
        self, laneSectionToSwitch: Any, is_oppositeTraffic: bool = False, target_speed: float = 10
    ) -> Iterator[Any]:
        route = self._assign_route(self.bodies[0], target_speed, [laneSectionToSwitch.lane], is_oppositeTraffic)
        while abs(route.offset) > 0.3 and route is self.bodies[0].route:
            yield ()


def override_ego_behaviours(compiled: CompiledProgram) -> None:
    def wrap_method(method: Any) -> Any:
        def dispatch_behaviour(agent: Any, *args: Any, **kwargs: Any) -> Iterator[Any] | None:
            episode = simulation()
            under_test = agent.body is episode.bodies[0] and not episode.keeps_behaviour
            return method(episode, *args, **kwargs) if under_test else None

        return dispatch_behaviour

    compiled.override_behaviour("FollowLaneBehavior", wrap_method(ScenicEpisode.follow_lane))
    compiled.override_behaviour("FollowTrajectoryBehavior", wrap_method(ScenicEpisode.follow_trajectory))
    compiled.override_behaviour("LaneChangeBehavior", wrap_method(ScenicEpisode.change_lane))
