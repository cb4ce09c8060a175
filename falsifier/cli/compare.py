"""`falsifier compare`: what changed between two runs, or two models."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from falsifier.cli import options

if TYPE_CHECKING:
    from falsifier.regression.comparison import Comparison

ROWS = 10


@options.add_rig_options
def compare_runs(
    before: options.Run,
    after: Annotated[Path | None, Argument(metavar="[RUN]", help="The later run; or give --detector instead.")] = None,
    passes: Annotated[int, Option(metavar="N", min=0, help="With one run, also play N scenes that it passed.")] = 200,
    seed: options.Seed = 0,
    settings: options.Set = None,
    *,
    rig: options.RigParts,
    fail_on_violation: Annotated[
        bool, Option("--fail-on-violation", help="Exit with 1 unless every scene passes on the later side.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show what is fixed, still failing and newly failing. Executes the runs' code."""
    from falsifier.cli.output import print_json, reserve_stdout, show_progress
    from falsifier.regression import comparison

    values = options.parse_key_value_options("--set", settings)
    with reserve_stdout(as_json), show_progress("Playing every counterexample on both sides"):
        result = comparison.compare(before, after, passes=passes, seed=seed, settings=values, **rig)
    if as_json:
        print_json(result.describe())
    else:
        _print_comparison(result, str(before), str(after or " ".join(options.to_arguments(rig | {"set": values}))))
    if fail_on_violation and not result.gate.ok:
        typer.echo(result.gate.message, err=True)
        raise typer.Exit(result.gate.exit_status)


def _print_comparison(result: Comparison, before: str, after: str) -> None:
    from rich.table import Table

    from falsifier.analysis.formatting import format_count
    from falsifier.cli.output import create_console
    from falsifier.regression.comparison import CHANGES

    screen, groups = create_console(), {change.replace("_", " "): result.having(change) for change in CHANGES}
    screen.print(f"Before: {before}\nAfter:  {after}", soft_wrap=True)
    totals = ", ".join(f"{len(scenes):,} {change}" for change, scenes in groups.items())
    screen.print(f"{format_count(len(result.scenes), 'scene')}: {totals}.", style="bold", soft_wrap=True)
    for change in ("newly failing", "still failing", "fixed", "undecided"):
        if scenes := groups[change]:
            more = f" (the first {ROWS}; --json lists all)" if len(scenes) > ROWS else ""
            screen.print(f"\n{change.capitalize()}{more}", style="bold")
            table = Table("run", "id", "before", "after", "failure mode", box=None)
            for each in scenes[:ROWS]:
                sides = (f"{side.outcome} {side.robustness:.3g}" for side in (each.before, each.after))
                table.add_row(each.source, str(each.id), *sides, each.mode or "")
            screen.print(table)
    for note in (*result.notes, "Searches chose these scenes, so their shares are not probabilities."):
        screen.print(f"\n{note}")
