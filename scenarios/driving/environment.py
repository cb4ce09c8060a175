"""The driving environment: initial states, steps and signals for a batch of scenes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from falsifier.core.array_trees import SHARED, Batch
from falsifier.core.protocols import EpisodeStatus
from falsifier.errors import InputError
from falsifier.loop.protocols import Command, WorldEnvironment
from falsifier.renderers.raster import MAX_ACTORS
from falsifier.scenarios.driving import contact
from falsifier.scenarios.driving.dynamics import EGO_LENGTH, EGO_WIDTH, GRAVITY, KinematicPhysics, Physics
from falsifier.scenarios.driving.scene_config import CONDITIONS, Stage
from falsifier.scenarios.driving.scenery import generate_scenery
from falsifier.scenarios.driving.scripts import ActorScripts, broadcast_field
from falsifier.space import Scenes
from falsifier.world.state import Ego, EnvironmentConditions, Road, StaticBodyView, WorldState

MAX_SECONDS = 600
MAX_SPEED = 120  # m/s


def check_seconds(seconds: float, minimum: float) -> None:
    if not minimum <= seconds <= MAX_SECONDS:
        raise InputError(f"An episode lasts from {minimum} to {MAX_SECONDS} s, not {seconds}.")


@dataclass(frozen=True)
class DrivingSimulation(Batch):
    state: WorldState
    scripts: ActorScripts
    boxes: contact.Footprints
    signals: dict[str, np.ndarray]  # docs/scenarios.md defines them
    physics: Physics = field(metadata=SHARED)


@dataclass(frozen=True)
class DrivingEnvironment(WorldEnvironment[DrivingSimulation]):
    stage: Callable[[Scenes], Stage]
    seconds: float
    physics: Callable[[WorldState, float], Physics] = KinematicPhysics
    step_seconds: float = 0.1

    def __post_init__(self) -> None:
        check_seconds(self.seconds, self.step_seconds)

    @property
    def max_step_count(self) -> int:
        return round(self.seconds / self.step_seconds)

    def reset(self, scenes: Scenes) -> DrivingSimulation:
        state, scripts = build_initial_state(self.stage(scenes), scenes, self.seconds)
        boxes, (offset, _) = contact.Footprints.from_state(state), state.road.to_road(state.ego.x, state.ego.y)
        signals = compute_driving_signals(state, boxes, boxes, None, np.zeros(state.count), scripts.bystander, offset)
        return DrivingSimulation(state, scripts, boxes, signals, self.physics(state, self.step_seconds))

    def step(self, simulation: DrivingSimulation, action: Command) -> DrivingSimulation:
        state, scripts, step = simulation.state, simulation.scripts, simulation.state.step + 1
        time = step * self.step_seconds
        ego, actors, touched = simulation.physics.advance_step(state, action, scripts.compute_bodies(time, state.road))
        state = replace(state, step=step, time=time, ego=ego, actors=actors)
        boxes, (offset, _) = contact.Footprints.from_state(state), state.road.to_road(ego.x, ego.y)
        signals = compute_driving_signals(
            state, simulation.boxes, boxes, touched, action.acceleration, scripts.bystander, offset
        )
        return DrivingSimulation(state, scripts, boxes, signals, simulation.physics)

    def compute_signals(self, simulation: DrivingSimulation) -> dict[str, np.ndarray]:
        return simulation.signals

    def get_status(self, simulation: DrivingSimulation) -> EpisodeStatus:
        """A collision or leaving the road terminates an episode. A stop, or passing every actor, truncates it."""
        state, boxes, signals = simulation.state, simulation.boxes, simulation.signals
        stopped = (state.ego.speed == 0) & (signals["brake"] > 0)
        is_slower = state.actors.speed * np.cos(boxes.heading) < state.ego.speed[:, None]
        passed = (boxes.x < -EGO_LENGTH - boxes.half_length) & is_slower
        lanes = signals["lane_offset"] / state.road.lane_width
        off_road = (lanes > state.road.lanes_left + 0.5) | (-lanes > state.road.lanes_right + 0.5)
        at_rest = stopped | (passed.all(1) & passed.any(1))
        return EpisodeStatus((signals["collision"] > 0) | off_road, at_rest & (not self.run_to_horizon))

    def select_episodes(self, simulation: DrivingSimulation, mask: np.ndarray) -> DrivingSimulation:
        simulation.physics.select_episodes(mask)
        return simulation.take(mask)

    def close(self, simulation: DrivingSimulation) -> None:
        simulation.physics.close()


def build_initial_state(stage: Stage, scenes: Scenes, seconds: float) -> tuple[WorldState, ActorScripts]:
    """The first state of episodes that last at most `seconds`, and their actors' scripts."""
    if not isinstance(stage, Stage):
        raise InputError(f"A driving scenario's function must return a Stage, and returned {type(stage).__name__}.")
    if len(stage.actors) > MAX_ACTORS:
        raise InputError(f"A scene has at most {MAX_ACTORS} actors, not {len(stage.actors)}.")
    count = scenes.count
    fields = {name: broadcast_field(name, value, count) for name, value in vars(stage).items() if name != "actors"}
    if not np.all((fields["speed"] >= 0) & (fields["speed"] <= MAX_SPEED)):
        raise InputError(f"The ego's speed must be from 0 to {MAX_SPEED} m/s. Multiply km/h by KMH.")
    conditions = EnvironmentConditions(
        *(broadcast_field(name, scenes.get(name, factor.nominal), count) for name, factor in CONDITIONS.items())
    )
    fields["friction"] *= 1 - conditions.rain / 3
    road = Road(
        *(fields[name] for name in ("curvature", "lane_width", "lanes_left", "lanes_right", "wear", "friction"))
    )
    start = -fields["straight"]
    x, y, heading = road.to_world(start, fields["left"])
    ego = Ego(x, y, heading + np.radians(fields["heading_deg"]), fields["speed"], *np.zeros((3, count)))
    scripts = ActorScripts.from_actors(stage.actors, start + EGO_LENGTH / 2)
    props = StaticBodyView.from_bodies(generate_scenery(scenes.seeds, road, start, ego.speed * seconds))
    return WorldState(
        0, 0.0, scenes.seeds, scripts.models, ego, scripts.compute_bodies(0, road), props, road, conditions
    ), scripts


def compute_driving_signals(
    state: WorldState,
    before: contact.Footprints,
    boxes: contact.Footprints,
    touched: np.ndarray | None,
    commanded: np.ndarray,
    bystander: np.ndarray,
    offset: np.ndarray,
) -> dict[str, np.ndarray]:
    """The signals after a step that took the actors from `before` to `boxes`. `offset` is from the lane's middle."""
    ego, road = state.ego, state.road
    hit = contact.detect_contacts(before, boxes) | (False if touched is None else touched)
    # At a collision, `gap` is minus the relative displacement in the step, so a faster impact is less robust.
    impact = np.maximum(np.hypot(boxes.x - before.x, boxes.y - before.y), 1e-3)
    gaps = np.where(hit, -impact, np.where(bystander, np.inf, contact.compute_distance(boxes)))
    along, across = boxes.compute_extents()
    in_path = (np.abs(boxes.y) < across + EGO_WIDTH / 2) & (boxes.x > 0)
    closing = ego.speed[:, None] - state.actors.speed * np.cos(boxes.heading)
    distance = np.maximum(boxes.x - along - EGO_LENGTH / 2, 0)
    ttc = np.where(hit, 0, np.where(in_path & (closing > 1e-9), distance / np.maximum(closing, 1e-9), np.inf))
    return {
        "gap": gaps.min(1, initial=np.inf),
        "ttc": ttc.min(1, initial=np.inf),
        "collision": hit.any(1).astype(float),
        "speed": ego.speed,
        "acceleration": ego.acceleration,
        "brake": np.clip(-commanded / GRAVITY, 0, 1),
        "steering": ego.steering,
        "lane_offset": offset,
        "lane_margin": (road.lane_width - EGO_WIDTH) / 2 - np.abs(offset),
    }
