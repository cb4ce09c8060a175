"""Runs a short search on every Scenic program under a folder, unedited, and counts those that run.

    python benchmarks/scenic_examples.py FOLDER [--detector truth] [--controller scenic]

A program runs if at least one episode is judged and none ends in an error.
"""

import argparse
from collections import Counter
from pathlib import Path

from falsifier.errors import FalsifierError
from falsifier.loop.system_config import Rig
from falsifier.run_config import Setup


def run_program(path: Path, rig: Rig, budget: int) -> tuple[str, str]:
    try:
        result = Setup(path, rig=rig).run(budget=budget)
    except FalsifierError as error:
        return "no map" if str(error).endswith("correct `param map`.") else "stops", str(error)
    counts = ", ".join(f"{getattr(result, name)} {name}" for name in ("passed", "failed", "rejected", "errors"))
    ran = result.passed + result.failed > 0 and not result.errors
    return "runs" if ran else "stops", f"{counts} {result.first_error or ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget", type=int, default=4)
    parser.add_argument("--detector")
    parser.add_argument("--controller")
    options = parser.parse_args()
    rig, counts = Rig(detector=options.detector, controller=options.controller), Counter()
    for path in sorted(options.folder.rglob("*.scenic")):
        name = path.relative_to(options.folder)
        outcome, detail = run_program(path, rig, options.budget)
        counts[name.parts[0] if name.parent.name else ".", outcome] += 1
        print(f"{outcome:7}{name}: {detail}", flush=True)
    for (directory, outcome), count in sorted(counts.items()):
        print(f"{directory}: {count} {outcome}")


if __name__ == "__main__":
    main()
