"""ACAS Xu: `falsifier verify` against the published verdicts, and beside Marabou on a seeded sample.

    .venv/bin/python benchmarks/acasxu.py              # all 186 instances
    .venv/bin/python benchmarks/acasxu.py --marabou    # 30 of them on both sides; needs `make peers`

Our time is that of one process for the whole list, start-up included. Marabou's is its own command, once an instance.
A time-out counts as the cap. Every `sat` of ours is checked here, under onnxruntime, with a reader of its own.
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

ROOT = Path(__file__).resolve().parents[1]
MARABOU = ROOT / ".peers/verifiers/bin/Marabou"


def violates_property(network: Path, spec: Path, inputs: list[float]) -> bool:
    """Whether the input is of float32 numbers, and meets every assertion together with onnxruntime's outputs."""
    session = onnxruntime.InferenceSession(network)
    x = np.array(inputs, np.float32)
    (y,) = session.run(None, {session.get_inputs()[0].name: x.reshape(1, 1, 1, -1)})
    values = {
        f"{kind}_{index}": float(entry)
        for kind, side in (("X", x), ("Y", y.ravel()))
        for index, entry in enumerate(side)
    }
    operations = {"and": all, "or": any, "<=": lambda pair: pair[0] <= pair[1], ">=": lambda pair: pair[0] >= pair[1]}
    operations |= {"assert": all, "declare-const": lambda _: True}
    stack: list[list] = [[]]
    for token in re.findall(r"[()]|[^\s()]+", re.sub(";.*", "", spec.read_text())):
        if token == "(":
            stack.append([])
        elif token == ")":
            name, *operands = stack.pop()
            stack[-1].append(operations[name](operands))
        else:
            stack[-1].append(values.get(token, token) if token[0].isalpha() or token in operations else float(token))
    return x.tolist() == inputs and all(stack[0])


def make_affinity_options(cores: int) -> dict:
    allowed = sorted(os.sched_getaffinity(0))
    if cores > len(allowed):
        sys.exit(f"There are only {len(allowed)} cores.")
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(cores))
    return {"env": os.environ | threads, "preexec_fn": lambda: os.sched_setaffinity(0, allowed[:cores]), "text": True}


def run_falsifier(instances: list[dict], timeout: float, cores: int) -> tuple[list[dict], float]:
    """The command prints each instance as it finishes."""
    with tempfile.TemporaryDirectory() as directory:
        list_path = Path(directory, "instances.csv")
        with list_path.open("w", newline="") as file:
            csv.writer(file).writerows((entry["network"], entry["property"]) for entry in instances)
        command = [sys.executable, "-m", "falsifier", "verify", str(list_path), "--timeout", str(timeout), "--json"]
        start = time.perf_counter()
        process = subprocess.run(command, stdout=subprocess.PIPE, check=True, **make_affinity_options(cores))
        return json.loads(process.stdout), time.perf_counter() - start


def run_marabou(instance: dict, timeout: float, cores: int) -> dict:
    command = [MARABOU, instance["network"], instance["property"], "--verbosity=0"]
    command += ["--snc", f"--num-workers={cores}", "--initial-divides=4"] if cores > 1 else []
    start = time.perf_counter()
    try:
        lines = subprocess.run(
            command, capture_output=True, timeout=timeout, **make_affinity_options(cores)
        ).stdout.splitlines()
    except subprocess.TimeoutExpired:
        return {"verdict": "timeout", "seconds": timeout}
    verdict = next((line for line in lines if line in ("sat", "unsat")), "error")
    return {"verdict": verdict, "seconds": time.perf_counter() - start}


def format_summary(name: str, cores: int, instances: list[dict], results: list[dict], seconds: float) -> str:
    pairs = [(result["verdict"], entry["verdict"]) for result, entry in zip(results, instances, strict=True)]
    right, wrong = sum(a == b for a, b in pairs), sum({a, b} == {"sat", "unsat"} for a, b in pairs)
    times = [result["seconds"] for result in results]
    counts = f"{cores:6}{right:7}{wrong:7}{len(pairs) - right - wrong:6}"
    return f"{name:10}{counts}{seconds:10.1f}{np.median(times):10.2f}{max(times):11.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data/acasxu")
    parser.add_argument("--marabou", action="store_true", help="run Marabou too, by default on a sample of 30")
    parser.add_argument("--sample", type=int, help="how many instances to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression for 'NETWORK PROPERTY'")
    parser.add_argument("--timeout", type=float, default=116, help="seconds for each instance, on both sides")
    parser.add_argument("--cores", type=int, default=1, help="ours")
    parser.add_argument("--peer-cores", type=int, default=1, help="Marabou's; above 1 it splits and conquers")
    options = parser.parse_args()
    if options.marabou and not MARABOU.exists():
        sys.exit("Marabou is missing: run `make peers`.")

    with (options.data / "expected.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if re.search(options.only, f"{row['network']} {row['property']}")]
    if count := options.sample or (30 if options.marabou else 0):
        rows = random.Random(options.seed).sample(rows, min(count, len(rows)))
    instances = [row | {key: options.data.resolve() / row[key] for key in ("network", "property")} for row in rows]

    results, seconds = run_falsifier(instances, options.timeout, options.cores)
    table = [format_summary("falsifier", options.cores, instances, results, seconds)]
    if options.marabou:
        peer_results = []
        for entry in instances:
            peer_results.append(result := run_marabou(entry, options.timeout, options.peer_cores))
            names = f"{entry['network'].name}  {entry['property'].name}"
            print(f"Marabou {result['verdict']:8}{result['seconds']:8.2f} s  {names}", file=sys.stderr, flush=True)
        total = sum(result["seconds"] for result in peer_results)
        table += [format_summary("Marabou", options.peer_cores, instances, peer_results, total)]
        table += [f"Marabou's time is {total / seconds:.1f} times ours."]

    satisfiable = [entry for entry in results if entry["verdict"] == "sat"]
    checked = sum(
        violates_property(Path(entry["network"]), Path(entry["property"]), entry["inputs"]) for entry in satisfiable
    )
    slowest = max(results, key=lambda result: result["seconds"])
    print(f"{len(instances)} instances, capped at {options.timeout:g} s each")
    print(f"{'':10} cores  right  wrong  open   total s  median s  slowest s", *table, sep="\n")
    print(f"{checked} of our {len(satisfiable)} counterexamples hold under onnxruntime.")
    print(f"Our slowest: {Path(slowest['network']).name} with {Path(slowest['property']).name}.")
    agreed = all(result["verdict"] == entry["verdict"] for result, entry in zip(results, instances, strict=True))
    sys.exit(0 if agreed and checked == len(satisfiable) else 1)


if __name__ == "__main__":
    main()
