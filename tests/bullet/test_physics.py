import json
from contextlib import closing

import numpy as np
import pytest

from falsifier import Real, Space, scenarios
from falsifier.loop.protocols import Command
from falsifier.loop.system_config import Rig
from falsifier.monitors import as_rulebook
from falsifier.scenarios.driving import Actor, Stage
from falsifier.scenarios.driving.bullet import BulletPhysics
from falsifier.scenarios.driving.dynamics import BRAKE_LAG, GRAVITY, WHEELBASE, KinematicPhysics
from falsifier.scenarios.driving.environment import DrivingEnvironment, build_initial_state

BULLET = Rig(detector="truth", physics="bullet")
SPACE = Space(speed=Real(0, 50), friction=Real(0.1, 1.2))


def build_scenes(speeds, frictions):
    return SPACE.scenes([{"speed": speed, "friction": each} for speed in speeds for each in frictions])


def simulate_ego(physics, scenes, seconds, acceleration=0.0, steering=0.0):
    world = DrivingEnvironment(lambda scenes: Stage(scenes["speed"], friction=scenes["friction"]), seconds, physics)
    simulation, command = world.reset(scenes), Command(*np.outer([acceleration, steering], np.ones(scenes.count)))
    for _ in range(world.max_step_count):
        simulation = world.step(simulation, command)
    return simulation.state.ego


@pytest.mark.parametrize("asked", [4.0, 20.0])
def test_stopping_distance_matches_closed_form_and_kinematic_model(asked):
    scenes = build_scenes([4, 14, 28], [0.35, 0.6, 1.0])
    speed, braking = scenes["speed"], np.minimum(asked, scenes["friction"] * GRAVITY)
    rigid, simple = (simulate_ego(physics, scenes, 9, -asked) for physics in (BulletPhysics, KinematicPhysics))
    assert not rigid.speed.any()
    assert rigid.x == pytest.approx(speed**2 / (2 * braking) + speed * BRAKE_LAG - braking * BRAKE_LAG**2 / 2, rel=0.03)
    assert rigid.x == pytest.approx(simple.x, rel=0.03)


def test_speed_follows_acceleration_command():
    scenes = build_scenes([0, 10, 45], [0.9])
    assert simulate_ego(BulletPhysics, scenes, 2).speed == pytest.approx(scenes["speed"], abs=0.02)
    gained = simulate_ego(BulletPhysics, scenes, 2, 2.0).speed - scenes["speed"]
    assert gained[1:] == pytest.approx(2 * (2 - BRAKE_LAG), abs=0.05)
    assert gained[0] == pytest.approx(2 * (2 - BRAKE_LAG), abs=0.15)  # it is less exact at a walking pace


def test_yaw_rate_matches_bicycle_model_below_friction_limit():
    low_angle = simulate_ego(BulletPhysics, build_scenes([5, 15], [0.9]), 2, steering=0.03)
    assert low_angle.yaw_rate == pytest.approx(low_angle.speed * np.tan(0.03) / WHEELBASE, rel=0.03)
    icy = simulate_ego(BulletPhysics, build_scenes([20], [0.2]), 2, steering=0.2)
    assert 0.5 < icy.y[0] / (0.2 * GRAVITY * 2**2 / 2) <= 1


def test_contact_is_reported_and_reduces_speed():
    scenes = build_scenes([10], [0.9])
    actors = [Actor("sedan", ahead=2.5), Actor("sedan", ahead=0, left=2.1), Actor("sedan", ahead=80)]
    state, _ = build_initial_state(Stage(10.0, actors), scenes, 1)
    with closing(BulletPhysics(state, 0.5)) as physics:
        ego, _, touched = physics.advance_step(state, Command(np.zeros(1), np.zeros(1)), state.actors)
    assert touched.tolist() == [[True, False, False]]
    assert ego.speed[0] == pytest.approx(10 / 2, rel=0.2)  # the two cars weigh about the same


@pytest.mark.parametrize("name", [name for name in scenarios.LIBRARY if name != "robot-approach"])
def test_nominal_scene_passes(name):
    scenario = scenarios.load(name)
    trace = scenario.build(BULLET)(scenario.space.nominal())
    verdicts = as_rulebook(scenario.spec).check(trace)
    assert not (verdicts.failed | verdicts.inconclusive).any()


SETUP_CODE = """
import json
import numpy as np
from falsifier import scenarios
from falsifier.loop.system_config import Rig

def swerve(observation):
    return {"acceleration": -3.0 * (observation.time > 2.5), "steering": 0.004 * np.sin(3 * observation.time)}

scenario = scenarios.load("lead-brake")
loop = scenario.build(Rig(detector="truth", physics="bullet", controller=swerve))
scenes = scenario.space.set(gap=(12, 16), deceleration=(5, 6)).sample(21, np.random.default_rng(3))

def last(trace):
    return {name: values[-1, : trace["length"][-1]].tolist() for name, values in trace.items() if values.ndim == 2}
"""


def test_episode_is_independent_of_order_batch_and_process(run_python):
    names = {}
    exec(SETUP_CODE, names)
    loop, scenes, last = names["loop"], names["scenes"], names["last"]
    first = last(loop(scenes.take([20])))
    assert first["collision"][-1] == 1
    assert last(loop(scenes)) == first
    assert last(loop(scenes.take([20]))) == first
    process = run_python(SETUP_CODE + "print(json.dumps(last(loop(scenes.take([20])))))")
    assert json.loads(process.stdout) == first  # and so PyBullet printed nothing
    assert process.stderr == ""


@pytest.mark.slow
def test_memory_is_bounded_in_episode_count(run_python):
    program = """
import resource
for batch in range(55):
    loop(scenario.space.set(gap=(12, 16), deceleration=(5, 6)).sample(20, np.random.default_rng(batch)))
    if batch in (4, 54):
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    before, after = map(int, run_python(SETUP_CODE + program).stdout.split())
    assert after < 1.03 * before


def test_pybullet_is_imported_lazily(run_python):
    program = """
import sys
from falsifier import scenarios
from falsifier.loop.system_config import Rig
scenarios.load("robot-approach")
scenarios.load("lead-brake").build(Rig(detector="truth"))
print("pybullet" in sys.modules)
"""
    assert run_python(program).stdout == "False\n"
