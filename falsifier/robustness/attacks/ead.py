"""EAD (Chen et al., 2018): iterative shrinkage on l1_weight |change|_1 + |change|_2^2 + c max(shortfall, 0)."""

from dataclasses import dataclass

from falsifier.robustness.attacks.penalty import PenaltySubproblem, search_weight
from falsifier.robustness.distances import ElasticNet
from falsifier.robustness.method import check_fields, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer, validate_number

_SCALES = (8, 1, 16, 4)


@dataclass(frozen=True)
class EAD:
    """The elastic-net attack. For an L1 problem, the L1 term dominates and the result is selected by its L1 norm.

    Args:
        rounds: Bisection steps on the penalty weight c. Unsolved inputs get up to twice as many.
        steps: Shrinkage steps per round.
        rate: The initial step size, which decays quadratically.
    """

    rounds: int = 4
    steps: int = 80
    rate: float = 0.5

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "rounds", "steps")
        check_fields(self, validate_number, "rate")

    def refusal(self, problem: Problem) -> str | None:
        return unmet(problem, "white-box", forms=("least-alpha", "decision"), distances=("elastic-net", "l1"))

    def run(self, adversary: Adversary) -> None:
        search_weight(adversary, self.rounds, self._minimise_penalty)

    def _minimise_penalty(self, task: PenaltySubproblem) -> None:
        guess, distance = task.guess, task.adversary.distance
        sparsity = 4 * guess.abs().amax(1, keepdim=True)
        if isinstance(distance, ElasticNet):
            sparsity.fill_(distance.l1_weight)
        weight = task.weight[:, None] * (sparsity * guess.abs() / 2 + guess.square()).sum(1, keepdim=True)
        # Shrinkage stays in the basin that it starts in, so each round starts at a different distance.
        change = (_SCALES[task.number % len(_SCALES)] * task.scale * guess.sign()).clamp(task.low, task.high)
        for step in range(self.steps):
            shortfall, slope = task.compute_deficit(change)
            rate = self.rate * (1 - step / self.steps) ** 2
            moved = change - rate * weight * (shortfall > 0)[:, None] * slope
            shrunk = moved - moved.clamp(-rate * sparsity, rate * sparsity)
            change = (shrunk / (1 + 2 * rate)).clamp(task.low, task.high)
