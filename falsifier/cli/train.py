"""`falsifier train`: trains a reference model on rendered frames."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from falsifier.cli import options
from falsifier.errors import InputError, make_unknown_name_error
from falsifier.hardening.training_tasks import TRAINING_TASKS

_FINE_TUNING_RATE = 0.3  # of a new network's learning rate


def train(
    model: Annotated[str, Argument(metavar="MODEL", help=f"One of {', '.join(TRAINING_TASKS)}.")] = "detector",
    out: Annotated[Path | None, Option(metavar="FILE", help="By default MODEL.safetensors.")] = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Batches of 32 frames; by default as many as the shipped model had."),
    ] = None,
    start: Annotated[Path | None, Option("--from", metavar="FILE", help="Continue from these weights.")] = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Train a reference model. Use the result with --detector FILE."""
    if model not in TRAINING_TASKS:
        raise make_unknown_name_error("model", model, TRAINING_TASKS)
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    path = _validate_output_path((out or Path(f"{model}.safetensors")).expanduser())

    from falsifier.cli.output import print_json, reserve_stdout, show_progress
    from falsifier.core.devices import Device
    from falsifier.perception import training
    from falsifier.perception.reference import load_weights, save_weights
    from falsifier.plugins import load_object

    task, step_count, target = (
        TRAINING_TASKS[model][0],
        steps or TRAINING_TASKS[model][1],
        Device(device or "auto").to_torch(),
    )
    network, losses = load_weights(start, model) if start else None, []
    with reserve_stdout(as_json), show_progress("Training") as advance:

        def report_progress(loss: float) -> None:
            losses.append(loss)
            advance(len(losses) / step_count, f"{len(losses):,} steps, loss {loss:.3f}")

        rate = _FINE_TUNING_RATE if start else 1.0
        network = training.train_network(
            load_object(task), step_count, seed, target, network, report_progress, rate=rate
        )
        save_weights(network, model, path)
    loss = sum(losses[-100:]) / len(losses[-100:])
    if as_json:
        print_json({"weights": str(path), "steps": step_count, "loss": loss})
    else:
        typer.echo(f"Wrote {path}. The loss over the last steps was {loss:.3f}.")


def _validate_output_path(path: Path) -> Path:
    """Return `path` if a new weights file can be created there. Raises InputError otherwise, before training."""
    if path.suffix != ".safetensors":
        raise InputError(f"Weights are written to a .safetensors file, not to {path}.")
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and weights are never overwritten. Choose another file with --out.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return path
