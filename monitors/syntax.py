"""Parses the text of a spec into a syntax tree, and formats errors that point at a position in it."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from lark import Lark, Tree, UnexpectedInput

from falsifier.errors import InputError
from falsifier.monitors.units import UNIT_NAMES, UNITS

MAX_LENGTH = 20_000

_HINTS = {
    "=": " To compare, write '=='.",
    "=>": " Write '->' or '>='.",
    "^": " For a power, write pow(a, b).",
    "/*": " The comment is never closed.",
}


def parse_tree(text: str) -> Tree:
    """Return the syntax tree of `text`, or raise an InputError that points at the syntax error."""
    if not isinstance(text, str):
        raise InputError(f"A formula is text, not {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise InputError(f"The spec has {len(text):,} characters, and the limit of length is {MAX_LENGTH:,}.")
    try:
        return _load_grammar().parse(text)
    except UnexpectedInput as error:
        raise _convert_syntax_error(text, error) from None


def create_error(text: str, position: int, problem: str) -> InputError:
    """Return an error that states `problem` and shows the line of `text` with a caret under `position`."""
    start = text.rfind("\n", 0, position) + 1
    line = text[start:].split("\n", 1)[0].replace("\t", " ").rstrip()
    column = position - start
    left = max(0, column - 50)
    row = text.count("\n", 0, position) + 1
    location = f"line {row}, column {column + 1}" if "\n" in text.strip() else f"column {column + 1}"
    excerpt = "".join(character if character.isprintable() else "?" for character in line[left : column + 25])
    return InputError(f"The spec is wrong at {location}: {problem}\n  {excerpt}\n  {' ' * (column - left)}^")


@cache
def _load_grammar() -> Lark:
    source = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    labels = sorted((label for label in UNITS if not label[0].isdigit()), key=len, reverse=True)
    pattern = "|".join(map(re.escape, labels)).replace("/", r"\/")
    return Lark(rf"{source}_UNIT_NAME: /({pattern})(?!\w)/", parser="lalr", propagate_positions=True)


def _convert_syntax_error(text: str, error: UnexpectedInput) -> InputError:
    token = getattr(error, "token", None)
    if token is not None and token.type == "$END":
        problem = "a ')' is missing." if text.count("(") > text.count(")") else "the formula ends too early."
        return create_error(text, len(text.rstrip()), problem)
    position = error.pos_in_stream or 0
    match = re.match(r"\w+|/\*|[<>=!&|]+|.", text[position:], re.DOTALL)
    word, before = match.group() if match else "", text[max(0, position - 40) : position]
    hint = _HINTS.get(word, "")
    if word in ("(", "[") and (called := re.search(r"(\w+)\s*$", before)):
        hint = f" {called[1]!r} is not an operator or a function that takes one."
    elif word[:1].isalpha() and re.search(r"\b\d+[ \t]*\Z", before):
        units = ", ".join(name for name in UNIT_NAMES.values() if not name[0].isdigit())
        hint = f" After a number comes an operator, or one of the units {units}."
    return create_error(text, position, f"unexpected {word[:40]!r}.{hint}")
