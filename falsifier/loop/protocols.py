"""The parts of a camera loop. Each works on a whole batch of episodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np

from falsifier.core.array_trees import SHARED, Batch
from falsifier.core.protocols import Environment
from falsifier.loop.camera import Camera
from falsifier.loop.detections import Labels
from falsifier.space import Scenes
from falsifier.world.state import WorldState
from falsifier.world.units import SIGNAL_UNITS

if TYPE_CHECKING:
    from falsifier.monitors import Rulebook


@dataclass(frozen=True)
class Observation(Batch):
    """The input of a controller at one step of B episodes.

    Args:
        time: Seconds since the start of the episodes.
        step_seconds: The length of a step.
        camera: The camera that the frames come from.
        percepts: `Detections` from a detector, or an array (B, N) from a regressor.
        speed: (B,), in m/s.
        yaw_rate: (B,), in rad/s, positive to the left.
        memory: The controller's state between steps.
    """

    time: float = field(metadata=SHARED)
    step_seconds: float = field(metadata=SHARED)
    camera: Camera = field(metadata=SHARED)
    percepts: Any  # Detections from a detector; an array (B, N) from a model that regresses N numbers
    speed: np.ndarray
    yaw_rate: np.ndarray
    # For the controller's own state. It starts empty. Keep in it only arrays (or Batches) whose first axis is the
    # episode: the loop drops the rows of episodes that end.
    memory: dict[str, Any]


@dataclass(frozen=True)
class Command(Batch):
    """The output of a controller for B episodes.

    Args:
        acceleration: (B,), in m/s^2. A negative value brakes.
        steering: (B,), the front wheel angle in radians, positive to the left.
    """

    acceleration: np.ndarray  # m/s^2; negative brakes
    steering: np.ndarray  # radians at the front wheels, positive to the left


@dataclass(frozen=True)
class DelegatedCommand(Command):
    """Leaves the ego to its environment's own behaviour, which may read the observation."""

    observation: Observation


Controller = Callable[[Observation], Command | Mapping[str, Any]]

Perception = Callable[[np.ndarray], Any]
"""f: from frames, (B, height, width, 3) uint8 RGB, to percepts. It sees nothing else."""

StateReader = Callable[[WorldState], Any]
"""From the world to frames, or directly to percepts."""


class Renderer(Protocol):
    @property
    def camera(self) -> Camera: ...

    def render(self, state: WorldState) -> np.ndarray:
        """(B, height, width, 3) uint8 RGB."""

    def render_labels(self, state: WorldState, maps: bool = False) -> Labels:
        """The actors' boxes and visible fractions; with `maps`, also the instance masks and depths."""


@runtime_checkable
class DeviceRenderer(Protocol):
    """A renderer that can leave its frames on the device that drew them."""

    def render_tensor(self, state: WorldState) -> Any:
        """As `render`, in a torch tensor."""


class Simulation(Protocol):
    """The state of a `WorldEnvironment`."""

    @property
    def state(self) -> WorldState:
        """The part of it that sensors read."""


@dataclass(frozen=True)
class WorldEnvironment[State: Simulation](Environment[State, Command]):
    """An environment whose episodes a `Renderer` can draw."""

    signal_units: ClassVar[Mapping[str, str]] = SIGNAL_UNITS
    run_to_horizon: bool = field(default=False, kw_only=True)  # do not truncate an episode that has come to rest

    def attach_spec(self, rulebook: Rulebook) -> tuple[Self, bool]:
        return replace(self, run_to_horizon=rulebook.has_deadlines), True  # truncation would leave a deadline open

    def take_control(self) -> Self:
        """Return this environment with the ego driven by the commands, and not by a behaviour of its own."""
        return self

    def start(self, scenes: Scenes) -> State:
        """Return the first state of `scenes`, to draw or inspect. It cannot be stepped."""
        self.close(simulation := self.reset(scenes))
        return simulation


class PerceptionDiagnoser(Protocol):
    """Records the steps of a batch of episodes, and then reports the perception error of each episode."""

    def record_step(self, rows: np.ndarray, state: WorldState, percepts: Any) -> None:
        """`rows` are the indices, in the batch, of the episodes that are still running."""

    def build_diagnoses(self, trace: Mapping[str, Any]) -> list[dict[str, Any] | None]: ...
