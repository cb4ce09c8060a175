"""The interface from a method to the model. It enforces the access level, counts queries and keeps the best points."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.checker import get_clean_outputs, run_in_batches, wrap_model_errors
from falsifier.robustness.classification import DecisionTarget, Loss
from falsifier.robustness.convolutions import FastGradientMode
from falsifier.robustness.models import Access, has_access, run_model, to_labels
from falsifier.robustness.problem import Problem
from falsifier.robustness.targets import Target
from falsifier.robustness.tensors import add_offset, concat_batches, is_in_box, round_towards, take_rows, to_double

Objective = Callable[[Any, Tensor], Tensor]
"""Like a target's `value` or `loss`: a number for each point, or K of them, (B, K), for K gradients."""


class QueryBudgetExceededError(Exception):
    """A query would take an input past its budget. `solve` then ends the method, and judges the best points so far."""


@dataclass(frozen=True)
class QueryResult:
    """The result of querying a batch of points."""

    met: Tensor  # the target is met by a margin above the rounding error
    value: Tensor  # the target's value; with labels only, 1 or -1
    objective: Tensor  # what was differentiated, (B,) or (B, K); empty if nothing was
    gradient: Tensor  # (B, ...) or (B, K, ...); empty likewise


class Adversary:
    """Gives a method metered access to the model, and keeps the best point seen for each input.

    In every method, `rows` (B,) holds the index of the input that each point belongs to, and may contain
    duplicates. A query is one point passed to the model, with or without gradients. The outputs on the original
    inputs cost none.

    Args:
        problem: A problem over a model's inputs.
        seed: Seeds `generator`, the source of all random numbers.
        traced: Record gradients in the first forward pass, for a method whose first query is the gradient at the
            inputs.
    """

    def __init__(self, problem: Problem, seed: int, *, traced: bool = False) -> None:
        self._problem, self._differentiable = problem, problem.model
        self._trace = self._trace_inputs() if traced else None
        self._clean = get_clean_outputs(problem) if self._trace is None else self._trace[1].detach()
        self.x: Tensor = problem.x
        self.form, self.access, self.budget = problem.form, problem.access, problem.budget
        self.admissible, self.distance, self.family = problem.admissible, problem.distance, problem.family
        self.target: Target = problem.target.bind_inputs(self.x, self._clean)
        self.generator = torch.Generator().manual_seed(seed % 2**64)
        self.rows = torch.arange(len(self.x), device=self.x.device)
        self.queries = torch.zeros_like(self.rows)

        self.low, self.high = problem.admissible.get_bounds(self.x)
        """The bounds of each value. Without a family they hold an Linf radius too, exactly."""
        self._radius = math.inf if self.distance.radius is None else self.distance.radius
        self._boxed = self.distance.kind == "linf" and self.family is None
        if self._boxed and self._radius < math.inf:
            # Rounded down, the radius also holds for a difference that is taken in the model's dtype.
            limit = round_towards(
                torch.tensor(self._radius, dtype=torch.double), torch.zeros((), dtype=self.x.dtype)
            ).item()
            self.low = self.low.maximum(add_offset(self.x, -limit))
            self.high = self.high.minimum(add_offset(self.x, limit))

        self.slack = _compute_slack(self._clean)
        self.best = self.x.clone()
        """For each input the best success, or else the point of highest value."""
        self.witness = torch.full((len(self.x), self.family.size), math.nan).to(self.x.device) if self.family else None
        self.solved = torch.zeros_like(self.rows, dtype=torch.bool)
        self._merit = to_double(torch.full_like(self.rows, -math.inf, dtype=torch.float32))
        if self.target.cost == 1:
            with torch.no_grad():
                outputs = self.target.observe_outputs(lambda *_: self._clean, self.x, self.rows)
                met, value = self._evaluate_target(outputs, self.rows)
                baseline = -self.distance.compute_mu(self.x, self.x) if self.distance.kind == "semantic" else 0.0 * met
                self.solved = met & (-baseline <= self._radius)
                self._merit = to_double(baseline.where(met, -math.inf) if self.form == "least-alpha" else value).clone()

    @property
    def problem(self) -> Problem:
        """The whole problem, with its model. What a method does with that directly is not counted."""
        self._require_access("white-box")
        return self._problem

    @property
    def clean(self) -> Tensor:
        """The outputs on the inputs."""
        self._require_access("scores")
        return self._clean

    @property
    def clean_labels(self) -> Tensor:
        return to_labels(self._clean)

    def open(self, cost: int = 1) -> Tensor:
        """Return the indices of the inputs whose result can still improve and that have `cost` queries left."""
        return self.rows[self.is_open(self.rows, cost)]

    def is_open(self, rows: Tensor, cost: int = 1) -> Tensor:
        mask = ~take_rows(self.solved, rows)
        if self.form != "decision":
            mask |= self.form == "greatest-beta" or take_rows(self._merit, rows) < 0
        return mask if self.budget is None else mask & (self.queries[rows] + cost <= self.budget)

    def filter_by_budget(self, rows: Tensor, cost: int = 1) -> Tensor:
        return rows if self.budget is None else rows[self.queries[rows] + cost <= self.budget]

    def draw_uniform(self, *shape: int) -> Tensor:
        """Seeded noise in [0, 1), the same on every device."""
        return torch.rand(shape, generator=self.generator).to(self.x)

    def normal(self, *shape: int) -> Tensor:
        """Return seeded standard normal samples of `shape`, in the dtype and on the device of the inputs."""
        return torch.randn(shape, generator=self.generator).to(self.x)

    def project(self, x: Tensor, rows: Tensor) -> Tensor:
        """Project the points `x` (B, ...) into the bounds and the radius of the inputs `rows` (B,)."""
        x = x.clamp(take_rows(self.low, rows), take_rows(self.high, rows))
        return x if self._boxed else self.distance.project_points(take_rows(self.x, rows), x)

    def generate_inputs(self, witness: Tensor, rows: Tensor) -> Tensor:
        """The points that the family makes. They are admissible, but may be beyond the radius."""
        assert self.family is not None
        return self.family.generate_inputs(self.x[rows], witness).clamp(self.low[rows], self.high[rows])

    def query_scores(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """The outputs; with white-box access they can be differentiated. Queries with no `rows`, such as those that
        train a substitute, serve every input and count in full against each."""
        self._require_access("scores")
        return self._query_model(x, rows)

    def query_labels(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        return to_labels(self._query_model(x.detach(), rows))

    def probe(
        self,
        x: Tensor,
        rows: Tensor,
        slope: Objective | None = None,
        witness: Tensor | None = None,
        keys: Tensor | None = None,
        keep: bool = True,
    ) -> QueryResult:
        """Evaluate the target on points, and keep each valid one that improves on the best so far.

        Args:
            x: The points, (B, ...).
            rows: The input index of each point, (B,).
            slope: An objective to differentiate, called with the observed outputs and `rows`.
            witness: (B, witness size). With `Transformations` or `Morphs`, points are kept only if it is given.
            keys: Passed to `slope` instead of `rows`, one row per point.
            keep: False evaluates the points without keeping them.

        Returns:
            For each point, whether it meets the target, the target value and, with `slope`, the objective and its
            gradient.

        Raises:
            BudgetSpent: The queries would exceed an input's budget. `solve` catches it.
            InputError: `slope` is given without white-box access, or no gradient reaches the input.
        """
        if slope is not None:
            self._require_access("white-box")
        size, parts = max(self._problem.batch // self.target.cost, 1), []
        for start in range(0, len(x), size):
            points, subset = x[start : start + size].detach(), rows[start : start + size]
            objective = gradient = points.new_empty(0)
            with torch.set_grad_enabled(slope is not None):
                outputs = self.target.observe_outputs(
                    self._query_model, points.requires_grad_(slope is not None), subset
                )
                if slope is not None:
                    objective = slope(outputs, subset if keys is None else keys[start : start + size])
                    gradient = get_gradient(objective, points)
            with torch.no_grad():
                met, value = self._evaluate_target(outputs, subset)
                if keep and (self.family is None or witness is not None):
                    self._update_best(
                        points, subset, met, value, None if witness is None else witness[start : start + size]
                    )
            parts.append((met, value, objective.detach(), gradient))
        if not parts:
            return QueryResult(self.solved[:0], x.new_empty(0), x.new_empty(0), x)
        return QueryResult(*(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))))

    def probe_inputs(self, rows: Tensor) -> QueryResult:
        """Probe the original inputs at the distinct `rows`, with the gradient of the target's loss."""
        trace, self._trace = self._trace, None
        if trace is None:
            return self.probe(take_rows(self.x, rows), rows, self.target.get_loss)
        self._count_queries(len(rows), rows)
        loss = self.target.get_loss(trace[1], self.rows)
        parts = *self._evaluate_target(self._clean, self.rows), loss.detach(), get_gradient(loss, trace[0])
        return QueryResult(*(take_rows(part, rows) for part in parts))

    def submit_points(self, x: Tensor, rows: Tensor, witness: Tensor | None = None) -> None:
        """Submit points to the checker without a query. Of the distinct `rows`, solved ones are skipped."""
        mask = ~self.solved[rows] if self.form != "greatest-beta" else torch.ones_like(self.solved[rows])
        self.best.index_copy_(0, rows[mask], take_rows(x.detach(), mask.nonzero()[:, 0]).to(self.best))
        if self.witness is not None and witness is not None:
            self.witness[rows[mask]] = witness.detach()[mask].float()

    @contextmanager
    def use_gradient_model(self, model: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Route gradient queries to `model` within the context. It must return the real model's outputs."""
        before, self._differentiable = self._differentiable, model
        try:
            yield
        finally:
            self._differentiable = before

    def _require_access(self, required: Access) -> None:
        if not has_access(self.access, required):
            raise InputError(f"The method asked for {required} access, and the problem gives {self.access} only.")

    def _trace_inputs(self) -> tuple[Tensor, Tensor] | None:
        problem = self._problem
        if len(problem.x) > problem.batch or not isinstance(problem.target, DecisionTarget | Loss):
            return None
        with wrap_model_errors(problem):
            return (x := problem.x.detach().requires_grad_()), self._run_with_grad(x)

    def _count_queries(self, points: int, rows: Tensor | None) -> None:
        queries = self.queries + (points if rows is None else rows.bincount(minlength=len(self.x)))
        if self.budget is not None and queries.max() > self.budget:
            raise QueryBudgetExceededError
        self.queries = queries

    def _query_model(self, x: Tensor, rows: Tensor | None) -> Tensor:
        self._count_queries(len(x), rows)
        if torch.is_grad_enabled() and x.requires_grad and self.access == "white-box":
            return concat_batches([self._run_with_grad(part) for part in x.split(self._problem.batch)])
        with torch.no_grad():
            return run_in_batches(self._problem, x.detach())

    def _run_with_grad(self, x: Tensor) -> Tensor:
        try:
            with FastGradientMode():
                return run_model(self._differentiable, x)
        except RuntimeError as error:
            if "requires grad" not in str(error):  # torch's message when numpy() is called on such a tensor
                raise
            raise InputError(
                f"The model leaves torch, so it has no gradient. State access='scores'. {error}"
            ) from error

    def _evaluate_target(self, outputs: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        met, value = self.target.evaluate_outputs(outputs, rows, self.slack)
        return met, self.target.is_met(outputs, rows) * 2.0 - 1 if self.access == "labels" else value

    def _update_best(self, x: Tensor, rows: Tensor, met: Tensor, value: Tensor, witness: Tensor | None) -> None:
        merit = to_double(value)
        if self.form == "least-alpha":  # the distance of an unsuccessful point says nothing about the minimum
            if not met.any():
                return
            merit = -self.distance.compute_mu(take_rows(self.x, rows), x).where(met, math.inf)
        better = torch.where(met == take_rows(self.solved, rows), merit > take_rows(self._merit, rows), met).nonzero()[
            :, 0
        ]
        if not len(better):
            return
        points, subset = take_rows(x, better), rows[better]
        valid = is_in_box(points, take_rows(self.low, subset), take_rows(self.high, subset))
        if not self._boxed and self._radius < math.inf:
            valid &= self.distance.compute_mu(take_rows(self.x, subset), points) <= self._radius
        better = better[valid]
        if not (subset.diff() > 0).all():  # of several points for one input, the last in this order is the best
            better = better[merit[better].argsort(stable=True)]
            better = better[met[better].byte().argsort(stable=True)]
            indices = torch.arange(len(better), device=better.device)
            last = torch.full_like(self.rows, -1).scatter_reduce_(0, rows[better], indices, "amax")
            better = better[last[last >= 0]]
        subset = rows[better]
        self.best.index_copy_(0, subset, take_rows(x, better).to(self.best))
        self.solved[subset], self._merit[subset] = met[better], merit[better]
        if self.witness is not None and witness is not None:
            self.witness[subset] = witness[better].float()


def get_gradient(objective: Tensor, x: Tensor) -> Tensor:
    """The gradient of each point's objective (B,), or of each of its objectives (B, K). No weight's `grad` changes."""
    columns = [objective] if objective.ndim == 1 else objective.unbind(1)
    gradients = []
    for index, column in enumerate(columns, 1):
        gradient = None
        if column.requires_grad:
            (gradient,) = torch.autograd.grad(column.sum(), x, retain_graph=index < len(columns), allow_unused=True)
        if gradient is None:
            raise InputError(
                "No gradient reaches the input from the model's outputs. Use the method 'bpda' if one layer blocks "
                "it, or else state access='scores'."
            )
        gradients.append(gradient.nan_to_num(0.0))
    return gradients[0] if objective.ndim == 1 else torch.stack(gradients, 1)


def _compute_slack(clean: Tensor) -> float:
    """Return a margin that exceeds the rounding differences of the model's outputs between batches."""
    if not clean.is_floating_point() or not clean.numel():
        return 0.0
    return min(32 * torch.finfo(clean.dtype).eps, 0.01) * clean.nan_to_num(0.0, 0.0, 0.0).abs().max().item()
