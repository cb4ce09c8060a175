"""Stores and loads the recorded episodes of a run. docs/reports.md defines their format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from falsifier.errors import InputError
from falsifier.runs.store import DirectoryPath, add_document, read_document

FORMAT = 1
_DOCUMENT = "clips"


@dataclass(frozen=True)
class Clip:
    id: int
    outcome: str  # when it was recorded
    explanation: str
    decided: float | None  # the time that decided the leading rule
    time: list[float]
    signals: dict[str, list[Any]]
    film: dict[str, Any] | None = None  # the camera's frames, their boxes, and the view from above


def store_clips(run: DirectoryPath, clips: Sequence[Clip]) -> None:
    add_document(run, _DOCUMENT, {"format": FORMAT, "clips": list(map(vars, clips))})


def load_clips(run: DirectoryPath) -> list[Clip] | None:
    def parse_clips(stored: Any) -> list[Clip]:
        if stored["format"] > FORMAT:
            raise InputError(
                f"The recordings in {run} have format {stored['format']}, newer than this release reads ({FORMAT}). "
                "Upgrade falsifier."
            )
        clips = [Clip(**{field.name: clip[field.name] for field in fields(Clip)}) for clip in stored["clips"]]
        for clip in clips:
            if not clip.time or any(len(values) != len(clip.time) for values in clip.signals.values()):
                raise ValueError(f"episode {clip.id} has no samples, or a signal whose length differs from `time`")
        return clips

    return read_document(run, _DOCUMENT, parse_clips)
