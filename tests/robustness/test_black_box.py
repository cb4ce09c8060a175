"""The defining result of each black-box attack."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from falsifier.errors import InputError
from falsifier.robustness import (
    ZOO,
    Ball,
    Box,
    Ensemble,
    Extraction,
    Genetic,
    HillClimbing,
    Label,
    Loss,
    Morphs,
    NumpyModel,
    Problem,
    Rotation,
    Substitute,
    Transformations,
    solve,
)


def measure_noise_success(model, x, radius, tries=1):
    """The share of inputs that one of some random corners of the Linf ball breaks."""
    signs = torch.randn(tries, *x.shape, generator=torch.Generator().manual_seed(0)).sign()
    labels = model((x + radius * signs).clamp(0, 1).flatten(0, 1)).argmax(1).view(tries, -1)
    return (labels != model(x).argmax(1)).any(0).float().mean()


def measure_agreement(result, model, x):
    copied = result.details["classes"][result.details["model"](x).argmax(1)]
    return (copied == model(x).argmax(1)).float().mean()


def test_zoo_distance_matches_white_box_attack(mlp, digits):
    x = digits.x[:30]
    result = solve(Problem(mlp, x, Box(0, 1), Ball("l2"), access="scores"))
    ratios = result.upper_bound / solve(Problem(mlp, x, Box(0, 1), Ball("l2"))).distance
    assert result.method == "zoo" and result.success.all() and ratios.median() < 1.05


def test_zoo_maximum_loss_matches_pgd(mlp, digits):
    parts = mlp, digits.x[:20], Box(0, 1), Ball("linf", 0.1), Loss()
    assert (
        solve(Problem(*parts, access="scores"), ZOO(steps=15)).value.mean() > 0.9 * solve(Problem(*parts)).value.mean()
    )


def test_zoo_matches_closed_form_on_sklearn_model(digits):
    rows = digits.train_y < 2
    model = LogisticRegression().fit(digits.train_x[rows].flatten(1).double(), digits.train_y[rows])
    x = digits.x[digits.y < 2][:10].flatten(1).double()
    result = solve(Problem(NumpyModel(model.predict_proba), x, distance=Ball("l2")), ZOO(steps=20))
    minimum = torch.tensor(abs(model.decision_function(x))) / torch.tensor(model.coef_).norm()
    torch.testing.assert_close(result.upper_bound, minimum, rtol=0.03, atol=0)


@pytest.mark.parametrize("ball", [Ball("linf", 0.12), Ball("l2", 0.7)])
def test_genetic_success_rate_approaches_pgd(mlp, digits, ball):
    x = digits.x[:40]
    result = solve(Problem(mlp, x, Box(0, 1), ball, access="scores", budget=900), "genetic")
    assert result.success.sum() >= 0.8 * solve(Problem(mlp, x, Box(0, 1), ball)).success.sum() > 15
    if ball.norm == "linf":
        assert result.success.float().mean() > 2 * measure_noise_success(mlp, x, ball.radius, tries=900)


def test_genetic_rotation_search_matches_grid_search(mlp, digits):
    x, turn = digits.x[:40], Rotation(-20, 20)
    result = solve(Problem(mlp, x, Box(0, 1) & Transformations(turn), access="scores"), Genetic(generations=10))
    grid = torch.stack([mlp(turn(x, angle.expand(40, 1))).argmax(1) for angle in torch.linspace(-20, 20, 81)])
    assert result.success.sum() >= 0.95 * (grid != mlp(x).argmax(1)).any(0).sum() > 10
    torch.testing.assert_close(result.x, turn(x, 40 * result.witness - 20).clamp(0, 1), atol=1e-5, rtol=0)


def test_substitute_outperforms_random_noise(mlp, digits):
    x = digits.x[:100]
    result = solve(Problem(mlp, x, Box(0, 1), Ball("linf", 0.15), access="labels"), Substitute(queries=500, steps=50))
    assert result.success.float().mean() > 0.4 + measure_noise_success(mlp, x, 0.15)
    assert measure_agreement(result, mlp, digits.x[100:]) > 0.75 and result.queries.max() <= 500


def test_substitute_transfers_to_decision_tree(digits):
    tree = DecisionTreeClassifier(random_state=0).fit(digits.train_x.flatten(1), digits.train_y + 100)
    x = digits.x[:100].flatten(1)
    problem = Problem(NumpyModel(tree.predict), x, Box(0, 1), Ball("linf", 0.15), access="labels")
    result = solve(problem, Substitute(queries=500, steps=50))
    noise = measure_noise_success(lambda x: torch.tensor(tree.predict_proba(x)), x, 0.15)
    assert result.success.float().mean() > noise + 0.1 and result.details["classes"].min() == 100


def test_targeted_ensemble_outperforms_single_surrogates(mlps, linear, cnn, digits):
    x, members = digits.x[:150], [mlps[1], linear, cnn]
    labels = (mlps[0](x).argmax(1) + 1) % 10
    problem = Problem(mlps[0], x, Box(0, 1), Ball("linf", 0.2), Label(labels), access="labels")
    result, alone = solve(problem, Ensemble(members)), [solve(problem, Ensemble([item])) for item in members]
    assert result.success.sum() > 1.1 * sum(item.success.sum() for item in alone) / 3 and not result.queries.any()
    with pytest.raises(InputError, match="the model under attack"):
        solve(problem, Ensemble(mlps))


def test_extraction_recovers_linear_weights(linear, digits):
    problem = Problem(lambda x: linear(x).softmax(1), digits.x[:5], Box(0, 1), Ball("linf", 0.2), access="scores")
    result = solve(problem, "extraction")
    # Probabilities do not show what all the classes' weights have in common.
    copied, true = (model[1].weight - model[1].weight.mean(0) for model in (result.details["model"], linear))
    torch.testing.assert_close(copied, true, atol=1e-3, rtol=0)
    assert result.queries.max() < 100


@pytest.mark.parametrize(("access", "least"), [("scores", 0.93), ("labels", 0.85)])
def test_extracted_network_matches_model_on_held_out_inputs(mlp, digits, access, least):
    problem = Problem(mlp, digits.x[:30], Box(0, 1), Ball("linf", 0.15), access=access)
    result = solve(problem, Extraction(queries=1500, steps=200))
    assert measure_agreement(result, mlp, digits.x[30:]) > least and result.success.float().mean() > 0.6


def test_hill_climbing_outperforms_random_paths(mlp, digits, pixel_morpher):
    problem = Problem(mlp, digits.x[:20], Box(0, 1) & Morphs(pixel_morpher, 30), Ball("l2"), access="labels")
    climbed, blind = solve(problem, HillClimbing(rounds=8, paths=6)), solve(problem, HillClimbing(rounds=1, paths=48))
    assert climbed.success.sum() >= blind.success.sum() > 15
    assert climbed.upper_bound.median() < 0.95 * blind.upper_bound.median()
    point = digits.x[:1]
    for seed in climbed.witness[0, climbed.witness[0] >= 0].long():
        point = pixel_morpher(point, seed[None])
    assert torch.equal(point[0], climbed.x[0])
