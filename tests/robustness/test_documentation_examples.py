"""The manual's code runs, and its table of methods is true."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from falsifier.robustness import METHODS
from falsifier.robustness.registry import load_method

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.slow
@pytest.mark.parametrize("page", ["attacks.md", "robustness.md"])
def test_documentation_code_runs(page):
    text, names = (DOCS / page).read_text("utf-8"), {}
    with torch.random.fork_rng([]):
        for block in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
            exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(DOCS / page), "exec"), names)
    assert "found" in names


def test_method_table_lists_all_attacks_with_defaults():
    rows = dict(re.findall(r"^\| `([\w-]+)` \| `(\w+\(.*\))` \|", (DOCS / "attacks.md").read_text("utf-8"), re.M))
    attacks = {name: load_method(name) for name, path in METHODS.items() if path.startswith("attacks.")}
    assert rows.keys() == attacks.keys()
    for name, call in rows.items():
        assert repr(eval(call, {kind.__name__: kind for kind in attacks.values()})) == repr(attacks[name]())
        assert all(f"{option.name}=" in call for option in fields(attacks[name]))
