"""`falsifier list`: the built-in scenarios."""

import json

import typer

from falsifier.cli import options
from falsifier.scenarios import LIBRARY


def list_scenarios(as_json: options.Json = False) -> None:
    """List the built-in scenarios."""
    if as_json:
        typer.echo(json.dumps([{"name": name, "description": text} for name, text in LIBRARY.items()]))
    else:
        width = max(map(len, LIBRARY))
        typer.echo("\n".join(f"{name:{width}}  {text}" for name, text in LIBRARY.items()))
