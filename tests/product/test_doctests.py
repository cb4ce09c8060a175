"""The examples in the package's docstrings."""

import doctest
import importlib
import os
from pathlib import Path

import pytest

import falsifier

PACKAGE = Path(falsifier.__file__).parent
FILES = (Path(directory, name) for directory, _, names in os.walk(PACKAGE, followlinks=True) for name in names)
MODULES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in FILES
    if path.suffix == ".py" and ">>> " in path.read_text("utf-8")
)


def test_modules_include_symlinked_packages():
    assert {"falsifier.space.space", "falsifier.monitors.spec"} <= set(MODULES)


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not doctest.testmod(importlib.import_module(name), verbose=False).failed
