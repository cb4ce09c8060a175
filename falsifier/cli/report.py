"""`falsifier report`: a run as one HTML file."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from falsifier.cli import options


def create_report(
    run: options.Run,
    out: Annotated[Path | None, Option(metavar="FILE", help="By default RUN/report.html.")] = None,
    capture: Annotated[
        bool, Option("--capture", help="First record episodes, if the run has none. Executes the run's code.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write the report of a run, finished or in progress. Executes none of its code."""
    from falsifier.cli.output import print_json, reserve_stdout
    from falsifier.report.html_report import write_report
    from falsifier.runs import open_run

    result = open_run(run)
    with reserve_stdout(as_json):
        if capture:
            from falsifier.run_config import rebuild_subject

            result = replace(result, subject=rebuild_subject(result))
        path = write_report(result, out)
    if as_json:
        print_json({"report": str(path)})
    else:
        typer.echo(f"Report: {path}")
