"""How the monitor's cost grows with the samples and with the window. It needs no peer.

Each case runs in a new process, since what the allocator kept from one case changes the page faults of the next.
"""

import argparse
import math
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from falsifier.monitors import parse

FORMULAS = {
    "invariant": "always (d > 2)",
    "response": "always (d < 10 implies eventually[0:{window}] a < -1)",
    "until": "(d > 2) until[0:{window}] (a < -1)",
}
WINDOW = 20
Trace = dict[str, np.ndarray]


def make_trace(episodes: int, samples: int) -> Trace:
    random = np.random.default_rng(0)
    shape = (episodes, samples)
    return {"time": np.arange(float(samples)), "d": random.uniform(0, 30, shape), "a": random.normal(0, 1, shape)}


def measure_min_time(run: Callable[[], Any], seconds: float) -> tuple[float, Any]:
    """The least CPU time of as many runs as fit in `seconds`, and the result."""
    best, deadline = math.inf, time.process_time() + seconds
    while True:
        start = time.process_time()
        result = run()
        best = min(best, time.process_time() - start)
        if time.process_time() > deadline:
            return best, result


def measure_cost(kind: str, samples: int, window: int, seconds: float) -> float:
    run = partial(parse(FORMULAS[kind].format(window=window)).signal, make_trace(1, samples))
    run()
    return measure_min_time(run, seconds)[0]


def is_tiny(description: str | None) -> bool:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    return parser.parse_args().tiny


def main() -> None:
    samples, seconds = (1200, 0.0) if is_tiny(__doc__) else (100_000, 0.4)
    print(f"\nCost against one trace of {samples:,} samples and a window of {WINDOW}")
    print(f"  {'':12}{'10x samples':>14}{'10x window':>14}{'100x window':>14}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind, text in FORMULAS.items():
            cases = [(samples, WINDOW), (10 * samples, WINDOW)]
            cases += [(samples, times * WINDOW) for times in (10, 100) if "window" in text]
            base, *others = (pool.apply(measure_cost, (kind, *case, seconds)) for case in cases)
            print(f"  {kind:12}" + "".join(f"{elapsed / base:13.2f}x" for elapsed in others))


if __name__ == "__main__":
    main()
