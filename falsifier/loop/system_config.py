"""The parts of a closed loop that a user can swap."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from falsifier.errors import InputError


@dataclass(frozen=True)
class Rig:
    """What is under test, and what it is tested on. Each field is the command-line option of the same name."""

    # None or "reference" for the reference model, "truth", "module:name", "file.py:name", a model file, "hf:NAME",
    # "torchvision:NAME"; from Python, also the callable itself.
    detector: Any = None
    detector_options: Mapping[str, str] = field(default_factory=dict)  # --detector-option NAME=VALUE
    controller: Any = None  # None for the reference controller, "module:name", "file.py:name", or the callable
    physics: str | None = None  # None for the scenario's own
    renderer: str | None = None
    device: str = "auto"
    camera: Mapping[str, str] = field(default_factory=dict)  # --camera NAME=VALUE, such as size=640x360 or fov=90


def parse_key_value_options(option: str, entries: list[str] | None) -> dict[str, str]:
    """The values of a repeated NAME=VALUE option.

    >>> parse_key_value_options("--set", ["fog=0:0.3", "paint=white"])
    {'fog': '0:0.3', 'paint': 'white'}
    """
    parsed: dict[str, str] = {}
    for entry in entries or ():
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not name or not equals:
            raise InputError(f"{option} takes NAME=VALUE, not {entry!r}.")
        if name in parsed:
            raise InputError(f"{option} names {name!r} twice.")
        parsed[name] = value
    return parsed


def parse_rig_options(
    detector: str | None = None,
    detector_options: list[str] | None = None,
    controller: str | None = None,
    physics: str | None = None,
    renderer: str | None = None,
    device: str | None = None,
    camera: list[str] | None = None,
) -> dict[str, Any]:
    """The fields of a `Rig` that were given on the command line: `Rig(**parse_rig_options(...))`."""
    parts = {
        "detector": detector,
        "detector_options": parse_key_value_options("--detector-option", detector_options) or None,
        "controller": controller,
        "physics": physics,
        "renderer": renderer,
        "device": device,
        "camera": parse_key_value_options("--camera", camera) or None,
    }
    for part, value in parts.items():
        if value == "":  # most likely a shell variable that was not set
            raise InputError(f"--{part} is empty.")
    return {part: value for part, value in parts.items() if value is not None}
