"""`falsifier suite add` and `falsifier suite check`: regression suites."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from falsifier.cli import options
from falsifier.errors import FalsifierError, InputError

if TYPE_CHECKING:
    from falsifier.regression.suite_runner import SuiteResult

suite = typer.Typer(help="Keep counterexamples as regression tests.", no_args_is_help=True, rich_markup_mode=None)
Suite = Annotated[Path, Argument(metavar="SUITE", help="A suite's file, such as tests/braking.suite.toml.")]


@suite.command("add")
def add_suite_cases(
    run: options.Run,
    suite: Suite,
    ids: options.Ids = None,
    count: Annotated[int | None, Option(metavar="N", min=1, help="How many to choose; 12 by default.")] = None,
    blame: Annotated[
        str | None,
        Option(
            metavar="NAME", help="perception, sensor, controller, unavoidable or any. By default, what the run sought."
        ),
    ] = None,
    known_failure: Annotated[str | None, Option(metavar="WHY", help="Mark the new cases as known failures.")] = None,
    detector: options.Detector = None,
    detector_options: options.DetectorOptions = None,
    controller: options.Controller = None,
    as_json: options.Json = False,
) -> None:
    """Add counterexamples that span a run's failure modes to a suite."""
    from falsifier.analysis.formatting import format_command, format_count
    from falsifier.cli.output import print_json
    from falsifier.regression.case_creation import add_to_suite

    rig = options.parse_rig_options(detector, detector_options, controller)
    added = add_to_suite(run, suite, ids=ids or (), count=count, blame=blame, known_failure=known_failure, **rig)
    if as_json:
        print_json(vars(added) | {"cases": [case.name for case in added.cases], "added": len(added.cases)})
        return
    if added.cases or added.duplicates:
        typer.echo(f"Added {format_count(len(added.cases), 'case')} to {suite}, which now holds {added.total:,}.")
    else:
        typer.echo("The run has no such counterexample, so nothing was written.")
    if added.duplicates:
        typer.echo(f"{added.duplicates:,} of those chosen were there already.")
    if added.other_blame:
        typer.echo(f"Left out: {format_count(added.other_blame, 'counterexample')} of another blame. See --blame any.")
    if added.total:
        typer.echo(f"  {format_command('suite', 'check', suite)}")


@suite.command("check")
@options.add_rig_options
def run_suite(
    suite: Suite,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML there.")] = None,
    neighbours: Annotated[int, Option(metavar="N", min=0, help="Also try N scenes close to each case.")] = 0,
    seed: options.Seed = 0,
    settings: options.Set = None,
    *,
    rig: options.RigParts,
    as_json: options.Json = False,
) -> None:
    """Play a suite, and exit with 1 unless each case passes or fails as a known failure. Executes its code."""
    from falsifier.cli.output import print_json, reserve_stdout
    from falsifier.regression.junit import check_junit_path, write_junit, write_junit_error
    from falsifier.regression.suite_runner import check_suite

    if junit:
        check_junit_path(junit)
    values = options.parse_key_value_options("--set", settings)
    try:
        with reserve_stdout(as_json):
            result = check_suite(suite, neighbours=neighbours, seed=seed, settings=values, **rig)
    except FalsifierError as error:
        if junit:
            write_junit_error(suite, str(error), junit)
        raise
    if junit:
        write_junit(result, junit)
    if as_json:
        print_json(result.describe())
    else:
        typer.echo("\n".join(_format_lines(result)))
    for each in result.cases:
        if each.stale:
            raise InputError(f"{suite}, case {each.case.name}: {each.explanation}")
    raise typer.Exit(result.gate.exit_status)


def _format_lines(result: SuiteResult) -> Iterator[str]:
    from collections import Counter

    from falsifier.analysis.formatting import format_count

    labels = ["known failure" if each.is_expected_failure else each.outcome for each in result.cases]
    for label, each in zip(labels, result.cases, strict=True):
        near = f", {format_count(each.tried, 'neighbour')}" if each.tried else ""
        yield f"{label if each.ok else label.upper():13} {each.case.name}  (robustness {each.robustness:.3g}{near})"
        if each.now_passes:
            yield "    This known failure now passes. Remove its known_failure line, so that it guards the fix."
        elif not each.ok and not each.stale:
            yield textwrap.indent(each.explanation, "    ")
    counts = ", ".join(f"{count:,} {label}" for label, count in Counter(labels).items())
    yield f"\n{format_count(len(labels), 'case')}: {counts}."
