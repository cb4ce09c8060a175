import json
import resource
import signal
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from falsifier import Analysis, InputError, Real, Setup, Space, analyse, falsify, open_run
from falsifier.cli import app
from falsifier.search import STRATEGIES

SPACE = Space(x=Real(0, 1), y=Real(0, 1))


def simulate_identity(scenes):
    return {"time": [0], "x": scenes["x"][:, None]}


def make_interrupt_callback(episodes):
    def raise_interrupt(tally):
        if tally.episodes >= episodes and tally.passed:  # a run that is being restored has no outcomes yet
            raise KeyboardInterrupt

    return raise_interrupt


def count_stored_episodes(directory):
    with suppress(InputError):
        return open_run(directory).episodes
    return 0


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    "search", [pytest.param(name, marks=[pytest.mark.slow] * (name == "bayes")) for name in STRATEGIES]
)
def test_resumed_strategy_matches_uninterrupted_run(search, scenario, read_run_content, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("falsifier.runs.search_loop.MAX_BATCH", 11)
    options = {"budget": 40 if search == "bayes" else 120, "search": search, "seed": 3}
    Setup(scenario).run(out=tmp_path / "whole", **options)
    for episodes in (10, 30):
        result = Setup(scenario).run(
            out=tmp_path / "cut", resume=True, progress=make_interrupt_callback(episodes), **options
        )
        assert result.stopped == "interrupted"
    Setup(scenario).run(out=tmp_path / "cut", resume=True, **options)
    assert read_run_content(tmp_path / "cut") == read_run_content(tmp_path / "whole") and not caplog.text


def test_finished_run_changes_only_with_new_limits(scenario, read_run_content, tmp_path, monkeypatch):
    monkeypatch.setattr("falsifier.runs.search_loop.MAX_BATCH", 100)
    setup, short = Setup(scenario), tmp_path / "short"
    setup.run(budget=900, search="sobol", out=tmp_path / "long")
    first = setup.run(budget=300, search="sobol", out=short)
    assert first.counterexamples[-1].blame == "unavoidable" and analyse(first, episodes=0) == Analysis.stored(short)
    assert setup.run(search="sobol", out=short, resume=True) == first and Analysis.stored(short)
    assert setup.run(budget=900, search="sobol", out=short, resume=True).seconds > first.seconds
    assert read_run_content(short) == read_run_content(tmp_path / "long")
    assert open_run(short).plan.budget == 900 and Analysis.stored(short) is None


def test_repeated_resume_restores_strategy(scenario, tmp_path, caplog):
    for limits in ({"minutes": 1e-4}, {"budget": 150}, {"budget": 190}, {"stop_at": 80}):
        result = Setup(scenario).run(out=tmp_path / "run", resume=True, **limits)
        assert result.stopped == next(iter(limits))
    assert result.found == 80 and result.min_distance >= 0.1 and not caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"alpha": 0.2}, "alpha was 0.1"),
        ({"search": "sobol"}, "search was random"),
        ({"spec": "x < 0.7"}, "spec was 'x < 0.8'"),
        ({"space": SPACE.set(y=0.5)}, "the factor y was .* and is now 0.5"),
        ({"space": Space(y=Real(0, 1), x=Real(0, 1))}, "another order"),
        ({"system": lambda scenes: {"time": [0], "x": 0.9 * scenes["x"][:, None]}}, "the system has changed"),
        ({"out": None}, "requires `out`"),
    ],
)
def test_resume_rejects_changed_configuration(change, message, tmp_path):
    same = {"system": simulate_identity, "space": SPACE, "spec": "x < 0.8", "search": "random", "out": tmp_path}
    falsify(**same, budget=50)
    before = (tmp_path / "run.sqlite").read_bytes()
    with pytest.raises(InputError, match=message):
        falsify(**same | change, budget=100, resume=True)
    assert (tmp_path / "run.sqlite").read_bytes() == before


LOADING_SCENARIO = """
from pathlib import Path
from falsifier import Real, Scenario, Space
{top}
def system(scenes):
    {inside}
    with open("log.txt", "a") as log:
        log.write("called")
    return {{"time": [0], "x": scenes["x"][:, None]}}
scenario = Scenario.of(system, Space(x=Real(0, 1)), "always (x < 0.8)")
"""


@pytest.mark.parametrize(
    ("top", "inside", "search", "changed_file"),
    [
        ("Path('weights' + '.dat').read_text()", "", "random", "weights.dat"),
        ("import helper", "", "random", "helper.py"),
        ("import helper", "", "random", "weights.dat"),
        ("", "import helper", "random", "helper.py"),
        ("", "open('weights.dat').close()", "random", "weights.dat"),
        ("NATIVE = Path(__file__).parent / 'net.onnx'", "", "random", "net.onnx"),
        ("", "", "strategy.py:RandomSampler", "strategy.py"),
        ("", "", "strategy:RandomSampler", "helper.py"),
    ],
)
def test_resume_refuses_changed_dependency(top, inside, search, changed_file, tmp_path, monkeypatch):
    """No stored episode shows these changes."""
    monkeypatch.chdir(tmp_path)
    Path("loading.py").write_text(LOADING_SCENARIO.format(top=top, inside=inside))
    Path("helper.py").write_text("from pathlib import Path\nPath('weights' + '.dat').read_text()\n")
    Path("strategy.py").write_text("import helper\nfrom falsifier.search.sampling import RandomSampler\n")
    for name in ("weights.dat", "net.onnx"):
        Path(name).write_text("1")
    Setup("loading.py").build()  # so that the run finds its modules already imported
    for budget in (10, 20):
        assert Setup("loading.py").run(budget=budget, search=search, out="run", resume=True).episodes == budget
    Path(changed_file).write_text(Path(changed_file).read_text() + "# changed")
    with pytest.raises(InputError, match=f"the loaded file {changed_file} has changed"):
        Setup("loading.py").run(budget=30, search=search, out="run", resume=True)


def test_resume_refuses_another_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loading.py").write_text(LOADING_SCENARIO.format(top="max(Path().glob('epoch*')).read_text()", inside=""))
    Path("epoch1").write_text("1")
    Setup("loading.py").run(budget=10, search="random", out="run")
    Path("epoch2").write_text("2")
    with pytest.raises(InputError, match="it loaded epoch1, and now loads epoch2"):
        Setup("loading.py").run(budget=20, search="random", out="run", resume=True)


def test_resume_accepts_nondeterministic_system(tmp_path):
    rng = np.random.default_rng(0)

    def simulate_with_noise(scenes):
        return {"time": [0], "x": rng.random((scenes.count, 1))}

    for budget in (20, 40):
        assert (
            falsify(
                simulate_with_noise, SPACE, "x < 2", search="random", budget=budget, out=tmp_path, resume=True
            ).passed
            == budget
        )


def test_diverging_strategy_restarts_once(tmp_path, caplog):
    options = {"search": "random", "out": tmp_path, "resume": True}
    falsify(simulate_identity, SPACE, "x < 0.8", budget=50, **options)
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as db, db:
        db.execute("UPDATE batches SET allowed = 49")
    for budget in (100, 150):
        result = falsify(simulate_identity, SPACE, "x < 0.8", budget=budget, **options)
    assert caplog.text.count("strategy restarts") == 1
    assert len(np.unique(result.history().points, axis=0)) == 150 and result.min_distance >= 0.1


def test_run_without_batch_limits_resumes(tmp_path):
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as db:
        db.executescript(Path(__file__).with_name("format_1.sql").read_text())
    old = open_run(tmp_path)
    setup = Setup(Path(__file__).parents[2] / "examples/braking.py", old.plan.setup["settings"])
    new = setup.run(
        budget=80, alpha=old.plan.alpha, seed=old.plan.seed, search=old.plan.search, out=tmp_path, resume=True
    )
    assert new.episodes == len(new.history().seeds) == 80 and set(map(repr, old.counterexamples)) < set(
        map(repr, new.counterexamples)
    )


def test_concurrent_writer_is_rejected(tmp_path):
    refusals = []

    def open_second_writer(tally):
        for resume in (False, True):
            with pytest.raises(InputError, match="another process is writing") as refusal:
                falsify(simulate_identity, SPACE, "x < 0.8", out=tmp_path, resume=resume)
            refusals.append(refusal)

    assert (
        falsify(
            simulate_identity, SPACE, "x < 0.8", search="random", out=tmp_path, progress=open_second_writer
        ).episodes
        == 1000
    )
    assert len(refusals) == 2


def test_resume_reinitialises_empty_store(tmp_path):
    (tmp_path / "run.sqlite").touch()
    assert falsify(simulate_identity, SPACE, "x < 0.8", search="random", out=tmp_path, resume=True).episodes == 1000


def test_resume_preserves_invalid_store_file(tmp_path):
    (tmp_path / "run.sqlite").write_text("notes " * 100)
    with pytest.raises(InputError, match="not a run"):
        falsify(simulate_identity, SPACE, "x < 0.8", out=tmp_path, resume=True)
    assert (tmp_path / "run.sqlite").read_text() == "notes " * 100


@pytest.mark.slow
def test_cli_resume_restores_and_validates_options(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ("--seed", 4, "--set", "z=0:0.5", "--alpha", 0.2, "--spec", "margin > 0.01", "--search", "sobol")
    assert invoke_cli("run", "product.py", "--resume", "--budget", 30, *options).exit_code == 0
    forms = [("product.py",), ("runs/product-1",), (scenario, "--out", "runs/product-1", *options)]
    for budget, form in enumerate(forms, 31):
        summary = json.loads(invoke_cli("run", *form, "--resume", "--budget", budget, "--json").stdout)
        assert (summary["episodes"], summary["seed"], summary["run"]) == (budget, 4, str(tmp_path / "runs/product-1"))
    refused = invoke_cli("run", "runs/product-1", "--resume", "--set", "z=0:0.6")
    assert refused.exit_code == 2 and "the factor z was" in refused.stderr
    scenario.write_text(scenario.read_text().replace("System(0.8)", "System(0.85)"))
    refused = invoke_cli("run", "runs/product-1", "--resume")
    assert refused.exit_code == 2 and "scenario was product.py#" in refused.stderr


@pytest.mark.slow
def test_repeated_sigkill_does_not_change_result(scenario, read_run_content, start_python, wait_until, tmp_path):
    """Most SIGKILLs arrive during a batch, and the rest while the store is created or the run is restored."""
    Setup(scenario).run(budget=1700, out=tmp_path / "whole")
    code = (
        "import sys, time, falsifier.run_config, falsifier.search.default; print(flush=True);"
        "wait = lambda tally: tally.episodes > int(sys.argv[1]) and time.sleep(999);"  # for a kill that comes late
        "falsifier.Setup('product.py').run(budget=1700, out='cut', resume=True, progress=wait)"
    )
    rng, reached = np.random.default_rng(0), [0]
    for kill in range(20):
        process = start_python("-c", code, reached[-1] + 40, env={"PAUSE": "0.01"})
        process.stdout.readline()
        if kill % 4:
            wait_until(lambda: count_stored_episodes(tmp_path / "cut") > reached[-1])
        time.sleep(rng.uniform(0, 0.06 if kill % 4 else 0.3))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        reached.append(count_stored_episodes(tmp_path / "cut"))
    assert reached == sorted(reached) and len(set(reached)) >= 15 and reached[-1] < 1700
    assert start_python("-c", code, 1700).communicate()[1] == ""
    assert read_run_content(tmp_path / "cut") == read_run_content(tmp_path / "whole")


@pytest.mark.slow
def test_full_disk_is_reported_and_run_resumes(scenario, read_run_content, start_python, tmp_path):
    Setup(scenario).run(budget=5000, search="sobol", out=tmp_path / "whole")
    arguments = ("-m", "falsifier", "run", scenario, "--budget", 5000, "--search", "sobol", "--out", "cut", "--resume")
    for size_limit in (1000, 600_000, 1000):
        full = start_python(
            *arguments,
            preexec_fn=lambda size_limit=size_limit: resource.setrlimit(
                resource.RLIMIT_FSIZE, (size_limit, size_limit)
            ),
        )
        message = full.communicate()[1]
        assert full.returncode == 2 and "disk is full" in message and "Traceback" not in message
    assert 0 < count_stored_episodes(tmp_path / "cut") < 5000
    assert start_python(*arguments).wait() == 0
    assert read_run_content(tmp_path / "cut") == read_run_content(tmp_path / "whole")


@pytest.mark.slow
def test_active_run_supports_show_report_and_sigint(scenario, start_python, wait_until, tmp_path):
    directory = tmp_path / "run"
    command = start_python(
        "-m", "falsifier", "run", scenario, "--budget", 10**6, "--out", directory, env={"PAUSE": "0.1"}
    )
    wait_until(lambda: count_stored_episodes(directory) > 100)
    assert "in progress" in invoke_cli("show", directory).stdout
    assert invoke_cli("report", directory).exit_code == 0 and (directory / "report.html").exists()
    assert invoke_cli("run", directory, "--resume").exit_code == 2
    command.send_signal(signal.SIGINT)
    summary, errors = command.communicate()
    assert (
        command.returncode == 130 and "interrupted" in summary and "--resume" in summary and "Traceback" not in errors
    )
