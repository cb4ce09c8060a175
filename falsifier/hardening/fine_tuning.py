"""Fine-tunes a reference model on exported frames, mixed with its original training data to prevent forgetting."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from falsifier.export.coco import CATEGORY_IDS
from falsifier.export.dataset import Frames, extract_corners
from falsifier.hardening.training_tasks import TRAINING_TASKS
from falsifier.loop.ground_truth import is_above_floor
from falsifier.perception import training
from falsifier.perception.networks import CLASSES, HEIGHT, WIDTH
from falsifier.perception.reference import load_weights, resize_frames
from falsifier.plugins import load_object
from falsifier.scenarios.driving.lessons import compute_loss_weights
from falsifier.world.state import CATEGORIES

EXPORTED_FRACTION = 0.5  # of every batch. Batches of exported frames alone cause catastrophic forgetting.
RATE = 0.12  # of a new network's learning rate
_BATCHES_PER_RENDER = 3  # amortises scene setup, which costs as much as rendering
_REUSE_COUNT, _BUFFER_SIZE = 3, 120  # mean uses of a rendered batch; batches in the buffer
_CACHE_SIZE = 12_000  # frames that stay in memory once read: 1.2 GB
_LABELS = {number: CATEGORIES.index(name) for name, number in CATEGORY_IDS.items()}


def fine_tune_network(
    task: str,
    weights: Path | None,
    sample_exported: training.BatchSampler,
    steps: int,
    seed: int,
    device: torch.device,
    progress: Callable[[float], None] = lambda loss: None,
) -> nn.Module:
    """Fine-tune `weights`, or the shipped network, for `steps` batches that mix `sample_exported` with the original
    data.
    """
    training_task: training.TrainingTask = load_object(TRAINING_TASKS[task][0])
    buffer, step = deque[tuple[np.ndarray, ...]](maxlen=_BUFFER_SIZE), itertools.count()

    def sample_batch(count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        exported_count = round(count * EXPORTED_FRACTION)
        if (index := next(step)) % (_BATCHES_PER_RENDER * (_REUSE_COUNT if index >= _BUFFER_SIZE else 1)) == 0:
            rendered = training_task.examples((count - exported_count) * _BATCHES_PER_RENDER, rng)
            buffer.extend(tuple(item[i::_BATCHES_PER_RENDER] for item in rendered) for i in range(_BATCHES_PER_RENDER))
        original = buffer[rng.integers(len(buffer))]
        return tuple(
            map(
                _concatenate_batches,
                original,
                _crop_examples(sample_exported(exported_count, rng), original[0].shape[1]),
            )
        )

    start = load_weights(weights, task)
    # Batch normalisation stays frozen: the statistics of these batches would shift every layer's input.
    return training.train_network(
        replace(training_task, examples=sample_batch),
        steps,
        seed,
        device,
        start,
        progress,
        rate=RATE,
        frozen_fraction=1,
    )


def create_dataset_sampler(sets: Sequence[Frames]) -> training.BatchSampler:
    """Return a batch sampler over all frames of `sets`, which reshuffles after each epoch."""
    frame_indices = [(frames, index) for frames in sets for index in range(len(frames))]
    queue: list[int] = []

    @lru_cache(_CACHE_SIZE)
    def load_example(number: int) -> tuple[np.ndarray, ...]:
        frames, index = frame_indices[number]
        pixels = resize_frames(torch.from_numpy(frames.read_pixels(index)[None])).numpy()
        return pixels, *(item[None] for item in _read_targets(frames, index))

    def sample_batch(count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        while len(queue) < count:
            queue.extend(rng.permutation(len(frame_indices)))
        return tuple(map(_concatenate_batches, *(load_example(queue.pop()) for _ in range(count))))

    return sample_batch


def _read_targets(frames: Frames, index: int) -> tuple[np.ndarray, ...]:
    image = frames.images[index]
    if "targets" in image:
        return (np.array(image["targets"]),)
    annotations = frames.annotations[image["id"]]
    boxes = extract_corners(annotations, "whole_bbox") * np.array(
        [WIDTH / image["width"], HEIGHT / image["height"]] * 2, np.float32
    )
    labels = np.array([_LABELS[item["category_id"]] for item in annotations], int)
    names = ("visible", "distance", "contrast", "snr")
    visible, distance, contrast, snr = (np.array([item[name] for item in annotations]) for name in names)
    weights = (
        compute_loss_weights(boxes, labels, visible, distance) * is_above_floor(contrast, snr) * (labels < CLASSES)
    )
    return boxes, np.minimum(labels, CLASSES - 1), weights


def _crop_examples(examples: tuple[np.ndarray, ...], height: int) -> tuple[np.ndarray, ...]:
    """Crop detector examples to their central `height` rows, to match the original training frames."""
    if not (top := (HEIGHT - height) // 2):
        return examples
    frames, boxes, labels, weights = examples
    cropped = np.clip(boxes - [0, top] * 2, 0, [WIDTH, height] * 2).astype(np.float32)
    is_visible = cropped[..., 3] > cropped[..., 1]
    return frames[:, top : top + height], cropped * is_visible[..., None], labels, weights * is_visible


def _concatenate_batches(*batches: np.ndarray) -> np.ndarray:
    """Concatenate `batches`, padding the actor axis with zeros."""
    result = np.zeros((sum(map(len, batches)), *np.max([item.shape[1:] for item in batches], 0)), batches[0].dtype)
    start = 0
    for item in batches:
        result[start : start + len(item), : item.shape[1]] = item
        start += len(item)
    return result
