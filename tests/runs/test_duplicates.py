"""Failures that differ only in factors that changed nothing are one counterexample."""

import numpy as np
import pytest

from falsifier import Circular, Integer, Real, Space, falsify

TIME, SPEC = np.arange(4.0), "always (gap > 0)"
SPACE = Space(speed=Integer(1, 8), skin=Real(0, 1), blur=Real(0, 1))


def simulate_gap(scenes):
    return {"time": TIME, "gap": 14 - scenes["speed"][:, None] * TIME}


def get_speeds(result):
    return sorted(each.scene["speed"] for each in result.counterexamples)


@pytest.mark.parametrize("search", [None, "random"])
def test_irrelevant_factors_give_one_counterexample_per_trace(search):
    assert get_speeds(falsify(simulate_gap, SPACE, SPEC, budget=300, search=search)) == [5, 6, 7, 8]


def test_equal_robustness_with_another_trace_is_distinct():
    def simulate_batch(scenes):
        return simulate_gap(scenes) | {"hit": simulate_gap(scenes)["gap"] < 0}

    assert get_speeds(falsify(simulate_batch, SPACE, "always (hit < 0.5)", budget=300, search="random")) == [5, 6, 7, 8]


def test_separate_causes_of_the_same_trace_are_distinct():
    def simulate_batch(scenes):
        is_blind = (scenes["fog"] > 0.9) & (scenes["dark"] < 0.5) | (scenes["dark"] > 0.9) & (scenes["fog"] < 0.5)
        return {"time": TIME, "gap": 5 - np.where(is_blind, 2, 1)[:, None] * TIME}

    result = falsify(simulate_batch, Space(fog=Real(0, 1), dark=Real(0, 1)), SPEC, budget=300, search="sobol")
    assert sorted(each.scene["fog"] > 0.9 for each in result.counterexamples) == [False, True]


def test_circular_midpoint_uses_shorter_arc():
    def simulate_batch(scenes):
        return {"time": TIME, "gap": 5 - np.where(np.cos(np.radians(scenes["sun"])) > 0.5, 2, 1)[:, None] * TIME}

    assert (
        len(falsify(simulate_batch, Space(sun=Circular(0, 360)), SPEC, budget=100, search="sobol").counterexamples) == 1
    )


def test_boolean_system_is_not_deduplicated():
    def simulate_batch(scenes):
        return {"time": [0], "gap": np.where(scenes["speed"] > 4, -1, 1)[:, None]}

    assert len(falsify(simulate_batch, SPACE, SPEC, budget=200, search="random").counterexamples) > 20


def test_alpha_zero_lists_every_failure():
    result = falsify(simulate_gap, SPACE, SPEC, budget=100, search="random", alpha=0)
    assert len(result.counterexamples) == result.failed > 20


def test_resume_restores_duplicate_filter(tmp_path):
    falsify(simulate_gap, SPACE, SPEC, budget=100, out=tmp_path / "run")
    assert get_speeds(falsify(simulate_gap, SPACE, SPEC, budget=300, out=tmp_path / "run", resume=True)) == [5, 6, 7, 8]
