"""The policy of a perception model and a controller."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.core.array_trees import Batch, has_rows
from falsifier.errors import InputError, make_unknown_name_error
from falsifier.loop.camera import Camera
from falsifier.loop.protocols import Command, Controller, DelegatedCommand, Observation, Perception


@dataclass(frozen=True)
class ModularPolicy:
    """Passes the input `camera` through `perception`, if any, to `controller`. It also reads `speed` and `yaw_rate`.

    Its memory has the controller's own under `controller`, and the last `percepts`. A stateful model is reset when
    that is created, so it must get one episode at a time.
    """

    perception: Perception | None
    controller: Controller
    camera: Camera
    step_seconds: float

    def reset_model(self) -> None:
        if reset := getattr(self.perception, "reset", None):
            reset()

    def run_model(self, data: Any) -> Any:
        return data if self.perception is None else self.perception(data)

    def create_memory(self, seeds: np.ndarray) -> dict[str, Any]:
        self.reset_model()
        return {"controller": {}}

    def compute_action(self, inputs: Mapping[str, Any], memory: dict[str, Any]) -> tuple[Command, dict[str, Any]]:
        percepts = self.run_model(inputs["camera"])
        odometry, state, count = (inputs["speed"], inputs["yaw_rate"]), memory["controller"], len(inputs["speed"])
        output = self.controller(
            Observation(inputs["time"], self.step_seconds, self.camera, percepts, *odometry, state)
        )
        for name, value in state.items():
            if not has_rows(value, count):
                raise InputError(f"The controller's memory[{name!r}] must be an array with one row an episode.")
            state[name] = value if isinstance(value, Batch) or hasattr(value, "ndim") else np.asarray(value)
        return _validate_command(output, count), {"controller": state, "percepts": percepts}


def _validate_command(output: Any, count: int) -> Command:
    if isinstance(output, DelegatedCommand):
        return output
    parts = vars(output) if isinstance(output, Command) else output
    if not isinstance(parts, Mapping):
        kind = type(output).__name__
        raise InputError(f'A controller returns {{"acceleration": ..., "steering": ...}}, not a {kind}.')
    values = {"acceleration": np.zeros(count), "steering": np.zeros(count)}
    for name, value in parts.items():
        if name not in values:
            raise make_unknown_name_error("controller output", name, values)
        if np.shape(value) not in ((), (count,)):
            raise InputError(f"The controller's {name} must have shape {(count,)}, and has shape {np.shape(value)}.")
        values[name][:] = value
        if not np.isfinite(values[name]).all():
            raise FloatingPointError(f"The controller's {name} is not a finite number.")
    return Command(**values)
