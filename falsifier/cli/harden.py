"""`falsifier harden`: trains a model on its own failures."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from falsifier.cli import options
from falsifier.errors import InputError


@options.add_rig_options
def harden_model(
    scenario: options.Scenario,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default a new folder in ./hardened.")] = None,
    rounds: Annotated[int, Option(metavar="N", help="How many times to search, export and train.")] = 1,
    budget: Annotated[int | None, Option(metavar="N", help="Episodes of each search; 400.")] = None,
    frames: Annotated[int | None, Option(metavar="N", help="About how many to export in each round; 4000.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Batches that a reference model trains on; 1000.")] = None,
    trials: Annotated[int | None, Option(metavar="N", help="Fresh scenes for the failure rate; 500.")] = None,
    train: Annotated[
        str | None, Option(metavar="CODE", help="For your own model: file.py:name of train(model, data, out).")
    ] = None,
    kind: Annotated[str, Option("--format", metavar="NAME", help="Of the data: coco or yolo.")] = "coco",
    seed: options.Seed = 0,
    spec: options.Spec = None,
    settings: options.Set = None,
    *,
    rig: options.RigParts,
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """Falsify, export the failures, fine-tune the model on them, and falsify again."""
    from rich import box
    from rich.table import Table

    from falsifier.cli.output import create_console, print_json, reserve_stdout, show_progress
    from falsifier.cli.output_directories import create_output_directory
    from falsifier.hardening import rounds as hardening
    from falsifier.loop.system_config import Rig
    from falsifier.run_config import Setup

    if train and steps is not None:
        raise InputError("--steps applies to the reference models' own training, not to --train.")
    effort_options = {"budget": budget, "frames": frames, "steps": steps, "trials": trials}
    effort = hardening.Effort(**{name: value for name, value in effort_options.items() if value is not None})
    setup = Setup(scenario, options.parse_key_value_options("--set", settings), spec, Rig(**rig))
    with (
        reserve_stdout(as_json),
        create_output_directory(out, "hardened", scenario) as directory,
        show_progress("Hardening") as bar,
    ):
        result = hardening.harden(
            setup,
            directory,
            rounds,
            effort,
            train=train,
            format=kind.lower(),
            seed=seed,
            workers=workers,
            progress=lambda stage, share: bar(share, f"{stage.lower()}, {share:.0%}"),
        )
    if as_json:
        print_json(result.describe())
        return
    screen, table = (
        create_console(),
        Table(*result.before.format_cells(), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False),
    )
    for each in result.rounds:
        table.add_row(*each.format_cells().values())
    screen.print(f"{result.format_headline()}.\n", style="bold")
    screen.print(table)
    if not result.after.counterexamples:
        screen.print("\nThe last search found no failure of perception to learn from.")
    if result.after.number:
        typer.echo(f"\nNew model: {result.after.model_name}")
    typer.echo(f"Report: {directory / 'report.html'}")
