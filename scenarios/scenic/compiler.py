"""Compiles a Scenic program on our world models, whichever simulator it names."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import scenic
from scenic.core import external_params
from scenic.core.distributions import DiscreteRange, Options, Range
from scenic.core.errors import ScenicSyntaxError
from scenic.domains.driving.roads import Network
from scenic.syntax import veneer
from scenic.syntax.parser import parse_string
from scenic.syntax.translator import ScenicLoader

from falsifier.errors import FalsifierError, InputError
from falsifier.scenarios.scenic.internals import CompiledProgram, isolate_random_state, seed_generators
from falsifier.scenarios.scenic.maps import read_map
from falsifier.scenarios.scenic.patching import override_attributes

_MODEL_DIRECTORY, _SCENIC_DIRECTORY = Path(__file__).parent, Path(scenic.__file__).parent
_MODULES = {
    "scenic.domains.driving.model": _MODEL_DIRECTORY / "driving.scenic",
    "scenic.domains.driving.abstract_model": _SCENIC_DIRECTORY / "domains/driving/model.scenic",
    "scenic.simulators.newtonian.driving_model": _MODEL_DIRECTORY / "newtonian.scenic",
    "scenic.simulators.carla.model": _MODEL_DIRECTORY / "carla.scenic",
    "scenic.simulators.carla.actions": _MODEL_DIRECTORY / "carla_actions.py",
    "scenic.simulators.carla.behaviors": _SCENIC_DIRECTORY / "simulators/carla/behaviors.scenic",
    "scenic.simulators.carla.blueprints": _SCENIC_DIRECTORY / "simulators/carla/blueprints.py",
    "scenic.simulators.carla._blueprintData": _SCENIC_DIRECTORY / "simulators/carla/_blueprintData.py",
}
_PACKAGES = ("scenic.simulators.carla", "scenic.simulators.newtonian")  # left empty: the real ones import clients
_CLIENTS = ("carla", "lgsvl", "metadrive", "verifai", "xpc")
_SUPPORTED = "scenic.domains.driving.model, scenic.simulators.carla.model or scenic.simulators.newtonian.driving_model"
_CLASS_WITHOUT_NEW = re.compile(
    r"(?:^\s*|=\s*|\breturn\s+)(?=[A-Z]\w*\s+"
    r"(?:at|in|on|with|offset|ahead|behind|left|right|beyond|visible|not visible|facing|apparently|following)\b)"
)
_SCENIC_2_ADVICE = "this is Scenic 2 syntax. Scenic 3 needs `new` before each object, as in `ego = new Car at ...`."


def make_unsupported_error(what: str) -> InputError:
    return InputError(f"This Scenic program uses {what}, which is not supported.")


def compile_program(path: Path) -> CompiledProgram:
    try:
        with _install_world_models(), isolate_random_state():
            seed_generators(0)  # for a program that calls `random` itself
            compiled = CompiledProgram(path)
    except FalsifierError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(format_program_error(error, path)) from error
    scenario = compiled.scenario
    if not hasattr(scenario.workspace, "network"):
        raise InputError(f"Only driving programs are supported. {path.name} must have `model` {_SUPPORTED}.")
    if scenario.externalParams:
        raise make_unsupported_error("an external sampler of its own")
    if scenario.egoObject is not None or not compiled.creates_objects:  # else a sub-scenario may assign it
        check_ego(scenario.egoObject)
    return compiled


def check_ego(ego: Any) -> None:
    """Raise InputError unless `ego`, which is None if the program has assigned none, is a vehicle."""
    if not getattr(ego, "isVehicle", False):
        raise InputError(
            "A Scenic program needs a vehicle as its ego from the first step on, to carry the camera: `ego = new Car`."
        )


def format_program_error(error: BaseException, program: Path) -> str:
    """An error in a program, with the file and the line at fault."""
    file, line = program, None
    for frame in traceback.extract_tb(error.__traceback__):
        source = Path(frame.filename)
        if source.suffix == ".scenic" and not (
            source.is_relative_to(_SCENIC_DIRECTORY) or source.parent == _MODEL_DIRECTORY
        ):
            file, line = source, frame.lineno
    if isinstance(error, ScenicSyntaxError | SyntaxError) and getattr(error, "lineno", None):
        excerpt = f"\n    {error.text.strip()}" if error.text else ""
        cause = _SCENIC_2_ADVICE if _is_missing_new(error.filename, error.lineno) else error.msg
        return f"{error.filename}, line {error.lineno}: syntax error: {cause}{excerpt}"
    return f"{file}{f', line {line}' if line else ''}: {type(error).__name__}: {error}"


def _is_missing_new(filename: str | None, line_number: int | None) -> bool:
    """Return whether `new` before the class names on a line of a file removes the syntax error on that line."""
    if not (filename and line_number and Path(filename).is_file()):
        return False
    lines = Path(filename).read_text("utf-8-sig", "replace").splitlines(keepends=True)
    corrected = [_CLASS_WITHOUT_NEW.sub(r"\g<0>new ", line) for line in lines]
    if corrected[line_number - 1 : line_number] == lines[line_number - 1 : line_number]:
        return False
    try:
        parse_string("".join(corrected), "exec", filename=filename)
    except (ScenicSyntaxError, SyntaxError) as error:
        return (error.lineno or 0) > line_number
    return True


class _WorldModelFinder:
    """A meta path finder that resolves world models to ours, and rejects imports of other simulators."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name in _PACKAGES:
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        if name in _MODULES:
            file = _MODULES[name]
            loader = ScenicLoader(name, str(file)) if file.suffix == ".scenic" else None
            return importlib.util.spec_from_file_location(name, file, loader=loader)
        if _is_simulator_module(name):
            raise InputError(f"This Scenic program imports {name}, which is not supported. Use {_SUPPORTED}.")
        return None


def _is_simulator_module(name: str) -> bool:
    simulator = name.startswith("scenic.simulators.") and not name.startswith("scenic.simulators.utils")
    return simulator or name.partition(".")[0] in _CLIENTS


class _VerifaiParameter:
    @staticmethod
    def withPrior(dist: Any, buckets: Any = None) -> Any:
        return dist


# Their weights and buckets only tune VerifAI's cross-entropy sampler, which our search replaces.
_VERIFAI = {
    "VerifaiRange": lambda low, high, buckets=None, weights=None: Range(low, high),
    "VerifaiDiscreteRange": lambda low, high, weights=None: DiscreteRange(low, high),
    "VerifaiOptions": Options,
    "VerifaiParameter": _VerifaiParameter,
}


@contextmanager
def _install_world_models() -> Iterator[None]:
    """Install our world models within the block, and then restore Scenic for use with other simulators."""

    def pop_modules() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_simulator_module(name)}

    simulators = importlib.import_module("scenic.simulators")
    saved_modules, attributes = (
        pop_modules(),
        {name: vars(simulators).pop(name, None) for name in ("carla", "newtonian")},
    )
    try:
        with (
            override_attributes(sys, meta_path=[_WorldModelFinder, *sys.meta_path], dont_write_bytecode=True),
            override_attributes(Network, fromFile=read_map),
            override_attributes(veneer, **_VERIFAI),
            override_attributes(external_params, **_VERIFAI),
        ):
            yield
    finally:
        pop_modules()
        sys.modules.update(saved_modules)
        for name, module in attributes.items():
            vars(simulators).pop(name, None)
            if module:
                setattr(simulators, name, module)
