"""Ranging, tracking, the brake, blame and diagnosis, with true boxes that each test spoils in its own way."""

import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from falsifier import Detections, Real, Rig, Space, falsify
from falsifier.loop.camera import Camera
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.driving import BRAKING, CARS, Actor, Stage, driving
from falsifier.scenarios.driving.braking import compute_required_deceleration, observe_as_driver
from falsifier.scenarios.driving.environment import build_initial_state
from falsifier.scenarios.driving.ranging import estimate_positions
from falsifier.scenarios.driving.tracking import Tracks, track

SPACE = Space(gap=Real(3, 60, nominal=50))


def stage_stopped_car(scenes):
    return Stage(15, [Actor("sedan", ahead=scenes["gap"])])


def build_perturbed_loop(perturb=lambda state, detections: detections, stage=stage_stopped_car, controller=None):
    loop = driving(SPACE, stage).build(Rig(detector="truth", controller=controller))
    return loop.replace_perception(lambda state: perturb(state, loop.compute_percepts(state)))


def limit_detection_range(metres):
    return lambda state, detections: replace(
        detections, scores=detections.scores * (state.to_ego_frame()[0] < metres + 4.5)
    )


@pytest.mark.parametrize("camera", [Camera(), Camera(640, 360, fov=90, z=2, pitch=6, x=-1, y=0.3)])
@pytest.mark.parametrize("model", [*CARS, "truck", "adult"])
def test_ranging_recovers_true_position(camera, model):
    gaps, lefts = np.array([8.0, 15, 30, 50]), np.array([0, 3.5, -3.5, 1])
    state, _ = build_initial_state(Stage(0, [Actor(model, ahead=gaps, left=lefts)]), SPACE.scenes([{}] * 4), 0)
    detections = estimate_positions(BRAKING.truth(Rasteriser(camera))(state), camera)
    assert detections.ahead[:, 0] == pytest.approx(gaps, rel=0.02, abs=0.4)
    assert detections.left[:, 0] == pytest.approx(lefts, abs=0.3)


def test_tracker_estimates_lead_speed_and_deceleration():
    history = []

    def record_tracks(observation):
        history.append(track(observation))
        return {}

    lead = Actor("sedan", ahead=20, speed=15, brake_at=3, deceleration=4)
    build_perturbed_loop(stage=lambda scenes: Stage(15, [lead]), controller=record_tracks)(SPACE.nominal())
    assert [int(tracks.valid.sum()) for tracks in history[:50]] == [0, 0] + [1] * 48
    # Each rate errs on the harmless side, by design.
    assert 15 < history[29].speed[0, 0] < 16.5 and history[29].acceleration[0, 0] == 0
    assert 9 < history[45].speed[0, 0] < 10.5 and -4 < history[45].acceleration[0, 0] < -2.3


@pytest.mark.parametrize("other, slowing", [(0, 0), (8, 0), (20, 6), (12, 1), (25, 0)])
def test_required_deceleration_preserves_standoff(other, slowing):
    tracks = Tracks(*(np.array([[value]]) for value in (True, 40.0, 0.0, 0.9, other, -slowing, 0.0)))
    required = compute_required_deceleration(tracks, np.array([20.0]))[0]
    time = np.arange(0, 40, 0.001)
    closed = np.cumsum(np.maximum(20 - required * time, 0) - np.maximum(other - slowing * time, 0)).max() * 0.001
    allowance = 2.5 + 0.25 * max(20 - other, 0)
    assert required < 1e-3 if other > 20 else closed == pytest.approx(40 - allowance, abs=0.1)


def test_careful_driver_ignores_occluded_actor():
    actors = [Actor("child", ahead=25, left=-3), Actor("suv", ahead=19, left=-2.6), Actor("adult", ahead=25, left=2)]
    assert observe_as_driver(build_initial_state(Stage(0, actors), SPACE.nominal(), 0)[0]).valid.tolist() == [
        [False, True, True]
    ]


@pytest.mark.parametrize(
    "loop, gaps, blame",
    [
        (build_perturbed_loop(limit_detection_range(6)), (40, 60), "perception"),
        (build_perturbed_loop(controller=lambda observation: {}), (40, 60), "controller"),
        (build_perturbed_loop(), (3, 10), "unavoidable"),
    ],
)
def test_blame_identifies_failing_component(loop, gaps, blame):
    result = falsify(loop, SPACE.set(gap=gaps), "always (gap > 0)", budget=8, search="sobol")
    assert result.failed == 8
    assert {actual.blame for actual in result.counterexamples} == {blame}


def shift_boxes_up(state, detections):
    return replace(
        detections,
        boxes=detections.boxes - np.array([0, 0, 0, 0.45]) * (detections.boxes[..., 3:] - detections.boxes[..., 1:2]),
    )


def drop_mid_range_boxes(state, detections):
    gap = state.to_ego_frame()[0]
    return replace(detections, scores=detections.scores * ((gap > 45) | (gap < 8)))


def inject_false_positive(state, detections):
    bottom = 56 + 310 / max(45 - state.ego.x[0], 5)  # it stands on the road at x = 45
    return Detections(np.array([[[122, bottom - 10, 134, bottom]]]), np.ones((1, 1)), detections.labels)


@pytest.mark.parametrize(
    "spoil, stage, kind",
    [
        (limit_detection_range(-10), stage_stopped_car, "missed"),
        (drop_mid_range_boxes, stage_stopped_car, "missed"),
        (limit_detection_range(10), stage_stopped_car, "late"),
        (shift_boxes_up, lambda scenes: Stage(22, [Actor("sedan", ahead=50)]), "misjudged"),
        (inject_false_positive, lambda scenes: Stage(22, [Actor("sedan", ahead=-30, left=3.5, speed=23)]), "phantom"),
    ],
)
def test_diagnosis_identifies_injected_error(spoil, stage, kind):
    assert build_perturbed_loop(spoil, stage).diagnosing()(SPACE.nominal())["diagnosis"][0]["kind"] == kind


def test_nan_command_affects_only_its_episode():
    def return_nan_at_speed(observation):
        return {"acceleration": np.where(observation.speed > 20, np.nan, -9.0)}

    loop = build_perturbed_loop(stage=lambda scenes: Stage(scenes["gap"] / 2), controller=return_nan_at_speed)
    result = falsify(loop, SPACE.set(gap=(8, 48)), "always (gap > 0)", budget=16, search="sobol")
    assert result.errors in (3, 4) and result.passed == 16 - result.errors


def stage_roadside_actors(scenes):
    return Stage(15, [Actor("cone", ahead=30, left=-1.7), Actor("sedan", ahead=45, left=-2.9)])


def diagnose_nominal_scene(perturb, stage):
    return build_perturbed_loop(perturb, stage).diagnosing()(SPACE.nominal())["diagnosis"][0]


def test_false_braking_is_not_diagnosed_as_miss():
    def shift_boxes_inwards(state, detections):
        shift = np.array([1, 0, 1, 0]) * (detections.boxes[..., 2:3] - detections.boxes[..., :1]) * 0.6
        return replace(detections, boxes=detections.boxes - shift, scores=detections.scores * (state.labels >= 0))

    actual = diagnose_nominal_scene(shift_boxes_inwards, stage_roadside_actors)
    assert actual["kind"] == "misjudged" and re.search("put the car.* too near the ego's path", actual["text"])


def test_misclassified_cone_is_diagnosed_as_phantom():
    def misclassify_cone(state, detections):
        return replace(detections, scores=np.array([[1.0, 0.0]]), labels=np.array([[2, 0]]))

    actual = diagnose_nominal_scene(
        misclassify_cone, lambda scenes: Stage(15, [Actor("cone", ahead=30, left=-1.2), Actor("suv", ahead=-20)])
    )
    assert actual["kind"] == "phantom" and "took a cone for a person" in actual["text"]


def test_exact_percepts_get_no_diagnosis():
    assert (
        diagnose_nominal_scene(
            lambda state, detections: detections, lambda scenes: Stage(15, [Actor("cone", ahead=30)])
        )
        is None
    )
    assert diagnose_nominal_scene(lambda state, detections: detections, lambda scenes: Stage(15)) is None


def test_near_miss_diagnosis_names_actor_in_path():
    def build_stage(scenes):
        return Stage(15, [Actor("adult", ahead=10, left=-2), Actor("sedan", ahead=50)])

    loop = build_perturbed_loop(
        lambda state, detections: replace(detections, scores=detections.scores * (state.time > 1.9) * [0, 1]),
        build_stage,
    )
    trace = loop.diagnosing()(SPACE.nominal())
    assert not np.nansum(trace["collision"]) and "first saw the car" in trace["diagnosis"][0]["text"]


@pytest.mark.parametrize(("fog", "faint"), [(0, False), (1, True)])
def test_diagnosis_reports_first_visible_range(fog, faint):
    loop = build_perturbed_loop(limit_detection_range(-10), lambda scenes: Stage(30, [Actor("sedan", ahead=90)]))
    actual = loop.diagnosing()(Space(fog=Real(0, 1)).scenes([{"fog": fog}]))["diagnosis"][0]
    assert actual["kind"] == "missed" and bool(re.search(r"showed the car from [12]\d m", actual["text"])) == faint


def test_careful_driver_memory_is_bounded_with_many_actors():
    crowd = [Actor("sedan", ahead=10 + 6 * (i // 2), left=np.arange(64) / 8 * (-1) ** i) for i in range(200)]
    state, _ = build_initial_state(Stage(0, crowd), SPACE.scenes([{}] * 64), 0)
    tracemalloc.start()
    detections = observe_as_driver(state).valid
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 and np.array_equal(detections[63:], observe_as_driver(state.take([63])).valid)
