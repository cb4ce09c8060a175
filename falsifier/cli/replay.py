"""`falsifier replay`: one counterexample again."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from falsifier.cli import options

if TYPE_CHECKING:
    from falsifier.analysis.episode_replay import Replay


@options.add_rig_options
def replay_episode(
    run: options.Run,
    id: options.Id,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the episode's pictures there.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="In place of the episode's own seed.")] = None,
    spec: options.Spec = None,
    settings: options.Set = None,
    *,
    rig: options.RigParts,
    as_json: options.Json = False,
) -> None:
    """Play a counterexample again, as it was or with something changed. Executes the run's code."""
    from falsifier.analysis import episode_replay
    from falsifier.cli.output import print_json, reserve_stdout

    with reserve_stdout(as_json):
        result = episode_replay.replay(
            run, id, seed=seed, settings=options.parse_key_value_options("--set", settings), spec=spec, **rig
        )
        pictures = _write_images(result, out) if out and result.trace else []
    if as_json:
        print_json(result.describe() | {"pictures": pictures})
    else:
        typer.echo("\n".join(_format_lines(result)))
        if out:
            typer.echo(f"Pictures: {', '.join(pictures) or 'none, as there is no camera or no episode'}")
    if result.outcome == "error":
        raise typer.Exit(3)


def _write_images(result: Replay, out: Path) -> list[str]:
    from falsifier.report.images import write_images

    scene = result.subject.space.scenes([result.scene], [result.seed])
    caption = f"{result.stored.id}: {result.outcome}, robustness {result.robustness:.3g}"
    return list(map(str, write_images(result.subject.system, scene, [caption], out)))


def _format_lines(result: Replay) -> Iterator[str]:
    from falsifier.analysis.formatting import append_unit, format_value

    stored, factors = result.stored, result.subject.space.factors
    yield f"Episode {stored.id}: {result.outcome}, robustness {result.robustness:.6g}."
    yield result.explanation
    if result.diagnosis:
        yield result.diagnosis["text"]
    before = f"In the run: {stored.outcome}, robustness {stored.robustness:.6g}"
    yield before + (f", blame {stored.blame}." if stored.blame else ".")
    if result.diverged:
        yield (
            "This replay DIVERGES from the run, although no option was changed. The scenario, the model or a library "
            "has changed since, or the system draws random numbers from somewhere other than scenes.seeds."
        )
    if result.changed and result.survives is not None:
        change = ", ".join(result.changed).replace("_", " ")
        yield f"The counterexample {'survives' if result.survives else 'does not survive'} the change of {change}."
    yield ""
    width = max(map(len, factors))
    for name, value in result.scene.items():
        yield f"  {name:{width}}  {append_unit(format_value(factors[name], value), factors[name].unit)}"
