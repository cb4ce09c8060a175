"""How frames reach a model, and what happens when they do not fit. Tensors on the CPU substitute for a GPU's."""

import warnings
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from falsifier import Rig, falsify
from falsifier.core.chunking import AdaptiveChunker
from falsifier.errors import InputError
from falsifier.loop.camera import Camera
from falsifier.models.adapters import LoadedModel, create_adapter
from falsifier.models.loader import load_perception
from falsifier.models.options import ModelOptions
from falsifier.models.preprocessing import preprocess_frames
from falsifier.perception.reference import load_reference
from falsifier.renderers.cuda import renderer as launching
from falsifier.renderers.cuda.renderer import GpuRasteriser
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios import load
from falsifier.scenarios.driving import scenario_factory
from falsifier.scenarios.driving.random_states import sample_states
from falsifier.search import make_strategy

CPU, CAMERA = torch.device("cpu"), Camera(64, 32)
RGB = {"pixels": "0..255", "channels": "rgb"}


@pytest.fixture(scope="module")
def state():
    return sample_states(11, np.random.default_rng(0))


@dataclass(frozen=True)
class TensorRasteriser(Rasteriser):
    def render_tensor(self, state):
        return torch.from_numpy(Rasteriser.render(self, state))

    def render(self, state):
        raise AssertionError("the frames went through the host")


class ChannelMeanModule(torch.nn.Module):
    """Raises OutOfMemoryError for a batch of more than `room` frames."""

    def __init__(self, max_batch_size=1000):
        super().__init__()
        self.max_batch_size, self.sizes = max_batch_size, []

    def forward(self, batch):
        self.sizes.append(len(batch))
        if len(batch) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return batch.double().mean((2, 3))


def build_percept_function(renderer, perception):
    return replace(load("stopped-car").build(Rig("truth")), renderer=renderer, perception=perception).compute_percepts


def test_module_receives_renderer_tensor(state):
    sensor = build_percept_function(
        TensorRasteriser(CAMERA), load_perception(ChannelMeanModule(), "lane", 3, "cpu", RGB | {"batch": "4"})
    )
    assert sensor(state) == pytest.approx(Rasteriser(CAMERA).render(state).mean((1, 2)))


def test_reference_detector_receives_renderer_tensor(state):
    detector = load_reference("detector", CPU)
    actual, expected = (
        build_percept_function(kind(Camera()), detector)(state) for kind in (TensorRasteriser, Rasteriser)
    )
    assert expected.valid.any() and np.array_equal(actual.boxes, expected.boxes)


def test_search_uses_large_batches_only_with_device_frames():
    scenario, batch_sizes = load("stopped-car"), []
    loop = scenario.build(Rig(device="cpu"))

    def create_strategy(task):
        batch_sizes.append(len(make_strategy(None, task).ask(1024)))
        return SimpleNamespace(ask=lambda limit: [], tell=None)

    for system in (
        loop,
        replace(loop, renderer=TensorRasteriser(CAMERA)),
        replace(loop.replace_perception(), renderer=TensorRasteriser(CAMERA)),
    ):
        falsify(system, scenario.space, scenario.spec, budget=6000, search=create_strategy)
    assert batch_sizes == [40, 500, 40]


def test_function_receives_array_from_gpu_renderer(state, monkeypatch):
    def compute_means(frames):
        assert isinstance(frames, np.ndarray)
        return frames.mean((1, 2))

    monkeypatch.setattr(
        GpuRasteriser, "_launch_kernels", lambda self, state: TensorRasteriser(CAMERA).render_tensor(state)
    )
    sensor = build_percept_function(GpuRasteriser(CAMERA, CPU), load_perception(compute_means, "lane", 3, "cpu", {}))
    assert sensor(state) == pytest.approx(compute_means(Rasteriser(CAMERA).render(state)))


def test_preprocessing_stays_on_the_frames_device():
    options = ModelOptions(pixels="imagenet", channels="bgr", size=(48, 48), resize="letterbox", mean=(1, 2, 3))
    batch = preprocess_frames(torch.empty((2, 32, 64, 3), dtype=torch.uint8, device="meta"), options)
    assert batch.is_meta and batch.shape == (2, 3, 48, 48)


def test_reference_network_gets_fixed_shape_on_gpu(state, monkeypatch):
    model, frames = load_reference("lane", CPU), TensorRasteriser(CAMERA).render_tensor(state)
    expected, shapes = model.compute_outputs(frames), []
    monkeypatch.setattr("falsifier.perception.reference._GPU_CHUNK", 4)
    model._network.register_forward_pre_hook(lambda module, inputs: shapes.append(len(inputs[0])))
    with torch.inference_mode():
        assert torch.allclose(model._run_fixed_chunks(frames), expected, atol=1e-4)
    assert shapes == [4, 4, 4]


def test_batch_size_stays_halved_after_out_of_memory(state):
    module, frames = ChannelMeanModule(max_batch_size=5), Rasteriser(CAMERA).render(state)
    model = load_perception(module, "lane", 3, "cpu", RGB | {"batch": "16"})
    assert model(frames) == pytest.approx(frames.mean((1, 2)))
    model(frames[:2])
    assert module.sizes == [16, 8, 4, 4, 4, 4]


def test_fixed_batch_size_is_not_halved(state):
    module = ChannelMeanModule(max_batch_size=2)
    with pytest.raises(torch.OutOfMemoryError):
        create_adapter(LoadedModel(module, fixed_options={"batch": 4}), RGB, 3)(Rasteriser(CAMERA).render(state))
    assert module.sizes == [4]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        Exception("[ONNXRuntimeError] : 6 : Failed to allocate memory for requested buffer of size 1073741824"),
    ],
)
def test_function_gets_smaller_chunks_after_out_of_memory(state, error):
    def compute_means(frames):
        if len(frames) > 3:
            raise error
        return frames.mean((1, 2))

    sensor = build_percept_function(Rasteriser(CAMERA), load_perception(compute_means, "lane", 3, "cpu", {}))
    assert sensor(state) == pytest.approx(Rasteriser(CAMERA).render(state).mean((1, 2)))


@pytest.mark.parametrize("error, tries", [(ValueError("wrong"), 1), (MemoryError(), 4)])
def test_persistent_error_propagates_and_keeps_chunk_size(error, tries):
    chunker, calls = AdaptiveChunker(8), []

    def raise_error(part):
        calls.append(part)
        raise error

    with pytest.raises(type(error)):
        chunker.map_chunks(raise_error, 20)
    assert len(calls) == tries and chunker.size == 8


@pytest.fixture
def mock_cuda(monkeypatch):
    """Mocks CUDA availability, with or without the cuda extra."""

    def patch_cuda(extra):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(scenario_factory, "find_spec", lambda name: extra)
        scenario_factory._has_cuda_extra.cache_clear()

    yield patch_cuda
    scenario_factory._has_cuda_extra.cache_clear()


def test_gpu_renderer_requires_explicit_cuda_device(mock_cuda):
    mock_cuda(extra=True)
    assert scenario_factory.create_renderer(Rig(device="cuda"), CAMERA) == GpuRasteriser(CAMERA, torch.device("cuda"))
    assert scenario_factory.create_renderer(Rig(device="auto"), CAMERA) == Rasteriser(CAMERA)


def test_missing_cuda_extra_uses_cpu_and_warns_once(mock_cuda):
    mock_cuda(extra=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [scenario_factory.create_renderer(Rig(device="cuda"), CAMERA) for _ in range(2)] == [
            Rasteriser(CAMERA)
        ] * 2
    assert len(caught) == 1 and "pip install '.[cuda]'" in str(caught[0].message)


@pytest.mark.parametrize(
    "draw, message",
    [
        (lambda self, state: TensorRasteriser(CAMERA).render_tensor(state).flip(1), "differs from the CPU's"),
        (None, "Could not draw"),
    ],
)
def test_faulty_gpu_renderer_raises_input_error(state, monkeypatch, draw, message):
    monkeypatch.setattr(GpuRasteriser, "_launch_kernels", draw)
    monkeypatch.setattr(launching, "_verified", set())
    with pytest.raises(InputError, match=message):
        GpuRasteriser(CAMERA, CPU).render(state)
