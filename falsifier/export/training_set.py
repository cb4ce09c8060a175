"""A run's counterexamples as a training set."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.analysis.selection import select_by_ids
from falsifier.errors import InputError, make_unknown_name_error
from falsifier.export import frame_selection
from falsifier.export.dataset_writer import MAX_FRAMES, LabelledFrame, render_selections, write_frames
from falsifier.run_config import rebuild_subject
from falsifier.runs import Counterexample, Evaluator, Result, open_run
from falsifier.runs.store import DirectoryPath
from falsifier.runs.validation import validate_integer

FORMATS = ("coco", "yolo")
SPLITS = ("train", "val")
MAX_CANDIDATES = 100
_FRAMES_PER_UNIFORM_EPISODE = 4  # frames


@dataclass(frozen=True)
class Mix:
    """The composition of a training set.

    Args:
        frames: The maximum number of frames from a counterexample's own episode.
        variations: The number of scenes near each counterexample, with one frame each.
        ordinary: The fraction of all frames that comes from uniformly sampled scenes, in [0, 1).
        validation: The fraction of the counterexamples in the validation split, in [0, 1).
        candidates: The number of samples per variation, at most 100. Those with a high model error are preferred.

    Raises:
        InputError: A value is out of range.
    """

    frames: int = 6
    variations: int = 0
    ordinary: float = 0.0
    validation: float = 0.2
    candidates: int = 1

    def __post_init__(self) -> None:
        validate_integer("frames", self.frames)
        if validate_integer("candidates", self.candidates) > MAX_CANDIDATES:
            raise InputError(f"candidates must be at most {MAX_CANDIDATES}, not {self.candidates:,}.")
        validate_integer("variations", self.variations, minimum=0)
        for name in ("ordinary", "validation"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name} is a share: at least 0 and below 1, not {getattr(self, name)!r}.")


def export_frames(
    run: DirectoryPath | Result,
    out: str | Path,
    format: str = "coco",
    mix: Mix | None = None,
    *,
    size: str | tuple[int, int] | None = None,
    ids: Sequence[int] = (),
    maps: bool = False,
    seed: int = 0,
    progress: Callable[[int, int], None] = lambda done, max_count: None,
    **rig: Any,
) -> dict[str, int]:
    """Replay counterexamples, which executes the run's code, and write labelled frames of the perception errors.

    Args:
        run: A run directory or its result.
        out: The output directory.
        format: "coco" or "yolo".
        mix: The composition of the set; by default `Mix()`.
        size: The image size in pixels, as (width, height) or "WIDTHxHEIGHT"; by default the camera's.
        ids: The counterexamples to export; by default those that are blamed on perception.
        maps: Also write instance masks and depth maps, as `render` does.
        seed: The seed of the splits, the variations and the uniformly sampled scenes.
        progress: Called with the number of frames written so far and the estimated maximum.
        **rig: Overrides fields of the `Rig`, such as `device`.

    Returns:
        The number of frames in the splits "train" and "val".

    Raises:
        InputError: An argument is invalid, the scenario has no camera, there is no frame to export, the set could
            exceed 1,000,000 frames, or an output file exists.
    """
    if format not in FORMATS:
        raise make_unknown_name_error("format", format, FORMATS)
    result, mix = run if isinstance(run, Result) else open_run(run), mix or Mix()
    failures = select_by_ids(result, ids) if ids else select_perception_failures(result)
    subject = result.subject if result.subject and not rig else rebuild_subject(result, **rig)
    frame_selection.require_camera_loop(subject)
    if not failures:
        raise InputError(
            "The run has no counterexample that is blamed on perception, so a model has nothing to learn from it. "
            "Name others with --id, or use `falsifier render` for ordinary scenes."
        )
    max_count = round(len(failures) * (mix.frames + mix.variations) / (1 - mix.ordinary))
    if max_count > MAX_FRAMES:
        raise InputError(f"The export could have {max_count:,} frames, but a dataset has at most {MAX_FRAMES:,}.")
    frames = generate_training_frames(subject, failures, mix, validate_integer("seed", seed, minimum=0), size)
    yolo, out = format == "yolo", Path(out).expanduser()
    return write_frames(
        frames, out, SPLITS, yolo=yolo, maps=maps, progress=lambda done: progress(done, max(done, max_count))
    )


def select_perception_failures(result: Result) -> list[Counterexample]:
    return [failure for failure in result.counterexamples if failure.blame == "perception"]


def generate_training_frames(
    subject: Evaluator,
    failures: Sequence[Counterexample],
    mix: Mix,
    seed: int,
    size: str | tuple[int, int] | None = None,
) -> Iterator[tuple[str, LabelledFrame]]:
    """Yield each frame with the name of its split. All frames of one counterexample or scene share a split.

    If no counterexample yields a validation frame, uniformly sampled scenes fill that split.
    """
    loop, rng = frame_selection.require_camera_loop(subject).watching(subject.rulebook), np.random.default_rng(seed)
    renderer: Any = loop.renderer
    if size is not None:
        renderer = replace(renderer, camera=renderer.camera.apply_settings({"size": size}))
    validation_count = min(int(np.ceil(mix.validation * len(failures))), len(failures) - 1)
    order, truth = rng.permutation(len(failures)), loop.replace_perception().compute_percepts
    training_count = 0
    for split, rows in zip(SPLITS, (order[validation_count:], order[:validation_count]), strict=True):
        subset = [failures[row] for row in rows]
        stream = frame_selection.select_failure_frames(
            loop, subject.space, subset, mix.frames, mix.variations, mix.candidates, rng
        )
        count = 0
        for frame in render_selections(stream, renderer, truth):
            if frame.metadata["kind"] == "counterexample" or not frame.is_blank:
                count += 1
                yield split, frame
        uniform_count = round(count * mix.ordinary / (1 - mix.ordinary))
        if split == "train":
            if not count:
                raise InputError(
                    f"The episodes of counterexamples {', '.join(str(failure.id) for failure in subset[:10])} end "
                    "before the model gets a frame, so the training set would be empty. Name others with --id."
                )
            training_count = count + uniform_count
        elif not count:
            uniform_count = min(math.ceil(training_count * mix.validation / (1 - mix.validation)), training_count)
        stream = frame_selection.select_uniform_frames(
            loop.replace_perception(), subject.space, uniform_count, _FRAMES_PER_UNIFORM_EPISODE, rng
        )
        yield from ((split, frame) for frame in render_selections(stream, renderer, truth))
