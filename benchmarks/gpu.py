"""The renderer, the detector and the closed loop on a CUDA device. It needs the `cuda` extra.

    python benchmarks/gpu.py [SCENARIO ...] [--detector MODEL --detector-option NAME=VALUE]

The renderer's rate includes packing the states and copying them to the device. The detector's own rate is its best over
several batch sizes, on frames that are already there. A loop's steps are the frames that the detector saw: the rollout
plays one batch of scenes, and the search is the whole of `falsify()`, with the time spent on blame charged to it.
"""

import argparse
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import numpy as np
import torch

from falsifier import Rig, falsify
from falsifier.loop.camera import Camera
from falsifier.loop.system_config import parse_rig_options
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios import load


@dataclass
class CountingDetector:
    detector: Any
    takes_tensors: bool
    frames: int = 0

    def __call__(self, frames):
        self.frames += len(frames)
        return self.detector(frames)


def measure_min_time(work, device, repeats=3):
    """The least of several times. Only the first includes compiling."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize(device)
        start = perf_counter()
        work()
        torch.cuda.synchronize(device)
        times.append(perf_counter() - start)
    return min(times)


def measure_renderer(gpu, states):
    """The rows about the renderer alone."""
    cpu, first, frames = Rasteriser(gpu.camera), states[0], sum(state.count for state in states)
    rendered = gpu.render(first)
    difference = np.abs(rendered.astype(np.int16) - cpu.render(first)).max(-1)
    rate = frames / measure_min_time(lambda: [len(gpu.render_tensor(state)) for state in states], gpu.device)
    cpu_rate = first.count / measure_min_time(lambda: cpu.render(first), gpu.device)
    return {
        "Pixels that differ from the CPU's": f"{np.mean(difference > 0):.4%}",
        "The same, by more than one level": f"{np.mean(difference > 1):.4%}",
        "A frame is the same alone as in its batch": np.array_equal(gpu.render(first.take([-1]))[0], rendered[-1]),
        "Renderer at 128x128, frames/s": f"{rate:,.0f}",
        "Renderer / the CPU's, on all cores": f"{rate / cpu_rate:.3g}",
    }


def measure_loop(scenario, loop, scenes, state, budget):
    """The rows about the detector and the loop, at the scenario's own frame size."""
    detect, device = loop.perception, loop.renderer.device
    frames = (loop.renderer.render_tensor if detect.takes_tensors else loop.renderer.render)(state)
    detector_rate = max(
        len(part) / measure_min_time(lambda part=part: detect(part), device)
        for part in (frames[:64], frames[:256], frames)
    )
    rows = {"Detector alone, frames/s": f"{detector_rate:,.0f}"}
    for name, workload in {
        "Rollout": lambda system: system(scenes),
        "Search": lambda system: falsify(system, scenario.space, scenario.spec, budget=budget, seed=0),
    }.items():
        counted = CountingDetector(detect, detect.takes_tensors)
        system = replace(loop, perception=counted)
        elapsed = measure_min_time(lambda workload=workload, system=system: workload(system), device, 2)
        rate = counted.frames / 2 / elapsed  # both repeats see the same frames
        rows |= {f"{name}, steps/s": f"{rate:,.0f}", f"{name} / detector": f"{rate / detector_rate:.3g}"}
    return rows


def measure_scenario(name, arguments):
    scenario = load(name)
    loop = scenario.build(
        Rig(**parse_rig_options(arguments.detector, arguments.detector_option, device=arguments.device))
    )
    scenes, states = scenario.space.sample(arguments.batch, np.random.default_rng(0)), []

    def record_state(rows, state, percepts):
        if percepts is not None and state.step % 5 == 0:
            states.append(state)

    loop.replace_perception()(scenes, record_state)
    small = replace(loop.renderer, camera=Camera(128, 128))
    return measure_renderer(small, states) | measure_loop(scenario, loop, scenes, states[0], arguments.budget)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", default=["lead-brake", "phantom-braking"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--detector")
    parser.add_argument("--detector-option", action="append")
    parser.add_argument("--batch", type=int, default=1024, help="episodes in the rollout")
    parser.add_argument("--budget", type=int, default=5000, help="episodes in the search")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Nothing was measured: torch finds no CUDA device on this machine.")
    if not find_spec("numba_cuda"):
        sys.exit("Nothing was measured: the kernels need numba-cuda. Run: pip install '.[cuda]'")
    columns = [measure_scenario(name, arguments) for name in arguments.scenarios]
    print(f"| {torch.cuda.get_device_name(arguments.device)} | `{'` | `'.join(arguments.scenarios)}` |")
    print("|---" * (len(columns) + 1) + "|")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(str(column[row]) for column in columns)} |")


if __name__ == "__main__":
    main()
