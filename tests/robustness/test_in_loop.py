"""Pixel attacks on the reference detector while it drives."""

import numpy as np
import pytest

from falsifier import Real, Scenario, Space
from falsifier.errors import InputError
from falsifier.robustness.in_loop import attack_loop
from falsifier.runs import Evaluator


@pytest.mark.slow
def test_large_radius_causes_system_failures():
    result = attack_loop("stopped-car", 16, episodes=3, steps=3, device="cpu")
    assert result.system_failures.any() and result.misses.sum() > 0.5 * result.frames.sum()
    assert result.clean.passed[result.system_failures].all() and result.attacked.failed[result.system_failures].all()


@pytest.mark.slow
def test_zero_radius_preserves_robustness():
    result = attack_loop("stopped-car", 0, episodes=1, steps=1, device="cpu")
    assert result.frames.sum() > 0 == result.misses.sum() and not result.model_failures.any()
    assert np.array_equal(result.clean.robustness, result.attacked.robustness)


def test_model_check_runs_before_any_episode(monkeypatch):
    def raise_input_error(subject):
        raise InputError("The model check failed.")

    monkeypatch.setattr(Evaluator, "preflight", raise_input_error)
    monkeypatch.setattr(Evaluator, "evaluate_scenes", None)
    with pytest.raises(InputError, match="model check failed"):
        attack_loop("stopped-car", 4, device="cpu")


def test_scenario_without_detector_raises_input_error():
    scenario = Scenario.of(lambda scenes: {}, Space(speed=Real(0, 1)), "always (gap > 0)")
    with pytest.raises(InputError, match="does not use"):
        attack_loop(scenario, 4)
    with pytest.raises(InputError, match="radius must be a whole number"):
        attack_loop("stopped-car", 8 / 255)
