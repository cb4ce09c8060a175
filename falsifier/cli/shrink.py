"""`falsifier shrink`: the failing scene nearest to the nominal one."""

from typing import Annotated

import typer
from typer import Option

from falsifier.cli import options


@options.add_rig_options
def shrink_episode(
    run: options.Run,
    id: options.Id,
    towards: Annotated[
        list[str] | None,
        Option(metavar="ID|NAME=VALUE", help="Another target: an episode, or values in place of the nominal ones."),
    ] = None,
    budget: Annotated[int, Option(metavar="N", help="About the most episodes to spend.")] = 600,
    seed: options.Seed = 0,
    spec: options.Spec = None,
    settings: options.Set = None,
    *,
    rig: options.RigParts,
    as_json: options.Json = False,
) -> None:
    """Find the failing scene nearest to the nominal one. Executes the run's code."""
    from falsifier.analysis import episode_replay, minimisation
    from falsifier.analysis.formatting import format_command, format_count
    from falsifier.cli.output import print_json, reserve_stdout, show_progress
    from falsifier.runs.store import read_episode

    fixed = options.parse_key_value_options("--set", settings)
    if towards and len(towards) == 1 and towards[0].isdecimal():
        target = read_episode(run, int(towards[0])).scene
    else:
        target = options.parse_key_value_options("--towards", towards)
    with reserve_stdout(as_json), show_progress("Shrinking"):
        subject, stored, scene = episode_replay.rebuild_episode(run, id, settings=fixed, spec=spec, **rig)
        shrunk = minimisation.shrink(
            subject.system, subject.space, subject.rulebook, scene, towards=target or None, budget=budget, seed=seed
        )
    moved = {name: value for name, value in shrunk.scene.items() if value != stored.scene.get(name)}
    replay_command = format_command(
        "replay", run, id, *options.to_arguments(rig | ({"spec": spec} if spec else {}) | {"set": moved})
    )
    if as_json:
        print_json({"id": id, "outcome": "failed"} | vars(shrunk) | {"command": replay_command})
        return
    blame = f", blame {shrunk.blame}" if shrunk.blame else ""
    typer.echo(shrunk.text)
    typer.echo(
        f"Distance {shrunk.distance:.3g}, down from {shrunk.distance_before:.3g}, in "
        f"{format_count(shrunk.episodes, 'episode')}. "
        f"It failed again on replay: robustness {shrunk.robustness:.3g}{blame}."
    )
    typer.echo(f"  {replay_command}")
