"""Muon, which brings convolutions to a given loss in far fewer frames than Adam.

`torch.optim.Muon` rejects parameters that are not 2-D, and convolution filters are 4-D. It also orthogonalises in
bfloat16, which on a CPU without bfloat16 instructions takes as long as the backward pass.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.006
_QUINTIC = 3.4445, -4.775, 2.0315  # a s + b s^3 + c s^5 moves singular values s towards 1


class Muon(torch.optim.Optimizer):
    """SGD with Nesterov momentum, in which each layer's update is approximately orthogonalised."""

    def __init__(self, filters: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(filters, {"lr": learning_rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for filters in group["params"]:
            gradient = filters.grad.flatten(1)
            velocity = self.state[filters].setdefault("velocity", torch.zeros_like(gradient))
            velocity.lerp_(gradient, 1 - _MOMENTUM)
            direction = _orthogonalise_matrix(gradient.lerp(velocity, _MOMENTUM)).view(filters.shape)
            filters -= group["lr"] * (direction + _WEIGHT_DECAY * filters)


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = _QUINTIC[0] * matrix + (_QUINTIC[1] * gram + _QUINTIC[2] * gram @ gram) @ matrix
    return matrix
