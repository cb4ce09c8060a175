"""Trains surrogate networks on a model's outputs, and transfers their adversarial examples to the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from falsifier.robustness.attacks.pgd import run_ascent
from falsifier.robustness.attacks.query_batching import get_value_range
from falsifier.robustness.classification import DecisionTarget, Label, Misclassified, get_log_odds
from falsifier.robustness.method import check_radius
from falsifier.robustness.model_oracle import Adversary, get_gradient
from falsifier.robustness.models import are_probabilities, run_model, to_logits
from falsifier.robustness.problem import Problem
from falsifier.robustness.tensors import to_unit_norm

NetworkFactory = Callable[[int], nn.Module]
"""Makes an untrained network, given the number of classes."""

_BATCH = 64
_TRANSFER_STEPS = 20


@dataclass(frozen=True)
class Surrogate:
    model: Callable[[Tensor], Tensor]
    classes: Tensor | None = None  # the label of each of its outputs, in ascending order; by default their indices

    def get_log_odds(self, x: Tensor, labels: Tensor) -> Tensor:
        outputs = run_model(self.model, x)
        indices = labels if self.classes is None else torch.searchsorted(self.classes, labels.contiguous())
        return get_log_odds(to_logits(outputs, are_probabilities(outputs)), indices)

    def compute_gradient(self, x: Tensor, labels: Tensor) -> Tensor:
        parts = (part.detach().requires_grad_() for part in x.split(_BATCH))
        chunks = labels.split(_BATCH)
        return torch.cat(
            [get_gradient(self.get_log_odds(part, y), part) for part, y in zip(parts, chunks, strict=True)]
        )


def check_transferable(problem: Problem) -> str | None:
    return check_radius(problem, "labels", targets=(Misclassified, Label))


def transfer_examples(adversary: Adversary, surrogates: Sequence[Surrogate]) -> None:
    """Maximise the surrogates' loss within the radius, and submit the result without querying the model."""
    target, momentum = adversary.target, torch.zeros_like(adversary.x)
    assert isinstance(target, DecisionTarget)

    def compute_gradient(x: Tensor, rows: Tensor) -> Tensor:
        # Unit gradients weight the surrogates equally. Momentum reduces overfitting (Dong et al., 2018).
        momentum[rows] += target.sign * sum(
            to_unit_norm(model.compute_gradient(x, target.labels[rows])) for model in surrogates
        )
        return momentum[rows]

    adversary.submit_points(
        run_ascent(adversary, adversary.x, _TRANSFER_STEPS, compute_gradient, cost=0), adversary.rows
    )


def get_query_box(adversary: Adversary) -> tuple[Tensor, Tensor]:
    """Return the box to sample queries from: the admissible bounds or, if infinite, the inputs' padded range."""
    x, (low, high) = adversary.x, adversary.admissible.get_bounds(adversary.x)
    low, high, margin = low.amin(0), high.amax(0), 0.25 * get_value_range(x)
    return low.where(low.isfinite(), x.amin(0) - margin), high.where(high.isfinite(), x.amax(0) + margin)


def cap_queries(adversary: Adversary, queries: int) -> int:
    return queries if adversary.budget is None else min(queries, adversary.budget)


def from_labels(adversary: Adversary, x: Tensor, labels: Tensor, build: NetworkFactory, steps: int) -> Surrogate:
    """With labels only, the classes are known as far as they have been seen."""
    assert isinstance(adversary.target, DecisionTarget)
    classes = torch.cat([labels, adversary.target.labels]).unique()
    indices = torch.searchsorted(classes, labels)
    network = train_network(adversary, lambda: build(max(len(classes), 2)), x, indices, functional.cross_entropy, steps)
    return Surrogate(network, classes)


def train_network(
    adversary: Adversary,
    make: Callable[[], nn.Module],
    x: Tensor,
    targets: Tensor,
    loss: Callable[[Tensor, Tensor], Tensor],
    steps: int,
) -> nn.Module:
    # Initial weights and dropout draw on torch's global generators.
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        torch.manual_seed(int(torch.randint(1 << 62, (), generator=adversary.generator)))
        network = make().to(x).train()
        optimiser = torch.optim.Adam(network.parameters(), fused=True)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = 0.01 * min((step + 1) / 10, 1 - step / steps)
            batch = torch.randperm(len(x))[:_BATCH]
            loss(network(x[batch]), targets[batch]).backward()
            optimiser.step()
            optimiser.zero_grad()
    return network.eval()


class _StandardisingLayer(nn.Module):
    centre: Tensor

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", x.mean(0))
        self.scale = get_value_range(x)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.scale


def make_builder(x: Tensor, variant: int = 0) -> NetworkFactory:
    """A small CNN for pictures (B, C, H, W), and a perceptron for all else. Variants differ in width and activation."""
    width, activation = (96, 160, 64)[variant % 3], (nn.SiLU, nn.ReLU, nn.ELU)[variant % 3]

    def build_network(classes: int) -> nn.Module:
        layers: list[nn.Module] = [_StandardisingLayer(x)]
        shape = list(x.shape[1:])
        while len(shape) == 3 and min(shape[1:]) >= 12:
            channels = min(max(width // 8, 2 * shape[0]), 64)
            layers += [nn.Conv2d(shape[0], channels, 4, 2, 1), activation()]
            shape = [channels, shape[1] // 2, shape[2] // 2]
        features = torch.Size(shape).numel()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, width), activation(), nn.Linear(width, classes))

    return build_network
