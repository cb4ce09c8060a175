"""Distinct avoidable counterexamples a minute, beside VerifAI's samplers with PyBullet's camera.

    .peers/search/bin/python benchmarks/headline.py [SCENARIO ...] [--minutes 1]

Both sides have the same detector, controller and spec, one core each, and the same time, not counting imports and the
loading of the model. Ours is the whole of `falsify()`, with its blame and its confirming replays. The peer plays one
episode at a time, and is charged for its sampler, `getCameraImage` and the detector alone: the dynamics, the weather,
the monitor, blame and the choice of distinct failures are given to it for nothing, and it confirms none of them.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from time import perf_counter

import numpy as np
from closed_loop import TimedDetector
from search_library import SearchTrial
from search_scores import VERIFAI, format_mean_and_range, get_avoidable_scenes, print_row

from falsifier import Rig, Setup, falsify
from falsifier.renderers.bullet import BulletRenderer

ALPHA = 0.1


def measure_falsifier(name, minutes, seed):
    """Counterexamples and episodes, each a minute."""
    evaluator = Setup(name, rig=Rig(device="cpu")).build()
    evaluator.replay_scenes(evaluator.space.nominal())  # loads the kernels
    start = perf_counter()
    result = falsify(
        evaluator.system,
        evaluator.space,
        evaluator.rulebook,
        minutes=minutes,
        alpha=ALPHA,
        seed=seed,
        blame="any",
        workers=1,
    )
    return np.array([get_avoidable_scenes(result).count, result.episodes]) * 60 / (perf_counter() - start)


def measure_peer(name, minutes, seed, sampler):
    evaluator = Setup(name, rig=Rig(device="cpu")).build()
    meter, camera = TimedDetector(evaluator.system.perception), BulletRenderer(evaluator.system.renderer.camera)
    evaluator = replace(evaluator, system=replace(evaluator.system, renderer=camera, perception=meter))
    evaluator.evaluate_scenes(evaluator.space.nominal())  # builds the meshes
    search, elapsed, episodes = SearchTrial(evaluator, sampler, seed, 10**9, ALPHA), 0.0, 0
    while elapsed < 60 * minutes:
        start, before = perf_counter(), camera.camera_seconds + meter.seconds
        points, seeds = search.ask(1)
        elapsed += perf_counter() - start
        search.tell(evaluator.judge(evaluator.space.decode(points, seeds)))
        elapsed, episodes = elapsed + camera.camera_seconds + meter.seconds - before, episodes + 1
    return np.array([search.get_scenes().count, episodes]) * 60 / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", default=["lead-brake", "stopped-car", "pedestrian-crossing"])
    parser.add_argument("--samplers", nargs="+", default=VERIFAI)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="searches at a time, each on a core")
    options = parser.parse_args()
    print_row("Scenario", "Search", "Episodes a minute", "Counterexamples a minute", "Ours / this", header=True)
    with ProcessPoolExecutor(options.jobs) as pool:
        jobs = {}
        for name in options.scenarios:
            jobs[name, "ours"] = [pool.submit(measure_falsifier, name, options.minutes, seed) for seed in options.seeds]
            for sampler in options.samplers:
                jobs[name, sampler] = [
                    pool.submit(measure_peer, name, options.minutes, seed, sampler) for seed in options.seeds
                ]
        for (name, search), runs in jobs.items():
            counts, episodes = np.transpose([run.result() for run in runs])
            falsifier_rate = np.mean([run.result()[0] for run in jobs[name, "ours"]])
            ratio = (
                "" if search == "ours" else f"{falsifier_rate / counts.mean():.3g}" if counts.any() else "none found"
            )
            print_row(
                f"`{name}`" * (search == "ours"),
                search,
                f"{episodes.mean():,.0f}",
                format_mean_and_range(counts, 1),
                ratio,
            )


if __name__ == "__main__":
    main()
