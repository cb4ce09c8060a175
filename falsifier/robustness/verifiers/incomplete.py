"""Incomplete verifiers, which compute one batched bound. A failed proof does not imply a counterexample."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from falsifier.robustness.method import MethodOutput
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.robustness.verifiers.enclosures import Bounding, bound_clauses
from falsifier.robustness.verifiers.problem_encoding import check_linear, check_readable, encode_problem


@dataclass(frozen=True)
class _IncompleteVerifier:
    bounding: ClassVar[Bounding]

    def refusal(self, problem: Problem) -> str | None:
        return check_linear(problem, "white-box", ("decision", "least-alpha"), ("linf", "l2", "l1")) or check_readable(
            problem
        )

    @torch.no_grad()
    def run(self, adversary: Adversary) -> MethodOutput:
        encoding, network = encode_problem(adversary)

        def prove_radius(inputs: Tensor, radius: Tensor) -> Tensor:
            clauses = encoding.rows[inputs], encoding.offsets[inputs]
            return (bound_clauses(network, encoding.get_region(inputs, radius), *clauses, self.bounding, 0) > 0).all(1)

        inputs, radius = adversary.rows[~adversary.solved], encoding.low.new_full(adversary.rows.shape, -1)
        if len(inputs) and adversary.distance.radius is None:
            radius[inputs] = encoding.bisect_radius(inputs, prove_radius)
        elif len(inputs):
            requested = radius.new_full(inputs.shape, adversary.distance.radius)
            radius[inputs] = requested.where(prove_radius(inputs, requested), -1)
        return encoding.to_output(radius, {})


class Intervals(_IncompleteVerifier):
    """Interval arithmetic through each layer: the fastest and loosest bound."""

    bounding = "intervals"


class FastLin(_IncompleteVerifier):
    """Two parallel lines around each ReLU (Weng et al., 2018)."""

    bounding = "fast-lin"


class WongKolter(FastLin):
    """Their dual network (2018), with its usual multipliers, computes the same numbers as Fast-Lin."""


class FastLip(_IncompleteVerifier):
    """A bound on the local Lipschitz constant (Weng et al., 2018)."""

    bounding = "fast-lip"


class Crown(_IncompleteVerifier):
    """Under each ReLU, the nearer of 0 and z (Zhang et al., 2018)."""

    bounding = "crown"


class Lagrangian(_IncompleteVerifier):
    """Multipliers that are optimised for each input and clause (Dvijotham et al., 2018)."""

    bounding = "lagrangian"
