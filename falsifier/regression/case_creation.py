"""Turns a run's counterexamples into the cases of a suite."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from falsifier.analysis.selection import load_or_compute_analysis, select_by_ids, select_diverse
from falsifier.errors import InputError
from falsifier.files import lock_for_update
from falsifier.regression.cases import Case, append_cases, is_missing_or_empty, read_suite
from falsifier.run_config import relocate_setup
from falsifier.runs import Counterexample, Result, open_run
from falsifier.runs.blame import select_counterexamples
from falsifier.runs.store import DirectoryPath
from falsifier.runs.validation import validate_integer

DEFAULT_COUNT = 12


@dataclass(frozen=True)
class AddCasesResult:
    cases: tuple[Case, ...]  # the new ones
    duplicates: int  # chosen counterexamples that the suite held already
    total: int  # cases in the suite now
    other_blame: int  # avoidable counterexamples that the default blame left out


def add_to_suite(
    run: DirectoryPath | Result,
    suite: DirectoryPath,
    *,
    ids: Sequence[int] = (),
    count: int | None = None,
    blame: str | None = None,
    known_failure: str | None = None,
    **rig: Any,
) -> AddCasesResult:
    """Add counterexamples of a run to a suite, without executing the run's code. Concurrent calls are serialized.

    Args:
        run: A run directory or its result.
        suite: The suite file, which is created if it does not exist.
        ids: The counterexamples to add. Cannot be combined with `count` or `blame`.
        count: The number to select across the failure modes; by default 12, or one per mode if that is more.
        blame: The blame to select, or "any" for every avoidable one; by default the run's target blame.
        known_failure: Marks the new cases as known failures, with this reason.
        **rig: Overrides fields of the `Rig` that the cases store.

    Returns:
        The new cases, the number of duplicates, and the total number of cases.

    Raises:
        InputError: The run, the suite or an argument is invalid, or the suite would exceed its size limit.
    """
    result, path = run if isinstance(run, Result) else open_run(run), Path(suite).expanduser()
    setup = relocate_setup(result.plan.setup, path.resolve().parent, **rig)
    if ids and (count is not None or blame):
        raise InputError("Choose counterexamples either by --id, or by --count and --blame.")
    analysis, other_blame = load_or_compute_analysis(result), 0
    if ids:
        selected = select_by_ids(result, ids)
    else:
        pool = select_counterexamples(result, blame)
        other_blame = 0 if blame else len({c.id for c in select_counterexamples(result, "any")} - {c.id for c in pool})
        limit = max(DEFAULT_COUNT, len(analysis.modes)) if count is None else validate_integer("count", count)
        selected = select_diverse(replace(result, counterexamples=tuple(pool)), analysis, limit)
    rules = analysis.get_rules_by_member()
    cases = [
        Case(
            name=f"{Path(setup['scenario']).stem}-{failure.id}",
            known_failure=False if known_failure is None else known_failure or True,
            note=_format_note(failure, rules.get(failure.id)),
            scenario=setup["scenario"],
            spec=setup["spec"],
            seed=failure.seed,
            scene=failure.scene,
            units=result.plan.space.units,
            rig={part: value for part, value in setup["rig"].items() if value and part != "device"},
            set={
                name: list(setting) if isinstance(setting, tuple) else setting
                for name, setting in setup["settings"].items()
            },
        )
        for failure in selected
    ]
    with lock_for_update(path) if cases else nullcontext():
        existing = () if is_missing_or_empty(path) else read_suite(path)
        if new_cases := _select_new_cases(cases, existing, result.plan.spec):
            append_cases(path, new_cases)
    return AddCasesResult(new_cases, len(cases) - len(new_cases), len(existing) + len(new_cases), other_blame)


def _select_new_cases(cases: Sequence[Case], existing: Sequence[Case], run_spec: str | None) -> tuple[Case, ...]:
    """Return the `cases` that are not in `existing`, with unique names.

    An existing case that states `run_spec` as text is a duplicate of one that takes it from the scenario.
    """
    names, identities, new_cases = {case.name for case in existing}, {case.identity for case in existing}, []
    for case in cases:
        if identities.isdisjoint({case.identity, replace(case, spec=run_spec).identity}):
            new_cases.append(replace(case, name=_make_unique_name(case.name, names)))
            names.add(new_cases[-1].name)
    return tuple(new_cases)


def _make_unique_name(name: str, taken: set[str]) -> str:
    return next(
        candidate for n in range(1, len(taken) + 2) if (candidate := name if n == 1 else f"{name}-{n}") not in taken
    )


def _format_note(failure: Counterexample, rule: str | None) -> str:
    blame = f", blame {failure.blame}" if failure.blame else ""
    return f"Found with robustness {failure.robustness:.3g}{blame}." + (f" Failure mode: {rule}." if rule else "")
