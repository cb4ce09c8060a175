"""Specs as runs and suites use them."""

import numpy as np
import pytest

from falsifier import Real, Space, batched
from falsifier.errors import InputError
from falsifier.loop.system_config import Rig
from falsifier.regression.suite_runner import check_suite
from falsifier.run_config import Setup
from falsifier.runs import Evaluator

SPACE = Space(x=Real(0, 1))
SCENES = SPACE.scenes([{"x": 0.25}, {"x": 0.75}])
FORMAT_1_SUITE = """falsifier_suite = 1
[[case]]
name = "stored"
scenario = "stopped-car"
spec = "{spec}"
seed = 0
scene = {{speed = 36.0}}
rig = {{detector = "truth"}}
[end]
"""


def evaluate_stopped_car(spec):
    evaluator = Setup("stopped-car", {"speed": 70}, spec, Rig(detector="truth")).build()
    return evaluator.evaluate_scenes(evaluator.space.nominal())


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("always (speed > 20 implies gap > 10)", "'20 km/h' or '20 m/s'"),
        ("always (abs(speed) < 60)", "'60 km/h' or '60 m/s'"),
        ("always (gap < 60 km/h)", "different dimensions"),
        ("gap > 2", "no temporal operator"),
    ],
)
def test_ambiguous_spec_is_refused(spec, cause):
    with pytest.raises(InputError, match=cause):
        evaluate_stopped_car(spec)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("always (speed < 60 km/h)", -10 / 3.6),
        ("always (speed * 3.6 < 60)", -10),
        ("always[0:1] (time < 1500 ms)", 0.5),
    ],
)
def test_scenario_reads_units_and_time(spec, expected):
    assert evaluate_stopped_car(spec).robustness.item() == pytest.approx(expected)


@pytest.mark.parametrize("spec", ["always (speed < 12)", "speed < 12", "unused = always gap < 0; always speed < 12"])
def test_stored_spec_keeps_its_meaning(tmp_path, spec):
    path = tmp_path / "stored.suite.toml"
    path.write_text(FORMAT_1_SUITE.format(spec=spec))
    (result,) = check_suite(path).cases
    assert (result.outcome, result.robustness) == ("passed", pytest.approx(2))

    stored = {"scenario": "stopped-car", "settings": {}, "spec": spec, "rig": {"detector": "truth"}, "folder": "."}
    setup = Setup.from_description(stored)
    evaluator = setup.build()
    assert evaluator.evaluate_scenes(evaluator.space.scenes([{"speed": 36}])).robustness.item() == pytest.approx(2)
    assert setup.describe()["spec"] == spec
    with pytest.raises(InputError, match="ambiguous"):
        Setup.from_description(stored, spec="always (speed < 13)").build()


@pytest.mark.parametrize("time", [[0, 1, 2], [[0, 1, 2], [0, 1, 2]]])
def test_time_is_a_signal_in_either_shape(time):
    def simulate_scenes(scenes):
        return {"time": time, "y": scenes["x"][:, None] * [9, 9, 1]}

    episodes = Evaluator.from_spec(simulate_scenes, SPACE, "always (time > 1 implies y > 0.5)").evaluate_scenes(SCENES)
    assert episodes.failed.tolist() == [True, False]


def test_masked_sample_is_an_error():
    y = np.ma.array([1, 1], mask=[0, 1])
    for system in (
        batched(lambda scene: {"time": [0, 1], "y": y}),
        lambda _: {"time": [0, 1], "y": np.ma.stack([y, y])},
    ):
        assert (
            Evaluator.from_spec(system, SPACE, "always y > 0").evaluate_scenes(SCENES).error[0]
            == "Signal 'y' is NaN at time 1 s."
        )


def test_window_keeps_its_last_sample_with_float32_times():
    trace = {"time": np.array([0, 0.1, 0.2, 0.3, 0.4], np.float32), "y": [1, 1, 1, -1, 1]}
    assert (
        Evaluator.from_spec(batched(lambda scene: trace), SPACE, "always[0:0.3] y > 0")
        .evaluate_scenes(SCENES)
        .failed.all()
    )
