"""Trains the reference networks on a stream of freshly rendered frames."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from falsifier.perception.muon import Muon
from falsifier.perception.networks import STRIDE, boxes_from, cell_centres

BATCH = 32

BatchSampler = Callable[[int, np.random.Generator], tuple[np.ndarray, ...]]
"""Takes a frame count and a random generator. Returns the frames, followed by the loss function's target arrays."""


@dataclass(frozen=True)
class TrainingTask:
    """A network factory, a generator of training batches, and the loss function."""

    network: Callable[[], nn.Module]
    examples: BatchSampler
    loss: Callable[..., Tensor]


@contextmanager
def _use_deterministic_cudnn() -> Iterator[None]:
    """Select deterministic cuDNN kernels. `cudnn.flags` would also reset the user's precision settings."""
    previous, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = previous


@_use_deterministic_cudnn()
def train_network(
    task: TrainingTask,
    steps: int,
    seed: int,
    device: torch.device,
    start: nn.Module | None = None,
    progress: Callable[[float], None] = lambda loss: None,
    *,
    rate: float = 1.0,
    frozen_fraction: float = 0.1,
) -> nn.Module:
    """Train a network and return it in evaluation mode.

    Args:
        task: The network, data and loss.
        steps: The number of batches of `BATCH` frames.
        seed: Seeds the initial weights and the data.
        device: The device to train on.
        start: A network to continue training, in place. By default a new one is created.
        progress: Called with the loss after each step.
        rate: The factor on the learning rate of a new network.
        frozen_fraction: The final fraction of `steps` in which batch normalisation uses its frozen statistics, as in
            inference. Batch statistics vary, since each batch has its own camera.
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = (start or task.network()).to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    filters = {name: p for name, p in network.named_parameters() if p.ndim == 4 and not name.startswith("out")}
    others = [p for name, p in network.named_parameters() if name not in filters]
    optimisers = [Muon(filters.values(), 0.04 * rate), torch.optim.Adam(others, 0.004 * rate)]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(item, lambda step: min((step + 1) / 50, 1, 1.25 * (1 - step / steps)))
        for item in optimisers
    ]
    rng = np.random.default_rng(seed)
    uses_bfloat16 = (
        torch.cpu.get_capabilities().get("avx512_bf16", False) if device.type == "cpu" else device.type == "cuda"
    )
    for step in range(steps):
        network.train(step < (1 - frozen_fraction) * steps)
        frames, *targets = (torch.as_tensor(item, device=device) for item in task.examples(BATCH, rng))
        with torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16):
            outputs = network(frames)
        loss = task.loss(outputs, *targets)
        network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 5.0)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        progress(loss.item())
    return network.eval()


def compute_regression_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return functional.smooth_l1_loss(outputs, targets.float(), beta=0.05)


def _compute_iou_term(a: Tensor, b: Tensor) -> Tensor:
    """Return the loss's differentiable IoU of corresponding boxes (..., 4). `iou` is pairwise and has no gradient."""
    sides = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0)
    size_a, size_b = a[..., 2:] - a[..., :2], b[..., 2:] - b[..., :2]
    intersection = sides[..., 0] * sides[..., 1]
    return intersection / (size_a[..., 0] * size_a[..., 1] + size_b[..., 0] * size_b[..., 1] - intersection + 1e-6)


def compute_detection_loss(outputs: Tensor, boxes: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the detector's loss: objectness, box regression and classification.

    Cells at an object's centre are positives, with a target score that rises with their IoU. The surrounding cells also
    regress its box. They, and all cells of an object of weight 0, are penalised for firing only if their IoU is below
    0.5, since an inaccurate box triggers braking. A cell that matches two objects is assigned to the nearer one.

    Args:
        outputs: Shape (B, cells, 5 + CLASSES), from `DetectorNetwork`.
        boxes: Shape (B, A, 4): every visible object, in pixels.
        labels: Shape (B, A): class indices.
        weights: Shape (B, A). An object of weight 0 need not be detected.
    """
    centres = cell_centres(torch.arange(outputs.shape[1], device=outputs.device))
    size, middle = boxes[..., 2:] - boxes[..., :2], (boxes[..., 2:] + boxes[..., :2]) / 2
    distance = ((centres[:, None] - middle[:, None]).abs() / (0.12 * size[:, None]).clamp(min=0.6 * STRIDE)).amax(-1)
    distance = torch.where(size[:, None, :, 0] > 0, distance, torch.inf)  # (B, cells, A); positive up to 1
    ring = distance.ceil().clamp(1, 3)
    ring = torch.where((weights[:, None] > 0) | (ring == 3), ring, 2 + ring / 4)  # weight > 0 has priority
    body = (ring - 1e-4 * boxes[:, None, :, 3]).argmin(-1)
    ring = ring.amin(-1)  # from here on, shapes are (B, cells)
    is_positive, is_assigned, weight = ring == 1, ring < 3, weights.gather(1, body)
    # Normalise by each object's cell count, so that objects of all sizes contribute about equally.
    share = is_assigned * (0.25 + 0.75 * is_positive)
    per_body = (share[..., None] * (body[..., None] == torch.arange(boxes.shape[1], device=body.device))).sum(1)
    share = share * weight.clamp(min=0.15) / per_body.gather(1, body).clamp(min=0.25) ** 0.75
    predicted, truth = boxes_from(outputs, centres), boxes.gather(1, body[..., None].expand(-1, -1, 4))
    errors = (predicted - truth).abs() / ((truth[..., 2:] - truth[..., :2]).repeat(1, 1, 2) + 4) ** 0.6
    box_iou = _compute_iou_term(predicted, truth)
    box_loss = 1 - box_iou + 0.3 * errors.sum(-1) + 0.6 * errors[..., 3]  # range is read from the bottom edge
    class_loss = functional.cross_entropy(outputs[..., 5:].mT, labels.gather(1, body), reduction="none")

    logits, target_score = outputs[..., 0], is_positive * (0.55 + 0.55 * box_iou.detach()).clamp(max=1)
    cell_weight = torch.where(is_positive, weight, (box_iou < 0.5) | ~is_assigned)
    score_error = (logits.sigmoid() - target_score).abs()
    objectness = functional.binary_cross_entropy_with_logits(logits, target_score, reduction="none") * (
        0.05 + score_error
    )
    return (
        (cell_weight * objectness).sum() + (share * (1.5 * box_loss + 0.5 * class_loss)).sum()
    ) / weights.sum().clamp(min=1)
