"""VNN-LIB files and `falsifier verify`, on y = relu(x) in two dimensions."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from falsifier.cli import app
from falsifier.errors import InputError
from falsifier.robustness.verifiers import verify

ACASXU = Path(__file__).parents[3] / "shared/data/acasxu"
DECLARED = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1"))
BOX = "(assert (>= X_0 -1)) (assert (<= X_0 0.5)) (assert (and (<= (- 1) X_1) (<= X_1 1e-1)))\n"


@pytest.fixture
def write_files(save_onnx, tmp_path):
    def write_instance(text, name="p.vnnlib"):
        (tmp_path / name).write_text(DECLARED + text)
        return save_onnx([("Relu", "x", "y", {})], [1, 2]), tmp_path / name

    return write_instance


def run_verify(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)])


@pytest.mark.parametrize(
    ("formula", "verdict"),
    [
        ("(>= Y_0 0.6)", "unsat"),
        ("(>= Y_0 0.5)", "sat"),  # a tie
        ("(> Y_0 0.5)", "unknown"),
        ("(not (< Y_0 0.5))", "sat"),
        ("(not (<= Y_0 0.51))", "unsat"),
        ("(or (>= Y_0 0.6) (>= Y_1 0.09))", "sat"),
        ("(not (or (< Y_0 0.6) (< Y_1 0.09)))", "unsat"),
        ("(and (>= Y_0 0.3) (<= Y_0 0.2))", "unsat"),
        ("(<= 0.3 Y_0 0.30001)", "sat"),
        ("(not (<= -1 Y_0 0.4))", "sat"),
        ("(= Y_0 Y_1)", "sat"),
        ("(>= (+ (* 2 Y_0) (/ Y_1 0.5) (- 1 0.5)) 1.71)", "unsat"),
        ("(>= (+ (* 2 Y_0) (/ Y_1 0.5) (- 1 0.5)) 1.69)", "sat"),
        ("(or (and (<= X_0 0.2) (>= Y_0 0.3)) (and (>= X_0 0.4) (<= Y_0 0.3)))", "unsat"),
        ("(or (and (<= X_0 0.2) (>= Y_0 0.3)) (and (>= X_0 0.4) (<= Y_0 0.45)))", "sat"),
        ("(and (<= (* -2 X_0) -0.5) (<= Y_0 0.24))", "unsat"),
        ("(and (= X_0 0.3) (>= Y_0 0.2))", "sat"),
        ("(or (and (< 0.3 X_0 0.3) (>= Y_0 0.2)) (>= Y_0 0.6))", "unsat"),
        ("(and (= X_0 0.3) (>= Y_0 0.4))", "unsat"),
    ],
)
def test_formula_gives_expected_verdict(write_files, formula, verdict):
    result = verify(*write_files(f"{BOX}(assert {formula}) ; a comment (\n(check-sat)"), timeout=20)
    assert result.verdict == verdict and bool(result.reason) == (verdict == "unknown")
    if verdict == "sat":
        assert (
            np.float32(result.inputs).tolist() == result.inputs
            and result.outputs == np.maximum(result.inputs, 0).tolist()
        )
        assert -1 <= result.inputs[0] <= 0.5 and -1 <= result.inputs[1] <= 0.1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOX + "(assert (=> (>= Y_0 0) (>= Y_1 0)))", r"line 6: \(=> .* not a supported formula"),
        (BOX + "(assert (>= (* Y_0 Y_1) 1))", "not a supported linear term"),
        (BOX + "(assert (>= (/ Y_0 0) 1))", "not a supported linear term"),
        (BOX + "(assert (>= X_0 X_1))", "ties an input"),
        (BOX + "(assert (>= X_0 Y_0))", "ties an input"),
        (BOX + "(assert (>= Y_2 0))", "'Y_2' is neither"),
        (BOX + "(assert (>= Y_0 nan))", "'nan' is neither"),
        (BOX + "(assert (>= Y_0 1e999))", "above 1e30"),
        (BOX + "(assert (>= Y_0 0) (>= Y_1 0))", "not a supported command"),
        (BOX + "(check-sat) (assert (>= Y_0 1))", "not a supported command"),
        (BOX + "(declare-const Y_2 Int)", "not a supported command"),
        (BOX + "(declare-const Y_2 Real)", "2 inputs and 2 outputs"),
        (BOX + "(declare-const Y_3 Real)", "does not declare Y_2"),
        (BOX + "(assert (>= Y_0 0)", "never closed"),
        (BOX + ")", "outside any command"),
        (BOX + "(assert (>= X_0 2))", "no input at all"),
        (BOX + "(assert " + "(not " * 200, "nested"),
        ("(assert (<= 0 X_0 1)) (assert (<= 0 X_1))", "X_1 has no upper bound"),
    ],
)
def test_unsupported_vnnlib_raises_input_error(write_files, text, message):
    with pytest.raises(InputError, match=message):
        verify(*write_files(text))


def test_verify_reads_gzip_and_crlf_files(write_files, tmp_path):
    network, spec = write_files(BOX + "(assert (>= Y_0 0.6))")
    (tmp_path / "n.onnx.gz").write_bytes(gzip.compress(network.read_bytes()))
    (tmp_path / "p.gz").write_bytes(gzip.compress(spec.read_text().replace("\n", "\r\n").encode("utf-8-sig")))
    assert verify(tmp_path / "n.onnx.gz", tmp_path / "p.gz").verdict == "unsat"


def test_verify_command_prints_verdict_first(write_files):
    pair = write_files(BOX + "(assert (>= Y_0 0.5)) (assert (<= X_1 -1))")
    assert run_verify(*pair).stdout == "sat\n((X_0 0.5)\n (X_1 -1.0)\n (Y_0 0.5)\n (Y_1 0.0))\n"
    assert json.loads(run_verify(*pair, "--json").stdout)["inputs"] == [0.5, -1]
    pair = write_files(BOX + "(assert (>= Y_0 0.6))")
    assert (
        run_verify(*pair, "--seed", 10**30).stdout == "unsat\n"
        and run_verify(*pair, "--timeout", 1e-9).stdout == "timeout\n"
    )


def test_invalid_arguments_print_error(write_files):
    network, spec = write_files(BOX)
    for arguments, message in [
        ([spec, network], "not an ONNX model"),
        ([network, network], "net.onnx"),
        ([network, "absent.vnnlib"], "Cannot read absent.vnnlib"),
        ([network], "Give an ONNX network and"),
        ([network, spec, "--timeout", "nan"], "timeout must be"),
        ([network, spec, "--device", "mps"], "float64"),
    ]:
        result = run_verify(*arguments)
        assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_instance_list_continues_after_error(write_files, tmp_path):
    write_files(BOX + "(assert (>= Y_0 0.6))", "a.vnnlib"), write_files(BOX + "(assert (>= Y_0 0.4))", "b.vnnlib")
    (tmp_path / "all.csv").write_text(
        "net.onnx,a.vnnlib,9\nno.onnx,a.vnnlib\n\nnet.onnx,b.vnnlib\nnet.onnx,a.vnnlib,1e-9"
    )
    result = run_verify(tmp_path / "all.csv")
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["unsat", "error", "sat", "timeout"]
    assert result.exit_code == 2 and "no.onnx" in result.stderr
    (tmp_path / "all.csv").write_text("network,property,verdict\nnet.onnx,a.vnnlib,unsat\n")
    assert [row["verdict"] for row in json.loads(run_verify(tmp_path / "all.csv", "--json").stdout)] == ["unsat"]
    (tmp_path / "all.csv").write_text("My instances,,\nnet.onnx,a.vnnlib,1e-9\n")  # a title is no header
    assert [line.split()[0] for line in run_verify(tmp_path / "all.csv").stdout.splitlines()] == ["error", "timeout"]


@pytest.mark.skipif(not ACASXU.exists(), reason="needs the ACAS Xu files")
@pytest.mark.parametrize("part", [slice(5, 180, 46), pytest.param(slice(None), marks=pytest.mark.slow)])
def test_acas_xu_matches_published_verdicts(part):
    for row in list(csv.DictReader((ACASXU / "expected.csv").read_text().splitlines()))[part]:
        assert verify(ACASXU / row["network"], ACASXU / row["property"], timeout=116).verdict == row["verdict"], row
