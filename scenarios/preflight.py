"""Checks a user's model on a few frames before a search starts."""

import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
from PIL import Image

from falsifier.errors import FalsifierError, InputError, SystemUnderTestError
from falsifier.loop.closed_loop import ClosedLoop
from falsifier.loop.detections import Detections, compute_iou
from falsifier.loop.protocols import Perception
from falsifier.models.class_names import normalize_name
from falsifier.models.frame_boxes import FrameBoxes
from falsifier.scenarios.state_check import check_independence
from falsifier.space import Space
from falsifier.world.state import CATEGORIES, WorldState

_MIN_IOU = 0.4
_MIN_VISIBLE = 0.8  # the visible fraction of an actor that is in plain view
_PATH_HALF_WIDTH = 1.5  # metres: an actor that comes this near the ego's axis must be detected
_MAX_WARM_UP_FRAMES = 10  # in which a tracker must confirm an object
_SAMPLED_SCENE_COUNT = 64
_IS_VEHICLE = np.isin(CATEGORIES, ("car", "truck", "bus"))
_CLEAR_DAYLIGHT = {"sun_elevation_deg": 45, "fog": 0, "rain": 0, "blur": 0.1, "exposure_ev": 0, "noise": 0.1}
_PAINTS = ((0.7, 0.7, 0.74), (1, 0, 0), (0, 0.1, 0.8), (0.1, 0.1, 0.1), (1, 1, 1), (0, 0.6, 0), (1, 0.85, 0))
_PRESET_NAMES = ("", "airplane", "train", "other", "background")  # of COCO's classes that are no road user


_Problem = tuple[str, np.ndarray]  # a reason to refuse the model, and the frame that shows it


@dataclass(frozen=True)
class _ActorView:
    """One actor in the state of one episode."""

    state: WorldState
    actor_index: int

    @property
    def label(self) -> int:
        return int(self.state.labels[0, self.actor_index])


@dataclass(frozen=True)
class _ModelResponse:
    """What the model reported for a view."""

    view: _ActorView
    frame: np.ndarray
    true_box: np.ndarray
    detections: FrameBoxes

    @property
    def overlaps(self) -> np.ndarray:
        return compute_iou(self.detections.boxes, self.true_box[None])[:, 0] > _MIN_IOU

    @property
    def is_detected(self) -> bool:
        """A car may pass for a truck, and a cyclist for a person, but neither group for the other."""
        labels = self.detections.labels[self.overlaps]
        return bool(np.any(_IS_VEHICLE[labels[labels >= 0]] == _IS_VEHICLE[self.view.label]))


def check_model(perception: Perception, loop: ClosedLoop, space: Space) -> None:
    """Refuse a model that is misread, or whose state is not declared. How good it is, the search will say.

    The model gets the best view of each category in the nominal scene. Where it misses one, it gets that actor in clear
    daylight, in other colours and in other bodies, so that neither a hard scene nor a blind spot is refused.

    Args:
        perception: The model, from `load_perception`.
        loop: The closed loop, which drives the scene on exact percepts.
        space: The scenario's space. Categories that only its other scenes hold are checked for an unmapped class.

    Raises:
        InputError: The output cannot be read, a category that the ego meets is never reported, or a frame's result
            depends on other frames.
        SystemUnderTestError: The model raises an exception or returns NaN on the nominal scene.
    """
    samples: list[tuple[WorldState, Any]] = []
    loop.replace_perception()(space.nominal(), lambda rows, state, truth: samples.append((state, truth)))
    samples = [each for each in samples if each[1] is not None]
    if not samples:
        return
    state, problem = samples[0][0], None
    if views := _select_views(samples):
        checker = _DetectionChecker(perception, loop, _find_labels_in_path([each for each, _ in samples]))
        state, problem = checker.check_views(views, _list_other_views(views[0], loop, space))
    else:
        frames = loop.renderer.render(state)
        with _report_model_error(frames[0]):
            perception(frames.copy())
    # Undeclared state comes first, since it may be why the model reported nothing.
    if getattr(getattr(perception, "model", None), "may_keep_state", False):
        no_actors = replace(state.actors, model=np.full_like(state.actors.model, -1))
        empty_frame = loop.renderer.render(replace(state, actors=no_actors))[0]
        check_independence(perception, loop.renderer.render(state)[0], empty_frame)
    if problem:
        raise InputError(f"{problem[0]}\n{_save_frame(problem[1])}")


def _select_views(samples: Sequence[tuple[WorldState, Any]]) -> list[_ActorView]:
    """Return for each category the view with the largest box, of those in plain view."""
    best: dict[int, tuple[float, _ActorView]] = {}
    for state, truth in samples:
        if isinstance(truth, Detections):
            areas = (truth.boxes[0, :, 2:] - truth.boxes[0, :, :2]).prod(-1)
            for index in np.flatnonzero(truth.scores[0] > _MIN_VISIBLE).tolist():
                view = _ActorView(state, index)
                if view.label >= 0 and areas[index] > best.get(view.label, (0,))[0]:
                    best[view.label] = areas[index], view
    return [view for _, view in sorted(best.values(), key=lambda each: -each[0])]


def _find_labels_in_path(states: Sequence[WorldState]) -> set[int]:
    labels: set[int] = set()
    for state in states:
        ahead, left = state.to_ego_frame()
        labels.update(state.labels[(ahead > 0) & (np.abs(left) < _PATH_HALF_WIDTH)].tolist())
    return labels


def _list_other_views(view: _ActorView, loop: ClosedLoop, space: Space) -> list[_ActorView]:
    """Return `view` with an actor of each category that `space` can stage and the nominal scene lacks."""
    scenes = space.sample(_SAMPLED_SCENE_COUNT, np.random.default_rng(0))
    try:
        state = loop.world.start(scenes).state
    except Exception:  # a scene that cannot be staged is an error of its own episode, and says nothing of the model
        return []
    model_by_label = dict(zip(state.labels.ravel().tolist(), state.actors.model.ravel().tolist(), strict=True))
    other_labels = sorted(model_by_label.keys() - {-1, *view.state.labels[0].tolist()})
    view = replace(view, state=replace(view.state, models=state.models))
    return [_vary_view(view, model_by_label[label], _PAINTS[0], is_near=True) for label in other_labels]


def _vary_view(view: _ActorView, model_index: int, paint: Sequence[float], is_near: bool) -> _ActorView:
    """Return the actor alone in clear daylight, with another body and colour."""
    state, index = view.state, view.actor_index
    actors = replace(state.actors, **{name: values.copy() for name, values in vars(state.actors).items()})
    if model_index != actors.model[0, index]:
        actors.size[0, index] = state.models[model_index].size
    actors.model[:], actors.colours[0, index, 0] = -1, paint
    actors.model[0, index] = model_index
    if is_near:  # along the line of sight, to where it spans about an eighth of a right angle
        length, _, height = actors.size[0, index]
        offset = np.array([actors.x[0, index] - state.ego.x[0], actors.y[0, index] - state.ego.y[0]])
        offset *= (2 + length / 2 + 5 * height) / np.hypot(*offset)
        actors.x[0, index], actors.y[0, index] = state.ego.x[0] + offset[0], state.ego.y[0] + offset[1]
    clear = {name: np.full(1, float(value)) for name, value in _CLEAR_DAYLIGHT.items()}
    return _ActorView(replace(state, actors=actors, conditions=replace(state.conditions, **clear)), index)


@dataclass(frozen=True)
class _DetectionChecker:
    perception: Any
    loop: ClosedLoop
    required_labels: set[int]

    def check_views(
        self, views: Sequence[_ActorView], other_views: Sequence[_ActorView]
    ) -> tuple[WorldState, _Problem | None]:
        """Return a state in which the model detects an actor, if there is one, and the reason to refuse it, if any."""
        detected: list[_ModelResponse] = []
        missed: list[_ModelResponse] = []
        problems: list[_Problem] = []
        for view in views:
            with _report_model_error(self.loop.renderer.render(view.state)[0]):
                responses = [self._query_view(view)]
            actor_model = int(view.state.actors.model[0, view.actor_index])
            self._query_variations(responses, view, [actor_model])
            problems += self._find_unmapped_class(responses)
            if view.label in self.required_labels:
                self._query_variations(responses, view, _list_similar_models(view, actor_model))
                if not responses[-1].is_detected:
                    problems.append(self._describe_miss(responses))
            detected += [response for response in responses if response.is_detected]
            missed += responses
        for view in other_views:
            responses = []
            self._query_variations(responses, view, [int(view.state.actors.model[0, view.actor_index])])
            problems += self._find_unmapped_class(responses)
        if not detected:
            problems.append(self._describe_miss(missed))
        return (detected[0] if detected else missed[-1]).view.state, next(iter(problems), None)

    def _query_view(self, view: _ActorView) -> _ModelResponse:
        frame = self.loop.renderer.render(view.state)[0]
        true_box = self.loop.replace_perception().compute_percepts(view.state).boxes[0, view.actor_index]
        reset = getattr(self.perception, "reset", None)
        if reset:
            reset()
        for _ in range(_MAX_WARM_UP_FRAMES if reset else 1):
            response = _ModelResponse(view, frame, true_box, _detect_boxes(self.perception, frame))
            if response.is_detected:
                break
        return response

    def _query_variations(
        self, responses: list[_ModelResponse], view: _ActorView, model_indices: Sequence[int]
    ) -> None:
        """Append the responses to easier forms of `view`, until the last of `responses` detects the actor."""
        for variation in _iterate_variations(view, model_indices):
            if responses and responses[-1].is_detected:
                return
            try:
                responses.append(self._query_view(variation))
            except InputError:
                raise
            except Exception:  # the scenario need not hold this frame
                continue

    def _find_unmapped_class(self, responses: Sequence[_ModelResponse]) -> list[_Problem]:
        """A class with no category is at fault if it covers the actor in most views, and no mapped class ever does."""
        if not responses or responses[-1].is_detected:
            return []
        counts = Counter(
            name
            for response in responses
            for name in set(
                response.detections.class_names[response.overlaps & (response.detections.labels < 0)].tolist()
            )
            if name not in _PRESET_NAMES and normalize_name(name) not in (self.perception.options.class_map or ())
        )
        overlap_count = sum(response.overlaps.any() for response in responses)
        category = CATEGORIES[responses[0].view.label]
        return [
            (
                f"The model calls this scenario's {category} {name!r}. That class maps to no category, so every such "
                f"box would be dropped. Add --detector-option class_map={name}:{category}, or class_map={name}:- if "
                f"the class is no road user.",
                responses[0].frame,
            )
            for name, count in counts.most_common(1)
            if count > max(1, overlap_count / 2)
        ]

    def _describe_miss(self, responses: Sequence[_ModelResponse]) -> _Problem:
        category = CATEGORIES[responses[0].view.label]
        for response in responses:
            if len(labels := response.detections.labels[response.overlaps & (response.detections.labels >= 0)]):
                return (
                    f"The model takes the {CATEGORIES[response.view.label]} in the nominal scene for a "
                    f"{CATEGORIES[labels[0]]}. Check --detector-option classes.",
                    response.frame,
                )
        for response in responses[1:]:  # in these the actor is alone
            if len(boxes := response.detections.boxes[response.detections.labels >= 0]):
                return (
                    f"The model's boxes match nothing in the nominal scene: it gives {_format_box(boxes[0])} where a "
                    f"{CATEGORIES[response.view.label]} is at {_format_box(response.true_box)} (left, top, "
                    "right, bottom in pixels). Check --detector-option boxes and units, and its preprocessing.",
                    response.frame,
                )
        target = category if any(np.any(response.detections.labels >= 0) for response in responses) else "road user"
        return (
            f"The model sees no {target} in {len(responses)} frames with a "
            f"{target} in plain view, of the nominal scene and of clear daylight. Check its preprocessing, classes, "
            "class_map and threshold (--detector-option), and the frame size (--camera).",
            responses[0].frame,
        )


def _list_similar_models(view: _ActorView, actor_model: int) -> list[int]:
    """Return the other bodies of the actor's category, or for a large vehicle those of a car."""
    category = "car" if _IS_VEHICLE[view.label] else CATEGORIES[view.label]
    return [
        index for index, model in enumerate(view.state.models) if model.category == category and index != actor_model
    ]


def _iterate_variations(view: _ActorView, model_indices: Sequence[int]) -> Iterator[_ActorView]:
    for paint, model_index, is_near in zip(_PAINTS, cycle(model_indices), cycle((True, True, False)), strict=False):
        yield _vary_view(view, model_index, paint, is_near)


def _detect_boxes(perception: Any, frame: np.ndarray) -> FrameBoxes:
    frames = frame[None].copy()
    if hasattr(perception, "compute_frame_percepts"):
        return perception.compute_frame_percepts(frames)[0]
    return FrameBoxes.from_detections(perception(frames))  # a reference network has only our categories


@contextmanager
def _report_model_error(frame: np.ndarray) -> Iterator[None]:
    try:
        yield
    except FalsifierError as error:
        raise type(error)(f"{error}\n{_save_frame(frame)}") from error
    except Exception as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        raise SystemUnderTestError(
            f"The model failed on the nominal scene: {type(error).__name__}: {error}\n"
            f"That was in {origin.filename}, line {origin.lineno}, on uint8 RGB frames of shape {frame[None].shape}.\n"
            f"{_save_frame(frame)}"
        ) from error


def _format_box(box: np.ndarray) -> str:
    return f"({', '.join(f'{side:.4g}' for side in box)})"


def _save_frame(frame: np.ndarray) -> str:
    """Write `frame` to a temporary PNG file, and return the sentence that names it."""
    with tempfile.NamedTemporaryFile(prefix="falsifier-nominal-", suffix=".png", delete=False) as file:
        Image.fromarray(frame).save(file, "PNG")
    return f"The frame is in {file.name}"
