"""The defining result of each white-box attack."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize
from torch import nn
from torch.nn import functional

from falsifier.robustness import (
    BPDA,
    EOT,
    JSMA,
    PGD,
    Ball,
    Box,
    Brightness,
    ElasticNet,
    ExpectedDistance,
    ExpectedLabel,
    Label,
    Loss,
    Misclassified,
    Problem,
    Rotation,
    Semantic,
    Transformations,
    Translation,
    solve,
)
from falsifier.robustness.convolutions import FastGradientMode
from falsifier.robustness.defences import BitDepth, MedianFilter


def compute_hyperplanes(model, x):
    """For a linear model: each other label's deficit (B, 9), and its gradient (B, 9, 64)."""
    with torch.no_grad():
        logits, weight = model(x), model[1].weight
        predicted, others = logits.argsort(1, descending=True).split([1, 9], 1)
        return logits.gather(1, predicted) - logits.gather(1, others), weight[others] - weight[predicted]


def get_next_labels(model, x):
    return (model(x).argmax(1) + 1) % 10


@pytest.mark.parametrize("method", ["deepfool", "least-norm"])
@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1), ("l1", math.inf)])
def test_linear_model_distance_matches_closed_form(linear, digits, method, norm, dual):
    gaps, slopes = compute_hyperplanes(linear, digits.x)
    result = solve(Problem(linear, digits.x, distance=Ball(norm)), method)
    assert result.success.all()
    torch.testing.assert_close(result.distance, (gaps / slopes.norm(dual, 2)).amin(1), rtol=0.005, atol=5e-4)


def test_least_norm_finds_nearest_boundary_of_low_score_label():
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 4))
    weights = {"1.weight": torch.tensor([[0.0, 0], [1, 0], [-1, 0], [0, 40]]), "1.bias": -torch.tensor([0.0, 1, 2, 20])}
    model.load_state_dict(weights)
    assert solve(Problem(model, torch.zeros(1, 2), distance=Ball("l2"))).distance == pytest.approx(0.5, rel=0.002)


def test_least_norm_in_box_matches_linear_program(linear, digits):
    x = digits.x[:5]
    result = solve(Problem(linear, x, Box(0, 1), Ball("linf")), "least-norm")
    within = np.block([[np.eye(64), -np.ones((64, 1))], [-np.eye(64), -np.ones((64, 1))]])
    for point, distance, gaps, slopes in zip(
        x.flatten(1).numpy(), result.distance, *compute_hyperplanes(linear, x), strict=True
    ):
        bounds = [*zip(-point, 1 - point, strict=True), (0, None)]
        programs = (
            linprog([0] * 64 + [1], np.vstack([within, [*-slope, 0]]), [0] * 128 + [-gap], bounds=bounds)
            for gap, slope in zip(gaps.tolist(), slopes.numpy(), strict=True)
        )
        assert distance == pytest.approx(min(program.fun for program in programs), rel=0.005)


@pytest.mark.parametrize("method", ["lbfgs", "carlini-wagner", "least-norm"])
def test_targeted_distance_matches_slsqp(linear, digits, method):
    x, (weight, bias) = digits.x[:6], (part.detach().double().numpy() for part in linear.parameters())
    labels = get_next_labels(linear, x)
    result = solve(Problem(linear, x, Box(0, 1), Ball("l2"), Label(labels)), method)
    assert torch.equal(linear(result.x).argmax(1), labels)
    for point, label, distance in zip(x.flatten(1).double().numpy(), labels, result.distance, strict=True):
        slopes, offsets = weight[label] - weight, bias[label] - bias
        best = minimize(
            lambda z, point=point: (((z - point) ** 2).sum(), 2 * (z - point)),
            point,
            jac=True,
            bounds=[(0, 1)] * 64,
            constraints={"type": "ineq", "fun": lambda z, a=slopes, b=offsets: a @ z + b, "jac": lambda _, a=slopes: a},
        )
        assert 0.999 <= distance / math.sqrt(best.fun) <= 1.04


def test_least_norm_distance_is_below_deepfool(mlp, digits):
    problem = Problem(mlp, digits.x[:100], Box(0, 1), Ball("l2"))
    default, deepfool = solve(problem), solve(problem, "deepfool")
    assert default.method == "least-norm" and default.success.all() and deepfool.success.all()
    assert default.distance.mean() < deepfool.distance.mean() < 1.1 * default.distance.mean()


def test_fgsm_takes_one_signed_gradient_step(mlp, digits):
    exact, x = copy.deepcopy(mlp).double(), digits.x[:50].double().requires_grad_()
    (gradient,) = torch.autograd.grad(functional.cross_entropy(exact(x), digits.y[:50]), x)
    result = solve(Problem(exact, x, Box(0, 1), Ball("linf", 0.1), Loss(digits.y[:50])), "fgsm")
    torch.testing.assert_close(result.x, (x + 0.1 * gradient.sign()).clamp(0, 1))
    assert result.queries.tolist() == [1] * 50


def test_pgd_outperforms_fgsm(mlp, digits):
    problem = Problem(mlp, digits.x, admissible=Box(0, 1), distance=Ball("linf", 0.1), target=Misclassified())
    one, many = solve(problem, "fgsm"), solve(problem, "pgd")
    assert many.success.sum() > one.success.sum() > 30
    assert torch.equal(many.success, mlp(many.x).argmax(1) != mlp(digits.x).argmax(1))


@pytest.mark.parametrize("ball", [Ball("linf", 0.08), Ball("l2", 0.4)])
def test_pgd_early_stopping_reduces_queries_and_keeps_successes(mlp, digits, ball):
    problem = Problem(mlp, digits.x, Box(0, 1), ball)
    brief, full = solve(problem, PGD()), solve(problem, PGD(give_up=False))
    assert brief.queries.sum() < 0.6 * full.queries.sum()
    assert brief.success.sum() >= 0.98 * full.success.sum() > 50


@pytest.mark.parametrize("squash", [torch.sigmoid, torch.tanh])
def test_pgd_disables_early_stopping_on_saturated_scores(mlp, digits, squash):
    problem = Problem(lambda x: squash(mlp(x) / 2), digits.x[:100], Box(0, 1), Ball("linf", 0.1))
    assert solve(problem, PGD()).success.sum() == solve(problem, PGD(give_up=False)).success.sum() > 30


@pytest.mark.parametrize(
    "layer",
    [
        {"in_channels": 1, "kernel_size": 4, "stride": 2, "padding": 1},
        {"in_channels": 3, "kernel_size": (3, 2), "stride": (3, 1), "dilation": (1, 2), "bias": False},
        {"in_channels": 2, "kernel_size": 3, "padding": 2, "padding_mode": "reflect"},
    ],
)
def test_fast_convolution_gradient_matches_torch(layer):
    convolution, x = nn.Conv2d(out_channels=32, **layer), torch.rand(3, layer["in_channels"], 11, 14).requires_grad_()
    with FastGradientMode():
        fast = convolution(x)
    plain = convolution(x)
    assert torch.equal(fast, plain) and fast.grad_fn.name() != plain.grad_fn.name()
    weights = torch.randn_like(plain)
    torch.testing.assert_close(*(torch.autograd.grad(output.relu_(), x, weights) for output in (fast, plain)))


def test_binary_linear_maximum_loss_matches_closed_form(linear, digits):
    def compute_two_logits(x):
        return linear(x)[:, :2]

    x, labels = digits.x[:30], torch.zeros(30, dtype=torch.long)
    result = solve(Problem(compute_two_logits, x, distance=Ball("linf", 0.1), target=Loss(labels)))
    worst = x + 0.1 * (linear[1].weight[1] - linear[1].weight[0]).sign().view(1, 8, 8)
    torch.testing.assert_close(
        result.value, functional.cross_entropy(compute_two_logits(worst), labels, reduction="none").detach()
    )


def test_minimum_distance_attack_reaches_loss_threshold(mlp, digits):
    result = solve(Problem(mlp, digits.x[:40], Box(0, 1), Ball("l2"), Loss(beta=3.0)))
    losses = functional.cross_entropy(mlp(result.x), mlp(digits.x[:40]).argmax(1), reduction="none")
    assert result.success.all() and (losses >= 3).all() and losses.median() < 3.05


def test_jsma_reaches_target_label_with_small_l0_distance(mlp, digits):
    x = digits.x[:60]
    result = solve(Problem(mlp, x, Box(0, 1), Ball("l0"), Label(get_next_labels(mlp, x))))
    assert result.method == "jsma" and result.success.all() and result.distance.median() <= 8
    assert torch.equal(result.distance, (result.x != x).flatten(1).sum(1).float())
    stepped = solve(Problem(mlp, x, distance=Ball("l0", 5)), JSMA(theta=0.5))
    assert stepped.success.any() and stepped.distance.max() == 5 and (stepped.x - x).abs().max() <= 0.5


def test_ead_is_sparser_than_carlini_wagner(mlp, digits):
    x, net = digits.x[:20], ElasticNet(0.5)
    sparse, dense = (
        solve(Problem(mlp, x, Box(0, 1), net)),
        solve(Problem(mlp, x, Box(0, 1), Ball("l2")), "carlini-wagner"),
    )
    assert sparse.method == "ead" and sparse.success.all() and dense.success.all()
    assert (sparse.x != x).sum() < 0.5 * (dense.x != x).sum()
    assert sparse.distance.mean() < 0.9 * net.compute_mu(x, dense.x).mean()


def test_carlini_wagner_minimises_semantic_distance(linear, digits):
    x, weights = digits.x[:20], torch.linspace(1, 4, 64)
    mu = Semantic(lambda a, b: ((a - b).flatten(1) * weights).norm(dim=1))
    gaps, slopes = compute_hyperplanes(linear, x)
    result = solve(Problem(linear, x, distance=mu))
    ratios = result.upper_bound / (gaps / (slopes / weights).norm(dim=2)).amin(1)
    assert ratios.min() > 0.999 and ratios.median() < 1.03


SQUEEZED = {
    "a layer": lambda model: nn.Sequential(BitDepth(2), model),
    "two layers": lambda model: nn.Sequential(BitDepth(2), MedianFilter(2), model),
    "a rounding in a function": lambda model: lambda x: model(torch.round(x * 3) / 3),
    "a rounded hidden layer": lambda model: lambda x: model[3:](model[:3](x).mul(4).floor() / 4),
}


@pytest.mark.parametrize("name", SQUEEZED)
def test_bpda_outperforms_pgd_on_quantised_model(mlp, digits, name):
    model, x = SQUEEZED[name](mlp), digits.x[:60]
    problem = Problem(model, x, Box(0, 1), Ball("linf", 0.25))
    result = solve(problem, "bpda")
    assert solve(problem, "pgd").success.float().mean() < 0.15 and result.success.float().mean() > 0.9
    assert torch.equal(result.success, model(result.x).argmax(1) != model(x).argmax(1))


def test_bpda_approximates_gradient_of_numpy_threshold(mlp, digits):
    def run_thresholded_model(x):
        return mlp(torch.from_numpy((x.detach().numpy() > 0.5).astype("float32")))

    problem = Problem(run_thresholded_model, digits.x[:60], Box(0, 1), Ball("linf", 0.3))
    with pytest.raises(ValueError, match="bpda"):
        solve(problem, "pgd")
    for method in BPDA(), BPDA(approximation=mlp):
        assert solve(problem, method).success.float().mean() > 0.7


def test_eot_outperforms_pgd_on_held_out_transformations(mlp, digits):
    x, ball = digits.x[:30], Ball("linf", 0.3)
    over, labels = Transformations(Rotation(-15, 15), Translation(0.6), Brightness(-0.1, 0.1)), get_next_labels(mlp, x)

    def measure_success_rate(result):
        views = over.sample_views(result.x, 50, torch.Generator().manual_seed(99))
        return (mlp(views.flatten(0, 1)).argmax(1).view(-1, 50) == labels[:, None]).float().mean()

    plain = solve(Problem(mlp, x, Box(0, 1), ball, Label(labels)), "pgd")
    robust = solve(Problem(mlp, x, Box(0, 1), ball, ExpectedLabel(labels, over=over)))
    assert robust.method == "eot" and plain.success.float().mean() > 0.9
    assert measure_success_rate(robust) > 0.7 and measure_success_rate(plain) < 0.5


def test_eot_respects_expected_distance(mlp, digits):
    x, over = digits.x[:10], Transformations(Rotation(-15, 15))
    target = ExpectedLabel(get_next_labels(mlp, x), over=over, beta=math.log(0.8))
    result = solve(Problem(mlp, x, Box(0, 1), ExpectedDistance(over, 1.5), target), EOT(steps=40))
    assert result.success.float().mean() >= 0.8 and result.distance.max() <= 1.5
