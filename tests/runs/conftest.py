import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from falsifier import open_run

SCENARIO = """
import os, time
import numpy as np
from falsifier import Real, Scenario, Space

class System:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, scenes):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        noise = scenes.seeds % 100 / 5000
        return {"time": [0], "margin": (self.limit - scenes["x"] * scenes["y"] + noise)[:, None]}

    def references(self):
        return {"perception": System(0.8)}

scenario = Scenario.of(System(0.5), Space(x=Real(0, 1), y=Real(0, 1), z=Real(0, 1), w=Real(0, 1)), "margin > 0")
"""


@pytest.fixture
def scenario(tmp_path):
    """A scenario file with blame, unavoidable failures and seeds that matter."""
    (tmp_path / "product.py").write_text(SCENARIO)
    return tmp_path / "product.py"


@pytest.fixture
def read_run_content():
    """A function that reads the content of a run that must not depend on workers or interruptions."""

    def read_content(directory):
        with closing(sqlite3.connect(directory / "run.sqlite")) as db:
            tables = [db.execute(f"SELECT * FROM {name} ORDER BY 1").fetchall() for name in ("episodes", "replays")]
        return replace(open_run(directory), seconds=0, folder=None), *tables

    return read_content


@pytest.fixture
def start_python(tmp_path):
    """A function that starts Python in `tmp_path`. Its processes are killed at teardown."""
    started = []

    def start_process(*arguments, env=None, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, arguments)]
        options.setdefault(
            "preexec_fn", partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        )  # background jobs ignore it
        started.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | (env or {}), **pipes, **options))
        return started[-1]

    yield start_process
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def wait_until():
    def wait_for_condition(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait_for_condition


@pytest.fixture
def is_alive():
    def is_process_alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    if not Path("/proc/self/stat").exists():
        pytest.skip("needs /proc")
    return is_process_alive
