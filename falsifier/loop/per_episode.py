"""Adapts a single-episode controller to batches, and detects one that lacks `@per_episode`."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np

from falsifier.core.array_trees import has_rows
from falsifier.errors import InputError
from falsifier.loop.detections import Detections
from falsifier.loop.protocols import Command, Controller, Observation


def per_episode(controller: Callable[..., Any]) -> Controller:
    """Convert a controller of one episode into a controller of batches.

    Args:
        controller: A function of an `Observation`, or a class of which each episode gets a callable instance. The
            observation has scalar `speed` (m/s) and `yaw_rate` (rad/s), a per-episode `memory` that can hold any
            value, and percepts with no batch axis and no empty slots.

    Returns:
        A controller that returns `acceleration` (m/s^2) and `steering` (rad), shape (B,). It raises InputError if
        `controller` does not return a mapping of scalars.

    >>> @per_episode
    ... def cautious(observation):
    ...     return {"acceleration": -6.0 if len(observation.percepts.boxes) else 0.0}
    """

    @wraps(controller, updated=())
    def control_batch(observation: Observation) -> dict[str, np.ndarray]:
        count = len(observation.speed)
        if "episodes" not in observation.memory:
            instances: list[tuple[Any, dict[str, Any]]] = [(_create_instance(controller), {}) for _ in range(count)]
            observation.memory["episodes"] = np.fromiter(instances, object, count)
        commands: dict[str, np.ndarray] = {}
        for row, (instance, memory) in enumerate(observation.memory["episodes"]):
            output = instance(_select_observation(observation, row, memory))
            if (command := _parse_scalar_command(output)) is None:
                raise InputError(
                    'A controller for one episode returns {"acceleration": NUMBER, "steering": NUMBER}, '
                    f"not {output!r}."
                )
            for name, value in command.items():
                commands.setdefault(name, np.zeros(count))[row] = value
        return commands

    return control_batch


def as_controller(controller: Callable[..., Any]) -> Controller:
    """Return a user's class or function as a controller of batches. Its `reset()`, if any, runs before each batch.

    A single-episode function can be silently wrong on a batch, where `len(observation.percepts.boxes)` counts episodes.
    If it raises on a batch or returns scalars, it is called on single episodes, and rejected if the result differs.
    """
    if isinstance(controller, type):
        return per_episode(controller)
    reset = getattr(controller, "reset", None)

    @wraps(controller, updated=())
    def call_and_validate(observation: Observation) -> Any:
        count = len(observation.speed)
        if callable(reset) and observation.time == 0:
            reset()
        try:
            output = controller(observation)
        except (ValueError, TypeError, IndexError) as error:
            if not isinstance(error, InputError) and all(_run_single_episodes(controller, observation, range(count))):
                raise _make_unbatched_error(f"works on one episode, but on a batch raises {error!r}") from error
            raise
        for name, value in observation.memory.items():
            if not has_rows(value, count):
                raise _make_unbatched_error(f"keeps memory[{name!r}], which is not an array with one row an episode")
        if not observation.memory and (shared := _parse_scalar_command(output)):
            percepts = observation.percepts
            sort_keys = percepts.valid.sum(1) if isinstance(percepts, Detections) else observation.speed
            commands = _run_single_episodes(controller, observation, {int(sort_keys.argmin()), int(sort_keys.argmax())})
            if any(command and command != shared for command in commands) and np.isfinite(list(shared.values())).all():
                raise _make_unbatched_error("gives one answer for a whole batch, and another for an episode of it")
        return output

    return call_and_validate


def _make_unbatched_error(symptom: str) -> InputError:
    return InputError(
        f"The controller {symptom}. A function is given a batch of episodes at once. If it is written for one episode, "
        "mark it: put `from falsifier import per_episode` in its file, and `@per_episode` above it."
    )


def _run_single_episodes(controller: Callable[..., Any], observation: Observation, rows: Iterable[int]) -> list[Any]:
    """Return the command for each of `rows`, run singly on a copy of its memory; None where the call fails."""
    commands, count = [], len(observation.speed)
    for row in rows:
        memory = {
            name: value[row] if isinstance(value, np.ndarray) and has_rows(value, count) else value
            for name, value in observation.memory.items()
        }
        try:
            commands.append(
                _parse_scalar_command(controller(copy.deepcopy(_select_observation(observation, row, memory))))
            )
        except Exception:  # expected of a batched function
            commands.append(None)
    return commands


def _parse_scalar_command(output: Any) -> Mapping[str, Any] | None:
    """Return the controller's output as a mapping if all of its values are scalars, else None."""
    parts = vars(output) if isinstance(output, Command) else output
    is_single = isinstance(parts, Mapping) and all(
        np.ndim(value) == 0 and value is not None for value in parts.values()
    )
    return parts if is_single else None


def _create_instance(controller: Callable[..., Any]) -> Callable[[Observation], Any]:
    """Return an episode's own controller. An object with `reset()` keeps state, so each episode gets a reset copy."""
    instance: Any = controller() if isinstance(controller, type) else controller
    if instance is controller and callable(getattr(instance, "reset", None)):
        instance = copy.deepcopy(instance)
        instance.reset()
    if not callable(instance):
        raise InputError(f"The controller class {type(instance).__name__} needs a method __call__(self, observation).")
    return instance


def _select_observation(observation: Observation, row: int, memory: dict[str, Any]) -> Observation:
    percepts = observation.percepts
    if isinstance(percepts, Detections):
        percepts = Detections(*(values[row, percepts.valid[row]] for values in vars(percepts).values()))
    else:
        percepts = percepts[row]
    speed, yaw_rate = observation.speed[row], observation.yaw_rate[row]
    return replace(observation, percepts=percepts, speed=speed, yaw_rate=yaw_rate, memory=memory)
