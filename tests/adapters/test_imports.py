"""Each file of a user gets its own neighboring modules."""

import importlib
import pickle
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from falsifier import InputError, Rig, Setup
from falsifier.plugins import load_module, load_object

SCENARIO = """
from falsifier import Real, Scenario, Space
from falsifier.plugins import load_object
import model

def build(rig):
    offset = load_object(rig.detector)() if rig.detector else 0
    return lambda scenes: {"time": [0], "y": scenes["x"][:, None] * 0 + model.VERSION + offset}

scenario = Scenario(Space(x=Real(0, 1)), "always (y > 0)", build)
"""


def write_versions(root, files):
    """Write `files` to the directories 1 and 2, each with its number in place of `%`."""
    for version in "12":
        for name, text in files.items():
            (root / version / name).parent.mkdir(parents=True, exist_ok=True)
            (root / version / name).write_text(text.replace("%", version))


@pytest.fixture(autouse=True)
def restore_sys_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("main", "neighbors"),
    [
        ("import model\nget = lambda: model.VERSION", {"model.py": "VERSION = %"}),
        ("def get():\n    import model\n    return model.VERSION", {"model.py": "VERSION = %"}),
        ("import model\ndef get():\n    from model import VERSION\n    return VERSION", {"model.py": "VERSION = %"}),
        ("from nets.model import VERSION\nget = lambda: VERSION", {"nets/model.py": "VERSION = %"}),
        (
            "from nets import get",
            {"nets/__init__.py": "def get():\n    from . import a\n    return a.VERSION", "nets/a.py": "VERSION = %"},
        ),
        (
            "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/src')\nfrom model import get",
            {"src/model.py": "get = lambda: %"},
        ),
        ("import importlib\nget = importlib.import_module('model').get", {"model.py": "get = lambda: %"}),
    ],
)
def test_same_named_neighbors_stay_separate(tmp_path, main, neighbors):
    write_versions(tmp_path, {"main.py": main, **neighbors})
    getters = [load_object(f"{tmp_path}/{version}/main.py:get") for version in "121"]
    assert [get() for get in getters * 2] == [1, 2, 1] * 2


def test_missing_neighbor_is_not_taken_from_another_directory(tmp_path):
    write_versions(tmp_path, {"main.py": "import only_here", "only_here.py": ""})
    (tmp_path / "2/only_here.py").unlink()
    load_module(f"{tmp_path}/1/main.py")
    with pytest.raises(InputError, match="No module named 'only_here'"):
        load_module(f"{tmp_path}/2/main.py")


def test_files_in_one_directory_share_a_neighbor_until_it_changes(tmp_path):
    write_versions(tmp_path, {"a.py": "import model", "b.py": "import model", "model.py": "VERSION = %"})
    first = load_module(f"{tmp_path}/1/a.py").model
    load_module(f"{tmp_path}/2/a.py")
    assert load_module(f"{tmp_path}/1/b.py").model is first
    (tmp_path / "1/model.py").write_text("VERSION = 33")
    assert load_module(f"{tmp_path}/1/b.py").model.VERSION == 33


def test_module_of_calling_program_is_neither_used_nor_replaced(tmp_path, monkeypatch):
    write_versions(tmp_path, {"main.py": "import host_model, random", "host_model.py": "VERSION = %", "random.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "1")
    own = importlib.import_module("host_model")
    loaded = load_module(f"{tmp_path}/2/main.py")
    assert loaded.host_model.VERSION == 2 and loaded.random.Random
    assert load_module(f"{tmp_path}/1/main.py").host_model is own is sys.modules.pop("host_model")


def test_neighbor_class_can_be_pickled_after_another_load(tmp_path):
    write_versions(tmp_path, {"main.py": "from networks import Net", "networks.py": "class Net: version = %"})
    network = load_object(f"{tmp_path}/1/main.py:Net")()
    load_object("falsifier.search.sampling:RandomSampler")
    assert pickle.loads(pickle.dumps(network)).version == 1


def test_nested_load_leaves_outer_file_its_neighbors(tmp_path):
    write_versions(tmp_path, {"inner.py": "import model", "model.py": "VERSION = %"})
    (tmp_path / "1/outer.py").write_text(
        f"from falsifier.plugins import load_module\ninner = load_module('{tmp_path}/2/inner.py')\nimport model"
    )
    outer = load_module(f"{tmp_path}/1/outer.py")
    assert (outer.model.VERSION, outer.inner.model.VERSION) == (1, 2)


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("module", ["offsets", "package.offsets"])
def test_stored_setup_loads_modules_of_its_own_directory(tmp_path, module, workers):
    files = {"scenario.py": SCENARIO, "model.py": "VERSION = %", "package/__init__.py": ""}
    write_versions(tmp_path, files | {f"{module.replace('.', '/')}.py": "get = lambda: %0"})
    for version, expected in (("1", 11), ("2", 22)):
        with chdir(tmp_path / version):
            original = Setup("scenario.py", rig=Rig(detector=f"{module}:get"))
            original.build()
            description, parts = original.describe(), original.get_fingerprints()
        restored = Setup.from_description(description)
        with restored.spread(workers=workers) as subject:
            assert subject.evaluate_scenes(subject.space.nominal()).robustness.item() == expected
        assert restored.get_fingerprints() == parts


@pytest.mark.slow
def test_scenic_programs_get_their_own_python_neighbors(tmp_path):
    program = (
        "param map = localPath('crossroads.xodr')\nmodel scenic.domains.driving.model\nfrom limits import SPEED\n"
        "param fog = Range(0, SPEED / 10)\nego = new Car with speed SPEED\n"
    )
    write_versions(tmp_path, {"program.scenic": program, "limits.py": "SPEED = %"})
    for version in (1, 2, 1):
        shutil.copy(Path(__file__).parents[2] / "examples/scenic/crossroads.xodr", tmp_path / str(version))
        setup = Setup(f"{tmp_path}/{version}/program.scenic", rig=Rig(detector="truth"))
        assert setup.build().space.factors["fog"].high == pytest.approx(version / 10)
        assert "dependency limits.py" in setup.get_fingerprints()
