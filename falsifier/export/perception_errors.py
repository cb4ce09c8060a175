"""Scores the steps of a failure by their perception error and its influence on the ego's commands."""

import numpy as np

from falsifier.core.chunking import HOST_PIXELS, AdaptiveChunker
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.loop.detections import Detections, compute_iou
from falsifier.loop.ground_truth import render_ground_truth
from falsifier.loop.protocols import Renderer
from falsifier.loop.recording import RecordedStep, Recording, record_episodes
from falsifier.space import Scenes
from falsifier.world.state import WorldState

_DECAY_SECONDS = 0.45  # the time constant of a wrong percept's influence on the controller
_MIN_INFLUENCE = 0.05  # relative to the episode's maximum influence
_MIN_GAP_SECONDS = 0.3  # frames that are closer in time are near-duplicates
_MIN_RELATIVE_SCORE = 0.2  # relative to the episode's maximum score


def extract_ego_commands(recording: Recording) -> np.ndarray:
    """(B, T, 2): the ego's acceleration and steering, and 0 once an episode has ended."""
    episodes, steps = np.nonzero(np.arange(len(recording.trace["time"])) < recording.trace["length"][:, None])
    values = np.zeros((len(recording.trace["length"]), len(recording.trace["time"]), 2))
    for members, instant in recording.iterate_steps(episodes, steps):
        ego = instant.state.ego
        values[episodes[members], steps[members]] = np.stack([ego.acceleration, ego.steering], 1)
    return values


def score_perception_errors(loop: ClosedLoop, scenes: Scenes, failure: Recording) -> np.ndarray:
    """Return the perception error at each step of `failure` times its influence, shape (B, T).

    Influence is the deviation of the ego's commands, at that step or shortly after, from those with true perception.
    """
    perceived = np.arange(len(failure.trace["time"])) < failure.trace["length"][:, None] - 1
    deviation = (
        np.abs(
            extract_ego_commands(failure) - extract_ego_commands(record_episodes(loop.replace_perception(), scenes))
        )[:, 1:]
        * perceived[:, :-1, None]
    )
    influence = np.pad((deviation / (deviation.max(1, keepdims=True) + 1e-9)).max(2), ((0, 0), (0, 1)))
    for step in reversed(range(influence.shape[1] - 1)):
        later = influence[:, step + 1] * np.exp(-loop.world.step_seconds / _DECAY_SECONDS)
        influence[:, step] = np.maximum(influence[:, step], later)
    # If true perception does not change the commands, weight later steps higher.
    influence[~influence.any(1)] = (perceived.cumsum(1) / failure.trace["length"][:, None])[~influence.any(1)]
    episodes, steps = np.nonzero(perceived & (influence > _MIN_INFLUENCE))
    scores = np.zeros(perceived.shape)
    for members, instant in failure.iterate_steps(episodes, steps):
        # The epsilon gives a failure with no perception error a non-zero score, so that it still yields frames.
        scores[episodes[members], steps[members]] = compute_perception_error(loop, instant) + 1e-9
    return scores * influence


def select_worst_steps(scores: np.ndarray, time: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return episode and step indices of up to `count` top scores per episode, `_MIN_GAP_SECONDS` or more apart."""
    remaining, chosen = (
        scores * (scores >= _MIN_RELATIVE_SCORE * scores.max(1, keepdims=True)),
        np.zeros(scores.shape, bool),
    )
    for _ in range(min(count, len(time))):
        worst = remaining.argmax(1)
        chosen[np.arange(len(remaining)), worst] |= remaining.any(1)
        remaining = remaining * (np.abs(time - time[worst, None]) > _MIN_GAP_SECONDS - 1e-6)
    episodes, steps = np.nonzero(chosen)
    return episodes, steps


def compute_perception_error(loop: ClosedLoop, instant: RecordedStep) -> np.ndarray:
    """Return the perception error, shape (B,). For a detector it is the largest error of a missed or reported box."""
    state, percepts = instant.state, instant.percepts
    if not isinstance(percepts, Detections):
        return np.linalg.norm(percepts - loop.replace_perception().compute_percepts(state), axis=1)
    camera = loop.renderer.camera
    chunker = AdaptiveChunker(max(HOST_PIXELS // (camera.width * camera.height), 1))
    return np.concatenate(
        chunker.map_chunks(
            lambda rows: _compute_max_box_error(loop.renderer, state.select_chunk(rows), percepts.take(rows)),
            state.count,
        )
    )


def _compute_max_box_error(renderer: Renderer, state: WorldState, percepts: Detections) -> np.ndarray:
    rendered, (ahead, left) = render_ground_truth(renderer, state), state.to_ego_frame()
    truth = rendered.labels
    overlap = np.maximum(compute_iou(percepts.boxes, truth.whole_boxes), compute_iou(percepts.boxes, truth.boxes))
    overlap *= percepts.valid[..., None] * (state.labels >= 0)[:, None]
    is_expected = (state.labels >= 0) & rendered.is_shown & (truth.visible > 0.4)
    missed = is_expected * (1 - overlap.max(1, initial=0)) / (1 + (ahead / 60) ** 2 + (left / 5) ** 2)
    misplaced = percepts.valid * np.minimum((1 - overlap.max(2, initial=0)) / 0.8, 1) ** 2
    return np.maximum(missed.max(1, initial=0), misplaced.max(1, initial=0))
