"""Finds the predicate and the time that decided a result, by following its value down the formula."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.monitors.evaluate import Mode, compute_window_ranges, evaluate_all_nodes, evaluate_first_sample
from falsifier.monitors.formula import PREDICATES, SHIFTS, Formula, Node
from falsifier.monitors.traces import TraceBatch

_MAX_REASONS = 3


@dataclass(frozen=True)
class Explanation:
    """The outcome of one episode and the predicate that determined it. `str()` formats it as a sentence.

    `robustness` is the value at the first sample, `time` is that of the deciding sample in seconds, and `reason` is
    the clause that names the predicate and its signal values.
    """

    outcome: str
    """`passed`, `failed` or `inconclusive`."""
    robustness: float
    predicate: str
    """The part of the formula that decided: a predicate, or an operator that found no sample to look at."""
    time: float
    values: Mapping[str, float]
    """The predicate's signals at that time."""
    reason: str
    read_once: tuple[str, ...] = ()
    """The predicates that were read at one sample only, although the trace has several."""

    def __str__(self) -> str:
        sentence = f"{self.outcome.capitalize()} with robustness {self.robustness:.6g}: {self.reason}."
        return f"{sentence} {describe_single_reads(self.read_once)}" if self.read_once else sentence


def describe_single_reads(predicates: Iterable[str]) -> str:
    """Return the sentence that names the `predicates` that a verdict read at one sample only."""
    return "Read only once, and not at every sample: " + ", ".join(f"'{text}'" for text in predicates) + "."


def explain_episode(formula: Formula, batch: TraceBatch) -> Explanation:
    """Return the explanation of `formula` on `batch`, which must hold one episode."""
    values = evaluate_all_nodes(formula, batch, Mode.VERDICT)
    batch.raise_errors()
    builder = _ExplanationBuilder(batch, values)
    verdict = builder.get_value(formula.root, 0)
    node, sample, reason = builder.find_cause(formula.root, 0)
    reasons = [reason]
    if verdict < 0:
        reasons += [builder.find_cause(*cause)[2] for cause in builder.other_causes[: _MAX_REASONS - 1]]
    return Explanation(
        outcome="passed" if verdict > 0 else "failed" if verdict < 0 else "inconclusive",
        robustness=float(evaluate_first_sample(formula, batch)[0]) + 0.0,
        predicate=node.text,
        time=batch.get_time(0, sample),
        values=builder.get_signals(node, sample),
        reason=", and ".join(dict.fromkeys(reasons)),
        read_once=formula.single_sample_predicates if builder.size > 1 else (),
    )


class _ExplanationBuilder:
    def __init__(self, batch: TraceBatch, values: Mapping[Node, Any]) -> None:
        self.batch, self.values, self.size = batch, values, int(batch.length[0])
        self.other_causes: list[tuple[Node, int]] = []
        """The branches not taken that had to agree, such as the premise of a broken `implies`."""

    def get_value(self, node: Node, sample: int) -> float:
        return float(self.values[node][0, sample])

    def format_time(self, sample: int) -> str:
        return self.batch.format_time(0, sample)

    def get_signals(self, node: Node, sample: int) -> dict[str, float]:
        names = Formula(node).signals if node.op in PREDICATES else ()
        return {name: float(self.batch.signals[name][0, sample]) for name in names}

    def find_cause(self, node: Node, sample: int) -> tuple[Node, int, str]:
        """Return the source node that determines the value, its sample index, and a clause that describes it."""
        source_node, remark = node, ""
        while node.op not in PREDICATES:
            source_node = node if node.text else source_node
            step = self.find_source(node, sample)
            if step is None:
                return (
                    source_node,
                    sample,
                    self.describe_missing_samples(source_node, sample, self.get_value(node, sample)),
                )
            if node.op in ("eventually", "once") and self.get_value(node, sample) < 0:
                first, stop = self.get_window(node, sample)
                remark = f", the best from {self.format_time(first)} to {self.format_time(stop - 1)}"
            node, sample = step
        state = "true" if self.get_value(node, sample) > 0 else "false"
        signal_text = ", ".join(f"{name} = {value:.6g}" for name, value in self.get_signals(node, sample).items())
        details = f" ({signal_text}{remark})" if signal_text else ""
        return node, sample, f"'{node.text}' is {state} at {self.format_time(sample)}{details}"

    def describe_missing_samples(self, node: Node, sample: int, value: float) -> str:
        subject = f"'{node.text}' at {self.format_time(sample)}"
        if value == 0:
            return f"the trace ends at {self.format_time(self.size - 1)}, before {subject} is decided"
        return f"{subject} has no sample to look at"

    def get_window(self, node: Node, sample: int) -> tuple[int, int]:
        if node.op in ("always", "eventually") and node.is_unbounded:
            return sample, self.size
        first, stop = compute_window_ranges(node, self.batch, sample + 1)
        return int(first[0, sample]), min(int(stop[0, sample]), self.size)

    def find_source(self, node: Node, sample: int) -> tuple[Node, int] | None:
        """The argument and the sample from which the node has its value, if there is one."""
        value = self.get_value(node, sample)
        if node.op == "not":
            return node.args[0], sample
        if node.op in ("and", "or"):
            other, chosen = node.args if self.get_value(node.args[1], sample) == value else node.args[::-1]
            if (value < 0) if node.op == "or" else (value > 0):
                self.other_causes.append((other, sample))
            return chosen, sample
        if node.op == "initially":
            return node.args[0], 0
        if node.op in SHIFTS:
            sample += 1 if node.op == "next" else -1
            return (node.args[0], sample) if 0 <= sample < self.size else None
        first, stop = self.get_window(node, sample)
        if len(node.args) == 1:
            return self.find_sample(node.args[0], first, stop, value)
        return self.find_until_source(node, sample, first, stop) if first < stop else None

    def find_until_source(self, node: Node, sample: int, first: int, stop: int) -> tuple[Node, int] | None:
        left, right = node.args
        value = self.get_value(node, sample)
        path = np.arange(sample, stop) if node.op == "until" else np.arange(sample, first - 1, -1)
        left_minimum = np.minimum.accumulate(np.concatenate([[np.inf], self.values[left][0, path[:-1]]]))
        right_values = self.values[right][0, path]
        best = np.flatnonzero((path >= first) & (path < stop) & (np.minimum(left_minimum, right_values) == value))
        if not len(best):
            return None
        if right_values[best[0]] == value:
            return right, int(path[best[0]])
        return left, int(path[np.argmax(left_minimum == value) - 1])

    def find_sample(self, node: Node, first: int, stop: int, value: float) -> tuple[Node, int] | None:
        matches = np.flatnonzero(self.values[node][0, first:stop] == value)
        return (node, first + int(matches[0])) if len(matches) else None
