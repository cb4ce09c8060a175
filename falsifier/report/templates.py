"""Renders the Jinja templates of the reports, with HTML escaping."""

from importlib.resources import files
from typing import Any

import jinja2


def render_template(package: str, name: str, **values: Any) -> str:
    """Render the template `name` in the assets of `package`, with `values` and the shared stylesheet."""
    jinja = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # unsorted, so that the spec's signals come first
    return jinja.from_string(read_asset(package, name)).render(
        style=read_asset("falsifier.report", "report.css"), **values
    )


def read_asset(package: str, name: str) -> str:
    return (files(package) / "assets" / name).read_text("utf-8")
