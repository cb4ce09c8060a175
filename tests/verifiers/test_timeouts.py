"""A timeout stops every phase within one layer. Time is simulated, so nothing here depends on the machine's speed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from falsifier.robustness.verifiers import linear_maps, onnx_reader, output_range, queries, verify, vnnlib

DEPTH = 30


@pytest.fixture
def patch_call_duration(monkeypatch):
    """`patch_call_duration(owner, *names)` makes each call of those functions take one simulated second."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(queries, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def patch_functions(owner, *names):
        for name in names:

            def advance_clock(*arguments, original=getattr(owner, name)):  # noqa: B008
                clock.seconds += 1
                return original(*arguments)

            monkeypatch.setattr(owner, name, advance_clock)
        return clock

    return patch_functions


@pytest.fixture
def deep_instance(save_onnx, tmp_path):
    names, nodes = ["x", *(f"h{index}" for index in range(1, DEPTH)), "y"], []
    for index in range(DEPTH):
        nodes += [("MatMul", f"{names[index]} w", f"z{index}", {}), ("Tanh", f"z{index}", names[index + 1], {})]
    declarations = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
    assertions = "(assert (<= -1 X_0 1)) (assert (<= -1 X_1 1))" + "(assert (>= Y_0 2))" * DEPTH
    (tmp_path / "p.vnnlib").write_text(declarations + assertions)
    return save_onnx(nodes, [1, 2], w=np.array([[0.6, -0.8], [0.8, 0.6]], np.float32)), tmp_path / "p.vnnlib"


@pytest.mark.parametrize(
    ("owner", "names", "timeout"),
    [
        (onnx_reader, ["_translate_node"], 5),
        (vnnlib, ["_make_atom"], 10),
        *((linear_maps.Dense, ["apply_map", "apply_transpose"], timeout) for timeout in (5, 100, 600, 900)),
    ],
)
def test_verify_stops_at_timeout(deep_instance, patch_call_duration, owner, names, timeout):
    clock = patch_call_duration(owner, *names)
    assert verify(*deep_instance, timeout=timeout).verdict == "timeout"
    assert clock.seconds <= timeout + 2


@pytest.mark.parametrize("method", ["deepgo", "sherlock"])
@pytest.mark.parametrize("timeout", [3, 20, 70])
def test_interrupted_output_range_is_sound(build, patch_call_duration, method, timeout):
    model, x = build("dense", count=1)
    patch_call_duration(linear_maps.Dense, "apply_map", "apply_transpose")
    result = output_range(model, x - 0.5, x + 0.5, method, timeout=timeout)
    outputs = model(x + torch.rand(200, 3, generator=torch.Generator().manual_seed(0)) - 0.5)
    assert (result.low <= outputs).all() and (outputs <= result.high).all()
