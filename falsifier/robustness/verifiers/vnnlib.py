"""Reads VNN-LIB 1: bounds on inputs and linear inequalities on outputs, under any nesting of and, or and not.

Numbers are kept as exact fractions. A form that is not understood is refused, because to skip it would change the
property.
"""

import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

from falsifier.errors import InputError
from falsifier.robustness.verifiers.queries import check_deadline

MAX_CHARACTERS, MAX_DEPTH, MAX_ATOMS = 2**28, 100, 20_000_000

_TOKEN = re.compile(r";[^\n]*|[()]|[^\s();]+")
_NUMBER = re.compile(r"[-+]?([0-9]{1,400}\.?[0-9]{0,1100}|\.[0-9]{1,1100})([eE][-+]?[0-9]{1,3})?")
_VARIABLE = re.compile(r"[XY]_(0|[1-9][0-9]{0,8})")
_MAX_NUMBER = Fraction(10**30)

Sum = dict[str, Fraction]
"""The coefficient of each variable, and the constant under ""."""


@dataclass(frozen=True, eq=False)
class Atom:
    """The sum of coefficient * variable, plus the constant, is at most 0; or below 0 if `strict`."""

    kind: str
    """X or Y."""
    coefficients: dict[int, Fraction]
    constant: Fraction
    strict: bool

    def is_satisfied(self, values: list[float]) -> bool:
        total = self.constant + sum(item * Fraction(values[i]) for i, item in self.coefficients.items())
        return total < 0 if self.strict else total <= 0


@dataclass(frozen=True)
class Property:
    """An input is a counterexample if it meets all that is `common`, and all of one of the `alternatives`."""

    inputs: int
    outputs: int
    common: list[Atom]
    alternatives: list[list[Atom]]


def read_vnnlib(path: str | Path) -> Property:
    try:
        with (gzip.open if str(path).endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as a VNN-LIB file is.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} holds more than {MAX_CHARACTERS:,} characters.")
    reader = _Reader()
    try:
        for command in reader.parse_commands(text):
            reader.execute_command(command)
    except InputError as error:
        line = text.count("\n", 0, reader.position) + 1
        raise InputError(f"{path}, line {line}: {error}") from None
    counts = [sum(name[0] == kind for name in reader.declared) for kind in "XY"]
    for kind, count in zip("XY", counts, strict=True):
        if missing := [i for i in range(max(count, 1)) if f"{kind}_{i}" not in reader.declared]:
            raise InputError(f"{path} does not declare {kind}_{missing[0]}.")
    return Property(counts[0], counts[1], reader.common, reader.alternatives)


@dataclass
class _Reader:
    declared: set[str] = field(default_factory=set)
    common: list[Atom] = field(default_factory=list)
    alternatives: list[list[Atom]] = field(default_factory=lambda: [[]])
    position: int = 0
    """Where the current command starts."""
    checked: bool = False

    def parse_commands(self, text: str) -> Iterator[list[Any]]:
        stack: list[list[Any]] = []
        for match in _TOKEN.finditer(text):
            if (token := match.group())[0] == ";":
                continue
            if not stack:
                self.position = match.start()
            if token == "(":
                check_deadline()
                if len(stack) == MAX_DEPTH:
                    raise InputError(f"brackets are nested more than {MAX_DEPTH} deep.")
                stack.append([])
            elif not stack:
                raise InputError(f"{token[:40]!r} stands outside any command.")
            elif token != ")":
                stack[-1].append(token)
            elif len(stack) > 1:
                stack[-2].append(stack.pop())
            else:
                yield stack.pop()
        if stack:
            raise InputError("a bracket is never closed.")

    def execute_command(self, command: list[Any]) -> None:
        match command:
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
                if not _VARIABLE.fullmatch(name):
                    raise InputError(f"variables are named X_0, X_1, ... and Y_0, Y_1, ..., not {name[:40]!r}.")
                self.declared.add(name)
            case ["assert", formula] if not self.checked:
                options = self._parse_formula(formula, False)
                if len(options) == 1:
                    self.common += options[0]
                else:
                    self.alternatives = _conjoin_formulas(self.alternatives, options)
            case ["check-sat" | "exit"]:
                self.checked = True
            case ["set-logic" | "set-info" | "get-model", *_]:
                pass  # they say nothing of the property
            case _:
                raise InputError(f"{_format_term(command)} is not a supported command of VNN-LIB 1 at this place.")

    def _parse_formula(self, formula: Any, negated: bool) -> list[list[Atom]]:
        """Return `formula`, or its negation, in disjunctive normal form."""
        check_deadline()
        match formula:
            case ["not", inner]:
                return self._parse_formula(inner, not negated)
            case ["and" | "or" as word, *parts] if parts:
                return _join_formulas(
                    [self._parse_formula(part, negated) for part in parts], (word == "and") != negated
                )
            case ["=", left, right]:
                return self._parse_formula(["and", ["<=", left, right], [">=", left, right]], negated)
            case ["<=" | "<" | ">=" | ">" as sign, *sides] if len(sides) > 1:
                sums = [self._parse_term(side) for side in sides]
                pairs = pairwise(sums if (sign[0] == "<") != negated else sums[::-1])
                strict = (len(sign) == 1) != negated
                return _join_formulas([[[_make_atom(lhs, rhs, strict, formula)]] for lhs, rhs in pairs], not negated)
        raise InputError(f"{_format_term(formula)} is not a supported formula.")

    def _parse_term(self, term: Any) -> Sum:
        match term:
            case str() if term in self.declared:
                return {term: Fraction(1)}
            case str() if _NUMBER.fullmatch(term):
                return {"": Fraction(term)}
            case str():
                raise InputError(f"{term[:40]!r} is neither a declared variable nor a number.")
            case ["-", only]:
                return _sum_terms([], [self._parse_term(only)])
            case ["-", first, *rest]:
                return _sum_terms([self._parse_term(first)], [self._parse_term(item) for item in rest])
            case ["+", *parts] if parts:
                return _sum_terms([self._parse_term(item) for item in parts], [])
            case ["*" | "/" as sign, left, right]:
                left, right = self._parse_term(left), self._parse_term(right)
                if sign == "*" and set(left) == {""}:
                    left, right = right, left
                if set(right) == {""} and (sign == "*" or right[""]):
                    return {name: item * right[""] ** (1 if sign == "*" else -1) for name, item in left.items()}
        raise InputError(f"{_format_term(term)} is not a supported linear term.")


def _sum_terms(plus: list[Sum], minus: list[Sum]) -> Sum:
    total: Sum = {}
    for sign, parts in ((1, plus), (-1, minus)):
        for part in parts:
            for name, item in part.items():
                total[name] = total.get(name, 0) + sign * item
    return total


def _make_atom(lhs: Sum, rhs: Sum, strict: bool, formula: Any) -> Atom:
    total = _sum_terms([lhs], [rhs])
    if any(item and not 1 / _MAX_NUMBER**3 < abs(item) < _MAX_NUMBER for item in total.values()):
        raise InputError(f"{_format_term(formula)} holds a number above 1e30 or below 1e-90 in size.")
    constant = total.pop("", Fraction(0))
    names = [name for name, item in total.items() if item]
    if len(names) > 1 and any(name[0] == "X" for name in names):
        raise InputError(f"{_format_term(formula)} ties an input to another variable. Input bounds must be constants.")
    return Atom(names[0][0] if names else "Y", {int(name[2:]): total[name] for name in names}, constant, strict)


def _join_formulas(parts: list[list[list[Atom]]], is_conjunction: bool) -> list[list[Atom]]:
    if not is_conjunction:
        options = []
        for part in parts:
            options += part
        return options
    options = [[atom for part in parts if len(part) == 1 for atom in part[0]]]
    for part in parts:
        options = _conjoin_formulas(options, part) if len(part) > 1 else options
    return options


def _conjoin_formulas(left: list[list[Atom]], right: list[list[Atom]]) -> list[list[Atom]]:
    if len(right) * sum(map(len, left)) + len(left) * sum(map(len, right)) > MAX_ATOMS:
        raise InputError(f"as an or of ands, the property has more than {MAX_ATOMS:,} inequalities.")
    products = []
    for first in left:
        check_deadline()
        products += [first + second for second in right]
    return products


def _format_term(term: Any) -> str:
    text = term if isinstance(term, str) else f"({' '.join(_format_term(item) for item in term[:8])})"
    return text if len(text) <= 80 else f"{text[:77]}..."
