"""Closed-loop steps per second on one core, beside what a user would assemble today.

    .peers/search/bin/python benchmarks/closed_loop.py [SCENARIO ...]

The peer is VerifAI's Halton sampler, PyBullet's camera with shadows on the same meshes and frame size, and the same
detector, one episode at a time. It is charged for the sampler, `getCameraImage` and the detector alone: moving its
bodies, the weather, the dynamics, the controller and the monitor are all given to it for nothing. Ours is the whole of
`falsify()` with the default search. Its steps are the frames that the detector saw, so a replay that confirms a failure
counts, and the time spent on blame is charged without counting any.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import argparse
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
from search_peers import VerifaiStrategy

from falsifier import Rig, falsify
from falsifier.renderers.bullet import BulletRenderer
from falsifier.scenarios import load
from falsifier.search import Task


@dataclass
class TimedDetector:
    """Counts the frames that a detector sees, and the time that it takes."""

    detector: Any
    frames: int = 0
    seconds: float = 0.0

    def __call__(self, frames):
        start = perf_counter()
        detections = self.detector(frames)
        self.seconds += perf_counter() - start
        self.frames += len(frames)
        return detections


def measure_min_time(work, repeats=3):
    times = []
    for _ in range(repeats):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return min(times)


def measure_falsifier(scenario, loop, episodes, seed):
    meter = TimedDetector(loop.perception)
    loop = replace(loop, perception=meter)
    seconds = measure_min_time(lambda: falsify(loop, scenario.space, scenario.spec, budget=episodes, seed=seed), 1)
    return meter.frames / seconds


def measure_peer(scenario, loop, episodes, seed):
    """Its steps per second, and its camera's frames per second."""
    meter, camera = TimedDetector(loop.perception), BulletRenderer(loop.renderer.camera)
    loop = replace(loop, renderer=camera, perception=meter)
    sampler, sampling = VerifaiStrategy("halton", 0, 0, Task(scenario.space, np.random.default_rng(seed), 0.1)), 0.0
    for episode in range(episodes):
        start = perf_counter()
        scenes = scenario.space.decode(sampler.ask(1), np.array([seed * episodes + episode]))
        sampling += perf_counter() - start
        loop(scenes)
    return meter.frames / (sampling + camera.camera_seconds + meter.seconds), meter.frames / camera.camera_seconds


def measure_components(scenario, loop, seed):
    """Frames per second of the renderer, and of the detector at its best batch size, on the states of 32 episodes."""
    states = []
    scenes = scenario.space.sample(32, np.random.default_rng(seed))
    loop.replace_perception()(scenes, lambda rows, state, percepts: states.append(state))
    states = states[::3]
    renderer = sum(state.count for state in states) / measure_min_time(
        lambda: sum(len(loop.renderer.render(sampled_state)) for sampled_state in states)
    )
    frames = np.concatenate([loop.renderer.render(state) for state in states])[:256]
    detect = loop.perception
    seconds = min(
        measure_min_time(lambda parts=parts: [detect(part) for part in np.array_split(frames, parts)], 2)
        for parts in (1, 4, 16)
    )
    return renderer, len(frames) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=["lead-brake", "phantom-braking", "hidden-child"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=500, help="ours, in each round; the peer plays 5")
    arguments = parser.parse_args()
    print(
        "| Scenario | Ours | Peer | Detector | Renderer | PyBullet's camera | Ours / peer | Ours / detector |", end=""
    )
    print(" Renderer / PyBullet |\n" + "|---" * 9 + "|")
    for name in arguments.scenarios:
        scenario = load(name)
        loop = scenario.build(Rig(device="cpu"))
        measure_falsifier(scenario, loop, 8, 0), measure_peer(scenario, loop, 1, 0)  # compiles, and builds the meshes
        rounds = []
        for seed in range(arguments.rounds):
            falsifier_rate, (peer_rate, camera) = (
                measure_falsifier(scenario, loop, arguments.episodes, seed),
                measure_peer(scenario, loop, 5, seed),
            )
            renderer, detector = measure_components(scenario, loop, seed)
            rounds.append(
                (
                    falsifier_rate,
                    peer_rate,
                    detector,
                    renderer,
                    camera,
                    falsifier_rate / peer_rate,
                    falsifier_rate / detector,
                    renderer / camera,
                )
            )
        columns = np.array(rounds).T
        rates = [f"{np.median(column):,.0f}" for column in columns[:5]]
        ratios = [f"{np.median(column):.3g} ({column.min():.3g}-{column.max():.3g})" for column in columns[5:]]
        print(f"| `{name}` | {' | '.join(rates + ratios)} |", flush=True)


if __name__ == "__main__":
    main()
