"""DeepXplore: differential testing that is guided by neuron coverage (Pei et al., 2017)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from falsifier.errors import InputError
from falsifier.robustness.admissible import Transformations
from falsifier.robustness.attacks.pgd import run_ascent
from falsifier.robustness.attacks.query_batching import take_at
from falsifier.robustness.classification import Disagree, Label, Misclassified, get_log_odds
from falsifier.robustness.method import MethodOutput, check_fields, check_radius, unmet
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.models import are_probabilities, list_models, run_model, to_labels, to_logits, use_eval_mode
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer, validate_number

THRESHOLD = 0.75
_NO_NEURONS = "it needs nn.Linear or convolution modules, and the model exposes none"


def _find_layers(model: Any) -> list[nn.Module]:
    modules = [part for member in list_models(model) if isinstance(member, nn.Module) for part in member.modules()]
    return [part for part in dict.fromkeys(modules) if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)]


@contextmanager
def _record_activations(model: Any) -> Iterator[list[Tensor]]:
    """Yield a list to which each layer appends its activations (B, n), scaled to [0, 1] per input.

    For a convolution, one neuron is the mean of one channel.
    """
    recorded: list[Tensor] = []

    def record_layer(layer: nn.Module, _: Any, output: Tensor) -> None:
        output = output.movedim(-1, 1) if isinstance(layer, nn.Linear) else output
        neurons = output.reshape(*output.shape[:2], -1).mean(2)
        low, high = neurons.detach().aminmax(dim=1, keepdim=True)
        recorded.append((neurons - low) / (high - low).clamp_min(1e-6))

    with ExitStack() as hooks:
        for layer in _find_layers(model):
            hooks.enter_context(layer.register_forward_hook(record_layer))
        yield recorded


def _pop_activations(recorded: list[Tensor], count: int) -> Tensor:
    """Clear the list, and return its activations with `count` rows, concatenated to (B, neurons)."""
    layers = [neurons for neurons in recorded if len(neurons) == count]
    recorded.clear()
    if not layers:
        raise InputError(f"Neuron coverage cannot be measured: {_NO_NEURONS}.")
    return torch.cat(layers, 1)


def find_active_neurons(model: Any, x: Any, threshold: float = THRESHOLD) -> Tensor:
    """(B, neurons): which neurons of a model, or of a list of them, each input takes above `threshold`. The neuron
    coverage of the inputs is `find_active_neurons(model, x).any(0).float().mean()`."""
    return _compute_activations(model, x) > threshold


@torch.no_grad()
def _compute_activations(model: Any, x: Any) -> Tensor:
    problem, levels = Problem(model, x), []
    with use_eval_mode(model), _record_activations(model) as recorded:
        for part in problem.x.split(problem.batch):
            run_model(model, part)
            levels.append(_pop_activations(recorded, len(part)))
    return torch.cat(levels)


@dataclass(frozen=True)
class DeepXplore:
    """Gradient ascent on the target plus the activation of a neuron that no input or example has covered.

    For `Disagree`, it moves one model off the common label and keeps the others on it. Lighting and occlusion come
    from the admissible `Transformations`. `details` has `initial_coverage`, and `coverage` including the examples.

    Args:
        steps: Gradient steps per restart.
        restarts: The maximum number of restarts, each with a new neuron.
        coverage_weight: The weight of the neuron's activation. It is divided by 4 at each restart.
        threshold: The activation, scaled to [0, 1] within its layer, above which a neuron is covered.
    """

    steps: int = 20
    restarts: int = 6
    coverage_weight: float = 100.0
    threshold: float = THRESHOLD

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "steps", "restarts")
        check_fields(
            self, lambda name, value: validate_number(name, value, allow_zero=True), "coverage_weight", "threshold"
        )

    def refusal(self, problem: Problem) -> str | None:
        targets = Disagree, Misclassified, Label
        if problem.family is None:
            reason = check_radius(problem, "white-box", targets=targets)
        else:
            reason = unmet(problem, "white-box", forms=("decision",), targets=targets, family=Transformations)
        return reason or (None if _find_layers(problem.model) else _NO_NEURONS)

    def run(self, adversary: Adversary) -> MethodOutput:
        model = adversary.problem.model
        levels = _compute_activations(model, adversary.x)
        covered = initial = (levels > self.threshold).any(0)
        for restart in range(self.restarts):
            if not len(adversary.open()):
                break
            # Most uncovered neurons are unreachable, so each input selects one that it almost activates.
            neuron = (levels + 0.4 * adversary.draw_uniform(*levels.shape) - 2 * covered).argmax(1)
            with _record_activations(model) as recorded:
                self._ascend_objective(adversary, recorded, neuron, restart)
            if adversary.solved.any():
                covered = covered | find_active_neurons(model, adversary.best[adversary.solved], self.threshold).any(0)
        return MethodOutput(
            details={"initial_coverage": initial.float().mean().item(), "coverage": covered.float().mean().item()}
        )

    def _ascend_objective(self, adversary: Adversary, recorded: list[Tensor], neuron: Tensor, restart: int) -> None:
        def compute_objective(outputs: Tensor, rows: Tensor) -> Tensor:
            # Above the threshold the clamp zeroes the neuron's gradient, so only the target's remains.
            activation = take_at(_pop_activations(recorded, len(rows)), neuron[rows]).clamp_max(self.threshold + 0.1)
            return (
                _compute_target_loss(adversary, outputs, rows, restart) + self.coverage_weight / 4**restart * activation
            )

        # A kept success would stop the ascent before the neuron activates, so restart 0 keeps only its last point.
        keep = restart > 0

        def compute_gradient(x: Tensor, rows: Tensor, witness: Tensor | None = None) -> Tensor:
            return adversary.probe(x, rows, compute_objective, witness, keep=keep).gradient

        if adversary.family is None:
            x, rows = run_ascent(adversary, adversary.x, self.steps, compute_gradient, cost=2), adversary.open()
            adversary.probe(x[rows], rows)
            return
        witness = adversary.draw_uniform(len(adversary.x), adversary.family.size).float()
        for step in range(self.steps):
            if not len(rows := adversary.open(2)):
                break
            leaf = witness[rows].requires_grad_()
            points = adversary.generate_inputs(leaf, rows)
            if not points.requires_grad:
                raise InputError("No gradient passes through the transformations. Use the method 'genetic'.")
            (grad,) = torch.autograd.grad(points, leaf, compute_gradient(points, rows, leaf.detach()))
            witness[rows] = (leaf.detach() + 0.2 * (1 - step / self.steps) * grad.nan_to_num().sign()).clamp(0, 1)
        if len(rows := adversary.open()):
            adversary.probe(adversary.generate_inputs(witness[rows], rows), rows, witness=witness[rows])


def _compute_target_loss(adversary: Adversary, outputs: Tensor, rows: Tensor, restart: int) -> Tensor:
    if not isinstance(adversary.target, Disagree):
        return functional.logsigmoid(adversary.target.get_loss(outputs, rows))
    clean = adversary.clean[rows]
    odds = get_log_odds(to_logits(outputs, are_probabilities(clean)), to_labels(clean))
    deviant = functional.one_hot((rows + restart) % odds.shape[1], odds.shape[1]).bool()
    return torch.where(deviant, functional.logsigmoid(-odds), functional.logsigmoid(odds)).sum(1)
