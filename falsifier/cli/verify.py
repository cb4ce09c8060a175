"""`falsifier verify`: decides a VNN-LIB property of an ONNX network."""

import csv
import re
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from falsifier.errors import InputError

_TIMEOUT = 300.0
_HEADER = re.compile(r"(net|onnx|model)[\w ]*,(prop|spec|vnn)[\w -]*(,|$)", re.IGNORECASE)


def verify_network(
    network: Annotated[
        Path, typer.Argument(metavar="NETWORK", help="An ONNX file, or a CSV file that lists instances.")
    ],
    spec: Annotated[Path | None, typer.Argument(metavar="[PROPERTY]", help="A VNN-LIB file.")] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For each instance.", show_default="the list's, or 300")
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu or cuda.")] = "cpu",
    seed: Annotated[int, typer.Option(metavar="N", help="Of the search for counterexamples.")] = 0,
    real_arithmetic: Annotated[
        bool, typer.Option("--real-arithmetic", help="Let unsat ignore the rounding error of the network's dtype.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Find an input that violates a property (sat), or prove that there is none (unsat)."""
    if (spec is None) != (network.suffix.lower() == ".csv"):
        raise InputError("Give an ONNX network and a VNN-LIB property, or one CSV file that lists such pairs.")
    instances = _read_instances(network) if spec is None else [(network, spec, _TIMEOUT)]

    from falsifier.robustness import verifiers
    from falsifier.runs.strict_json import to_json

    results: list[dict[str, Any]] = []
    for model, property_path, seconds in instances:
        start, names = time.perf_counter(), {"network": str(model), "property": str(property_path)}
        try:
            seconds = seconds if timeout is None else timeout
            verification = verifiers.verify(
                model, property_path, timeout=seconds, device=device, seed=seed, real_arithmetic=real_arithmetic
            )
            result, text = asdict(verification), str(verification)
        except InputError as error:
            if spec is not None:
                raise
            result = {"verdict": "error", "reason": str(error)}  # one bad instance does not end the list
        results.append({**result, **names, "seconds": time.perf_counter() - start})
        if spec is None:
            text = f"{result['verdict']:8}{results[-1]['seconds']:8.2f} s  {model}  {property_path}"
        if spec is None or not as_json:
            typer.echo(text, err=as_json)
        if result["reason"]:
            typer.echo(f"{result['verdict'].capitalize()}: {result['reason']}", err=True)
    if as_json:
        typer.echo(to_json(results if spec is None else results[0]))
    if any(result["verdict"] == "error" for result in results):
        raise typer.Exit(InputError.exit_status)


def _read_instances(path: Path) -> list[tuple[Path, Path, float]]:
    """VNN-COMP's instances.csv: a network, a property and perhaps a timeout in each row. Paths start at its folder."""
    try:
        reader = csv.reader(path.read_text("utf-8-sig").splitlines(), skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"Cannot read {path} as UTF-8 CSV: {getattr(error, 'strerror', None) or error}.") from None
    timeout_column = slice(2, 3)
    if rows and _HEADER.match(",".join(rows[0][1])):
        named = [at for at, name in enumerate(rows.pop(0)[1]) if name.lower().startswith("timeout")]
        timeout_column = slice(named[0], named[0] + 1) if named else slice(0)
    instances = []
    for line, row in rows:
        try:
            instances.append(
                (path.parent / row[0], path.parent / row[1], float("".join(row[timeout_column]) or _TIMEOUT))
            )
        except (IndexError, ValueError):
            raise InputError(
                f"{path}, line {line}: expected a network, a property and perhaps a timeout in seconds, with commas "
                f"between them, not {','.join(row)[:200]!r}."
            ) from None
    if not instances:
        raise InputError(f"{path} lists no instance.")
    return instances
