"""Helpers that suites and comparisons share to evaluate stored scenes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from falsifier.errors import InputError
from falsifier.runs import Evaluator
from falsifier.runs.gate import GateVerdict, evaluate_gate
from falsifier.space import Space

BATCH_SIZE = 1024  # episodes, which bounds the memory of their frames and traces


def iter_batch_slices(count: int, size: int = BATCH_SIZE) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def resolve_fixed_values(space: Space, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of each factor in `settings`. Raises InputError if one is a range or several options."""
    fixed = space.set(**settings).fixed
    for name in settings.keys() - fixed.keys():
        raise InputError(f"--set takes one value for {name!r} with stored scenes, not a range or several options.")
    return {name: fixed[name] for name in settings}


def run_preflight(subject: Evaluator, run_settings: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Check the model on the nominal scene that `run` uses with the `--set` options `run_settings` and `values`."""
    replace(subject, space=subject.space.set(**{**run_settings, **values})).preflight()


def evaluate_outcomes(outcomes: Iterable[str]) -> GateVerdict:
    """Apply the gate's rule to one outcome name for each case."""
    counts = Counter(outcomes)
    return evaluate_gate(errors=counts.pop("error", 0), **counts)
