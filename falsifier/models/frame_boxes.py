"""A detector's boxes for one frame, before the classes with no category are dropped."""

from dataclasses import dataclass

import numpy as np

from falsifier.loop.detections import Detections
from falsifier.world.state import CATEGORIES


@dataclass(frozen=True)
class FrameBoxes:
    """The N boxes of one frame, of every class that the model has."""

    boxes: np.ndarray  # (N, 4): left, top, right, bottom, in the frame's pixels
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,): indices into CATEGORIES, or -1 for a class that maps to none
    class_names: np.ndarray  # (N,): as the model names them

    @staticmethod
    def from_detections(detections: Detections) -> "FrameBoxes":
        """Return the boxes of a batch of one frame."""
        boxes, scores, labels = (values[detections.valid] for values in vars(detections).values())
        return FrameBoxes(boxes, scores, labels, np.array(CATEGORIES)[labels])

    def select_road_users(self) -> Detections:
        """Return the boxes that have a category, as a batch of one frame."""
        is_mapped = self.labels >= 0
        return Detections(self.boxes[is_mapped][None], self.scores[is_mapped][None], self.labels[is_mapped][None])
