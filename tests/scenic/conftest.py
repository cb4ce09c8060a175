import shutil
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples/scenic"


def pytest_ignore_collect(collection_path):
    """Scenic cannot be installed on Python 3.15, where only the tests of its absence run."""
    return True if collection_path.name != "test_absence.py" and not find_spec("scenic") else None


@pytest.fixture(scope="session")
def examples():
    return EXAMPLES


@pytest.fixture(scope="session")
def write_program(tmp_path_factory):
    """Writes a program on our map, which is read once for all of them. Its own text starts on line 3."""
    directory = tmp_path_factory.mktemp("programs")
    shutil.copy(EXAMPLES / "crossroads.xodr", directory)

    def write_source(text, model="scenic.domains.driving.model", map="crossroads.xodr"):
        path = directory / f"program{len(list(directory.iterdir()))}.scenic"
        path.write_text(f'param map = localPath("{map}")\nmodel {model}\n{dedent(text).lstrip()}')
        return str(path)

    return write_source
