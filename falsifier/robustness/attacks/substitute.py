"""A substitute that is trained by Jacobian augmentation, and whose examples transfer (Papernot et al., 2017)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.attacks import surrogates
from falsifier.robustness.attacks.query_batching import get_value_range
from falsifier.robustness.attacks.surrogates import NetworkFactory, Surrogate
from falsifier.robustness.method import MethodOutput, check_fields
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.problem import Problem
from falsifier.robustness.tensors import to_tensor
from falsifier.runs.validation import validate_integer, validate_number


@dataclass(frozen=True, eq=False)
class Substitute:
    """Trains a substitute by Jacobian augmentation, and transfers its adversarial examples to the model.

    `details` has the substitute as `model`, and its outputs' labels as `classes`.

    Args:
        queries: The maximum number of label queries, each of which counts against every input.
        rounds: The number of augmentation rounds.
        stride: The mean augmentation step, as a fraction of the inputs' value range.
        steps: Training steps per round.
        data: Additional unlabelled inputs, (N, ...).
        network: `network(class_count)` returns the untrained substitute. By default, a small CNN or perceptron.
    """

    queries: int = 1000
    rounds: int = 5
    stride: float = 0.1
    steps: int = 100
    data: Any = None
    network: NetworkFactory | None = None

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "queries", "rounds", "steps")
        check_fields(self, validate_number, "stride")

    def refusal(self, problem: Problem) -> str | None:
        return surrogates.check_transferable(problem)

    def run(self, adversary: Adversary) -> MethodOutput:
        substitute = self.fit_surrogate(adversary, *self.collect_data(adversary))
        surrogates.transfer_examples(adversary, [substitute])
        return MethodOutput(details={"model": substitute.model, "classes": substitute.classes})

    def fit_surrogate(self, adversary: Adversary, x: Tensor, labels: Tensor, variant: int = 0) -> Surrogate:
        build = self.network or surrogates.make_builder(adversary.x, variant)
        return surrogates.from_labels(adversary, x, labels, build, self.steps)

    def collect_data(self, adversary: Adversary) -> tuple[Tensor, Tensor]:
        """The augmented data, with the model's labels."""
        x, labels = adversary.x, adversary.clean_labels
        budget, (low, high) = surrogates.cap_queries(adversary, self.queries), surrogates.get_query_box(adversary)
        if self.data is not None:
            data = to_tensor("data", self.data).to(x)
            if data.shape[1:] != x.shape[1:] or not data.numel() or not data.isfinite().all():
                raise InputError(f"data must be a batch of finite inputs like x, not of shape {tuple(data.shape)}.")
            data = data[: budget // 2 + 1].clamp(low, high)
            x, labels, budget = (
                torch.cat([x, data]),
                torch.cat([labels, adversary.query_labels(data)]),
                budget - len(data),
            )
        for index in range(self.rounds):
            if not (count := min(len(x), budget // (self.rounds - index))):
                continue
            chosen = adversary.draw_uniform(len(x)).argsort()[:count]
            away = -self.fit_surrogate(adversary, x, labels).compute_gradient(x[chosen], labels[chosen]).sign()
            # The stride differs from point to point, or a point that is chosen twice would give the same one again.
            strides = (
                self.stride * get_value_range(adversary.x) * (0.5 + adversary.draw_uniform(count, *[1] * (x.ndim - 1)))
            )
            new = (x[chosen] + strides * away).clamp(low, high)
            x, labels, budget = torch.cat([x, new]), torch.cat([labels, adversary.query_labels(new)]), budget - count
        return x, labels
