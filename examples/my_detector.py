"""A detector of your own: one that takes whatever is strongly red for a car.

falsifier run stopped-car --set paint=red --detector examples/my_detector.py:detect
"""

import numpy as np


def detect(frames: np.ndarray) -> list[dict]:
    """From (B, height, width, 3) uint8 RGB frames to a dict for each. Call your own model here."""
    return [red_car(frame) for frame in frames]


def red_car(frame: np.ndarray) -> dict:
    red, green, blue = np.moveaxis(frame.astype(int), -1, 0)
    rows, columns = np.nonzero((red > 60) & (red > 2.5 * np.maximum(green, blue)))
    if len(rows) < 4:
        return {"boxes": [], "scores": [], "labels": []}
    top, bottom = rows.min(), rows.max() + 1
    wheels = 0.2 * (bottom - top)  # the paint ends above the road, and range is read from the bottom of a box
    return {"boxes": [[columns.min(), top, columns.max() + 1, bottom + wheels]], "scores": [0.9], "labels": ["car"]}
