"""What more processes give, and what a long run costs. Each measurement is a process of its own.

python benchmarks/scale.py workers    the search with 1 worker, with 2, and by default
python benchmarks/scale.py million    time an episode and peak memory, at 10,000 episodes and at a million
python benchmarks/scale.py driver     the driver's own time an episode, which bounds any cluster

`workers` uses every core, so leave OMP_NUM_THREADS and NUMBA_NUM_THREADS unset. Its seconds include their start.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from falsifier import Real, Setup, Space, falsify

SCENIC = str(Path(__file__).parents[1] / "examples/scenic/lead_car.scenic")
BUDGETS = {"robot-approach": 480, "lead-brake": 1400, SCENIC: 500}


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def read_resident_megabytes(pid):
    """Of a process and its descendants, with each page that they share counted once. Linux only."""
    with suppress(OSError, IndexError):
        megabytes = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
        children = (
            child for entry in Path(f"/proc/{pid}/task").glob("*/children") for child in entry.read_text().split()
        )
        return megabytes + sum(map(read_resident_megabytes, children))
    return 0


def measure_search(scenario, budget, workers):
    sizes = [0]

    def poll_memory():
        while True:
            sizes.append(read_resident_megabytes(os.getpid()))
            time.sleep(2)

    threading.Thread(target=poll_memory, daemon=True).start()
    result = Setup(scenario).run(budget=budget, workers=workers)
    return result.seconds, max(sizes), result.counterexamples


def benchmark_workers(arguments):
    print("| Scenario | Episodes | 1 worker | 2 workers | Default | 2 / 1 | Default / 1 | MB: 1, 2, default |")
    print("|---" * 8 + "|")
    for scenario in arguments.scenarios or BUDGETS:
        budget = max(4, round(BUDGETS.get(scenario, 500) * arguments.scale))
        run_in_subprocess(measure_search, scenario, 2, 1)  # compiles the kernels
        seconds, sizes, counterexamples = zip(
            *(run_in_subprocess(measure_search, scenario, budget, entry) for entry in (1, 2, None)), strict=True
        )
        assert counterexamples[0] == counterexamples[1] == counterexamples[2], "the counterexamples differ"
        cells = [f"{entry:.1f} s" for entry in seconds] + [f"{seconds[0] / entry:.2f}x" for entry in seconds[1:]]
        memory = ", ".join(f"{entry:,.0f}" for entry in sizes)
        print(f"| `{Path(scenario).name}` | {budget:,} | {' | '.join(cells)} | {memory} |", flush=True)


def simulate_corner(scenes):
    """Costs next to nothing. 6% of the space fails."""
    return {"time": np.zeros(1), "margin": (2.3 - scenes["x0"] - scenes["x1"] - scenes["x2"])[:, None]}


def measure_overhead(factors, search, budget, workers=1):
    """The driver's CPU microseconds an episode, its peak megabytes, and the counterexamples, of a stored run."""
    space = Space(**{f"x{index}": Real(0, 1) for index in range(factors)})
    falsify(simulate_corner, space, "margin > 0", budget=200, search=search)  # imports
    with tempfile.TemporaryDirectory() as directory:
        started = time.process_time()
        result = falsify(
            simulate_corner, space, "margin > 0", budget=budget, search=search, out=directory, workers=workers
        )
        elapsed = time.process_time() - started
    return 1e6 * elapsed / budget, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, result.found


def benchmark_long_run(arguments):
    short_budget, long_budget = round(10_000 * min(1, 10 * arguments.scale)), round(1_000_000 * arguments.scale)
    print(
        f"| Search | Factors | µs at {short_budget:,} | µs at {long_budget:,} | Ratio | Peak MB | Counterexamples |\n"
        + "|---" * 7
        + "|"
    )
    for search in arguments.searches:
        for factors in arguments.factors:
            (short, _, _), (long, peak, counterexamples) = (
                run_in_subprocess(measure_overhead, factors, search, entry) for entry in (short_budget, long_budget)
            )
            cells = f"{short:.0f} | {long:.0f} | {long / short:.2f} | {peak:,.0f} | {counterexamples:,}"
            print(f"| {search} | {factors} | {cells} |", flush=True)


def benchmark_driver(arguments):
    print("| Search | Factors | The driver's µs an episode | Episodes a second at most |\n" + "|---" * 4 + "|")
    for search in arguments.searches:
        for factors in arguments.factors:
            cost = run_in_subprocess(measure_overhead, factors, search, round(20_000 * arguments.scale), 2)[0]
            print(f"| {search} | {factors} | {cost:.0f} | {1e6 / cost:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["workers", "million", "driver"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies every budget")
    parser.add_argument("--scenarios", nargs="+")
    parser.add_argument("--searches", nargs="+", default=["default", "sobol"])
    parser.add_argument("--factors", nargs="+", type=int, default=[5, 12])
    arguments = parser.parse_args()
    {"workers": benchmark_workers, "million": benchmark_long_run, "driver": benchmark_driver}[arguments.part](arguments)


if __name__ == "__main__":
    main()
