"""The summary of a run, as `run` and `show` print it."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from falsifier.analysis.formatting import format_command, format_count, format_value
from falsifier.analysis.results import Analysis, FailureMode
from falsifier.cli.output import create_console
from falsifier.report.summary_text import (
    MIN_IMPORTANCE,
    describe_mode,
    describe_outcomes,
    format_headline,
    sort_by_importance,
)
from falsifier.runs import Counterexample, Result

ROWS = 10
MODES = 10


def print_summary(result: Result, analysis: Analysis | None, run: Path, rows: int = ROWS) -> None:
    """Print the counts, the first `rows` counterexamples, the failure modes and follow-up commands."""
    console, listed = create_console(), result.counterexamples
    console.print(format_headline(result), style="bold")
    for line in describe_outcomes(result):
        console.print(line)
    if listed:
        console.print()
        _print_table(console, result, analysis, rows)
    if analysis:
        _print_analysis(console, result, analysis)
    console.print(f"\nThe run is in {run}", soft_wrap=True)
    if result.stopped in (None, "interrupted") and result.plan.setup:
        console.print(f"  {format_command('run', run, '--resume')}", soft_wrap=True)
    if listed and result.plan.setup:
        for verb in ("replay", "shrink"):
            console.print(f"  {format_command(verb, run, listed[0].id)}", soft_wrap=True)


def _print_table(console: Console, result: Result, analysis: Analysis | None, rows: int) -> None:
    """Print the counterexamples with as many factor columns as fit, by decreasing importance."""
    listed, free = result.counterexamples[:rows], result.plan.space.free
    columns = _build_fixed_columns(result, analysis, listed)
    free_width = console.width - sum(map(_measure_width, columns))
    names = sort_by_importance(list(free), analysis)
    fitting = 0
    for name in names:
        unit = free[name].unit
        column = [
            f"{name}\n{unit}" if unit else name,
            *(format_value(free[name], each.scene[name], 200) for each in listed),
        ]
        free_width -= _measure_width(column)
        if free_width < 0 and fitting:
            break
        columns.append(column)
        fitting += 1
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, *_ in columns:
        table.add_column(Text(heading), justify="right", overflow="fold")
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*map(Text, row))
    console.print(table)
    hidden = [(len(result.counterexamples) - len(listed), "more counterexample"), (len(names) - fitting, "more factor")]
    if more := [format_count(*each) for each in hidden if each[0]]:
        console.print(f"{' and '.join(more)}: `show --json` lists all.", style="dim")


def _build_fixed_columns(
    result: Result, analysis: Analysis | None, listed: Sequence[Counterexample]
) -> list[list[str]]:
    columns = [["id", *(str(each.id) for each in listed)], ["robustness", *(f"{c.robustness:.3g}" for c in listed)]]
    if len(result.plan.rules) > 1:
        columns.append(["breaks", *("\n".join(each.broken) for each in listed)])
    if any(each.blame for each in listed):
        columns.append(["blame", *(each.blame or "" for each in listed)])
    if analysis and len(analysis.modes) > 1:
        numbers = {member: str(number) for number, mode in enumerate(analysis.modes, 1) for member in mode.members}
        columns.append(["mode", *(numbers.get(each.id, "") for each in listed)])
    return columns


def _measure_width(column: Sequence[str]) -> int:
    return 2 + max(cell_len(line) for cell in column for line in cell.split("\n"))


def _print_analysis(console: Console, result: Result, analysis: Analysis) -> None:
    if analysis.modes:
        console.print(f"\n{format_count(len(analysis.modes), 'failure mode')}", style="bold")
        grid = Table.grid(padding=(0, 1))
        grid.add_column(justify="right")
        grid.add_column(overflow="fold")
        for number, mode in enumerate(analysis.modes[:MODES], 1):
            grid.add_row(f"{number}.", Text.assemble((str(mode.rule), "bold"), "\n", _describe_mode(mode, result)))
        console.print(Padding.indent(grid, 2))
        if len(analysis.modes) > MODES:
            console.print(f"  {len(analysis.modes) - MODES} more: `show --json` lists all.", style="dim")
        if analysis.unexplained:
            console.print(f"  In no mode: {format_count(len(analysis.unexplained), 'counterexample')}.")
    elif result.target_counterexamples:
        console.print("\nNo failure mode stands out yet. A larger --budget may show one.")
    if notable := [f"{name} {share:.0%}" for name, share in analysis.importance.items() if share >= MIN_IMPORTANCE]:
        console.print(f"\nFactors that matter: {', '.join(notable)}.")


def _describe_mode(mode: FailureMode, result: Result) -> str:
    facts = [
        f"{format_count(len(mode.members), 'counterexample')}, such as {mode.representative}.",
        *describe_mode(mode, result),
    ]
    return " ".join(facts) + (f"\n{mode.diagnosis['text']}" if mode.diagnosis else "")
