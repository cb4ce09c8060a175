"""Runs the GPU renderer's own launch code where there is no GPU, and prints what came of it as JSON.

    NUMBA_ENABLE_CUDASIM=1 python cuda_simulator_runner.py simulate CASE   # numba's simulator runs the kernels
    python cuda_simulator_runner.py compile FOLDER                         # NVVM compiles them, and nothing runs

The device's memory is torch's on the CPU. What is replaced is only what needs a driver.
"""

import ctypes
import json
import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from numba import cuda

from falsifier.loop.camera import Camera
from falsifier.renderers.cuda import renderer as launching
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.driving import CONDITIONS, Actor, Stage
from falsifier.scenarios.driving.environment import build_initial_state
from falsifier.scenarios.driving.random_states import sample_states
from falsifier.space import Space
from falsifier.world.state import Bodies, RoadMapGeometry, StaticBodyView

STREAM = 0xABC


class DeviceArrayStub:
    """An array as a kernel sees it: fields are attributes, even `size`, and an index out of bounds is an error."""

    def __init__(self, array, owner):
        self._array, self._owner = array, owner

    def _wrap_value(self, value):
        return DeviceArrayStub(value, self._owner) if isinstance(value, np.ndarray | np.void) else value

    def __getattr__(self, name):
        return self._array.shape if name == "shape" else self._wrap_value(self._array[name])

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return map(self._wrap_value, self._array)

    def __getitem__(self, index):
        assert min(index if isinstance(index, tuple) else (index,)) >= 0
        return self._wrap_value(self._array[index])

    def __setitem__(self, index, value):
        self[index]
        self._array[index] = value


def view_interface(interface, owner):
    size = int(np.prod(interface["shape"])) * interface["typestr"].itemsize
    assert size == owner.nbytes
    memory = (ctypes.c_byte * size).from_address(interface["data"][0]) if size else b""
    return np.frombuffer(memory, interface["typestr"]).reshape(interface["shape"])


def build_state(*actors, props=0, **conditions):
    state, _ = build_initial_state(Stage(0, actors), Space(**CONDITIONS).scenes([conditions], [7]), 0)
    return keep_nearest_props(state, props)


def keep_nearest_props(state, count):
    """Each block costs the simulator a thread for each of its own, so only the nearest few props are kept."""
    props, rows = state.props.bodies, np.arange(state.count)[:, None]
    nearest = np.argsort(np.hypot(props.x - 25, props.y) + 1e6 * (props.model < 0))[:, :count]
    return replace(
        state, props=StaticBodyView.from_bodies(Bodies(*(each[rows, nearest] for each in vars(props).values())))
    )


def sample_road_map(rng):
    def sample_triangles(count, size):
        return rng.uniform((-5, -10), (30, 10), (count, 1, 2)) + rng.uniform(-size, size, (count, 3, 2))

    return RoadMapGeometry(sample_triangles(20, 9), sample_triangles(8, 6), sample_triangles(20, 1.5))


CASES = {
    "truck": lambda: (Camera(34, 18), build_state(Actor("truck", ahead=14, left=2), sun_elevation=30)),
    "near plane": lambda: (Camera(24, 20, fov=120, roll=25), build_state(Actor("truck", ahead=-5, left=2.4), props=2)),
    "night": lambda: (Camera(32, 16), build_state(Actor("adult", ahead=3), sun_elevation=-12, rain=1, noise=1, blur=1)),
    "traffic": lambda: (Camera(40, 20), keep_nearest_props(sample_states(2, np.random.default_rng(3)), 6)),
    "town": lambda: (
        Camera(32, 24, z=4, pitch=20),
        replace(build_state(), town=sample_road_map(np.random.default_rng(0))),
    ),
}


def simulate_kernels(case):
    sys.setswitchinterval(1e-4)  # the simulator polls its threads in a busy loop
    warnings.filterwarnings("ignore", "overflow encountered in scalar")  # the hashes wrap
    cuda.from_cuda_array_interface = lambda interface, owner: DeviceArrayStub(view_interface(interface, owner), owner)
    camera, state = CASES[case]()
    renderer = launching.GpuRasteriser(camera, torch.device("cpu"))
    launching._verified.add(renderer)  # or it would draw the first frame twice
    actual, expected = renderer.render(state), Rasteriser(camera).render(state)
    bare = replace(
        keep_nearest_props(state, 0), town=None, actors=replace(state.actors, model=state.actors.model * 0 - 1)
    )
    return {"drawn": actual.tolist(), "expected": expected.tolist(), "bare": Rasteriser(camera).render(bare).tolist()}


class KernelCompiler:
    """Stands in for a kernel, and compiles it for the arguments with which it is launched."""

    def __init__(self, kernel, path):
        self._kernel, self._path = kernel, path

    def __getitem__(self, launch):
        assert launch[2] == STREAM
        return self._compile_ptx

    def _compile_ptx(self, *arguments):
        types, fast = tuple(map(self._kernel.typeof_pyval, arguments)), self._kernel.targetoptions["fastmath"]
        self._path.write_text(cuda.compile_ptx(self._kernel.py_func, types, fastmath=fast, cc=(9, 0))[0])


def compile_kernels(directory):
    from numba.cuda import dispatcher

    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
    cuda.gpus, cuda.from_cuda_array_interface = (
        [nullcontext()],
        lambda interface, owner: view_interface(interface, owner).copy(),
    )
    names = [name for name, each in vars(launching).items() if isinstance(each, dispatcher.CUDADispatcher)]
    for name in names:
        setattr(launching, name, KernelCompiler(getattr(launching, name), Path(directory, f"{name}.ptx")))
    state = replace(build_state(Actor("sedan", ahead=9), props=2), town=sample_road_map(np.random.default_rng(0)))
    launching.GpuRasteriser(Camera(), torch.device("cpu"))._launch_kernels(state)
    return names


if __name__ == "__main__":
    torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=STREAM)
    torch.Tensor.pin_memory = torch.Tensor.clone
    cuda.external_stream = int
    print(json.dumps({"simulate": simulate_kernels, "compile": compile_kernels}[sys.argv[1]](sys.argv[2])))
