import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from falsifier import Analysis, Choice, Colour, InputError, Real, Setup, Space, falsify, open_run
from falsifier.runs.store import FILE, read_episode

SPACE = Space(x=Real(0, 1), name=Choice("it's", '"; --', "雾"), paint=Colour())


def simulate_batch(scenes):
    x = scenes["x"]
    return {"time": [0], "y": np.select([x < 0.1, x < 0.2, x > 0.9], [np.nan, np.inf, -np.inf], 0.7 - x)[:, None]}


def run_search(out, **options):
    return falsify(
        simulate_batch, SPACE, {"a": "y > 0", "b": "y > 0.1"}, budget=150, search="random", out=out, **options
    )


def execute_sql(directory, script):
    with closing(sqlite3.connect(directory / FILE)) as db:
        db.executescript(script)


def test_stored_run_equals_in_memory_run(tmp_path):
    directory = tmp_path / "a run? #1 100%"
    run_search(directory)
    stored, in_memory = open_run(directory), run_search(None)
    assert replace(stored, seconds=0, folder=None) == replace(in_memory, seconds=0)
    assert stored.counterexamples[0].robustness == -np.inf and stored.errors > 0
    assert np.array_equal(stored.history().points, in_memory.history().points)
    for name, values in vars(stored.history().episodes).items():
        np.testing.assert_array_equal(values, getattr(in_memory.history().episodes, name))
    assert [each.name for each in directory.iterdir()] == [FILE]


def test_run_without_out_writes_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_search(None).folder is None and not list(tmp_path.iterdir())


def test_active_run_is_readable(tmp_path):
    seen = []
    run_search(tmp_path, progress=lambda tally: seen.append((tally, open_run(tmp_path))))
    assert seen
    for tally, opened in seen:
        assert (opened.episodes, len(opened.counterexamples), opened.stopped) == (tally.episodes, tally.found, None)


def test_store_is_unchanged_by_rerun_or_read(tmp_path):
    run_search(tmp_path)
    before = (tmp_path / FILE).read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        run_search(tmp_path)
    open_run(tmp_path).history()
    assert (tmp_path / FILE).read_bytes() == before


@pytest.mark.parametrize("length", [0, 50, 5000, -5000, -100])
def test_truncated_store_raises_and_is_unchanged(length, tmp_path):
    run_search(tmp_path)
    truncated = (tmp_path / FILE).read_bytes()[:length]
    (tmp_path / FILE).write_bytes(truncated)
    with pytest.raises(InputError, match="truncated"):
        open_run(tmp_path)
    assert (tmp_path / FILE).read_bytes() == truncated


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("PRAGMA user_version = 2", "format 2, newer"),
        ("DROP TABLE replays", "damaged"),
        ("DELETE FROM episodes", "damaged"),
        ("UPDATE documents SET json = '[' WHERE name = 'plan'", "damaged"),
        ("UPDATE documents SET json = json_set(json, '$.failed', 'many') WHERE name = 'tally'", "damaged"),
        ("UPDATE episodes SET scene = '{}'", "damaged"),
    ],
)
def test_newer_or_corrupt_store_raises_input_error(script, message, tmp_path):
    run_search(tmp_path)
    execute_sql(tmp_path, script)
    with pytest.raises(InputError, match=message):
        open_run(tmp_path)


def test_unknown_tables_and_keys_are_ignored(tmp_path):
    result = run_search(tmp_path)
    execute_sql(
        tmp_path,
        "ALTER TABLE episodes ADD worker; CREATE TABLE traces (x);"
        "UPDATE documents SET json = json_set(json, '$.new', 1)",
    )
    assert open_run(tmp_path) == result


def test_format_1_still_opens(tmp_path):
    """format_1.sql is a dump of a run from the first release. It is never to be regenerated."""
    execute_sql(tmp_path, Path(__file__).with_name("format_1.sql").read_text())
    result, analysis = open_run(tmp_path), Analysis.stored(tmp_path)
    assert (result.episodes, result.stopped, result.plan.spec) == (40, "budget", "always (gap > 1)")
    assert result.history().episodes.failed.sum() == result.failed > len(result.counterexamples) > 0
    worst = result.counterexamples[0]
    assert read_episode(tmp_path, worst.id).scene == worst.scene and worst.robustness < 0
    decoded = result.plan.space.decode(result.history().points).take([worst.id - 1])
    assert result.plan.space.plain(decoded) == [worst.scene]
    assert worst.id in analysis.modes[0].members and "fog" in analysis.modes[0].rule.factors
    assert Setup.from_result(result).settings == {"speed": "20:25", "road": "wet"}
