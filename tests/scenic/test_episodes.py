"""Scenic's behaviours, records and requirements in the closed loop."""

import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import scenic

from falsifier.loop.recording import record_episodes
from falsifier.loop.system_config import Rig
from falsifier.run_config import Setup
from falsifier.runs import Outcome
from falsifier.world.trajectories import extract_trajectories

CARLA = "scenic.simulators.carla.model"

STOPPED_CAR = """
    behavior Cheat():
        try:
            do FollowLaneBehavior(12)
        interrupt when withinDistanceToAnyCars(self, 25):
            take SetThrottleAction(0), SetBrakeAction(1)
    ego = new Car at 20 @ -1.75, with speed 12, with behavior Cheat()
    new Car at 70 @ -1.75
    terminate after 8 seconds
"""


def detect_nothing(frames):
    return [[] for _ in frames]


def build_evaluator(path, spec=None, **rig):
    return Setup(path, spec=spec, rig=Rig(**{"detector": "truth"} | rig)).build()


def run_nominal_scene(path, spec=None, **rig):
    """The signals of the nominal scene."""
    subject = build_evaluator(path, spec, **rig)
    episodes, trace = subject.trace_scene(subject.space.nominal())
    assert trace, episodes.error[0] or "rejected"
    return trace


def test_controller_overrides_program_braking(write_program):
    path = write_program(STOPPED_CAR)
    subject = build_evaluator(path, detector=detect_nothing)
    episodes = subject.judge(subject.space.nominal())
    assert episodes.failed[0] and episodes.blame[0] == "perception"
    assert subject.replay_scenes(subject.space.nominal()).diagnosis[0]["kind"] == "missed"
    seeing, kept = run_nominal_scene(path), run_nominal_scene(path, detector=detect_nothing, controller="scenic")
    assert seeing["speed"][-1] == 0 and 0 < seeing["gap"][-1] < 8
    # The behaviour brakes at 8 m/s^2 from 25 m between centres: 9 m to stop, and about 2.5 m of delays.
    assert kept["gap"][-1] == pytest.approx(25 - 4.43 - 9 - 2.5, abs=0.8)


def test_scenic_behaviour_reads_detections(examples):
    path = examples / "own_brake.scenic"
    assert run_nominal_scene(path, controller="scenic")["gap"].min() > 2
    subject = build_evaluator(path, detector=detect_nothing, controller="scenic")
    assert subject.judge(subject.space.nominal()).blame[0] == "perception"


def test_model_receives_batches(write_program):
    sizes = []
    subject = build_evaluator(
        write_program(STOPPED_CAR), detector=lambda frames: sizes.append(len(frames)) or detect_nothing(frames)
    )
    subject.evaluate_scenes(subject.space.sample(6, np.random.default_rng(0)))
    assert set(sizes) == {6}


@pytest.mark.parametrize("physics", ["kinematic", "bullet"])
def test_vehicles_follow_junction_manoeuvres(write_program, physics):
    path = write_program("""
        def way(road, kind):
            start = network.laneAt(road)
            turn = [each for each in start.maneuvers if each.type is kind][0]
            return [start, turn.connectingLane, turn.endLane]
        ego = new Car at 30 @ 1.75, with behavior FollowTrajectoryBehavior(8, way(30 @ 1.75, ManeuverType.LEFT_TURN))
        route = way(-1.75 @ 20, ManeuverType.RIGHT_TURN)
        other = new Car at -1.75 @ 20, with behavior FollowTrajectoryBehavior(8, route)
        record ego.position as ego
        record other.position as other
        record min(lane.centerline.distanceTo(other.position) for lane in route) as astray
        terminate after 11 seconds
    """)
    trace = run_nominal_scene(path, physics=physics, controller=lambda seen: {})
    assert (trace["ego_x"][-1], trace["other_y"][-1]) == pytest.approx((-1.75, 1.75), abs=0.2)
    assert trace["ego_y"][-1] < -20 and trace["other_x"][-1] < -30
    assert np.abs(trace["lane_offset"]).max() < 0.5 and trace["astray"].max() < 3.5 / 2


def test_step_semantics_match_scenic_simulator(write_program, tmp_path):
    path = Path(
        write_program(
            """
            behavior Stroll():
                wait for 3 steps
                take SetWalkingDirectionAction(90 deg), SetWalkingSpeedAction(1.5)
                wait until simulation().currentTime == 9
                take SetWalkingSpeedAction(0.5)
            ego = new Car at 20 @ -1.75
            walker = new Pedestrian at 60 @ 5.2, with behavior Stroll()
            record walker.position.x as x
            record initial walker.position.x as first
            record final walker.position.x as last
            terminate when walker.position.x < 58.87
            """,
            model="scenic.simulators.newtonian.driving_model",
        )
    )
    for name in (path.name, "crossroads.xodr"):
        shutil.copy(path.parent / name, tmp_path)
    native = scenic.scenarioFromFile(str(tmp_path / path.name), params={"render": False}, mode2D=True)
    expected = native.getSimulator().simulate(native.generate()[0], maxSteps=100).result.records
    actual = run_nominal_scene(path, controller="scenic", spec="always (last < first)")
    assert actual["x"] == pytest.approx([x for _, x in expected["x"]])
    assert (actual["first"][3], actual["last"][3]) == pytest.approx((expected["first"], expected["last"]))


def test_episode_is_independent_of_batch(write_program):
    subject = build_evaluator(
        write_program("""
            steps, log = 0, []
            behavior Dither():
                global steps
                while True:
                    steps += 1
                    log.append(steps)
                    take SetWalkingSpeedAction(Range(0, 2) + len(log) / 10 + steps / 10)
            monitor Clock():
                wait for 12 steps
                terminate
            require monitor Clock()
            ego = new Car at Range(20, 40) @ -1.75
            walker = new Pedestrian at 80 @ 5.2, facing 90 deg, with behavior Dither(), with color (1, 0, 0)
            record walker.position.x as x
        """)
    )
    scenes, before = subject.space.sample(4, np.random.default_rng(0)), random.getstate()
    together = subject.system(scenes)
    assert together["length"].tolist() == [13] * 4 and len(set(together["x"][:, 12])) == 4
    for row in (3, 0):
        np.testing.assert_array_equal(subject.system(scenes.take([row]))["x"][0], together["x"][row])
    assert random.getstate() == before


def test_rejections_and_errors_are_isolated_per_episode(write_program):
    path = write_program("""
        fate = Uniform("fine", "static", "always", "eventually", "error")
        behavior Live():
            wait
            if fate == "error":
                1 / 0
        ego = new Car at 20 @ -1.75, with speed 5
        new Car at 90 @ 1.75, with behavior Live()
        require fate != "static"
        require always fate != "always" or ego.position.x < 22
        require eventually fate != "eventually"
        record ego.speed as pace
        terminate after 1 seconds
    """)
    subject = build_evaluator(path, spec="always (pace > 1)")
    cases = [{"fate": case} for case in subject.space.factors["fate"].options]
    episodes = subject.evaluate_scenes(subject.space.scenes(cases))
    assert [Outcome(each).name for each in episodes.outcome] == ["passed", *["rejected"] * 3, "error"]
    assert f"{path}, line 7: ZeroDivisionError" in episodes.error[4]
    assert subject.system.watching(subject.rulebook)(subject.space.scenes(cases[1:2]))["rejected"].all()


def test_objects_can_be_created_at_run_time(write_program):
    path = write_program("""
        scenario Obstacle():
            setup:
                new Car at 80 @ -1.75
        scenario Main():
            setup:
                ego = new Car at 20 @ -1.75, with speed 10
            compose:
                wait for 1 seconds
                do Obstacle()
    """)
    trace = run_nominal_scene(path)
    assert np.isinf(trace["gap"][:10]).all() and trace["gap"][10] == pytest.approx(50 - 4.43, abs=0.1)
    assert trace["speed"][-1] == 0 and not trace["collision"].any()
    subject = build_evaluator(path, detector=detect_nothing)
    assert subject.replay_scenes(subject.space.nominal()).diagnosis[0]["text"].startswith("The detector missed the car")
    states = [each.state for each in record_episodes(subject.system, subject.space.nominal()).get_episode(0)]
    _, car = extract_trajectories(states, (4, 2, 1))
    assert car.category == "car" and set(car.x) == {80}


def test_carla_model_loads_without_carla(write_program):
    subject = build_evaluator(
        write_program(
            """
            param weather = "HardRainSunset"
            behavior Obey():
                setClosestTrafficLightStatus(self, "red")
                do AutopilotBehavior()
            ego = new Car at 60 @ -1.75, with speed 5
            first = new Car at -40 @ -1.75, with behavior Obey()
            second = new Car at -55 @ -1.75, with behavior AutopilotBehavior()
            rider = new Bicycle at 80 @ -12, facing 0 deg, with regionContainedIn None,
                with behavior CrossingBehavior(ego, 2, 20)
            new Trash at 150 @ 1.75
            new VendingMachine at 160 @ 1.75
            new Debris at 70 @ -1.75
            record first.position.x as first
            record second.position.x as second
            record rider.position.y as rider
            record withinDistanceToRedYellowTrafficLight(first, 30) as red
            """,
            model=CARLA,
        ),
        controller=lambda seen: {},
    )
    recording = record_episodes(subject.system, subject.space.scenes([{"rider.blueprint": "vehicle.gazelle.omafiets"}]))
    trace = {name: np.asarray(values)[0] for name, values in recording.trace.items()}
    end, state = trace["length"] - 1, recording.get_step(0, 0).state
    assert trace["rider"][end] > -10 and trace["red"][end] and not trace["collision"][:30].any()
    assert -40 < trace["first"][end] < -10 and -55 < trace["second"][end] < trace["first"][end] - 5
    assert (state.conditions.rain[0], state.conditions.sun_elevation_deg[0]) == (1, 10)
    assert "rain" not in subject.space.factors and "carla" not in sys.modules


def test_vehicle_supports_reverse_gear(write_program):
    trace = run_nominal_scene(
        write_program("""
            behavior Back():
                take SetReverseAction(True), SetThrottleAction(0.25)
            ego = new Car at 20 @ -1.75
            other = new Car at 150 @ -1.75, with behavior Back()
            record other.position.x as x
            terminate after 3 seconds
        """)
    )
    assert trace["x"][-1] == pytest.approx(150 - 1.4 * (3 - 0.15) ** 2 / 2, abs=0.05)


def test_behaviour_mutations_are_isolated_per_episode(write_program):
    subject = build_evaluator(
        write_program("""
            from collections import deque
            book, recent, given = {"pages": []}, deque(), []
            book["itself"] = book
            behavior Note(argument):
                while True:
                    for each in (self.log, book["pages"], recent, argument):
                        each.append(1)
                    wait
            ego = new Car at Range(20, 40) @ -1.75
            walker = new Pedestrian at 80 @ 5.2, with behavior Note(given), with log []
            record (len(walker.log), len(book["pages"]), len(recent)) as notes
            record len(given) as given
            terminate after 5 steps
        """)
    )
    trace = subject.system(subject.space.sample(3, np.random.default_rng(0)))
    for name in ("notes_x", "notes_y", "notes_z", "given"):
        assert trace[name].tolist() == [[0, 1, 2, 3, 4, 5]] * 3, name
