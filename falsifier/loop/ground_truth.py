"""Renders frames with their labels, and measures the contrast and signal-to-noise ratio of each actor."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from falsifier.core.chunking import HOST_PIXELS, AdaptiveChunker
from falsifier.loop.detections import Labels, compute_iou
from falsifier.loop.protocols import Renderer
from falsifier.world.state import WorldState

MIN_SNR, MIN_CONTRAST = 5.0, 2.5
"""The visibility floor. docs/benchmarks.md has the evidence for it, from `benchmarks/blame_limits.py`.

A model is not blamed for missing an actor below it, and is not trained to report one.
"""

_ROUNDING = 0.5  # levels: the noise of a sensor that has none


@dataclass(frozen=True)
class LabelledFrames:
    """B frames of A actors."""

    frames: np.ndarray
    labels: Labels  # with masks and depths
    areas: np.ndarray  # (B, A), in pixels
    # (B, A): by how many levels of 255 an actor changes its pixels, as a root mean square. Fog, night and
    # over-exposure take it to 0 for an actor that nothing hides.
    contrast: np.ndarray
    # (B, A): its contrast times the root of its area, over the noise between neighbouring pixels of what lies behind it
    snr: np.ndarray
    mean_contrast: np.ndarray  # (B, A): as `contrast`, but a plain mean, which a few bright pixels raise much less

    @property
    def is_shown(self) -> np.ndarray:
        """(B, A) bool: which actors are above the visibility floor. Two faint lamps in fog do not show a car's box."""
        return is_above_floor(self.mean_contrast, self.snr)


def is_above_floor(contrast: np.ndarray, snr: np.ndarray) -> np.ndarray:
    """Whether a frame shows something. Clipping removes the noise, so `snr` alone would pass an over-exposed frame."""
    return (contrast >= MIN_CONTRAST) & (snr >= MIN_SNR)


def render_ground_truth(renderer: Renderer, state: WorldState) -> LabelledFrames:
    """Render and label `state`, and measure each actor against the same frame without it."""
    frames, labels = renderer.render(state), renderer.render_labels(state, maps=True)
    assert labels.masks is not None
    pixels, (count, actor_count) = np.flatnonzero(labels.masks), labels.visible.shape
    rows, offsets = np.divmod(pixels, labels.masks[0].size)
    actors = labels.masks.ravel()[pixels] - 1
    owners = rows * actor_count + actors
    areas = np.bincount(owners, minlength=count * actor_count)
    signal, noise, change_sum = np.zeros((3, len(areas)))
    layers = _assign_layers(labels.whole_boxes, areas.reshape(count, actor_count) > 0)
    for layer in range(layers.max(initial=-1) + 1):
        # The sensor's noise depends on the seed and the step alone, so it cancels in the difference.
        removed = layers == layer
        episodes, inside = np.flatnonzero(removed.any(1)), removed[rows, actors]
        background_state = replace(state, actors=replace(state.actors, model=np.where(removed, -1, state.actors.model)))
        backgrounds = renderer.render(background_state.take(episodes)).reshape(-1, 3)
        indices = np.searchsorted(episodes, rows[inside]) * labels.masks[0].size + offsets[inside]
        background = backgrounds[indices].astype(np.float32)
        neighbours = backgrounds[indices + np.where(indices % frames.shape[2], -1, 1)]
        energy, noise_energy = (
            np.square(other - background).mean(1) for other in (frames.reshape(-1, 3)[pixels[inside]], neighbours)
        )
        for total, values in ((signal, energy), (noise, noise_energy), (change_sum, np.sqrt(energy))):
            total += np.bincount(owners[inside], values, len(areas))
    size = np.maximum(areas, 1)
    contrast, snr = np.sqrt(signal / size), np.sqrt(signal / np.maximum(noise / size / 2, _ROUNDING**2))
    measures = areas, contrast, snr, change_sum / size
    return LabelledFrames(frames, labels, *(values.reshape(count, actor_count) for values in measures))


def find_shown_actors(renderer: Renderer, state: WorldState, candidates: np.ndarray) -> np.ndarray:
    """Return (B, A) bool: the `candidates`, (B, A) bool, that are above the visibility floor."""
    is_shown, rows = np.zeros_like(candidates), np.flatnonzero(candidates.any(1))
    if len(rows):
        is_shown[rows] = limit_batch_pixels(renderer, lambda part: render_ground_truth(renderer, part).is_shown)(
            state.take(rows)
        )
    return is_shown & candidates


def limit_batch_pixels(
    renderer: Renderer, measure: Callable[[WorldState], np.ndarray]
) -> Callable[[WorldState], np.ndarray]:
    """Return `measure`, which renders its states, applied in portions so that its memory does not grow with B."""
    chunker = AdaptiveChunker(max(HOST_PIXELS // (renderer.camera.width * renderer.camera.height), 1))
    return lambda state: np.concatenate(chunker.map_chunks(lambda rows: measure(state.select_chunk(rows)), state.count))


def _assign_layers(boxes: np.ndarray, present: np.ndarray) -> np.ndarray:
    """(B, A): a greedy colouring in which the actors of one layer do not overlap, so one render removes them all.

    An actor that is not `present` gets -1.
    """
    layers = np.full(present.shape, -1)
    for actor in np.flatnonzero(present.any(0)):
        rows, others = np.nonzero(compute_iou(boxes[:, actor, None], boxes[:, :actor])[:, 0] > 0)
        is_used = np.zeros((len(boxes), layers.max() + 3), bool)  # the last column absorbs -1
        is_used[rows, layers[rows, others]] = True
        layers[:, actor] = np.where(present[:, actor], is_used.argmin(1), -1)
    return layers
