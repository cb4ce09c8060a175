"""The arguments and options that commands share, so that each means the same everywhere."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from falsifier.loop.system_config import parse_key_value_options as parse_key_value_options
from falsifier.loop.system_config import parse_rig_options as parse_rig_options

Scenario = Annotated[str, Argument(metavar="SCENARIO", help="A name from `falsifier list`, or a scenario file.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
Id = Annotated[int, Argument(metavar="ID", help="A counterexample's id, as `falsifier show` lists it.")]
Ids = Annotated[list[int] | None, Option("--id", metavar="ID", help="Only this counterexample. Repeatable.")]

Set = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="NAME=VALUE", help="Fix a factor, or narrow it with NAME=LOW:HIGH or NAME=A,B. Repeatable."
    ),
]
Spec = Annotated[
    str | None, Option("--spec", metavar="SPEC", help="A formula or a file of them, in place of the scenario's.")
]
Seed = Annotated[int, Option("--seed", metavar="N", help="The same seed gives the same result.")]
Detector = Annotated[
    str | None,
    Option(
        "--detector",
        metavar="MODEL",
        help="reference, truth, module:name, file.py:name, a model file, hf:NAME or torchvision:NAME.",
    ),
]
DetectorOptions = Annotated[
    list[str] | None, Option("--detector-option", metavar="NAME=VALUE", help="How to read the model. Repeatable.")
]
Controller = Annotated[str | None, Option("--controller", metavar="CODE", help="module:name or file.py:name.")]
Physics = Annotated[str | None, Option("--physics", metavar="NAME", help="Other physics, such as bullet.")]
Renderer = Annotated[str | None, Option("--renderer", metavar="NAME", help="Another renderer, such as bullet.")]
Device = Annotated[str | None, Option("--device", metavar="NAME", help="auto (the default), cpu, cuda or mps.")]
Camera = Annotated[
    list[str] | None, Option("--camera", metavar="NAME=VALUE", help="Such as size=640x360 or fov=90. Repeatable.")
]
Workers = Annotated[
    int | None, Option("--workers", metavar="N", help="Play episodes in N processes. 1 keeps them in this one.")
]
Ray = Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Play on a Ray cluster: local, auto or HOST:PORT.")]
Timeout = Annotated[
    float | None, Option("--timeout", metavar="SECONDS", help="An episode that takes longer is an error.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value; all else goes to standard error.")]

RigParts = dict[str, Any]
_RIG = {
    "detector": Detector,
    "detector_options": DetectorOptions,
    "controller": Controller,
    "physics": Physics,
    "renderer": Renderer,
    "device": Device,
    "camera": Camera,
}


def add_rig_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `rig` by the rig options. `rig` receives the options that were specified."""

    @wraps(command)
    def invoke_command(**arguments: Any) -> None:
        command(rig=parse_rig_options(**{name: arguments.pop(name) for name in _RIG}), **arguments)

    parameters, keyword = [], inspect.Parameter.KEYWORD_ONLY
    for each in inspect.signature(command, eval_str=True).parameters.values():
        shared = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in _RIG.items()]
        parameters += shared if each.name == "rig" else [each]
    vars(invoke_command)["__signature__"] = inspect.Signature(parameters)
    invoke_command.__annotations__ = {each.name: each.annotation for each in parameters}
    return invoke_command


def to_arguments(parts: dict[str, Any]) -> list[str]:
    """The options that give these parts of a rig, or these settings under the key `set`.

    >>> to_arguments({"physics": "bullet", "set": {"fog": 0.5}})
    ['--physics', 'bullet', '--set', 'fog=0.5']
    """
    arguments = []
    for part, setting in parts.items():
        option = "--detector-option" if part == "detector_options" else f"--{part}"
        for value in [f"{name}={each}" for name, each in setting.items()] if isinstance(setting, dict) else [setting]:
            arguments += [option, str(value)]
    return arguments
