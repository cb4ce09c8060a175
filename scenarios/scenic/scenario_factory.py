"""Makes a scenario of a Scenic program."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from pathlib import Path

import numpy as np

from falsifier.errors import InputError
from falsifier.loop.camera import Camera
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.loop.protocols import Command, DelegatedCommand, Observation
from falsifier.loop.system_config import Rig
from falsifier.scenarios.driving.environment import MAX_SECONDS, check_seconds
from falsifier.scenarios.driving.scenario_factory import BRAKING, PHYSICS, create_renderer
from falsifier.scenarios.loop_factory import build_closed_loop, resolve_component
from falsifier.scenarios.scenario import Scenario
from falsifier.scenarios.scenic.environment import ScenicEnvironment
from falsifier.scenarios.scenic.episode import DEFAULT_SECONDS, count_steps, override_ego_behaviours
from falsifier.scenarios.scenic.space import ScenicProgram

OWN_BEHAVIOUR = "scenic"
"""As a `--controller`, this leaves the ego to its Scenic behaviour."""


def build_scenario(path: Path) -> Scenario:
    program = ScenicProgram(path)
    override_ego_behaviours(program.compiled)
    timestep = program.compiled.scenario.params.get("timestep", 0.1)
    if not isinstance(timestep, Real) or not 0.01 <= float(timestep) <= 0.5:
        raise InputError(f"`param timestep` must be one number from 0.01 to 0.5 s, not {timestep!r}.")
    step_seconds = float(timestep)
    seconds = program.compiled.get_time_limit(step_seconds)
    if seconds is None:  # the timers of a compose block are known only as it runs, so each episode applies the default
        seconds = MAX_SECONDS if program.compiled.creates_objects else DEFAULT_SECONDS
    check_seconds(seconds, 0)
    steps = count_steps(seconds, step_seconds)

    def build_loop(rig: Rig) -> ClosedLoop:
        keeps = isinstance(rig.controller, str) and rig.controller == OWN_BEHAVIOUR
        world = ScenicEnvironment(
            program, step_seconds, steps, resolve_component("physics", rig.physics, PHYSICS), keeps
        )
        loop = build_closed_loop(
            world, create_renderer(rig, Camera()), BRAKING, replace(rig, controller=None) if keeps else rig
        )
        return replace(loop, controller=_delegate_control) if keeps else loop

    return Scenario(program.space, "always (gap > 0)", build_loop)


def _delegate_control(observation: Observation) -> Command:
    """Leave the ego to its behaviour, and add no command to that."""
    return DelegatedCommand(np.zeros(len(observation.speed)), np.zeros(len(observation.speed)), observation)
