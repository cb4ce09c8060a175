"""The pytest plugin. Every pytest session loads it, so it imports the rest of falsifier only when it meets a suite."""

from __future__ import annotations

import re
from collections.abc import Generator
from pathlib import Path

import pytest

# Each is the option of `falsifier suite check` with that name.
SINGLE_OPTIONS = ("detector", "controller", "physics", "renderer", "device", "neighbours", "seed")
REPEATED_OPTIONS = ("detector-option", "camera", "set")

# Either header line identifies a suite, so that a damaged suite fails instead of being silently skipped.
_SUITE_MARKER = re.compile(rb"""^\W{0,4}(falsifier_suite["']?\s*=|A falsifier regression suite\b)""", re.MULTILINE)
_IGNORED_NAMES = re.compile(r".*(\.(pyc?|md|rst|png|jpe?g|npy|orig|bak|tmp)|~)", re.IGNORECASE)


def pytest_addoption(parser: pytest.Parser) -> None:
    for name in SINGLE_OPTIONS + REPEATED_OPTIONS:
        _add_option(parser, f"--falsifier-{name}", name)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> Generator[None, None, None]:
    """Register a short option such as `--device` only if it is used and the project does not define it."""
    yield
    short = {f"--{name}" for name in SINGLE_OPTIONS + REPEATED_OPTIONS}
    if short & {argument.partition("=")[0] for argument in args}:
        for option in short & {argument.partition("=")[0] for argument in parser.parse_known_and_unknown_args(args)[1]}:
            _add_option(parser, option, option[2:])


def _add_option(parser: pytest.Parser, option: str, name: str) -> None:
    parser.getgroup("falsifier", "falsifier's regression suites").addoption(
        option,
        dest=f"falsifier_{name.replace('-', '_')}",
        action="append" if name in REPEATED_OPTIONS else "store",
        type=int if name in ("neighbours", "seed") else str,
        metavar="NAME=VALUE" if name in REPEATED_OPTIONS else "VALUE",
        help=f"As --{name} of `falsifier suite check`.",
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not _is_suite(file_path):
        return None
    from falsifier.regression.pytest_items import SuiteFile

    return SuiteFile.from_parent(parent, path=file_path)


def _is_suite(path: Path) -> bool:
    return path.name.endswith(".suite.toml") or (not _IGNORED_NAMES.fullmatch(path.name) and _has_suite_marker(path))


def _has_suite_marker(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return bool(_SUITE_MARKER.search(file.read(8192).replace(b"\0", b"")))
    except OSError:
        return False
