"""The protocols that attacks and verifiers implement, and the checks of their requirements."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from falsifier.robustness.checker import SolveResult
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.models import Access, has_access
from falsifier.robustness.problem import Form, Problem
from falsifier.robustness.targets import Predicate

_FORMS = {
    "decision": "a radius and a fixed target",
    "least-alpha": "the least distance",
    "greatest-beta": "the greatest beta",
}


@dataclass(frozen=True, eq=False)
class MethodOutput:
    """What a method returns in addition to the points that it submits. `solve` copies it into the `SolveResult`.

    Args:
        proved: (B,), true where the method proved that no counterexample exists.
        lower_bound: (B,), the certified radius.
        details: Method-specific results.
    """

    proved: Tensor | None = None
    lower_bound: Tensor | None = None
    details: Mapping[str, Any] = field(default_factory=dict)


class Method(Protocol):
    """An attack or verifier. The built-in ones are frozen dataclasses whose fields are their options."""

    def refusal(self, problem: Problem) -> str | None:
        """Return why the method does not support `problem`, as a clause such as "it needs gradients", or None."""

    def run(self, adversary: Adversary) -> MethodOutput | None:
        """Search for counterexamples through `adversary`, which keeps the best point seen for each input."""


class SceneMethod(Protocol):
    """A method for problems over scenes, where `falsify` counts the episodes and replays the counterexamples."""

    def refusal(self, problem: Problem) -> str | None: ...

    def search_scenes(self, problem: Problem, seed: int) -> SolveResult: ...


def unmet(
    problem: Problem,
    access: Access,
    *,
    forms: tuple[Form, ...] | None = None,
    distances: tuple[str, ...] | None = None,
    targets: tuple[type, ...] | None = None,
    family: type | None = None,
) -> str | None:
    """Check `problem` against a method's requirements, for use in `refusal`.

    Args:
        problem: The problem to check.
        access: The minimum access level: "labels", "scores" or "white-box".
        forms: The supported forms, from "decision", "least-alpha" and "greatest-beta". None allows all.
        distances: The supported distance kinds, such as "l2". None allows all.
        targets: The supported target classes. None allows all.
        family: The required admissible class, `Transformations` or `Morphs`. None means that the method changes
            input values directly, and supports neither.

    Returns:
        The first unmet requirement as a clause, or None if all are met.
    """
    if problem.over_scenes:
        return "it changes a model's inputs, and the problem is over scenes"
    if not has_access(problem.access, access):
        return f"it needs {access} access, and the problem gives {problem.access} only"
    if family is None and problem.family is not None:
        return f"it changes values freely, and the problem admits only {type(problem.family).__name__}"
    if family is not None and not isinstance(problem.family, family):
        return f"it needs {family.__name__} as the admissible set"
    if forms is not None and problem.form not in forms:
        return f"it is for {' or '.join(_FORMS[form] for form in forms)}, and the problem is for {_FORMS[problem.form]}"
    if distances is not None and problem.distance.kind not in distances:
        return f"it measures in {' or '.join(distances)}, and the problem in {problem.distance.kind}"
    if targets is not None and not isinstance(problem.target, targets):
        names = " or ".join(target.__name__ for target in targets)
        return f"its target is {names}, and the problem's is {type(problem.target).__name__}"
    if access != "labels" and isinstance(problem.target, Predicate) and problem.target.guide is None:
        return "it follows a score, and the Predicate has no guide"
    return None


def check_radius(
    problem: Problem,
    access: Access,
    distances: tuple[str, ...] | None = None,
    targets: tuple[type, ...] | None = None,
) -> str | None:
    """Like `unmet`, for a method that searches a bounded region of fixed radius."""
    reason = unmet(problem, access, forms=("decision", "greatest-beta"), distances=distances, targets=targets)
    if (
        reason is None
        and problem.distance.radius == math.inf
        and not all(b.isfinite().all() for b in problem.get_region())
    ):
        return "it needs a finite radius or a finite box"
    return reason


def check_fields(method: object, check: Callable[[str, object], object], *options: str) -> None:
    """Replace each of the fields `options` of the frozen dataclass `method` by `check(name, value)`."""
    for option in options:
        object.__setattr__(method, option, check(option, getattr(method, option)))
