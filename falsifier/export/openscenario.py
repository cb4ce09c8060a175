"""A run's driving counterexamples as OpenSCENARIO, each with its OpenDRIVE road."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import indent, tostring

import numpy as np

from falsifier.analysis.selection import select_by_ids
from falsifier.errors import InputError, format_install_hint
from falsifier.files import check_paths_absent, write_atomically
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.loop.recording import record_episodes
from falsifier.run_config import rebuild_subject
from falsifier.runs import Result
from falsifier.runs.evaluator import wrap_startup_errors
from falsifier.scenarios.driving.dynamics import EGO_HEIGHT, EGO_LENGTH, EGO_WIDTH
from falsifier.scenarios.driving.environment import DrivingEnvironment, build_initial_state
from falsifier.world.trajectories import extract_trajectories

_BATCH_SIZE = 128


def export_openscenario(result: Result, out: str | Path, *, ids: Sequence[int] = (), **rig: Any) -> list[Path]:
    """Replay driving counterexamples, and write each as an OpenSCENARIO file with its OpenDRIVE road.

    Args:
        result: A run of a built-in driving scenario, or of one made with `driving()`.
        out: The output directory. It gets `counterexample-ID.xosc` and `counterexample-ID.xodr`.
        ids: The counterexamples to export; by default all.
        **rig: Overrides fields of the `Rig`.

    Returns:
        The paths of the written files.

    Raises:
        InputError: scenariogeneration is missing, the scenario is unsupported, an id is unknown, or a file exists.
    """
    if not find_spec("scenariogeneration"):
        raise InputError(f"OpenSCENARIO needs scenariogeneration. {format_install_hint('openscenario')}")
    from falsifier.export.opendrive import build_road_network
    from falsifier.export.storyboard import build_scenario

    failures = select_by_ids(result, ids) if ids else list(result.counterexamples)
    paths = {
        c.id: [Path(out).expanduser() / f"counterexample-{c.id}.{end}" for end in ("xosc", "xodr")] for c in failures
    }
    files = [path for pair in paths.values() for path in pair]
    check_paths_absent(*files)
    subject = result.subject if result.subject and not rig else rebuild_subject(result, **rig)
    if not isinstance(subject.system, ClosedLoop) or not isinstance(subject.system.world, DrivingEnvironment):
        raise InputError("Only the built-in driving scenarios, and those made with driving(), export as OpenSCENARIO.")
    world, ego_size = subject.system.world, (EGO_LENGTH, EGO_WIDTH, EGO_HEIGHT)
    time = np.arange(world.max_step_count + 1) * world.step_seconds
    for start in range(0, len(failures), _BATCH_SIZE):
        batch = failures[start : start + _BATCH_SIZE]
        scenes = subject.space.scenes([failure.scene for failure in batch], [failure.seed for failure in batch])
        with wrap_startup_errors():
            recording = record_episodes(subject.system.watching(subject.rulebook), scenes)
        # Actors follow their scripts up to the time limit, so that an ego that outlasts the recorded one meets them.
        first, scripts = build_initial_state(world.stage(scenes), scenes, world.seconds)
        scripted = [scripts.compute_bodies(now, first.road) for now in time]
        failed = subject.rulebook.check(recording.trace).failed
        for row, failure in enumerate(batch):
            if not failed[row].any():
                warnings.warn(
                    f"Counterexample {failure.id} no longer fails, and is exported as it went now.", stacklevel=2
                )
            states = [instant.state for instant in recording.get_episode(row)]
            extended = [replace(states[0], actors=actors.take(slice(row, row + 1))) for actors in scripted]
            trajectories = extract_trajectories(states, ego_size)[:1] + extract_trajectories(extended, ego_size)[1:]
            # The road is also long enough for an ego that keeps its top speed until the time limit.
            reach = trajectories[0].x[0] + trajectories[0].speed.max() * world.seconds
            x, y = (
                np.concatenate([[reach], *(t.x for t in trajectories)]),
                np.concatenate([[0], *(t.y for t in trajectories)]),
            )
            scene = json.dumps(failure.scene, ensure_ascii=False)
            description = f"Counterexample {failure.id} of {result.plan.spec}; seed {failure.seed}; {scene}"
            scenario_path, road = paths[failure.id]
            _write_xml(road, build_road_network(states[0].road, x, y))
            _write_xml(scenario_path, build_scenario(description, states[0], time, trajectories, road.name))
    return files


def _write_xml(path: Path, document: Any) -> None:
    root = document.get_element()
    indent(root)
    write_atomically(path, tostring(root, encoding="utf-8", xml_declaration=True))
