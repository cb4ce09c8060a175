import pytest
import torch
from scipy.ndimage import median_filter
from torch import nn

from falsifier.errors import InputError
from falsifier.robustness import Ball, Box, Misclassified, Problem, solve
from falsifier.robustness.defences import (
    BitDepth,
    FeatureSqueezing,
    MedianFilter,
    Training,
    adversarial_training,
    bounded_relu,
    gaussian_training,
)


def measure_robust_accuracy(model, digits, radius):
    result = solve(Problem(model, digits.x, Box(0, 1), Ball("linf", radius), Misclassified(digits.y)))
    return 1 - result.success.float().mean()


def test_adversarial_training_raises_robust_accuracy(mlp, digits):
    settings = {"distance": Ball("linf", 0.12), "admissible": Box(0, 1), "steps": 3}
    hardened = adversarial_training(mlp, digits.train_x, digits.train_y, training=Training(10, 100, 0.01), **settings)
    assert measure_robust_accuracy(hardened, digits, 0.12) > measure_robust_accuracy(mlp, digits, 0.12) + 0.25
    assert measure_robust_accuracy(hardened, digits, 0) > 0.93


def test_gaussian_augmentation_with_bounded_relus_raises_robust_accuracy(mlp, digits):
    hardened = gaussian_training(
        bounded_relu(mlp), digits.train_x, digits.train_y, sigma=0.25, training=Training(30, 100, 0.01)
    )
    assert measure_robust_accuracy(hardened, digits, 0.1) > measure_robust_accuracy(mlp, digits, 0.1) + 0.1
    assert measure_robust_accuracy(hardened, digits, 0) > 0.93
    assert hardened[:3](100 * digits.x).max() == 1 < mlp[:3](digits.x).max()


def test_training_is_deterministic_and_preserves_model_and_rng(cnn, digits):
    before, state = {name: value.clone() for name, value in cnn.state_dict().items()}, torch.get_rng_state()
    settings = {"distance": Ball("l2", 0.5), "steps": 2, "training": Training(epochs=1)}
    first, second = (adversarial_training(cnn, digits.x[:101], digits.y[:101], **settings) for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(cnn.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state) and not torch.equal(first[0].weight, cnn[0].weight)


@pytest.mark.slow
def test_feature_squeezing_detects_adversarial_examples(mnist_cnn, mnist):
    detector = FeatureSqueezing(mnist_cnn, [BitDepth(1), MedianFilter(2)]).calibrated(mnist.x[:300], 0.05)
    result = solve(Problem(mnist_cnn, mnist.x[300:], Box(0, 1), Ball("l2")))
    assert detector(result.x).float().mean() > 0.8 and detector(mnist.x[300:]).float().mean() < 0.12


def test_calibrated_threshold_matches_false_alarm_rate(mlp, digits):
    detector = FeatureSqueezing(mlp, [BitDepth(2)]).calibrated(digits.x[:200], 0.1)
    assert detector(digits.x[:200]).sum() == 20
    assert detector(solve(Problem(mlp, digits.x[200:], Box(0, 1), Ball("l2"))).x).float().mean() > 0.5


@pytest.mark.parametrize("size", [2, 3])
def test_median_filter_matches_scipy(digits, size):
    assert (MedianFilter(size)(digits.x).numpy() == median_filter(digits.x, (1, 1, size, size), mode="nearest")).all()


def test_invalid_defence_arguments_raise_input_error(linear, mlp, digits):
    with pytest.raises(InputError, match=r"no nn\.ReLU"):
        bounded_relu(linear)
    with pytest.raises(InputError, match="no threshold"):
        FeatureSqueezing(mlp, [BitDepth(1)])(digits.x)
    with pytest.raises(InputError, match="radius"):
        adversarial_training(mlp, digits.x, digits.y, distance=Ball("linf"))
    with pytest.raises(InputError, match="labels has shape"):
        gaussian_training(mlp, digits.x, digits.y[:5], sigma=0.1)
    with pytest.raises(InputError, match="weights"):
        gaussian_training(nn.Flatten(), digits.x, digits.y, sigma=0.1)
