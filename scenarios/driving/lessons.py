"""Training tasks of the reference detector and lane model, and the detector's evaluation on random frames."""

from dataclasses import replace
from typing import Any

import numpy as np

from falsifier.loop.camera import Camera
from falsifier.loop.detections import compute_iou
from falsifier.loop.protocols import Perception
from falsifier.perception.networks import DetectorNetwork, RegressorNetwork
from falsifier.perception.training import TrainingTask, compute_detection_loss, compute_regression_loss
from falsifier.renderers.meshes import CARS, MODELS
from falsifier.renderers.raster import Rasteriser
from falsifier.renderers.raster.light import compute_extinction
from falsifier.scenarios.driving.random_states import sample_states
from falsifier.scenarios.driving.steering import LOOKAHEAD, compute_lane_offsets
from falsifier.world.state import CATEGORIES

CLEAR_DAYLIGHT: dict[str, Any] = {"fog": 0, "rain": 0, "sun_elevation": (15, 80)}

_GROUPS = {"car": CARS, "truck": ("truck",), "adult": ("adult",), "child": ("child",), "cyclist": ("cyclist",)}


def _sample_detection_batch(count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """A third of the batches come from another camera than the usual one, so that a user can move it."""
    moved = Camera(fov=rng.uniform(45, 90), z=rng.uniform(1.1, 1.9), pitch=rng.uniform(-1, 6), roll=rng.normal(0, 1))
    camera = moved if rng.random() < 0.35 else Camera()
    if rng.random() < 0.7:  # all that is small and hard lies near the horizon, and a strip there costs half as much
        camera = replace(camera, height=camera.height // 2)
    renderer, state = Rasteriser(camera), sample_states(count, rng)
    truth, labels, conditions = renderer.render_labels(state), state.labels, state.conditions
    boxes = truth.whole_boxes * ((labels >= 0) & (truth.visible > 0))[..., None]
    distance = np.hypot(*state.to_ego_frame())
    optical_depth = compute_extinction(conditions.fog, conditions.rain)[:, None] * distance
    weights = compute_loss_weights(boxes, labels, truth.visible, distance) * (optical_depth < 4.5)
    return renderer.render(state), boxes, np.maximum(labels, 0), weights


def compute_loss_weights(
    boxes: np.ndarray, labels: np.ndarray, visible: np.ndarray, distance: np.ndarray
) -> np.ndarray:
    """Return each actor's loss weight (B, A). Near, unoccluded actors have the highest."""
    width, height = np.moveaxis(boxes[..., 2:] - boxes[..., :2], -1, 0)
    is_target = (visible > np.where(width * height > 1500, 0.05, 0.4)) & (height >= 3.5)
    is_clear = (visible > 0.8) & (distance < np.where(labels <= 1, 50, 35))
    return (is_target * np.where(is_clear, 1, 0.35)).astype(np.float32)


def _sample_lane_batch(count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    state = sample_states(count, rng, steering=True)
    return Rasteriser(Camera()).render(state), compute_lane_offsets(state)


DETECTOR = TrainingTask(DetectorNetwork, _sample_detection_batch, compute_detection_loss)
LANE = TrainingTask(lambda: RegressorNetwork(len(LOOKAHEAD)), _sample_lane_batch, compute_regression_loss)


def score_detector(
    detector: Perception, camera: Camera, frames: int, rng: np.random.Generator, within: float = 40, **conditions: Any
) -> dict[str, dict[str, float]]:
    """Recall and precision at IoU 0.5 for each kind of road user, and for `all`, on random traffic.

    A body is due if it is at least 95% visible and `within` so many metres. As in KITTI, the others are not scored, and
    nor is a box that lies on one of them. Every other box of the category counts against precision unless it is the one
    match of a body that is due: duplicates, loose boxes, and boxes on nothing at any distance.
    """
    renderer, counts = Rasteriser(camera), {name: np.zeros(3, int) for name in _GROUPS}
    for start in range(0, frames, 50):
        state = sample_states(min(50, frames - start), rng, **conditions)
        truth, detections = renderer.render_labels(state), detector(renderer.render(state))
        models = np.array([model.name for model in state.models] + [""])[state.actors.model]
        eye, _ = camera.compute_pose(state.ego)
        distance = np.hypot(state.actors.x - eye[:, :1], state.actors.y - eye[:, 1:2])
        is_clear, fit = (truth.visible >= 0.95) & (distance <= within), compute_iou(detections.boxes, truth.boxes)
        loose = np.maximum(fit, compute_iou(detections.boxes, truth.whole_boxes))
        for name, members in _GROUPS.items():
            expected = is_clear & np.isin(models, members)
            predicted = detections.valid & (detections.labels == CATEGORIES.index(MODELS[members[0]].category or ""))
            matches = (fit >= 0.5) & predicted[..., None] & expected[:, None]
            others = (loose * (~expected & (truth.visible > 0))[:, None]).max(2)
            scored = matches.any(2) | (predicted & (others <= np.maximum((loose * expected[:, None]).max(2), 0.1)))
            counts[name] += matches.any(1).sum(), expected.sum(), scored.sum()
    counts["all"] = np.sum(list(counts.values()), 0)
    return {
        name: {"recall": hits / max(expected, 1), "precision": hits / max(predicted, 1), "count": int(expected)}
        for name, (hits, expected, predicted) in counts.items()
    }
