"""Prints a digest of the traces of every built-in scenario and example, to compare two commits.

python benchmarks/trace_digests.py > digests.txt
"""

import hashlib
from pathlib import Path

import numpy as np

from falsifier import Rig, Setup
from falsifier.scenarios import LIBRARY

EPISODE_COUNT = 6


def list_setups():
    programs = [str(path) for path in sorted(Path("examples/scenic").glob("*.scenic"))]
    systems = [f"examples/{name}.py" for name in ("braking", "chasing_cars", "water_tank")]
    yield from (Setup(name) for name in [*LIBRARY, *programs, *systems])
    yield from (Setup(name, rig=Rig(detector="truth")) for name in LIBRARY)
    yield Setup("cut-in", rig=Rig(physics="bullet"))
    yield Setup("stopped-car", spec="always (ttc < 1 implies eventually[0:2] speed < 1 m/s)")
    yield Setup("stopped-car", rig=Rig("examples/my_detector.py:detect"))
    yield Setup("examples/scenic/own_brake.scenic", rig=Rig(controller="scenic"))


for setup in list_setups():
    subject = setup.build()
    scenes = subject.space.sample(EPISODE_COUNT, np.random.default_rng(0))
    played, traces = subject.trace_scenes(scenes)
    signals = [trace and sorted((name, values.tolist()) for name, values in trace.items()) for trace in traces]
    results = signals, played.diagnosis.tolist(), subject.judge(scenes).blame.tolist()
    print(setup.scenario, hashlib.sha256(repr(results).encode()).hexdigest()[:16], played.outcome.tolist(), flush=True)
