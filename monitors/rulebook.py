"""Several named specs, in order of priority."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.monitors.explain import describe_single_reads
from falsifier.monitors.functions import FunctionRule
from falsifier.monitors.online_monitor import OnlineMonitor
from falsifier.monitors.parser import DEFAULT_NAME
from falsifier.monitors.spec import Spec, parse_specs, read_single_episode, read_spec, report_ambiguity
from falsifier.monitors.traces import Trace, to_trace_batch
from falsifier.monitors.unit_checks import check_dimensions, describe_ambiguous_number
from falsifier.monitors.units import find_unit, get_si_unit

Rule = Spec | FunctionRule


@dataclass(frozen=True, eq=False)
class Verdicts:
    """The results of R rules on B episodes. An episode with an error has NaN robustness and neither flag set."""

    robustness: np.ndarray
    """(B, R)."""
    failed: np.ndarray
    """(B, R) bool."""
    inconclusive: np.ndarray
    """(B, R) bool: the trace ended before the rule was decided."""
    errors: dict[int, str]
    """The error message of each episode that could not be evaluated, by row index."""


@dataclass(frozen=True)
class Rulebook:
    """Rules by name, highest priority first. `as_rulebook` makes one."""

    rules: Mapping[str, Rule]
    text: str | None = field(default=None, compare=False)
    """A source that `as_rulebook` reads as the same rulebook, or None if a rule is a Python function."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.rules)

    @property
    def signals(self) -> frozenset[str]:
        """The signals that the formulas use. A Python function may read any."""
        return frozenset(self._signals)

    @cached_property
    def specs(self) -> tuple[Spec, ...]:
        """The rules that are formulas, and not Python functions."""
        return tuple(rule for rule in self.rules.values() if isinstance(rule, Spec))

    @cached_property
    def _signals(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for spec in self.specs for name in spec.formula.signals))

    @property
    def has_deadlines(self) -> bool:
        """Whether a rule has a bounded window, and so may be inconclusive on a trace that is cut short."""
        return any(spec.formula.can_be_inconclusive for spec in self.specs)

    def check_units(self, signal_units: Mapping[str, str], factor_units: Mapping[str, str]) -> None:
        """Check the numbers of the formulas against the units of a system's signals.

        Args:
            signal_units: The SI unit of each signal that has one, such as `{"speed": "m/s"}`; "1" for a ratio.
            factor_units: The unit of each factor of the space; "" for a factor that has none.

        Raises:
            InputError: A number has a unit of the wrong dimension, or it has no unit and is compared with a signal
                whose factor of the same name has another unit.
        """
        units = {name: get_si_unit(label) for name, label in signal_units.items()}
        ambiguous_units = {
            name: (signal_units[name], label)
            for name, label in factor_units.items()
            if label and name in units and find_unit(label) != units[name]
        }
        for spec in self.specs:
            check_dimensions(spec.formula, units)
            if message := describe_ambiguous_number(spec.formula, ambiguous_units):
                report_ambiguity(message, spec.is_stored)

    def describe_single_reads(self) -> str | None:
        """Return a sentence that names the predicates that temporal rules read at one sample only, or None."""
        formulas = (spec.formula for spec in self.specs if spec.formula.is_temporal)
        predicates = dict.fromkeys(text for formula in formulas for text in formula.single_sample_predicates)
        return describe_single_reads(predicates) if predicates else None

    def check(self, trace: Trace) -> Verdicts:
        """Evaluate every rule on a batch.

        Args:
            trace: "time" in seconds and each signal, shape (T,) or (B, T), and optionally "length", shape (B,). A trace
                with no batch axis is a batch of one.

        Returns:
            Arrays of shape (B, R), and the errors of single episodes.

        Raises:
            InputError: The trace is malformed, or it has several samples and a rule lacks a temporal operator.
        """
        batch = to_trace_batch(trace, self._signals)
        if batch.length.max(initial=0) > 1:
            self._require_temporal_operators()
        robustness, verdict = np.empty((2, batch.shape[0], len(self.rules)))
        for column, rule in enumerate(self.rules.values()):
            robustness[:, column], verdict[:, column] = rule.evaluate_batch(trace, batch)
        robustness[list(batch.errors)] = verdict[list(batch.errors)] = np.nan
        return Verdicts(robustness + 0.0, verdict < 0, verdict == 0, dict(sorted(batch.errors.items())))

    def explain(self, trace: Trace) -> str:
        """Return one line per rule that explains its outcome on `trace`, which must hold one episode."""
        lines = []
        for name, rule in self.rules.items():
            line = str(rule.explain(trace)) if isinstance(rule, Spec) else _explain_function(rule, trace)
            lines.append(line if self.names == (DEFAULT_NAME,) else f"{name}: {line}")
        return "\n".join(lines)

    def watch(self, count: int) -> OnlineMonitor:
        """Return an online monitor for `count` episodes that advance in lockstep.

        Raises:
            InputError: A rule lacks a temporal operator.
        """
        self._require_temporal_operators()  # Else episodes would stop at their first sample, which `check` accepts.
        return OnlineMonitor([rule.formula if isinstance(rule, Spec) else None for rule in self.rules.values()], count)

    def _require_temporal_operators(self) -> None:
        for spec in self.specs:
            spec.require_temporal_operators()


def _explain_function(rule: FunctionRule, trace: Trace) -> str:
    batch = read_single_episode(trace, ())
    robustness, verdict = rule.evaluate_batch(trace, batch)
    batch.raise_errors()
    return f"{'Passed' if verdict[0] > 0 else 'Failed'} with robustness {robustness[0]:.6g}, by a Python function."


SpecLike = str | Path | Spec | Rulebook | Callable[[Trace], Any] | Mapping[str, Any]


def as_rulebook(spec: SpecLike, *, is_stored: bool = False) -> Rulebook:
    """A rulebook from a spec's text, a `Spec`, a Python function, or a mapping from names to any of those.

    Args:
        spec: The rules, highest priority first.
        is_stored: Whether they come from a run or a suite. See `Spec.is_stored`.

    Raises:
        InputError: A text is not a valid spec, or it has a named formula that no rule uses.

    >>> as_rulebook({"safe": "always (gap > 0)", "smooth": "always (abs(jerk) < 5)"}).names
    ('safe', 'smooth')
    """
    if isinstance(spec, Rulebook):
        return spec
    if isinstance(spec, Path):
        spec = read_spec(spec)
    if isinstance(spec, str):
        return Rulebook(parse_specs(spec, is_stored), spec)
    if isinstance(spec, Spec):
        return as_rulebook(spec.text, is_stored=is_stored or spec.is_stored)
    if isinstance(spec, Mapping):
        return _from_mapping(spec, is_stored)
    if callable(spec):
        name = getattr(spec, "__name__", "")
        return Rulebook({name if name.isidentifier() else DEFAULT_NAME: FunctionRule(spec)})
    raise InputError(f"A spec is a formula, a function, or a mapping from names to them, not {type(spec).__name__}.")


def _from_mapping(specs: Mapping[str, Any], is_stored: bool) -> Rulebook:
    if not specs:
        raise InputError("A rulebook needs at least one rule.")
    rules: dict[str, Rule] = {}
    sources = []
    for name, spec in specs.items():
        if not isinstance(name, str) or not name or "`" in name or not name.isprintable():
            raise InputError(f"A rule's name is one line of text with no backtick, not {name!r}.")
        try:
            part = as_rulebook(spec, is_stored=is_stored)
        except InputError as error:
            raise InputError(f"Rule {name!r}: {error}") from None
        if len(part.rules) > 1:
            raise InputError(f"Rule {name!r} holds several rules ({', '.join(part.names)}). Name each on its own.")
        rules[name] = part.rules[part.names[0]]
        sources.append(None if part.text is None else _format_statement(name, part.text))
    return Rulebook(rules) if None in sources else as_rulebook("".join(map(str, sources)), is_stored=is_stored)


def _format_statement(name: str, text: str) -> str:
    """Braces keep each rule's own definitions apart from the others'."""
    return f"rule `{name}` {{\n{text.strip()}\n}}\n"
