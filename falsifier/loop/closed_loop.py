"""The loop of a camera, a model and a controller in a 3D world, as a system that a search can call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from falsifier.core.chunking import DEVICE_PIXELS, HOST_PIXELS, AdaptiveChunker
from falsifier.core.protocols import Callback
from falsifier.core.rollout import MonitorCallback, concatenate_traces, run_rollout
from falsifier.core.system import System, Trace
from falsifier.loop.detections import concatenate_percepts
from falsifier.loop.policy import ModularPolicy
from falsifier.loop.protocols import (
    Controller,
    DeviceRenderer,
    Perception,
    PerceptionDiagnoser,
    Renderer,
    Simulation,
    StateReader,
    WorldEnvironment,
)
from falsifier.space import Scenes, Space
from falsifier.world.state import WorldState

if TYPE_CHECKING:
    from falsifier.monitors import Rulebook

Observer = Callable[[np.ndarray, WorldState, Any], None]

_MAX_CHUNK_SIZE = 65535  # frames in one CUDA launch


@dataclass(frozen=True)
class Job:
    """What perception and control are asked to do, and the parts that do it unless the user brings others."""

    task: str  # names the reference model: falsifier/perception/weights/TASK.safetensors
    outputs: int | None  # how many numbers its model regresses; None for a detector
    truth: Callable[[Renderer], StateReader]  # perception with no error
    controller: Controller
    careful: tuple[StateReader, Controller]  # a failure that this pair shares is unavoidable
    diagnoser: Callable[[Renderer, int], PerceptionDiagnoser]
    visible_truth: Callable[[Renderer], StateReader] | None = None  # as `truth`, of only what the frame shows
    tolerances: Sequence[Callable[[Any], Any]] = ()  # each adds to percepts an error that no real model beats


@dataclass(frozen=True)
class _WorldSensor:
    read_state: StateReader

    def capture_data(self, simulation: Simulation) -> Any:
        return self.read_state(simulation.state)


_ODOMETRY = {
    "speed": _WorldSensor(lambda state: state.ego.speed.copy()),
    "yaw_rate": _WorldSensor(lambda state: state.ego.yaw_rate.copy()),
}


@dataclass(frozen=True)
class _ObserverCallback(Callback[Simulation, dict[str, Any]]):
    observe: Observer
    first_row: int

    def handle_action(self, rows: np.ndarray, simulation: Simulation, memory: dict[str, Any]) -> None:
        self.observe(self.first_row + rows, simulation.state, memory["percepts"])

    def handle_end(self, rows: np.ndarray, simulation: Simulation, mask: np.ndarray) -> None:
        self.observe(self.first_row + rows[mask], simulation.state.take(mask), None)


@dataclass(frozen=True)
class ClosedLoop:
    """Runs a `ModularPolicy` in `world`, and derives the references for blame from `job`."""

    world: WorldEnvironment[Any]
    renderer: Renderer
    job: Job
    controller: Controller
    perception: Perception | None = None  # the model, which gets the frames and nothing else
    read_percepts: StateReader | None = None  # in place of frames and a model; with neither, `job.truth`
    check: Callable[[ClosedLoop, Space], None] | None = None
    rulebook: Rulebook | None = None  # to monitor online

    def __post_init__(self) -> None:
        # glibc returns freed memory to the system beyond twice the largest block that it has seen freed, so each step
        # would fault its frames and activations in again. Freeing one untouched block raises that threshold.
        np.empty(30 << 20, np.uint8)

    def __call__(self, scenes: Scenes, observe: Observer | None = None) -> Trace:
        """`observe(rows, state, percepts)` is called at each sample; the last of an episode has no percepts."""

        def run_chunk(rows: slice) -> Trace:
            return self._run_chunk(scenes.take(rows), observe and _ObserverCallback(observe, rows.start))

        return concatenate_traces(self._chunker.map_chunks(run_chunk, scenes.count))

    def compute_percepts(self, state: WorldState) -> Any:
        """Return the percepts of states that need not follow each other: a stateful model is reset before each."""
        return self._perceive_chunks(lambda rows: self._read_camera(state.select_chunk(rows)), state.count)

    def perceive_frames(self, frames: np.ndarray) -> Any:
        """As `compute_percepts`, for frames that are rendered already."""
        return self._perceive_chunks(frames.__getitem__, len(frames))

    def _perceive_chunks(self, read_chunk: Callable[[slice], Any], count: int) -> Any:
        def perceive_chunk(rows: slice) -> Any:
            self._policy.reset_model()
            return self._policy.run_model(read_chunk(rows))

        chunks = self._chunker.map_chunks(perceive_chunk, count)
        return chunks[0] if len(chunks) == 1 else concatenate_percepts(chunks)

    def _run_chunk(self, scenes: Scenes, callback: _ObserverCallback | None) -> Trace:
        callbacks: list[Callback[Any, Any]] = [callback] if callback else []
        callbacks += [MonitorCallback(self.rulebook, scenes.count)] if self.rulebook else []
        sensors = {"camera": _WorldSensor(self._read_camera)} | _ODOMETRY
        return run_rollout(self.world, sensors, self._policy, scenes, callbacks)

    @cached_property
    def _policy(self) -> ModularPolicy:
        return ModularPolicy(self.perception, self.controller, self.renderer.camera, self.world.step_seconds)

    @property
    def _is_on_device(self) -> bool:
        """Frames that are drawn on a GPU stay there if the model has `takes_tensors` set."""
        return isinstance(self.renderer, DeviceRenderer) and getattr(self.perception, "takes_tensors", False)

    @cached_property
    def _read_camera(self) -> StateReader:
        if self.perception is None:
            return self.read_percepts or self.job.truth(self.renderer)
        renderer: Any = self.renderer
        return renderer.render_tensor if self._is_on_device else renderer.render

    @cached_property
    def _chunker(self) -> AdaptiveChunker:
        """Bounds the memory that frames take. A stateful model gets one episode at a time."""
        if self.perception is None:
            return AdaptiveChunker(1 << 30, can_shrink=False)
        camera, pixel_count = self.renderer.camera, DEVICE_PIXELS if self._is_on_device else HOST_PIXELS
        limit = 1 if hasattr(self.perception, "reset") else _MAX_CHUNK_SIZE
        return AdaptiveChunker(min(max(pixel_count // (camera.width * camera.height), 1), limit))

    @property
    def signal_units(self) -> Mapping[str, str]:
        return self.world.signal_units

    @property
    def preferred_batch_size(self) -> int:
        return getattr(self.perception, "preferred_batch_size", 1) if self._is_on_device else 1

    @property
    def is_exact(self) -> bool:
        return self.perception is None and self.read_percepts is None

    @property
    def default_blame(self) -> str:
        return "any" if self.is_exact or self.controller is not self.job.controller else "perception"

    def watching(self, rulebook: Rulebook) -> ClosedLoop:
        world, can_monitor = self.world.attach_spec(rulebook)
        return replace(self, world=world, rulebook=rulebook if can_monitor else None)

    def replace_perception(self, read_percepts: StateReader | None = None) -> ClosedLoop:
        """Return this loop with `read_percepts` in place of its model; by default, with exact percepts."""
        return replace(self, perception=None, read_percepts=read_percepts, check=None)

    def references(self) -> dict[str, ClosedLoop]:
        read_percepts, controller = self.job.careful
        careful = replace(
            self.replace_perception(read_percepts), world=self.world.take_control(), controller=controller
        )
        return ({} if self.is_exact else {"perception": self.replace_perception()}) | {"controller": careful}

    def get_perception_limits(self) -> list[tuple[str, ClosedLoop]]:
        """Return the references after the exact one, in the order of the table in docs/scenarios.md."""
        if self.is_exact:
            return []
        read_visible = (self.job.visible_truth or self.job.truth)(self.renderer)

        def add_error(tolerance: Callable[[Any], Any]) -> StateReader:
            return lambda state: tolerance(read_visible(state))

        readers = [("sensor", read_visible)] if self.job.visible_truth else []
        readers += [("controller", add_error(tolerance)) for tolerance in self.job.tolerances]
        return [(blame, self.replace_perception(reader)) for blame, reader in readers]

    def diagnosing(self) -> System:
        def diagnose_chunk(scenes: Scenes) -> Trace:
            diagnoser = self.job.diagnoser(self.renderer, scenes.count)
            trace = self._run_chunk(scenes, _ObserverCallback(diagnoser.record_step, 0))
            return {**trace, "diagnosis": diagnoser.build_diagnoses(trace)}

        def diagnose_scenes(scenes: Scenes) -> Trace:
            return concatenate_traces(
                self._chunker.map_chunks(lambda rows: diagnose_chunk(scenes.take(rows)), scenes.count)
            )

        return self if self.is_exact else diagnose_scenes

    @property
    def has_preflight(self) -> bool:
        return self.check is not None

    def preflight(self, space: Space) -> None:
        if self.check:
            self.check(self, space)

    def compile_kernels(self, scenes: Scenes) -> None:
        state = self.world.start(scenes).state
        self.renderer.render(state)
        self.renderer.render_labels(state)
