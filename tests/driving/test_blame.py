"""The blame table on the camera loop. The detectors here have planted faults."""

from dataclasses import replace

import numpy as np
import pytest

from falsifier import Detections, Real, Rig, Setup, Space, load_detector
from falsifier.loop.camera import Camera
from falsifier.loop.ground_truth import render_ground_truth
from falsifier.loop.protocols import Observation
from falsifier.renderers.raster import Rasteriser
from falsifier.runs import Evaluator
from falsifier.scenarios import LIBRARY, load
from falsifier.scenarios.driving import CONDITIONS, Actor, Stage, driving
from falsifier.scenarios.driving.braking import drive_carefully
from falsifier.scenarios.driving.environment import build_initial_state
from falsifier.scenarios.driving.references import build_visible_lane_sensor
from falsifier.scenarios.driving.tracking import Tracks

CLEAR_DAYLIGHT = {"fog": (0, 0.2), "rain": 0, "sun_elevation": (20, 80), "exposure": (-0.5, 0.5)}
OTHER_JOBS = ("phantom-braking", "lane-keeping", "robot-approach")


def detect_nothing(frames):
    return [[] for _ in frames]


def build_subject(stage, space=None, spec="always (gap > 0)", **rig):
    space = space or Space(**CONDITIONS)
    return Evaluator.from_spec(driving(space, stage).build(Rig(**{"detector": detect_nothing} | rig)), space, spec)


def judge_scene(subject, **scene):
    return subject.judge(subject.space.scenes([scene])).blame[0]


def build_state(actors, **conditions):
    return build_initial_state(Stage(0, actors), Space(**CONDITIONS).scenes([conditions]), 0)[0]


@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        ({}, "perception"),
        ({"fog": 0.5}, "perception"),
        ({"fog": 1}, "sensor"),
        ({"fog": 0.9, "exposure": 1.5}, "sensor"),
    ],
)
def test_blind_detector_is_blamed_only_where_frames_show_the_car(scene, expected):
    subject = build_subject(lambda scenes: Stage(22, [Actor("sedan", ahead=80, colour="white")]))
    assert judge_scene(subject, **scene) == expected


@pytest.mark.parametrize("name", [name for name in LIBRARY if name not in OTHER_JOBS])
def test_blind_detector_is_blamed_in_every_nominal_scene(name):
    subject = Setup(name, rig=Rig(detector=detect_nothing)).build()
    assert subject.judge(subject.space.nominal()).blame[0] == "perception"


def test_over_exposed_actor_is_below_the_floor_despite_its_snr():
    distances = np.linspace(5, 30, 40)
    scenes = Space(**CONDITIONS).scenes([{"fog": 1, "exposure": 1.5, "noise": 0}] * len(distances))
    drawn = render_ground_truth(
        Rasteriser(Camera()),
        build_initial_state(Stage(0, [Actor("truck", ahead=distances, colour="white")]), scenes, 0)[0],
    )
    is_clipped = drawn.contrast < 1.5
    assert (drawn.snr[is_clipped] > 5).any() and not drawn.is_shown[is_clipped].any()


def test_contrast_is_measured_against_the_frame_without_that_actor_alone():
    actors = [
        Actor("truck", ahead=20, trim="black"),
        Actor("child", ahead=15, colour="black"),
        Actor("suv", ahead=9, left=3),
    ]
    state, renderer = build_state(actors), Rasteriser(Camera())
    drawn = render_ground_truth(renderer, state)
    for index in range(2):
        models = np.where(np.arange(3) == index, -1, state.actors.model)
        without = renderer.render(replace(state, actors=replace(state.actors, model=models)))
        change = (drawn.frames.astype(float) - without)[drawn.labels.masks == index + 1]
        assert drawn.contrast[0, index] == pytest.approx(np.sqrt(np.square(change).mean()), rel=0.02)


def test_unlabelled_obstacle_is_blamed_on_perception():
    subject = build_subject(lambda scenes: Stage(12, [Actor("cone", ahead=45, scale=1.5)]))
    assert judge_scene(subject) == "perception"
    assert "missed the cone" in subject.replay_scenes(subject.space.nominal()).diagnosis[0]["text"]


def test_controller_without_margin_is_blamed():
    """It brakes once a box's bottom passes a fixed row, which a slightly smaller box does one frame later."""

    def brake_at_row(observation):
        is_near = observation.percepts.boxes[..., 3].max(1, initial=0) > 74
        observation.memory["on"] = is_near | observation.memory.get("on", np.zeros_like(is_near))
        return {"acceleration": -6.0 * observation.memory["on"]}

    space = Space(speed=Real(10, 14))
    subject = build_subject(
        lambda scenes: Stage(scenes["speed"], [Actor("sedan", ahead=20)]), space, controller=brake_at_row
    )
    scenes = space.scenes([{"speed": speed} for speed in np.linspace(10, 14, 120)])
    played, passes_exact = (
        subject.judge(scenes),
        subject.rulebook.check(subject.system.replace_perception()(scenes)).robustness[:, 0] > 0,
    )
    assert set(played.blame[passes_exact]) == {"perception", "controller"}
    assert "perception" not in played.blame[~passes_exact]


def test_careful_driver_follows_the_timing_of_r157():
    danger, memory = Tracks(*(np.array([[value]]) for value in (True, 20.0, 0.0, 0.9, 0.0, 0.0, 0.0))), {}
    time = np.arange(0, 2.5, 0.01)
    observations = (Observation(now, 0.01, Camera(), danger, np.array([15.0]), np.zeros(1), memory) for now in time)
    deceleration = [-drive_carefully(each).acceleration[0] for each in observations]
    assert deceleration == pytest.approx(np.interp(time + 0.005, [1.15, 1.75], [0, 0.774 * 9.81]))


def test_lane_is_shown_unless_the_frame_is_blank():
    scenario = load("lane-keeping")
    loop = scenario.build(Rig(detector="truth"))
    state = loop.world.start(scenario.space.scenes([{"offset": 0.2}, {"offset": 0.2, "fog": 1}])).state
    sense = build_visible_lane_sensor(loop.renderer)
    assert np.array_equal(sense(state), loop.compute_percepts(state))
    assert not sense(replace(state, conditions=replace(state.conditions, exposure_ev=np.full(2, 12.0)))).any()


@pytest.mark.parametrize("name", ["lane-keeping", "robot-approach"])
def test_constant_regressor_is_blamed_in_clear_daylight(name):
    output = {"lane-keeping": [0.0, 0.0, 0.0], "robot-approach": [6.0, 0.0]}[name]
    subject = Setup(name, rig=Rig(detector=lambda frames: np.tile(output, (len(frames), 1)))).build()
    assert subject.judge(subject.space.nominal()).blame[0] == "perception"


@pytest.mark.parametrize("budget", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_dense_fog_at_speed_gives_no_perception_counterexample(budget):
    result = Setup("stopped-car", {"fog": 1, "speed": 70}).run(budget=budget, workers=1)
    assert result.blame_counts["sensor"] > budget / 2 and "perception" not in result.blame_counts
    assert {each.blame for each in result.counterexamples} <= {"sensor", "controller", "unavoidable"}


@pytest.mark.parametrize("budget", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_detector_that_is_blind_to_red_cars_is_blamed(budget):
    detect = load_detector("reference")

    def ignore_red(frames):
        detections = detect(frames)
        red, green, blue = np.moveaxis(frames.astype(int), -1, 0)
        has_red = ((red > 2 * green + 10) & (red > 2 * blue + 10))[:, 50:].any((1, 2))
        return Detections(detections.boxes, detections.scores * ~has_red[:, None], detections.labels)

    subject = Setup("stopped-car", CLEAR_DAYLIGHT | {"paint": "red"}, rig=Rig(detector=ignore_red)).build()
    played = subject.judge(subject.space.sample(budget, np.random.default_rng(0)))
    assert played.failed.mean() > 0.8 and (played.blame[played.failed] == "perception").mean() >= 0.95


@pytest.mark.parametrize(
    ("rig", "expected"),
    [({}, "perception"), ({"detector": "truth"}, "any"), ({"controller": lambda observation: {}}, "any")],
)
def test_default_blame_is_the_part_under_test(rig, expected):
    assert Setup("stopped-car", rig=Rig(**rig)).run(budget=1, workers=1).plan.blame == expected


def test_appearance_that_changes_nothing_gives_one_counterexample():
    fixed = {"speed": 50, "walking_speed": 5, "side": "near", "start_aside": 4, "impact": 50, "height": 1.8}
    setup = Setup("pedestrian-crossing", fixed | CLEAR_DAYLIGHT, rig=Rig("truth", controller=lambda observation: {}))
    result = setup.run(budget=12, workers=1)
    assert (result.failed, len(result.counterexamples)) == (12, 1)
