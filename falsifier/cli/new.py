"""`falsifier new`: a working scenario file to start from."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from falsifier.cli import options
from falsifier.errors import InputError
from falsifier.files import wrap_write_errors


def create_scenario_file(
    name: Annotated[str, Argument(metavar="NAME", help="Writes NAME.py.")],
    as_json: options.Json = False,
) -> None:
    """Write a scenario file to start from."""
    from falsifier.cli.output import print_json

    if not name.strip() or name.endswith(".scenic"):
        raise InputError(f"Give the name of a Python file to write, not {name!r}.")
    path = Path(name.removesuffix(".py") + ".py").expanduser()
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write((files("falsifier.scenarios") / "template.py").read_bytes())
    if as_json:
        print_json({"path": str(path)})
    else:
        typer.echo(f"Wrote {path}. Search it with: falsifier run {shlex.quote(str(path))}")
