"""`falsifier attack`, on files as users keep them."""

import json
import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from falsifier.cli import app
from falsifier.robustness import input_adaptation, plots
from falsifier.robustness.inputs import read_inputs

WORDS = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
MODELS = """
import numpy as np
import torch
from torch import nn

net = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 10))
net.load_state_dict(torch.load("weights.pt"))

def on_bytes(x):
    return net(x / 255)

def standardised(x):
    return net(x * 0.25 + 0.5)

def on_colour(x):
    print("a line from the model")
    return net(x.view(len(x), 3, 64).mean(1))

def outside_torch(x):
    return net(torch.tensor(np.asarray(x))).softmax(1).detach().numpy()

def broken(x):
    return net(x).log()
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory, mlp, digits):
    directory = tmp_path_factory.mktemp("attack")
    (directory / "models.py").write_text(MODELS)
    torch.save(mlp.state_dict(), directory / "weights.pt")
    x, y = (digits.x[:40, 0] * 255).round().byte().numpy(), digits.y[:40].numpy()
    np.savez(directory / "digits.npz", x=x, y=y)
    np.savez(directory / "keras.npz", x_train=x[:5], y_train=y[:5], x_test=x[..., None] / 255, y_test=np.eye(10)[y])
    np.savez(directory / "floats.npz", x=x.astype(float), y=y)
    np.savez(directory / "objects.npz", x=np.array([{}, {}]))
    np.savez(directory / "short.npz", x=x, y=y[:7])
    np.savez(directory / "from_one.npz", x=x, y=y + 1)
    np.savez(directory / "wide.npz", x=np.zeros((4, 9, 9)))
    (directory / "cut.npz").write_bytes((directory / "digits.npz").read_bytes()[:900])
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        for path in directory / "numbers" / str(label), directory / "words" / WORDS[label]:
            path.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path / f"{index}.PNG")
    (directory / "numbers" / ".DS_Store").touch()
    (directory / "classes.txt").write_text("\r\n".join(WORDS) + "\r\n", "utf-8-sig", newline="")
    (directory / "empty").mkdir()
    (directory / "damaged").mkdir()
    (directory / "damaged" / "a.png").write_text("no picture")
    return directory


@pytest.fixture
def attack(files, tmp_path, monkeypatch):
    monkeypatch.chdir(files)

    def run_command(line, out="out"):
        arguments = ["attack", *shlex.split(line), "--device", "cpu", "--out", str(tmp_path / out)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run_command


@pytest.fixture
def disabled_plots(monkeypatch):
    """Drawing takes longer than all the rest."""
    monkeypatch.setattr(plots, "plot_accuracy", lambda *_: None)
    monkeypatch.setattr(plots, "draw_examples", lambda *_: None)


def test_attack_table_matches_output_files(attack, tmp_path, mlp):
    output = attack("models.py:net digits.npz --radius 25/255")
    result, saved = json.loads((tmp_path / "out/results.json").read_text()), np.load(tmp_path / "out/examples.npz")
    assert [row["method"] for row in result["methods"]] == ["fgsm", "pgd", "deepfool", "least-norm"]
    for row in result["methods"]:
        x = saved[f"{row['method']}.x"]
        wrong = mlp(torch.tensor(x)).argmax(1).numpy() != saved["labels"]
        assert wrong.sum() == row["successes"] > 10 and np.abs(x - saved["x"]).max() <= 25 / 255
        assert row["robust_accuracy"][0] == result["accuracy"] and row["robust_accuracy"][-1] == (~wrong).sum() / 40
        assert (np.diff(row["robust_accuracy"]) <= 0).all()
        assert [row["method"], f"{wrong.mean():.0%}"] in [line.split()[:2] for line in output.stdout.splitlines()]
    assert all(
        Image.open(tmp_path / "out" / name).convert("L").entropy() > 0.5 for name in ("accuracy.png", "examples.png")
    )
    rerun = attack("models.py:net digits.npz")
    assert rerun.exit_code == 2 and "already holds" in rerun.stderr


@pytest.mark.parametrize(
    "line",
    [
        "models.py:net numbers",
        "models.py:net words --classes classes.txt",
        "models.py:net keras.npz --key x_test --layout nchw",
        "models.py:on_bytes floats.npz --bounds 0:255",
        "models.py:on_bytes numbers --bounds 0:255",
        "models.py:standardised digits.npz --mean .5 --std .25",
        pytest.param("exported.pt2 digits.npz", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_equivalent_input_formats_give_same_result(attack, disabled_plots, mlp, digits, line):
    if line.startswith("exported"):
        torch.export.save(torch.export.export(mlp, (digits.x[:16].clone(),)), "exported.pt2")
    plain, other = (
        json.loads(attack(f"{arguments} --method fgsm --json", out).stdout)
        for arguments, out in (("models.py:net digits.npz", "plain"), (line, "other"))
    )
    assert other["robust_accuracy"] == plain["robust_accuracy"] and other["accuracy"] > 0.9
    assert other["access"] == "white-box"


def test_greyscale_input_runs_on_rgb_model_with_valid_json(attack, disabled_plots):
    assert json.loads(attack("models.py:on_colour numbers --method pgd --json").stdout)["accuracy"] > 0.9


@pytest.mark.parametrize("model", ["models.py:outside_torch", pytest.param("net.onnx", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_model_without_gradient_uses_black_box_attacks(attack, disabled_plots, mlp, digits, model):
    if model == "net.onnx":
        torch.onnx.export(mlp, (digits.x[:2],), model, input_names=["x"], dynamic_axes={"x": {0: "B"}}, dynamo=False)
    result = json.loads(attack(f"{model} digits.npz --radius .2 --budget 150 --count 8 --json").stdout)
    assert result["access"] == "scores" and [row["method"] for row in result["methods"]] == ["zoo", "genetic"]
    assert all(row["success"] >= 0.5 and row["queries"] <= 150 for row in result["methods"])


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("models.py digits.npz", 2, "models.py:NAME"),
        ("weights.pt digits.npz", 2, "weights alone"),
        ("models.py:broken digits.npz", 2, "returned NaN"),
        ("models.py:net wide.npz", 3, "could not run on shape (2, 1, 9, 9)"),
        ("models.py:net missing.npz", 2, "No such file"),
        ("models.py:net floats.npz", 2, "from 0 to 255, outside 0:1"),
        ("models.py:net keras.npz", 2, "--key"),
        ("models.py:net objects.npz", 2, "pickled"),
        ("models.py:net cut.npz", 2, "Cannot read cut.npz"),
        ("models.py:net short.npz", 2, "each of the 40 inputs"),
        ("models.py:net from_one.npz", 2, "from 0 to 9"),
        ("models.py:net empty", 2, "holds no images"),
        ("models.py:net damaged", 2, "Cannot read the image"),
        ("models.py:net words --classes a,b", 2, "the model has 10"),
        ("models.py:net digits.npz --method pdg", 2, "Did you mean 'pgd'"),
        ("models.py:net digits.npz --method crown", 2, "it is a verifier"),
        ("models.py:net digits.npz --method pgd --access labels", 2, "needs white-box access"),
        ("models.py:outside_torch digits.npz --access white-box", 2, "gives scores only"),
        ("models.py:net digits.npz --radius 8/0", 2, "--radius takes NUMBER"),
        ("models.py:net digits.npz --radius 8", 2, "write 8/255"),
        ("models.py:net digits.npz --norm l0 --radius .5", 2, "whole number"),
        ("models.py:net wide.npz --count 2", 3, "could not run on shape (2, 3, 9, 9)"),
        ("models.py:net digits.npz --std 0", 2, "above 0"),
    ],
)
def test_invalid_input_reports_error_and_writes_no_files(attack, tmp_path, line, status, message):
    result = attack(line, "new/out")
    assert result.exit_code == status and message in result.stderr and not list(tmp_path.iterdir())


def test_read_inputs_applies_exif_orientation_and_bit_depth(tmp_path):
    pixels, turned = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10, Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(pixels).convert("RGBA").save(tmp_path / "a.png")
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "b.png", exif=turned)
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "c.png")
    x, _ = input_adaptation.scale_inputs(read_inputs(tmp_path, 9).x, None)
    torch.testing.assert_close(x, torch.tensor(pixels / 255).float().expand(3, 3, 4, 6))
