"""`falsifier show`: the summary of a stored run."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from falsifier.cli import options


def show_run(
    run: options.Run,
    top: Annotated[int | None, Option(metavar="N", min=1, help="Table the N worst counterexamples, not 10.")] = None,
    farthest: Annotated[
        int | None, Option(metavar="K", min=1, help="Keep only the K counterexamples that lie farthest apart.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Summarise a run, finished or in progress. Executes none of its code."""
    from falsifier.analysis.selection import load_or_compute_analysis
    from falsifier.cli.output import print_json
    from falsifier.cli.summary import ROWS, print_summary
    from falsifier.runs import open_run

    result = open_run(run)
    analysis = load_or_compute_analysis(result)
    if farthest:
        selected, alpha = result.farthest(farthest)
        result = replace(result, counterexamples=selected, min_distance=alpha)
    if as_json:
        print_json(result.describe() | analysis.describe())
    else:
        print_summary(result, analysis, run, top or farthest or ROWS)
