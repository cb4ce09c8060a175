"""Proofs cover the rounding error of the model's dtype, and inputs are rounded to that dtype."""

import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from falsifier.cli import app
from falsifier.robustness import Box, DeepGO, Outside, Problem, solve
from falsifier.robustness.verifiers import output_bounds, read_onnx, verify

SHIFT_NODES = [("Add", "x shift", "a", {}), ("Relu", "a", "r", {}), ("Sub", "r shift", "y", {})]


@pytest.fixture
def write_instance(save_onnx, tmp_path):
    def write_files(nodes, input_count, formula, **constants):
        names = [*(f"X_{index}" for index in range(input_count)), "Y_0"]
        declarations = "".join(f"(declare-const {name} Real)" for name in names)
        (tmp_path / "p.vnnlib").write_text(f"{declarations}(assert (and {formula}))")
        constants = {name: np.array(value, np.float32) for name, value in constants.items()}
        return save_onnx(nodes, [1, input_count], **constants), tmp_path / "p.vnnlib"

    return write_files


@pytest.mark.parametrize("formula", ["(<= 0.0001 X_0 0.0002) (<= Y_0 0.00005)", "(<= 0 X_0 0.0003) (>= Y_0 0.0004)"])
def test_violation_caused_by_rounding_is_sat(write_instance, formula):
    files = write_instance(SHIFT_NODES, 1, formula, shift=4096)
    result = verify(*files)
    assert result.verdict == "sat"
    assert result.outputs == [np.float32(result.inputs[0]) + np.float32(4096) - np.float32(4096)]
    output = CliRunner().invoke(app, ["verify", *map(str, files), "--real-arithmetic", "--json"]).stdout
    assert (json.loads(output)["verdict"], json.loads(output)["arithmetic"]) == ("unsat", "real")


def test_margin_within_rounding_bound_is_unknown(write_instance):
    result = verify(*write_instance(SHIFT_NODES, 1, "(<= 0 X_0 1) (>= Y_0 1.0001)", shift=4096))
    assert result.verdict == "unknown" and "holds in real arithmetic" in result.reason and result.arithmetic is None


def test_margin_above_rounding_bound_is_unsat_in_float32(write_instance):
    result = verify(*write_instance(SHIFT_NODES, 1, "(<= 0 X_0 1) (>= Y_0 1.05)", shift=4096))
    assert (result.verdict, result.arithmetic) == ("unsat", "float32")


def test_large_clip_bound_adds_no_rounding_error(write_instance):
    files = write_instance([("Clip", "x - limit", "y", {})], 1, "(<= 0 X_0 1) (>= Y_0 1.001)", limit=1e6)
    assert verify(*files).verdict == "unsat"


@pytest.mark.parametrize(
    "method", ["intervals", "fast-lip", "crown", "branch-and-bound", "sherlock", DeepGO(timeout=0.1)]
)
def test_float32_violation_is_not_proved_by_any_method(method):
    def apply_shifted_relu(x):
        return (x + 4096).relu() - 4096

    assert apply_shifted_relu(torch.tensor(0.0003)) > 0.0004
    for dtype, expected in (torch.float32, False), (torch.float64, True):
        problem = Problem(
            apply_shifted_relu, torch.zeros(1, 1, dtype=dtype), Box(0, 0.0003), target=Outside(high=0.0004)
        )
        assert solve(problem, method).proved.item() == expected


def test_cast_to_float32_lowers_the_precision_of_a_float64_model():
    x = torch.full((1, 1), 0.1, dtype=torch.double)
    low, high = output_bounds(lambda x: x.float().double(), x, x)
    assert low <= x.float().double() <= high


@pytest.mark.parametrize("operator", ["Sigmoid", "Tanh", "Softplus", "Elu"])
def test_point_bounds_contain_onnxruntime_activation(save_onnx, operator):
    model, x = read_onnx(save_onnx([(operator, "x", "y", {})], [1, 20001])), torch.linspace(-25, 25, 20001)[None]
    network_outputs = model.network(x.double())
    relative, absolute = model.network.error_bounds[-1]
    assert ((model(x) - network_outputs).abs() <= absolute + relative * network_outputs.abs()).all()


@pytest.mark.parametrize("value", ["0.1", "0.7", "12345.6789"])
def test_pinned_input_gives_sat_within_tolerance(write_instance, value):
    formula = f"(>= X_0 {value}) (<= X_0 {value}) (<= 0 X_1 1) (>= Y_0 (+ {value} 0.4))"
    result = verify(*write_instance([("MatMul", "x w", "y", {})], 2, formula, w=[[1], [1]]))
    assert result.verdict == "sat" and abs(result.inputs[0] - float(value)) <= 1e-4 and 0.4 <= result.inputs[1] <= 1
    assert result.outputs == [np.float32(result.inputs).sum()]


@pytest.mark.parametrize(("threshold", "expected"), [("0.1", "sat"), ("0.100000001", "sat"), ("0.1001", "unsat")])
def test_bound_that_rounds_outwards_is_covered(write_instance, threshold, expected):
    files = write_instance([("Relu", "x", "y", {})], 1, f"(<= 0 X_0 0.1) (>= Y_0 {threshold})")
    assert verify(*files).verdict == expected
