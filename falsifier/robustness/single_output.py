"""Adapts a classifier with one output per input to the two class scores, or the labels, that the targets read."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from falsifier.robustness.models import call_model, has_single_output, list_models, run_model, use_eval_mode
from falsifier.robustness.problem import Problem

Convention = Literal["logit", "sigmoid", "probability", "label"]

_PROBE_COUNT, _UNBOUNDED_REACH = 32, 1000


class SingleOutputClassifier(nn.Module):
    """Wraps a model that returns (B,) or (B, 1), which it reads by `convention`:

    - "logit": class 1 where the output is above 0. The wrapper returns two logits, (B, 2).
    - "sigmoid": the model ends in a torch sigmoid, which is skipped so that its saturation cannot hide the gradient.
    - "probability": class 1 where the output is above 0.5. The wrapper returns two probabilities, (B, 2).
    - "label": the output is the class. The wrapper returns integers, (B,).
    """

    def __init__(self, model: Any, convention: Convention) -> None:
        super().__init__()
        self.model, self.convention = model, convention

    def forward(self, x: Tensor) -> Tensor:
        if self.convention == "label":
            return run_model(self.model, x).flatten().double().round().long()
        with _SkipScalarSigmoid() if self.convention == "sigmoid" else nullcontext():
            column = call_model(self.model, x).reshape(-1, 1)
        if self.convention == "probability":
            return torch.cat([1 - column, column], 1)
        return torch.cat([-column, column], 1) / 2


class _SkipScalarSigmoid(TorchFunctionMode):
    """Replaces each sigmoid of one value per input by the identity."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("sigmoid", "sigmoid.default") and args and args[0].shape[1:].numel() == 1:
            return args[0]
        return func(*args, **(kwargs or {}))


def adapt_problem(problem: Problem) -> Problem:
    """Return `problem` with each model that has one output per input wrapped in a SingleOutputClassifier.

    The convention is inferred from the outputs on the inputs and on 32 random points of the admissible box.

    Raises:
        InputError: A model returns NaN, or not one row per input.
    """
    rows = torch.arange(_PROBE_COUNT) % len(problem.x)
    x, low, high = (values[rows] for values in (problem.x, *problem.admissible.get_bounds(problem.x)))
    radius = _UNBOUNDED_REACH * (1 + x.abs())
    low, high = low.maximum(x - radius), high.minimum(x + radius)
    # Two thirds of the coordinates fall on a face of the box, where a logit is likeliest to leave [0, 1].
    fractions = 3 * torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x) - 1
    points = torch.cat([problem.x, low.lerp(high, fractions).clamp(low, high)])
    models = [_adapt_model(model, points.split(problem.batch)) for model in list_models(problem.model)]
    return replace(problem, model=models if isinstance(problem.model, list | tuple) else models[0])


@torch.no_grad()
def _adapt_model(model: Any, batches: tuple[Tensor, ...]) -> Any:
    def run_batches() -> Tensor:
        with use_eval_mode(model):
            return torch.cat([run_model(model, batch) for batch in batches])

    if not has_single_output(outputs := run_batches()):
        return model
    if not outputs.is_floating_point():
        return SingleOutputClassifier(model, "label")
    if is_probability := bool(((outputs >= 0) & (outputs <= 1)).all()):
        with _SkipScalarSigmoid():
            logits = run_batches()
        if torch.allclose(logits.sigmoid(), outputs):
            return SingleOutputClassifier(model, "sigmoid")
    if torch.equal(outputs, outputs.round()) and outputs.min() >= -1:  # such as 0.0 and 1.0, or -1.0 and 1.0
        return SingleOutputClassifier(model, "label")
    return SingleOutputClassifier(model, "probability" if is_probability else "logit")
