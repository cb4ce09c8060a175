"""Seconds and peak memory of each command as a user types it, on a usual input and on one ten times as large.

.venv/bin/python benchmarks/commands.py
"""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from search_scores import print_row

from falsifier import open_run

ROOT = Path(__file__).resolve().parents[1]
DIRECTORIES = {"EXAMPLES": ROOT / "examples", "SHARED": ROOT.parent / "shared/data/acasxu"}

# Each with the usual N, or None if it has no size. The runs that others read come first.
COMMANDS = {
    "run EXAMPLES/braking.py --budget {n} --out plain-{n}": 2000,
    "run slow-car --budget {n} --out camera-{n}": 60,
    "--help": None,
    "list": None,
    "new mine": None,
    "show plain-{n}": 2000,
    "report plain-{n}": 2000,
    "export plain-{n} --format csv": 2000,
    "compare plain-{n} plain-2000": 2000,
    "shrink plain-{n} ID": 2000,
    "suite add plain-{n} {n}.toml": 2000,
    "suite check 2000.toml --neighbours {n}": 100,
    "risk EXAMPLES/braking.py --budget {n}": 2000,
    "replay camera-600 ID": None,
    "render cyclist --count {n} --size 640x360 --out frames-{n}": 50,
    "train lane --steps {n} --out {n}.safetensors": 10,
    "monitor always(d<10->eventually[0:2](a<0)) {n}.csv": 100_000,
    "attack model.pt2 digits.npz --radius 0.1 --count {n} --out attack-{n}": 100,
    "verify SHARED/ACASXU_run2a_2_4_batch_2000.onnx SHARED/prop_3.vnnlib": None,
}


def measure_command(arguments):
    """Seconds, and the megabytes of its largest process."""
    start = perf_counter()
    with open("screen.txt", "w+") as log:
        command = subprocess.Popen([sys.executable, "-m", "falsifier", *arguments], stdout=log, stderr=log)
        _, status, usage = os.wait4(command.pid, 0)
    if os.waitstatus_to_exitcode(status) > 1:
        sys.exit(f"{arguments} failed:\n{Path('screen.txt').read_text()}")
    return perf_counter() - start, usage.ru_maxrss / 1024


def write_inputs():
    import torch
    from sklearn.datasets import load_digits

    rng, digits = np.random.default_rng(0), load_digits()
    for rows in (100_000, 1_000_000):
        log = np.column_stack([np.arange(rows) / 100, rng.uniform(0, 100, rows), rng.normal(size=rows)])
        np.savetxt(f"{rows}.csv", log, "%.3f", ",", header="time,d,a", comments="")
    x, y = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    np.savez("digits.npz", x=x, y=y)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), "model.pt2")


def build_arguments(line, n):
    arguments = line.format(n=n).split()
    for name, directory in DIRECTORIES.items():
        arguments = [word.replace(name, str(directory)) for word in arguments]
    return [str(open_run(arguments[1]).counterexamples[0].id) if word == "ID" else word for word in arguments]


def main():
    print_row("Command", "N", "Seconds", "MB", "Seconds at 10 N", "MB", header=True)
    with TemporaryDirectory() as scratch, chdir(scratch):
        with ProcessPoolExecutor(1) as executor:  # a command's peak memory counts that of the process that starts it
            executor.submit(write_inputs).result()
        for line, n in COMMANDS.items():
            costs = [measure_command(build_arguments(line, size)) for size in ((n, 10 * n) if n else (None,))]
            cells = [cell for seconds, size in costs for cell in (f"{seconds:.3g}", f"{size:,.0f}")]
            shown = line.format(n="N").partition(" --out")[0].replace("EXAMPLES/", "").replace("SHARED/", "")
            print_row(f"`{shown}`", f"{n:,}" if n else "", *[*cells, "", ""][:4])


if __name__ == "__main__":
    main()
