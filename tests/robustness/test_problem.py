"""What holds whatever the method: the constraints, the access, the budget, and the user's model."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from falsifier.errors import FalsifierError, InputError, SystemUnderTestError
from falsifier.robustness import (
    EAD,
    LBFGS,
    Ball,
    Box,
    Brightness,
    CarliniWagner,
    Disagree,
    ElasticNet,
    Label,
    Linear,
    Loss,
    Mask,
    MethodOutput,
    Misclassified,
    Missed,
    NumpyModel,
    Occlusion,
    Outside,
    Predicate,
    Problem,
    Rotation,
    Semantic,
    Transformations,
    Translation,
    Zoom,
    check,
    solve,
)

CASES = [
    ("fgsm", Ball("linf", 0.1)),
    ("fgsm", Ball("l2", 0.7)),
    ("pgd", Ball("linf", 0.1)),
    ("pgd", Ball("l2", 0.7)),
    ("pgd", Ball("l1", 3.3)),
    ("pgd", ElasticNet(0.1, 0.9)),
    ("bpda", Ball("linf", 0.1)),
    ("jsma", Ball("l0", 3)),
    ("least-norm", Ball("linf", 0.1)),
    ("least-norm", Ball("l2")),
    ("least-norm", Ball("l1", 3.3)),
    ("deepfool", Ball("l2", 0.7)),
    (LBFGS(2, 8), Ball("l2", 0.7)),
    (CarliniWagner(1, 20), Ball("l2")),
    (EAD(1, 20), Ball("l1")),
]
ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": torch.inf}


@dataclass(frozen=True)
class ScriptedMethod:
    script: object

    def refusal(self, problem):
        return None

    def run(self, adversary):
        return self.script(adversary)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("method", "distance"), CASES)
def test_solve_result_satisfies_constraints(mlp, digits, method, distance, dtype):
    model, x = copy.deepcopy(mlp).to(dtype), (digits.x[:16] * 0.83 + 0.07).to(dtype)
    free = torch.arange(8) != 3
    result = solve(Problem(model, x, Box(0.07, 0.91) & Mask(free), distance), method)
    assert result.x.dtype == dtype and result.success.any()
    assert (result.x >= 0.07).all() and (result.x <= 0.91).all() and torch.equal(result.x[..., 3], x[..., 3])
    assert torch.equal(result.success, model(result.x).argmax(1) != model(x).argmax(1))
    if isinstance(distance, Ball) and distance.radius:
        exact = (result.x.double() - x.double()).flatten(1).norm(ORDERS[distance.norm], 1)
        assert exact.max().item() <= distance.radius and result.distance.max().item() <= distance.radius
        torch.testing.assert_close(result.distance.double(), exact, rtol=1e-6, atol=0)
        assert distance.norm != "linf" or (result.x - x).abs().max().item() <= distance.radius


@pytest.mark.parametrize(("method", "distance"), CASES)
@pytest.mark.parametrize("budget", [1, 12])
def test_query_count_is_exact_and_within_budget(mlp, digits, method, distance, budget):
    sizes = []

    def record_batch_size(x):
        sizes.append(len(x))
        return mlp(x)

    result = solve(Problem(record_batch_size, digits.x[:16], Box(0, 1), distance, budget=budget, batch=7), method)
    assert result.queries.max() <= budget and max(sizes) <= 7
    assert sum(sizes) == result.queries.sum() + 2 * 16  # the inputs themselves, and the checker's pass


@pytest.mark.parametrize(("method", "distance"), CASES)
def test_solve_handles_constant_model_and_misclassified_input(mlp, digits, method, distance):
    x = digits.x[:3]
    flat = solve(Problem(lambda x: 0 * mlp(x) + torch.arange(10), x, Box(0, 1), distance), method)
    assert not flat.success.any() and flat.x.isfinite().all() and flat.upper_bound.isinf().all()
    wrong = solve(Problem(mlp, x, Box(0, 1), distance, Misclassified((mlp(x).argmax(1) + 1) % 10)), method)
    assert wrong.success.all() and torch.equal(wrong.x, x) and not wrong.queries.any()


def test_boundary_counterexample_holds_at_batch_size_one(cnn, digits):
    x = digits.x[:60]
    result = solve(Problem(cnn, x, Box(0, 1), Ball("l2")))
    assert (torch.cat([cnn(point[None]) for point in result.x]).argmax(1) != cnn(x).argmax(1)).all()


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x.mul_(1))])
@pytest.mark.parametrize("method", ["pgd", "bpda", "least-norm", ScriptedMethod(lambda adversary: 1 / 0)])
def test_solve_preserves_model_state(cnn, digits, wrap, method):
    model, x = copy.deepcopy(cnn).train(), digits.x[:10].clone()
    model[2].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)

    def get_state():
        weights = [(w.requires_grad, w.grad is None or w.grad.tolist()) for w in model.parameters()]
        return [m.training for m in model.modules()], weights, [v.tolist() for v in model.state_dict().values()]

    before, random = get_state(), torch.get_rng_state()
    problem = Problem(wrap(model), x, Box(0, 1), Ball("linf", 0.1))
    if isinstance(method, ScriptedMethod):
        with pytest.raises(ZeroDivisionError):
            solve(problem, method)
    else:
        assert torch.equal(solve(problem, method).x, solve(Problem(cnn, x, Box(0, 1), Ball("linf", 0.1)), method).x)
    assert get_state() == before and torch.equal(x, digits.x[:10]) and torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_solve_runs_with_gradients_disabled(mlp, digits, context):
    with context():
        x, labels = digits.x[:10] * 1, digits.y[:10] * 1
        assert solve(Problem(mlp, x, Box(0, 1), Ball("linf", 0.3), Misclassified(labels))).success.all()


def test_solve_accepts_probabilities_and_numpy_inputs(mlp, digits):
    plain = solve(Problem(mlp, digits.x[:30], Box(0, 1), Ball("l2")))
    other = solve(Problem(nn.Sequential(mlp, nn.Softmax(1)), digits.x[:30].double().numpy(), Box(0, 1), Ball("l2")))
    torch.testing.assert_close(other.distance, plain.distance, rtol=0.01, atol=1e-3)


def test_checker_rejects_invalid_candidates(mlp, digits):
    x = digits.x[:4]
    problem = Problem(mlp, x, Box(0, 1), Ball("linf", 0.3))
    candidates = solve(problem).x
    candidates[1, 0, 0, 0], candidates[2, 0, 0, 0], candidates[3, 0, 0, 0] = -1e-9, 0.3 + 1e-7, torch.nan
    for result in (
        check(problem, candidates),
        solve(problem, ScriptedMethod(lambda a: a.submit_points(candidates, a.rows))),
    ):
        assert result.success.tolist() == [True, False, False, False] and torch.equal(result.x[1:], x[1:])


def test_checker_regenerates_input_from_witness(mlp, digits):
    x = digits.x[:2]
    problem = Problem(mlp, x, Box(0, 1) & Transformations(Brightness(0, 0.5)))
    result = check(problem, torch.rand_like(x), torch.tensor([[0.5], [1.1]]))
    assert torch.equal(result.x, torch.stack([(x[0] + 0.25).clamp(0, 1), x[1]])) and result.witness[1].isnan().all()


def test_refuted_proof_raises_error(mlp, digits):
    problem = Problem(mlp, digits.x[:2], target=Label(mlp(digits.x[:2]).argmax(1)))
    with pytest.raises(FalsifierError, match="has a counterexample"):
        solve(problem, ScriptedMethod(lambda adversary: MethodOutput(proved=torch.tensor([False, True]))))


def test_access_is_enforced(mlp, digits):
    def run_script(access, script):
        return solve(Problem(mlp, digits.x[:5], Box(0, 1), Ball("linf", 0.1), access=access), ScriptedMethod(script))

    for access, script in (
        ("scores", lambda a: a.probe(a.x, a.rows, a.target.get_loss)),
        ("scores", lambda a: a.problem),
        ("labels", lambda a: a.query_scores(a.x, a.rows)),
        ("labels", lambda a: a.clean),
    ):
        with pytest.raises(InputError, match=f"gives {access} only"):
            run_script(access, script)
    seen = run_script("scores", lambda a: MethodOutput(details={"": a.query_scores(a.x.clone().requires_grad_())}))
    assert not seen.details[""].requires_grad and seen.queries.tolist() == [5] * 5
    assert (
        run_script("labels", lambda a: MethodOutput(details={"": a.probe(a.x, a.rows)})).details[""].value.tolist()
        == [-1] * 5
    )


def test_inapplicable_method_reports_reason(mlp, digits):
    x = digits.x[:2]
    for problem, method, reason in (
        (Problem(mlp, x, Box(0, 1), Ball("l2")), "pgd", r"the least distance. Methods that can: least-norm"),
        (Problem(mlp, x, Box(0, 1), Ball("linf")), "lbfgs", "measures in l2"),
        (Problem(mlp, x, distance=Ball("l0")), "jsma", "finite box"),
        (Problem(mlp, x), "pgd", "finite radius"),
        (Problem(NumpyModel(lambda x: x), x, Box(0, 1)), "fgsm", "needs white-box access"),
        (Problem(mlp, x, Transformations(Rotation(0, 5))), "deepfool", "only Transformations"),
        (Problem(mlp, x, Box(0, 1), target=Predicate(lambda *_: None)), "pgd", "no guide"),
        (Problem(mlp, x), "pdg", "Did you mean 'pgd'"),
    ):
        with pytest.raises(InputError, match=reason):
            solve(problem, method)


def test_invalid_problem_raises_input_error(mlp, digits):
    x, ball = digits.x[:4], Ball("linf", 0.3)
    for attempt, message in (
        (lambda: Problem(mlp, x * 255, Box(0, 1)), "4 of 4 inputs are outside the admissible set"),
        (lambda: Problem(mlp, x.log()), "NaN or infinity"),
        (lambda: Problem(mlp, x.byte()), "floats"),
        (lambda: Problem(mlp, x[:0]), "one or more inputs"),
        (lambda: Problem(mlp, x, Box(1, 0)), "box is empty"),
        (lambda: Problem(mlp, x, Mask([1, 0, 1])), "mask has shape"),
        (lambda: Problem(mlp, x, distance=Ball("l2"), target=Loss()), "Both alpha and beta"),
        (lambda: Problem(mlp, x, target=Loss(beta=1), access="labels"), "labels only"),
        (lambda: Problem(mlp, x, target=Misclassified), r"like Misclassified\(\)"),
        (lambda: Ball("l2", -1), "0 or more"),
        (lambda: Ball("l3"), "Unknown norm"),
        (lambda: solve(Problem(mlp, x, distance=ball, target=Label(10))), "from 0 to 9"),
        (lambda: solve(Problem(lambda x: mlp(x).view(-1, 2, 5), x, distance=ball)), "a score for each class"),
        (lambda: solve(Problem(lambda x: mlp(x).log(), x, distance=ball)), "returned NaN"),
        (lambda: solve(Problem(lambda x: mlp(x.sqrt()), x + 0.1, distance=ball)), "returned NaN"),
        (lambda: solve(Problem(lambda x: x.flatten(1).numpy(), x, distance=ball)), "State access='scores'"),
        (lambda: solve(Problem(lambda x: (mlp(x), x), x, distance=ball)), "returned a tuple"),
    ):
        with pytest.raises(InputError, match=message):
            attempt()
    with pytest.raises(SystemUnderTestError, match=r"inputs of shape \(4, 1, 8, 3\)"):
        solve(Problem(mlp, x[..., :3], distance=ball))


def test_outside_target_matches_closed_form(linear, digits):
    x, target = digits.x[:9], Outside(-2, 2, relative=True)
    result = solve(Problem(lambda x: linear(x)[:, :4], x, distance=Ball("l2"), target=target))
    minimum = 2 / linear[1].weight[:4].norm(dim=1).max()
    torch.testing.assert_close(result.upper_bound, minimum.expand(9), rtol=0.002, atol=0)
    assert solve(Problem(lambda x: linear(x)[:, 0], x, distance=Ball("l2", 0.5), target=target)).success.all()


def test_loss_with_zero_initial_gradient_is_maximised(linear, digits):
    target = Loss(function=lambda outputs, clean: (outputs - clean).square().sum(1))
    result = solve(Problem(linear, digits.x[:9], distance=Ball("l2", 1), target=target))
    maximum = torch.linalg.matrix_norm(linear[1].weight.detach(), 2) ** 2
    assert (result.value > 0.8 * maximum).all() and (result.value <= maximum).all()


def test_disagree_target_finds_differing_labels(mlps, digits):
    result = solve(Problem(mlps, digits.x[:40], Box(0, 1), Ball("l2"), Disagree()))
    labels = torch.stack([model(result.x).argmax(1) for model in mlps])
    assert torch.equal(result.success, (labels != labels[0]).any(0)) and result.success.float().mean() > 0.9


def test_missed_target_suppresses_detection(linear, digits):
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [4, 4, 8, 8]])

    def detect_boxes(x):
        return torch.cat([boxes.expand(len(x), 3, 4), (linear(x)[:, [0, 6, 1], None] / 4 + 1).sigmoid()], 2)

    x = digits.x[digits.y == 0][:10]
    result = solve(Problem(detect_boxes, x, Box(0, 1), Ball("linf", 0.5), Missed(boxes[0])))
    assert (
        (detect_boxes(x)[:, 0, 4] > 0.5).all()
        and result.success.all()
        and (detect_boxes(result.x)[:, :2, 4] < 0.5).all()
    )


def test_custom_predicate_is_satisfied(mlp, digits):
    def compute_margin(x, x_star, outputs):
        return outputs[:, 3] - outputs[:, 5] - 15

    result = solve(
        Problem(
            mlp,
            digits.x[:20],
            Box(0, 1),
            Ball("l2"),
            Predicate(lambda *seen: compute_margin(*seen) > 0, compute_margin),
        )
    )
    assert result.success.all() and (compute_margin(None, None, mlp(result.x)) > 0).all()


@pytest.mark.parametrize("distance", [Ball("l1", 2.0), ElasticNet(0.1, 0.5), Ball("l0", 3)])
def test_default_decision_method_matches_minimum_distance(mlp, digits, distance):
    minimum = type(distance)(*list(vars(distance).values())[:1])
    possible = solve(Problem(mlp, digits.x[:60], Box(0, 1), minimum)).upper_bound <= distance.radius
    assert solve(Problem(mlp, digits.x[:60], Box(0, 1), distance)).success.sum() >= 0.9 * possible.sum() > 10


def test_semantic_distance_respects_radius(mlps, digits):
    def compute_mu(a, b):
        return (mlps[1][:3](a) - mlps[1][:3](b)).norm(dim=1)

    result = solve(Problem(mlps[0], digits.x[:20], Box(0, 1), Semantic(compute_mu, 1.5)))
    assert result.success.sum() > 5 and compute_mu(digits.x[:20], result.x).max() <= 1.5


@pytest.mark.parametrize(
    "target", [Misclassified(), Label(2), Outside(high=[1, torch.inf, 2, 9]), Linear([[[1, -1, 0, 0]]], [[0.5]])]
)
def test_linear_constraints_match_target(target):
    clean, outputs = torch.randn(2, 200, 4, generator=torch.Generator().manual_seed(0))
    bound, rows = target.bind_inputs(clean, clean), torch.arange(200)
    assert torch.equal(bound.to_linear(clean).is_met(outputs, rows), bound.is_met(outputs, rows))
    assert 20 < bound.is_met(outputs, rows).sum() < 180


def test_transformations_produce_expected_images(digits):
    x = digits.x[:1]
    torch.testing.assert_close(Rotation(0, 90)(x, torch.tensor([[90.0]])), x.rot90(1, (2, 3)))
    torch.testing.assert_close(Translation(2)(x, torch.tensor([[2.0, 1]]))[..., 1:, 2:], x[..., :-1, :-2])
    ramp = torch.arange(8.0).expand(1, 1, 8, 8) - 3.5
    torch.testing.assert_close(Zoom(1, 2)(ramp, torch.tensor([[2.0]])), ramp / 2)
    covered = x.clone()
    covered[..., :2, 5:] = 0.5
    torch.testing.assert_close(Occlusion(2, 3)(x, torch.tensor([[0.0, 1, 0.5]])), covered)
