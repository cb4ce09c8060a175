"""What holds for every attack: the constraints, the budget, the user's model, and errors for bad models."""

import copy

import pytest
import torch

from falsifier.errors import InputError
from falsifier.robustness import (
    BPDA,
    EAD,
    EOT,
    FGSM,
    JSMA,
    LBFGS,
    METHODS,
    PGD,
    ZOO,
    Ball,
    Box,
    Brightness,
    CarliniWagner,
    DeepFool,
    DeepXplore,
    Ensemble,
    ExpectedLabel,
    Extraction,
    FeatureGame,
    Genetic,
    HillClimbing,
    LeastNorm,
    Mask,
    Misclassified,
    Morphs,
    Occlusion,
    Problem,
    Substitute,
    Transformations,
    solve,
)
from falsifier.robustness.registry import get_name

LINF, L2 = Ball("linf", 0.3), Ball("l2", 1.7)
COVER, SMALL = Transformations(Occlusion(4, 4)), Substitute(queries=60, rounds=2, steps=10)
# A method with cheap options, the least access that it needs, a distance, and what makes the inputs.
CASES = [
    (FGSM(), "white-box", LINF, None),
    (PGD(5, random_start=True), "white-box", L2, None),
    (BPDA(PGD(5)), "white-box", LINF, None),
    (EOT(5, 2), "white-box", LINF, None),
    (JSMA(), "white-box", Ball("l0", 7), None),
    (LeastNorm(3), "white-box", L2, None),
    (DeepFool(6), "white-box", LINF, None),
    (LBFGS(1, 5), "white-box", L2, None),
    (CarliniWagner(1, 8), "white-box", L2, None),
    (EAD(1, 8), "white-box", Ball("l1", 7.7), None),
    (DeepXplore(4, 2), "white-box", LINF, None),
    (DeepXplore(4, 2), "white-box", Ball("l2", 2.7), COVER),
    (ZOO(3), "scores", LINF, None),
    (ZOO(3), "scores", Ball("l2"), None),
    (Genetic(15), "scores", LINF, None),
    (Genetic(15), "scores", L2, None),
    (Genetic(4), "scores", Ball("l2", 2.7), COVER),
    (FeatureGame(5, 6), "scores", Ball("l0", 9), None),
    (Extraction(150, 20), "scores", LINF, None),
    (Extraction(80, 20), "labels", L2, None),
    (SMALL, "labels", LINF, None),
    (Ensemble(count=2, substitute=SMALL), "labels", LINF, None),
    (HillClimbing(2, 4), "labels", Ball("l0", 18), Morphs),
]
FREE = torch.arange(8) != 6


@pytest.fixture(params=CASES, ids=lambda case: f"{get_name(case[0])}-{case[2].norm}")
def attack(request, pixel_morpher):
    """`attack(model, x, **options)` gives the problem and what was found."""
    method, access, ball, family = request.param
    admissible, family = Box(0, 1) & Mask(FREE), Morphs(pixel_morpher, 24) if family is Morphs else family
    light = Transformations(Brightness(-0.05, 0.05))

    def run_attack(model, x, seed=0, **options):
        target = ExpectedLabel(3, over=light, beta=-0.5, samples=2) if isinstance(method, EOT) else Misclassified()
        parts = admissible & family if family else admissible, ball, target
        problem = Problem(model, x, *parts, access=access, **options)
        return problem, solve(problem, method, seed=seed)

    return run_attack


def test_cases_cover_all_input_attacks():
    attacks = {name for name, path in METHODS.items() if path.startswith("attacks.")}
    assert attacks - {get_name(case[0]) for case in CASES} == {"closed-loop"}


@pytest.mark.parametrize(
    "dtype", [torch.float32, *(pytest.param(item, marks=pytest.mark.slow) for item in (torch.float64, torch.bfloat16))]
)
def test_attack_result_satisfies_constraints(mlp, digits, attack, dtype):
    model, x = copy.deepcopy(mlp).to(dtype), digits.x[:20].to(dtype)
    problem, result = attack(model, x)
    assert result.success.any() and result.x.dtype == dtype
    assert result.x.min() >= 0 and result.x.max() <= 1 and torch.equal(result.x[..., ~FREE], x[..., ~FREE])
    order = {"l0": 0, "l1": 1, "l2": 2, "linf": torch.inf}[problem.distance.norm]
    assert (result.x.double() - x.double()).flatten(1).norm(order, 1).max() <= (problem.distance.radius or torch.inf)
    if isinstance(problem.target, Misclassified):
        assert torch.equal(result.success, model(result.x).argmax(1) != model(x).argmax(1))


@pytest.mark.parametrize("budget", [pytest.param(1, marks=pytest.mark.slow), 40])
def test_attack_respects_query_budget(mlp, digits, attack, budget):
    model, sizes = copy.deepcopy(mlp), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    problem, result = attack(model, digits.x[:1], budget=budget, batch=7)
    assert result.queries.item() <= budget and max(sizes) <= 7
    uncounted = (result.method != "fgsm") + problem.target.cost  # the input itself, and the checker's pass
    if result.method != "deepxplore":  # it also reads the neurons on those same points
        assert sum(sizes) == result.queries.item() + uncounted


def test_attack_preserves_model_and_global_rng(cnn, digits, attack):
    model, x = copy.deepcopy(cnn).train(), digits.x[:4].clone()
    model[2].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)

    def get_state():
        parts = [(part.training, len(part._forward_hooks), len(part._forward_pre_hooks)) for part in model.modules()]
        weights = [(item.requires_grad, item.grad is None or item.grad.tolist()) for item in model.parameters()]
        return parts, weights, [item.tolist() for item in model.state_dict().values()], torch.get_rng_state().tolist()

    before, (_, result) = get_state(), attack(model, x, seed=5)
    assert get_state() == before and torch.equal(x, digits.x[:4])
    assert torch.equal(result.x, attack(cnn, x, seed=5)[1].x)


def test_nan_output_on_perturbed_input_raises_input_error(mlp, digits, attack):
    model, x = copy.deepcopy(mlp), digits.x[:1]
    model.register_forward_hook(lambda _, args, out: out / (args[0] == x).flatten(1).all(1, keepdim=True) * 0 + out)
    with pytest.raises(InputError, match="returned NaN"):
        attack(model, x)


@pytest.mark.slow
def test_constant_model_has_no_counterexample(mlp, digits, attack):
    model = copy.deepcopy(mlp)
    model.register_forward_hook(lambda *args: 0 * args[2] + torch.arange(10))
    _, result = attack(model, digits.x[:2])
    assert not result.success.any() and result.x.isfinite().all()
