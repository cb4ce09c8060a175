"""Replays selected episodes of a run as one batch, and records the clips for the report."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from falsifier.analysis.results import Analysis
from falsifier.analysis.selection import rank_near_misses, select_diverse
from falsifier.core.system import Trace
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.loop.detections import Detections
from falsifier.loop.recording import RecordedStep, Recording, record_episodes
from falsifier.monitors import Rulebook, Spec
from falsifier.monitors.downsampling import select_extreme_indices
from falsifier.report.clips import Clip, store_clips
from falsifier.runs import Counterexample, Result, traces
from falsifier.scenarios.driving.dynamics import EGO_LENGTH, EGO_WIDTH
from falsifier.world.state import CATEGORIES, WorldState
from falsifier.world.trajectories import extract_trajectories

MAX_CLIP_COUNT = 12
NEAR_MISS_COUNT = 3
MIN_CLARITY = 10  # the clarity at which a key frame clearly shows both the actor and the error
MAX_TRIANGLES = 3000
MAX_JPEG_BYTES = 700_000  # keeps a report small enough to send
MAX_FRAMES, MAX_SIDE, COLUMNS = 64, 384, 8
MAX_SIGNALS, SEGMENT_COUNT, MAX_BOXES = 6, 150, 20


def capture_clips(result: Result, analysis: Analysis | None) -> tuple[list[Clip], Recording | None]:
    """Record clips of diverse counterexamples, or of near misses if there are none, and store them with the run.

    Returns:
        The clips, and a recording with one row per clip if the system has a camera.
    """
    subject, selected = result.subject, select_diverse(_filter_by_clarity(result, analysis), analysis, MAX_CLIP_COUNT)
    assert subject
    if selected:
        order = {failure.id: index for index, failure in enumerate(result.counterexamples)}
        selected.sort(key=lambda failure: order[failure.id])
        ids, scenes = [failure.id for failure in selected], result.scenes(selected)
    else:
        history = result.history()
        rows = rank_near_misses(history.episodes)[:NEAR_MISS_COUNT]
        ids, scenes = (rows + 1).tolist(), subject.space.decode(history.points[rows], history.seeds[rows])
    if not ids:
        return [], None
    loop, rulebook, recording = subject.system, subject.rulebook, None
    if isinstance(loop, ClosedLoop):
        recording = record_episodes(loop.watching(rulebook), scenes)
        batch = traces.validate_trace(recording.trace, len(ids), rulebook.signals)
        clips = [
            _build_clip(
                id, rulebook, traces.extract_episode(batch, row), _encode_video(loop, recording.get_episode(row))
            )
            for row, id in enumerate(ids)
        ]
    else:
        clips = [
            _build_clip(id, rulebook, t, None) for id, t in zip(ids, subject.trace_scenes(scenes)[1], strict=True) if t
        ]
    if result.folder:
        store_clips(result.folder, clips)
    return clips, recording


def _filter_by_clarity(result: Result, analysis: Analysis | None) -> Result:
    """Return `result` without the counterexamples whose error is hard to see, if enough remain, one in each mode."""

    def get_clarity(failure: Counterexample) -> float:
        return ((failure.diagnosis or {}).get("key_frame") or {}).get("clarity", MIN_CLARITY)

    if len(result.target_counterexamples) <= MAX_CLIP_COUNT:
        return result
    clearest = sorted(result.target_counterexamples, key=get_clarity, reverse=True)
    kept = {
        member.id
        for index, member in enumerate(clearest)
        if index < MAX_CLIP_COUNT or get_clarity(member) >= MIN_CLARITY
    }
    ranks = {member.id: index for index, member in enumerate(clearest)}
    kept |= {
        min(mode.members, key=lambda id: ranks.get(id, len(ranks))) for mode in (analysis.modes if analysis else ())
    }
    return replace(result, counterexamples=tuple(member for member in result.counterexamples if member.id in kept))


def _build_clip(id: int, rulebook: Rulebook, trace: Trace, film: dict[str, Any] | None) -> Clip:
    verdicts = rulebook.check(trace)
    failed = verdicts.failed[0]
    rule = list(rulebook.rules.values())[failed.argmax() if failed.any() else verdicts.robustness[0].argmin()]
    numeric = [name for name, values in trace.items() if name != "time" and values.dtype.kind in "biuf"]
    names = sorted(numeric, key=lambda name: (name not in rulebook.signals, np.allclose(trace[name], trace[name][0])))
    signals = {name: np.asarray(trace[name], float) for name in names[:MAX_SIGNALS]}
    kept = select_extreme_indices(signals.values(), len(trace["time"]), SEGMENT_COUNT)
    return Clip(
        id=id,
        outcome="failed" if failed.any() else "inconclusive" if verdicts.inconclusive.any() else "passed",
        explanation=rulebook.explain(trace),
        decided=rule.explain(trace).time if isinstance(rule, Spec) else None,
        time=np.round(np.asarray(trace["time"], float)[kept], 9).tolist(),
        signals={name: [float(f"{value:.6g}") for value in values[kept]] for name, values in signals.items()},
        film=film,
    )


def _encode_video(loop: ClosedLoop, instants: Sequence[RecordedStep]) -> dict[str, Any]:
    sampled = [
        instants[i] for i in np.linspace(0, len(instants) - 1, min(MAX_FRAMES, len(instants))).round().astype(int)
    ]
    camera, states = loop.renderer.camera, [instant.state for instant in sampled]
    scale = min(1, MAX_SIDE / max(camera.width, camera.height))
    width, height = max(1, round(camera.width * scale)), max(1, round(camera.height * scale))
    sheet, truth = Image.new("RGB", (COLUMNS * width, -(-len(sampled) // COLUMNS) * height)), []
    for index, state in enumerate(states):
        frame = Image.fromarray(loop.renderer.render(state)[0]).resize((width, height))
        sheet.paste(frame, (index % COLUMNS * width, index // COLUMNS * height))
        labels = loop.renderer.render_labels(state)
        truth.append(_round_to_list(labels.boxes[labels.visible > 0][:MAX_BOXES] * scale))
    for quality in (80, 60, 40, 20):
        sheet.save(jpeg := io.BytesIO(), "JPEG", quality=quality)
        if jpeg.tell() <= MAX_JPEG_BYTES:
            break
    ego = (0.6, 0.5) if hasattr(loop.world, "robot") else (EGO_LENGTH, EGO_WIDTH)
    tracks = extract_trajectories(states, ego)
    return {
        "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
        "size": [width, height],
        "columns": COLUMNS,
        "time": [round(state.time, 6) for state in states],
        "truth": truth,
        "detected": [_serialise_detections(instant.percepts, scale) for instant in sampled],
        "bodies": [
            {"name": t.name, "size": t.size[:2], "poses": _round_to_list(np.stack([t.x, t.y, t.heading], 1), 3)}
            for t in tracks
        ],
        "asphalt": _get_road_triangles(states[0]),
        "lines": _compute_lane_lines(states[0], float(np.hypot(tracks[0].x, tracks[0].y).max())),
    }


def _serialise_detections(percepts: Any, scale: float) -> list[dict[str, Any]]:
    if not isinstance(percepts, Detections):
        return []
    boxes, scores, labels = (array[percepts.valid] for array in (percepts.boxes, percepts.scores, percepts.labels))
    return [
        {"box": _round_to_list(boxes[i] * scale), "label": CATEGORIES[labels[i]], "score": round(float(scores[i]), 2)}
        for i in np.argsort(-scores)[:MAX_BOXES]
    ]


def _get_road_triangles(state: WorldState) -> list[Any]:
    """Return the road-map triangles that are nearest to the ego."""
    if not state.town:
        return []
    distances = np.linalg.norm(state.town.asphalt - (state.ego.x[0], state.ego.y[0]), axis=-1).min(axis=1)
    return _round_to_list(state.town.asphalt[np.argsort(distances)[:MAX_TRIANGLES]])


def _compute_lane_lines(state: WorldState, distance: float) -> list[Any]:
    """The lane lines from the right edge to the left. A world on a map has none."""
    road = state.road
    if state.town:
        return []
    station = np.linspace(min(state.ego.x[0], 0) - 60, 1.6 * distance + 120, 80)[None]
    lanes = np.arange(-road.lanes_right[0] - 0.5, road.lanes_left[0] + 1)
    return [_round_to_list(np.stack(road.to_world(station, lane * road.lane_width[0])[:2], -1)[0], 2) for lane in lanes]


def _round_to_list(values: np.ndarray, digits: int = 1) -> Any:
    return np.round(values.astype(float), digits).tolist()
