"""The preflight refuses undeclared state and dropped classes, and accepts a model that is merely imperfect."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from falsifier import CATEGORIES, InputError, Rig, Setup, load_detector
from falsifier.models.loader import load_perception
from falsifier.plugins import load_object
from falsifier.scenarios.state_check import check_independence

find_red_car = load_object(f"{Path(__file__).parents[2]}/examples/my_detector.py:red_car")
load_reference = cache(lambda: load_detector("reference", device="cpu"))


def build_evaluator(detector, scenario="stopped-car", options=None, **settings):
    return Setup(scenario, settings, rig=Rig(detector=detector, detector_options=options or {})).build()


class HoldingDetector:
    """Reports its last box for 8 frames."""

    def __init__(self):
        self.clear_state()

    def clear_state(self):
        self.held, self.age = {}, 0

    def __call__(self, frames):
        return [self.process_frame(find_red_car(frame)) for frame in frames]

    def process_frame(self, detections):
        self.held, self.age = (detections, 0) if detections["boxes"] else (self.held, self.age + 1)
        return self.held if self.age <= 8 else {}


class ConfirmingDetector(HoldingDetector):
    """Reports a box from its third consecutive frame on."""

    def process_frame(self, detections):
        self.age = self.age + 1 if detections["boxes"] else 0
        return detections if self.age >= 3 else {}


class SkippingDetector(HoldingDetector):
    """Runs on every third frame."""

    def process_frame(self, detections):
        self.held, self.age = self.held if self.age % 3 else detections, self.age + 1
        return self.held


class SmoothingDetector(HoldingDetector):
    def process_frame(self, detections):
        if detections["boxes"] and self.held:
            detections["boxes"] = (0.5 * np.array(detections["boxes"]) + 0.5 * np.array(self.held["boxes"])).tolist()
        self.held = detections if detections["boxes"] else self.held
        return detections


STATEFUL_CLASSES = [HoldingDetector, ConfirmingDetector, SkippingDetector, SmoothingDetector]


def declare_state(detector_class):
    return type("Declared", (detector_class,), {"reset": detector_class.clear_state})


@pytest.mark.parametrize("detector_class", STATEFUL_CLASSES)
def test_undeclared_state_is_refused(detector_class):
    with pytest.raises(InputError, match=r"keeps state.*Give it a reset\(\) method"):
        build_evaluator(detector_class, paint="red").preflight()


@pytest.mark.parametrize("detector_class", STATEFUL_CLASSES)
def test_declared_state_is_accepted(detector_class):
    build_evaluator(declare_state(detector_class), paint="red").preflight()


def test_incomplete_reset_is_refused():
    detector_class = type("Incomplete", (HoldingDetector,), {"reset": lambda self: None})
    with pytest.raises(InputError, match=r"Make reset\(\) clear all"):
        build_evaluator(detector_class, paint="red").preflight()


def test_stateful_episodes_equal_those_of_fresh_detectors():
    evaluator = build_evaluator(declare_state(HoldingDetector), paint="red")
    scenes = evaluator.space.sample(3, np.random.default_rng(0))
    expected = [
        build_evaluator(HoldingDetector, paint="red").evaluate_scenes(scenes.take([row])).robustness for row in range(3)
    ]
    assert np.array_equal(evaluator.evaluate_scenes(scenes).robustness, np.concatenate(expected))


def test_reset_is_exposed_for_objects_methods_and_modules(frames):
    class Counter(torch.nn.Module):
        def reset(self):
            self.frame_count = 0

        def forward(self, images):
            assert len(images) == 1
            self.frame_count += 1
            return [{"boxes": [[0, 0, self.frame_count, 1]], "labels": ["car"]}]

    for detect in (load_detector(Counter, pixels="0..1", channels="rgb"), load_detector(Counter().forward)):
        for _ in range(2):
            detect.reset()
            assert detect(frames).boxes[:, 0, 2].tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="one frame at a time"):
        load_detector(Counter().forward, batch=2)


def test_batch_dependence_is_refused_unless_batch_is_one():
    def detect_with_batch_score(frames):
        score = min(1.0, frames.mean() / frames.mean((1, 2, 3)).max())
        return [{**item, "scores": [score] * len(item["boxes"])} for item in map(find_red_car, frames)]

    with pytest.raises(InputError, match=r"other frames of its batch.*batch=1"):
        build_evaluator(detect_with_batch_score, paint="red").preflight()
    build_evaluator(detect_with_batch_score, options={"batch": "1"}, paint="red").preflight()


def test_stateful_regressor_is_refused():
    average = np.zeros(3)

    def estimate_lane(frames):
        average[:] = (average + frames[0, 70:, :100].mean((0, 1)) / 10) / 2
        return np.tile(average, (len(frames), 1))

    with pytest.raises(InputError, match="keeps state"):
        build_evaluator(estimate_lane, "lane-keeping").preflight()


@pytest.mark.parametrize(("jitter", "drop_rate"), [(1e-4, 0), (4, 0), (0, 0.05), (0, 0.5), (2, 0.3)])
def test_random_stateless_model_is_accepted(frames, jitter, drop_rate):
    rng = np.random.default_rng(0)

    def add_noise(detections):
        detections["boxes"] = np.array(detections["boxes"]) + rng.normal(0, jitter, np.shape(detections["boxes"]))
        return detections if rng.random() >= drop_rate else {}

    model = load_perception(
        lambda batch: [add_noise(find_red_car(item)) for item in batch], "detector", None, "cpu", {}
    )
    for _ in range(10):
        check_independence(model, frames[0], frames[1])


def test_working_model_gets_few_frames():
    frame_counts = []

    def record_frame_count(frames):
        frame_counts.append(len(frames))
        return list(map(find_red_car, frames))

    build_evaluator(record_frame_count, paint="red").preflight()
    assert sum(frame_counts) <= 12


def rename_classes(**names):
    """Return the reference detector as a function with string labels. A class named None is left out."""

    def detect_objects(frames):
        detections = load_reference()(frames)
        return [
            [
                {"box": box, "score": score, "label": name}
                for box, score, label in zip(
                    detections.boxes[row], detections.scores[row], detections.labels[row], strict=True
                )
                if (name := names.get(CATEGORIES[label], CATEGORIES[label]))
            ]
            for row in range(len(frames))
        ]

    return detect_objects


@pytest.mark.parametrize("scenario", ["hidden-child", "pedestrian-crossing", "phantom-braking"])
def test_unmapped_class_is_refused_with_its_mapping(scenario):
    with pytest.raises(InputError, match=r"'ped'.*class_map=ped:person"):
        build_evaluator(rename_classes(person="ped"), scenario).preflight()
    build_evaluator(rename_classes(person="ped"), scenario, {"class_map": "ped:person"}).preflight()


def test_missing_category_is_refused_only_if_on_ego_path():
    with pytest.raises(InputError, match=r"sees no (person|road user)"):
        build_evaluator(rename_classes(person=None, bicycle=None), "hidden-child").preflight()
    build_evaluator(rename_classes(person=None, bicycle=None), "phantom-braking").preflight()
    build_evaluator(rename_classes(person="ped"), "stopped-car").preflight()


def test_unmapped_class_outside_the_nominal_scene_is_refused():
    def check_scenario(scenario):
        build_evaluator(rename_classes(truck="hgv"), scenario).preflight()

    check_scenario("stopped-car")
    with pytest.raises(InputError, match="class_map=hgv:truck"):
        check_scenario("slow-car")


@pytest.mark.parametrize("settings", [{"paint": "blue"}, {"paint": "red", "fog": 1, "sun_elevation": -12}])
def test_hard_nominal_scene_is_accepted(settings):
    build_evaluator(lambda frames: list(map(find_red_car, frames)), **settings).preflight()


def test_blind_spot_is_accepted():
    def ignore_red_cars(frames):
        red_counts = np.sum(frames[..., 0] > 2.5 * frames[..., 1:].max(-1) + 20, axis=(1, 2))
        return [
            [] if count > 60 else detections
            for count, detections in zip(red_counts, rename_classes()(frames), strict=True)
        ]

    evaluator = build_evaluator(ignore_red_cars, paint="red")
    evaluator.preflight()
    assert evaluator.evaluate_scenes(evaluator.space.nominal()).failed.all()
    build_evaluator(rename_classes(truck=None), "slow-car", body="truck").preflight()
