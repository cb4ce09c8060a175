"""Classifies a detector's error in an episode as missed, late, misjudged or phantom, and gives its time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from falsifier.loop.detections import Detections, compute_iou
from falsifier.loop.ground_truth import render_ground_truth
from falsifier.loop.protocols import Renderer
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.driving import contact
from falsifier.scenarios.driving.dynamics import EGO_WIDTH
from falsifier.scenarios.driving.ranging import estimate_positions
from falsifier.scenarios.driving.references import MIN_VISIBLE_FRACTION, build_detections
from falsifier.world.state import CATEGORIES, WorldState, rotate_vector

Diagnosis = dict[str, Any]

_MATCH_IOU = 0.2  # IoU above which a box matches an actor
_CONFIRM_FRAMES = 3  # consecutive detections that confirm an actor
_MAX_MISSED_FRAMES = 5  # frames for which an actor in plain view may go unseen
_TIME_TO_ACT = 4.0  # seconds: what happened earlier than this before the closest approach is not blamed
_MIN_ERROR = 0.05  # metres: a smaller error of position is not reported
_GROSS_RANGE_ERROR = 0.15  # relative; a smaller range error ranks below a few missed frames
_MIN_EFFECT_SECONDS = 0.5  # an error that comes later than this before a crash did not cause it
_LOOKBACK_FRAMES = 10  # frames for which a sighting can still set off the brakes


class DetectionDiagnoser:
    def __init__(self, renderer: Renderer, count: int) -> None:
        self._renderer, self._geometry, self._count = renderer, Rasteriser(renderer.camera), count
        self._steps: list[dict[str, np.ndarray]] = []
        self._states: list[tuple[np.ndarray, WorldState]] = []

    def record_step(self, rows: np.ndarray, state: WorldState, percepts: Detections | None) -> None:
        if percepts is None:
            return
        camera, truth, labels = self._geometry.camera, self._geometry.render_labels(state), state.labels
        fit = np.maximum(compute_iou(percepts.boxes, truth.whole_boxes), compute_iou(percepts.boxes, truth.boxes))
        fit *= percepts.valid[..., None]
        predicted, actual = (
            estimate_positions(percepts, camera),
            estimate_positions(build_detections(state, truth), camera),
        )
        best = (fit > _MATCH_IOU) & (fit == fit.max(1, keepdims=True, initial=0))

        def compute_error(claim: np.ndarray, expected: np.ndarray) -> np.ndarray:
            return np.where(best, claim[..., None] - expected[:, None], 0).sum(1)

        in_path = predicted.valid & (np.abs(predicted.left) < predicted.half_width + EGO_WIDTH)
        boxes = contact.Footprints.from_state(state)
        threat = _predict_collisions(state, boxes)
        # A box around a cone beside the path reports a road user that is not there.
        is_real = (fit * ((labels >= 0) | threat)[:, None]).max(2, initial=0) > _MATCH_IOU
        phantoms = np.where(in_path & ~is_real, predicted.ahead, np.inf)
        nearest = phantoms.min(1, initial=np.inf)
        is_nearest = phantoms == nearest[:, None]
        step = {
            "present": state.actors.model >= 0,
            "in_view": truth.visible >= MIN_VISIBLE_FRACTION,
            "detected": best.any(1),
            "threat": threat,
            "gap": contact.compute_distance(boxes),
            "clearance": np.abs(boxes.y) - boxes.compute_extents()[1] - EGO_WIDTH / 2,
            "range_error": compute_error(predicted.ahead, actual.ahead),
            "side_error": compute_error(*(np.abs(each.left) - each.half_width for each in (predicted, actual))),
            "phantom": nearest,
            "phantom_label": np.where(is_nearest, percepts.labels, 0).max(1, initial=0),
            "phantom_box": np.where(is_nearest[..., None], percepts.boxes, 0).max(1, initial=0),
            "phantom_actor": np.where(is_nearest[..., None] & (fit > _MATCH_IOU), np.arange(fit.shape[2]), -1).max(
                (1, 2), initial=-1
            ),
            "box": truth.whole_boxes,
            "overlap": fit.max(1, initial=0),
        }
        self._steps.append({name: _scatter_rows(values, rows, self._count) for name, values in step.items()})
        self._states.append((rows, state))

    def build_diagnoses(self, trace: Mapping[str, Any]) -> list[Diagnosis | None]:
        if not self._steps:
            return [None] * self._count
        stacked = {name: np.stack([step[name] for step in self._steps], 1) for name in self._steps[0]}
        results = []
        for row, length in enumerate(trace["length"]):
            case = _EpisodeDiagnosis(
                self, row, trace["time"], **{name: each[row, : length - 1] for name, each in stacked.items()}
            )
            results.append(
                case.diagnose_episode(trace["collision"][row, length - 1] > 0, trace["brake"][row, 1:length])
            )
        return results

    def get_actor_name(self, row: int, step: int, actor: int) -> str:
        rows, state = self._states[step]
        model = state.models[state.actors.model[np.searchsorted(rows, row), actor]]
        return model.category or model.name

    def measure_visibility(self, row: int, step: int, actor: int) -> float:
        """The lesser of the actor's contrast and snr in that frame, or 0 if it is below the visibility floor."""
        rows, state = self._states[step]
        drawn = render_ground_truth(self._renderer, state.take(rows == row))
        return float(min(drawn.contrast[0, actor], drawn.snr[0, actor]) * drawn.is_shown[0, actor])


def _predict_collisions(state: WorldState, boxes: contact.Footprints) -> np.ndarray:
    """(B, A): the actors that the ego would soon hit if nobody changed their speed or course."""
    along, across = rotate_vector(state.actors.speed, np.zeros_like(boxes.x), boxes.heading)
    along -= state.ego.speed[:, None]
    return contact.detect_contacts(
        boxes, replace(boxes, x=boxes.x + along * _TIME_TO_ACT, y=boxes.y + across * _TIME_TO_ACT)
    )


def _describe_frame(step: int, box: np.ndarray) -> dict[str, Any]:
    """The key frame of a diagnosis: the step that shows the error best, and the box in which it lies."""
    return {"step": int(step), "box": np.round(box.astype(float), 1).tolist()}


def _scatter_rows(values: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    result = np.zeros((count, *values.shape[1:]), values.dtype)
    result[rows] = values
    return result


@dataclass(frozen=True)
class _EpisodeDiagnosis:
    """One episode. Shapes are (T, A) unless stated, with a row for each step in which the model saw a frame."""

    diagnoser: DetectionDiagnoser
    row: int
    time: np.ndarray  # more than T
    present: np.ndarray
    in_view: np.ndarray
    detected: np.ndarray
    threat: np.ndarray
    gap: np.ndarray
    clearance: np.ndarray  # beside the ego's path; negative within it
    range_error: np.ndarray  # positive if the model put it too far
    side_error: np.ndarray  # positive if too far from the ego's path
    phantom: np.ndarray  # (T,): the range of the nearest box by the ego's path that means no road user, or inf
    phantom_label: np.ndarray  # (T,)
    phantom_box: np.ndarray  # (T, 4)
    phantom_actor: np.ndarray  # (T,): the actor with no class on which it lies, or -1
    box: np.ndarray  # (T, A, 4): the true one
    overlap: np.ndarray  # its IoU with the best of the model's boxes

    def diagnose_episode(self, crashed: bool, brake: np.ndarray) -> Diagnosis | None:
        """Return the diagnosis. A missed detection can explain a near collision, but not unnecessary braking."""
        if not len(self.gap):
            return None
        if crashed:
            return self._diagnose_actor(int(self.gap[-1].argmin()), crashed)
        threats = (self.threat & self.present).any(0)
        if brake.any():
            idle = np.flatnonzero(brake[: brake.argmax()] == 0)
            onset = idle[-1] + 1 if len(idle) else 0  # of the hardest braking
            recent = np.arange(max(onset - _LOOKBACK_FRAMES, 0), onset + 1)
            if phantom := self._diagnose_false_positive(recent):
                return phantom
            if not threats.any():
                return self._diagnose_underestimate(recent)
        candidates = threats if threats.any() else self.present.any(0)
        if not candidates.any():
            return None
        return self._diagnose_actor(int(np.where(candidates, self.gap.min(0), np.inf).argmin()), crashed)

    def _diagnose_actor(self, actor: int, crashed: bool) -> Diagnosis | None:
        errors = self._compute_relative_errors(actor, crashed)
        is_gross = np.abs(errors).max() >= _GROSS_RANGE_ERROR
        if unseen := self._diagnose_miss(actor, min_frame_count=_MAX_MISSED_FRAMES if is_gross else 1):
            return unseen
        if not errors.any():
            return None
        step = int(np.abs(errors).argmax())
        error = self.range_error[step, actor]
        return self._describe_position_error(step, actor, error, "too far" if error > 0 else "too near")

    def _diagnose_false_positive(self, steps: np.ndarray) -> Diagnosis | None:
        for step in steps[np.isfinite(self.phantom[steps])]:
            claim = f"a {CATEGORIES[self.phantom_label[step]]} {self.phantom[step]:.0f} m ahead"
            error, key_frame = f"reported {claim} that was not there", _describe_frame(step, self.phantom_box[step])
            if (actor := self.phantom_actor[step]) >= 0:
                error = f"took a {self.diagnoser.get_actor_name(self.row, step, actor)} for {claim}"
                key_frame["clarity"] = round(self.diagnoser.measure_visibility(self.row, step, actor), 1)
            return self._build_diagnosis(
                "phantom", f"At {self.time[step]:.1f} s the detector {error}.", step, key_frame
            )
        return None

    def _diagnose_underestimate(self, steps: np.ndarray) -> Diagnosis | None:
        """Diagnose the position error that most reduced the relative lateral or longitudinal clearance of an actor."""
        beside = self.clearance[steps] > 0
        errors = np.where(beside, self.side_error[steps], self.range_error[steps])
        shares = errors / np.where(beside, self.clearance[steps] + 0.5, self.gap[steps] + 5)
        shares[errors > -_MIN_ERROR] = 0
        if shares.min(initial=0) == 0:
            return None
        index, actor = divmod(int(shares.argmin()), shares.shape[1])
        direction = "too near the ego's path" if beside[index, actor] else "too near"
        return self._describe_position_error(steps[index], actor, errors[index, actor], direction)

    def _diagnose_miss(self, actor: int, min_frame_count: int) -> Diagnosis | None:
        end, time, gap, detected = self._find_end_step(actor), self.time, self.gap[:, actor], self.detected[:, actor]
        expected_steps = np.flatnonzero(self.in_view[:end, actor] & (time[:end] >= time[end] - _TIME_TO_ACT))
        steady = np.flatnonzero(
            np.convolve(detected[:end], np.ones(_CONFIRM_FRAMES))[_CONFIRM_FRAMES - 1 :] == _CONFIRM_FRAMES
        )
        unseen = expected_steps[~detected[expected_steps]]
        unseen = unseen[time[unseen] <= time[end] - _MIN_EFFECT_SECONDS] if len(steady) else unseen
        if not len(expected_steps) or (len(steady) and len(unseen) < min_frame_count):
            return None
        name = self.diagnoser.get_actor_name(self.row, expected_steps[0], actor)
        if not len(steady):
            kind, step, text = "missed", expected_steps[0], f"The detector missed the {name}, in view from"
        elif (unseen < steady[0]).mean() >= 0.5:
            kind, step, text = "late", steady[0], f"The detector first saw the {name} steadily at"
        else:
            kind, step, text = "missed", unseen[0], f"The detector lost the {name} for {len(unseen)} frames from"
        text += f" {time[step]:.1f} s, {gap[step]:.0f} m away."
        missed = unseen[unseen < step] if kind == "late" else unseen
        missed = missed if len(missed) else expected_steps
        in_time = missed[time[missed] <= max(time[end] - _MIN_EFFECT_SECONDS, time[missed[0]])]
        visibility = np.array([self.diagnoser.measure_visibility(self.row, each, actor) for each in in_time])
        shown = in_time[visibility > 0]
        if not len(shown):
            text += f" Until {gap[in_time[-1]]:.0f} m the {name} was too faint to tell from the sensor's noise."
        elif kind == "late" or (shown[0] > in_time[0] and not len(steady)):
            text += f" The frames showed the {name} from {gap[shown[0]]:.0f} m."
        key_step = in_time[visibility.argmax()] if len(shown) else in_time[-1]
        return self._build_diagnosis(kind, text, step, self._describe_actor_frame(key_step, actor))

    def _compute_relative_errors(self, actor: int, crashed: bool) -> np.ndarray:
        """The range errors that could have mattered, as shares of the gap plus 5 m, up to the closest approach."""
        end = self._find_end_step(actor)
        errors = self.range_error[:end, actor] * (self.time[:end] >= self.time[end] - _TIME_TO_ACT)
        errors[np.abs(errors) < _MIN_ERROR] = 0
        if crashed and errors.max() > 0:  # an underestimated range only causes earlier braking
            errors = np.maximum(errors, 0)
            in_time = errors * (self.time[:end] <= self.time[end] - _MIN_EFFECT_SECONDS)
            errors = in_time if in_time.any() else errors
        return errors / (self.gap[:end, actor] + 5)

    def _find_end_step(self, actor: int) -> int:
        """The step after the closest approach."""
        return int(self.gap[:, actor].argmin()) + 1

    def _describe_position_error(self, step: int, actor: int, error: float, direction: str) -> Diagnosis:
        subject = f"the {self.diagnoser.get_actor_name(self.row, step, actor)}, {self.gap[step, actor]:.0f} m away,"
        text = f"At {self.time[step]:.1f} s the detector's box put {subject} {abs(error):.1f} m {direction}."
        return self._build_diagnosis("misjudged", text, step, self._describe_actor_frame(step, actor))

    def _describe_actor_frame(self, step: int, actor: int) -> dict[str, Any]:
        clarity = self.diagnoser.measure_visibility(self.row, step, actor) * (1 - self.overlap[step, actor])
        return _describe_frame(step, self.box[step, actor]) | {"clarity": round(float(clarity), 1)}

    def _build_diagnosis(self, kind: str, text: str, step: int, key_frame: dict[str, Any]) -> Diagnosis:
        return {"kind": kind, "time": float(self.time[step]), "text": text, "key_frame": key_frame}
