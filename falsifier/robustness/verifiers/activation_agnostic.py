"""The methods that need no ReLUs: an exhaustive grid, and Lipschitz reachability."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from falsifier.robustness.method import MethodOutput, unmet
from falsifier.robustness.model_oracle import Adversary, QueryBudgetExceededError
from falsifier.robustness.problem import Problem
from falsifier.robustness.verifiers import deepgo
from falsifier.robustness.verifiers.branching import FEW_INPUTS
from falsifier.robustness.verifiers.problem_encoding import (
    Encoding,
    check_bounded,
    check_linear,
    check_readable,
    count_free,
    read_network,
)
from falsifier.robustness.verifiers.queries import Deadline
from falsifier.runs.validation import validate_integer

_MAX_POINTS, _ENTRIES = 10**9, 2**20


@dataclass(frozen=True)
class DLV:
    """Evaluates every point of a grid over the most sensitive input values (Huang et al., 2017).

    It never claims a proof. `details["exhausted"]` is true where no grid point meets the target.

    Args:
        levels: Grid values per feature, at least 2.
        features: The number of input values to vary. The grid may have at most 10^9 points.
    """

    levels: int = 3
    features: int = 9

    def __post_init__(self) -> None:
        validate_integer("levels", self.levels, minimum=2), validate_integer("features", self.features)

    def refusal(self, problem: Problem) -> str | None:
        if reason := unmet(problem, "labels", forms=("decision",), distances=("linf",)) or check_bounded(problem):
            return reason
        if self.levels ** min(varied := min(self.features, count_free(problem)), 64) > _MAX_POINTS:
            return f"its grid of {self.levels}^{varied} points is more than {_MAX_POINTS:,}"
        return None

    def run(self, adversary: Adversary) -> MethodOutput:
        exhausted, varied = torch.zeros_like(adversary.solved), torch.zeros_like(adversary.x, dtype=torch.bool)
        for index in adversary.rows[~adversary.solved][:, None]:
            with suppress(QueryBudgetExceededError):
                features = self._select_features(adversary, index)
                varied.view(len(varied), -1)[index, features] = True
                exhausted[index] = self._search_grid(adversary, index, features)
        return MethodOutput(details={"exhausted": exhausted, "features": varied})

    def _select_features(self, adversary: Adversary, index: Tensor) -> Tensor:
        """Return the indices of the values that maximise the target value when set alone to either bound."""
        x, low, high = (values[index].flatten() for values in (adversary.x, adversary.low, adversary.high))
        free = (low < high).nonzero()[:, 0]
        if len(free) <= self.features:
            return free
        gains = []
        for part in free.split(max(_ENTRIES // len(x), 1)):
            moved = torch.nn.functional.one_hot(part, len(x)).bool()
            gains.append(
                torch.maximum(*(_probe_points(adversary, index, end.where(moved, x))[1] for end in (low, high)))
            )
        return free[torch.cat(gains).argsort(descending=True, stable=True)[: self.features]]

    def _search_grid(self, adversary: Adversary, index: Tensor, features: Tensor) -> bool:
        """Whether no point of the grid meets the target."""
        x, low, high = (values[index].flatten() for values in (adversary.x, adversary.low, adversary.high))
        count, size = self.levels ** len(features), max(_ENTRIES // len(x), 1)
        strides = self.levels ** torch.arange(len(features), device=x.device)
        for start in range(0, count, size):
            digits = torch.arange(start, min(start + size, count), device=x.device)[:, None] // strides % self.levels
            points = x.repeat(len(digits), 1)
            points[:, features] = low[features].lerp(high[features], digits.to(x) / (self.levels - 1))
            if _probe_points(adversary, index, points.clamp(low, high))[0].any():
                return False
        return True


def _probe_points(adversary: Adversary, index: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each point meets the target or ties with it, and its value."""
    points = points.view(-1, *adversary.x.shape[1:])
    probe = adversary.probe(points, index.expand(len(points)))
    met = probe.met | (probe.value >= (getattr(adversary.target, "beta", None) or 0))
    if met.any():  # the adversary itself keeps only what is met by more than rounding
        adversary.submit_points(points[probe.value.argmax()][None], index)
    return met, probe.value


@dataclass(frozen=True)
class DeepGO:
    """Covers a box of a few free values with cells in which a Lipschitz bound rules the target out (Ruan et al., 2018).

    With `lipschitz`, the model may be anything, and the proof rests on the promise that no output changes by more than
    that times the Linf distance. Without it, Fast-Lip proves a constant for each cell.

    Args:
        lipschitz: The model's Lipschitz constant with respect to the Linf distance, or None.
        timeout: Seconds per input.
    """

    lipschitz: float | None = None
    timeout: float = 60

    def __post_init__(self) -> None:
        Deadline(self.timeout)

    def refusal(self, problem: Problem) -> str | None:
        if reason := check_linear(
            problem, "white-box" if self.lipschitz is None else "scores", ("decision",), ("linf",)
        ):
            return reason
        if (free := count_free(problem)) > FEW_INPUTS:
            return f"it varies at most {FEW_INPUTS} values, and {free} are free. Fix the others with a Mask"
        return check_readable(problem) if self.lipschitz is None else None

    @torch.no_grad()
    def run(self, adversary: Adversary) -> MethodOutput:
        encoding = Encoding.from_adversary(adversary)
        network = read_network(adversary.problem.model, adversary.x) if self.lipschitz is None else None
        radius = encoding.low.new_full(adversary.rows.shape, -1)
        requested, reasons = radius.new_tensor([adversary.distance.radius]), [""] * len(radius)

        def query_outputs(index: Tensor, points: Tensor) -> Tensor:
            return adversary.query_scores(points.view(-1, *adversary.x.shape[1:]), index.expand(len(points)))

        for index in adversary.rows[~adversary.solved][:, None]:
            query = encoding.build_query(index, requested)
            if network is None:
                function = partial(query_outputs, index)
                estimate = deepgo.make_estimator(
                    function, adversary.x.dtype, self.lipschitz or 0, query.rows, query.offsets
                )
            else:
                estimate = deepgo.make_fast_lip_estimator(network, query.rows, query.offsets)
            with suppress(QueryBudgetExceededError):
                bound, minimum, point = deepgo.find_minimum(estimate, query.low, query.high, Deadline(self.timeout))
                if minimum <= 0:
                    query.confirm(query.clamp_points(point))
                elif bound > 0:
                    radius[index] = requested
                else:
                    reasons[index] = "timeout, or a cell too small to split"
        return encoding.to_output(radius, {"undecided": reasons})
