"""The detections that perception reports, and the ground-truth labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from falsifier.core.array_trees import Batch


@dataclass(frozen=True)
class Detections(Batch):
    """Up to K detections for each of B frames. A slot with score 0 is empty.

    Args:
        boxes: (B, K, 4): left, top, right and bottom, in pixels.
        scores: (B, K) confidences.
        labels: (B, K) indices into `CATEGORIES`.
    """

    boxes: np.ndarray  # (B, K, 4): left, top, right, bottom, in pixels
    scores: np.ndarray  # (B, K)
    labels: np.ndarray  # (B, K): indices into CATEGORIES

    @property
    def valid(self) -> np.ndarray:
        return self.scores > 0


@dataclass(frozen=True)
class Labels(Batch):
    """The truth about each of A actors in a frame. Boxes are as in Detections, and all 0 for an actor out of sight."""

    boxes: np.ndarray  # (B, A, 4): around the pixels that show it
    whole_boxes: np.ndarray  # (B, A, 4): around all of it that lies in the frame, hidden or not; finer than a pixel
    visible: np.ndarray  # (B, A): the share of it that is in the frame and not hidden by a body
    masks: np.ndarray | None = None  # (B, height, width): 1 + the actor that a pixel shows, or 0
    depths: np.ndarray | None = None  # (B, height, width): metres along the line of sight; inf for the sky


def compute_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Intersection over union between each of the boxes (..., M, 4) and each of (..., N, 4); shape (..., M, N)."""
    a, b = a[..., :, None, :], b[..., None, :, :]
    intersection = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return intersection / np.maximum(areas - intersection, 1e-9)


def concatenate_percepts(parts: Sequence[Any]) -> Any:
    """Concatenate the percepts of several batches. Detections are padded to the largest slot count."""
    if not isinstance(parts[0], Detections):
        return np.concatenate(parts)
    slots = max(part.scores.shape[1] for part in parts)

    def pad_slots(values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, 0), (0, slots - values.shape[1])] + [(0, 0)] * (values.ndim - 2))

    return Detections(*(np.concatenate([pad_slots(getattr(part, name)) for part in parts]) for name in vars(parts[0])))
