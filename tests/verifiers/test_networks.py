"""What is read from a model is that model, or it is refused by name."""

import numpy as np
import pytest
import torch
from torch import nn

from falsifier.errors import InputError
from falsifier.robustness.verifiers import output_bounds, read_onnx
from falsifier.robustness.verifiers.problem_encoding import read_network


def sample_normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def test_traced_network_matches_torch_model(build, kind):
    model, x = build(kind, count=20)
    network = read_network(model, x)
    torch.testing.assert_close(network(x.flatten(1).double()), model.double()(x.double()), rtol=0, atol=1e-12)


def test_linear_map_transpose_is_adjoint(build, kind):
    network = read_network(*build(kind))
    for layer in network.layers:
        for source, linear in layer.terms:
            matrix = linear.apply_map(torch.eye(network.widths[source], dtype=torch.double)).T
            torch.testing.assert_close(linear.apply_transpose(torch.eye(len(matrix), dtype=torch.double)), matrix)


def test_tracer_includes_hooks_and_preserves_training_mode(build):
    model, x = build("residual")
    model.first.register_forward_hook(lambda module, inputs, output: 1 - output)
    expected = model(x).double()
    network = read_network(model.train(), x)
    torch.testing.assert_close(network(x.flatten(1).double()), expected, atol=1e-5, rtol=0)
    assert model.norm.training


def _mutate_view(x):
    y = x + 1
    y[:, :1].relu_()
    return y


def _mutate_constant(x):
    hidden = torch.zeros(x.shape)
    hidden[:, :1].add_((x[:, :1] - 50).relu())
    return x + hidden


def _bypass_dispatcher(x):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # as native code would be
        hidden = (x - 50).relu()
    return x + hidden


def test_untraced_operation_raises_input_error():
    def bypass_tracer(x):
        with torch._C.DisableTorchFunction():  # as a compiled extension runs
            hidden = (x > 50).float()
        return x + hidden

    with pytest.raises(InputError, match="compiled code"):
        output_bounds(bypass_tracer, torch.full((1, 3), -99.0), torch.full((1, 3), 99.0))


def test_module_inside_function_is_traced_in_eval_mode(build):
    model, x = build("residual")
    expected, shift = model(x).double() - 2, torch.ones(3, dtype=torch.double)
    model.train()
    network = read_network(lambda x: model(x) - shift.to(x).view(1, 3) - shift.type_as(x), x)
    torch.testing.assert_close(network(x.flatten(1).double()), expected, atol=1e-5, rtol=0)
    assert model.norm.training and not model.norm.num_batches_tracked


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["residual", "signal"])
def test_exported_onnx_matches_torch_model(build, tmp_path, name):
    model, x = build(name)
    model = model if name == "residual" else nn.Sequential(nn.PReLU(2), nn.ConstantPad1d(1, 0), *model[1:]).eval()
    torch.onnx.export(model, x[:1], tmp_path / "net.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    onnx_model = read_onnx(tmp_path / "net.onnx")
    bounds = (output_bounds(candidate, x - 0.01, x + 0.01) for candidate in (model, onnx_model))
    torch.testing.assert_close(*bounds, atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(candidate(x.requires_grad_()).sum(), x) for candidate in (model, onnx_model))
    torch.testing.assert_close(*gradients)
    with pytest.raises(InputError, match="has shape"):
        output_bounds(onnx_model, [[0.0]], [[1.0]])


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (nn.GELU(), "gelu"),
        (nn.Softmax(1), "softmax.*logits"),
        (lambda x: x * x, "'mul'.*constant"),
        (lambda x: 1 / x, "rdiv"),
        (lambda x: x if x[0, 0] else -x, "__bool__"),
        (lambda x: x + x.tolist()[0][0], "tolist"),
        (lambda x: x.half().float(), "half"),
        (lambda x: x.to(torch.int32) + 0.0, "float32"),
        (lambda x: torch.add(x, x, alpha=2), "argument"),
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: x + x.mean(0, keepdim=True), "mix the inputs"),
        (lambda x: x + torch.rand(x.shape), "random"),
        (lambda x: nn.functional.dropout(x), "training mode"),
        (lambda x: nn.functional.interpolate(x[:, None], 5, mode="linear"), "interpolate.*'linear'"),
        (_mutate_view, "in place"),
        (_mutate_constant, "in place"),
        (_bypass_dispatcher, "NaN"),
    ],
)
def test_unsupported_torch_operation_is_named_in_error(model, named):
    with pytest.raises(InputError, match=named):
        output_bounds(model, torch.zeros(1, 3), torch.ones(1, 3))


IMAGE = ["batch", 2, 7, 6]
GRAPHS = {
    "conv": ([("Conv", "x w b", "y", {"strides": [2, 1], "pads": [1, 0, 0, 2], "dilations": [1, 2]})], IMAGE),
    "same": ([("Conv", "x w", "y", {"strides": [2, 2], "auto_pad": "SAME_LOWER"})], IMAGE),
    "norm": ([("Conv", "x w", "c", {}), ("BatchNormalization", "c b b b v", "y", {"epsilon": 0.1})], IMAGE),
    "max": ([("MaxPool", "x", "y", {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 0, 1]})], IMAGE),
    "average": ([("AveragePool", "x", "y", {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER"})], IMAGE),
    "counted": ([("AveragePool", "x", "y", {"kernel_shape": [2, 2], "pads": [1] * 4, "count_include_pad": 1})], IMAGE),
    "global": ([("Pad", "x pads", "p", {}), ("GlobalAveragePool", "p", "g", {}), ("Sub", "g x", "y", {})], IMAGE),
    "mean": ([("ReduceMean", "x", "y", {"axes": [-1, 1], "keepdims": 0})], IMAGE),
    "moves": (
        [
            ("Transpose", "x", "t", {"perm": [0, 3, 1, 2]}),
            ("Shape", "t", "s", {"end": 1}),
            ("Concat", "s rest", "shape", {"axis": 0}),
            ("Reshape", "t shape", "flat", {}),
            ("Split", "flat", "left right", {"axis": 1}),
            ("Relu", "left", "r", {}),
            ("Add", "r right", "y", {}),
        ],
        IMAGE,
    ),
    "gemm": ([("Gemm", "x m b", "y", {"alpha": 0.3, "beta": 2.0, "transA": 1, "transB": 1})], [4, 1]),
    "column": ([("MatMul", "m x", "p", {}), ("LeakyRelu", "p", "y", {})], [4, 1]),
    "vector": ([("MatMul", "m x", "p", {}), ("Div", "p v", "q", {}), ("Tanh", "q", "y", {})], [4]),
    "joined": ([("Concat", "b v x", "c", {"axis": 0}), ("Abs", "c", "a", {}), ("Clip", "a half", "y", {})], [4]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_onnx_network_matches_onnxruntime(save_onnx, name):
    weights = {
        "w": sample_normal(3, 2, 2, 2),
        "b": sample_normal(3),
        "v": sample_normal(3) ** 2,
        "m": sample_normal(3, 4),
    }
    settings = {"pads": np.array([0, 0, 1, 0, 0, 0, 0, 2]), "rest": np.array([-1]), "half": np.array(0.5, np.float32)}
    model = read_onnx(save_onnx(*GRAPHS[name], **weights, **settings))
    x = torch.from_numpy(sample_normal(10, model.network.widths[0]))
    torch.testing.assert_close(model.network(x.double()).float(), model(x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("node", "named"),
    [
        (("Softmax", "x", "y", {}), "Softmax 'y'"),
        (("Mul", "x x", "y", {}), "Mul.*constant"),
        (("Div", "one x", "y", {}), "Div.*first operand"),
        (("Add", "x nan", "y", {}), "NaN"),
        (("MatMul", "x square", "y", {}), "MatMul.*NaN"),
        (("Clip", "x nan", "y", {}), "Clip.*NaN"),
        (("Erf", "x", "y", {}), "Erf 'y'"),
    ],
)
def test_unsupported_onnx_operator_is_named_in_error(save_onnx, node, named):
    constants = {"one": np.ones(1, np.float32), "nan": np.full(1, np.nan, np.float32)}
    constants["square"] = np.full((6, 6), np.inf, np.float32)
    with pytest.raises(InputError, match=named):
        read_onnx(save_onnx([node], IMAGE, **constants))
