"""What only a GPU can show."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from falsifier import Rig, Setup
from falsifier.loop.camera import Camera
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios import load
from falsifier.scenarios.driving.random_states import sample_states

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda extra"),
]


@pytest.fixture
def state():
    return sample_states(48, np.random.default_rng(0))


@pytest.fixture
def loop():
    return load("stopped-car").build(Rig(device="cuda"))


@pytest.mark.parametrize("camera", [Camera(), Camera(101, 57, roll=20, fov=110)])
def test_frames_match_cpu_in_any_batch(loop, state, camera):
    renderer = replace(loop.renderer, camera=camera)
    whole = renderer.render(state)
    assert (np.abs(whole.astype(int) - Rasteriser(camera).render(state)).max(-1) > 2).mean() < 0.002
    for rows in ([3], [11, 0, 5], list(range(48))[::-1]):
        assert np.array_equal(renderer.render(state.take(rows)), whole[rows])


def test_detections_are_independent_of_batch(loop, state):
    whole, alone = loop.compute_percepts(state), loop.compute_percepts(state.take([7]))
    assert whole.valid.any() and np.array_equal(whole.boxes[7][whole.valid[7]], alone.boxes[alone.valid])


def test_kernels_use_current_torch_stream(loop, state):
    expected = loop.renderer.render(state)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # kernels on another stream would run before their input has arrived
        assert np.array_equal(loop.renderer.render(state.take(slice(None, None, -1)))[::-1], expected)


def test_module_receives_frames_without_host_copy(state, monkeypatch):
    class ChannelMeanModule(torch.nn.Module):
        def forward(self, batch):
            assert batch.is_cuda
            return batch.mean((2, 3))

    options = {"pixels": "0..255", "channels": "rgb", "batch": "32"}
    loop = load("lane-keeping").build(Rig(detector=ChannelMeanModule(), detector_options=options, device="cuda"))
    expected = loop.renderer.render(state).mean((1, 2))
    monkeypatch.delattr(type(loop.renderer), "render")
    monkeypatch.delattr(Rasteriser, "render")
    assert loop.compute_percepts(state) == pytest.approx(expected, abs=0.01)


def test_out_of_memory_reduces_chunk_size(loop):
    state = sample_states(600, np.random.default_rng(0))
    expected = replace(loop).compute_percepts(state).valid.any(1)
    assert expected.mean() > 0.3
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (800 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert np.array_equal(loop.compute_percepts(state).valid.any(1), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_run_finds_reproducible_failures():
    result = Setup("hidden-child", rig=Rig(device="cuda")).run(budget=200, stop_at=2)
    assert result.counterexamples and not result.errors
