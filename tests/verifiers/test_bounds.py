"""No output leaves a bound, even by rounding, and the bounds are those of the papers."""

import copy
from fractions import Fraction

import pytest
import torch
from torch import nn

from falsifier.errors import InputError
from falsifier.robustness import Ball, Box, Loss, Problem, solve
from falsifier.robustness.verifiers import dual_loss, output_bounds, output_range

METHODS = ("intervals", "fast-lin", "fast-lip", "crown", "lagrangian")


def find_output_extremes(model, low, high):
    """The least and the greatest outputs (B, outputs) that sampling and then gradient steps reach, in float64."""
    model, low, high = copy.deepcopy(model).double(), low.double()[:, None], high.double()[:, None]
    fractions = torch.rand(len(low), 60, *low.shape[2:], generator=torch.Generator().manual_seed(0)).double()
    points, history = low + (high - low) * fractions, []
    objectives = torch.cat([torch.eye(3), -torch.eye(3)]).repeat(10, 1)
    for step in range(12):
        outputs = model(points.requires_grad_().flatten(0, 1)).unflatten(0, (len(low), -1))
        (gradient,) = torch.autograd.grad((outputs * objectives).sum(), points)
        points = (points.detach() + 0.7**step * (high - low) * gradient.sign()).clamp(low, high)
        history.append(outputs.detach())
    return torch.cat(history, 1).aminmax(dim=1)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_bounds_contain_sampled_and_attacked_outputs(build, kind, seed):
    model, x = build(kind, seed, count=4)
    radii = torch.tensor([0, 1e-3, 0.05, 0.5]).view(-1, *[1] * (x.ndim - 1))
    minimum, maximum = find_output_extremes(model, x - radii, x + radii)
    for method in METHODS:
        low, high = output_bounds(model, x - radii, x + radii, method)
        assert (low <= minimum).all() and (maximum <= high).all(), method
        assert (low <= model(x)).all() and (model(x) <= high).all() and (high - low)[0].max() < 1e-3, method
        low, high = output_bounds(copy.deepcopy(model).double(), x[:1], x[:1], method)
        assert (high - low).max() < 1e-8, method


def test_bounds_cover_rounding_error():
    """Against exact fractions, with weights whose products cancel."""
    random = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3)).double()
    for weight in model.parameters():
        scale = 10.0 ** torch.randint(-4, 5, weight.shape, generator=random)
        weight.data = torch.randn(weight.shape, generator=random, dtype=torch.double) * scale
    x = torch.randn(30, 4, generator=random, dtype=torch.double)
    exact = []
    for point in x.tolist():
        for layer in model[::2]:
            pairs = zip(layer.weight.tolist(), layer.bias.tolist(), strict=True)
            z = [
                sum(Fraction(w) * Fraction(v) for w, v in zip(row, point, strict=True)) + Fraction(b)
                for row, b in pairs
            ]
            point = [max(value, 0) for value in z]
        exact += z
    assert exact != model(x).flatten().tolist()
    for method in METHODS:
        low, high = (side.flatten().tolist() for side in output_bounds(model, x, x, method))
        assert all(a <= b <= c for a, b, c in zip(low, exact, high, strict=True)), method


def test_fast_lin_matches_closed_form_for_one_hidden_layer(build):
    model, x = build("dense", count=1)
    model = nn.Sequential(*model[:2], model[-1]).double()
    x, (w, b, v, c), radius = x.double(), model.parameters(), 0.2
    middle, deviation = w @ x[0] + b, radius * w.abs().sum(1)
    low, high = middle - deviation, middle + deviation
    slope = high.relu() / (high.relu() + (-low).relu())
    expected = (
        (v * slope) @ middle + c - radius * ((v * slope) @ w).abs().sum(1) + v.clamp(max=0) @ (slope * (-low).relu())
    )
    by_intervals = output_bounds(model, x - radius, x + radius, "intervals")[0][0]
    assert (expected > by_intervals).any()
    result = output_bounds(model, x - radius, x + radius, "fast-lin")[0][0]
    torch.testing.assert_close(result, expected.maximum(by_intervals))


def test_bound_widths_decrease_from_intervals_to_lagrangian(build):
    model, x = build("dense", count=20)
    widths = [
        torch.sub(*output_bounds(model, x - 0.2, x + 0.2, name)[::-1]) for name in ("intervals", "crown", "lagrangian")
    ]
    assert (widths[0] >= widths[1]).all() and (widths[1] >= widths[2]).all()
    assert widths[0].mean() > 1.5 * widths[1].mean() > 1.6 * widths[2].mean()


@pytest.mark.parametrize("method", METHODS)
def test_overflow_gives_infinite_bounds(method):
    edge = torch.full((1, 1), 1e300, dtype=torch.double)
    low, high = output_bounds(lambda x: (x * 1e10).relu() * 1e-10, -edge, edge, method)
    assert (low.item(), high.item()) == (-torch.inf, torch.inf)


@pytest.mark.parametrize(("name", "method"), [("dense", "sherlock"), ("dense", "deepgo"), ("tanh", "deepgo")])
def test_output_range_is_tight_and_sound(build, name, method):
    model, x = build(name, count=1)
    result = output_range(model, x - 0.1, x + 0.1, method, tolerance=2e-3)
    minimum, maximum = find_output_extremes(model, x - 0.1, x + 0.1)
    assert (result.low <= minimum).all() and (maximum <= result.high).all()
    assert (result.least - result.low).max() <= 2e-3 and (result.high - result.most).max() <= 2e-3


def test_deepgo_with_lipschitz_constant_is_sound_after_timeout():
    def compute_sinusoid(x):
        return (3 * x[:, :1]).sin() + x[:, 1:].cos()

    box = [[0.0, 0.0]], [[2.0, 2.0]]
    minimum = -1 + torch.tensor(2.0).cos().item()
    result = output_range(compute_sinusoid, *box, "deepgo", lipschitz=4, tolerance=0.01)
    assert minimum - 0.01 <= result.low <= minimum and 2 <= result.high <= 2.01
    timed_out = output_range(compute_sinusoid, *box, "deepgo", lipschitz=4, tolerance=1e-12, timeout=0.02)
    assert timed_out.low <= minimum and timed_out.high >= 2


@pytest.mark.parametrize(
    "box", [([[1.0]], [[0.0]]), ([[0.0]], [[torch.inf]]), ([[torch.nan]], [[0.0]]), ([0.0], [1.0])]
)
def test_invalid_box_raises_input_error(box):
    with pytest.raises(InputError, match="low and high"):
        output_bounds(nn.ReLU(), *box)


@pytest.mark.parametrize("tighten", [True, False])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_dual_loss_bounds_pgd_loss_and_has_gradients(build, tighten, norm):
    model, x = build("residual")
    labels = torch.arange(3)
    plain = nn.functional.cross_entropy(model(x), labels)
    torch.testing.assert_close(dual_loss(model, x, labels, Ball(norm, 0), tighten=tighten), plain)
    loss = dual_loss(model, x, labels, Ball(norm, 0.02), Box(0, 1), tighten=tighten)
    assert loss >= solve(Problem(model, x, Box(0, 1), Ball(norm, 0.02), Loss(labels)), "pgd").value.mean() > plain
    loss.backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())
    with pytest.raises(InputError, match="from 0 to 2"):
        dual_loss(model, x, labels - 1, Ball(norm, 0.02))


@pytest.mark.slow
def test_dual_loss_training_increases_certified_accuracy():
    from sklearn.datasets import load_digits

    from falsifier.robustness import Misclassified

    images, labels = load_digits(return_X_y=True)
    x, labels, certified = torch.tensor(images / 16).float(), torch.tensor(labels), []
    for radius in (0, 0.1):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10))
            optimiser = torch.optim.Adam(model.parameters(), 0.01)
            for step, batch in enumerate(torch.randint(200, len(x), (300, 50))):
                optimiser.zero_grad()
                dual_loss(
                    model, x[batch], labels[batch], Ball("linf", radius * min(step / 150, 1)), Box(0, 1)
                ).backward()
                optimiser.step()
        problem = Problem(model, x[:200], Box(0, 1), Ball("linf", 0.1), Misclassified(labels[:200]))
        certified.append(solve(problem, "wong-kolter").proved.float().mean())
    assert certified[1] > max(0.5, certified[0] + 0.2)
