"""`falsifier export`: a run in the formats of other tools."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from falsifier.cli import options
from falsifier.errors import InputError, make_unknown_name_error

FORMATS = ("coco", "yolo", "csv", "openscenario")


def export_run(
    run: options.Run,
    kind: Annotated[str, Option("--format", metavar="NAME", help=f"One of {', '.join(FORMATS)}.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="By default the run's folder, or one in it.")] = None,
    ids: options.Ids = None,
    size: Annotated[str | None, Option(metavar="WxH", help="Of the frames; by default the run's.")] = None,
    frames: Annotated[int | None, Option(metavar="N", help="The most from one episode; by default 6.")] = None,
    variations: Annotated[int | None, Option(metavar="N", help="Add N scenes near each counterexample.")] = None,
    candidates: Annotated[int | None, Option(metavar="N", help="Draw N for each variation; keep the hardest.")] = None,
    ordinary: Annotated[float | None, Option(metavar="SHARE", help="Make this share of ordinary scenes.")] = None,
    validation: Annotated[float | None, Option(metavar="SHARE", help="Kept out of training; by default 0.2.")] = None,
    maps: Annotated[bool, Option("--maps", help="Also write instance masks and depths as files.")] = False,
    seed: options.Seed = 0,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Export counterexamples as training data or OpenSCENARIO, which executes the run's code, or episodes as CSV."""
    from falsifier.analysis.formatting import format_count
    from falsifier.cli.output import print_json, reserve_stdout, show_progress
    from falsifier.runs import open_run

    kind, rig = kind.lower(), options.parse_rig_options(device=device)
    if kind not in FORMATS:
        raise make_unknown_name_error("format", kind, FORMATS)
    mix_options: dict[str, Any] = {"frames": frames, "variations": variations, "candidates": candidates}
    mix_options |= {"ordinary": ordinary, "validation": validation}
    mix: dict[str, Any] = {name: value for name, value in mix_options.items() if value is not None}
    result = open_run(run)
    assert result.folder
    directory = out or result.folder / kind
    if kind in ("coco", "yolo"):
        from falsifier.export.training_set import Mix, export_frames

        with reserve_stdout(as_json), show_progress("Exporting") as advance:

            def report_progress(done: int, total: int) -> None:
                advance(done / total, format_count(done, "frame"))

            counts = export_frames(
                result,
                directory,
                kind,
                Mix(**mix),
                size=size,
                ids=ids or (),
                maps=maps,
                seed=seed,
                progress=report_progress,
                **rig,
            )
        if as_json:
            print_json({"folder": str(directory), "frames": sum(counts.values()), **counts})
        else:
            typer.echo(
                f"Wrote {format_count(counts['train'], 'training frame')} "
                f"and {counts['val']:,} for validation in {directory}"
            )
        return
    for name in [*mix, *["size"] * (size is not None), *["maps"] * maps]:
        raise InputError(f"--{name} applies to coco and yolo, not to {kind}.")
    if kind == "csv":
        from falsifier.export.episode_csv import export_csv

        if ids:
            raise InputError("The CSV holds every episode, so --id cannot apply.")
        files = [export_csv(result, out or result.folder)]
    else:
        from falsifier.export.openscenario import export_openscenario

        with reserve_stdout(as_json):
            files = export_openscenario(result, directory, ids=ids or (), **rig)
    if as_json:
        print_json({"files": list(map(str, files))})
    elif len(files) > 1:
        typer.echo(f"Wrote {format_count(len(files), 'file')} in {files[0].parent}")
    else:
        typer.echo(f"Wrote {files[0]}" if files else "The run has no counterexample, so nothing was written.")
