"""Masks, depths and boxes, against a ray caster that shares no code with the rasteriser."""

from dataclasses import replace

import numpy as np
import pytest

from falsifier.errors import InputError
from falsifier.loop.camera import Camera
from falsifier.renderers.meshes import DETAILS, MODELS, get_mesh
from falsifier.renderers.meshes.shapes import Material, make_box
from falsifier.renderers.raster import Rasteriser
from falsifier.scenarios.driving import EGO_LENGTH, Actor
from falsifier.scenarios.driving.random_states import sample_states
from falsifier.world.state import BodyAsset, StaticBodyView


def fix_detail_level(name):
    """A model with one level of detail, so that the ray caster need not know which is drawn."""
    return replace(MODELS[name], mesh=lambda detail, phase: get_mesh(MODELS[name], 1), stride=0.0)


CUBE = BodyAsset("cube", "car", (2, 2, 2), lambda detail, phase: make_box((-1, 1), (-1, 1), (0, 2), Material(1, 1, 1)))
SHAPES = [fix_detail_level("sedan"), fix_detail_level("truck"), fix_detail_level("adult"), CUBE]


def cast_rays(state, camera):
    """The depth at which each pixel's ray meets each actor, by Moeller and Trumbore's test; shape (A, H, W)."""
    eye, axes = (each[0] for each in camera.compute_pose(state.ego))
    rows, columns = np.mgrid[: camera.height, : camera.width] + 0.5
    local = [(columns - camera.width / 2) / camera.focal, (rows - camera.height / 2) / camera.focal, 0 * rows + 1]
    rays = np.stack(local, -1).reshape(-1, 3) @ axes
    depths, actors = [], state.actors
    for index, model in enumerate(actors.model[0]):
        mesh, heading = state.models[model].mesh(0, 0), actors.heading[0, index]
        turn = np.array([[np.cos(heading), np.sin(heading), 0], [-np.sin(heading), np.cos(heading), 0], [0, 0, 1]])
        points = mesh.vertices @ turn + (actors.x[0, index], actors.y[0, index], 0)
        a, b, c = points[mesh.triangles].transpose(1, 0, 2)
        ab, ac, back = b - a, c - a, eye - a
        facing = -rays @ np.cross(ab, ac).T
        with np.errstate(all="ignore"):
            u, v = rays @ np.cross(ac, back).T / facing, rays @ np.cross(back, ab).T / facing
            t = (np.cross(back, ab) * ac).sum(1) / facing
            hit = (facing > 0) & (u >= 0) & (v >= 0) & (u + v <= 1) & (t >= 0.1)
        depths.append(np.where(hit, t, np.inf).min(1).reshape(rows.shape))
    return np.array(depths)


@pytest.mark.parametrize("seed", range(8))
def test_masks_and_depths_match_ray_caster(build_state, seed):
    rng = np.random.default_rng(seed)
    camera = Camera(83, 50, fov=rng.uniform(50, 110), pitch=rng.uniform(-3, 12), roll=rng.uniform(-25, 25), yaw=seed)
    # The first one passes beside the camera and behind it, so the near plane cuts it.
    actors = [Actor(SHAPES[1], ahead=-4, left=rng.choice([-1.6, 1.6]))]
    actors += [
        Actor(shape, ahead=rng.uniform(1, 14), left=rng.uniform(-3, 3), heading_deg=rng.uniform(0, 360))
        for shape in SHAPES
    ]
    state = build_state(*actors)
    truth, each = Rasteriser(camera).render_labels(state, maps=True), cast_rays(state, camera)
    expected = np.where(np.isfinite(each.min(0)), each.argmin(0) + 1, 0)
    assert (expected == 1).sum() > 100
    assert (truth.masks[0] != expected).sum() <= 3
    both = (truth.masks[0] == expected) & (expected > 0)
    assert np.mean(np.abs(truth.depths[0][both] / each.min(0)[both] - 1) < 1e-3) > 0.998


def test_boxes_match_masks_exactly():
    state = sample_states(30, np.random.default_rng(0))
    truth = Rasteriser(Camera()).render_labels(state, maps=True)
    assert (truth.visible > 0).sum() > 100
    for (frame, actor), visible in np.ndenumerate(truth.visible):
        rows, columns = np.nonzero(truth.masks[frame] == actor + 1)
        expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [0, 0, 0, 0]
        assert truth.boxes[frame, actor].tolist() == expected
        assert (visible > 0) == (len(rows) > 0)
    quick = Rasteriser(Camera()).render_labels(state)
    assert np.array_equal(quick.boxes, truth.boxes) and np.array_equal(quick.visible, truth.visible)


@pytest.mark.parametrize("camera", [Camera(), Camera(fov=130, yaw=-40, roll=30, z=3, pitch=15)])
def test_labels_without_maps_skip_only_non_occluding_scenery(camera):
    state = sample_states(150, np.random.default_rng(1))
    state = replace(state, ego=replace(state.ego, y=state.ego.y + 11))  # behind the trees
    quick, whole = Rasteriser(camera).render_labels(state), Rasteriser(camera).render_labels(state, maps=True)
    assert np.array_equal(quick.boxes, whole.boxes) and np.array_equal(quick.visible, whole.visible)
    bare = replace(
        state, props=StaticBodyView.from_bodies(replace(state.props.bodies, model=state.props.bodies.model * 0 - 1))
    )
    assert (Rasteriser(camera).render_labels(bare).visible > quick.visible).sum() > 10


def test_cube_projection_matches_pinhole_model(build_state):
    camera = Camera(640, 360, pitch=0)
    truth = Rasteriser(camera).render_labels(build_state(Actor(CUBE, ahead=10)), maps=True)
    depth = 10 + EGO_LENGTH / 2 - camera.x
    expected = np.array([-1, camera.z - 2, 1, camera.z]) * camera.focal / depth + (320, 180, 320, 180)
    assert truth.whole_boxes[0, 0] == pytest.approx(expected, abs=0.01)
    assert truth.depths[0, 180, 320] == pytest.approx(depth, rel=1e-4)
    assert truth.depths[0, 350, 10] == pytest.approx(camera.z * camera.focal / 170.5, rel=1e-4)
    assert truth.depths[0, 0, 0] == np.inf


def test_visible_fraction_includes_occlusion_and_truncation(build_state):
    camera = Camera(640, 360, pitch=0)
    renderer = Rasteriser(camera)
    hidden = renderer.render_labels(build_state(Actor(CUBE, ahead=30), Actor(CUBE, ahead=10, left=1)))
    assert hidden.visible[0] == pytest.approx([0.5, 1], abs=0.02)
    turned = Rasteriser(replace(camera, yaw=30)).render_labels(build_state(Actor(CUBE, ahead=30)))
    assert turned.visible[0, 0] == pytest.approx(0.5, abs=0.05)
    assert renderer.render_labels(build_state(Actor(CUBE, ahead=-20))).visible[0, 0] == 0


@pytest.mark.parametrize("name", MODELS)
def test_mesh_bounds_match_declared_size(name):
    model = MODELS[name]
    for detail in range(DETAILS):
        vertices = get_mesh(model, detail).vertices
        assert vertices[:, 2].min() == pytest.approx(0, abs=0.06)
        assert vertices[:, 2].max() == pytest.approx(model.size[2], rel=0.06)
        if model.category in ("car", "truck", "bicycle"):
            assert np.ptp(vertices[:, 0]) == pytest.approx(model.size[0], rel=0.04)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"size": "640"}, "WIDTHxHEIGHT"),
        ({"size": "99999x100"}, "4096"),
        ({"fov": "wide"}, "must be a number"),
        ({"fov": "nan"}, "from 10 to 150"),
        ({"pitc": "3"}, "Did you mean 'pitch'"),
    ],
)
def test_invalid_camera_setting_is_reported(settings, message):
    with pytest.raises(InputError, match=message):
        Camera().apply_settings(settings)
