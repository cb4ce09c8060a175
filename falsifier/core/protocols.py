"""The parts of a closed loop. Each works on a whole batch of B episodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from falsifier.core.array_trees import ArrayTree

if TYPE_CHECKING:
    from falsifier.monitors import Rulebook
    from falsifier.space import Scenes


@dataclass(frozen=True)
class EpisodeStatus:
    """Which episodes are over. Shapes are (B,). A rejected or failed episode is `terminated` too."""

    terminated: np.ndarray  # it cannot go on
    truncated: np.ndarray | bool = False  # it could go on, but nothing more is expected to happen
    rejected: np.ndarray | None = None  # its scene turned out not to be admissible
    error: np.ndarray | None = None  # None, or the text of what it raised


class Environment[State, Action](Protocol):
    """What is simulated. A class that inherits from this protocol gets its last three methods."""

    if TYPE_CHECKING:  # at run time, inherited properties would block fields of these names

        @property
        def step_seconds(self) -> float: ...

        @property
        def max_step_count(self) -> int: ...

    def reset(self, scenes: Scenes) -> State: ...

    def step(self, state: State, action: Action) -> State: ...

    def compute_signals(self, state: State) -> Mapping[str, np.ndarray]:
        """Return the present value, shape (B,), of each signal that a spec can read."""

    def get_status(self, state: State) -> EpisodeStatus: ...

    def select_episodes(self, state: State, mask: np.ndarray) -> State:
        """Return the state of the episodes under `mask`, which go on."""

    def end_episodes(self, state: State, mask: np.ndarray) -> Mapping[str, np.ndarray]:
        """End the episodes under `mask`, and return their signals that are known only now, a row for each."""
        return {}

    def attach_spec(self, rulebook: Rulebook) -> tuple[Self, bool]:
        """Return the environment that serves `rulebook`, and whether that can be monitored as an episode runs."""
        return self, True

    def close(self, state: State) -> None:
        """Release what `reset` acquired."""
        return


class Sensor[State](Protocol):
    def capture_data(self, state: State) -> ArrayTree: ...


class Policy[Memory, Action](Protocol):
    """The system under test. Its memory is an array tree."""

    def create_memory(self, seeds: np.ndarray) -> Memory: ...

    def compute_action(self, inputs: Mapping[str, ArrayTree], memory: Memory) -> tuple[Action, Memory]:
        """`inputs` has each sensor's data under its name, and `time` in seconds."""


class Callback[State, Memory](Protocol):
    """Follows a rollout. `rows` are the indices of the running episodes. Subclasses override what they need."""

    def should_stop(self, rows: np.ndarray, time: float, signals: Mapping[str, np.ndarray]) -> np.ndarray | bool:
        """Return a mask of the episodes to end at this sample."""
        return False

    def handle_action(self, rows: np.ndarray, state: State, memory: Memory) -> None:
        """Receive the state on which the policy has acted, and its memory after that."""
        return

    def handle_end(self, rows: np.ndarray, state: State, mask: np.ndarray) -> None:
        """Receive the last state of the episodes under `mask`."""
        return
