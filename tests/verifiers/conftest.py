from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional


class ResidualNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, padding="same", groups=2)
        self.norm, self.last = nn.BatchNorm2d(4), nn.Linear(8, 3)
        self.norm.running_mean.normal_(), self.norm.running_var.uniform_(0.5, 2), self.norm.bias.data.normal_()

    def forward(self, x):
        x = self.first((x - 0.3) / 0.5).relu()
        y = self.norm(self.inner(x))
        y += x
        y = functional.relu(y, inplace=True)
        return self.last(torch.cat([y.mean((2, 3)), functional.max_pool2d(y, 3).view(y.size(0), -1)], 1))


def _build_dense_model(sizes, activation=nn.ReLU):
    pairs = [(nn.Linear(a, b), activation()) for a, b in pairwise(sizes)]
    model = nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])
    for weight in model.parameters():
        weight.data *= 2
    return model


def _build_pooling_model():
    pools = nn.MaxPool2d(3, 2, 1), nn.ReLU(), nn.AvgPool2d(2, 1, 1, count_include_pad=False), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(nn.Conv2d(1, 2, 2, dilation=2), *pools, nn.Flatten(), nn.Dropout(), nn.Linear(8, 3))


def _build_conv1d_model():
    layers = nn.ReflectionPad1d(1), nn.Conv1d(2, 3, 3, 2), nn.LeakyReLU(0.2), nn.MaxPool1d(2), nn.Linear(2, 2)
    return nn.Sequential(*layers, nn.Hardtanh(-0.3, 0.4), nn.Flatten(), nn.Linear(6, 3))


KINDS = {
    "dense": (lambda: _build_dense_model([3, 12, 12, 12, 3]), (3,)),
    "wide": (lambda: _build_dense_model([16, 10, 10, 3]), (16,)),
    "sigmoid": (lambda: _build_dense_model([3, 8, 8, 3], nn.Sigmoid), (3,)),
    "tanh": (lambda: _build_dense_model([3, 8, 8, 3], nn.Tanh), (3,)),
    "residual": (ResidualNetwork, (2, 6, 5)),
    "pooled": (_build_pooling_model, (1, 7, 7)),
    "signal": (_build_conv1d_model, (2, 8)),
}


@pytest.fixture
def build():
    """`build(kind, seed, count)` gives a random model and that many inputs in [0, 1]."""

    def create_model(kind, seed=0, count=3):
        make, shape = KINDS[kind]
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            return make().eval(), torch.rand(count, *shape)

    return create_model


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def save_onnx(tmp_path):
    """`save_onnx(nodes, shape, **constants)`, for a graph from "x" to "y". The input "-" is an omitted one."""
    import onnx
    from onnx import helper, numpy_helper

    def save_graph(nodes, shape, opset=17, **constants):
        graph = helper.make_graph(
            [
                helper.make_node(kind, [name.strip("-") for name in inputs.split()], outputs.split(), **attributes)
                for kind, inputs, outputs, attributes in nodes
            ],
            "net",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
            [numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
        onnx.save(model, tmp_path / "net.onnx")
        return tmp_path / "net.onnx"

    return save_graph
