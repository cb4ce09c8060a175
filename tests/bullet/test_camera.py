import pickle
from dataclasses import replace

import numpy as np
import pytest

from falsifier import Real, Space
from falsifier.loop.camera import Camera
from falsifier.loop.detections import compute_iou
from falsifier.renderers import bullet_scene
from falsifier.renderers.bullet import BulletRenderer
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.driving import CONDITIONS, Actor, Stage
from falsifier.scenarios.driving.environment import build_initial_state
from falsifier.scenarios.driving.random_states import sample_states
from falsifier.world.state import StaticBodyView

MOVED = Camera(200, 150, fov=85, z=2.2, pitch=9, yaw=8, roll=5)


@pytest.fixture(scope="module")
def renderer():
    return BulletRenderer(Camera())


def build_state(*actors, **conditions):
    space = Space(unused=Real(0, 1), **CONDITIONS).set(**conditions)
    state, _ = build_initial_state(Stage(0.0, actors), space.nominal(), 0)
    props = state.props.bodies
    return replace(state, props=StaticBodyView.from_bodies(replace(props, model=np.full_like(props.model, -1))))


@pytest.mark.parametrize("camera", [Camera(), MOVED])
def test_labels_match_rasteriser(camera):
    state = sample_states(10, np.random.default_rng(0))
    actual, expected = (kind(camera).render_labels(state, maps=True) for kind in (Rasteriser, BulletRenderer))
    # One pixel more or less is over a tenth of a smaller box.
    large = (actual.boxes[..., 2:] - actual.boxes[..., :2]).min(-1) >= 12
    assert large.sum() >= 8
    for name, which in (("boxes", large), ("whole_boxes", actual.visible > 0.25)):
        assert compute_iou(getattr(actual, name)[which][:, None], getattr(expected, name)[which][:, None]).min() >= 0.9
    assert expected.visible[large] == pytest.approx(actual.visible[large], abs=0.05)
    assert (actual.masks == expected.masks).mean() > 0.998
    shared = (actual.masks == expected.masks) & (actual.masks > 0)
    assert np.quantile(np.abs(expected.depths[shared] / actual.depths[shared] - 1), 0.95) < 0.01


def test_ground_depth_matches_plane(renderer):
    depths, camera = renderer.render_labels(build_state(), maps=True).depths[0], renderer.camera
    rows = np.arange(70, 128)
    assert depths[rows, 40] == pytest.approx(
        camera.z / -camera.compute_ray(np.full(58, 40.5), rows + 0.5)[:, 2], rel=0.002
    )
    assert np.isinf(depths[:50]).all()


def test_frames_match_rasteriser(renderer):
    state = sample_states(8, np.random.default_rng(1))
    actual, expected = Rasteriser(Camera()).render(state).astype(int), renderer.render(state)
    assert np.abs(actual - expected).mean((1, 2, 3)).max() < 12


@pytest.mark.parametrize(
    "change", [{"fog": 0.7}, {"rain": 0.8}, {"sun_elevation": -10}, {"blur": 1}, {"exposure": 1}, {"noise": 1}]
)
def test_conditions_change_body_pixels(renderer, change):
    car = Actor("sedan", ahead=12, colour="#3060c0")
    plain, changed = (renderer.render(build_state(car, **each))[0].astype(int) for each in ({}, change))
    assert np.abs(plain - changed)[renderer.render_labels(build_state(car), maps=True).masks[0] > 0].mean() > 2


def test_paint_and_brake_lights_are_rendered(renderer):
    red, blue = (build_state(Actor("sedan", ahead=8, colour=colour)) for colour in ("#c02020", "#2020c0"))
    body = renderer.render_labels(red, maps=True).masks[0] > 0
    braking = replace(blue, actors=replace(blue.actors, braking=np.ones((1, 1), bool)))
    red, blue, braking = (renderer.render(state)[0][body].mean(0) for state in (red, blue, braking))
    assert (red.argmax(), blue.argmax()) == (0, 2)
    assert braking[0] > blue[0] + 3


def test_shadow_direction_opposes_sun(renderer):
    truck = Actor("truck", ahead=9)
    from_left, from_right = (
        renderer.render(build_state(truck, sun_elevation=35, sun_azimuth=azimuth))[0, 80:84] for azimuth in (90, 270)
    )
    left, right = slice(70, 90), slice(166, 186)
    assert from_left[:, right].mean() < 0.85 * from_right[:, right].mean()
    assert from_right[:, left].mean() < 0.85 * from_left[:, left].mean()


def test_frame_depends_only_on_its_state(renderer, monkeypatch, capfd):
    state = sample_states(6, np.random.default_rng(2))
    together = renderer.render(state)
    assert np.array_equal(pickle.loads(pickle.dumps(renderer)).render(state.take([4]))[0], together[4])
    monkeypatch.setattr(bullet_scene, "_MAX_BODY_COUNT", 40)
    assert np.array_equal(renderer.render(state.take(slice(None, None, -1)))[::-1], together)
    assert capfd.readouterr() == ("", "")


def test_render_calls_camera_once_per_frame():
    renderer = BulletRenderer(Camera(32, 16))
    renderer.render(sample_states(3, np.random.default_rng(0)))
    assert renderer.camera_calls == 3


@pytest.mark.slow
def test_memory_is_bounded_in_shape_count(run_python):
    program = """
import resource
import numpy as np
from falsifier.loop.camera import Camera
from falsifier.renderers import bullet_scene
from falsifier.renderers.bullet import BulletRenderer
from falsifier.scenarios.driving.random_states import sample_states
bullet_scene._MAX_SHAPE_COUNT = 100
renderer = BulletRenderer(Camera(64, 32))
for batch in range(30):
    renderer.render(sample_states(20, np.random.default_rng(batch)))
    if batch in (7, 29):
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    before, after = map(int, run_python(program).stdout.split())
    assert after < 1.05 * before
