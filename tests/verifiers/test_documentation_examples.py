"""The examples of docs/verification.md run as they stand."""

import re
from pathlib import Path

import torch

from falsifier.robustness.verifiers import verify

PAGE = (Path(__file__).parents[2] / "docs/verification.md").read_text()


def extract_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_python_examples_run():
    names = {}
    with torch.random.fork_rng([]):
        exec("".join(extract_code_blocks("python")), names)
    assert {"exact", "wave", "tight", "optimiser"} <= names.keys()


def test_vnnlib_example_is_unsat(save_onnx, tmp_path):
    (tmp_path / "property.vnnlib").write_text(*extract_code_blocks("lisp"))
    assert verify(save_onnx([("Relu", "x", "y", {})], [1, 2]), tmp_path / "property.vnnlib").verdict == "unsat"
