"""Fingerprints of the parts of a setup, used to detect changes between processes and resumed runs."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from falsifier.dependencies import find_named_files
from falsifier.plugins import find_module_file

_DEPENDENCY = "dependency "  # before a file's name, as a key among the parts


def compute_fingerprint(description: Any) -> str:
    """Return a part as text, with each file or module that it names replaced by its name and content digest.

    >>> compute_fingerprint({"size": "640x360", "fov": "90"})
    'fov=90 size=640x360'
    """
    if isinstance(description, Mapping):
        return " ".join(f"{name}={compute_fingerprint(value)}" for name, value in sorted(description.items()))
    source, _, name = str(description).rpartition(":")
    file = source and find_module_file(source)
    return ":".join(map(_append_digest, (file, name) if file else str(description).split(":")))


def digest_dependencies(paths: Iterable[Path]) -> dict[str, str]:
    """Return the parts for the files that a setup's code has read: the digests of the files of each name."""
    digests: dict[str, list[str]] = {}
    for path in paths:
        status = path.stat()
        digests.setdefault(_DEPENDENCY + path.name, []).append(_hash_file(path, status.st_size, status.st_mtime_ns))
    return {key: " ".join(sorted(values)) for key, values in sorted(digests.items())}


def digest_search_files(search: str | None) -> dict[str, str]:
    """Return the parts for a user's strategy, which is loaded only after a run has been planned."""
    source = (search or "").rpartition(":")[0]
    is_file = source.endswith(".py")
    path = Path(source if is_file else source.replace(".", "/") + ".py").expanduser()
    return digest_dependencies(find_named_files(path, path.parent if is_file else Path.cwd()))


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each part that differs.

    Files that only one side lists are no change: an older release recorded none, and a module that the calling program
    had imported is not seen to read any. A file that changes or is replaced leaves each side with one of its own.
    """

    def list_files(parts: Mapping[str, str]) -> set[tuple[str, str]]:
        return {(key, each) for key in parts if key.startswith(_DEPENDENCY) for each in parts[key].split()}

    changes = [
        f"{name} was {before.get(name, 'not given')} and is now {now.get(name, 'not given')}"
        for name in {**before, **now}
        if not name.startswith(_DEPENDENCY) and before.get(name) != now.get(name)
    ]
    removed, added = list_files(before) - list_files(now), list_files(now) - list_files(before)
    if changes or not (removed and added):
        return changes
    old_names, new_names = ({key.removeprefix(_DEPENDENCY) for key, _ in each} for each in (removed, added))
    changed = [f"the loaded file {name} has changed" for name in sorted(old_names & new_names)]
    return changed or [f"it loaded {min(old_names)}, and now loads {min(new_names)}"]


def _append_digest(segment: str) -> str:
    path = Path(os.path.expanduser(segment))
    if not ("/" in segment or path.suffix) or not os.path.isfile(path):
        return segment
    status = path.stat()
    return f"{path.name}#{_hash_file(path.resolve(), status.st_size, status.st_mtime_ns)}"


@lru_cache
def _hash_file(path: Path, size: int, mtime_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]
