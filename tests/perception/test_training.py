"""The loss and the optimiser that train the reference models."""

import pytest
import torch

from falsifier.perception.muon import Muon
from falsifier.perception.networks import CLASSES
from falsifier.perception.training import compute_detection_loss

CELL = 8 * 32 + 12  # its centre is at (100, 68)
BOX = torch.tensor([[[92.0, 60, 108, 76]]])  # what an output of zeros means there


def compute_loss(weight, fires, shift=0.0):
    outputs = torch.zeros(1, 512, 5 + CLASSES)
    outputs[..., 0], outputs[0, CELL, 0], outputs[0, CELL, 1] = -12, 6 if fires else -12, shift
    return compute_detection_loss(outputs, BOX, torch.zeros(1, 1, dtype=int), torch.tensor([[weight]])).item()


def test_loss_penalises_missed_object():
    assert compute_loss(1.0, fires=False) > compute_loss(1.0, fires=True) + 5


def test_loss_penalises_only_wrong_box_of_zero_weight_object():
    assert compute_loss(0.0, fires=True) == pytest.approx(compute_loss(0.0, fires=False))
    assert compute_loss(0.0, fires=True, shift=2) > compute_loss(0.0, fires=False, shift=2) + 5


def test_muon_step_approximates_orthogonalised_gradient():
    generator = torch.Generator().manual_seed(0)
    layers = [torch.zeros(shape, requires_grad=True) for shape in [(4, 3, 4, 4), (12, 8, 3, 3), (6, 20, 1, 1)]]
    for layer in layers:
        layer.grad = torch.randn(layer.shape, generator=generator)
    Muon(layers, 0.1).step()
    for layer in layers:
        left, _, right = torch.linalg.svd(layer.grad.flatten(1), full_matrices=False)
        gains = left.T @ layer.detach().flatten(1) @ right.T / -0.1
        assert torch.allclose(gains, gains.diag().diag(), atol=1e-3)
        assert gains.diag().min() > 0.65 and gains.diag().max() < 1.25
