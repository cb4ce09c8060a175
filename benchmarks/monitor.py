"""The temporal-logic monitor beside its peers, and how its cost grows.

    .peers/monitors/bin/python benchmarks/monitor.py    # an environment with benchmarks/peers/monitors.txt

Everyone gets one thread, a formula parsed beforehand, and the data in the form that it takes: arrays, lists or
dictionaries. Our answers must equal RTAMT's at every sample. A peer counts as correct if it agrees at the first sample
of every trace. The ratio is for our `signal`, which gives the robustness at every sample as the peers do.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import argus
import monitor_scaling
import numpy as np
import reelay
import rtamt
import torch
from monitor_scaling import FORMULAS, WINDOW, Trace, is_tiny, make_trace, measure_min_time
from stlcgpp import formula as stlcg

from falsifier.monitors import parse

Run = Callable[[], Any]
"""Gives a row for each trace, which begins with the robustness at the first sample."""


def split_episodes(trace: Trace) -> list[tuple[list[float], list[float]]]:
    return list(zip(trace["d"].tolist(), trace["a"].tolist(), strict=True))


def prepare_rtamt(kind: str, trace: Trace) -> Run:
    spec = rtamt.StlDiscreteTimeOfflineSpecification()
    spec.declare_var("d", "float")
    spec.declare_var("a", "float")
    spec.spec = FORMULAS[kind].format(window=WINDOW).replace("-1", "(-1)")
    spec.parse()
    times, episodes = trace["time"].tolist(), split_episodes(trace)
    # RTAMT changes the lists that it is given.
    return lambda: [
        [value for _, value in spec.evaluate({"time": times[:], "d": d[:], "a": a[:]})] for d, a in episodes
    ]


def prepare_argus(kind: str, trace: Trace) -> Run:
    texts = {
        "invariant": "G (d > 2.0)",
        "response": f"G ((d < 10.0) -> F[0.0, {WINDOW}.0] (a < -1.0))",
        "until": f"(d > 2.0) U[0.0, {WINDOW}.0] (a < -1.0)",
    }
    formula, times = argus.parse_expr(texts[kind]), trace["time"].tolist()
    names = "d" if kind == "invariant" else "da"
    episodes = [
        [list(zip(times, values, strict=True)) for values in entry[: len(names)]] for entry in split_episodes(trace)
    ]

    def evaluate_episode(episode: list[Any]) -> list[float]:
        signals = (argus.FloatSignal.from_samples(entry, interpolation_method="constant") for entry in episode)
        named = argus.Trace(dict(zip(names, signals, strict=True)))
        return [argus.eval_robust_semantics(formula, named, interpolation_method="constant").at(0.0)]

    return lambda: [evaluate_episode(entry) for entry in episodes]


def prepare_reelay(kind: str, trace: Trace) -> Run:
    """Reelay has only past operators, so it gets the mirrored formula and the trace backwards.

    Its monitors cannot be reset and are slow to build, so a batch is timed on its first 50 traces.
    """
    pattern = {
        "invariant": "historically {d > 2}",
        "response": f"historically ({{d < 10}} implies once[0:{WINDOW}] {{a < -1}})",
        "until": f"{{d > 2}} since[0:{WINDOW}] {{a < -1}}",
    }[kind]
    episodes = [[{"d": d, "a": a} for d, a in zip(*entry, strict=True)][::-1] for entry in split_episodes(trace)[:50]]

    def evaluate_episode(episode: list[dict[str, float]]) -> list[float]:
        update = reelay.discrete_timed_monitor(pattern, semantics="robustness", condense=False).update
        return [[update(sample) for sample in episode][-1]["value"]]

    return lambda: [evaluate_episode(entry) for entry in episodes]


def prepare_stlcgpp(kind: str, trace: Trace, variant: str) -> Run | None:
    """`variant` picks its masking or its recurrent operators."""
    if trace["time"].size > 1000:  # Masking needs memory quadratic in the samples, and recurrence a call for each.
        return None
    always, eventually, until = (getattr(stlcg, name + variant) for name in ("Always", "Eventually", "Until"))
    d, a, next_a = (stlcg.Predicate(str(column), lambda state, c=column: state[:, c]) for column in range(3))
    if kind == "invariant":
        formula = always(d > 2.0)
    elif kind == "response":
        formula = always(stlcg.Implies(d < 10.0, eventually(a < -1.0, interval=[0, WINDOW])))
    else:  # Its until needs the left side at the instant when the right side holds, so the right side is shifted.
        formula = stlcg.Or(a < -1.0, until(d > 2.0, next_a < -1.0, interval=[0, WINDOW - 1]))
    shifted = np.pad(trace["a"][:, 1:], ((0, 0), (0, 1)), constant_values=1e9)
    states = torch.tensor(np.stack([trace["d"], trace["a"], shifted], axis=-1), dtype=torch.float32)
    if variant:  # The recurrent operators take time backwards.
        backwards = states.flip(1)
        return lambda: torch.vmap(partial(formula, padding="last"))(backwards).flip(1).numpy()
    return lambda: torch.vmap(formula, chunk_size=4 if kind == "until" else 16)(states).numpy()


PEERS: dict[str, Callable[[str, Trace], Run | None]] = {
    "rtamt": prepare_rtamt,
    "argus": prepare_argus,
    "reelay": prepare_reelay,
    "stlcgpp masking": partial(prepare_stlcgpp, variant=""),
    "stlcgpp recurrent": partial(prepare_stlcgpp, variant="Recurrent"),
}


def compare_monitors(kind: str, episodes: int, samples: int, seconds: float) -> None:
    trace, spec = make_trace(episodes, samples), parse(FORMULAS[kind].format(window=WINDOW))
    expected = spec.signal(trace)
    print(f"\n{spec.text}, {episodes:,} x {samples:,} samples, in thousands of samples per CPU second")

    def measure_throughput(name: str, run: Run) -> tuple[float, Any]:
        elapsed, result = measure_min_time(run, seconds)
        elapsed *= episodes / len(result)
        print(f"  {name:24}{episodes * samples / elapsed / 1000:12,.0f}")
        return elapsed, result

    falsifier_seconds, _ = measure_throughput("falsifier signal", partial(spec.signal, trace))
    measure_throughput("falsifier robustness", partial(spec.robustness, trace))
    correct = {}
    for name, prepare in PEERS.items():
        try:
            run = prepare(kind, trace)
            if run is None:
                continue
            # A small trace finds a wrong peer out before minutes are spent on it.
            small = make_trace(4, 60)
            if not matches_expected(prepare(kind, small)(), spec.signal(small)):
                print(f"  {name:24}{'wrong':>12}")
                continue
            elapsed, result = measure_throughput(name, run)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A Rust panic is not an Exception.
            print(f"  {name:24}{'fails':>12}: {type(error).__name__}: {str(error)[:60]!r}")
            continue
        if name == "rtamt":
            np.testing.assert_allclose(expected, result, atol=1e-9)
        if matches_expected(result, expected):
            correct[name] = elapsed
        else:
            print("    with wrong answers")
    assert "rtamt" in correct
    fastest = min(correct, key=correct.__getitem__)
    print(f"  {correct[fastest] / falsifier_seconds:.1f}x the fastest correct peer, {fastest}")


def matches_expected(result: Any, expected: np.ndarray) -> bool:
    return np.allclose(np.array([row[0] for row in result], dtype=float), expected[: len(result), 0], atol=1e-4)


def main() -> None:
    torch.set_num_threads(1)
    episodes, samples, seconds = (8, 1200, 0.0) if is_tiny(__doc__) else (1000, 100_000, 0.4)
    for kind in FORMULAS:
        compare_monitors(kind, episodes, 200, seconds)
        compare_monitors(kind, 1, samples, seconds)
    sys.stdout.flush()
    subprocess.run([sys.executable, monitor_scaling.__file__, *sys.argv[1:]], check=True)


if __name__ == "__main__":
    main()
