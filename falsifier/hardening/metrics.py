"""Model metrics: closed-loop failure rates, and accuracy on uniformly sampled frames."""

from collections.abc import Callable

import numpy as np

from falsifier.analysis.binomial import ProportionEstimate
from falsifier.export import frame_selection
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.runs import Episodes, Evaluator, Outcome
from falsifier.scenarios.driving.lessons import CLEAR_DAYLIGHT, score_detector
from falsifier.space import Space

_MIN_BATCH_SIZE = 256


def evaluate_uniform_scenes(
    subject: Evaluator, count: int, seed: int, progress: Callable[[float], None] = lambda share: None
) -> Episodes:
    """Evaluate `count` uniformly sampled scenes. They depend only on `seed`, and no search or export uses them."""
    scenes = subject.space.sample(count, np.random.default_rng([seed, 1]))
    parts, batch_size = [], max(_MIN_BATCH_SIZE, 2 * frame_selection.require_camera_loop(subject).preferred_batch_size)
    for rows in np.array_split(np.arange(count), -(-count // batch_size)):
        progress(rows[0] / count)
        parts.append(subject.judge(scenes.take(rows)))
    return Episodes.from_parts(parts)


def compute_failure_rates(episodes: Episodes) -> tuple[ProportionEstimate, ProportionEstimate]:
    """Return the proportions of admissible episodes that did not pass, and that are blamed on perception.

    An episode with no verdict counts as a failure, so that raising on hard scenes cannot improve a model's rate.
    """
    is_admissible = episodes.outcome != Outcome.rejected
    total, unsafe_count = int(is_admissible.sum()), int((is_admissible & ~episodes.passed).sum())
    return ProportionEstimate.from_counts(unsafe_count, total), ProportionEstimate.from_counts(
        int((episodes.blame == "perception").sum()), total
    )


def measure_accuracy(loop: ClosedLoop, space: Space, frames: int, seed: int) -> dict[str, float]:
    """A detector's `recall` and `precision` in random traffic by day; another model's mean `error` in the scenario."""
    rng = np.random.default_rng([seed, 2])
    if loop.job.task == "detector":
        scores = score_detector(loop.perceive_frames, loop.renderer.camera, frames, rng, **CLEAR_DAYLIGHT)["all"]
        return {name: float(scores[name]) for name in ("recall", "precision")}
    ideal = loop.replace_perception()
    states = (selection.state for selection in frame_selection.select_uniform_frames(ideal, space, frames, 8, rng))
    return {
        "error": float(
            np.concatenate([np.abs(loop.compute_percepts(s) - ideal.compute_percepts(s)) for s in states]).mean()
        )
    }
