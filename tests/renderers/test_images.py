import numpy as np
import pytest

from falsifier.loop.camera import Camera
from falsifier.renderers.raster import Rasteriser
from falsifier.renderers.raster.maths import compute_decay
from falsifier.scenarios.driving import Actor
from falsifier.scenarios.driving.random_states import sample_states

CAMERA = Camera(pitch=0)


def render_frame(state, camera=CAMERA):
    return Rasteriser(camera).render(state)[0].astype(float)


def project_ground_point(x, y, camera=CAMERA):
    """The row and column at which a point of the ground appears."""
    scale = camera.focal / (x - camera.x)
    return int(camera.height / 2 + camera.z * scale), int(camera.width / 2 - y * scale)


@pytest.mark.parametrize("camera", [Camera(), Camera(101, 57, roll=20)])
def test_frame_is_independent_of_batch(camera):
    state, renderer = sample_states(12, np.random.default_rng(0)), Rasteriser(camera)
    whole = renderer.render(state)
    assert len(np.unique(whole.reshape(12, -1), axis=0)) == 12
    for rows in ([3], [11, 0, 5], list(range(12))[::-1]):
        assert np.array_equal(renderer.render(state.take(rows)), whole[rows])


def test_car_pixels_match_paint_and_mask(build_state):
    red, blue = (render_frame(build_state(Actor("sedan", ahead=6, colour=colour))) for colour in ("red", "blue"))
    mask = Rasteriser(CAMERA).render_labels(build_state(Actor("sedan", ahead=6)), maps=True).masks[0] > 0
    changed = np.abs(red - blue).max(-1) > 40
    assert changed[mask].mean() > 0.4 and changed[~mask].sum() < 0.05 * mask.sum()
    assert red[changed].mean(0).argmax() == 0 and blue[changed].mean(0).argmax() == 2


def test_edges_are_anti_aliased(build_state):
    """A car that slides by one pixel changes the picture in several steps, not in one."""
    shifts = np.linspace(0, 20 / CAMERA.focal, 8)
    columns = [
        render_frame(build_state(Actor("truck", ahead=18.3, left=left, trim="black")))[50, 114].sum() for left in shifts
    ]
    assert len(set(np.round(np.array(columns) / 25))) >= 3


@pytest.mark.parametrize("azimuth, side", [(90, -1), (270, 1)])
def test_shadow_length_matches_sun_angle(build_state, azimuth, side):
    truck = Actor("truck", ahead=8)
    lit, shaded = (
        render_frame(build_state(*actors, sun_elevation=45, sun_azimuth=azimuth)) for actors in ((), (truck,))
    )
    ratio = shaded.sum(-1) / lit.sum(-1)
    tip = 1.2 + 3.3  # half its width, and its height at 45 degrees
    assert ratio[project_ground_point(12, side * (tip - 0.4))] < 0.8
    assert ratio[project_ground_point(12, side * (tip + 0.4))] == 1
    assert ratio[project_ground_point(12, -side * 2.5)] == 1


def test_fog_contrast_follows_koschmieder_law(build_state):
    def measure_contrast(ahead):
        white, black = (
            render_frame(build_state(Actor("truck", ahead=ahead, trim=trim), fog=0.7, exposure=-1))
            for trim in ("white", "black")
        )
        row, column = 64 - int(0.8 * CAMERA.focal / (ahead + 1.7)), 128 + int(0.75 * CAMERA.focal / (ahead + 1.7))
        return (white[row, column] ** 2 - black[row, column] ** 2).mean()

    assert measure_contrast(25) / measure_contrast(10) == pytest.approx(
        np.exp(-15 * (0.0006 + 0.12 * 0.7**3)), rel=0.08
    )


def test_decay_approximates_exponential():
    x = np.linspace(0, 40, 4000)
    assert np.abs(compute_decay(x) - np.exp(-x)).max() < 0.004


@pytest.mark.parametrize("curvature", [0, 1 / 80, -1 / 80])
def test_edge_lines_follow_road_curvature(build_state, curvature):
    camera = Camera(640, 360, pitch=0)
    state = build_state(stage={"curvature": curvature, "lanes_left": 0, "lanes_right": 0, "wear": 0})
    frame = render_frame(state, camera).sum(-1)
    for station in (8.0, 14.0, 20.0):
        for offset, painted in ((1.75, True), (-1.75, True), (0.0, False), (1.2, False)):
            x, y, _ = state.road.to_world(np.array([station]), np.array([offset]))
            assert (frame[project_ground_point(x[0], y[0], camera)] > 500) == painted


def test_night_has_headlights_and_brake_lights(build_state):
    day, night = (render_frame(build_state(sun_elevation=elevation)) for elevation in (45, -12))
    assert night[:50].mean() < 0.15 * day[:50].mean()
    assert night[project_ground_point(9, 0)].sum() > 2 * night[project_ground_point(9, 4.5)].sum()
    cruising, braking = (
        render_frame(build_state(Actor("sedan", ahead=8, brake_at=time), sun_elevation=-12)) for time in (np.inf, 0)
    )
    assert (braking - cruising)[..., 0].max() > 80


def test_glare_requires_sun_in_view(build_state):
    ahead, behind = (render_frame(build_state(sun_elevation=8, sun_azimuth=azimuth)) for azimuth in (0, 180))
    assert ahead[64 - int(CAMERA.focal * np.tan(np.radians(8))), 128].min() >= 250
    assert ahead[70:80, 100:156].mean() > 1.5 * behind[70:80, 100:156].mean()


def test_sensor_conditions_change_pixels(build_state):
    plain = render_frame(build_state())
    assert np.std(render_frame(build_state(noise=1)) - plain) == pytest.approx(7, rel=0.1)
    assert np.median(render_frame(build_state(exposure=-1)) / plain) == pytest.approx(0.5**0.5, rel=0.02)
    assert np.abs(np.diff(render_frame(build_state(blur=1)), axis=1)).max() < 0.7 * np.abs(np.diff(plain, axis=1)).max()
    rises = [np.diff(render_frame(build_state(rain=rain))[90:, 100:156, 1], axis=1) for rain in (0, 1)]
    assert (rises[1] > 12).sum() > 10 * (rises[0] > 12).sum() + 10
