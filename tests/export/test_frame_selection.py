"""Which frames are worth training on."""

from dataclasses import replace

import numpy as np
import pytest

from falsifier import Detections, Frames, Mix, Real, Rig, Setup, Space, export_frames
from falsifier.export.perception_errors import score_perception_errors
from falsifier.hardening.rounds import export_training_data
from falsifier.loop.camera import Camera
from falsifier.loop.ground_truth import render_ground_truth
from falsifier.loop.recording import record_episodes
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.driving import CONDITIONS, Actor, Stage, driving
from falsifier.scenarios.driving.environment import build_initial_state
from falsifier.scenarios.driving.random_states import sample_states


@pytest.mark.parametrize("noise", [0.3, 1])
def test_snr_matches_noise_between_two_exposures(noise):
    scenes = Space(**CONDITIONS).scenes([{"fog": 0.8, "noise": noise}], [0])
    state, renderer = build_initial_state(Stage(0, [Actor("truck", ahead=25)]), scenes, 0)[0], Rasteriser(Camera())
    drawn = render_ground_truth(renderer, state)
    change = (renderer.render(replace(state, step=1)).astype(float) - drawn.frames)[drawn.labels.masks == 1]
    assert drawn.snr == pytest.approx(drawn.contrast * np.sqrt(drawn.areas / (change.var() / 2)), rel=0.15)


def test_clutter_keeps_visible_body_above_visibility_threshold():
    state = sample_states(60, np.random.default_rng(0), fog=0, rain=0, noise=0.1, exposure=0, sun_elevation=(20, 80))
    drawn = render_ground_truth(Rasteriser(Camera()), state)
    plain = (drawn.labels.visible > 0.9) & (np.hypot(*state.to_ego_frame()) < 35) & (state.labels >= 0)
    assert plain.sum() > 100 and drawn.is_shown[plain].mean() > 0.99


def test_false_positive_is_scored_only_if_it_triggers_braking():
    scenario = driving(Space(x=Real(0, 1)), lambda scenes: Stage(15, [Actor("cone", ahead=300)]), seconds=8)
    loop = scenario.build(Rig(detector="truth"))

    def add_false_positives(state):
        """A box far to the side all along, and one in the lane for half a second from 4 s."""
        boxes = np.float32([[[5, 58, 12, 66], [118, 58, 138, 75 + 2 * np.clip(state.step - 40, 0, 5)]]])
        return Detections(boxes, np.float32([[1, 39.5 < state.step < 44.5]]), np.zeros((1, 2), int))

    loop = loop.replace_perception(add_false_positives)
    failure = record_episodes(loop, scenario.space.nominal())
    assert failure.trace["acceleration"].min() < -3
    scores = score_perception_errors(loop, scenario.space.nominal(), failure)[0]
    assert not scores[:25].any() and not scores[70:].any() and scores[40:45].min() > 0.3


def test_candidate_selection_prefers_high_error_variations(tmp_path):
    """The model says that the lane runs straight ahead, so its error is the size of the target."""
    rig = Rig(detector=lambda frames: np.zeros((len(frames), 3)), camera={"size": "32x16"})
    result = Setup("lane-keeping", {"curvature": (-3, 3)}, rig=rig).run(budget=6)
    errors = []
    for candidates in (1, 10):
        export_frames(result, tmp_path / str(candidates), mix=Mix(1, 20, validation=0, candidates=candidates))
        images = Frames(tmp_path / str(candidates)).images
        errors.append([np.linalg.norm(each["targets"]) for each in images if each["kind"] == "variation"])
    assert len(errors[0]) == len(errors[1]) >= 40
    assert np.mean(errors[1]) > 1.3 * np.mean(errors[0])


def test_model_exception_on_candidates_preserves_frame_count(tmp_path):
    met, learning = set(), [True]

    def detect_or_raise(frames):
        if learning:
            met.update(each.tobytes() for each in frames)
        if any(each.tobytes() not in met for each in frames):
            raise ValueError("a strange frame")
        return np.ones((len(frames), 3))

    result = Setup("lane-keeping", rig=Rig(detector=detect_or_raise, camera={"size": "32x16"})).run(budget=2)
    learning.clear()
    with pytest.warns(UserWarning, match="raised ValueError on some candidates"):
        counts = export_frames(result, tmp_path, mix=Mix(1, 5, candidates=3))
    assert sum(counts.values()) == 6 * len(result.counterexamples)


def test_round_exports_frames_of_all_counterexamples(tmp_path):
    rig = Rig(detector=lambda frames: np.ones((len(frames), 3)), camera={"size": "32x16"})
    result = Setup("lane-keeping", {"fog": 0, "sun_elevation": 45}, rig=rig).run(budget=3)
    assert export_training_data(result, tmp_path, 100, "coco", 0) == pytest.approx(100, abs=12)
    sources = {each["counterexample"] for split in ("train", "val") for each in Frames(tmp_path, split).images}
    assert len(sources - {None}) == 3


def test_failure_without_perception_error_exports_last_frames(tmp_path):
    result = Setup("stopped-car", {"speed": 30}, "always (gap > 8)", Rig(detector="truth")).run(budget=1)
    export_frames(result, tmp_path, mix=Mix(frames=2), ids=[result.counterexamples[0].id])
    frames = Frames(tmp_path)
    assert len(frames) == 2 and all(frames[index][1]["distance"] < 18 for index in range(2))
