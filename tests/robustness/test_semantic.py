"""DeepXplore, the feature game, and the search over scenes."""

import sys

import numpy as np
import pytest
import torch

from falsifier import Real, Space, falsify
from falsifier.errors import InputError
from falsifier.robustness import (
    Apart,
    Ball,
    Box,
    Brightness,
    DeepXplore,
    Disagree,
    FeatureGame,
    Occlusion,
    Problem,
    SceneSearch,
    Transformations,
    Violates,
    solve,
)
from falsifier.robustness.attacks.deepxplore import find_active_neurons
from falsifier.robustness.attacks.feature_game import detect_keypoints


def find_disagreements(models, x):
    labels = torch.stack([model(x).argmax(1) for model in models])
    return (labels != labels[0]).any(0)


@pytest.mark.parametrize("change", [Brightness(-0.4, 0.4), Occlusion(2, 2)])
def test_deepxplore_finds_disagreement_under_transformations(mlps, digits, change):
    x, family = digits.x[~find_disagreements(mlps, digits.x)][:60], Transformations(change)
    result = solve(Problem(mlps, x, Box(0, 1) & family, target=Disagree()))
    assert result.method == "deepxplore" and torch.equal(result.success, find_disagreements(mlps, result.x))
    one_try = find_disagreements(
        mlps, family.sample_views(x, 10, torch.Generator().manual_seed(0)).flatten(0, 1).clamp(0, 1)
    )
    assert result.success.float().mean() > max(3 * one_try.float().mean(), 0.2)
    torch.testing.assert_close(result.x, family.generate_inputs(x, result.witness).clamp(0, 1))


def test_deepxplore_raises_neuron_coverage(mlps, digits):
    x = digits.x[:20]
    problem = Problem(mlps, x, Box(0, 1), Ball("linf", 0.3), Disagree())
    guided, blind = solve(problem, "deepxplore"), solve(problem, DeepXplore(coverage_weight=0))
    coverage = find_active_neurons(mlps, torch.cat([x, guided.x[guided.success]])).any(0).float().mean().item()
    assert guided.success.all()
    assert guided.details["initial_coverage"] < blind.details["coverage"] < guided.details["coverage"] == coverage


def test_active_neurons_match_reference(mlp, digits):
    layers = [mlp[:end](digits.x[:9]).detach().numpy() for end in (2, 4, 6)]
    scaled = [(item - item.min(1, keepdims=True)) / np.ptp(item, axis=1, keepdims=True) for item in layers]
    assert np.array_equal(find_active_neurons(mlp, digits.x[:9], 0.6), np.hstack(scaled) > 0.6)


def test_strongest_keypoint_matches_blob_centre():
    rows, columns = torch.meshgrid(torch.arange(28.0), torch.arange(40.0), indexing="ij")
    blob = (-((rows - 8) ** 2 + (columns - 29) ** 2) / (2 * 2**2)).exp()[None]
    first = detect_keypoints(blob, 3)[0]
    assert (first.row, first.column, first.sigma) == pytest.approx((8, 29, 2), abs=0.5)
    assert len(detect_keypoints(0 * blob, 3)) == 1


def test_feature_game_l0_distance_approaches_white_box_attack(mlp, digits):
    x = digits.x[:15]
    result = solve(Problem(mlp, x, Box(0, 1), Ball("l0"), access="scores"))
    assert result.method == "feature-game" and result.success.all()
    assert result.distance.mean() <= 1.5 * solve(Problem(mlp, x, Box(0, 1), Ball("l0"))).distance.mean()


@pytest.mark.slow
def test_tree_search_outperforms_random_playouts_on_mnist(mnist_cnn, mnist):
    problem = Problem(mnist_cnn, mnist.x[:12], Box(0, 1), Ball("l0"), access="scores")
    searched, random = solve(problem, FeatureGame()), solve(problem, FeatureGame(turns=200, games=1))
    assert searched.success.all() and searched.distance.median() < min(random.upper_bound.median(), 25)


def test_missing_opencv_error_names_system_library(mlp, digits, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(InputError, match="libgl1"):
        solve(Problem(mlp, digits.x[:1], Box(0, 1), Ball("l0")), "feature-game")


SPACE = Space(speed=Real(8, 20), braking=Real(3, 9))


def simulate_braking(scenes):
    return {"time": [0.0], "gap": (30 - scenes["speed"] ** 2 / (2 * scenes["braking"]))[:, None]}


def test_scene_problem_matches_falsify():
    problem = Problem(
        simulate_braking, admissible=SPACE, distance=Apart(0.15), target=Violates("always (gap > 2)"), budget=200
    )
    result, direct = (
        solve(problem, seed=3),
        falsify(simulate_braking, SPACE, "always (gap > 2)", budget=200, alpha=0.15, seed=3),
    )
    assert result.method == "closed-loop" and len(result.success) > 3 and result.queries.max() <= 200
    assert result.x["speed"].tolist() == [item.scene["speed"] for item in direct.counterexamples]
    np.testing.assert_allclose(result.value, 2 - simulate_braking(result.x)["gap"][:, 0])
    unit = torch.tensor(np.stack([result.x["speed"] / 12, result.x["braking"] / 6], 1))
    nearest = (torch.cdist(unit, unit) / 2**0.5).fill_diagonal_(torch.inf).amin(1)
    torch.testing.assert_close(result.distance, nearest)
    assert result.distance.min() >= 0.15 and result.value.min() >= 0


def test_scene_search_handles_safe_system_and_rejects_mismatched_method(mlp, digits):
    problem = Problem(simulate_braking, admissible=SPACE, target=Violates("always (gap > -100)"), budget=50)
    result = solve(problem, SceneSearch("random"))
    assert result.x.count == len(result.success) == 0 and result.details["result"].passed == 50
    with pytest.raises(InputError, match=r"over scenes\. Methods that can: closed-loop\.$"):
        solve(problem, "pgd")
    with pytest.raises(InputError, match="it searches scenes"):
        solve(Problem(mlp, digits.x), "closed-loop")
    with pytest.raises(InputError, match="takes admissible=Space"):
        Problem(simulate_braking, admissible=SPACE)
