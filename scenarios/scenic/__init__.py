"""Users' Scenic programs as scenarios. docs/scenic.md is the manual.

compiler.py loads a program on our world models (driving.scenic, carla.scenic), choices.py and space.py convert its
random choices into factors, and episode.py and environment.py simulate its scenes in lockstep. internals.py and
subscenarios.py hold every use of Scenic's private names.
"""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from falsifier.errors import InputError
from falsifier.scenarios.scenic.patching import override_attributes

if TYPE_CHECKING:
    from falsifier.scenarios.scenario import Scenario


def load_program(source: str) -> Scenario:
    """Compile, and thereby execute, the Scenic program at the path `source`, and return its scenario.

    Raises:
        InputError: The file or Scenic is missing, or the program is invalid or unsupported.
    """
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {source}.")
    try:
        # Scenic installs its own exception hook, and warns if the host program already has one.
        with override_attributes(sys, excepthook=sys.__excepthook__):
            importlib.import_module("scenic")
    except ImportError as error:
        if ".so" in str(error):
            raise InputError(
                f"Scenic needs a system library that is missing ({error}). On Debian or Ubuntu, run: "
                "apt-get install libgl1 libglib2.0-0"
            ) from None
        if sys.version_info >= (3, 15):
            raise InputError(
                "Scenic is not installed on Python 3.15 or later, because its dependencies python-fcl and scikit-image "
                f"have no build for it. To run {path.name}, install falsifier with Python 3.14."
            ) from None
        raise InputError(f"Scenic programs need Scenic ({error}). Run: pip install scenic==3.1.1") from None

    from falsifier.scenarios.scenic.scenario_factory import build_scenario

    return build_scenario(path.resolve())
