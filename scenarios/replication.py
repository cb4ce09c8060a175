"""Decides whether a setup can be replicated to worker processes by default."""

import re
from pathlib import Path

from falsifier.core.devices import Device
from falsifier.loop.system_config import Rig
from falsifier.models.source import ModelSource

_SIDE_EFFECT = re.compile(r"\b(open|print|global|exec|eval|__import__)\b")
_IMPORT = re.compile(r"^[ \t]*(?:(?:from|model)[ \t]+([\w.]+)|import[ \t]+(.+))", re.MULTILINE)
_PURE_PACKAGES = {"math", "numpy", "random", "scenic", "shapely", "falsifier"}


def is_safe_to_replicate(rig: Rig) -> bool:
    """Return whether `rig` has no user code, and no model other than a reference network on the CPU."""
    if rig.controller is not None and not (isinstance(rig.controller, str) and rig.controller == "scenic"):
        return False
    source, device = ModelSource.from_value(rig.detector), Device(rig.device)
    if source.kind == "truth":
        return device.name in ("auto", "cpu")
    return source.is_reference_network and device.to_torch().type == "cpu"


def is_self_contained(program: Path) -> bool:
    """Return whether a Scenic program has no apparent side effects. The check is textual and conservative."""
    text = re.sub(r"^[ \t]*#.*", "", program.expanduser().read_text("utf-8-sig", "replace"), flags=re.MULTILINE)
    imported = (name for match in _IMPORT.findall(text) for name in "".join(match).partition("#")[0].split(","))
    return not _SIDE_EFFECT.search(text) and all(
        re.split(r"\W", name.strip())[0] in _PURE_PACKAGES for name in imported
    )
