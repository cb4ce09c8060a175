import subprocess
import sys
from collections.abc import Callable

import pytest


@pytest.fixture
def run_python() -> Callable[[str], subprocess.CompletedProcess[str]]:
    """Runs a program in a new process, which must succeed."""

    def run_program(program: str) -> subprocess.CompletedProcess[str]:
        process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process

    return run_program
