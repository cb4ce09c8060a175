"""Calls the user's model without changing its state."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from falsifier.errors import InputError

Access = Literal["labels", "scores", "white-box"]
ACCESS: tuple[Access, ...] = ("labels", "scores", "white-box")
"""From the least to the most."""


def has_access(granted: Access, required: Access) -> bool:
    return ACCESS.index(granted) >= ACCESS.index(required)


@dataclass(frozen=True)
class NumpyModel:
    """Wraps a function of NumPy arrays as a model without gradients.

    Args:
        function: Maps inputs (B, ...) to scores (B, C) or labels (B,), as scikit-learn's `predict_proba` and
            `predict` do.
    """

    function: Callable[[np.ndarray], Any]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.as_tensor(np.asarray(self.function(x.detach().cpu().numpy())), device=x.device)


def list_models(model: Any) -> tuple[Any, ...]:
    return tuple(model) if isinstance(model, list | tuple) else (model,)


def get_first_weight(model: Any) -> Tensor | None:
    """A tensor with the model's dtype and device, if it has any."""
    modules = [member for member in list_models(model) if isinstance(member, nn.Module)]
    tensors = chain.from_iterable(chain(module.parameters(), module.buffers()) for module in modules)
    return next((weight for weight in tensors if weight.is_floating_point()), None)


@contextmanager
def use_eval_mode(model: Any) -> Iterator[None]:
    """Puts the model's modules in evaluation mode, and each back in its own mode afterwards."""
    roots = [member for member in list_models(model) if isinstance(member, nn.Module)]
    training = [module for root in roots for module in root.modules() if getattr(module, "training", False)]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _use_eval_mode_in_callees() -> Iterator[None]:
    """Like `use_eval_mode`, for the modules that a plain function calls. A forward hook discovers them."""
    thread, training = threading.get_ident(), []

    def set_eval_mode(module: nn.Module, _: Any) -> None:
        if threading.get_ident() == thread:
            for part in module.modules():
                if getattr(part, "training", False):
                    training.append(part)
                    part.training = False

    try:
        with nn.modules.module.register_module_forward_pre_hook(set_eval_mode):
            yield
    finally:
        for module in training:
            module.training = True


def run_model(model: Any, x: Tensor) -> Tensor:
    """The outputs (B, ...) of a model, or (B, M, ...) of a list of M models."""
    if isinstance(model, list | tuple):
        return torch.stack([run_model(member, x) for member in model], 1)
    if (outputs := call_model(model, x)).isnan().any():
        raise InputError("The model returned NaN, so its outputs cannot be judged. Check its weights and its inputs.")
    return outputs


def call_model(model: Any, x: Tensor) -> Tensor:
    """Return the outputs (B, ...) of one model. Unlike `run_model`, it does not read their values."""
    if isinstance(model, nn.Module):
        returned = model(x.clone())  # a model may write to its input
    else:
        with _use_eval_mode_in_callees():
            returned = model(x.clone())
    outputs = getattr(returned, "logits", returned)
    if isinstance(outputs, np.ndarray):
        outputs = torch.as_tensor(outputs, device=x.device)
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != x.shape[:1]:
        actual = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise InputError(
            f"The model must return a tensor with a row for each of {len(x)} inputs. It returned {actual}."
        )
    return outputs


def has_single_output(outputs: Tensor) -> bool:
    """Whether `outputs` has one value per input, other than the integer labels (B,) that need no adapter."""
    return outputs.shape[1:].numel() == 1 and (outputs.is_floating_point() or outputs.ndim > 1)


def to_labels(outputs: Tensor) -> Tensor:
    """Return the argmax over the last axis of floating-point scores, or integer `outputs` as they are."""
    return outputs.argmax(-1) if outputs.is_floating_point() else outputs.long()


def are_probabilities(outputs: Tensor) -> bool:
    return bool(outputs.is_floating_point() and (outputs >= 0).all() and ((outputs.sum(-1) - 1).abs() < 1e-3).all())


def to_logits(outputs: Tensor, probabilities: bool) -> Tensor:
    return (outputs + torch.finfo(outputs.dtype).tiny).log() if probabilities else outputs
