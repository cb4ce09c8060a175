"""Model extraction: a copy of the model from its answers alone (Tramèr et al., 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from falsifier.robustness.attacks import surrogates
from falsifier.robustness.attacks.surrogates import NetworkFactory, Surrogate
from falsifier.robustness.method import MethodOutput, check_fields
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.models import are_probabilities, to_logits
from falsifier.robustness.problem import Problem
from falsifier.robustness.tensors import to_2d, to_unit_norm
from falsifier.runs.validation import validate_integer

_EXTRA_EQUATIONS = 16  # equations beyond the unknowns, which show whether the model is linear
_ROUNDS = 4


@dataclass(frozen=True, eq=False)
class Extraction:
    """Fits a copy of the model from queries, and transfers the copy's adversarial examples to the model.

    With scores, it solves for a linear model's weights, or else regresses on the logits. With labels, it retrains
    on points at the copy's decision boundaries. `details` has the copy as `model`, and its outputs' labels as
    `classes`.

    Args:
        queries: The maximum number of queries, each of which counts against every input.
        steps: The number of training steps.
        network: `network(class_count)` returns the untrained copy. By default, a small CNN or perceptron.
    """

    queries: int = 2000
    steps: int = 400
    network: NetworkFactory | None = None

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "queries", "steps")

    def refusal(self, problem: Problem) -> str | None:
        return surrogates.check_transferable(problem)

    def run(self, adversary: Adversary) -> MethodOutput:
        scored = adversary.access != "labels" and adversary.clean.is_floating_point()
        build = self.network or surrogates.make_builder(adversary.x)
        extract = self._from_scores if scored else self._from_labels
        copy = extract(adversary, build, surrogates.cap_queries(adversary, self.queries))
        surrogates.transfer_examples(adversary, [copy])
        return MethodOutput(details={"model": copy.model, "classes": copy.classes})

    def _from_scores(self, adversary: Adversary, build: NetworkFactory, queries: int) -> Surrogate:
        x, probabilities = adversary.x, are_probabilities(adversary.clean)
        classes = torch.arange(adversary.clean.shape[1], device=x.device)

        def centre_logits(outputs: Tensor) -> Tensor:
            logits = to_logits(outputs, probabilities).to(x)
            # A probability that underflows to 0 gives only an upper bound on its logit.
            logits = logits.maximum(logits.amax(1, keepdim=True) - 80) if probabilities else logits
            return logits - logits.mean(1, keepdim=True)

        logits = centre_logits(adversary.clean)
        if self.network is None and (count := x[0].numel() + 1 + _EXTRA_EQUATIONS) <= queries:
            new = _sample_queries(adversary, count)
            x, logits = torch.cat([x, new]), torch.cat([logits, centre_logits(adversary.query_scores(new))])
            queries -= count
            if (linear := _fit_linear_model(x, logits)) is not None:
                return Surrogate(linear, classes)
        if queries:
            new = _sample_queries(adversary, queries)
            x, logits = torch.cat([x, new]), torch.cat([logits, centre_logits(adversary.query_scores(new))])

        def compute_loss(outputs: Tensor, expected: Tensor) -> Tensor:
            return functional.smooth_l1_loss(outputs - outputs.mean(1, keepdim=True), expected)

        return Surrogate(
            surrogates.train_network(adversary, lambda: build(len(classes)), x, logits, compute_loss, self.steps),
            classes,
        )

    def _from_labels(self, adversary: Adversary, build: NetworkFactory, queries: int) -> Surrogate:
        x, labels, copy = adversary.x, adversary.clean_labels, None
        for round_number in range(1, _ROUNDS + 1):
            if count := queries * round_number // _ROUNDS - queries * (round_number - 1) // _ROUNDS:
                new = _sample_queries(adversary, count)
                new = new if copy is None else _move_to_boundary(adversary, copy, new)
                x, labels = torch.cat([x, new]), torch.cat([labels, adversary.query_labels(new)])
            copy = surrogates.from_labels(adversary, x, labels, build, max(self.steps * round_number // _ROUNDS, 1))
        assert copy is not None
        return copy


def _sample_queries(adversary: Adversary, count: int) -> Tensor:
    """Sample `count` blends of two inputs and uniform noise, so that the copy is most accurate near the inputs."""
    x, (low, high) = adversary.x, surrogates.get_query_box(adversary)
    first, second = torch.randint(len(x), (2, count), generator=adversary.generator)
    weights = adversary.draw_uniform(2, count, *[1] * (x.ndim - 1))
    noise = low.lerp(high, adversary.draw_uniform(count, *x.shape[1:]))
    return x[first].lerp(x[second], weights[0]).lerp(noise, 0.1 + 0.5 * weights[1] ** 2).clamp(low, high)


def _fit_linear_model(x: Tensor, logits: Tensor) -> nn.Module | None:
    """The linear model that gives these logits, if there is one."""
    points, expected = functional.pad(to_2d(x).cpu().double(), (0, 1), value=1), logits.cpu().double()
    weights = torch.linalg.lstsq(points, expected, driver="gelsd").solution
    if (points @ weights - expected).abs().max() > 1e-4 * expected.abs().max():
        return None
    layer = nn.utils.skip_init(nn.Linear, len(weights) - 1, weights.shape[1], dtype=torch.double)
    layer.load_state_dict({"weight": weights[:-1].T, "bias": weights[-1]})
    return nn.Sequential(nn.Flatten(), layer).to(x).eval()


def _move_to_boundary(adversary: Adversary, copy: Surrogate, x: Tensor) -> Tensor:
    """Move `x` towards the decision boundaries of `copy` by Newton steps."""
    assert copy.classes is not None
    low, high = surrogates.get_query_box(adversary)
    with torch.no_grad():
        labels = copy.classes[copy.model(x).argmax(1).clamp_max(len(copy.classes) - 1)]
    for _ in range(3):
        gradient = copy.compute_gradient(x, labels)
        with torch.no_grad():
            lengths = (copy.get_log_odds(x, labels) / to_2d(gradient).norm(dim=1)).nan_to_num(0.0, 0.0, 0.0)
        x = (x - lengths.view(-1, *[1] * (x.ndim - 1)) * to_unit_norm(gradient)).clamp(low, high)
    return x
