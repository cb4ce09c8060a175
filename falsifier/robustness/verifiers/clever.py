"""CLEVER (Weng et al., 2018): an estimate of the least distance to a counterexample. It is never a proof."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from falsifier.robustness.classification import Misclassified
from falsifier.robustness.distances import NORMS
from falsifier.robustness.method import MethodOutput, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer, validate_number

_DUALS = {"linf": 1, "l2": 2, "l1": math.inf}


@dataclass(frozen=True)
class Clever:
    """Estimates the minimum distance as the margin divided by an extreme-value estimate of the largest gradient norm.

    `details["estimate"]` (B,) holds the result, which is not a proof.

    Args:
        radius: The radius of the sampled ball, in input units. It caps the estimate.
        batches: The number of maxima to fit, at least 3.
        samples: Gradient samples per batch.
    """

    radius: float = 2.0
    batches: int = 20
    samples: int = 32

    def __post_init__(self) -> None:
        (
            validate_number("radius", self.radius),
            validate_integer("batches", self.batches, minimum=3),
            validate_integer("samples", self.samples),
        )

    def refusal(self, problem: Problem) -> str | None:
        return unmet(problem, "white-box", forms=("least-alpha",), distances=tuple(_DUALS), targets=(Misclassified,))

    def run(self, adversary: Adversary) -> MethodOutput:
        linear = adversary.target.to_linear(adversary.clean)
        assert linear is not None
        weights = linear.weights[:, :, 0].to(adversary.clean)

        def compute_leads(outputs: Tensor, rows: Tensor) -> Tensor:
            return torch.einsum("bco,bo->bc", weights[rows], outputs)

        margins = -compute_leads(adversary.clean, adversary.rows)
        estimates = margins.new_zeros(len(margins)).where(adversary.solved, math.nan)
        for index in adversary.filter_by_budget(adversary.rows[~adversary.solved], self.batches * self.samples)[
            :, None
        ]:
            largest = []
            for _ in range(self.batches):
                gradient = adversary.probe(
                    self._sample_ball(adversary, index), index.expand(self.samples), compute_leads
                ).gradient
                largest.append(
                    torch.linalg.vector_norm(gradient.flatten(2), _DUALS[adversary.distance.kind], 2).amax(0)
                )
            steepest = fit_weibull_endpoint(torch.stack(largest, 1).double()).clamp(min=1e-300)
            estimates[index] = (margins[index] / steepest).min().clamp(0, self.radius).to(estimates)
        return MethodOutput(details={"estimate": estimates})

    def _sample_ball(self, adversary: Adversary, index: Tensor) -> Tensor:
        """Uniform in the ball, and then clipped to what is admissible."""
        x, order = adversary.x[index], NORMS[adversary.distance.kind]
        shape = self.samples, x.numel()
        if order == math.inf:
            steps = 2 * adversary.draw_uniform(*shape) - 1
        else:
            rays = adversary.normal(*shape)
            rays = rays if order == 2 else -rays.sign() * (1 - adversary.draw_uniform(*shape)).log()
            steps = torch.nn.functional.normalize(rays, order) * adversary.draw_uniform(self.samples, 1) ** (
                1 / x.numel()
            )
        return (x + self.radius * steps.view(-1, *x.shape[1:])).clamp(adversary.low[index], adversary.high[index])


def fit_weibull_endpoint(maxima: Tensor) -> Tensor:
    """The end point of a reverse Weibull law for each row of samples: the one that makes its probability plot
    straightest. It is sought up to the samples' own spread beyond the largest, since further out the fit is flat."""
    ordered, count = maxima.sort(descending=True).values, maxima.shape[1]
    spread = ordered[:, :1] - ordered[:, -1:]
    ends = ordered[:, :1] + spread * torch.logspace(-3, 0, 64).to(maxima)
    across = (ends[..., None] - ordered[:, None]).log()
    along = (-(1 - (torch.arange(count).to(maxima) + 0.7) / (count + 0.4)).log()).log()
    correlation = torch.cosine_similarity(across - across.mean(2, keepdim=True), along - along.mean(), 2)
    return ends.gather(1, correlation.nan_to_num(-1).argmax(1, keepdim=True))[:, 0]
