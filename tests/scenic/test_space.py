"""Programs as scene spaces, against Scenic's own sampler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scenic
import shapely
from scipy.stats import ks_2samp

from falsifier import Choice, Integer, Real, scenarios
from falsifier.scenarios.scenic.internals import isolate_random_state, seed_generators
from falsifier.scenarios.scenic.regions import RegionSampler
from falsifier.scenarios.scenic.space import ScenicProgram

EVERY_KIND = """
    param plain = Range(2, 5)
    param bell = Normal(1, 2)
    param cut = TruncatedNormal(0, 2, -1, 4)
    param nested = Range(0, Range(1, 9))
    param weighted = Options({1: 0.7, 2: 0.1, 3: 0.2})
    param whole = DiscreteRange(0, DiscreteRange(1, 6))
    soft = Range(0, 1)
    param soft = soft
    ego = new Car on road, with regionContainedIn None
    spot = new OrientedPoint on curb
    param curb_x = spot.position.x
    param curb_heading = spot.heading
    walker = new Pedestrian in CircularRegion(ego.position, 20), with regionContainedIn None
    mutate walker
    require ego.position.x > -100
    require[0.5] soft > 0.7
"""


def extract_measurements(scene):
    ego, walker = scene.objects
    numbers = {
        name: value for name, value in scene.params.items() if isinstance(value, int | float) and name != "use2DMap"
    }
    poses = {"x": ego.position.x, "y": ego.position.y, "apart": ego.distanceTo(walker), "facing": walker.heading}
    return numbers | poses | dict(zip("rgb", ego.color[:3], strict=True))


@pytest.mark.parametrize("count", [250, pytest.param(2000, marks=pytest.mark.slow)])
def test_uniform_points_match_scenic_distribution(write_program, tmp_path, count):
    path = Path(write_program(EVERY_KIND))
    program, rng = ScenicProgram(path), np.random.default_rng(0)
    scenes = program.space.decode(rng.random((2 * count, program.space.dims)), rng.integers(2**31, size=2 * count))
    for name in (path.name, "crossroads.xodr"):  # Scenic itself writes beside the map
        shutil.copy(path.parent / name, tmp_path)
    with isolate_random_state():
        actual = [
            extract_measurements(scene) for scene in map(program.build_scene, program.compute_keys(scenes)) if scene
        ]
        native = scenic.scenarioFromFile(str(tmp_path / path.name), mode2D=True)
        seed_generators(0)
        expected = [extract_measurements(native.generate()[0]) for _ in range(count)]
    assert len(actual) > count / 2 and len(expected[0]) == 16
    probabilities = {
        name: ks_2samp(*([row[name] for row in rows] for rows in (actual, expected))).pvalue for name in expected[0]
    }
    assert min(probabilities.values()) > 0.001, probabilities


def test_factors_use_program_names_and_values(write_program):
    space = scenarios.load(
        write_program("""
            param pace = VerifaiRange(1, 3)
            param lanes = VerifaiDiscreteRange(1, 4)
            param mood = VerifaiOptions(["calm", "rash"])
            param fog = Range(0, 0.2)
            noise = Normal(0, 1)
            ego = new Car on road
            ahead = ego.position.x + 1
            new Pedestrian at Range(20, 30) @ 5.2, with size noise
            def hidden():
                luck = Range(0, 1)
                require luck > 0.2
            hidden()
        """)
    ).space
    ends = {
        name: (type(space.factors[name]), space.factors[name].low, space.factors[name].high)
        for name in ("pace", "lanes", "fog")
    }
    assert ends == {"pace": (Real, 1, 3), "lanes": (Integer, 1, 4), "fog": (Real, 0, 0.2)}
    assert isinstance(space.factors["mood"], Choice) and space.factors["mood"].options == ("calm", "rash")
    named = {"ego.position.x", "ego.position.y", "ego.color.quantile", "Pedestrian1.position", "noise_2.quantile"}
    assert named | {"line13", "rain", "noise"} <= space.factors.keys()
    assert space.is_admissible(space.scenes([{}, {"line13": 0.1}, {"line13": 0.3}])).tolist() == [True, False, True]
    assert "verifai" not in sys.modules


def test_mutate_rejects_episodes_but_not_candidates(write_program):
    space = scenarios.load(
        write_program("ego = new Car at Range(20, 40) @ -1.75\nmutate ego\nrequire ego.position.y > -1.75")
    ).space
    rng = np.random.default_rng(0)
    unit = rng.random((100, space.dims))
    assert space.is_admissible(space.decode(unit)).mean() > 0.9
    assert space.is_admissible(space.decode(unit, np.arange(1, 101))).mean() == pytest.approx(0.5, abs=0.15)


def test_distance_is_computed_on_scene_geometry(write_program):
    space = scenarios.load(
        write_program("""
            ego = new Car at 20 @ -1.75
            new Car at (Range(40, 60) + Range(0, 20)) @ -1.75, with color (1, 0, 0)
        """)
    ).space
    first, second = "Car1.position", "Car1.position_2"
    scenes = space.scenes([{first: 40, second: 10}, {first: 50, second: 0}, {first: 55, second: 5}])
    # The car is 10 m of 20 further on; its heading and the 7 conditions are the same.
    assert space.distance(scenes, scenes)[0] == pytest.approx([0, 0, np.sqrt(0.5**2 / 9)])


def test_region_sampler_is_uniform_and_continuous():
    shape = shapely.box(0, 0, 10, 10).difference(shapely.Point(4, 5).buffer(2)) | shapely.box(12, 3, 15, 4)
    outline, grid = RegionSampler(shape), (np.arange(50) + 0.5) / 50
    points = shapely.points([outline.sample_point(u, v) for u in grid for v in grid])
    assert shapely.dwithin(shape, points, 1e-6).all()
    for window in (shapely.box(0, 0, 5, 4), shapely.box(3, 6, 14, 9), shapely.box(11, 0, 20, 9)):
        assert shapely.contains(window, points).mean() == pytest.approx((window & shape).area / shape.area, abs=0.015)
    lane = RegionSampler(shapely.LineString([(0, 0), (60, 30), (100, 20)]).buffer(2))
    assert np.hypot(*np.diff([lane.sample_point(u, 0.3) for u in np.linspace(0, 1, 101)], axis=0).T).max() < 2


@pytest.mark.slow
def test_seed_reproduces_run_across_processes(write_program):
    path = write_program("""
        behavior Dither():
            while True:
                take SetWalkingSpeedAction(Range(0, 3))
        ego = new Car at Range(20, 40) @ -1.75, with speed 8
        walker = new Pedestrian at Range(45, 60) @ -5.2, facing 0 deg, with behavior Dither()
        mutate walker by 0.3
        for _ in range(4):
            a, b = Range(0, 1), Range(0, 1)
            require a + b > 0.3
        require[0.5] ego.position.x > 30
        terminate after 3 seconds
    """)
    code = (
        "import sys; from falsifier.run_config import Setup; from falsifier.loop.system_config import Rig\n"
        "run = Setup(sys.argv[1], rig=Rig(detector='truth')).run(budget=24, seed=5, search='random')\n"
        "print(list(run.plan.space.factors), run.history().episodes.robustness.tolist()); assert run.passed > 3"
    )
    outputs = {
        subprocess.check_output([sys.executable, "-c", code, path], env=os.environ | {"PYTHONHASHSEED": salt})
        for salt in "12"
    }
    assert len(outputs) == 1
