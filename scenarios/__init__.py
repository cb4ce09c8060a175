"""Worlds to test in: the built-in library, and users' scenario files."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.plugins import load_module

if TYPE_CHECKING:
    from falsifier.scenarios.scenario import Scenario

# Each name is a file of library/. The descriptions stand here so that `falsifier list` imports none of them.
LIBRARY = {
    "lead-brake": "The car ahead brakes hard (Euro NCAP CCRb).",
    "stopped-car": "A car stands in the lane (CCRs).",
    "slow-car": "A slow car drives ahead (CCRm).",
    "cut-in": "A slower vehicle changes into the lane (UN R157).",
    "cut-out": "The car ahead swerves out and reveals a stopped one (UN R157).",
    "pedestrian-crossing": "An adult crosses from either side (CPNA, CPFA).",
    "hidden-child": "A child steps out from behind parked cars (CPNCO).",
    "cyclist": "A cyclist crosses, or rides ahead (CBNA, CBLA).",
    "phantom-braking": "Nothing is in the way, and the car must not brake hard.",
    "lane-keeping": "A learned model steers along a curved road with worn markings.",
    "robot-approach": "A URDF robot steers to a target by a learned model, in PyBullet.",
}


def load(source: str) -> Scenario:
    """Load a scenario. A file is executed.

    Args:
        source: A name in `LIBRARY`, the path of a Scenic program, or that of a `.py` file that assigns `scenario`.

    Raises:
        InputError: The name is unknown, or the file is missing, fails to load or defines no scenario.
    """
    from falsifier.scenarios.scenario import Scenario

    if source.lower().endswith(".scenic"):
        return importlib.import_module("falsifier.scenarios.scenic").load_program(source)
    if source in LIBRARY:
        module = importlib.import_module(f"falsifier.scenarios.library.{source.replace('-', '_')}")
    elif source.endswith(".py"):
        module = load_module(source)
    else:
        raise make_unknown_name_error("scenario", source, LIBRARY)
    scenario = getattr(module, "scenario", None)
    if not isinstance(scenario, Scenario):
        raise InputError(f"{source} must assign a Scenario to the name `scenario`. `falsifier new` writes an example.")
    return scenario
