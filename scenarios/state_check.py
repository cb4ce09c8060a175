"""Finds a model whose result for a frame depends on earlier frames, or on the other frames of its batch.

Each trial compares two distances that have the same distribution if the model is stateless, however random it is. State
makes the first one larger every time. A model is refused after a run of such trials, and cleared by one opposite trial.
"""

from collections import Counter
from typing import Any

import numpy as np

from falsifier.errors import InputError
from falsifier.loop.detections import Detections

_TOLERANCE = 0.01  # of `_compute_distance`; rounding stays below it
_REQUIRED_TRIALS = 14  # a random, stateless model passes each test this often in a row with probability 2**-14
_MAX_TRIALS = 28

_RESET_HINT = (
    "Give it a reset() method that clears its state (for a function, set function.reset). It is then reset before each "
    "episode, and gets that episode's frames alone and in order."
)


def check_independence(perception: Any, frame: np.ndarray, empty_frame: np.ndarray) -> None:
    """Raise InputError if the result for a frame depends on other frames. A deterministic model gets one trial.

    Args:
        perception: The model. If it has `reset`, that is called before each frame, and must clear all state.
        frame: (height, width, 3) uint8, with something that the model responds to.
        empty_frame: The same view with no actors.
    """
    positive_counts: Counter[str] = Counter()
    cleared: set[str] = set()
    for trial_index in range(_MAX_TRIALS):
        for test, excess in _run_trial(perception, frame, empty_frame, trial_index).items():
            if excess < -_TOLERANCE:
                cleared.add(test)
            positive_counts[test] += excess > _TOLERANCE
        required = _REQUIRED_TRIALS - (_MAX_TRIALS - 1 - trial_index)
        suspects = [
            test for test, count in positive_counts.items() if count >= max(1, required) and test not in cleared
        ]
        if not suspects:
            return
        for test in suspects:
            if positive_counts[test] >= _REQUIRED_TRIALS:
                raise InputError(_describe_dependence(perception, test))


def _run_trial(perception: Any, frame: np.ndarray, empty_frame: np.ndarray, trial_index: int) -> dict[str, float]:
    """Return for each test the distance that state would enlarge, less the one that it would not."""
    width = frame.shape[1]
    reset = getattr(perception, "reset", None)

    def shift_frame(image: np.ndarray, fraction: float) -> np.ndarray:
        return np.roll(image, round(fraction * width), axis=1)

    def run_model(*frames: np.ndarray) -> list[Any]:
        if reset:
            reset()
        try:
            percepts = perception(np.stack(frames))
        except InputError:
            raise
        except Exception:  # the scenario need not hold these frames
            return [None] * len(frames)
        return [_get_rows(percepts, index, width) for index in range(len(frames))]

    # Each trial moves the actor, so that a tracker takes it for a new object.
    shift = (trial_index * 0.236 + 0.25) % 0.5 - 0.25
    target, neighbor, empty = shift_frame(frame, shift), shift_frame(frame, shift + 0.12), shift_frame(empty_frame, 0.4)
    results = [run_model(each)[0] for each in (neighbor, empty, *[target] * 5, empty)]
    _, empty_before, first, _, _, previous, last, empty_after = results
    noise = _compute_distance(previous, last)
    excess = {
        "settling": _compute_distance(first, last) - noise,
        "holding": _compute_distance(empty_before, last) - _compute_distance(empty_after, last),
    }
    if perception.options.batch != 1:
        _, batched, batched_empty = run_model(target // 4, target, empty)
        if batched is not None:
            difference = _compute_distance(batched, last) + _compute_distance(batched_empty, empty_after)
            excess["batch"] = difference - noise - _compute_distance(empty_before, empty_after)
    return excess


def _get_rows(percepts: Any, index: int, width: int) -> np.ndarray:
    """Return one frame's percepts as rows of numbers, scaled so that a change of 1 is a large one."""
    if not isinstance(percepts, Detections):
        return np.arcsinh(percepts[index : index + 1])
    rows = np.column_stack([percepts.boxes[index] / width, percepts.scores[index] / 4, percepts.labels[index]])
    return rows[percepts.valid[index]]


def _compute_distance(first: np.ndarray | None, second: np.ndarray | None) -> float:
    """Return the sum over the rows of each result of the distance, at most 1, to the nearest row of the other."""
    if first is None or second is None:
        return float(first is not second)
    distances = np.abs(first[:, None] - second[None]).max(-1, initial=0)
    nearest = np.concatenate([distances.min(0, initial=1), distances.min(1, initial=1)])
    return float(nearest[nearest > _TOLERANCE].sum())


def _describe_dependence(perception: Any, test: str) -> str:
    if hasattr(perception, "reset"):
        return (
            "The model's result for a frame depends on the frames that it got before reset(), so one episode would "
            "change the next. Make reset() clear all of its state."
        )
    if test == "batch":
        return (
            "The model's result for a frame depends on the other frames of its batch, which belong to other episodes. "
            f"Add --detector-option batch=1. If it keeps state between calls: {_RESET_HINT}"
        )
    return (
        "The model keeps state: its result for a frame depends on the frames that it got before, which may belong to "
        f"other episodes. {_RESET_HINT}"
    )
