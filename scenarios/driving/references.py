"""The model-free perception that a driving failure is replayed on, to find its blame."""

from dataclasses import replace

import numpy as np

from falsifier.loop.detections import Detections, Labels
from falsifier.loop.ground_truth import MIN_CONTRAST, find_shown_actors, limit_batch_pixels
from falsifier.loop.protocols import Renderer, StateReader
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.driving.steering import LOOKAHEAD, compute_lane_offsets
from falsifier.world.state import CATEGORIES, WorldState

BOX_TOLERANCE_PIXELS = 0.25
"""The error of each edge of a box that no detector in `benchmarks/blame_limits.py` beats, as a median."""

LANE_TOLERANCE_METRES = 0.015
"""The same for the lane's middle."""

MIN_VISIBLE_FRACTION = 0.25
"""An actor is in sight if this much of it is in the frame and not hidden."""

_MAX_NARROW_WIDTH = 2.0  # metres: the brake takes the width of a person from its box, up to this
_LANE_SHIFT_METRES = 0.5
_LINE_PIXEL_SHARE = 0.002  # of a frame: about what one lane line covers within the look-ahead distances


def build_exact_detections_sensor(renderer: Renderer) -> StateReader:
    """The exact box of each actor in sight, in any light or weather. Its score is its visible fraction."""
    geometry = Rasteriser(renderer.camera)
    return lambda state: build_detections(state, geometry.render_labels(state))


def build_visible_detections_sensor(renderer: Renderer) -> StateReader:
    """Return `build_exact_detections_sensor`, of only those actors that the delivered frame shows."""
    detect_exact = build_exact_detections_sensor(renderer)

    def detect_visible(state: WorldState) -> Detections:
        exact = detect_exact(state)
        return replace(exact, scores=exact.scores * find_shown_actors(renderer, state, exact.valid))

    return detect_visible


def build_detections(state: WorldState, truth: Labels) -> Detections:
    """Return `truth` as detections. An obstacle with no class is reported as a person or, if it is wide, as a truck."""
    is_wide = state.actors.size[..., 1] > _MAX_NARROW_WIDTH
    substitutes = np.where(is_wide, CATEGORIES.index("truck"), CATEGORIES.index("person"))
    scores = truth.visible * (truth.visible >= MIN_VISIBLE_FRACTION)
    return Detections(truth.whole_boxes, scores, np.where(state.labels >= 0, state.labels, substitutes))


def pad_boxes(pixels: float, detections: Detections) -> Detections:
    """Move each edge outwards by `pixels`. A larger box seems nearer and wider, and a smaller one the opposite."""
    return replace(detections, boxes=detections.boxes + pixels * np.array([-1, -1, 1, 1]))


def build_visible_lane_sensor(renderer: Renderer) -> StateReader:
    """Return `compute_lane_offsets` where the delivered frame shows the lane, and a lane straight ahead where it does
    not.

    A frame shows the lane if it differs from the same frame with every lane line and road edge moved outwards.
    """
    pixel_count = max(round(_LINE_PIXEL_SHARE * renderer.camera.width * renderer.camera.height), 1)

    def measure_lane(state: WorldState) -> np.ndarray:
        moved = replace(state, road=replace(state.road, lane_width=state.road.lane_width + 2 * _LANE_SHIFT_METRES))
        change = renderer.render(state).astype(np.float32) - renderer.render(moved)
        energy = np.einsum("bhwc,bhwc->bhw", change, change).reshape(state.count, -1) / 3
        contrast = np.sqrt(np.partition(energy, -pixel_count, axis=1)[:, -pixel_count:].mean(1))
        return np.where(contrast[:, None] >= MIN_CONTRAST, compute_lane_offsets(state), np.zeros(len(LOOKAHEAD)))

    return limit_batch_pixels(renderer, measure_lane)
