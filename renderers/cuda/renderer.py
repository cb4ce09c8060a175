"""Hands a batch of world states to the CUDA kernels.

torch owns all the memory, so the frames and the model share one pool. The kernels run on torch's current stream, so
the model needs no wait before it reads them.
"""

import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from falsifier.core.chunking import is_out_of_memory
from falsifier.errors import InputError
from falsifier.renderers.cuda.geometry import LAYERS, THREADS, draw_bodies, mark_town
from falsifier.renderers.cuda.shading import ROWS, expose, sense
from falsifier.renderers.raster.mesh_buffers import MeshBuffers, Models, build_mesh_buffers
from falsifier.renderers.raster.records import BODY, SAMPLES
from falsifier.renderers.raster.renderer import Rasteriser, build_records, get_scenery_records
from falsifier.renderers.raster.road_map import build_patches
from falsifier.world.state import RoadMapGeometry, StaticBodies, StaticBodyView, WorldState

_LEVELS, _MAX_MISMATCH = (
    8,
    0.02,
)  # the share of a frame's pixels that may differ from the CPU's by more than so many levels

# Small grids are unavoidable once most episodes of a batch have ended.
warnings.filterwarnings("ignore", r"(?s).*Grid size \d+ will likely result in GPU under-utilization")


@dataclass(frozen=True)
class GpuRasteriser(Rasteriser):
    """Draws the `Rasteriser`'s pictures, to within rounding, on a CUDA device. Labels still come from the CPU."""

    device: torch.device

    def render(self, state: WorldState) -> np.ndarray:
        return self.render_tensor(state).cpu().numpy()

    def render_tensor(self, state: WorldState) -> Tensor:
        """(B, height, width, 3) uint8 RGB, on the device. It returns before the kernels have run."""
        if self not in _verified:
            self._verify_frame(state.take(slice(1)))
        return self._launch_kernels(state)

    def _verify_frame(self, state: WorldState) -> None:
        """Compare a first frame with the CPU's. A toolchain fault raises InputError, which stops the run."""
        expected, advice = super().render(state), "With --device auto the frames are drawn on the CPU."
        try:
            actual = self._launch_kernels(state).cpu().numpy()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {str(error)[:800]}"
            raise InputError(f"Could not draw on {self.device}: {cause}\n{advice}") from error
        mismatch = np.mean(np.abs(actual.astype(int) - expected).max(-1) > _LEVELS)
        if mismatch > _MAX_MISMATCH:
            raise InputError(f"A frame drawn on {self.device} differs from the CPU's in {mismatch:.0%} of it. {advice}")
        _verified.add(self)

    def _launch_kernels(self, state: WorldState) -> Tensor:
        count, width, height = state.count, self.camera.width, self.camera.height
        host_frames, actors, models = build_records(state, self.camera)
        canvas = (count, height * SAMPLES, width * SAMPLES)
        output = torch.empty((count, height, width, 3), dtype=torch.uint8, device=self.device)
        device, tiles = output.device, (-(-width // THREADS), -(-height // ROWS), count)
        with cuda.gpus[device.index or 0]:
            stream = cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)
            frames, bodies = _upload_array(host_frames, device), _upload_bodies(actors, state.props, device)
            buffers = _upload_meshes(models, device)
            samples = _view_tensor(torch.zeros(canvas, dtype=torch.int64, device=device), canvas, np.int64)
            shade = _view_tensor(torch.zeros(canvas, dtype=torch.int32, device=device), canvas, np.int32)
            bordered = (count, height, width + 2)
            images = _view_tensor(torch.empty(bordered, dtype=torch.int32, device=device), bordered, np.int32)
            if bodies.shape[1]:
                grid = (bodies.shape[1], LAYERS, count)
                draw_bodies[grid, THREADS, stream](frames, bodies, actors.shape[1], buffers, samples, shade)
            if state.town is not None and (patches := len(build_patches(state.town))):
                mark_town[(patches, 1, count), THREADS, stream](
                    frames, _upload_road_map(state.town, device), samples, shade
                )
            expose[tiles, THREADS, stream](frames, bodies, buffers, state.town is not None, samples, shade, images)
            sense[tiles, THREADS, stream](frames, images, _view_tensor(output, output.shape, np.uint8))
        return output


_verified: set[GpuRasteriser] = set()  # in this process
_sceneries: WeakKeyDictionary[StaticBodies, dict[torch.device, Tensor]] = WeakKeyDictionary()


def _view_tensor(memory: Tensor, shape: tuple[int, ...], dtype: Any) -> Any:
    """A tensor's memory as an array that a kernel takes, which may be one of records."""
    interface = {"version": 3, "data": (memory.data_ptr(), False), "shape": tuple(shape), "typestr": np.dtype(dtype)}
    return cuda.from_cuda_array_interface(interface, owner=memory)


def _copy_to_device(array: np.ndarray, device: torch.device, wait: bool = False) -> Tensor:
    """Copy the bytes of `array` to `device`. Unless `wait`, the copy is asynchronous, from pinned memory."""
    raw = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8))
    return (raw if wait else raw.pin_memory()).to(device, non_blocking=not wait)


def _upload_array(array: np.ndarray, device: torch.device, wait: bool = False) -> Any:
    return _view_tensor(_copy_to_device(array, device, wait), array.shape, array.dtype)


def _upload_bodies(actors: np.ndarray, props: StaticBodyView, device: torch.device) -> Any:
    """The records of each episode's actors, then of its props, which are sent only once."""
    copies = _sceneries.setdefault(props.scenery, {})
    if device not in copies:
        copies[device] = _copy_to_device(get_scenery_records(props.scenery)[0], device, wait=True)
    rows = _copy_to_device(props.rows.astype(np.int64), device).view(torch.int64)
    records = torch.cat([_copy_to_device(actors, device), copies[device].index_select(0, rows)], 1)
    return _view_tensor(records, (len(records), records.shape[1] // BODY.itemsize), BODY)


@lru_cache(maxsize=32)
def _upload_meshes(models: Models, device: torch.device) -> MeshBuffers:
    """It waits for the copy, as `_upload_road_map` does, since a later call may come on another stream."""
    return MeshBuffers(*(_upload_array(array, device, wait=True) for array in build_mesh_buffers(models)))


@lru_cache(maxsize=4)
def _upload_road_map(town: RoadMapGeometry, device: torch.device) -> Any:
    return _upload_array(build_patches(town), device, wait=True)
