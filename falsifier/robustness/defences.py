"""Defences: adversarial training, Gaussian augmentation with bounded ReLUs, and feature squeezing."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from falsifier.errors import InputError
from falsifier.robustness.admissible import Admissible, Box
from falsifier.robustness.attacks.pgd import PGD
from falsifier.robustness.checker import bind_target, get_clean_outputs
from falsifier.robustness.classification import Loss
from falsifier.robustness.distances import Ball
from falsifier.robustness.method import check_fields
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.models import are_probabilities, to_logits, use_eval_mode
from falsifier.robustness.problem import Problem
from falsifier.runs.validation import validate_integer, validate_number

Perturb = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
"""Maps the model, a batch, its labels and the training progress in [0, 1] to the perturbed batch."""


@dataclass(frozen=True)
class Training:
    """Trains a classifier with Adam on the cross-entropy, with linear warm-up and decay of the learning rate.

    Args:
        epochs: The number of passes over the data.
        batch: The number of inputs per step.
        rate: The peak learning rate.
        seed: Seeds the shuffling, dropout and perturbations. The global generators are restored afterwards.

    Raises:
        InputError: `epochs`, `batch` or `rate` is not positive, or `seed` is negative.
    """

    epochs: int = 10
    batch: int = 50
    rate: float = 0.003
    seed: int = 0

    def __post_init__(self) -> None:
        check_fields(self, validate_integer, "epochs", "batch")
        check_fields(self, partial(validate_integer, minimum=0), "seed")
        check_fields(self, validate_number, "rate")

    def fit(self, model: nn.Module, x: Any, labels: Any, perturb: Perturb | None = None) -> nn.Module:
        """Train a copy of `model`.

        Args:
            model: A classifier with trainable parameters. It is not modified.
            x: Floating-point inputs, (N, ...).
            labels: Integer labels, (N,).
            perturb: Replaces each batch before the training step.

        Returns:
            The trained copy, in evaluation mode.

        Raises:
            InputError: `model` has no trainable parameters, or `x` or `labels` is invalid.
        """
        if not isinstance(model, nn.Module) or not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("Training needs a torch module with weights that require gradients.")
        student = copy.deepcopy(model).eval()
        problem, _, clean = bind_target(Problem(student, x))
        classifier = problem.model
        x, labels, probabilities = (
            problem.x,
            Loss(labels).bind_inputs(problem.x, clean).labels,
            are_probabilities(clean),
        )
        batches = max(len(x) // self.batch, 1)  # none is left with one input, on which batch normalisation fails
        steps = self.epochs * batches
        optimiser = torch.optim.Adam(student.parameters(), self.rate)
        # Dropout draws on torch's global generators.
        with torch.random.fork_rng([x.device] if x.is_cuda else []), torch.enable_grad():
            torch.manual_seed(self.seed)
            student.train()
            order = (rows for _ in range(self.epochs) for rows in torch.randperm(len(x)).tensor_split(batches))
            for step, rows in enumerate(order):
                progress = (step + 0.5) / steps
                optimiser.param_groups[0]["lr"] = self.rate * min(progress / 0.2, (1 - progress) / 0.8)
                batch = x[rows] if perturb is None else perturb(classifier, x[rows], labels[rows], progress)
                functional.cross_entropy(to_logits(classifier(batch), probabilities), labels[rows]).backward()
                optimiser.step()
                optimiser.zero_grad()
        return student.eval()


def adversarial_training(
    model: nn.Module,
    x: Any,
    labels: Any,
    *,
    distance: Ball,
    admissible: Admissible | None = None,
    steps: int = 7,
    training: Training | None = None,
) -> nn.Module:
    """Train a copy of `model` on the maximum-loss points that PGD finds (Madry et al., 2017).

    The radius grows over the first third of training, because the full radius can make the model collapse to a
    constant.

    Args:
        model: A classifier with trainable parameters. It is not modified.
        x: Floating-point inputs, (N, ...).
        labels: Integer labels, (N,).
        distance: The norm and final radius of the perturbations, in input units.
        admissible: The bounds of the input values. By default, unbounded.
        steps: PGD steps per batch.
        training: The optimiser settings. By default, `Training()`.

    Returns:
        The trained copy, in evaluation mode.

    Raises:
        InputError: `distance` has no radius, PGD does not support the problem, or the data is invalid.
    """
    admissible, attack = admissible or Box(), PGD(steps, random_start=True)
    full_problem = Problem(model, x, admissible, distance, Loss(labels))
    if (reason := attack.refusal(full_problem)) is not None:
        raise InputError(f"Adversarial training runs PGD, and {reason}.")

    def perturb_batch(student: nn.Module, batch: Tensor, labels: Tensor, progress: float) -> Tensor:
        ball = replace(distance, radius=full_problem.distance.radius * min(3 * progress, 1))
        with use_eval_mode(student):
            adversary = Adversary(
                Problem(student, batch, admissible, ball, Loss(labels)), int(torch.randint(2**31, ()))
            )
            attack.run(adversary)
        return adversary.best

    return (training or Training()).fit(model, x, labels, perturb_batch)


def gaussian_training(
    model: nn.Module, x: Any, labels: Any, *, sigma: float, training: Training | None = None
) -> nn.Module:
    """Train a copy of `model` on inputs with new Gaussian noise at each step (Zantedeschi et al., 2017).

    Args:
        model: A classifier with trainable parameters. It is not modified.
        x: Floating-point inputs, (N, ...).
        labels: Integer labels, (N,).
        sigma: The standard deviation of the noise, in input units.
        training: The optimiser settings. By default, `Training()`.

    Returns:
        The trained copy, in evaluation mode.

    Raises:
        InputError: `sigma` is not positive, or the model or data is invalid.
    """
    validate_number("sigma", sigma)
    return (training or Training()).fit(model, x, labels, lambda _, x, *__: x + sigma * torch.randn_like(x))


def bounded_relu(model: nn.Module, ceiling: float = 1.0) -> nn.Module:
    """Replace each `nn.ReLU` in a copy of `model` by a clip to [0, `ceiling`].

    Args:
        model: A torch module. It is not modified.
        ceiling: The maximum activation.

    Returns:
        The copy, which must be retrained.

    Raises:
        InputError: `ceiling` is not positive, or `model` has no `nn.ReLU` submodule.
    """
    validate_number("ceiling", ceiling)
    bounded = copy.deepcopy(model)
    names = [name for name, part in bounded.named_modules(remove_duplicate=False) if name and type(part) is nn.ReLU]
    if not names:
        raise InputError("The model has no nn.ReLU layer to bound. Calls of the function relu cannot be replaced.")
    for name in names:
        bounded.set_submodule(name, nn.Hardtanh(0.0, ceiling))
    return bounded


class BitDepth(nn.Module):
    """Quantises values in [0, 1] to 2**`bits` levels.

    Args:
        bits: The bit depth, a positive integer.
    """

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.levels = 2 ** validate_integer("bits", bits) - 1

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.levels).round() / self.levels


class MedianFilter(nn.Module):
    """Replaces each pixel of images (B, C, H, W) by the median of the `size` x `size` around it.

    Args:
        size: The side of the window, in pixels.
    """

    def __init__(self, size: int = 3) -> None:
        super().__init__()
        self.size = validate_integer("size", size)

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(x, (self.size // 2, (self.size - 1) // 2) * 2, mode="replicate")
        windows = padded.unfold(2, self.size, 1).unfold(3, self.size, 1).flatten(4)
        return windows.kthvalue(self.size**2 // 2 + 1).values  # of two middle values the greater, as in scipy


@dataclass(frozen=True)
class FeatureSqueezing:
    """Detects adversarial inputs by how much squeezing changes their class probabilities (Xu et al., 2018).

    Calling it on inputs (B, ...) returns a boolean tensor (B,) that is true where `compute_score` exceeds `threshold`.

    Args:
        model: The classifier.
        squeezers: Functions that map inputs (B, ...) to the same shape, such as `BitDepth(1)`.
        threshold: An L1 distance between probability vectors, from 0 to 2. `calibrated` sets it.

    Raises:
        InputError: When called, if `threshold` is None or `squeezers` is empty.
    """

    model: Any
    squeezers: Sequence[Callable[[Tensor], Tensor]]
    threshold: float | None = None

    def compute_score(self, x: Any) -> Tensor:
        """Return (B,): the largest L1 change that any squeezer causes in the probabilities for `x` (B, ...)."""
        if not self.squeezers:
            raise InputError("Feature squeezing needs one or more squeezers, such as BitDepth(1).")
        problem, _, clean = bind_target(Problem(self.model, x))
        baseline = _to_probabilities(clean)
        with use_eval_mode(problem.model):
            squeezed = [get_clean_outputs(replace(problem, x=squeeze(problem.x))) for squeeze in self.squeezers]
        distances = [(_to_probabilities(outputs) - baseline).abs().sum(1) for outputs in squeezed]
        return torch.stack(distances).amax(0)

    def calibrated(self, clean: Any, false_alarms: float = 0.05) -> Self:
        """Choose `threshold` from unperturbed inputs.

        Args:
            clean: Unperturbed inputs, (N, ...).
            false_alarms: The maximum fraction of `clean` to flag.

        Returns:
            A copy of the detector with that threshold.

        Raises:
            InputError: `false_alarms` is outside [0, 1).
        """
        if not 0 <= false_alarms < 1:
            raise InputError(f"false_alarms must be in [0, 1), not {false_alarms!r}.")
        scores = self.compute_score(clean).sort(descending=True).values
        return replace(self, threshold=scores[int(false_alarms * len(scores))].item())

    def __call__(self, x: Any) -> Tensor:
        if self.threshold is None:
            raise InputError("The detector has no threshold. Give one, or use calibrated(clean_inputs).")
        return self.compute_score(x) > self.threshold


def _to_probabilities(outputs: Tensor) -> Tensor:
    return outputs if are_probabilities(outputs) else outputs.softmax(1)
