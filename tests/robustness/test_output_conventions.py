"""Every output convention of one binary classifier gives the result of its closed form. Class 1 is x0 > x1."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from typer.testing import CliRunner

from falsifier.cli import app
from falsifier.robustness import Ball, Box, Disagree, Ensemble, Misclassified, Problem, check, plots, solve
from falsifier.robustness.defences import BitDepth, FeatureSqueezing, Training

X = torch.rand(20, 2, generator=torch.Generator().manual_seed(1)) * 0.4 + 0.3
LABELS = (X[:, 0] > X[:, 1]).long()
BALL = Ball("linf", 0.1)
VULNERABLE = (X[:, 0] - X[:, 1]).abs() < 0.2


def compute_logit(x):
    return 10 * (x[:, :1] - x[:, 1:])


SCORE_MODELS = {
    "logit column": compute_logit,
    "logit vector": lambda x: compute_logit(x)[:, 0],
    "sigmoid column": lambda x: compute_logit(x).sigmoid(),
    "sigmoid vector": lambda x: torch.sigmoid(compute_logit(x)).squeeze(1),
    "saturated sigmoid": lambda x: (1000 * compute_logit(x)).sigmoid(),
    "probability": lambda x: (compute_logit(x).tanh() + 1) / 2,
}
LABEL_MODELS = {
    "integer column": lambda x: (compute_logit(x) > 0).long(),
    "boolean column": lambda x: compute_logit(x) > 0,
    "float vector": lambda x: (compute_logit(x).sigmoid() > 0.5).float()[:, 0],
}


@pytest.mark.parametrize("name", SCORE_MODELS)
def test_single_score_is_attacked_and_verified(name):
    problem = Problem(SCORE_MODELS[name], X, Box(0, 1), BALL, Misclassified(LABELS))
    assert 0 < VULNERABLE.sum() < len(X)
    assert torch.equal(solve(problem, "pgd").success, VULNERABLE)
    assert torch.equal(solve(problem, "branch-and-bound").proved, ~VULNERABLE)


@pytest.mark.parametrize("name", LABEL_MODELS)
def test_single_label_is_checked(name):
    problem = Problem(LABEL_MODELS[name], X, Box(0, 1), BALL, Misclassified(LABELS), access="labels")
    candidates = X + 0.0999 * (1 - 2 * LABELS[:, None]) * torch.tensor([1, -1])
    assert torch.equal(check(problem, candidates).success, VULNERABLE)


def test_logit_between_zero_and_one_is_not_read_as_probability():
    result = solve(Problem(compute_logit, [[0.57, 0.5]], Box(0, 1), Ball("linf")), "deepfool")
    assert result.success and result.distance.item() == pytest.approx(0.035, rel=0.05)


def test_surrogate_and_model_list_may_have_single_outputs():
    problem = Problem(SCORE_MODELS["sigmoid column"], X, Box(0, 1), BALL, access="labels")
    assert torch.equal(solve(problem, Ensemble([compute_logit])).success, VULNERABLE)
    models = [compute_logit, lambda x: compute_logit(x) - 1]
    assert check(
        Problem(models, [[0.55, 0.5], [0.7, 0.5]], target=Disagree()), [[0.55, 0.5], [0.7, 0.5]]
    ).success.tolist() == [True, False]


def test_defences_accept_single_output():
    expected = 2 * (compute_logit(X).sigmoid() - compute_logit(X.round()).sigmoid()).abs()[:, 0]
    torch.testing.assert_close(FeatureSqueezing(compute_logit, [BitDepth(1)]).compute_score(X), expected)
    model = nn.Sequential(nn.Linear(2, 1, bias=False), nn.Sigmoid())
    nn.init.zeros_(model[0].weight)
    trained = Training(epochs=100, rate=0.3).fit(model, X, LABELS)
    assert torch.equal(trained(X)[VULNERABLE.logical_not(), 0] > 0.5, LABELS[~VULNERABLE].bool())


MODEL_FILE = """
import numpy as np
import torch

class Estimator:
    def __init__(self, classes):
        self.classes_ = np.array(classes)

    def predict(self, x):
        return self.classes_[(x[:, 0] > x[:, 1]).astype(int)]

class Probabilistic(Estimator):
    def predict_proba(self, x):
        return 1 / (1 + np.exp(10 * (x[:, ::-1] - x)[:, ::-1]))

sigmoid = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.Sigmoid())
sigmoid[0].weight.data = torch.tensor([[10.0, -10.0]])
named, signed = Estimator(["cat", "dog"]), Probabilistic([-1.0, 1.0])
"""


def save_onnx_classifier(path, nodes, weight, output):
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 2])]
    nodes = [helper.make_node("MatMul", ["x", "w"], ["z"]), *nodes]
    outputs = [helper.make_empty_tensor_value_info(name) for name in output]
    graph = helper.make_graph(nodes, "classifier", inputs, outputs, [numpy_helper.from_array(np.float32(weight), "w")])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


@pytest.mark.parametrize(
    ("model", "classes", "method", "access"),
    [
        ("conventions.py:sigmoid", [0, 1], "pgd", "white-box"),
        ("conventions.py:signed", [-1, 1], "zoo", "scores"),
        ("conventions.py:named", ["cat", "dog"], "extraction", "labels"),
        ("sigmoid.onnx", [0, 1], "zoo", "scores"),
        ("zipmap.onnx", [0, 1], "zoo", "scores"),
    ],
)
def test_attack_command_reads_output_convention(tmp_path, monkeypatch, model, classes, method, access):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "plot_accuracy", lambda *_: None)
    monkeypatch.setattr(plots, "draw_examples", lambda *_: None)
    (tmp_path / "conventions.py").write_text(MODEL_FILE)
    np.savez("inputs.npz", x=X.numpy(), y=np.array(classes)[LABELS.numpy()])
    save_onnx_classifier("sigmoid.onnx", [helper.make_node("Sigmoid", ["z"], ["y"])], [[10], [-10]], ["y"])
    nodes = [
        helper.make_node("ArgMax", ["z"], ["output_label"], axis=1, keepdims=0),
        helper.make_node("Softmax", ["z"], ["p"]),
        helper.make_node("ZipMap", ["p"], ["output_probability"], domain="ai.onnx.ml", classlabels_int64s=[0, 1]),
    ]
    save_onnx_classifier("zipmap.onnx", nodes, [[0, 10], [10, 0]], ["output_label", "output_probability"])
    output = CliRunner().invoke(app, ["attack", model, "inputs.npz", "--method", method, "--device", "cpu", "--json"])
    assert output.exit_code == 0, output.output
    result = json.loads(output.stdout)
    assert (result["accuracy"], result["access"]) == (1, access)
    assert result["methods"][0]["successes"] == VULNERABLE.sum()
