"""A single STL formula: parsing, robustness and explanations."""

from __future__ import annotations

import logging
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.monitors.evaluate import Mode, evaluate_all_samples, evaluate_first_sample
from falsifier.monitors.explain import Explanation, explain_episode
from falsifier.monitors.formula import Formula
from falsifier.monitors.parser import parse_rules
from falsifier.monitors.syntax import MAX_LENGTH
from falsifier.monitors.traces import Trace, TraceBatch, to_trace_batch


@dataclass(frozen=True)
class Spec:
    """A formula of signal temporal logic. `parse` makes one."""

    text: str
    formula: Formula = field(repr=False, compare=False)
    is_stored: bool = field(default=False, repr=False, compare=False)
    """Whether it comes from a run or a suite. Such a spec keeps its meaning where a new one is refused as ambiguous."""
    unused_formula_message: str | None = field(default=None, repr=False, compare=False)
    """Set if `text` has a named formula that is not part of `formula`."""

    @property
    def signals(self) -> frozenset[str]:
        return frozenset(self.formula.signals)

    def robustness(self, trace: Trace) -> Any:
        """Compute the robustness at the first sample.

        Args:
            trace: "time" in seconds and each signal, shape (T,) or (B, T), and optionally "length", shape (B,).

        Returns:
            A float for one episode, or an array of shape (B,) for a batch.

        Raises:
            InputError: The trace is malformed, lacks a signal, or has NaN in a signal that the formula uses.
        """
        batch = to_trace_batch(trace, self.formula.signals)
        values = evaluate_first_sample(self.formula, batch) + 0.0  # Adding 0 turns -0.0 into 0.0.
        batch.raise_errors()
        return float(values[0]) if batch.single else values

    def signal(self, trace: Trace) -> np.ndarray:
        """Return the robustness at every sample, shape (T,) or (B, T), with NaN past an episode's length.

        The argument and the errors are those of `robustness`.
        """
        batch = to_trace_batch(trace, self.formula.signals)
        values = evaluate_all_samples(self.formula, batch)
        batch.raise_errors()
        if batch.valid is not True:
            np.copyto(values, np.nan, where=np.logical_not(batch.valid))
        return values[0] if batch.single else values

    def explain(self, trace: Trace) -> Explanation:
        """Return the outcome of `trace`, and the predicate, time and signal values that determined it.

        Raises:
            InputError: `trace` is not one valid episode, a named formula is unused, or a temporal operator is missing.
        """
        if self.unused_formula_message:
            report_ambiguity(self.unused_formula_message, self.is_stored)
        batch = read_single_episode(trace, self.formula.signals)
        if batch.length[0] > 1:
            self.require_temporal_operators()
        return explain_episode(self.formula, batch)

    def require_temporal_operators(self) -> None:
        """Refuse a verdict on several samples if the formula or a top-level conjunct has no temporal operator."""
        if node := self.formula.untimed_conjunct:
            report_ambiguity(
                f"'{node.text}' has no temporal operator, so it is read at the first sample only. Write "
                f"'always ({node.text})' to check every sample, or 'initially ({node.text})' to check the first.",
                self.is_stored,
            )

    def evaluate_batch(self, trace: Trace, batch: TraceBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return robustness and verdict, both (B,). A verdict is > 0 if passed, < 0 if failed, 0 if inconclusive."""
        robustness = evaluate_first_sample(self.formula, batch)
        if robustness.all() and not self.formula.can_be_inconclusive:
            return robustness, robustness
        return robustness, evaluate_first_sample(self.formula, batch, Mode.VERDICT)

    def __reduce__(self) -> tuple[Any, ...]:
        return _parse_single_rule, (self.text, self.is_stored)


def report_ambiguity(message: str, is_stored: bool) -> None:
    """Raise an InputError with `message`, or only log it if the spec is stored."""
    if not is_stored:
        raise InputError(message)
    _log_once(f"Warning: a stored spec keeps its meaning, but would be refused as a new one. {message}")


@cache
def _log_once(message: str) -> None:
    # Not `warnings.warn`, which would fail a stored suite in a project that turns warnings into errors.
    logging.getLogger(__name__).warning(message)


def parse_specs(text: str, is_stored: bool) -> dict[str, Spec]:
    """Return the rules of `text` by name. Refuses a named formula that no rule uses."""
    parsed = parse_rules(text)
    if parsed.unused_formula_message:
        report_ambiguity(parsed.unused_formula_message, is_stored)
    return {name: Spec(*rule, is_stored) for name, rule in parsed.rules.items()}


def parse(text: str) -> Spec:
    """Parse one formula.

    An unused named formula gives a warning: `signal` and `robustness` ignore it, and `Spec.explain` rejects it.

    Args:
        text: The formula, optionally preceded by definitions.

    Raises:
        InputError: `text` is invalid or holds several rules.

    >>> parse("always (gap > 2)").robustness({"time": [0, 1, 2], "gap": [5, 3, 4]})
    1.0
    """
    spec = _parse_single_rule(text, is_stored=False)
    if spec.unused_formula_message:
        warnings.warn(spec.unused_formula_message, stacklevel=2)
    return spec


def _parse_single_rule(text: str, is_stored: bool) -> Spec:
    parsed = parse_rules(text)
    if len(rules := parsed.rules) > 1:
        raise InputError(f"Expected one formula, but the text holds the rules {', '.join(rules)}. Use as_rulebook.")
    return Spec(*next(iter(rules.values())), is_stored, parsed.unused_formula_message)


def read_single_episode(trace: Trace, names: tuple[str, ...]) -> TraceBatch:
    batch = to_trace_batch(trace, names)
    if batch.shape[0] != 1:
        raise InputError(f"Expected the trace of one episode, not of {batch.shape[0]}.")
    batch.raise_errors()
    return batch


def read_spec(text_or_path: str | Path) -> str:
    """Return the content of the spec file `text_or_path`, or the argument itself if it is an inline formula.

    Raises:
        InputError: The file is missing, is not UTF-8, or exceeds 20,000 characters.
    """
    text = str(text_or_path)
    path = Path(text)
    try:
        is_file = path.is_file()
    except OSError:  # A formula may be too long to be a file's name.
        is_file = False
    if not is_file:
        looks_like_file = path.suffix.lower() in (".stl", ".spec", ".txt") and not set(text) & set("<>=(#\n")
        if isinstance(text_or_path, Path) or looks_like_file:
            raise InputError(f"There is no spec file {text}.")
        return text
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LENGTH + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Could not read {path} as UTF-8 text: {error}.") from None
    if len(text) > MAX_LENGTH:
        raise InputError(f"{path} is too long for a spec. The limit of length is {MAX_LENGTH:,} characters.")
    return text
