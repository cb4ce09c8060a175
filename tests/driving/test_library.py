import numpy as np
import pytest

from falsifier import Real, Rig, Setup, Space
from falsifier.errors import InputError
from falsifier.monitors import as_rulebook
from falsifier.scenarios import LIBRARY, load
from falsifier.scenarios.driving import Actor, Stage, driving
from falsifier.scenarios.robots import ROVER, approach

DRIVING = [name for name in LIBRARY if name != "robot-approach"]

# Values from Euro NCAP's and UN R157's tests.
PROTOCOLS = {
    "lead-brake": [{"speed": 50, "gap": 12, "deceleration": 6}, {"gap": 40, "deceleration": 2}],
    "stopped-car": [{"speed": 10, "headway": 5, "offset": -0.9}, {"speed": 50, "offset": 0.9}],
    "slow-car": [{"speed": 30, "lead_speed": 20}, {"speed": 80, "lead_speed": 20}],
    "cut-in": [{"speed": 20, "slower_by": 10, "gap": 0}, {"speed": 60, "slower_by": 50, "gap": 60, "lateral_speed": 3}],
    "cut-out": [{"speed": 5, "obstacle_gap": 10, "lateral_speed": 0.5}, {"speed": 60, "obstacle_gap": 100}],
    "pedestrian-crossing": [{"speed": 10, "impact": 25}, {"speed": 60, "walking_speed": 8, "start_aside": 6}],
    "hidden-child": [{"speed": 10, "walking_speed": 5, "clearance": 1}, {"speed": 60}],
    "cyclist": [{"path": "crossing", "speed": 10}, {"path": "ahead", "speed": 80, "cycling_speed": 20, "impact": 25}],
}


@pytest.mark.parametrize("name", DRIVING)
@pytest.mark.parametrize("detector", [None, "truth"])
def test_nominal_scene_passes(name, detector):
    subject = Setup(name, rig=Rig(detector=detector)).build()
    verdicts = subject.rulebook.check(subject.system(subject.space.scenes([{}] * 3, seeds=range(3))))
    assert not verdicts.failed.any() and not verdicts.inconclusive.any() and not verdicts.errors


@pytest.mark.parametrize("name", sorted(set(DRIVING) - {"phantom-braking"}))
def test_nominal_scene_fails_with_zero_command(name):
    subject = Setup(name, rig=Rig(detector="truth", controller=lambda observation: {})).build()
    assert subject.rulebook.check(subject.system(subject.space.nominal())).failed.all()


@pytest.mark.parametrize("name", LIBRARY)
def test_scenarios_include_shared_factors(name):
    space = load(name).space.set(fog=0, rain=0, sun_elevation=45)
    assert space.is_admissible(space.nominal()).all()
    assert space.factors["sun_elevation"].unit == "deg"


@pytest.mark.parametrize("name", PROTOCOLS)
def test_factor_ranges_cover_protocols(name):
    space = load(name).space
    assert space.is_admissible(space.scenes(PROTOCOLS[name])).all()


@pytest.mark.parametrize("name", ["hidden-child", "lane-keeping"])
def test_episode_is_independent_of_batch(name):
    scenario = load(name)
    loop, scenes = scenario.build(Rig(device="cpu")), scenario.space.sample(19, np.random.default_rng(0))
    batched = loop(scenes)
    for row in (0, 18):
        alone = loop(scenes.take([row]))
        for signal in alone.keys() - {"time"}:
            assert np.array_equal(alone[signal][0], batched[signal][row], equal_nan=True), signal


def test_early_termination_preserves_outcomes():
    scenario, rulebook = load("lead-brake"), as_rulebook("always[0:3] (speed > 12)")
    loop, scenes = scenario.build(Rig(detector="truth")), scenario.space.sample(12, np.random.default_rng(0))
    complete, truncated = loop(scenes), loop.watching(rulebook)(scenes)
    assert truncated["length"].sum() < 0.7 * complete["length"].sum()
    assert np.array_equal(rulebook.check(truncated).failed, rulebook.check(complete).failed)
    assert 0 < rulebook.check(truncated).failed.sum() < 12


def test_open_deadline_prevents_truncation():
    result = Setup("stopped-car", spec="always[0:9] (gap > 0)", rig=Rig(detector="truth")).run(budget=6, search="sobol")
    assert result.passed == 6


def test_reference_selects_default_model():
    scenario = load("stopped-car")
    loops = [scenario.build(Rig(detector=name, device="cpu")) for name in (None, "reference")]
    state = loops[0].world.start(scenario.space.scenes([{"headway": 3, "speed": 20}])).state
    default, named = (loop.compute_percepts(state) for loop in loops)
    assert default.valid.any() and np.array_equal(default.boxes, named.boxes) and loops[1].check is None


def test_out_of_range_input_is_rejected_before_simulation():
    space = Space(gap=Real(20, 60))
    crowd = driving(space, lambda scenes: Stage(10, [Actor("cone", ahead=30)] * 10**6))
    with pytest.raises(InputError, match="at most 1000 actors"):
        crowd.build(Rig(detector="truth"))(space.nominal())
    for long in (driving(space, list, seconds=601), approach(ROVER, space, list, "gap > 0", seconds=601)):
        with pytest.raises(InputError, match="to 600 s"):
            long.build(Rig(detector="truth"))


@pytest.mark.parametrize(
    ("line", "message"), [("scenario = spcae", "NameError"), ("raise SystemExit(2)", "SystemExit")]
)
def test_load_error_reports_file_and_line(tmp_path, line, message):
    (tmp_path / "mine.py").write_text(f"import math\n{line}\n")
    with pytest.raises(InputError, match=f"mine.py, line 2: {message}"):
        load(str(tmp_path / "mine.py"))
