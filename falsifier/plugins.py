"""Loads the code that a user names on the command line: `module:name` or `file.py:name`."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from falsifier.errors import FalsifierError, InputError, make_unknown_name_error
from falsifier.import_scopes import ScopedLoader, get_import_scope, use_import_scope


def load_module(source: str) -> ModuleType:
    """Load a `.py` file, or import a module, with the neighbors of its own directory.

    A module is first looked for in the working directory, or with `DIRECTORY:module` in that one.

    Raises:
        InputError: The file does not exist, or raises an exception.
    """
    path = Path(source).expanduser()
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise InputError(f"There is no file {source}.")
    try:
        if is_file:
            return _execute_file(path.resolve())
        directory, _, name = source.rpartition(":")
        with use_import_scope(Path(directory)) as scope:
            module = importlib.import_module(name)
        scope.record_module_files(name)
        return module
    except FalsifierError:
        raise
    except (Exception, SystemExit) as error:  # a script may exit, as argparse does on our command line
        lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
        location = f", line {lines[-1]}" if lines else ""
        raise InputError(f"Could not load {source}{location}: {type(error).__name__}: {error}") from error


def load_object(reference: str) -> Any:
    """The object that `module:name` or `file.py:name` refers to."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"Expected module:name or file.py:name, not {reference!r}.")
    module = load_module(source)
    if not hasattr(module, name):
        raise make_unknown_name_error(
            f"name in {source}:", name, (attribute for attribute in vars(module) if not attribute.startswith("_"))
        )
    return getattr(module, name)


def find_module_file(source: str) -> str | None:
    """Return the file of `module` or `DIRECTORY:module`, if that has been imported."""
    directory, _, name = source.rpartition(":")
    return getattr(get_import_scope(Path(directory)).get_module(name), "__file__", None)


def _execute_file(path: Path) -> ModuleType:
    # Named by its path, so that a user's `random.py` or two files called `model.py` replace nothing.
    name = f"_falsifier_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    with use_import_scope(path.parent) as scope:
        loader = ScopedLoader(name, str(path), scope)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    return module
