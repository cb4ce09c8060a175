"""`falsifier attack`: compares attacks on a classifier."""

import math
from fractions import Fraction
from itertools import count as counting
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from falsifier.cli import options
from falsifier.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from falsifier.robustness.attack_comparison import AttackComparison

_FILES = ("accuracy.png", "examples.png", "examples.npz", "results.json")
_RADII = {"linf": 0.1, "l2": 1.5, "l1": 10.0, "l0": 12.0}  # for values from 0 to 1


def attack(
    model: Annotated[str, Argument(metavar="MODEL", help="file.py:name, module:name, .pt2 or .onnx.")],
    inputs: Annotated[Path, Argument(metavar="INPUTS", help="A directory of images, or an NPZ or NPY file.")],
    methods: Annotated[list[str] | None, Option("--method", metavar="NAME", help="Such as pgd. Repeatable.")] = None,
    norm: Annotated[str, Option(metavar="NAME", help="linf, l2, l1 or l0.")] = "linf",
    radius: Annotated[str | None, Option(metavar="R", help="Such as 0.1 or 8/255, on the scale of --bounds.")] = None,
    access: Annotated[str | None, Option(metavar="NAME", help="white-box, scores or labels.")] = None,
    budget: Annotated[int | None, Option(metavar="N", help="Maximum queries per input.")] = None,
    count: Annotated[int, Option(metavar="N", help="Maximum inputs, sampled at random.")] = 100,
    bounds: Annotated[str | None, Option(metavar="LOW:HIGH", help="Input range; 0:1 by default.")] = None,
    mean: Annotated[str, Option(metavar="R,G,B", help="Subtracted from the inputs.")] = "0",
    std: Annotated[str, Option(metavar="R,G,B", help="Divides the inputs after --mean.")] = "1",
    layout: Annotated[str | None, Option(metavar="NAME", help="What the model takes: nchw, nhwc, nhw or flat.")] = None,
    size: Annotated[str | None, Option(metavar="WxH", help="Resize a directory's images to this.")] = None,
    classes: Annotated[str | None, Option(metavar="A,B", help="Class names in order, or a file of them.")] = None,
    key: Annotated[str | None, Option(metavar="NAME", help="The NPZ file's array of inputs.")] = None,
    labels_key: Annotated[str | None, Option(metavar="NAME", help="The NPZ file's array of labels.")] = None,
    no_labels: Annotated[bool, Option("--no-labels", help="Use the model's predictions as labels.")] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default a new directory in attacks/.")] = None,
    batch: Annotated[int, Option(metavar="N", help="Maximum inputs per model call.")] = 256,
    seed: options.Seed = 0,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Compare attacks on a classifier, and plot its robust accuracy."""
    from falsifier.cli.output import print_json, reserve_stdout, show_progress
    from falsifier.core.devices import Device
    from falsifier.files import check_paths_absent, stage_directory_atomically
    from falsifier.robustness import Ball, Box, Misclassified, Problem, input_adaptation
    from falsifier.robustness.attack_comparison import compare_attacks
    from falsifier.robustness.checker import bind_target
    from falsifier.robustness.classifiers import load_classifier
    from falsifier.robustness.inputs import read_inputs
    from falsifier.robustness.models import ACCESS, has_access
    from falsifier.runs.validation import validate_integer, validate_number

    if (norm := norm.lower()) not in _RADII:
        raise make_unknown_name_error("norm", norm, _RADII)
    if access not in (None, *ACCESS):
        raise make_unknown_name_error("access", access, ACCESS)
    out = out or next(path for n in counting(1) if not (path := Path("attacks", f"attack-{n}")).exists())
    check_paths_absent(*(out / name for name in _FILES))
    method_names = [name.strip().lower() for item in methods or () for name in item.split(",")]
    names, deviations = (
        _read_class_names(classes),
        [validate_number("--std", item) for item in _parse_numbers("--std", std)],
    )
    input_config = input_adaptation.InputConfig(_parse_numbers("--mean", mean), deviations, layout)
    sides = None if size is None else _parse_image_size(size)
    choices: dict[str, Any] = {"size": sides, "key": key, "labels_key": labels_key, "labelled": not no_labels}
    dataset = read_inputs(
        inputs, validate_integer("--count", count), validate_integer("--seed", seed, minimum=0), **choices
    )
    x, (low, high) = input_adaptation.scale_inputs(dataset.x, _parse_bounds(bounds))
    ball = Ball(norm, _parse_radius(radius, norm, high - low))

    with (
        reserve_stdout(as_json),
        stage_directory_atomically(out, _FILES) as staging_directory,
        show_progress("Attacking") as advance,
    ):
        preprocessed, x = input_adaptation.adapt_inputs(
            load_classifier(model, Device(device or "auto")), x, input_config, inputs.is_dir()
        )
        adapted = bind_target(Problem(preprocessed, x, Box(low, high), batch=batch))[0].model
        max_access, width = input_adaptation.inspect_model(adapted, x)
        if access is not None and not has_access(max_access, access):
            raise InputError(f"{model} gives {max_access} only, so --access {access} cannot be had.")
        if names or dataset.labels is None or preprocessed.classifier.classes is None:
            target = Misclassified(input_adaptation.encode_labels(dataset, width, names))
        else:
            target = Misclassified(input_adaptation.index_labels(dataset.labels, preprocessed.classifier.classes))
            names = [str(item) for item in preprocessed.classifier.classes]
        problem = Problem(
            adapted, x, Box(low, high), ball, target, access=access or max_access, budget=budget, batch=batch
        )
        comparison = compare_attacks(problem, method_names, seed, advance)
        result = comparison.to_dict() | {"bounds": [low, high], "labelled": dataset.labels is not None, "out": str(out)}
        names = names or ([] if all(name.isdecimal() for name in dataset.classes) else dataset.classes)
        _write_results(comparison, result, dataset.names, names, staging_directory)
    if as_json:
        return print_json(result)
    skipped = f" (other files skipped: {dataset.skipped:,})" if dataset.skipped else ""
    typer.echo(f"Took {len(x):,} of {dataset.total:,} inputs{skipped}, with values from {low:g} to {high:g}.")
    _print_results(result)


def _parse_numbers(option: str, text: str, count: int | None = None, separator: str = ",") -> list[float]:
    try:
        numbers = [float(Fraction(part) if "/" in part else part) for part in text.split(separator)]
    except (ValueError, ZeroDivisionError):
        numbers = [math.nan]
    if count not in (None, len(numbers)) or not all(map(math.isfinite, numbers)):
        raise InputError(f"{option} takes {separator.join(['NUMBER'] * (count or 3))}, not {text!r}.")
    return numbers


def _parse_radius(text: str | None, norm: str, width: float) -> float:
    from falsifier.runs.validation import validate_integer, validate_number

    if text is None:
        return _RADII[norm] * (1 if norm == "l0" else width)
    radius = (validate_integer if norm == "l0" else validate_number)("--radius", _parse_numbers("--radius", text, 1)[0])
    if norm == "linf" and radius > width:
        raise InputError(f"--radius {text} is more than the bounds' width, {width:g}. For levels, write {text}/255.")
    return radius


def _parse_bounds(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    low, high = _parse_numbers("--bounds", text, 2, ":")
    if low >= high:
        raise InputError(f"--bounds must run from low to high, not {text}.")
    return low, high


def _parse_image_size(text: str) -> tuple[int, int]:
    from falsifier.loop.camera import parse_size

    if min(size := parse_size(text)) < 1 or max(size) > 9999:
        raise InputError(f"--size takes a width and a height from 1 to 9999, not {text!r}.")
    return size


def _read_class_names(text: str | None) -> list[str]:
    if text is None:
        return []
    try:
        names = text.split(",") if "," in text else Path(text).read_text("utf-8-sig").strip().splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"--classes takes A,B,... or a UTF-8 file with one name a line: {error}") from None
    if not names:
        raise InputError(f"--classes: {text} is empty.")
    return [name.strip() for name in names]


def _write_results(
    comparison: "AttackComparison", result: dict[str, Any], names: list[str], classes: list[str], out: Path
) -> None:
    import numpy as np

    from falsifier.robustness.plots import draw_examples, plot_accuracy
    from falsifier.runs.strict_json import to_json

    rows = comparison.correct
    tensors = {"x": comparison.problem.x[rows], "labels": comparison.labels[rows]}
    for name, attempt in comparison.attempts.items():
        tensors |= {f"{name}.{part}": getattr(attempt.found, part) for part in ("x", "success", "distance", "queries")}
    arrays: dict[str, Any] = {name: values.numpy(force=True) for name, values in tensors.items()}
    np.savez_compressed(out / "examples.npz", names=np.array(names)[rows.tolist()], **arrays)
    (out / "results.json").write_text(to_json(result) + "\n")
    plot_accuracy(comparison, out / "accuracy.png")
    draw_examples(comparison, tuple(result["bounds"]), classes, out / "examples.png")


def _print_results(result: dict[str, Any]) -> None:
    from rich import box
    from rich.table import Column, Table

    from falsifier.cli.output import create_console

    if not result["labelled"]:
        typer.echo("With no labels, the model's own count as right.")
    else:
        warning = " That is low: check --bounds, --mean, --std and --classes." if result["accuracy"] < 0.5 else ""
        typer.echo(
            f"The model gets {result['attacked']:,} right ({result['accuracy']:.0%}). Those are attacked.{warning}"
        )
    headings = (Column(name, justify="right") for name in ("success", "median distance", "mean queries", "seconds"))
    table = Table("method", *headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in result["methods"]:
        distance = "-" if row["distance"] is None else f"{row['distance']:.3g}"
        table.add_row(
            row["method"], f"{row['success']:.0%}", distance, f"{row['queries']:,.0f}", f"{row['seconds']:.2f}"
        )
    create_console().print("", table, "", sep="\n")
    typer.echo(
        f"Robust accuracy at {result['norm']} {result['radius']:.3g} is at most {result['robust_accuracy'][-1]:.0%}, "
        f"with {result['access']} access.\nWrote {', '.join(_FILES)} to {result['out']}."
    )
