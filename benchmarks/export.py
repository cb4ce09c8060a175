"""Frames a second and peak memory of `falsifier export`, as a whole command, for a small and a large set.

.venv/bin/python benchmarks/export.py [RUN] [--frames 5000 50000]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from search_scores import print_row

from falsifier import Mix, Setup, open_run
from falsifier.export.training_set import select_perception_failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?", help="by default a new run of lead-brake, with 700 episodes")
    parser.add_argument("--frames", nargs="+", type=int, default=[0, 5000, 50000], help="0 is the default export")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run = options.run or Setup("lead-brake").run(budget=700, out=Path(scratch, "run")).folder
        counterexample_count = len(select_perception_failures(open_run(run)))
        print_row("Variations", "Frames", "Seconds", "Frames a second", "Peak memory, MB", header=True)
        for frames in options.frames:
            variations = max(0, round(frames / counterexample_count) - Mix.frames)
            arguments = [
                "export",
                run,
                "--format=coco",
                f"--variations={variations}",
                f"--out={scratch}/{frames}",
                "--json",
            ]
            start = perf_counter()
            with subprocess.Popen([sys.executable, "-m", "falsifier", *arguments], stdout=subprocess.PIPE) as command:
                count = json.load(command.stdout)["frames"]
                _, _, usage = os.wait4(command.pid, 0)
            seconds = perf_counter() - start
            print_row(
                variations, f"{count:,}", f"{seconds:.1f}", f"{count / seconds:.0f}", f"{usage.ru_maxrss / 1024:,.0f}"
            )


if __name__ == "__main__":
    main()
