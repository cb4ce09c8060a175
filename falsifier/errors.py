"""The errors that users see. The command line prints their message alone, and exits with their status."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches


class FalsifierError(Exception):
    """The base class of user-facing errors. The command line prints the message and exits with `exit_status`."""

    exit_status = 1


class InputError(FalsifierError, ValueError):
    """An argument, option or input file is invalid. The exit status is 2."""

    exit_status = 2


class SystemUnderTestError(FalsifierError, RuntimeError):
    """The system under test could not run. The exit status is 3."""

    exit_status = 3


def make_unknown_name_error(kind: str, name: object, known: Iterable[object]) -> InputError:
    """Return the error for a `name` that is not in `known`, with the closest match as a suggestion.

    >>> str(make_unknown_name_error("factor", "fgo", ["fog", "rain"]))
    "Unknown factor 'fgo'. Did you mean 'fog'? Valid: fog, rain."
    """
    names = {str(candidate).lower(): str(candidate) for candidate in known}
    nearest = get_close_matches(str(name).lower(), names, n=1, cutoff=0.4)
    hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
    valid_names = list(names.values())
    valid = ", ".join(valid_names[:40]) + (", ..." if len(valid_names) > 40 else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Valid: {valid or 'none'}.")


_NO_PYTHON_3_15_BUILD = {"cuda": "numba-cuda", "onnx": "onnxruntime", "ray": "Ray"}  # by extra


def format_install_hint(extra: str) -> str:
    """Return installation instructions for `extra`. The name `falsifier` on a package index is not this project."""
    hint = f"Install the {extra} extra: in falsifier's source directory, run pip install '.[{extra}]'"
    if extra in _NO_PYTHON_3_15_BUILD and sys.version_info >= (3, 15):
        return f"{_NO_PYTHON_3_15_BUILD[extra]} has no build for Python 3.15, so use Python 3.14. {hint}"
    return hint
