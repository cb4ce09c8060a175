"""Fuses the boxes that neighbouring cells predict for the same object."""

from typing import Any

import numpy as np

from falsifier.jit import jit_cached
from falsifier.loop.detections import Detections

_MARGIN = 1.5  # pixels added around boxes before they are compared: a far pedestrian is only 2 wide
_SUPPRESSION_IOU = 0.3  # IoU above which a box suppresses one of the same class
_CONTAINMENT_FRACTION = 0.8  # a box is suppressed if this fraction lies in a higher-scoring one of its class
_FUSION_IOU = 0.55  # IoU above which two boxes of any classes are averaged


def fuse_boxes(
    frame_count: int, frames: np.ndarray, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray
) -> Detections:
    """Fuse candidate `boxes` (N, 4), whose frame indices are `frames` (N,), into detections by descending score."""
    order = np.lexsort((-scores, frames))
    frames, boxes, scores, labels = frames[order], boxes[order], scores[order], labels[order]
    slots = _suppress_duplicates(frames, boxes, scores, labels)
    kept, shape = slots >= 0, (frame_count, slots.max(initial=-1) + 1)
    detections = Detections(np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32), np.zeros(shape, np.int64))
    indices = frames[kept], slots[kept]
    detections.boxes[indices], detections.scores[indices], detections.labels[indices] = (
        boxes[kept],
        scores[kept],
        labels[kept],
    )
    return detections


@jit_cached
def _suppress_duplicates(frames: Any, boxes: Any, scores: Any, labels: Any) -> Any:
    """Return each candidate's slot in its frame, or -1 if suppressed. Kept `boxes` become weighted means, in place."""
    slots, slot = np.zeros(len(frames), np.int64), 0
    for i in range(len(frames)):
        if i and frames[i] != frames[i - 1]:
            slot = 0
        if slots[i] < 0:
            continue
        slots[i], slot = slot, slot + 1
        weight = scores[i] ** 4
        total = weight * boxes[i]
        for j in range(i + 1, len(frames)):
            if frames[j] != frames[i]:
                break
            if slots[j] < 0:
                continue
            intersection, area, other_area = _compute_areas(boxes[i], boxes[j])
            box_iou = intersection / (area + other_area - intersection)
            is_same_class = (
                labels[i] == labels[j] or min(labels[i], labels[j]) >= 2
            )  # person and bicycle count as one class
            if box_iou > _FUSION_IOU or (
                is_same_class and (box_iou > _SUPPRESSION_IOU or intersection > _CONTAINMENT_FRACTION * other_area)
            ):
                slots[j] = -1
            if box_iou > _FUSION_IOU:
                weight += scores[j] ** 4
                for side in range(4):
                    total[side] += scores[j] ** 4 * boxes[j, side]
        boxes[i] = total / weight
    return slots


@jit_cached
def _compute_areas(a: Any, b: Any) -> tuple[float, float, float]:
    """Return the areas of the intersection, of `a` and of `b`, with `_MARGIN` added around each box."""
    intersection, area, other_area = 1.0, 1.0, 1.0
    for low in range(2):
        intersection *= max(min(a[low + 2], b[low + 2]) - max(a[low], b[low]) + 2 * _MARGIN, 0)
        area *= a[low + 2] - a[low] + 2 * _MARGIN
        other_area *= b[low + 2] - b[low] + 2 * _MARGIN
    return intersection, area, other_area
