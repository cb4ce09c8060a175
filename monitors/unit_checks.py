"""Checks the numbers of a formula against the units of the signals that they are compared with."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

from falsifier.errors import InputError
from falsifier.monitors.formula import RELATIONS, TERMS, Formula, Node
from falsifier.monitors.units import (
    ADDITIVE_OPERATORS,
    UNIT_NAMES,
    UNITS,
    Dimension,
    Unit,
    combine_dimensions,
    find_unit,
    format_dimension,
    is_conversion_factor,
    split_words,
)

_UNIT_SUFFIXES = {"kmh", "kph", "kmph", "mph", "deg", "km", "cm", "mm", "ft", "ms"}
"""A signal whose name ends in one of these words, as `speed_kmh` does, is in that unit."""


def check_dimensions(formula: Formula, signal_units: Mapping[str, Unit]) -> None:
    """Check each comparison that holds a number with a unit.

    Raises:
        InputError: It adds or compares different dimensions, or it also converts a signal by hand.
    """
    for relation in _find_relations_with_units(formula):
        nodes = Formula(relation).nodes
        dimensions = _infer_dimensions(nodes, signal_units)
        unit_dimensions = {node.dimension for node in nodes if node.dimension}
        scaled_signals = _find_scaled_signals(nodes)
        for operands in _find_sums(relation):
            distinct = list(dict.fromkeys(filter(None, (dimensions[operand] for operand in operands))))
            if len(distinct) > 1:
                units = " and ".join(map(format_dimension, distinct))
                raise InputError(f"'{relation.text}' adds or compares values of different dimensions: {units}.")
            for name, coefficient in (scaled_signals[item] for item in operands if item in scaled_signals):
                if any(is_conversion_factor(coefficient, dimension) for dimension in unit_dimensions):
                    raise InputError(
                        f"'{relation.text}' converts twice: it scales {name!r} by {coefficient:.4g}, and a number "
                        "with a unit is converted too. Remove the factor or the unit."
                    )


def describe_ambiguous_number(formula: Formula, ambiguous_units: Mapping[str, tuple[str, str]]) -> str | None:
    """Describe the first number with no unit that is added to or compared with an ambiguous signal, if there is one.

    Zero and infinity are the same in every unit. A conversion by hand, as in `speed * 3.6 < 60` or
    `speed < 60 / 3.6`, states the unit.

    Args:
        formula: The formula to check.
        ambiguous_units: By signal name, the unit of the signal and the unit of the factor of that name.
    """
    scaled_signals = {
        node: name
        for node, (name, coefficient) in _find_scaled_signals(formula.nodes).items()
        if name in ambiguous_units and not is_conversion_factor(coefficient, UNITS[ambiguous_units[name][0]].dimension)
    }
    for relation in (node for node in formula.nodes if node.op in RELATIONS):
        for operands in _find_sums(relation):
            terms = [operand for operand in operands if operand.op != "number"]
            # In `gap > 1.5 * speed + 2` the coefficient has a unit of its own, so the 2 is not a speed.
            is_homogeneous = all(term in scaled_signals for term in terms)
            names = [scaled_signals[t] for t in terms if t in scaled_signals and (is_homogeneous or t.op == "signal")]
            for name in names:
                dimension = UNITS[ambiguous_units[name][0]].dimension
                for number in filter(_is_bare_number, operands):
                    if not any(is_conversion_factor(item, dimension) for item in number.coefficients):
                        return _format_ambiguity(number.value, relation.text, name, *ambiguous_units[name])
    return None


def _format_ambiguity(value: float, predicate: str, name: str, signal_unit: str, factor_unit: str) -> str:
    choices = [f"'{100 * value:g} %'" if signal_unit == "1" else f"'{value:g} {signal_unit}'"]
    if (unit := find_unit(factor_unit)) and unit.dimension == UNITS[signal_unit].dimension:
        choices.insert(0, f"'{value:g} {UNIT_NAMES[unit]}'")
    return (
        f"The number {value:g} in '{predicate}' is ambiguous: the factor {name!r} has the unit {factor_unit}, but the "
        f"signal {name!r} has the unit {signal_unit}. Give the number a unit: {' or '.join(choices)}."
    )


@lru_cache(maxsize=256)
def plan_conversions(formula: Formula, stated_units: tuple[tuple[str, str], ...]) -> dict[str, Unit]:
    """Return the unit of each signal that must be converted to SI, because it is compared with a number with a unit.

    Args:
        formula: The formula to evaluate.
        stated_units: Pairs of a signal's name and the unit that its log states. A signal with no unit is in SI units.

    Raises:
        InputError: A stated unit is unknown or has the wrong dimension, or a converted signal also meets bare numbers.
    """
    relations = _find_relations_with_units(formula)
    names = dict.fromkeys(name for relation in relations for name in Formula(relation).signals)
    suffixes = {name: word for name in names for word in split_words(name)[1:][-1:] if word in _UNIT_SUFFIXES}
    labels = suffixes | dict(stated_units) | {"time": "s"}
    units = {}
    for name in (name for name in names if name in labels):
        if (unit := find_unit(labels[name])) is None:
            raise InputError(
                f"Signal {name!r} has the unit {labels[name]!r}, which cannot be converted. Compare it with numbers "
                "that have no unit."
            )
        units[name] = unit
    check_dimensions(formula, units)
    conversions = {name: unit for name, unit in units.items() if not unit.is_si}
    for relation in (node for node in formula.nodes if node.op in RELATIONS):
        _check_no_bare_use(relation, conversions, has_units=relation in relations)
    return conversions


def _check_no_bare_use(relation: Node, conversions: Mapping[str, Unit], has_units: bool) -> None:
    """A bare number is in the log's unit, so it would change its meaning when the signal is converted."""
    formula = Formula(relation)
    for name in (name for name in formula.signals if name in conversions):
        if has_units:
            is_bare = any(_is_bare_number(item) for operands in _find_sums(relation) for item in operands)
        else:
            is_bare = len(formula.signals) > 1 or any(map(_is_bare_number, formula.nodes))
        if is_bare:
            raise InputError(
                f"Signal {name!r} is in {UNIT_NAMES[conversions[name]]}, and the rule uses it both with and without "
                f"units. Give units to the numbers of '{relation.text}', or to none in the rule."
            )


def _is_bare_number(node: Node) -> bool:
    return node.op == "number" and node.dimension is None and 0 < abs(node.value) < math.inf


def _find_relations_with_units(formula: Formula) -> dict[Node, None]:
    with_units: dict[Node, None] = {}
    for node in formula.nodes:
        if node.dimension or ((node.op in TERMS or node.op in RELATIONS) and any(a in with_units for a in node.args)):
            with_units[node] = None
    return {node: None for node in with_units if node.op in RELATIONS}


def _find_sums(relation: Node) -> Iterator[list[Node]]:
    """Yield each group of operands that must share a unit: those joined by the relation or by additive operators."""
    nodes = Formula(relation).nodes
    products = (node for node in nodes if node is not relation and node.op not in ADDITIVE_OPERATORS)
    nested_sums = dict.fromkeys(item for node in products for item in node.args if item.op in ADDITIVE_OPERATORS)
    for root in (relation, *nested_sums):
        members, stack = dict[Node, None](), list(root.args[::-1])
        while stack:
            node = stack.pop()
            if node not in members and node.op in ADDITIVE_OPERATORS:
                stack += node.args[::-1]
            members[node] = None
        yield [node for node in members if node.op not in ADDITIVE_OPERATORS]


def _infer_dimensions(nodes: Collection[Node], signal_units: Mapping[str, Unit]) -> dict[Node, Dimension | None]:
    """A bare coefficient may stand for any unit, as the seconds in `2 * speed` do, so its product is unknown."""
    dimensions: dict[Node, Dimension | None] = {}
    for node in nodes:
        if node.args:
            exponent = node.args[-1].value if node.args[-1].op == "number" else math.nan
            dimensions[node] = combine_dimensions(node.op, [dimensions[item] for item in node.args], exponent)
        else:
            dimensions[node] = signal_units[node.name].dimension if node.name in signal_units else node.dimension
    return dimensions


def _find_scaled_signals(nodes: Collection[Node]) -> dict[Node, tuple[str, float]]:
    """For each term that depends on one signal and on bare numbers alone, the signal's name and its coefficient."""
    scaled: dict[Node, tuple[str, float]] = {}
    for node in nodes:
        variables = [item for item in node.args if item.op != "number" or item.dimension]
        if node.op == "signal":
            scaled[node] = node.name, 1.0
        elif node.op in TERMS and all(item in scaled for item in variables):
            if len({scaled[item][0] for item in variables}) != 1:
                continue
            name, coefficient = scaled[variables[0]]
            if node.op in ("*", "/") and len(variables) == 1:
                constant = next(item.value for item in node.args if item.op == "number") or math.nan
                is_divisor = node.op == "/" and node.args[1].op == "number"
                coefficient = coefficient / constant if is_divisor else coefficient * constant
            scaled[node] = name, coefficient
    return scaled
