from dataclasses import replace

import numpy as np
import pytest

from falsifier.errors import InputError
from falsifier.loop.protocols import Command
from falsifier.loop.system_config import Rig
from falsifier.run_config import Setup
from falsifier.scenarios.library.robot_approach import build_actors, scenario, space
from falsifier.scenarios.robots import ROVER
from falsifier.scenarios.robots.environment import TURNING_LENGTH, RobotEnvironment

TRUTH = Rig(detector="truth")


def get_final_values(trace, name):
    return trace[name][np.arange(len(trace["length"])), trace["length"] - 1]


def test_robot_parks_with_exact_perception_in_any_batch():
    loop, scenes = scenario.build(TRUTH), space.sample(30, np.random.default_rng(0))
    trace = loop(scenes)
    assert get_final_values(trace, "miss").max() < 0.15
    assert not get_final_values(trace, "speed").any()
    assert np.nanmin(trace["gap"]) > 0
    assert np.array_equal(loop(scenes.take([21]))["miss"][0], trace["miss"][21], equal_nan=True)


def test_turning_radius_matches_steering_angle():
    environment = RobotEnvironment(ROVER, build_actors, 5)
    simulation = environment.reset(space.nominal())
    for step in range(8):
        simulation = environment.step(simulation, Command(np.array([2.0 * (step < 2)]), np.array([-0.3])))
    ego = simulation.state.ego
    assert ego.speed == pytest.approx(1, rel=0.05)
    assert ego.yaw_rate == pytest.approx(ego.speed * np.tan(-0.3) / TURNING_LENGTH, rel=0.05)


def test_beacon_contact_is_collision():
    loop = scenario.build(replace(TRUTH, controller=lambda observation: {"acceleration": 2.0}))
    trace = loop(space.set(bearing=0).nominal())
    assert get_final_values(trace, "collision") == 1
    assert get_final_values(trace, "gap") < 0
    assert get_final_values(trace, "distance") < 1


def test_reference_model_passes_nominal_scene():
    trace = scenario.build(Rig(device="cpu"))(space.nominal())
    assert get_final_values(trace, "miss") < 0.3
    assert np.nanmin(trace["gap"]) > 0


@pytest.mark.slow
def test_search_finds_perception_failures():
    result = Setup("robot-approach", rig=Rig(device="cpu")).run(budget=200, stop_at=2)
    assert {counterexample.blame for counterexample in result.counterexamples} == {"perception"}


@pytest.mark.parametrize(("part", "message"), [("physics", "Valid: bullet"), ("renderer", "Valid: raster, bullet")])
def test_unsupported_component_is_rejected(part, message):
    with pytest.raises(InputError, match=message):
        scenario.build(replace(TRUTH, **{part: "kinematic"}))


def test_invalid_robot_raises_input_error_without_native_output(tmp_path, capfd):
    with pytest.raises(InputError, match="Did you mean 'left_wheel'"):
        RobotEnvironment(replace(ROVER, wheels={"left_weel": 0.2}), build_actors, 5).start(space.nominal())
    (tmp_path / "broken.urdf").write_text("<robot>")
    with pytest.raises(InputError, match=r"broken\.urdf"):
        RobotEnvironment(replace(ROVER, urdf=tmp_path / "broken.urdf"), build_actors, 5).start(space.nominal())
    assert capfd.readouterr() == ("", "")
