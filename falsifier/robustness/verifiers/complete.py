"""The methods that, given time, find either a counterexample or a proof."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from falsifier.robustness.attacks.pgd import PGD
from falsifier.robustness.method import MethodOutput
from falsifier.robustness.model_oracle import Adversary, QueryBudgetExceededError
from falsifier.robustness.problem import Problem
from falsifier.robustness.verifiers.branching import Split, branch_and_bound
from falsifier.robustness.verifiers.enclosures import bound_clauses
from falsifier.robustness.verifiers.network import Network
from falsifier.robustness.verifiers.problem_encoding import (
    PRECISION,
    Encoding,
    check_linear,
    check_readable,
    encode_problem,
)
from falsifier.robustness.verifiers.queries import BoxQuery, Deadline, SatResult


@dataclass(frozen=True)
class _CompleteVerifier:
    timeout: float = 60
    """Seconds for each input."""
    piecewise_linear: ClassVar[bool] = False

    def __post_init__(self) -> None:
        Deadline(self.timeout)

    def refusal(self, problem: Problem) -> str | None:
        reason = check_linear(problem, "white-box", ("decision", "least-alpha"), ("linf",))
        return reason or check_readable(problem, self.piecewise_linear)

    def decide_query(self, network: Network, query: BoxQuery, deadline: Deadline, seed: int) -> SatResult:
        raise NotImplementedError

    @torch.no_grad()
    def run(self, adversary: Adversary) -> MethodOutput:
        encoding, network = encode_problem(adversary)
        requested, radius = adversary.distance.radius, encoding.low.new_full(adversary.rows.shape, -1)
        reasons = [""] * len(radius)

        def prove_radius(deadline: Deadline, index: Tensor, within: Tensor) -> Tensor:
            outcome = self.decide_query(
                network, encoding.build_query(index, within), deadline, adversary.generator.initial_seed()
            )
            if outcome.verdict == "timeout" or (requested is not None and outcome.verdict == "unknown"):
                reasons[index] = outcome.reason or "timeout"
            return index.new_tensor([outcome.verdict == "unsat"]).bool()

        with suppress(QueryBudgetExceededError):
            if requested is not None:
                radius[_prove_by_bounds(encoding, network, requested)] = requested
            for index in adversary.rows[~adversary.solved & (radius < 0)][:, None]:
                attempt = partial(prove_radius, Deadline(self.timeout))
                if requested is not None:
                    radius[index] = requested if attempt(index, radius.new_tensor([requested])) else -1
                    continue
                radius[index] = encoding.bisect_radius(index, attempt)
                if radius[index].isfinite():  # the nearest radius that failed may have been a tie
                    attempt(index, radius[index] * (1 + 2 * PRECISION))
        return encoding.to_output(radius, {"undecided": reasons})


def _prove_by_bounds(encoding: Encoding, network: Network, radius: float) -> Tensor:
    """Run PGD on the batch, bound the unsolved inputs by CROWN, and return the indices of the proved ones."""
    adversary = encoding.adversary
    with suppress(QueryBudgetExceededError):
        PGD().run(adversary)
    if not len(inputs := adversary.rows[~adversary.solved]):
        return inputs
    region = encoding.get_region(inputs, encoding.low.new_full(inputs.shape, radius))
    return inputs[(bound_clauses(network, region, encoding.rows[inputs], encoding.offsets[inputs], "crown") > 0).all(1)]


class BranchAndBound(_CompleteVerifier):
    """Complete verifier that splits inputs if at most 10 are free or the network is smooth, else ReLU phases.

    Args:
        timeout: Seconds per input.
    """

    split: ClassVar[Split | None] = None

    def decide_query(self, network: Network, query: BoxQuery, deadline: Deadline, seed: int) -> SatResult:
        return branch_and_bound(network, query, deadline, self.split, seed)


class SplitInputs(BranchAndBound):
    """`BranchAndBound` that always splits the input box.

    Args:
        timeout: Seconds per input.
    """

    split = "inputs"


class SplitPhases(BranchAndBound):
    """`BranchAndBound` on ReLU phases: the problem of Reluplex (Katz et al., 2017) and Planet (Ehlers, 2017).

    Args:
        timeout: Seconds per input.
    """

    split = "phases"
    piecewise_linear = True


class Sherlock(_CompleteVerifier):
    """Local search, then a mixed-integer programme (Dutta et al., 2018).

    Args:
        timeout: Seconds per input.
    """

    piecewise_linear = True

    def decide_query(self, network: Network, query: BoxQuery, deadline: Deadline, seed: int) -> SatResult:
        from falsifier.robustness.verifiers.milp import solve_query

        return solve_query(network, query, deadline, seed)
