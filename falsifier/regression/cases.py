"""The suite file: TOML, one table a case. docs/suites.md defines its format, which later releases read."""

from __future__ import annotations

import json
import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.files import write_atomically
from falsifier.space import SEED_LIMIT

FORMAT = 1
MAX_CASES = 10_000
MAX_BYTES = 20_000_000

_HEADER = f"""\
# A falsifier regression suite, in TOML. Check it with `falsifier suite check FILE`, or with pytest.
# Paths start from this file's folder. To excuse a case, put known_failure = "why" under its name.
falsifier_suite = {FORMAT}

"""
_FOOTER = "[end]  # shows that the file is whole\n"
_FOOTER_PATTERN = re.compile(r"^[ \t]*\[[ \t]*end[ \t]*\]", re.MULTILINE)
_CASE_PATTERN = re.compile(r"^[ \t]*\[\[[ \t]*case[ \t]*\]\]", re.MULTILINE)
_TEXT, _TABLE = ((str,), "text in quotes"), ((dict,), "a table")
_CASE_SCHEMA: dict[str, tuple[tuple[type, ...], str]] = {
    "name": _TEXT,
    "known_failure": ((str, bool), "a reason in quotes, true or false"),
    "note": _TEXT,
    "scenario": _TEXT,
    "spec": _TEXT,
    "seed": ((int,), "a whole number"),
    "scene": _TABLE,
    "units": _TABLE,
    "rig": _TABLE,
    "set": _TABLE,
}
_RIG_SCHEMA = dict.fromkeys(("detector", "controller", "physics", "renderer"), _TEXT) | {
    "detector_options": _TABLE,
    "camera": _TABLE,
}


@dataclass(frozen=True, kw_only=True)
class Case:
    """One scene that must pass. Each field is the key of that name in the file."""

    name: str
    known_failure: str | bool = False
    note: str = ""
    scenario: str
    spec: str | None = None  # None for the scenario's own
    seed: int
    scene: Mapping[str, Any]
    units: Mapping[str, str] = field(default_factory=dict)  # of the values in `scene`; one not listed is not checked
    rig: Mapping[str, Any] = field(default_factory=dict)  # fields of `Rig`
    set: Mapping[str, Any] = field(default_factory=dict)  # the run's --set, which its neighbours keep to

    @property
    def identity(self) -> str:
        """A key that is equal for duplicates. It excludes the model and the controller, which are under test."""
        world = [self.rig.get(part) for part in ("physics", "renderer", "camera")]
        scene = {name: float(value) if type(value) is int else value for name, value in self.scene.items()}
        return json.dumps([self.scenario, (self.spec or "").split(), self.seed, scene, world], sort_keys=True)


def read_suite(path: Path) -> tuple[Case, ...]:
    """The cases of a suite. Reading it executes nothing."""
    return _parse_suite(_read_text(path), path)


def append_cases(path: Path, cases: Sequence[Case]) -> None:
    """Insert `cases` before `[end]`, leaving all other bytes unchanged. Creates the file if it is missing."""
    text = _HEADER + _FOOTER if is_missing_or_empty(path) else _read_text(path)
    old = _parse_suite(text, path)
    added = "".join(map(_serialise_case, cases)).replace("\n", "\r\n" if "\r\n" in text else "\n")
    offset = max((end.start() for end in _FOOTER_PATTERN.finditer(text)), default=len(text))
    text = text[:offset] + added + text[offset:]
    _check_size(f"With the new cases, {path}", len(text.encode()), len(old) + len(cases))
    try:
        parsed = {case.name: case for case in _parse_suite(text, path)}
    except InputError:
        parsed = {}
    if len(parsed) != len(old) + len(cases) or any(parsed.get(case.name) != case for case in (*old, *cases)):
        raise InputError(f"Cannot add to {path} as it is laid out. Write each case as a [[case]] table, before [end].")
    write_atomically(path, text.encode())


def is_missing_or_empty(path: Path) -> bool:
    return not path.exists() or (path.is_file() and not path.stat().st_size)


def _serialise_case(case: Case) -> str:
    fields = {key: value for key, value in vars(case).items() if value or key in ("seed", "scene")}
    plain = {key: value for key, value in fields.items() if not isinstance(value, Mapping)}
    tables = tomli_w.dumps({"case": {key: fields[key] for key in fields if key not in plain}})
    multiline = not any("\r" in value for value in plain.values() if isinstance(value, str))
    return f"[[case]]\n{tomli_w.dumps(plain, multiline_strings=multiline)}\n{tables}\n"


def _read_text(path: Path) -> str:
    """Read `path`, preserving line endings and any byte-order mark so that it can be written back unchanged."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        _check_size(str(path), len(content), 0)
        return content.decode()
    except OSError as error:
        raise InputError(f"Cannot read the suite {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not a suite in UTF-8: {error}. Save it as UTF-8.") from None


def _check_size(suite: str, size: int, cases: int) -> None:
    for count, limit, unit in ((size, MAX_BYTES, "bytes"), (cases, MAX_CASES, "cases")):
        if count > limit:
            raise InputError(f"{suite} is past the limit of {limit:,} {unit} for a suite. Use several files.")


def _parse_suite(text: str, path: Path) -> tuple[Case, ...]:
    _check_size(str(path), 0, len(_CASE_PATTERN.findall(text)))
    try:
        document = tomllib.loads(text.removeprefix("\ufeff"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is truncated, damaged or not a suite. It is not valid TOML: {error}.") from None
    version = document.get("falsifier_suite")
    if version is None:
        raise InputError(f"{path} is not a suite: it must have the line `falsifier_suite = {FORMAT}` before any table.")
    if type(version) is not int or version < 1:
        raise InputError(f"{path}: `falsifier_suite` must be a whole number from 1, with no quotes, not {version!r}.")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, newer than this release reads ({FORMAT}). Upgrade falsifier.")
    if "end" not in document:
        raise InputError(f"{path} is truncated: it lacks its last line, [end]. Restore it, or add that line if whole.")
    location = ""
    try:
        _validate_table(
            document, {"falsifier_suite": ((int,), ""), "case": ((list,), "[[case]] tables"), "end": _TABLE}
        )
        for key in document["end"]:
            raise InputError(f"`{key}` is after [end], so it belongs to no case.")
        cases = []
        for number, table in enumerate(document.get("case", ()), 1):
            location = f", case {number}" + (
                f" ({table['name']})" if isinstance(table, dict) and "name" in table else ""
            )
            cases.append(_parse_case(table))
    except InputError as error:
        raise InputError(f"{path}{location}: {error}") from None
    for name, count in Counter(case.name for case in cases).items():
        if count > 1:
            raise InputError(f"{path} has {count} cases with the name {name!r}. Names must be unique.")
    return tuple(cases)


def _parse_case(table: Any) -> Case:
    if not isinstance(table, dict):
        raise InputError("A case must be a [[case]] table.")
    _validate_table(table, _CASE_SCHEMA)
    for key in ("name", "scenario", "seed", "scene"):
        if table.get(key, "") == "":
            raise InputError(f"The required key `{key}` is missing or empty.")
    if not 0 <= table["seed"] < SEED_LIMIT:
        raise InputError(f"`seed` must be from 0 to {SEED_LIMIT - 1}, not {table['seed']}.")
    rig, units = table.get("rig", {}), table.get("units", {})
    for name in units.keys() - table["scene"].keys():
        raise InputError(f"`{name}` is in [case.units] but not in [case.scene]. Move or remove it.")
    _validate_table(units, dict.fromkeys(units, _TEXT))
    _validate_table(rig, _RIG_SCHEMA)
    for values in (table["scene"], rig.get("detector_options", {}), rig.get("camera", {})):
        _validate_table(values, dict.fromkeys(values, ((str, int, float, bool), "a number or text in quotes")))
    return Case(**table)


def _validate_table(table: Mapping[str, Any], keys: Mapping[str, tuple[tuple[type, ...], str]]) -> None:
    for key, value in table.items():
        if key not in keys:
            raise make_unknown_name_error("key", key, keys)
        if type(value) not in keys[key][0]:
            raise InputError(f"`{key}` must be {keys[key][1]}, not {value!r}.")
