"""Evaluates a formula on a batch of traces."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np

from falsifier.monitors.formula import ARITHMETIC, FUTURE_WINDOWS, PREDICATES, RELATIONS, SHIFTS, TERMS, Formula, Node
from falsifier.monitors.traces import TraceBatch, has_nan
from falsifier.monitors.unit_checks import plan_conversions

TIE = 1e-300


class Mode(Enum):
    """Minimum, maximum and negation all commute with taking the sign. So once a predicate's margin of 0 is moved to
    +TIE or -TIE, as it holds or not, the sign of any formula's value is its Boolean meaning."""

    ROBUSTNESS = "the usual quantitative meaning, with windows cut at the end of the trace"
    VERDICT = "ties are broken, and samples that a bounded window misses count as 0, which stands for unknown"
    BOUNDS = "ties are broken, and the trace may go on: the batch holds it twice, for the least and the greatest result"


def evaluate_first_sample(formula: Formula, batch: TraceBatch, mode: Mode = Mode.ROBUSTNESS) -> np.ndarray:
    """Return the value of `formula` at the first sample, shape (B,)."""
    return _evaluate_formula(formula, batch, mode, formula.outermost, keep_all=False)[formula.root][:, 0].copy()


def evaluate_all_samples(formula: Formula, batch: TraceBatch) -> np.ndarray:
    """Return the robustness at every sample, shape (B, T). Values on padding are undefined."""
    return _evaluate_formula(formula, batch, Mode.ROBUSTNESS, frozenset(), keep_all=False)[formula.root]


def evaluate_all_nodes(formula: Formula, batch: TraceBatch, mode: Mode) -> dict[Node, Any]:
    return _evaluate_formula(formula, batch, mode, frozenset(), keep_all=True)


def _evaluate_formula(
    formula: Formula, batch: TraceBatch, mode: Mode, first_only: frozenset[Node], keep_all: bool
) -> dict[Node, Any]:
    if formula.has_units:
        conversions = plan_conversions(formula, tuple(batch.units.items()))
        converted = {name: unit.convert_to_si(batch.signals[name]) for name, unit in conversions.items()}
        batch = replace(batch, signals={**batch.signals, **converted})
    return _FormulaEvaluator(batch, mode).evaluate_nodes(formula, first_only, keep_all)


def compute_window_ranges(node: Node, batch: TraceBatch, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The range of samples [first, stop) that the node's window covers, from each of the first `count`."""
    future = node.op in FUTURE_WINDOWS
    return _import_kernels().compute_windows(
        batch.time, batch.length, count, node.low, node.high, batch.precision, future
    )


def _import_kernels() -> ModuleType:
    # numba is slow to import, and the commonest specs never need it.
    from falsifier.monitors import kernels

    return kernels


@dataclass(frozen=True)
class _FormulaEvaluator:
    batch: TraceBatch
    mode: Mode

    def evaluate_nodes(self, formula: Formula, first_only: frozenset[Node], keep: bool) -> dict[Node, Any]:
        values: dict[Node, Any] = {}
        episodes, samples = self.batch.shape
        with np.errstate(all="ignore"):
            for node in formula.schedule:
                args = [values[argument] for argument in node.args]
                if node.op in TERMS or node.op in PREDICATES:
                    values[node] = self.evaluate_atom(node, args)
                elif node.op in SHIFTS:
                    values[node] = self.apply_shift(node, args[0])
                else:
                    count = 1 if node in first_only else samples
                    reuse = count > 1 and not keep and node in formula.in_place
                    values[node] = args[-1] if reuse else np.empty((episodes, count))
                    self.apply_operator(node, args, values[node])
                for argument in node.args:
                    if not keep and formula.last_user[argument] is node:
                        values.pop(argument, None)
        return values

    def evaluate_atom(self, node: Node, args: list[Any]) -> Any:
        """A predicate gives a new array of shape (B, T). A term may also give a float, or the caller's array."""
        op = node.op
        if op == "number":
            return node.value
        if op == "signal":
            return self.batch.signals[node.name]
        if op in RELATIONS:
            return self.compute_margin(node, *args)
        if op in ARITHMETIC:
            return ARITHMETIC[op](*args)
        if op == "truth":
            return np.full(self.batch.shape, node.value)
        problem = f"Signal {node.text!r} is used as a Boolean, but is neither 0 nor 1"
        holds = args[0] == 1
        if np.count_nonzero(holds) != np.count_nonzero(args[0]):
            self.batch.record_errors(~holds & (args[0] != 0), problem, f" Compare it, as in '{node.text} > 0'.")
        return np.ascontiguousarray(np.where(holds, np.inf, -np.inf))

    def apply_operator(self, node: Node, args: list[np.ndarray], out: np.ndarray) -> None:
        """Fills `out`, which has a column for each sample or only for the first."""
        op, count = node.op, out.shape[1]
        if op == "not":
            operand = args[0][:, :count]
            np.negative(np.roll(operand, len(out) // 2, axis=0) if self.mode is Mode.BOUNDS else operand, out=out)
        elif op in ("and", "or"):
            (np.minimum if op == "and" else np.maximum)(args[0][:, :count], args[1][:, :count], out=out)
        elif op in ("until", "since"):
            self.apply_until(node, args[0], args[1], out)
        else:
            self.apply_extremum(node, args[0], out)
        if op in FUTURE_WINDOWS and self.mode is not Mode.ROBUSTNESS:
            self.add_missing_samples(node, out, args[0])

    def compute_margin(self, node: Node, left: Any, right: Any) -> np.ndarray:
        margin = np.empty(self.batch.shape)
        np.subtract(*((right, left) if node.op in ("<", "<=") else (left, right)), out=margin)
        is_threshold = {argument.op for argument in node.args if math.isfinite(argument.value)} == {"signal", "number"}
        if not is_threshold and has_nan(margin):
            np.copyto(margin, 0.0, where=left == right)  # Equal infinities.
            self.batch.record_errors(np.isnan(margin), f"The arithmetic in {node.text!r} gives NaN")
        if node.op in ("==", "!="):
            np.copysign(margin, -1.0 if node.op == "==" else 1.0, out=margin)
        if self.mode is not Mode.ROBUSTNESS:
            np.copyto(margin, TIE if node.op in ("<=", ">=", "==") else -TIE, where=margin == 0)
        return margin

    def apply_shift(self, node: Node, operand: np.ndarray) -> np.ndarray:
        if node.op == "initially":
            return np.repeat(operand[:, :1], operand.shape[1], axis=1)
        result = np.roll(operand, 1 if node.op == "prev" else -1, axis=1)
        if node.op == "prev":
            result[:, 0] = node.value
        else:
            last = self.get_missing_value()[:, 0] if self.mode is Mode.BOUNDS else node.value
            result[np.arange(len(result)), self.batch.length - 1] = last
        return result

    def apply_extremum(self, node: Node, operand: np.ndarray, out: np.ndarray) -> None:
        batch, count, future = self.batch, out.shape[1], node.op in FUTURE_WINDOWS
        sign = 1.0 if node.op in ("always", "historically") else -1.0
        if not node.is_unbounded:
            _import_kernels().compute_window_extremum(
                operand, batch.length, *compute_window_ranges(node, batch, count), sign, out
            )
        elif count > 1:
            _import_kernels().compute_running_extremum(operand, batch.length, sign, future, out)
        elif future:
            reducer = np.minimum if sign > 0 else np.maximum
            reducer.reduce(operand, axis=1, out=out[:, 0], initial=sign * np.inf, where=batch.valid)
        else:
            out[:] = operand[:, :1]

    def apply_until(self, node: Node, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        length, count, future = self.batch.length, out.shape[1], node.op == "until"
        first, stop = compute_window_ranges(node, self.batch, count)
        _import_kernels().compute_until(left, right, length, first, stop, future, out)
        if node.low > 0:  # The left side must also hold between now and the window.
            now, left_minimum = np.arange(count, dtype=np.int32)[None], np.empty_like(out)
            _import_kernels().compute_window_extremum(
                left, length, *((now, first) if future else (stop, now + 1)), 1.0, left_minimum
            )
            np.minimum(out, left_minimum, out=out)

    def get_missing_value(self) -> np.ndarray:
        """Return the value of a sample past the end of the trace, shape (B, 1)."""
        episodes = self.batch.shape[0]
        if self.mode is Mode.VERDICT:
            return np.zeros((episodes, 1))
        return np.repeat([-np.inf, np.inf], episodes // 2)[:, None]

    def add_missing_samples(self, node: Node, result: np.ndarray, left: np.ndarray) -> None:
        batch, count = self.batch, result.shape[1]
        # On a finished trace an unbounded window means "to the end", and misses something only if it never opens.
        bound = node.low if node.high == math.inf and self.mode is Mode.VERDICT else node.high
        if bound == 0:
            return
        is_truncated = bound == math.inf or _import_kernels().find_truncated_windows(
            batch.time, batch.length, count, bound, batch.precision
        )
        missing = self.get_missing_value()
        if node.op == "until":
            left_minimum = np.empty_like(result)
            self.apply_extremum(Node("always"), left, left_minimum)
            missing = np.minimum(missing, left_minimum)
        (np.minimum if node.op == "always" else np.maximum)(result, missing, out=result, where=is_truncated)
