"""Labelled frames of a scenario's scenes, drawn uniformly."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from falsifier.errors import InputError
from falsifier.export.dataset_writer import MAX_FRAMES, render_selections, write_frames
from falsifier.export.frame_selection import require_camera_loop, select_uniform_frames
from falsifier.run_config import Setup


def render(
    setup: Setup,
    count: int,
    out: str | Path,
    *,
    seed: int = 0,
    maps: bool = False,
    progress: Callable[[int], None] = lambda done: None,
) -> Path:
    """Render labelled frames, each at a random step of its own uniformly sampled scene.

    Args:
        setup: The scenario and system. Episodes use true perception unless it names a detector.
        count: The number of frames, from 1 to 1,000,000.
        out: The output directory. It gets `images/` and, last, `annotations.json`.
        seed: The non-negative seed of the scenes and steps.
        maps: Also write `masks/` (16-bit PNG) and `depths/` (float32 .npy, in metres), each of shape (H, W).
        progress: Called with the number of frames written so far.

    Returns:
        The path of `out/annotations.json`.

    Raises:
        InputError: `count` or `seed` is out of range, the scenario has no camera, or an output file exists.
    """
    out = Path(out).expanduser()
    if not 1 <= count <= MAX_FRAMES or seed < 0:
        raise InputError(f"The count must be from 1 to {MAX_FRAMES:,} and the seed 0 or more, not {count} and {seed}.")
    subject = replace(setup, rig=replace(setup.rig, detector=setup.rig.detector or "truth")).build()
    loop = require_camera_loop(subject)
    subject.preflight()
    stream = select_uniform_frames(loop, subject.space, count, 1, np.random.default_rng(seed))
    frames = (
        ("annotations", frame)
        for frame in render_selections(stream, loop.renderer, loop.replace_perception().compute_percepts)
    )
    write_frames(frames, out, ["annotations"], maps=maps, progress=progress)
    return out / "annotations.json"
