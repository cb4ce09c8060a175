"""Builds a closed loop from an environment, a job and a `Rig`."""

from collections.abc import Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from falsifier.core.devices import Device
from falsifier.errors import InputError, make_unknown_name_error
from falsifier.loop.closed_loop import ClosedLoop, Job
from falsifier.loop.per_episode import as_controller
from falsifier.loop.protocols import Controller, Renderer, WorldEnvironment
from falsifier.loop.system_config import Rig
from falsifier.models.source import ModelSource
from falsifier.plugins import load_object
from falsifier.scenarios.preflight import check_model


def build_closed_loop(world: WorldEnvironment[Any], renderer: Renderer, job: Job, rig: Rig) -> ClosedLoop:
    controller = _load_controller(rig.controller, job)
    if (source := ModelSource.from_value(rig.detector)).kind == "truth":
        if rig.detector_options:
            raise InputError("--detector truth takes no --detector-option.")
        if not (device := Device(rig.device)).is_auto:
            device.to_torch()  # raises if it is not available
        return ClosedLoop(world, renderer, job, controller)

    from falsifier.models.loader import load_perception

    perception = load_perception(source, job.task, job.outputs, rig.device, rig.detector_options)
    check = None if source.kind == "reference" else partial(check_model, perception)
    return ClosedLoop(world, renderer, job, controller, perception, check=check)


def resolve_component(kind: str, name: str | None, parts: Mapping[str, str]) -> Any:
    """Import the component `name`, by default the first, of `parts`, whose values are `module:name` strings."""
    if name is not None and name not in parts:
        raise make_unknown_name_error(kind, name, parts)
    return resolve_name(parts[name or next(iter(parts))])


def _load_controller(source: Any, job: Job) -> Controller:
    if source is None:
        return job.controller
    controller = load_object(source) if isinstance(source, str) else source
    if not callable(controller):
        raise InputError(f"The controller {source} is neither a function nor a class.")
    return as_controller(controller)
