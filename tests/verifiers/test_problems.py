"""Every verifier answers the same Problem."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from falsifier.errors import InputError
from falsifier.robustness import (
    DLV,
    Ball,
    Box,
    BranchAndBound,
    Clever,
    DeepGO,
    Label,
    Linear,
    Loss,
    Mask,
    Misclassified,
    NumpyModel,
    Outside,
    Problem,
    Sherlock,
    SplitPhases,
    solve,
)
from falsifier.robustness.verifiers import branching, local_search, milp, read_onnx
from falsifier.robustness.verifiers.clever import fit_weibull_endpoint

BOUNDS = ("intervals", "fast-lin", "wong-kolter", "fast-lip", "crown", "lagrangian")
COMPLETE = ("branch-and-bound", "split-inputs", "split-phases", "sherlock")


@pytest.fixture
def disabled_local_search(monkeypatch):
    """With no search ahead of them, the verifiers must not prune the part that holds the counterexample."""
    monkeypatch.setattr("falsifier.robustness.attacks.pgd.PGD.run", lambda *_: None)
    for module in (branching, milp, local_search):
        monkeypatch.setattr(module, "find_violation", lambda *_: None)


@pytest.mark.usefixtures("disabled_local_search")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@pytest.mark.parametrize("name", ["dense", "wide", "signal"])
def test_complete_verdicts_match_milp_near_threshold(build, name, seed):
    """The target is a conjunction, moved to just within and just beyond the most that the programme can reach."""
    from falsifier.robustness.verifiers.problem_encoding import read_network
    from falsifier.robustness.verifiers.queries import Deadline

    model, x = build(name, seed, count=1)
    weights, flat = torch.tensor([[1.0, -1, 0], [1, 0, -1]]).double(), x.flatten().double()
    offsets = -weights @ model(x)[0].double().detach()
    with torch.no_grad():
        program = milp.encode_network(read_network(model, x), flat - 0.25, flat + 0.25)
        edge, _ = program.find_minimum(-weights, -offsets, (-math.inf, math.inf), 0, Deadline(60))
    for shift in (2e-4, -2e-4):
        problem = Problem(model, x, Box(), Ball("linf", 0.25), Linear(weights[None], offsets[None] + edge + shift))
        for method in ("split-phases", "sherlock", *["split-inputs"] * (name == "dense")):
            result = solve(problem, method)
            assert (result.success.item(), result.proved.item()) == (shift > 0, shift < 0), (method, result.details)


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
@pytest.mark.parametrize("name", ["dense", *(pytest.param(name, marks=pytest.mark.slow) for name in ("wide", "tanh"))])
def test_exact_radius_is_between_certified_and_attack_radii(build, name, seed):
    model, x = build(name, seed, count=2)
    model[-1].bias.data -= model(x + 0.1).mean(0).detach()  # puts a boundary nearby
    problem = Problem(model, x, Box(), Ball("linf"))
    exact = solve(problem, "branch-and-bound")
    assert exact.success.all() and (exact.distance <= exact.lower_bound * 1.01).all()
    for method in BOUNDS:
        certified = solve(problem, method).lower_bound
        assert (certified > 0).all() and (certified <= exact.distance).all(), method
    attacked = solve(Problem(model, x, Box(), Ball("linf", 4 * exact.distance.max().item())), "pgd")
    assert attacked.success.any() and (exact.lower_bound <= attacked.upper_bound).all()


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", math.inf)])
def test_linear_model_radius_matches_closed_form(build, norm, dual):
    model, x = build("wide")
    model = model[0]
    labels, outputs = model(x).argmax(1), model(x).detach()
    dual_norm = (model.weight[labels, None] - model.weight).norm(dual, 2).detach()
    exact = ((outputs.amax(1, keepdim=True) - outputs) / dual_norm).nan_to_num(math.inf).amin(1)
    problem = Problem(model, x, Box(), Ball(norm))
    for method in ("fast-lin", "fast-lip", "lagrangian", *["intervals"] * (norm == "linf")):
        certified = solve(problem, method).lower_bound
        assert (certified <= exact * (1 + 1e-5)).all() and (certified >= exact * 0.998).all(), method
    estimated = solve(problem, Clever(radius=5, batches=4, samples=4))
    torch.testing.assert_close(estimated.details["estimate"], exact, rtol=1e-4, atol=0)
    assert not estimated.proved.any() and not estimated.lower_bound.any()


@pytest.mark.parametrize("norm", ["l2", pytest.param("l1", marks=pytest.mark.slow)])
def test_attack_fails_within_certified_radius(build, norm):
    model, x = build("wide", 1, count=4)
    radii = solve(Problem(model, x, Box(0, 1), Ball(norm)), "lagrangian").lower_bound
    assert (radii > 1.2 * solve(Problem(model, x, Box(0, 1), Ball("linf")), "lagrangian").lower_bound).any()
    for point, radius in zip(x, radii.tolist(), strict=True):
        if norm == "l2":
            assert not solve(Problem(model, point[None], Box(0, 1), Ball(norm, min(radius, 4))), "pgd").success
        vertices = (point + min(radius, 1) * torch.cat([torch.eye(16), -torch.eye(16)])).clamp(0, 1)
        assert (model(vertices).argmax(1) == model(point).argmax()).all()


def test_weibull_fit_estimates_endpoint():
    samples = 5 - torch.from_numpy(np.random.default_rng(0).weibull(3, (30, 200)))
    assert (fit_weibull_endpoint(samples) - 5).median().abs() < 0.05 < (5 - samples.amax(1)).median()


@pytest.mark.parametrize("method", [*BOUNDS, *COMPLETE, "deepgo"])
def test_verifiers_handle_targets_masks_and_ties(method):
    def is_proved(radius, target, admissible=None):
        problem = Problem(
            nn.ReLU(), torch.tensor([[0.75, 0.25]]), admissible or Box(0, 1), Ball("linf", radius), target
        )
        return solve(problem, DeepGO(timeout=0.2) if method == "deepgo" else method).proved.item()

    for target in (Misclassified(), Label(1), Outside(-0.25, 0.25, relative=True)):
        assert is_proved(0.24, target) and not is_proved(0.25, target) and not is_proved(0.26, target)
    assert is_proved(0.4, Misclassified(), Mask([True, False]))
    assert not is_proved(0, Misclassified([1]))


def test_tie_is_counterexample_only_if_label_changes():
    x = torch.tensor([[0.25, 0.75], [0.75, 0.25]])
    result = solve(Problem(nn.ReLU(), x, Box(0, 1), Ball("linf", 0.25)), "branch-and-bound")
    assert result.success.tolist() == [True, False] and not result.proved.any()
    assert "within rounding" in result.details["undecided"][1]


def test_unsplittable_box_is_not_proved():
    target = Linear([[[1.0]]], [[-0.5 - 2**-50]])
    result = solve(Problem(nn.Sigmoid(), torch.zeros(1, 1), Box(), Ball("linf", 0), target), "split-inputs")
    assert not result.proved and "cannot be split" in result.details["undecided"][0]


def test_overflow_is_not_proved():
    problem = Problem(lambda x: (x * 1e35).relu() * 1e-36, torch.zeros(1, 1), Box(), Ball("linf", 1), Outside(high=0.5))
    result = solve(problem, "branch-and-bound")
    assert not result.proved and result.details["undecided"] == ["a bound overflowed"]


@pytest.mark.usefixtures("disabled_local_search")
@pytest.mark.parametrize("method", COMPLETE)
@pytest.mark.parametrize("scale", [1e-10, 1e-14])
def test_complete_verifiers_handle_tiny_weights(method, scale):
    def apply_scaled_relus(x):
        return ((x + 2).relu() * scale).relu() / scale - 2 - x.relu() / 2

    for high, safe in ((0.3, False), (0.51, True)):
        result = solve(Problem(apply_scaled_relus, torch.zeros(1, 1), Box(-1, 1), target=Outside(high=high)), method)
        assert (result.proved.item(), result.success.item()) == (safe, not safe)


def test_sherlock_is_undecided_above_highs_bound_limit():
    result = solve(
        Problem(nn.ReLU(), torch.zeros(1, 1), Box(-1, 1e9), target=Linear([[[1.0], [-1]]], [[-2, 1]])), "sherlock"
    )
    assert not result.proved and "HiGHS" in result.details["undecided"][0]


@pytest.mark.parametrize("method", [BranchAndBound, SplitPhases, Sherlock])
def test_timeout_is_not_proved(build, method):
    model, x = build("dense", count=1)
    ball = Ball("linf", 0.5)
    max_change = solve(Problem(model, x, Box(), ball, Outside(relative=True, high=1e3)), "pgd").value + 1e3
    problem = Problem(model, x, Box(), ball, Outside(relative=True, high=max_change.item() + 0.02))
    timed_out = solve(problem, method(timeout=1e-9))
    assert not timed_out.proved and timed_out.details["undecided"] == ["timeout"]
    assert solve(problem, method()).proved


def test_proof_over_entire_box_gives_infinite_radius():
    result = solve(Problem(nn.ReLU(), torch.tensor([[0.9, 0.1]]), Box([0.6, 0], [1, 0.5]), Ball("linf")), "crown")
    assert result.proved and result.lower_bound == math.inf


def test_dlv_exhausts_grid_without_claiming_proof():
    queried = []

    def classify_points(x):
        queried.extend(map(tuple, x.tolist()))
        return (abs(x - [0.25, 0.75]).max(1) < 0.01).astype(int)

    problem = Problem(NumpyModel(classify_points), torch.full((1, 2), 0.5), Box(0, 1), access="labels")
    coarse = solve(problem, DLV(levels=3))
    assert set(queried) == {(a, b) for a in (0, 0.5, 1) for b in (0, 0.5, 1)}
    assert coarse.details["exhausted"] and not coarse.proved
    fine = solve(problem, DLV(levels=5))
    assert fine.x.tolist() == [[0.25, 0.75]] and fine.success and not fine.details["exhausted"]


def test_dlv_selects_most_sensitive_features():
    problem = Problem(lambda x: x[:, 7:8] + x[:, 20:21], torch.zeros(1, 30), Box(-1, 1), target=Outside(high=1.5))
    result = solve(problem, DLV(features=2))
    assert result.success and result.details["features"][0].nonzero().flatten().tolist() == [7, 20]


def test_deepgo_decides_black_box_with_lipschitz_constant():
    for high, safe in ((1.01, True), (0.999, False)):
        problem = Problem(NumpyModel(np.sin), torch.zeros(1, 1), Box(-3, 2), target=Outside(high=high))
        result = solve(problem, DeepGO(lipschitz=1))
        assert (result.proved.item(), result.success.item()) == (safe, not safe)


def test_problem_accepts_onnx_model(save_onnx):
    model = read_onnx(save_onnx([("Relu", "x", "y", {})], [1, 2]))
    with torch.inference_mode():
        result = solve(Problem(model, [[0.9, 0.1], [0.6, 0.5]], Box(0, 1), Ball("linf", 0.1)), "branch-and-bound")
    assert result.proved.tolist() == [True, False] and result.success.tolist() == [False, True]


@pytest.mark.parametrize(
    ("model", "parts", "method", "reason"),
    [
        (nn.GELU(), {}, "crown", "gelu"),
        (nn.Tanh(), {}, "sherlock", "piecewise-linear"),
        (nn.ReLU(), {"target": Loss(beta=1)}, "crown", "linear in the outputs"),
        (nn.ReLU(), {"distance": Ball("l2", 1)}, "branch-and-bound", "linf"),
        (nn.ReLU(), {"access": "scores"}, "intervals", "white-box"),
        (nn.ReLU(), {"admissible": Box()}, "intervals", "finite"),
        (nn.ReLU(), {}, "deepgo", "Mask"),
        (nn.ReLU(), {}, DLV(levels=101), r"101\^9"),
    ],
)
def test_inapplicable_verifier_reports_reason(model, parts, method, reason):
    with pytest.raises(InputError, match=f"cannot serve.*{reason}"):
        solve(Problem(model, torch.zeros(1, 20), **{"admissible": Box(0, 1)} | parts), method)
