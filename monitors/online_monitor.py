"""The online monitor, which tells a closed loop which episodes can terminate early."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from falsifier.monitors.evaluate import Mode, evaluate_first_sample
from falsifier.monitors.formula import Formula
from falsifier.monitors.traces import TraceBatch, has_nan, read_signal

STABLE_STEP_COUNT = 3
"""The number of steps for which a violated rule's robustness must not have decreased."""
GROWTH_DIVISOR = 8
"""A rule that needs the history is re-evaluated when the trace has grown by its length divided by this value, so the
total cost is about this many evaluations of the complete trace."""


class OnlineMonitor:
    """Monitors episodes that advance in lockstep. `Rulebook.watch` creates one.

    A rule is final when no continuation can change its verdict, and either none can change its robustness, or it is
    violated and its robustness has stopped decreasing. An episode may stop when all its rules are final or on an error.

    Args:
        formulas: One per rule; None for a Python function, which is never final before the end.
        count: The number of episodes.
    """

    def __init__(self, formulas: Sequence[Formula | None], count: int) -> None:
        parsed = [formula for formula in formulas if formula is not None]
        self._can_settle = len(parsed) == len(formulas)
        self._rules = [_RuleState(formula, count) for formula in parsed if self._can_settle]
        self._names = tuple(dict.fromkeys(name for formula in parsed for name in formula.signals))
        history_names = (name for rule in self._rules if rule.invariant is None for name in rule.formula.signals)
        self._history = {name: np.zeros((count, 64)) for name in history_names}
        self._times: list[float] = []
        self._next_evaluation = 1

    def update(self, time: float, signals: Mapping[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
        """Process one sample of the N running episodes.

        Args:
            time: The time of the sample, in seconds.
            signals: The value of each signal, shape (N,).
            rows: The indices of the running episodes, shape (N,).

        Returns:
            A Boolean mask, shape (N,), of the episodes that may stop.

        Raises:
            InputError: A signal is missing or not numeric.
        """
        rows = np.asarray(rows, dtype=np.intp)
        sample = {
            name: (np.full(len(rows), time) if name == "time" else read_signal(signals, name)).reshape(len(rows), 1)
            for name in self._names
        }
        current = TraceBatch(np.full((1, 1), time, dtype=np.float64), sample, np.ones(len(rows), dtype=np.int64))
        self._append_sample(time, sample, rows)
        step = len(self._times)
        is_due = step >= self._next_evaluation
        if is_due:
            self._next_evaluation = step + 1 + step // GROWTH_DIVISOR
        stop = np.full(len(rows), self._can_settle)
        error_rows: list[int] = []
        for rule in self._rules:
            if rule.invariant is not None:
                rule.update_bounds(rows, step, -math.inf, evaluate_first_sample(rule.invariant, current, Mode.VERDICT))
            elif is_due:
                doubled = self._get_prefix(rule.formula, np.tile(rows, 2))
                rule.update_bounds(
                    rows, step, *evaluate_first_sample(rule.formula, doubled, Mode.BOUNDS).reshape(2, -1)
                )
                error_rows += [row for row in doubled.errors if row < len(rows)]
            stop &= rule.is_final[rows]
        for values in sample.values():
            if has_nan(values):
                stop |= np.isnan(values[:, 0])
        if error_rows or current.errors:
            stop[[*error_rows, *current.errors]] = True
        return stop

    def _append_sample(self, time: float, sample: Mapping[str, np.ndarray], rows: np.ndarray) -> None:
        column = len(self._times)
        self._times.append(float(time))
        for name, buffer in self._history.items():
            if column == buffer.shape[1]:
                buffer = self._history[name] = np.hstack([buffer, np.zeros_like(buffer)])
            buffer[rows, column] = sample[name][:, 0]

    def _get_prefix(self, formula: Formula, rows: np.ndarray) -> TraceBatch:
        steps = len(self._times)
        signals = {name: self._history[name][rows, :steps] for name in formula.signals}
        return TraceBatch(np.array([self._times]), signals, np.full(len(rows), steps, dtype=np.int64))


class _RuleState:
    def __init__(self, formula: Formula, count: int) -> None:
        root = formula.root
        body = Formula(root.args[0]) if root.op == "always" and root.is_unbounded else None
        self.formula = formula
        self.invariant = None if body is None or body.is_temporal else body
        """p, if the rule is `always p` and p has no temporal operator. Such a rule needs no history."""
        self.upper_bound = np.full(count, np.inf)
        self.last_decrease = np.zeros(count, dtype=np.int64)
        self.is_final = np.zeros(count, dtype=bool)

    def update_bounds(self, rows: np.ndarray, step: int, lower: np.ndarray | float, upper: np.ndarray) -> None:
        """Update the bounds on the final robustness of the episodes `rows`."""
        before = self.upper_bound[rows]
        self.last_decrease[rows[upper < before]] = step
        bound = self.upper_bound[rows] = np.minimum(before, upper)
        self.is_final[rows] = (bound == lower) | ((bound < 0) & (self.last_decrease[rows] <= step - STABLE_STEP_COUNT))
