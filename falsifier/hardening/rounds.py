"""`harden()`: falsify, augment, fine-tune, and falsify again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.errors import InputError, make_unknown_name_error
from falsifier.export.dataset_writer import MAX_FRAMES
from falsifier.export.frame_selection import require_camera_loop
from falsifier.export.training_set import FORMATS, Mix, export_frames, select_perception_failures
from falsifier.files import check_paths_absent, wrap_write_errors, write_atomically
from falsifier.hardening.html_report import render_page
from falsifier.hardening.metrics import compute_failure_rates, evaluate_uniform_scenes, measure_accuracy
from falsifier.hardening.results import Hardening, RoundResult
from falsifier.hardening.trainers import Trainer, create_reference_trainer, wrap_user_trainer
from falsifier.models.source import ModelSource
from falsifier.run_config import Setup
from falsifier.runs import Episodes, Result, strict_json
from falsifier.runs.episodes import PERCEPTION
from falsifier.runs.run import build_metadata, execute_run
from falsifier.runs.validation import validate_integer

MAX_TRIALS = 1_000_000
_MAX_ACCURACY_FRAMES = 4000  # these frames show about 13,000 road users
_UNIFORM_FRACTION = 0.35  # of the exported frames; they cover failure modes that a short search missed
VALIDATION_FRACTION = 0.1
_CANDIDATE_COUNT = 3
_MIN_FRAMES_PER_FAILURE = 6  # also the number of exported frames per frame of the original episode

ProgressCallback = Callable[[str, float], None]


@dataclass(frozen=True)
class Effort:
    """The compute budget of one round of `harden`.

    Args:
        budget: The number of episodes of each search.
        frames: The approximate number of exported frames, at most 1,000,000.
        steps: The number of training batches of 32 frames, for a reference model.
        trials: The number of held-out scenes on which the failure rate is measured, at most 1,000,000.

    Raises:
        InputError: A value is not a positive integer, or exceeds its limit.
    """

    budget: int = 400
    frames: int = 4000
    steps: int = 1000
    trials: int = 500

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            validate_integer(name, value)
        for name, limit in (("frames", MAX_FRAMES), ("trials", MAX_TRIALS)):
            if getattr(self, name) > limit:
                raise InputError(f"{name} must be at most {limit:,}, not {getattr(self, name):,}.")


def harden(
    setup: Setup | str,
    out: str | Path,
    rounds: int = 1,
    effort: Effort | None = None,
    *,
    train: str | Trainer | None = None,
    format: str = "coco",
    seed: int = 0,
    workers: int | None = None,
    progress: ProgressCallback = lambda stage, share: None,
) -> Hardening:
    """Fine-tune a model on its own failures, and measure it before and after each round.

    Args:
        setup: The scenario and the model, or the name of a scenario.
        out: The output directory, for each round's data, weights and run, `summary.json` and `report.html`.
        rounds: The maximum number of training rounds.
        effort: The budget of each round; by default `Effort()`.
        train: A function `train(model, data, out)` that returns the new model, or its "file.py:name". It receives the
            model as `Rig.detector` holds it, the data directories of all rounds so far, and an empty directory.
            Optional for a reference model.
        format: The format of the training data, "coco" or "yolo".
        seed: The seed of the searches, the exports, the training and the held-out scenes.
        workers: As for `falsify`.
        progress: Called with the name of the current stage and its completed fraction.

    Returns:
        The model and the metrics of each round.

    Raises:
        InputError: An argument is invalid, the model cannot be trained, or `out` contains an earlier result.
        SystemUnderTestError: The system could not start.
    """
    setup, directory = setup if isinstance(setup, Setup) else Setup(setup), Path(out).expanduser()
    rounds, seed, effort = (
        validate_integer("rounds", rounds),
        validate_integer("seed", seed, minimum=0),
        effort or Effort(),
    )
    if format not in FORMATS:
        raise make_unknown_name_error("format", format, FORMATS)
    check_paths_absent(directory / "summary.json", directory / "report.html", *directory.glob("round-*"))
    trainer = _resolve_trainer(setup, train, effort.steps, seed, progress)
    data: list[Path] = []
    completed: list[RoundResult] = []
    frames, baseline, result = 0, None, None
    for number in range(rounds + 1):
        round_directory = directory / f"round-{number}"
        if result:
            data.append(round_directory / "data")
            frames = export_training_data(result, data[-1], effort.frames, format, seed + number, progress)
            with wrap_write_errors(round_directory):
                (round_directory / "model").mkdir()
            setup = replace_model(setup, trainer(setup.rig.detector, data, round_directory / "model"))
        result, episodes, scores = evaluate_model(
            setup, round_directory / "run", effort, seed, seed + number, workers, progress
        )
        baseline, failure_count = baseline or episodes, len(select_perception_failures(result))
        changes = int((baseline.failed & episodes.passed).sum()), int((baseline.passed & episodes.failed).sum())
        measures = (*compute_failure_rates(episodes), *changes, scores)
        completed.append(
            RoundResult(
                number, setup.rig.detector, frames, round_directory / "run", result.episodes, failure_count, *measures
            )
        )
        hardening = Hardening(directory, tuple(completed))
        write_atomically(directory / "summary.json", strict_json.to_json(hardening.describe()).encode())
        write_atomically(directory / "report.html", render_page(hardening, setup).encode(errors="replace"))
        if not failure_count:
            break
    return hardening


def replace_model(setup: Setup, model: Any) -> Setup:
    return replace(setup, rig=replace(setup.rig, detector=model))


def evaluate_model(
    setup: Setup,
    run: Path | None,
    effort: Effort,
    seed: int,
    search_seed: int,
    workers: int | None,
    progress: ProgressCallback = lambda stage, share: None,
) -> tuple[Result, Episodes, dict[str, float]]:
    """Return a search's result, the episodes of the held-out scenes, and the accuracy on uniformly sampled frames."""
    with setup.spread(workers=workers, episodes=effort.budget + effort.trials) as subject:
        plan = setup.attach_to_metadata(
            build_metadata(subject, effort.budget, None, None, 0.1, search_seed, None, None, PERCEPTION)
        )
        result = execute_run(
            subject, plan, None, run, False, lambda t: progress("Searching", t.episodes / effort.budget)
        )
        if result.stopped == "interrupted":
            raise KeyboardInterrupt
        episodes = evaluate_uniform_scenes(subject, effort.trials, seed, lambda share: progress("Measuring", share))
    return (
        result,
        episodes,
        measure_accuracy(
            require_camera_loop(subject), subject.space, min(2 * effort.trials, _MAX_ACCURACY_FRAMES), seed
        ),
    )


def export_training_data(
    result: Result,
    out: Path,
    frames: int,
    format: str,
    seed: int,
    progress: ProgressCallback = lambda stage, share: None,
) -> int:
    """Write about `frames` frames, mostly variations of the counterexamples, and return the exact count."""
    failures, target_count = select_perception_failures(result), frames * (1 - _UNIFORM_FRACTION)
    per_failure = max(_MIN_FRAMES_PER_FAILURE, int(target_count / len(failures)))
    ids = (
        np.random.default_rng(seed)
        .permutation([failure.id for failure in failures])[: max(int(target_count / per_failure), 1)]
        .tolist()
    )
    original_count = min(per_failure // _MIN_FRAMES_PER_FAILURE, Mix.frames)
    mix = Mix(original_count, per_failure - original_count, _UNIFORM_FRACTION, VALIDATION_FRACTION, _CANDIDATE_COUNT)
    counts = export_frames(
        result, out, format, mix, ids=ids, seed=seed, progress=lambda n, limit: progress("Exporting", n / limit)
    )
    return sum(counts.values())


def _resolve_trainer(
    setup: Setup, train: str | Trainer | None, steps: int, seed: int, progress: ProgressCallback
) -> Trainer:
    """Return the training function. Raises InputError before the first search if the model cannot be trained."""
    if ModelSource.from_value(setup.rig.detector).kind == "truth":
        raise InputError("--detector truth makes no error, so there is nothing to harden.")
    task = require_camera_loop(setup.build()).job.task
    if train is not None:
        return wrap_user_trainer(train)
    if task is None:
        raise InputError("This scenario has no reference model. Name a training function with --train file.py:name.")
    return create_reference_trainer(setup.rig, task, steps, seed, lambda done: progress("Training", done / steps))
