"""A parsed formula: a graph of a few core operators, to which the parser reduces the whole language."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from falsifier.monitors.units import Dimension

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "negative": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "ln": np.log,
    "log": lambda value, base: np.log(value) / np.log(base),
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
}
TERMS = {"number", "signal", *ARITHMETIC}
RELATIONS = {"<", "<=", ">", ">=", "==", "!="}
PREDICATES = {"truth", "flag", *RELATIONS}
"""`truth` is `true` or `false`, and `flag` a Boolean signal."""
CONNECTIVES = {"not", "and", "or"}
FUTURE_WINDOWS = {"always", "eventually", "until"}
WINDOWS = {"historically", "once", "since", *FUTURE_WINDOWS}
SHIFTS = {"next", "prev", "initially"}
"""The operators that read their argument at one other sample."""


@dataclass(frozen=True, eq=False)
class Node:
    """One operator. Nodes compare by identity, so a named sub-formula is evaluated once however often it is used."""

    op: str
    args: tuple[Node, ...] = field(default=(), repr=False)
    value: float = 0.0
    """A number; the robustness of `true` or `false`; or what a shift gives past the end of the trace."""
    name: str = ""
    low: float = 0.0
    high: float = math.inf
    """The window, in seconds."""
    text: str = ""
    """As the user wrote it. Empty for the nodes that stand in for parts of `implies`, `rise` and the like."""
    dimension: Dimension | None = None
    """Of a number that was written with a unit. Its `value` is in SI units."""
    coefficients: frozenset[float] = frozenset()
    """The factors and divisors that were folded into a number, such as the 3.6 of `60 / 3.6`."""

    @property
    def is_unbounded(self) -> bool:
        """Whether the window reaches from now to the end of the trace, or back to its start."""
        return self.low == 0 and self.high == math.inf


@dataclass(frozen=True, eq=False)
class Formula:
    """A root node, and what follows from its shape alone."""

    root: Node

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Each node once, after its arguments, from left to right."""
        return self._sort_topologically(lambda node: 0)

    @cached_property
    def schedule(self) -> tuple[Node, ...]:
        """As `nodes`, but the argument with most windows in it comes first, so that fewer arrays are alive at once."""
        windows: dict[Node, int] = {}
        for node in self.nodes:
            windows[node] = (node.op in WINDOWS) + max((windows[child] for child in node.args), default=0)
        return self._sort_topologically(lambda node: -windows[node])

    def _sort_topologically(self, priority: Callable[[Node], int]) -> tuple[Node, ...]:
        ordered: dict[Node, None] = {}
        stack = [self.root]
        while stack:
            pending = [child for child in stack[-1].args if child not in ordered]
            if pending:
                stack.extend(sorted(pending, key=priority)[::-1])
            else:
                ordered[stack.pop()] = None
        return tuple(ordered)

    @cached_property
    def signals(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in self.nodes if node.op == "signal"))

    @cached_property
    def last_user(self) -> dict[Node, Node]:
        """The node after which each node's values can be dropped."""
        return {argument: node for node in self.schedule for argument in node.args}

    @cached_property
    def in_place(self) -> frozenset[Node]:
        """The operators that may write over their last argument, since nothing else needs it any more."""
        operators = (node for node in self.nodes if node.op in CONNECTIVES or node.op in FUTURE_WINDOWS)
        return frozenset(
            node for node in operators if self.last_user[node.args[-1]] is node and node.args[-1] not in node.args[:-1]
        )

    @cached_property
    def outermost(self) -> frozenset[Node]:
        """The nodes that the result at the first sample needs at the first sample only."""
        inner: set[Node] = set()
        for node in reversed(self.nodes):
            if node in inner or node.op not in CONNECTIVES:
                inner.update(node.args)
        return frozenset(self.nodes) - inner

    @cached_property
    def can_be_inconclusive(self) -> bool:
        return any(node.op in FUTURE_WINDOWS and not node.is_unbounded for node in self.nodes)

    @cached_property
    def is_temporal(self) -> bool:
        return any(node.op in WINDOWS or node.op in SHIFTS for node in self.nodes)

    @cached_property
    def has_units(self) -> bool:
        return any(node.dimension for node in self.nodes)

    @cached_property
    def untimed_conjunct(self) -> Node | None:
        """The root or a top-level conjunct that reads a signal and has no temporal operator, if there is one."""
        temporal: set[Node] = set()
        for node in self.nodes:
            if node.op in WINDOWS or node.op in SHIFTS or not temporal.isdisjoint(node.args):
                temporal.add(node)
        conjuncts = {self.root}
        for node in reversed(self.nodes):
            if node not in conjuncts:
                continue
            if node not in temporal and Formula(node).signals:
                return node
            if node.op == "and" and all(child.text for child in node.args):  # `rise` and `iff` also reduce to `and`.
                conjuncts.update(node.args)
        return None

    @cached_property
    def single_sample_predicates(self) -> tuple[str, ...]:
        """The text of each predicate that the result at the first sample reads at one sample only."""
        offsets: dict[Node, set[float]] = {self.root: {0}}  # Sample indices; infinity stands for a whole window.
        for node in reversed(self.nodes):
            indices = offsets[node]
            if node.op == "initially":
                indices = {0}
            elif node.op in SHIFTS:
                indices = {index + step for index in indices if index + (step := 1 if node.op == "next" else -1) >= 0}
            elif node.op in WINDOWS and node.high > 0 and (node.op in FUTURE_WINDOWS or indices - {0}):
                indices = {math.inf}
            for argument in node.args:
                offsets.setdefault(argument, set()).update(indices)
        predicates = (node for node in self.nodes if node.op in PREDICATES and Formula(node).signals)
        return tuple(dict.fromkeys(n.text for n in predicates if len(offsets[n]) < 2 and math.inf not in offsets[n]))
