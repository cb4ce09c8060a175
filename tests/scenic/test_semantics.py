"""Modular scenarios and object properties, against Scenic's Newtonian simulator and language reference."""

import numpy as np
import pytest
import scenic

from falsifier.errors import InputError
from falsifier.loop.system_config import Rig
from falsifier.run_config import Setup

NEWTONIAN = "scenic.simulators.newtonian.driving_model"
MODULAR = """
    scenario Phase():
        setup:
            {statement}
    scenario Main():
        setup:
            {setup}
        compose:
            {compose}
"""
PARKED_EGO = "ego = new Car at 20 @ -1.75"


def run_nominal(path, controller="scenic"):
    subject = Setup(path, rig=Rig(detector="truth", controller=controller)).build()
    played, trace = subject.trace_scene(subject.space.nominal())
    assert trace, played.error[0] or "rejected"
    return trace


def run_newtonian(path):
    options = {"render": False, "map_options": {"useCache": False, "writeCache": False}}
    program = scenic.scenarioFromFile(path, params=options, mode2D=True)
    return program.getSimulator().simulate(program.generate()[0], maxSteps=1000).result


@pytest.mark.parametrize(
    ("statement", "compose", "step_count"),
    [
        ("terminate after 20 seconds", "do Phase()", 200),
        ("terminate after 90 steps", "do Phase(); do Phase()", 180),
        ("pass", "wait for 2 seconds; do Phase() for 16 seconds", 180),
        ("pass", "do Phase()", 150),
        ("terminate when simulation().currentTime >= 4", "do Phase(); wait for 3 steps", 7),
        ("terminate simulation when simulation().currentTime >= 4", "do Phase(); wait for 3 steps", 4),
    ],
)
def test_subscenario_sets_the_episode_length(write_program, statement, compose, step_count):
    trace = run_nominal(write_program(MODULAR.format(statement=statement, setup=PARKED_EGO, compose=compose)))
    assert len(trace["speed"]) == step_count + 1


@pytest.mark.parametrize(
    ("statement", "setup", "compose", "message"),
    [
        ("record ego.speed as pace", PARKED_EGO, "do Phase()", "`record` on line 5 is inside the sub-scenario Phase"),
        ("terminate after 700 seconds", PARKED_EGO, "do Phase()", "to 600 s, not 700"),
        (PARKED_EGO, "pass", "wait; do Phase()", "ego from the first step"),
    ],
)
def test_unsupported_subscenario_is_refused_with_its_cause(write_program, statement, setup, compose, message):
    with pytest.raises(InputError, match=message):
        run_nominal(write_program(MODULAR.format(statement=statement, setup=setup, compose=compose)))


def test_ego_of_a_subscenario_is_driven_by_the_controller_under_test(write_program):
    statement = "new Car at 70 @ -1.75\n            ego = new Car at 20 @ -1.75, with speed 10"
    trace = run_nominal(write_program(MODULAR.format(statement=statement, setup="pass", compose="do Phase()")), None)
    assert (trace["speed"][0], trace["gap"][0]) == pytest.approx((10, 50 - (4.5 + 4.358) / 2))
    assert trace["speed"][-1] == 0 and 0 < trace["gap"][-1] < 8


def test_rejection_before_the_ego_exists_affects_only_its_episode(write_program):
    statement = f"require Range(0, 1) < 0.5\n            {PARKED_EGO}\n            terminate after 2 steps"
    path = write_program(MODULAR.format(statement=statement, setup="pass", compose="do Phase()"))
    subject = Setup(path, rig=Rig(detector="truth")).build()
    trace = subject.system(subject.space.sample(12, np.random.default_rng(0)))
    assert trace["rejected"].any() and set(trace["length"][~trace["rejected"]]) == {3}


def test_properties_follow_the_newtonian_simulator(write_program):
    path = write_program(
        """
        behavior Drive():
            wait
            take SetThrottleAction(0.25), SetSteerAction(0.1)
            self.brake = 0.5
            take SetHandBrakeAction(True)
        behavior Jump():
            wait
            self.position = Vector(90, 9)
            self.velocity = Vector(2, 0)
        ego = new Car at 20 @ -1.75, with throttle 1, with behavior Drive()
        other = new Car at 60 @ -1.75, with throttle 0.5
        crate = new Object at 80 @ 9, with angularSpeed 1, with behavior Jump(), with requireVisible False,
            with regionContainedIn everywhere
        record (ego.throttle, ego.brake, ego.steer) as controls
        record (ego.hand_brake, crate.position.x, crate.heading) as state
        record other.speed as other_speed
        terminate after 3 seconds
        """,
        model=NEWTONIAN,
    )
    trace, expected = run_nominal(path), run_newtonian(path).records
    for name in ("controls", "state"):
        actual = np.column_stack([trace[f"{name}_{axis}"] for axis in "xyz"])
        np.testing.assert_allclose(actual, [value for _, value in expected[name]], atol=1e-9)
    lag = 0.15  # seconds by which our acceleration follows the pedal
    assert trace["other_speed"][-1] == pytest.approx(expected["other_speed"][-1][1] * (1 - lag / 3), rel=0.01)


def test_ego_under_test_reports_the_applied_pedals(write_program):
    path = write_program(f"{PARKED_EGO}, with speed 10\nrecord ego.brake as pedal\nterminate after 2 steps\n")
    assert run_nominal(path, lambda observation: {"acceleration": -4.0})["pedal"].tolist() == [0, 0.5, 0.5]
