"""Backward-pass differentiable approximation (Athalye et al., 2018): the real model forwards, a smooth one back."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from falsifier.robustness.attacks.least_norm import LeastNorm
from falsifier.robustness.attacks.pgd import PGD
from falsifier.robustness.method import Method
from falsifier.robustness.model_oracle import Adversary
from falsifier.robustness.models import run_model, use_eval_mode
from falsifier.robustness.problem import Problem

_STEP_FUNCTIONS = {
    getattr(owner, name) for owner in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc", "sign", "fix")
}


@dataclass(frozen=True)
class BPDA:
    """Runs a gradient attack on a model that blocks gradients, by approximating the backward pass.

    Args:
        attack: The attack to run. By default `PGD`, or `LeastNorm` if the problem has no radius.
        approximation: A differentiable approximation of the whole model. By default, the identity replaces the
            gradient of each rounding, and of any step that detaches the input before a module receives it.
    """

    attack: Method | None = None
    approximation: Callable[[Tensor], Tensor] | None = None

    def refusal(self, problem: Problem) -> str | None:
        return self._get_attack(problem).refusal(problem)

    def run(self, adversary: Adversary) -> None:
        problem = adversary.problem
        with (
            use_eval_mode(self.approximation),
            adversary.use_gradient_model(partial(self._compute_outputs, problem.model)),
        ):
            self._get_attack(problem).run(adversary)

    def _get_attack(self, problem: Problem) -> Method:
        return self.attack or (LeastNorm() if problem.form == "least-alpha" else PGD())

    def _compute_outputs(self, model: Any, x: Tensor) -> Tensor:
        if self.approximation is not None:
            with torch.no_grad():
                real = run_model(model, x.detach())
            return _attach_gradient(run_model(self.approximation, x), real)
        bridge: Callable[..., Any] = partial(_reconnect_gradient, x, threading.get_ident())
        with _StraightThroughMode(), nn.modules.module.register_module_forward_pre_hook(bridge):
            return run_model(model, x)


def _attach_gradient(smooth: Tensor, values: Tensor) -> Tensor:
    return values.detach() + (smooth - smooth.detach())


class _StraightThroughMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _STEP_FUNCTIONS and args and args[0].requires_grad:
            return _attach_gradient(args[0], result)
        return result


def _reconnect_gradient(x: Tensor, thread: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Forward pre-hook: if the first argument has the shape of `x` but no gradient to it, attach the identity's."""
    arg = args[0] if args and threading.get_ident() == thread else None
    if not (isinstance(arg, Tensor) and arg.is_floating_point() and arg.shape in (x.shape, x.flatten(1).shape)):
        return None
    if arg.requires_grad:
        (gradient,) = torch.autograd.grad(arg, x, arg.detach() + 1, retain_graph=True, allow_unused=True)
        if gradient is not None and gradient.any():
            return None
    return _attach_gradient(x.reshape(arg.shape), arg), *args[1:]
