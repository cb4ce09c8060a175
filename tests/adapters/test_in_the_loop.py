"""The preflight, users' controllers, and the examples."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from falsifier.errors import InputError, SystemUnderTestError
from falsifier.loop.per_episode import as_controller, per_episode
from falsifier.loop.protocols import Command
from falsifier.loop.system_config import Rig
from falsifier.plugins import load_object
from falsifier.run_config import Setup
from falsifier.runs.episodes import Outcome

EXAMPLES = Path(__file__).parents[2] / "examples"
detect = load_object(f"{EXAMPLES}/my_detector.py:detect")


def build_evaluator(scenario="stopped-car", **rig):
    return Setup(scenario, {"paint": "red"} if scenario == "stopped-car" else {}, rig=Rig(**rig)).build()


def make_scenes_with_speeds(evaluator, *speeds):
    return evaluator.space.scenes(
        [{**evaluator.space.plain(evaluator.space.nominal())[0], "speed": speed} for speed in speeds]
    )


def evaluate_controller(controller, speeds=(20, 40)):
    evaluator = build_evaluator(detector="truth", controller=controller)
    return evaluator.evaluate_scenes(make_scenes_with_speeds(evaluator, *speeds))


def test_example_detector_passes_nominal_scene():
    evaluator = build_evaluator(detector=f"{EXAMPLES}/my_detector.py:detect")
    evaluator.preflight()
    assert evaluator.evaluate_scenes(evaluator.space.nominal()).passed.all()


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (lambda frames: [], {}, InputError, "sees no road user"),
        (detect, {"boxes": "cxcywh"}, InputError, "match nothing"),
        (detect, {"boxes": "xywh"}, InputError, "match nothing"),
        (detect, {"boxes": "yxyx"}, InputError, "match nothing"),
        (lambda frames: [{**item, "labels": ["person"]} for item in detect(frames)], {}, InputError, "for a person"),
        (lambda frames: np.zeros((len(frames), 1000)), {}, InputError, r"shape \(1, 1000\)"),
        (lambda frames: np.full((len(frames), 1, 6), np.nan), {}, SystemUnderTestError, "NaN"),
        (lambda frames: 1 / 0, {}, SystemUnderTestError, "ZeroDivisionError"),
    ],
)
def test_preflight_reports_cause_and_saves_frame(model, options, error, message):
    with pytest.raises(error, match=message) as caught:
        build_evaluator(detector=model, detector_options=options).preflight()
    with Image.open(str(caught.value).rpartition("The frame is in ")[2]) as frame:
        assert frame.size == (256, 128)


def test_preflight_checks_regression_output_shape():
    build_evaluator("lane-keeping", detector=lambda frames: np.zeros((len(frames), 3))).preflight()
    with pytest.raises(InputError, match=r"(?s)needs 3 numbers.*The frame is in"):
        build_evaluator("lane-keeping", detector=lambda frames: np.zeros((len(frames), 2))).preflight()


def test_nan_output_fails_only_its_episode():
    def detect_or_return_nan(frames):
        detections = detect(frames)
        return [item if item["boxes"] else {"boxes": [[np.nan] * 4], "labels": ["car"]} for item in detections]

    evaluator = Setup("stopped-car", rig=Rig(detector=detect_or_return_nan)).build()
    nominal = evaluator.space.plain(evaluator.space.nominal())[0]
    episodes = evaluator.evaluate_scenes(
        evaluator.space.scenes([{**nominal, "speed": 20, "paint": item} for item in ("red", "blue")])
    )
    assert episodes.outcome.tolist() == [Outcome.passed, Outcome.error]


@pytest.mark.parametrize("name", ["brake_on_time", "brake_when_near", "BrakeOnSecondSight"])
def test_example_controllers_pass_and_are_batch_independent(name):
    controller = as_controller(load_object(f"{EXAMPLES}/my_controller.py:{name}"))
    together, alone = evaluate_controller(controller), evaluate_controller(controller, [40])
    assert together.passed.all()
    assert together.robustness[1] == alone.robustness[0]


class StepCounter:
    def reset(self):
        self.step_count = 0

    def __call__(self, observation):
        assert self.step_count == round(observation.time / observation.step_seconds)
        self.step_count += 1
        return {"acceleration": np.full(np.shape(observation.speed), -3.0)}


@pytest.mark.parametrize("controller", [StepCounter(), per_episode(StepCounter())])
def test_controller_object_is_reset_before_its_episodes(controller):
    for _ in range(2):
        assert evaluate_controller(controller).error.tolist() == [None, None]


def test_controller_memory_persists_when_other_episodes_end():
    @per_episode
    def check_memory(observation):
        assert observation.percepts.valid.all() and observation.percepts.boxes.ndim == 2
        first = observation.memory.setdefault("first", observation.speed)
        assert observation.speed == pytest.approx(first - observation.time, abs=0.5) or observation.speed == 0
        return Command(-1.0, 0.0)

    episodes = evaluate_controller(check_memory, (60, 10, 50))
    assert episodes.error.tolist() == [None] * 3
    assert len(set(episodes.steps)) > 1


def brake_on_box_count(observation):
    return {"acceleration": -6.0 if len(observation.percepts.boxes) > 1 else 0.0}


def brake_on_speed(observation):
    return {"acceleration": -6.0 if observation.speed > 5 else 0.0}


def brake_on_box_width(observation):
    return {"acceleration": -sum(right - left for left, _, right, _ in observation.percepts.boxes) / 10}


def count_steps(observation):
    observation.memory["steps"] = observation.memory.get("steps", 0) + 1
    return {"acceleration": 0.0}


@pytest.mark.parametrize("controller", [brake_on_box_count, brake_on_speed, brake_on_box_width, count_steps])
def test_undecorated_per_episode_controller_raises_input_error(controller):
    with pytest.raises(InputError, match="@per_episode"):
        evaluate_controller(as_controller(controller))
    assert evaluate_controller(as_controller(per_episode(controller))).error.tolist() == [None, None]


def test_batched_controller_needs_no_decorator():
    def raise_at_high_speed(observation):
        if np.any(observation.speed > 10):
            raise ValueError("too fast")
        return {"acceleration": -3.0}

    assert evaluate_controller(as_controller(raise_at_high_speed)).outcome.tolist() == [Outcome.passed, Outcome.error]
    assert evaluate_controller(as_controller(lambda observation: {"acceleration": 0})).failed.all()


@pytest.mark.parametrize(
    ("controller", "message"),
    [
        (per_episode(lambda observation: -3.0), "NUMBER"),
        (per_episode(lambda observation: {"acceleration": [1, 2]}), "NUMBER"),
        (per_episode(lambda observation: {"accel": 1}), "Did you mean 'acceleration'"),
        (type("Mute", (), {}), "__call__"),
    ],
)
def test_invalid_controller_raises_input_error(controller, message):
    with pytest.raises(InputError, match=message):
        evaluate_controller(controller)
