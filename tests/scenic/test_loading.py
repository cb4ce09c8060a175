"""What a user is told when a program cannot run, and what loading one leaves behind."""

import pickle
import shutil
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest

from falsifier import scenarios
from falsifier.errors import InputError
from falsifier.loop.system_config import Rig
from falsifier.run_config import Setup

EGO = "ego = new Car at 20 @ -1.75\n"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (EGO + "new Car at at 3\n", {}, r"program\d+\.scenic, line 4: syntax error.*\n +new Car at at 3"),
        (
            "ego = Car at 20 @ -1.75\nCar ahead of ego by 9\n",
            {},
            r"line \d: syntax error: this is Scenic 2 syntax.*`new`",
        ),
        ("ego = Car at at 3\n", {}, "line 3: syntax error: invalid syntax"),
        (EGO + "new Lorry\n", {}, r"program\d+\.scenic, line 4: NameError.*Lorry"),
        (EGO, {"map": "Town99.xodr"}, r"Town99\.xodr is missing\. Put"),
        (EGO, {"map": "crossroads.snet"}, "Only OpenDRIVE"),
        (EGO + "x = Range(0, 1)\nrequire x > 2\n", {}, r"None of 2,000 .* line 5 .*Loosen"),
        (EGO, {"model": "scenic.simulators.lgsvl.model"}, "scenic.simulators.lgsvl, which is not supported"),
        ("import carla\n" + EGO, {}, "imports carla, which is not supported"),
        ("ego = new Pedestrian\n", {}, "needs a vehicle as its ego"),
        ("param timestep = 0\n" + EGO, {}, "param timestep"),
        (EGO + "terminate after 601 seconds\n", {}, "to 600 s, not 601"),
        ("param weather = {'precipitation': Range(0, 100)}\n" + EGO, {}, "random values inside `param weather`"),
        (EGO + "raise SystemExit(0)\n", {}, "line 4: SystemExit"),
        ("param weather = 'Snow'\n" + EGO, {}, "the weather 'Snow'"),
        ("ego = new Car with sensors {'eye': RGBSensor()}\n", {}, "sensors of its own"),
        (
            EGO + "new Pedestrian with behavior WalkBehavior()\n",
            {"model": "scenic.simulators.carla.model"},
            "SetWalkAction",
        ),
    ],
)
def test_unsupported_program_reports_cause(write_program, text, options, message):
    with pytest.raises(InputError, match=message):
        Setup(write_program(text, **options), rig=Rig(detector="truth")).run(budget=4)


@pytest.mark.slow
def test_loading_neither_warns_nor_replaces_the_exception_hook(write_program):
    script = (
        "import sys; from falsifier import scenarios; sys.excepthook = print; "
        f"scenarios.load({write_program(EGO)!r}); assert sys.excepthook is print"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_program_with_bom_and_crlf_loads(write_program):
    path = Path(write_program(EGO + "pace = Range(1, 2)\nnew Car at 40 @ -1.75, with speed pace\n"))
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert "pace" in scenarios.load(str(path)).space.factors


def test_non_driving_program_is_rejected(tmp_path):
    (tmp_path / "box.scenic").write_text("ego = new Object\n")
    with pytest.raises(InputError, match="Only driving programs"):
        scenarios.load(str(tmp_path / "box.scenic"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<OpenDRIVE", "cannot read"),
        ("version https://git-lfs", "git lfs pull"),
        ('<OpenDRIVE><geometry x="0" y="0" length="1e9"/></OpenDRIVE>', "1,000 km of road"),
        ('<OpenDRIVE><geometry x="604763" y="5792795" length="9"/></OpenDRIVE>', "5,793 km from its origin"),
    ],
)
def test_unreadable_map_is_rejected(write_program, tmp_path, text, message):
    (tmp_path / "bad.xodr").write_text(text)
    with pytest.raises(InputError, match=message):
        scenarios.load(write_program(EGO, map=tmp_path / "bad.xodr"))


def test_oversized_map_or_actor_count_is_rejected(write_program, tmp_path, monkeypatch):
    with (tmp_path / "vast.xodr").open("wb") as file:
        file.truncate(100_000_001)
    with pytest.raises(InputError, match="limit of 100 MB"):
        scenarios.load(write_program(EGO, map=tmp_path / "vast.xodr"))
    monkeypatch.setattr("falsifier.scenarios.scenic.internals.MAX_ACTORS", 3)
    crowd = EGO + "for i in range({}):\n    new Car at (30 + 8 * i) @ -1.75\n"
    scenarios.load(write_program(crowd.format(3)))
    with pytest.raises(InputError, match="at most 3 actors"):
        scenarios.load(write_program(crowd.format(10**9)))


def test_missing_system_library_is_reported(write_program, monkeypatch):
    class MissingLibraryFinder:
        def find_spec(self, name, path=None, target=None):
            return ModuleSpec(name, self) if name == "scenic" else None

        def create_module(self, spec):
            raise ImportError("libGL.so.1: cannot open shared object file: No such file or directory")

        exec_module = create_module

    monkeypatch.delitem(sys.modules, "scenic", raising=False)
    monkeypatch.setattr(sys, "meta_path", [MissingLibraryFinder(), *sys.meta_path])
    with pytest.raises(InputError, match=r"libGL.*apt-get install libgl1"):
        scenarios.load(write_program(EGO))


def test_loading_writes_no_files_and_reads_no_pickle(examples, tmp_path, monkeypatch):
    import scenic

    shutil.copy(examples / "crossroads.xodr", tmp_path)
    (tmp_path / "helping.py").write_text("START = 20\n")
    (tmp_path / "parts.scenic").write_text("from scenic.domains.driving.model import *\nclass Taxi(Car):\n    pass\n")
    start = 'param map = localPath("crossroads.xodr")\n'
    scenic.scenarioFromString(
        f"param map = {str(tmp_path / 'crossroads')!r}\nmodel scenic.domains.driving.model", mode2D=True
    )
    assert (tmp_path / "crossroads.snet").exists()  # one that Scenic would load
    (tmp_path / "main.scenic").write_text(
        f"{start}from parts import *\nfrom helping import START\nego = new Taxi at START @ -1.75\n"
        "record ego.speed to 'speed.npz'\nterminate after 1 seconds\n"
    )
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(pickle, "load", lambda file: pytest.fail("A pickle was loaded."))
    assert Setup("main.scenic", rig=Rig(detector="truth")).run(budget=2).passed == 2
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == files
