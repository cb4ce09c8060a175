"""Builds the nodes of one expression from its syntax tree."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from lark import Token, Tree

from falsifier.errors import InputError
from falsifier.monitors.formula import ARITHMETIC, TERMS, Node
from falsifier.monitors.syntax import create_error
from falsifier.monitors.units import ADDITIVE_OPERATORS, RATIO, TIME, UNITS, combine_dimensions

MAX_NESTING = 100

_SPELLINGS = {
    "G": "always", "F": "eventually", "H": "historically", "O": "once", "U": "until", "W": "unless", "S": "since",
    "X": "next", "Y": "prev", "sX": "s_next", "sY": "s_prev", "!": "not", "!==": "!=",
    "&": "and", "&&": "and", "|": "or", "||": "or", "->": "implies", "<->": "iff",
}  # fmt: skip
_COMMENT = re.compile(r"(`[^`\n]+`)|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)


def _normalize_operator(token: Token) -> str:
    word = token.strip()
    return _SPELLINGS.get(word, word)


def _negate_node(node: Node) -> Node:
    return Node("not", (node,))


@dataclass(frozen=True)
class LocatedExpression:
    """A built expression, with its position in the source text."""

    node: Node
    start: int
    depth: int
    operator: str
    """The infix operator at its top, if no parentheses enclose it."""


class ExpressionBuilder:
    """Builds nodes from lark's tree. Each method whose name begins with `_build_` serves one rule of the grammar."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.code = _COMMENT.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
        self.defined: dict[str, LocatedExpression] = {}
        self.used: set[str] = set()

    def create_error(self, position: int | None, problem: str) -> InputError:
        return create_error(self.text, position or 0, problem)

    def check_depth(self, start: int, depth: int) -> None:
        if depth > MAX_NESTING:
            raise self.create_error(start, f"it is nested too deeply. The limit of nesting is {MAX_NESTING} levels.")

    def build_expression(self, tree: Any) -> LocatedExpression:
        built: dict[int, Any] = {}
        for branch in tree.iter_subtrees():  # Leaves first, and without recursion.
            parts = [built[id(item)] if isinstance(item, Tree) else item for item in branch.children]
            result = getattr(self, f"_build_{branch.data}")(*parts)
            built[id(branch)] = self.locate_node(branch, parts, result) if isinstance(result, Node) else result
        return built[id(tree)]

    def locate_node(self, branch: Tree, parts: list[Any], node: Node) -> LocatedExpression:
        start, end = branch.meta.start_pos, branch.meta.end_pos
        depths = [item.depth + 1 for item in parts if isinstance(item, LocatedExpression)]
        operator = _normalize_operator(parts[1]) if branch.data in ("infix", "arithmetic") else ""
        if operator and parts[0].operator:
            depths[0] -= 1  # A chain such as `a and b and c` counts as one level of nesting.
        if branch.data == "name" and parts[0].strip("`") in self.defined:
            depths = [self.defined[parts[0].strip("`")].depth]
        depth = max(depths, default=0)
        self.check_depth(start, depth)
        if not node.text:
            node = replace(node, text=" ".join(self.code[start:end].split()))
        return LocatedExpression(node, start, depth, operator)

    def to_formula(self, expression: LocatedExpression) -> Node:
        node = expression.node
        if node.op == "signal":
            return Node("flag", (node,), text=node.text)
        if node.op in TERMS:
            raise self.create_error(
                expression.start, f"{node.text[:60]!r} is a number, where a condition such as 'x > 0' belongs."
            )
        return node

    def to_term(self, expression: LocatedExpression) -> Node:
        node = expression.node
        if node.op == "truth":
            return Node("number", value=float(node.value > 0), text=node.text)
        if node.op not in TERMS:
            raise self.create_error(expression.start, f"{node.text[:60]!r} is a condition, where a number belongs.")
        return node

    def fold_arithmetic(self, op: str, *operands: LocatedExpression) -> Node:
        args = tuple(self.to_term(item) for item in operands)
        if any(item.op != "number" for item in args):
            return Node(op, args)
        if op in ADDITIVE_OPERATORS and len({item.dimension for item in args}) > 1:
            raise self.create_error(
                operands[0].start, "the numbers of this sum must all have units of one dimension, or none."
            )
        with np.errstate(all="ignore"):
            value = float(ARITHMETIC[op](*(item.value for item in args)))
        if math.isnan(value):
            raise self.create_error(operands[0].start, "this arithmetic has no value.")
        if any(item.dimension for item in args):
            dimension = combine_dimensions(op, [item.dimension or RATIO for item in args], args[-1].value)
            return Node("number", value=value, dimension=dimension)
        coefficients = frozenset(item.value for item in args if op in ("*", "/"))
        return Node("number", value=value, coefficients=coefficients.union(*(item.coefficients for item in args)))

    def _build_number(self, token: Token) -> Node:
        return Node("number", value=float(token.replace("_", "")))

    def _build_quantity(self, token: Token) -> Node:
        label = max((item for item in UNITS if token.endswith(item) and not item[0].isdigit()), key=len)
        value = float(token.removesuffix(label).replace("_", ""))
        return Node("number", value=UNITS[label].convert_to_si(value), dimension=UNITS[label].dimension)

    def _build_truth(self, token: Token) -> Node:
        return Node("truth", value=math.inf if token.lower() == "true" else -math.inf)

    def _build_name(self, token: Token) -> Node:
        name = token.strip("`")
        self.used.add(name)
        return self.defined[name].node if name in self.defined else Node("signal", name=name)

    def _build_group(self, inner: LocatedExpression) -> Node:
        return inner.node

    def _build_sign(self, token: Token, operand: LocatedExpression) -> Node:
        return self.fold_arithmetic("negative", operand) if token == "-" else self.to_term(operand)

    def _build_arithmetic(self, left: LocatedExpression, token: Token, right: LocatedExpression) -> Node:
        return self.fold_arithmetic(str(token), left, right)

    def _build_call(self, token: Token, *arguments: LocatedExpression) -> Node:
        count = 2 if token in ("pow", "log", "min", "max") else 1
        if len(arguments) != count:
            raise self.create_error(
                token.start_pos, f"{token} takes {'one argument' if count == 1 else 'two arguments'}."
            )
        if token in ARITHMETIC:
            return self.fold_arithmetic(str(token), *arguments)
        condition = self.to_formula(arguments[0])
        condition = condition if token == "rise" else _negate_node(condition)
        return Node("and", (condition, _negate_node(Node("prev", (condition,), value=-math.inf))))

    def _build_compare(self, left: LocatedExpression, token: Token, right: LocatedExpression) -> Node:
        return Node(_normalize_operator(token), (self.to_term(left), self.to_term(right)))

    def _build_prefix(self, token: Token, operand: LocatedExpression) -> Node:
        op, args = _normalize_operator(token), (self.to_formula(operand),)
        return Node(op.removeprefix("s_"), args, value=-math.inf if op.startswith("s_") else math.inf)

    def _build_window(self, token: Token, interval: tuple[float, float] | None, operand: LocatedExpression) -> Node:
        low, high = interval or (0.0, math.inf)
        return Node(_normalize_operator(token), (self.to_formula(operand),), low=low, high=high)

    def _build_temporal(
        self, left: LocatedExpression, token: Token, interval: tuple[float, float] | None, right: LocatedExpression
    ) -> Node:
        op, args = _normalize_operator(token), (self.to_formula(left), self.to_formula(right))
        low, high = interval or (0.0, math.inf)
        if op == "unless":
            return Node("or", (Node("always", args[:1], high=high), Node("until", args, low=low, high=high)))
        return Node(op, args, low=low, high=high)

    def _build_infix(self, left: LocatedExpression, token: Token, right: LocatedExpression) -> Node:
        op, a, b = _normalize_operator(token), self.to_formula(left), self.to_formula(right)
        if op in ("and", "or"):
            return Node(op, (a, b))
        if op == "implies":
            if left.operator == op:
                raise self.create_error(
                    token.start_pos, "tools group 'a implies b implies c' differently. Add parentheses."
                )
            return Node("or", (_negate_node(a), b))
        equivalence = Node("and", (Node("or", (_negate_node(a), b)), Node("or", (a, _negate_node(b)))))
        return equivalence if op == "iff" else _negate_node(equivalence)

    def _build_interval(
        self, begin: LocatedExpression, begin_unit: Token | None, end: LocatedExpression, end_unit: Token | None
    ) -> tuple[float, float]:
        low, high = self.convert_bound(begin, begin_unit, end_unit), self.convert_bound(end, end_unit, begin_unit)
        if not 0 <= low <= high or low == math.inf:
            raise self.create_error(
                begin.start, f"a window [a:b] needs 0 <= a <= b and a finite a, not [{low:g}:{high:g}]."
            )
        return low, high

    def convert_bound(self, bound: LocatedExpression, unit: Token | None, other_bound_unit: Token | None) -> float:
        """Return a window's bound in seconds."""
        node = bound.node
        if node.op != "number":
            raise self.create_error(bound.start, "a window's bound must be a number or a constant.")
        if node.dimension is None:
            return float(UNITS[unit or other_bound_unit or "s"].convert_to_si(node.value))
        if node.dimension != TIME or unit:
            raise self.create_error(bound.start, "a window's bound takes one unit of time: s, ms, us, ns, min or h.")
        return node.value
