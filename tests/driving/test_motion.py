"""Dynamics, scripts and collisions, against closed forms and Shapely."""

import numpy as np
import pytest
from shapely import affinity, box

from falsifier import Real, Rig, Space
from falsifier.scenarios.driving import EGO_LENGTH, EGO_WIDTH, Actor, Stage, contact, crossing, driving
from falsifier.scenarios.driving.dynamics import BRAKE_LAG, GRAVITY, WHEELBASE
from falsifier.scenarios.driving.environment import build_initial_state

SPACE = Space(value=Real(0, 100))


def simulate_constant_command(stage, values, seconds=10, **command):
    """The trace, and each episode's last state, under a constant command."""
    loop = driving(SPACE, lambda scenes: stage(scenes["value"]), seconds=seconds).build(
        Rig(detector="truth", controller=lambda observation: command)
    )
    last = {}
    trace = loop(
        SPACE.scenes([{"value": value} for value in values]),
        lambda rows, state, percepts: last.update({row: state.take([i]) for i, row in enumerate(rows)}),
    )
    return trace, [last[row] for row in range(len(values))]


@pytest.mark.parametrize("friction", [0.4, 0.9])
def test_stopping_distance_matches_closed_form(friction):
    speeds = np.array([8.0, 15, 30])
    _, ends = simulate_constant_command(lambda speed: Stage(speed, friction=friction), speeds, acceleration=-50)
    maximum = friction * GRAVITY
    expected = speeds**2 / (2 * maximum) + speeds * BRAKE_LAG - maximum * BRAKE_LAG**2 / 2
    assert [end.ego.x[0] for end in ends] == pytest.approx(expected, rel=1e-3)


def test_yaw_rate_matches_bicycle_model_below_friction_limit():
    _, (slow, fast) = simulate_constant_command(
        lambda speed: Stage(speed, lanes_left=99), [5, 30], seconds=2, steering=0.1
    )
    assert slow.ego.yaw_rate[0] == pytest.approx(5 * np.tan(0.1) / WHEELBASE)
    assert fast.ego.yaw_rate[0] * 30 == pytest.approx(0.9 * GRAVITY)


def test_swept_collision_prevents_tunnelling():
    ahead = np.linspace(20, 31, 23)
    trace, _ = simulate_constant_command(lambda value: Stage(110, [Actor("cone", ahead=value)]), ahead)
    last = trace["length"] - 1
    assert (trace["collision"][np.arange(23), last] == 1).all()
    assert trace["gap"][np.arange(23), last] == pytest.approx(-11)


def test_signals_match_closed_forms():
    trace, _ = simulate_constant_command(
        lambda value: Stage(15, [Actor("sedan", ahead=value, speed=10)], left=0.3), [42], seconds=4
    )
    assert trace["gap"][0] == pytest.approx(42 - 5 * trace["time"])
    assert trace["ttc"][0] == pytest.approx(42 / 5 - trace["time"])
    assert trace["lane_margin"][0] == pytest.approx((3.5 - EGO_WIDTH) / 2 - 0.3)


@pytest.mark.parametrize("left", [-4, 6])
def test_crossing_actor_collides_at_impact_point(left):
    trace, (end,) = simulate_constant_command(
        lambda _: Stage(10, [crossing("adult", ego_speed=10, speed=1.5, left=left, impact=0.25)]), [0]
    )
    assert np.nanmax(trace["collision"]) == 1
    assert end.actors.y[0, 0] == pytest.approx(np.sign(left) * EGO_WIDTH / 4, abs=0.16)


def test_scripts_follow_brake_and_swerve_parameters():
    actor = Actor("sedan", ahead=0, left=3.5, speed=12, brake_at=4, deceleration=3, swerve_by=-3.5, swerve_speed=2)
    state, scripts = build_initial_state(Stage(0, [actor]), SPACE.nominal(), 0)
    path = [scripts.compute_bodies(time, state.road) for time in np.arange(0, 10, 0.05)]
    x, y = np.array([(each.x[0, 0], each.y[0, 0]) for each in path]).T
    assert x[-1] - x[0] == pytest.approx(12 * 4 + 12**2 / 6)
    assert (y[0], y[-1], np.diff(y).min() / 0.05) == pytest.approx((3.5, 0, -2), abs=0.01)


def build_footprint(x, y, heading, half_length, half_width):
    shape = affinity.rotate(box(-half_length, -half_width, half_length, half_width), heading, use_radians=True)
    return affinity.translate(shape, x, y)


def test_distances_and_swept_collisions_agree_with_shapely():
    rng = np.random.default_rng(0)
    start, end = rng.uniform(-9, 9, (2, 2, 400, 1))
    rest = rng.uniform(0, 7, (400, 1)), rng.uniform(0.2, 3, (400, 1)), rng.uniform(0.2, 1, (400, 1))
    before, after = contact.Footprints(*start, *rest), contact.Footprints(*end, *rest)
    touched, distance = contact.detect_contacts(before, after), contact.compute_distance(after)
    ego = build_footprint(0, 0, 0, EGO_LENGTH / 2, EGO_WIDTH / 2)
    assert 100 < touched.sum() < 300
    for row in range(400):
        first, last = (build_footprint(*(each[row, 0] for each in vars(boxes).values())) for boxes in (before, after))
        assert touched[row, 0] == first.union(last).convex_hull.intersects(ego)
        if not last.intersects(ego):
            assert distance[row, 0] == pytest.approx(last.distance(ego))


def test_road_coordinates_round_trip():
    scenes, rng = SPACE.sample(50, np.random.default_rng(0)), np.random.default_rng(1)
    curvature = rng.choice([0, 1e-9, 0.01, -0.014], 50)
    road = build_initial_state(Stage(0, curvature=curvature), scenes, 0)[0].road
    station, offset = rng.uniform(-30, 200, 50), rng.uniform(-8, 8, 50)
    x, y, heading = road.to_world(station, offset)
    assert np.array(road.to_road(x, y)) == pytest.approx(np.array([offset, heading]), abs=1e-9)
