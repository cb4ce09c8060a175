"""Build time and size of the report of a long run: python benchmarks/report.py [EPISODES]

The run is of a cheap system over the factors of lead-brake. Its recordings are those of a real camera run, in the
noisiest weather, stored under the ids of its own counterexamples.
"""

import sys
import tempfile
import time
from dataclasses import replace

from falsifier import Rig, Setup, analyse, falsify, write_report
from falsifier.analysis.selection import select_diverse
from falsifier.report.capture import MAX_CLIP_COUNT, capture_clips
from falsifier.report.clips import store_clips
from falsifier.scenarios.library.lead_brake import space


def simulate_gap(scenes):
    return {"time": [0], "gap": (1.6 - scenes["fog"] - scenes["speed"] / 80)[:, None]}


episodes = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
camera = Setup("lead-brake", {"noise": 1, "rain": 1}, "always (gap > 0) and eventually (gap > 99)", Rig("truth"))
clips, _ = capture_clips(camera.run(budget=64, search="sobol"), None)
with tempfile.TemporaryDirectory() as folder:
    result = falsify(simulate_gap, space, "always (gap > 0)", budget=episodes, search="sobol", out=folder)
    chosen = select_diverse(result, analyse(result), MAX_CLIP_COUNT)
    store_clips(folder, [replace(clip, id=found.id) for clip, found in zip(clips, chosen, strict=False)])
    started = time.perf_counter()
    size = write_report(folder).stat().st_size
    print(f"{episodes:,} episodes, {len(clips)} recordings: {time.perf_counter() - started:.1f} s, {size / 1e6:.1f} MB")
