"""A batch of a program's scenes, played in lockstep."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from falsifier.core.protocols import EpisodeStatus
from falsifier.loop.protocols import Command, DelegatedCommand, WorldEnvironment
from falsifier.monitors import Rulebook
from falsifier.scenarios.driving import contact
from falsifier.scenarios.driving.dynamics import KinematicPhysics, Physics
from falsifier.scenarios.driving.environment import compute_driving_signals
from falsifier.scenarios.driving.scene_config import CONDITIONS, LANE, Stage
from falsifier.scenarios.scenic.appearance import ASSETS, EMPTY_APPEARANCE, Appearance
from falsifier.scenarios.scenic.compiler import make_unsupported_error
from falsifier.scenarios.scenic.episode_runner import EpisodeRunner, to_signal_name
from falsifier.scenarios.scenic.internals import isolate_random_state
from falsifier.scenarios.scenic.maps import build_road_map, build_scenery
from falsifier.scenarios.scenic.motion import Body, advance_bodies, as_ego, update_bodies
from falsifier.scenarios.scenic.routes import compute_lane_width, get_lane_index
from falsifier.scenarios.scenic.space import ScenicProgram
from falsifier.scenarios.scenic.weather import parse_conditions
from falsifier.space import Scenes
from falsifier.world.state import Bodies, EnvironmentConditions, Road, StaticBodyView, WorldState

MAX_CREATED = 16
"""How many objects a program may create while it runs."""

_SCENERY, _SCENERY_AHEAD = 72, 70.0  # the count of static bodies kept, around a point this many metres ahead
_MIN_MOVING_SPEED = 1.0  # m/s that the ego must have reached before a stop ends its episode
_ABSENT = Body(1e6, 1e6, 0.0, steers=False, walks=False)  # fills the slots that hold no object


@dataclass(frozen=True)
class ScenicEnvironment(WorldEnvironment["ScenicSimulation"]):
    """Scenic's objects are mutable, so its state is too."""

    program: ScenicProgram
    step_seconds: float
    max_step_count: int
    physics: Callable[[WorldState, float], Physics] = KinematicPhysics
    keeps_behaviour: bool = False  # the ego keeps its Scenic behaviour
    required_signals: Collection[str] = ()  # those that a spec reads, even of episodes that never begin

    def attach_spec(self, rulebook: Rulebook) -> tuple[Self, bool]:
        finals = [record.name for record in self.program.compiled.scenario.recordedFinalExprs]
        reads_final = any(s in map(to_signal_name, finals) or s.rpartition("_")[0] in finals for s in rulebook.signals)
        return replace(self, required_signals=rulebook.signals), not reads_final

    def take_control(self) -> Self:
        return replace(self, keeps_behaviour=False)

    def reset(self, scenes: Scenes) -> ScenicSimulation:
        return ScenicSimulation(self, scenes)

    def step(self, simulation: ScenicSimulation, action: Command) -> ScenicSimulation:
        return simulation.advance_step(action)

    def compute_signals(self, simulation: ScenicSimulation) -> dict[str, np.ndarray]:
        return simulation.signals

    def get_status(self, simulation: ScenicSimulation) -> EpisodeStatus:
        rejected = np.array([runner.rejected for runner in simulation.runners])
        errors = np.array([runner.error for runner in simulation.runners], object)
        return EpisodeStatus(simulation.is_terminated, False, rejected, errors)

    def end_episodes(self, simulation: ScenicSimulation, mask: np.ndarray) -> dict[str, np.ndarray]:
        simulation.close_episodes(mask, judged=False)
        finals = [runner.finals for runner in compress(simulation.runners, mask)]
        return {name: np.array([final.get(name, np.nan) for final in finals]) for name in set().union(*finals)}

    def select_episodes(self, simulation: ScenicSimulation, mask: np.ndarray) -> ScenicSimulation:
        return simulation.select_episodes(mask)

    def close(self, simulation: ScenicSimulation) -> None:
        simulation.close_episodes(np.ones(len(simulation.runners), bool), judged=False)
        simulation.physics.close()


class ScenicSimulation:
    """The mutable state of a batch. Scenic's behaviours run one episode at a time, and all else is vectorised."""

    signals: dict[str, np.ndarray]
    is_terminated: np.ndarray

    def __init__(self, world: ScenicEnvironment, scenes: Scenes) -> None:
        self._world, program = world, world.program
        with isolate_random_state():
            self.runners = [
                EpisodeRunner(program, key, world.step_seconds, seed, keeps_behaviour=world.keeps_behaviour)
                for key, seed in zip(program.compute_keys(scenes), scenes.seeds.tolist(), strict=True)
            ]
        others, count = program.other_objects, scenes.count
        flat, spare = (
            sum(getattr(each, "flat", False) is True for each in others),
            MAX_CREATED * program.compiled.creates_objects,
        )
        self._slots = {False: max(len(others) - flat + spare, 1), True: flat + spare}
        ego, conditions = as_ego(self._get_ego_bodies()), self._build_conditions(scenes)
        # The sun's bearing is from the ego's first heading, as it is on the road along x.
        conditions = replace(conditions, sun_azimuth_deg=conditions.sun_azimuth_deg + np.degrees(ego.heading))
        zeros, friction = np.zeros(count), Stage.friction * (1 - conditions.rain / 3)
        road = Road(zeros, zeros + LANE, zeros, zeros, np.full(count, Stage.wear), friction)
        actors = self._build_bodies(flat=False)
        self.state = WorldState(
            0,
            0.0,
            scenes.seeds,
            ASSETS,
            ego,
            actors,
            StaticBodyView.from_bodies(actors),
            road,
            conditions,
            build_road_map(program.network),
        )
        self.physics = world.physics(self.state, world.step_seconds)
        self._boxes, self._has_moved = contact.Footprints.from_state(self.state), np.zeros(count, bool)
        self._update_signals(None, zeros)

    def advance_step(self, command: Command) -> Self:
        if isinstance(command, DelegatedCommand):
            for row, runner in enumerate(self.runners):
                if runner.episode:
                    runner.episode.seen = command.observation, row
        seconds, state = self._world.step_seconds, self.state
        with isolate_random_state():
            for runner in self.runners:
                runner.run_behaviours()
            egos = self._get_ego_bodies()
            if any(body.jumped for body in egos):
                if not isinstance(self.physics, KinematicPhysics):
                    raise make_unsupported_error("an action that sets the ego's position or speed, with this physics")
                state = replace(state, ego=as_ego(egos))
            # The controller's braking or throttle overrides the route's, and its steering is added to the route's.
            planned, steering = np.array([body.compute_command() for body in egos]).T
            commanded = command.acceleration
            applied = np.where(
                commanded < 0, np.minimum(commanded, planned), np.where(commanded > 0, commanded, planned)
            )
            others = [
                (body, row)
                for row, runner in enumerate(self.runners)
                if runner.episode
                for body in runner.episode.bodies[1:]
            ]
            advance_bodies([body for body, _ in others], [row for _, row in others], state, seconds)
            angles = steering + command.steering
            ego, _, touched = self.physics.advance_step(state, Command(applied, angles), self._build_bodies(flat=False))
            update_bodies(egos, ego, seconds)
            for runner, body, acceleration, angle in zip(
                self.runners, egos, applied.tolist(), angles.tolist(), strict=True
            ):
                if not self._world.keeps_behaviour:
                    body.set_controls(acceleration, angle)
                body.easing, body.jumped = 0.0, False
                runner.advance_step()
        step = state.step + 1
        self.state = replace(state, step=step, time=step * seconds, ego=ego, actors=self._build_bodies(flat=False))
        self._update_signals(touched, planned if self._world.keeps_behaviour else commanded)
        return self

    def select_episodes(self, mask: np.ndarray) -> Self:
        self.runners = list(compress(self.runners, mask))
        self.state, self._boxes, self._has_moved = self.state.take(mask), self._boxes.take(mask), self._has_moved[mask]
        self.physics.select_episodes(mask)
        return self

    def close_episodes(self, rows: np.ndarray, *, judged: bool) -> None:
        if rows.any():
            with isolate_random_state():
                for row in np.flatnonzero(rows):
                    self.runners[row].close_episode(judged=judged)

    def _get_ego_bodies(self) -> list[Body]:
        return [runner.episode.bodies[0] if runner.episode else Body(0, 0, 0, True, False) for runner in self.runners]

    def _build_conditions(self, scenes: Scenes) -> EnvironmentConditions:
        overrides = [parse_conditions(runner.episode.scene.params) if runner.episode else {} for runner in self.runners]
        columns = {name: np.full(scenes.count, each.nominal) for name, each in CONDITIONS.items()}
        columns |= {name: scenes[name] for name in self._world.program.conditions}
        return EnvironmentConditions(
            *(
                np.array([each.get(name, column[row]) for row, each in enumerate(overrides)], float)
                for name, column in columns.items()
            )
        )

    def _build_bodies(self, *, flat: bool) -> Bodies:
        """The objects other than the ego: those that it can hit, or those that it drives over."""
        slots, shape = self._slots[flat], (len(self.runners), self._slots[flat])
        listed: list[tuple[Body, Appearance]] = []
        for episode in (runner.episode for runner in self.runners):
            objects = list(zip(episode.bodies, episode.looks, episode.flat, strict=True))[1:] if episode else []
            present = [(body, look) for body, look, is_flat in objects if is_flat == flat]
            if len(present) > slots:
                raise make_unsupported_error(f"more than {MAX_CREATED} objects that are created while it runs")
            listed += present + [(_ABSENT, EMPTY_APPEARANCE)] * (slots - len(present))
        motions = [(each.x, each.y, each.heading, each.speed, each.acceleration, each.travelled) for each, _ in listed]
        x, y, heading, speed, acceleration, travelled = np.reshape(motions, (*shape, 6)).transpose(2, 0, 1)
        model = np.array([look.model for _, look in listed], int).reshape(shape)
        size = np.reshape([look.size for _, look in listed], (*shape, 3))
        colours = np.reshape([look.colours for _, look in listed], (*shape, 3, 3))
        return Bodies(model, x, y, heading, size, colours, speed, acceleration < -1, travelled)

    def _select_scenery(self) -> StaticBodyView:
        ego, scenery = self.state.ego, build_scenery(self._world.program.network)
        x, y = ego.x + _SCENERY_AHEAD * np.cos(ego.heading), ego.y + _SCENERY_AHEAD * np.sin(ego.heading)
        distances = np.square(scenery.x - x[:, None]) + np.square(scenery.y - y[:, None])
        near = scenery.take(np.argpartition(distances, min(_SCENERY, len(scenery.x) - 1), axis=1)[:, :_SCENERY])
        if self._slots[True]:
            both = zip(vars(self._build_bodies(flat=True)).values(), vars(near).values(), strict=True)
            near = Bodies(*map(np.hstack, both))
        return StaticBodyView.from_bodies(near)

    def _measure_lane(self, body: Body) -> tuple[float, float]:
        """The ego's offset from the middle of its lane, and that lane's width."""
        if body.route:
            return body.route.offset, body.route.width
        lane, offset, _ = get_lane_index(self._world.program.network).find_lane(body.x, body.y, body.heading)
        return offset, compute_lane_width(lane)

    def _update_signals(self, touched: np.ndarray | None, commanded: np.ndarray) -> None:
        egos, before, self._boxes = self._get_ego_bodies(), self._boxes, contact.Footprints.from_state(self.state)
        offset, width = np.array([self._measure_lane(body) for body in egos]).T
        state = self.state = replace(
            self.state, props=self._select_scenery(), road=replace(self.state.road, lane_width=width)
        )
        # An object that has only now been created did not come from its empty slot.
        new = np.hypot(before.x, before.y) > _ABSENT.x / 2
        before = contact.Footprints(
            *(np.where(new, *pair) for pair in zip(vars(self._boxes).values(), vars(before).values(), strict=True))
        )
        signals = compute_driving_signals(
            state, before, self._boxes, touched, commanded, state.actors.model < 0, offset
        )
        self._has_moved |= state.ego.speed > _MIN_MOVING_SPEED
        stopped = self._has_moved & (state.ego.speed == 0) & (commanded < 0) & (not self._world.keeps_behaviour)
        ended = [
            runner.ended or bool(body.route and body.route.dead_end)
            for runner, body in zip(self.runners, egos, strict=True)
        ]
        crashed, completed = signals["collision"] > 0, stopped | ended | (state.step == self._world.max_step_count)
        # After a collision, temporal requirements that are still unmet do not reject the episode.
        self.close_episodes(completed & ~crashed, judged=True)
        self.is_terminated, self.signals = crashed | completed, signals | self._collect_records(signals)

    def _collect_records(self, standard: Collection[str]) -> dict[str, np.ndarray]:
        names: dict[str, Any] = {name: None for runner in self.runners for name in runner.records}
        if all(runner.is_invalid for runner in self.runners):
            names |= {name: None for name in self._world.required_signals if name not in (*standard, "time")}
        return {
            name: np.array([runner.records.get(name, 0.0 if runner.is_invalid else np.nan) for runner in self.runners])
            for name in names
        }
