"""The targets for classifiers. These may return logits, probabilities or labels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from falsifier.errors import InputError
from falsifier.robustness.admissible import Transformations
from falsifier.robustness.models import Access, are_probabilities, has_single_output, to_labels, to_logits
from falsifier.robustness.targets import Linear, Query, Target, Threshold
from falsifier.robustness.tensors import broadcast_to, to_tensor
from falsifier.runs.validation import validate_integer


class SingleOutputError(InputError):
    """A target for classifiers was bound to one output per input. `adapt_problem` gives a problem that it accepts."""


def compute_lead(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each label's logit minus the largest other logit."""
    index = labels[..., None]
    return logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -math.inf).amax(-1)


def get_log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """log(p / (1 - p)) of each label. Its gradient points as the cross-entropy's does, and never rounds to 0."""
    index = labels[..., None]
    return logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -math.inf).logsumexp(-1)


@dataclass(frozen=True, eq=False)
class LabelledTarget(Target):
    """A target with a label for each input: by default, the one that the model gives it."""

    labels: Any = None
    _probabilities: bool = field(default=False, repr=False, kw_only=True)

    def bind_inputs(self, x: Tensor, clean: Tensor) -> Self:
        if has_single_output(clean):
            raise SingleOutputError(f"{type(self).__name__} needs a score for each class, not {tuple(clean.shape)}.")
        scored = clean.is_floating_point()
        if clean.ndim != 1 + scored or (scored and clean.shape[1] < 2):
            raise InputError(
                f"{type(self).__name__} needs one model that returns a score for each class, (B, C), or one score or "
                f"label for each input, (B,). It returned {clean.dtype} of shape {tuple(clean.shape)}."
            )
        if not scored and self.access != "labels":
            raise InputError(f"{type(self).__name__} needs scores, and the model returns labels.")
        labels = to_labels(clean)
        if self.labels is not None:
            raw = to_tensor("labels", self.labels)
            labels = broadcast_to("labels", raw, labels)
            if (raw != raw.long()).any() or (scored and ((labels < 0) | (labels >= clean.shape[1])).any()):
                span = f" from 0 to {clean.shape[1] - 1}" if scored else ""
                raise InputError(f"labels must be whole numbers{span}. They run from {raw.min()} to {raw.max()}.")
        return replace(self, labels=labels, _probabilities=are_probabilities(clean))

    def to_logits(self, outputs: Tensor) -> Tensor:
        return to_logits(outputs, self._probabilities)


@dataclass(frozen=True, eq=False)
class DecisionTarget(LabelledTarget):
    """A target that depends on the model's label alone."""

    access: ClassVar[Access] = "labels"
    sign: ClassVar[int]
    """1 if `labels` are to be reached, and -1 if they are to be left."""

    def get_value(self, observed: Tensor, rows: Tensor) -> Tensor:
        if not observed.is_floating_point():
            return self.sign * ((observed == self.labels[rows]) * 2.0 - 1)
        return self.sign * compute_lead(self.to_logits(observed), self.labels[rows])

    def get_loss(self, observed: Tensor, rows: Tensor) -> Tensor:
        return self.sign * get_log_odds(self.to_logits(observed), self.labels[rows])

    def is_met(self, observed: Tensor, rows: Tensor, slack: float = 0.0) -> Tensor:
        if slack:
            return self.get_value(observed, rows) > slack
        return (to_labels(observed) == self.labels[rows]) == (self.sign > 0)

    def evaluate_outputs(self, observed: Tensor, rows: Tensor, slack: float) -> tuple[Tensor, Tensor]:
        value = self.get_value(observed, rows)
        return value > slack if slack else self.is_met(observed, rows), value

    def to_linear(self, clean: Tensor) -> Linear:
        eye, labels = torch.eye(clean.shape[1]), self.labels.cpu()
        others = torch.arange(len(eye) - 1)
        leads = eye[labels, None] - eye[others + (others >= labels[:, None])]
        return Linear(leads[:, None] if self.sign > 0 else -leads[:, :, None], 0.0).bind_inputs(clean, clean)


class Misclassified(DecisionTarget):
    """Target: the model's label for x* differs from the reference label.

    Args:
        labels: The true labels, an integer or (B,). By default, the model's labels for the original inputs.
    """

    sign = -1

    def get_margins(self, observed: Tensor, rows: Tensor) -> Tensor:
        """Return (B, C): each logit minus that of the reference label, whose entry is -inf."""
        logits, labels = self.to_logits(observed), self.labels[rows, None]
        return (logits - logits.gather(1, labels)).scatter(1, labels, -math.inf)


class Label(DecisionTarget):
    """Target: the model's label for x* equals `labels`.

    Args:
        labels: One integer for all inputs, or one per input, (B,).
    """

    sign = 1

    def __init__(self, labels: Any, *, _probabilities: bool = False) -> None:
        super().__init__(labels, _probabilities=_probabilities)


@dataclass(frozen=True, eq=False)
class Loss(LabelledTarget, Threshold):
    """Target: L(f(x*), labels) >= beta.

    Args:
        labels: Integer labels (B,), by default the model's. With `function`, any array with one row per input, by
            default the outputs on the original inputs.
        beta: The threshold. None maximises the loss.
        function: `function(outputs, labels)` returns one loss per input, (B,). By default, the cross-entropy in
            nats.
    """

    beta: float | None = None
    function: Callable[[Tensor, Tensor], Tensor] | None = None

    def bind_inputs(self, x: Tensor, clean: Tensor) -> Self:
        if self.function is None:
            return super().bind_inputs(x, clean)
        labels = clean if self.labels is None else to_tensor("labels", self.labels).to(clean.device)
        if labels.shape[:1] != x.shape[:1] or self.function(clean, labels).shape != x.shape[:1]:
            raise InputError(f"Loss needs a label and a loss for each of {len(x)} inputs: use reduction='none'.")
        return replace(self, labels=labels)

    def get_value(self, observed: Tensor, rows: Tensor) -> Tensor:
        if self.function is not None:
            return self.function(observed, self.labels[rows])
        return torch.nn.functional.softplus(self.get_loss(observed, rows))

    def get_loss(self, observed: Tensor, rows: Tensor) -> Tensor:
        return (
            self.get_value(observed, rows)
            if self.function
            else -get_log_odds(self.to_logits(observed), self.labels[rows])
        )

    def get_margin(self, observed: Tensor, rows: Tensor) -> Tensor:
        """In log odds, because the cross-entropy of a confident model is flat."""
        if self.function or self.beta is None or self.beta <= 0:
            return super().get_margin(observed, rows)
        return self.get_loss(observed, rows) - self.beta - math.log(-math.expm1(-self.beta))


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpectedLabel(LabelledTarget, Threshold):
    """Target: E_t log P(label | t(x*)) >= beta, over a fixed sample of transformations t.

    EOT samples separately, so it never differentiates the transformations that evaluate its result.

    Args:
        labels: An integer or (B,). By default, the model's labels for the original inputs.
        over: The distribution of transformations.
        beta: The threshold on the mean natural log probability. None maximises it.
        samples: The sample size, which is also the number of queries per evaluated point.
    """

    over: Transformations
    beta: float | None = None
    samples: int = 64

    @property
    def cost(self) -> int:
        return validate_integer("samples", self.samples)

    def observe_outputs(self, query: Query, x: Tensor, rows: Tensor) -> Tensor:
        views = self.over.sample_views(x, self.cost, torch.Generator().manual_seed(_EVALUATION_SEED))
        return query(views.flatten(0, 1), rows.repeat_interleave(self.cost)).unflatten(0, views.shape[:2])

    def get_value(self, observed: Tensor, rows: Tensor) -> Tensor:
        labels = self.labels[rows, None].expand(observed.shape[:2])
        return torch.nn.functional.logsigmoid(get_log_odds(self.to_logits(observed), labels)).mean(1)


_EVALUATION_SEED = 0x5EED_CAFE  # no seed that a user is likely to give an attack


@dataclass(frozen=True)
class Disagree(Target):
    """Target: two classifiers give different labels (Pei et al., 2017). The model must be a list of classifiers."""

    _probabilities: bool = field(default=False, repr=False)
    access: ClassVar[Access] = "labels"

    def bind_inputs(self, x: Tensor, clean: Tensor) -> Self:
        if clean.ndim == 3 and has_single_output(clean[:, 0]):
            raise SingleOutputError(f"Disagree needs a score for each model and class, not {tuple(clean.shape)}.")
        if clean.ndim != 2 + clean.is_floating_point() or min(clean.shape[1:]) < 2:
            raise InputError("Disagree needs a list of two or more classifiers as the model.")
        return replace(self, _probabilities=are_probabilities(clean))

    def get_value(self, observed: Tensor, rows: Tensor) -> Tensor:
        if not observed.is_floating_point():
            return self.is_met(observed, rows) * 2.0 - 1
        logits = to_logits(observed, self._probabilities)
        # leads[b, i, j] is the lead in model j of model i's label: one model must hold it, and another reject it.
        count = logits.shape[1]
        leads = compute_lead(
            logits[:, None].expand(-1, count, -1, -1), logits.argmax(2)[..., None].expand(-1, -1, count)
        )
        return torch.minimum(leads.amax(2), -leads.amin(2)).amax(1)

    def is_met(self, observed: Tensor, rows: Tensor, slack: float = 0.0) -> Tensor:
        if slack:
            return self.get_value(observed, rows) > slack
        labels = to_labels(observed)
        return (labels != labels[:, :1]).any(1)
