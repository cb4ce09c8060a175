"""Each supported operator gives the outputs of onnxruntime or torch, and bounds that contain them."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from falsifier.errors import InputError
from falsifier.robustness.verifiers import output_bounds, read_onnx
from falsifier.robustness.verifiers.linear_maps import Sparse
from falsifier.robustness.verifiers.problem_encoding import read_network


def sample_normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


SCALARS = {"half": 0.5, "inf": np.inf, "minus_inf": -np.inf, "float_max": np.finfo(np.float32).max}
INTEGERS = {"pads": [1, 2, 0, 1], "crop": [-1, 2, 1, -1], "axes": [-1, 2], "repeats": [1, 2, 1, 2], "indices": [2, 0]}
CONSTANTS = {
    **{name: np.array(value, np.float32) for name, value in SCALARS.items()},
    **{name: np.array(values) for name, values in INTEGERS.items()},
    "vector": sample_normal(4),
    "matrix": sample_normal(3, 4),
    "column": sample_normal(3, 1),
    "matrices": sample_normal(2, 4, 4),
    "batched": sample_normal(1, 1, 4, 3),
    "kernel": sample_normal(4, 3, 3, 2),
    "scales": np.array([1, 1, 2, 1.5], np.float32),
    "mask": np.array([True, False, False, True]),
}
IMAGE = [1, 4, 5, 4]
CEIL = {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}
# The operator, its inputs, its attributes, the shape of x and, if it is not 18, the opset.
NODES = [
    ("Clip", "x half inf", {}, [1, 4]),
    ("Clip", "x minus_inf half", {}, [1, 4]),
    ("Clip", "x - half", {}, [1, 4]),
    ("Clip", "x half float_max", {}, [1, 4]),
    ("Clip", "x", {"min": 0.0, "max": np.inf}, [1, 4], 9),
    ("Gemm", "matrix x column", {"alpha": 0.5, "beta": 2.0}, [4, 2]),
    ("Gemm", "matrix x", {"transA": 1, "transB": 1}, [2, 3]),
    ("Gemm", "column x x", {"beta": 2.0}, [1, 4]),
    ("MatMul", "x vector", {}, [1, 4]),
    ("MatMul", "x vector", {}, [4]),
    ("MatMul", "vector x", {}, [2, 4, 3]),
    ("MatMul", "x batched", {}, [2, 4]),
    ("MatMul", "x matrices", {}, [1, 3, 4]),
    ("MatMul", "x matrices", {}, [4]),
    ("MatMul", "matrices x", {}, [4, 3]),
    ("MatMul", "matrices x", {}, [4]),
    ("Pad", "x pads - axes", {}, IMAGE),
    ("Pad", "x crop half axes", {}, IMAGE),
    ("Pad", "x pads - axes", {"mode": "reflect"}, IMAGE),
    ("Pad", "x pads - axes", {"mode": "edge"}, IMAGE),
    ("Pad", "x", {"pads": [0, 1, 0, 2], "value": 1.5}, [1, 4], 9),
    ("ConvTranspose", "x kernel", {"strides": [2, 3], "pads": [1, 0, 3, 1], "output_padding": [1, 2]}, IMAGE),
    ("ConvTranspose", "x kernel", {"group": 2, "dilations": [2, 1]}, IMAGE),
    ("MaxPool", "x", CEIL, IMAGE),
    ("AveragePool", "x", CEIL, IMAGE),
    ("AveragePool", "x", CEIL | {"pads": [0, 1, 0, 1], "count_include_pad": 1}, IMAGE, 19),
    ("GlobalMaxPool", "x", {}, IMAGE),
    ("ReduceSum", "x axes", {"keepdims": 0}, IMAGE),
    ("ReduceMean", "x", {}, IMAGE),
    ("ReduceMean", "x", {"noop_with_empty_axes": 1}, IMAGE),
    ("ReduceMax", "x", {"keepdims": 0}, [1, 5]),
    ("ReduceMin", "x", {"axes": [1]}, IMAGE, 13),
    ("Max", "half x", {}, [1, 4]),
    ("Min", "x matrix half", {}, [1, 4]),
    ("Sum", "x matrix x", {}, [1, 4]),
    ("Mean", "x vector", {}, [1, 4]),
    ("Where", "mask x half", {}, [1, 4]),
    ("Resize", "x - scales", {}, IMAGE),
    ("Upsample", "x scales", {}, IMAGE, 9),
    ("DepthToSpace", "x", {"blocksize": 2}, IMAGE),
    ("Tile", "x repeats", {}, IMAGE),
    ("Gather", "x indices", {"axis": 1}, IMAGE),
    ("CastLike", "x half", {}, [1, 4]),
    ("HardSigmoid", "x", {"alpha": 0.7}, [1, 4]),
    ("Softplus", "x", {}, [1, 4]),
    ("Elu", "x", {}, [1, 4]),
    ("Selu", "x", {}, [1, 4]),
]


def assert_bounds_contain_outputs(model, x):
    points = x + 0.3 * torch.randn(30, *x.shape[1:], generator=torch.Generator().manual_seed(0)).clamp(-1, 1)
    outputs = model(points).flatten(1)
    for method in ("crown", "fast-lip"):
        low, high = output_bounds(model, x - 0.3, x + 0.3, method)
        assert (high - low).isfinite().all() and (low <= outputs).all() and (outputs <= high).all(), method


@pytest.mark.parametrize("node", NODES, ids=lambda node: node[0])
def test_onnx_operator_matches_onnxruntime(save_onnx, node):
    kind, inputs, attributes, shape, *opset = node
    constants = {name: CONSTANTS[name] for name in inputs.split() if name in CONSTANTS}
    # The Transpose makes the order of the outputs depend on their shape.
    nodes = [(kind, inputs, "result", attributes), ("Transpose", "result", "y", {})]
    model = read_onnx(save_onnx(nodes, shape, *(opset or [18]), **constants))
    x = torch.from_numpy(sample_normal(10, model.network.widths[0]))
    torch.testing.assert_close(model.network(x.double()).float(), model(x), atol=1e-5, rtol=1e-5)
    assert_bounds_contain_outputs(model, x[:1])


def test_constant_subgraph_is_folded(save_onnx):
    nodes = [("Exp", "vector", "scale", {}), ("CastLike", "scale x", "cast", {}), ("Mul", "x cast", "y", {})]
    model = read_onnx(save_onnx(nodes, [1, 4], vector=CONSTANTS["vector"]))
    assert model.network(torch.ones(1, 4).double())[0].tolist() == pytest.approx(np.exp(CONSTANTS["vector"]), 1e-6)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("RandomUniformLike", "scales", "noise", {}), ("Add", "x noise", "y", {})], "RandomUniformLike"),
        ([("Resize", "x - scales", "y", {"mode": "linear"})], "Resize.*mode=linear"),
    ],
)
def test_unsupported_onnx_form_is_named(save_onnx, nodes, message):
    with pytest.raises(InputError, match=message):
        read_onnx(save_onnx(nodes, IMAGE, scales=CONSTANTS["scales"]))


def test_large_sparse_matrix_is_stored_sparsely(save_onnx):
    matrix = np.zeros((300, 256), np.float32)
    matrix[np.random.default_rng(0).integers(300, size=(3, 256)), np.arange(256)] = sample_normal(3, 256)
    network = read_onnx(save_onnx([("MatMul", "x matrix", "y", {})], [1, 300], matrix=matrix)).network
    assert isinstance(network.layers[1].terms[0][1], Sparse)
    assert np.array_equal(network(torch.eye(300).double()), matrix)


KERNEL, MATRIX, VECTOR = (torch.from_numpy(CONSTANTS[name]) for name in ("kernel", "matrix", "vector"))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.clamp(0.5, torch.inf),
        lambda x: x.clip(max=0.1).clamp_min(-0.2),
        lambda x: x @ VECTOR,
        lambda x: MATRIX @ x.mT,
        lambda x: functional.conv_transpose2d(x, KERNEL, None, (2, 3), 1, (1, 2), 2),
        lambda x: functional.pad(x, (1, 2), value=0.5),
        lambda x: x.sum((2, 3)) + x.amax((2, 3)) - x.amin(-1).mean(-1),
        lambda x: torch.maximum(x, VECTOR) + torch.minimum(x, x.flip(1)),
        nn.MaxPool2d((2, 3), 2, ceil_mode=True),
        nn.AvgPool2d((2, 3), 2, 1, ceil_mode=True),
        nn.Upsample(scale_factor=2),
        nn.PixelShuffle(2),
        nn.ELU(0.5),
        nn.Hardsigmoid(),
    ],
)
def test_torch_function_matches_torch(model):
    x = torch.from_numpy(sample_normal(10, *IMAGE[1:]))
    torch.testing.assert_close(read_network(model, x)(x.flatten(1).double()).float(), model(x).flatten(1))
    assert_bounds_contain_outputs(model, x[:1])
