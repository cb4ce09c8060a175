"""Monocular ranging: the ground position of each detected box."""

from dataclasses import dataclass

import numpy as np

from falsifier.core.array_trees import Batch
from falsifier.loop.camera import Camera
from falsifier.loop.detections import Detections
from falsifier.scenarios.driving.dynamics import EGO_LENGTH
from falsifier.world.state import CATEGORIES

# What is typical of each category: length, width, and how far its near end overhangs the point where it meets the road.
_TYPICAL = {
    "car": (4.0, 1.8, 0.7),
    "truck": (7.0, 2.4, 1.3),
    "bus": (10.0, 2.5, 1.8),
    "person": (0.0, 0.5, 0.1),
    "bicycle": (0.0, 0.6, 0.2),
    "motorcycle": (0.0, 0.8, 0.3),
}
_LENGTH, _WIDTH, _OVERHANG = np.array([_TYPICAL[name] for name in CATEGORIES]).T
_MAX_RANGE = 120.0
_VEHICLE_EDGE, _PERSON_EDGE = 0.0015, 0.004  # radians; feet and thin wheels are harder to place than tyres


@dataclass(frozen=True)
class RangeMeasurements(Batch):
    """Shapes are (B, K), as in Detections."""

    valid: np.ndarray
    ahead: np.ndarray  # from the ego's bumper to the near end
    left: np.ndarray  # of its middle
    half_width: np.ndarray
    ahead_error: np.ndarray  # standard deviations
    left_error: np.ndarray
    vehicle: np.ndarray


def estimate_positions(detections: Detections, camera: Camera) -> RangeMeasurements:
    """The bottom of a box lies on the ground, so its range is the camera's height over the slope of the ray to it."""
    left, top, right, bottom = np.moveaxis(detections.boxes.astype(float), -1, 0)
    length, width = _LENGTH[detections.labels], _WIDTH[detections.labels]
    foot = camera.compute_ray((left + right) / 2, bottom)
    depth = camera.z * foot[..., 0] / np.maximum(-foot[..., 2], 1e-4)
    near = np.maximum(depth - _OVERHANG[detections.labels], 0.5)
    slopes = [
        ray[..., 1] / np.maximum(ray[..., 0], 1e-3)
        for ray in (camera.compute_ray(left, bottom), camera.compute_ray(right, bottom))
    ]
    # A vehicle that is wholly to one side shows its flank, so the inner edge of its box is its far corner.
    left_edge = slopes[0] * (near + length * (slopes[0] < 0))
    right_edge = slopes[1] * (near + length * (slopes[1] > 0))
    # A model's box seldom ends exactly at the edge of the frame that cuts its body.
    slack = 1 + 0.15 * (right - left)
    cut_left, cut_right = left < slack, right > camera.width - slack
    cut_below = bottom > camera.height - 1 - 0.05 * (bottom - top)
    half_width = np.where(length > 0, width, np.clip(left_edge - right_edge, width, 2.0)) / 2
    by_left, by_right = left_edge - half_width, right_edge + half_width
    middle = np.where(cut_left == cut_right, (by_left + by_right) / 2, np.where(cut_left, by_right, by_left))
    # An edge is taken to be off by a small angle, plus a little of the box's own size.
    angle = np.where(length > 0, _VEHICLE_EDGE, _PERSON_EDGE) + 0.012 * (bottom - top) / camera.focal
    ahead_error = angle * depth**2 / camera.z + np.where(cut_below | cut_left | cut_right, 1.5, 0.03)
    left_error = 0.03 + _PERSON_EDGE * depth + np.abs(middle) * ahead_error / near
    left_error += 0.6 * (length > 0) * (cut_left != cut_right)  # only its far corner is left to go by
    valid = detections.valid & (depth < _MAX_RANGE) & (foot[..., 0] > 0)
    return RangeMeasurements(
        valid, near + camera.x - EGO_LENGTH / 2, middle + camera.y, half_width, ahead_error, left_error, length > 0
    )
