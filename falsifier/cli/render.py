"""`falsifier render`: labelled frames of sampled scenes."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from falsifier.cli import options
from falsifier.errors import InputError


@options.add_rig_options
def render_frames(
    scenario: options.Scenario,
    out: Annotated[Path, Option(metavar="DIR", help="Gets images/ and annotations.json (COCO).")],
    count: Annotated[int, Option(metavar="N", help="How many frames, one a scene.")] = 20,
    size: Annotated[str | None, Option(metavar="WxH", help="Short for --camera size=WxH.")] = None,
    maps: Annotated[bool, Option("--maps", help="Also write instance masks and depths.")] = False,
    seed: options.Seed = 0,
    settings: options.Set = None,
    *,
    rig: options.RigParts,
    as_json: options.Json = False,
) -> None:
    """Write labelled frames of a scenario's scenes."""
    from falsifier.cli.output import print_json, reserve_stdout, show_progress
    from falsifier.export import frame_sampling
    from falsifier.loop.system_config import Rig
    from falsifier.run_config import Setup

    if size:
        if "size" in rig.setdefault("camera", {}):
            raise InputError("--size and --camera both give a size. Leave one out.")
        rig["camera"]["size"] = size
    setup = Setup(scenario, options.parse_key_value_options("--set", settings), rig=Rig(**rig))
    with reserve_stdout(as_json), show_progress("Rendering") as advance:
        path = frame_sampling.render(
            setup, count, out, seed=seed, maps=maps, progress=lambda done: advance(done / count, f"{done:,} frames")
        )
    if as_json:
        print_json({"frames": count, "annotations": str(path)})
    else:
        typer.echo(f"Wrote {count:,} frames to {path.parent / 'images'}, and their labels to {path}.")
