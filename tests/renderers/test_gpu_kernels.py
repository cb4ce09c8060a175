"""The CUDA kernels, with no GPU: run in numba's simulator, and compiled for an H100."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest


def run_cuda_script(*arguments, simulator):
    script, environment = (
        Path(__file__).with_name("cuda_simulator_runner.py"),
        {"NUMBA_ENABLE_CUDASIM": str(int(simulator))},
    )
    process = subprocess.run(
        [sys.executable, script, *arguments], env=os.environ | environment, capture_output=True, text=True, timeout=900
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize(
    "case",
    ["truck", *(pytest.param(each, marks=pytest.mark.slow) for each in ("near plane", "night", "traffic", "town"))],
)
def test_simulated_kernels_match_cpu_pixels(case):
    frames = {name: np.array(each) for name, each in run_cuda_script("simulate", case, simulator=True).items()}
    assert (np.abs(frames["bare"] - frames["expected"]).max(-1) > 8).mean() > 0.03  # there was something to draw
    difference = np.abs(frames["drawn"] - frames["expected"]).max(-1)
    assert difference.max() <= 1 and difference.mean() < 0.01


@pytest.fixture(scope="module")
def ptx_paths(tmp_path_factory):
    if not find_spec("numba_cuda"):
        pytest.skip("compiling for a GPU needs NVVM: pip install '.[cuda]'")
    directory = tmp_path_factory.mktemp("ptx")
    names = run_cuda_script("compile", directory, simulator=False)
    assert len(names) == 4
    return [directory / f"{name}.ptx" for name in names]


@pytest.mark.slow
def test_kernels_compile_to_single_precision(ptx_paths):
    code = {path.stem: path.read_text() for path in ptx_paths}
    for name, ptx in code.items():
        assert ".target sm_90" in ptx and ".f32" in ptx
        assert not re.search(r"\.f64\b|\bcall\b|\.local\b", ptx), name
    assert "atom.global.max.s64" in code["draw_bodies"]
    # `floor` adds this number and takes it away again, which a compiler that reassociates would fold to nothing.
    assert code["expose"].count("0f4B400000") == code["expose"].count("0fCB400000") > 0


@pytest.mark.slow
def test_kernels_assemble_without_spills(ptx_paths):
    from cuda.pathfinder import find_nvidia_binary_utility

    if not (ptxas := find_nvidia_binary_utility("ptxas")):
        pytest.skip("assembling needs ptxas: pip install nvidia-cuda-nvcc")
    for path in ptx_paths:
        command = [ptxas, "--gpu-name", "sm_90", "--verbose", path, "--output-file", path.with_suffix(".cubin")]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes spill stores" in log
        assert int(re.search(r"Used (\d+) registers", log)[1]) <= 128, log  # so that 16 warps fit a multiprocessor
