"""Turns the statements of a spec into rules, or into a message that points at the mistake."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lark import Tree

from falsifier.monitors.expressions import ExpressionBuilder
from falsifier.monitors.formula import TERMS, Formula, Node
from falsifier.monitors.syntax import parse_tree

DEFAULT_NAME = "spec"


@dataclass(frozen=True)
class ParsedSpec:
    rules: dict[str, tuple[str, Formula]]
    """By name, in order of priority: a text that holds the rule alone, and its formula."""
    unused_formula_message: str | None
    """Points at the first named formula that no rule uses."""


def parse_rules(text: str) -> ParsedSpec:
    """Return the rules of `text`, or raise an InputError that points at the first mistake."""
    tree, builder = parse_tree(text), _RuleBuilder(text)
    formulas = {name: Formula(root) for name, root in builder.build_rules(tree.children, depth=0).items()}
    rules = {
        name: (builder.extract_rule(name, formula, tree.children) if len(formulas) > 1 else text, formula)
        for name, formula in formulas.items()
    }
    message = None
    if unused := builder.find_unused_formulas(formulas.values()):
        position, name = min(unused.items())
        advice = f"Make it a rule ('rule {name}: ...'), use it in one, or delete it."
        message = str(
            builder.create_error(position, f"no rule uses the formula {name!r}, so it is never checked. {advice}")
        )
    return ParsedSpec(rules, message)


class _RuleBuilder(ExpressionBuilder):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.named_formulas: dict[int, tuple[str, Node]] = {}
        """By the position of the definition, at any depth."""

    def build_rules(self, statements: list[Any], depth: int) -> dict[str, Node]:
        """The `rule` statements, else the unnamed formula, else the output, else each formula that no other uses."""
        rules: dict[str, Node] = {}
        named: list[str] = []
        outputs = {"out"}
        for statement in statements:
            self.check_separated(statement.meta.start_pos)
            kind, first, start = statement.data, statement.children[0], statement.meta.start_pos
            if kind == "formula":
                if rules or statement is not statements[-1]:
                    problem = "beside rules," if rules else "this is not the last statement, and then"
                    raise self.create_error(start, f"{problem} each formula needs a name. Write 'rule NAME: ...'.")
                return {DEFAULT_NAME: self.to_formula(self.build_expression(first))}
            name = first.strip("`")
            if kind == "declaration" and first == "output":
                outputs.add(statement.children[-1].strip("`"))
            elif kind in ("constant", "definition"):
                self.define_name(name, statement)
                named += [name] if start in self.named_formulas else []
            elif kind in ("rule", "block"):
                if name in rules:
                    raise self.create_error(start, f"two rules are named {name!r}.")
                rules[name] = self.build_rule(name, statement, depth)
        if rules:
            return rules
        selected = [name for name in named if name in outputs] or [name for name in named if name not in self.used]
        if not selected:
            hint = " '=' gives a name to a value. To compare, write '=='." if self.defined else ""
            raise self.create_error(len(self.text.rstrip()), f"it holds no formula.{hint}")
        return {name: self.defined[name].node for name in selected}

    def check_separated(self, start: int) -> None:
        before = self.code[:start].rstrip(" \t")
        if before and before[-1] not in ";{}\n\r":
            word = self.code[start:].split()[0][:40]
            raise self.create_error(start, f"unexpected {word!r}. An operator or a ';' is missing before it.")

    def define_name(self, name: str, statement: Tree) -> None:
        expression = self.build_expression(statement.children[1])
        if name in self.defined or name in self.used:
            problem = "is defined twice" if name in self.defined else "is used before it is defined"
            raise self.create_error(statement.meta.start_pos, f"{name!r} {problem}.")
        if statement.data == "constant" and expression.node.op not in ("number", "truth"):
            raise self.create_error(expression.start, "a constant must be a number.")
        self.defined[name] = expression
        if expression.node.op not in {*TERMS, "truth"}:
            self.named_formulas[statement.meta.start_pos] = name, expression.node

    def build_rule(self, name: str, statement: Tree, depth: int) -> Node:
        if statement.data == "rule":
            return self.to_formula(self.build_expression(statement.children[1]))
        self.check_depth(statement.meta.start_pos, depth + 1)
        outer = self.defined, self.used
        self.defined, self.used = dict(self.defined), set()
        inner = self.build_rules(statement.children[1:], depth + 1)
        self.defined, self.used = outer
        if len(inner) > 1:
            raise self.create_error(
                statement.meta.start_pos, f"rule {name!r} holds several formulas: {', '.join(inner)}."
            )
        return next(iter(inner.values()))

    def find_unused_formulas(self, formulas: Iterable[Formula]) -> dict[int, str]:
        """Return the names of the formulas that are part of none of `formulas`, by the position of the definition."""
        used_nodes = {node for formula in formulas for node in formula.nodes}
        return {position: name for position, (name, node) in self.named_formulas.items() if node not in used_nodes}

    def extract_rule(self, name: str, formula: Formula, statements: list[Any]) -> str:
        """Return a text that holds the rule `name`, without the other rules and the formulas that only they use."""
        unused = self.find_unused_formulas([formula])
        rules = [statement for statement in statements if statement.data in ("rule", "block")]
        omitted = {
            statement.meta.start_pos for statement in rules if statement.children[0].strip("`") != name
        } | unused.keys()
        kept = (statement.meta for statement in statements if statement.meta.start_pos not in omitted)
        source = "".join(f"{self.text[statement.start_pos : statement.end_pos]};" for statement in kept)
        return source if rules else f"{source}`{name}`"
