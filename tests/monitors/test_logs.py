import json
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

from falsifier.cli.monitor import monitor_logs
from falsifier.errors import InputError
from falsifier.monitors import LogFormat, plot, read_log

EXPECTED = {"time": [0, 0.5, 1], "ego_speed": [1.5, -2, 1234.5]}


def write_and_read_log(tmp_path, text, name="log.csv", **form):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return to_lists(read_log(tmp_path / name, ["ego_speed"], LogFormat(**form)))


def to_lists(trace):
    return {name: values.tolist() for name, values in trace.items()}


@pytest.mark.parametrize(
    "text",
    [
        "time,ego_speed\n0,1.5\n0.5,-2\n1,1234.5",
        "\ufefftime,ego_speed\r\n0,1.5\r\n0.5,-2\r\n1,1234.5\r\n",
        "time\tego_speed\n0\t1.5\n0.5\t-2\n1\t1234.5\n",
        "time;ego_speed\n0;1,5\n0,5;-2\n1;1.234,5\n",
        'time,ego_speed\n0,"1,5"\n"0,5",-2\n1,"1234,5"\n',
        'time,ego_speed\n0,1.5\n0.5,\u22122\n1,"1,234.5"\n',
        "Run 7, ego_speed, by Kim\nTime;12:00\n\n T ; Ego Speed (m/s);\n0;1,5;\n;;\n\n0,5;-2;\n1;1234,5;\n\n",
        '# time, note, egoSpeed\n0, "a,\nb", 1.5\n# paused\n0.5, , -2\n1, c, 1.2345e3\n',
        "Time [ms],ego_speed\n0,1.5\n500,-2\n1000,1234.5\n",
        "time,ego_speed,rate\n[ms],m/s,1/s\n0,1.5,0\n500,-2,0\n1000,1234.5,0\n",
        "Time (days),ego_speed\n45293.4166666667,1.5\n45293.4166724537,-2\n45293.4166782407,1234.5\n",
        "timestamp_us,ego_speed,EGO_SPEED\n0,1.5,0\n500000,-2,0\n1000000,1234.5,0\n",
        "date,ego_speed\n2024-01-31 23:59:59,1.5\n2024-01-31T23:59:59.5,-2\n2024-02-01,1234.5\n",
        "stamp,ego_speed\n2024-01-31T10:00:00Z,1.5\n2024-01-31T11:00:00.5+01:00,-2\n2024-01-31T10:00:01Z,1234.5\n",
        "time;ego_speed\n12:00:00;1,5\n12:00:00,5;-2\n12:00:01;1234,5\n",
        "time ego_speed\n0 1.5\n0.5 -2\n1 1234.5\n",
        "Log of time and ego_speed\n#  time  ego_speed\n  0.0\t 1.5 \n# lap 2 begins\n  0.5   -2\n  1.0 1234.5\n",
        "Log of time and ego_speed\ntime,ego_speed\n0,1.5\n0.5,-2\n1,1234.5",
        "Date,2024-01-31,12:00:00\nRate,2\ntime,ego_speed\n0,1.5\n0.5,-2\n1,1234.5",
        "time,ego_speed\n00:59.5,1.5\n01:00.0,-2\n01:00.5,1234.5\n",
        "time;ego_speed\n00:00;1,5\n00:00,5;-2\n00:01;1234,5\n",
        "timems,ego_speed\n0,1.5\n500,-2\n1000,1234.5\n",
        "TIMESTAMPUS,ego_speed\n0,1.5\n500000,-2\n1000000,1234.5\n",
        "T,time,ego_speed\n20,0,1.5\n25,0.5,-2\n30,1,1234.5\n",
        "th,T_min,stamp,ego_speed\n1,1,0,1.5\n2,2,0.5,-2\n3,3,1,1234.5\n",
        "date,time,ego_speed\n2024-01-31,12:00:00,1.5\n2024-01-31,12:00:00.5,-2\n2024-01-31,12:00:01,1234.5\n",
        "id,time,ego_speed,note\n#1,0,1.5,a\n#2,0.5,-2\n#3,1,1234.5,a\n",
    ],
)
def test_read_log_accepts_text_dialects(tmp_path, text):
    assert write_and_read_log(tmp_path, text) == EXPECTED


def test_read_log_accepts_non_csv_formats(tmp_path):
    lines = '{"t": 0, "ego": {"speed": 1.5}}\n\n{"t": 0.5, "ego": {"speed": -2}}\n{"ego": {"speed": "1234.5"}, "t": 1}'
    assert write_and_read_log(tmp_path, lines, "log.jsonl") == EXPECTED
    np.savez(tmp_path / "log.npz", **EXPECTED, frames=np.zeros((3, 2, 2)))
    dates = pd.Timestamp("2024-01-31", tz="UTC") + pd.to_timedelta(EXPECTED["time"], unit="s")
    pd.DataFrame({**EXPECTED, "time": dates}).set_index("time").to_parquet(tmp_path / "log.parquet")
    for name in ("log.npz", "log.parquet"):
        assert to_lists(read_log(tmp_path / name, ["ego_speed"])) == EXPECTED


def test_log_format_resolves_ambiguity(tmp_path):
    text = "Uhr °;ego_speed\n1.000;1.234\n".encode("cp1252")
    form = {"time": "Uhr", "time_unit": "ms", "encoding": "cp1252"}
    assert write_and_read_log(tmp_path, text, decimal=",", **form) == {"time": [1], "ego_speed": [1234]}
    assert write_and_read_log(tmp_path, text, decimal=".", **form) == {"time": [0.001], "ego_speed": [1.234]}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "\n\n", "empty"),
        ("a.csv", "time,ego_speed\n", "empty"),
        ("a.csv", "time,ego_sped\n0,1", "Did you mean 'ego_sped'"),
        ("a.csv", "step,ego_speed\n0,1", "no time column among 'step', 'ego_speed'"),
        ("a.csv", "time,ego_speed,ego_speed\n0,1,2", "Several columns"),
        ("a.csv", "time,ego_speed\n0,1\n2,1\n\n1,1", "Line 5, column 'time': '1' follows '2', so time runs backwards"),
        ("a.csv", "time,ego_speed\n0,1\n0,1", "stands still"),
        ("a.csv", "time,ego_speed\n0,1\n,1", "Line 3, column 'time': '' is not a time"),
        ("a.csv", "time,ego_speed\n0,fast", "Line 2, column 'ego_speed': 'fast' is not a number"),
        ("a.csv", "time,ego_speed\n0,1,5", "Line 2 has 3 cells"),
        ("a.csv", "time,ego_speed\n0,1\n1", "Line 3 has only 1"),
        ("a.csv", 'time,ego_speed,note\n0,1,"open\n1,-5,b\n', "not valid CSV"),
        ("a.csv", "time;ego_speed\n0;1,234", "'1,234' could have decimals or thousands"),
        ("a.csv", "time;ego_speed\n0;950\n0,5;1,100", "'1,100' could have decimals or thousands"),
        ("a.csv", "time;ego_speed\n0;1,5\n1;2.5", "'2.5' is not a number with ','"),
        ("a.csv", "time,ego_speed\n1700000000000,1", "--time-unit"),
        ("a.csv", "time,ego_speed\n45293.4166666667,1\n45293.4166782407,1", "--time-unit days"),
        ("a.csv", "time (frames),ego_speed\n1,1", "--time-unit"),
        ("a.csv", "time,ego_speed\n01/02/2024 10:00,1", "not an ISO date"),
        ("a.csv", "time,ego_speed\n2024-01-02T10:00:00Z,1\n2024-01-02T10:00:01,1", "time zone"),
        ("a.csv", "time,ego_speed\n0,1".encode("utf-16"), "--encoding"),
        ("a.jsonl", '{"time": 0, "ego_speed": 1}\n{"time"', "Line 2 is not a JSON object"),
        ("a.csv", "time,ego_speed\n0,1\ntime,ego_speed,gap\n1,9,9", "Line 2 looks like a sample, but is above"),
        ("a.csv", "id;time;ego_speed\na;0;1\ntime,ego_speed,gap,id\n1,9,9,b", "Line 2 looks like a sample"),
        ("a.csv", "time,gap\n0,1\ntime,gap,ego_speed\n1,9,9", "Line 2 looks like a sample"),
        ("a.csv", "a,0,1\nid,time,ego_speed\nb,1,9", "Line 1 looks like a sample"),
        ("a.csv", "time ego_speed\n0 1\ntime ego_speed\n1 9", "Line 2 looks like a sample"),
        ("a.csv", "time,ego_speed\n0,1\ntime,ego_speed\n1,9", "Line 3, column 'time': 'time' is not a number"),
        ("a.csv", "id,time,ego_speed\n#1,0,1\n#2\n#3,2,1", "Line 3 has only 1"),
        ("a.csv", 'time,ego_speed,note\n0,9,"\n1,1,"\n2,9,', "Line 3 looks like a sample, but is inside a quote"),
        ("a.csv", "time,ego_speed\n,yes\n1,9", "Line 2, column 'time': '' is not a time"),
        ("a.csv", "time,ego_speed\nERR,ERR\n12:00:00,9", "The row under the header has 'ERR'"),
        ("a.csv", "id,time,ego_speed\na,1,1\nb,2,1\nTotal,3,2", "Line 4 is labelled 'Total'"),
        ("a.csv", "time gap ego_speed note\n0 1 2 a\n1 2 3", "no cell may be empty or hold a space"),
        ("a.csv", "timestamp,T,ego_speed\n0,20,1", "Several columns could be the time: 'timestamp', 'T'"),
        ("a.csv", "elapsed,stamp,ego_speed\n0,20,1", "Several columns could be the time"),
        ("a.csv", "time (s),ego_speed\nms,m/s\n0,1", "the log states 'ms' and 's'"),
        ("a.csv", "time,ego_speed\n12:00,1\n12:01,1", "could be hours and minutes, or minutes and seconds"),
        ("a.csv", "time,ego_speed\n59:59.9,1\n00:00.0,1", "runs backwards"),
        ("a.csv", "time,ego_speed\n1:00:00 PM,1", "not a 24-hour time"),
        ("a.csv", "date,time,ego_speed\n2024-01-30,12:00:00,1\n2024-01-31,12:00:01,1", "is a new date"),
        ("a.jsonl", '{"time": 0, "ego.speed": 1, "ego": {"speed": 9}}', "2 values for the key 'ego.speed'"),
        ("a.jsonl", "[" * 100_000, "Line 1 is not a JSON object"),
        ("a.npz", "text", "Could not read"),
        ("a.parquet", "text", "Could not read"),
        ("a.xlsx", "text", "not .xlsx"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_invalid_log_raises_input_error(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=f"{name}: .*{re.escape(cause)}"):
        write_and_read_log(tmp_path, text, name)


@pytest.fixture
def run_monitor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.csv").write_text("time,gap,hit\n0,5,false\n1,3,FALSE\n")
    (tmp_path / "[bad].csv").write_text("time,gap,hit\n0,5,false\n1,1.5,true\n")
    (tmp_path / "holed.csv").write_text("time,gap\n0,5\n1,\n")
    (tmp_path / "rules.stl").write_text("rule safe: always not hit\nrule roomy: always gap > 2\n")
    app = typer.Typer()
    app.command()(monitor_logs)
    return lambda *arguments: CliRunner().invoke(app, arguments)


@pytest.mark.parametrize(
    ("arguments", "status", "outcome", "robustness"),
    [
        (["always gap > 2", "good.csv"], 0, "passed", 1),
        (["always gap > 2", "good.csv", "[bad].csv"], 1, "failed", -0.5),
        (["always[0:5] gap > 2", "good.csv"], 1, "inconclusive", 1),
        (["rules.stl", "[bad].csv"], 1, "failed", "-inf"),
    ],
)
def test_command_returns_json_and_exit_status(run_monitor, arguments, status, outcome, robustness):
    result = run_monitor(*arguments, "--json")
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["outcome"], printed["robustness"]) == (status, outcome, robustness)


def test_command_explains_each_rule_and_plots(run_monitor, tmp_path):
    lines = run_monitor("rules.stl", "good.csv", "[bad].csv", "--plot", "why.svg").stdout.splitlines()
    assert lines[-1] == "[bad].csv: roomy: Failed with robustness -0.5: 'gap > 2' is false at 1 s (gap = 1.5)."
    assert len(lines) == 4
    assert "<svg" in (tmp_path / "why.svg").read_text()


def test_empty_cell_is_reported_as_error(run_monitor):
    error = run_monitor("always gap > 2", "holed.csv").exception
    assert isinstance(error, InputError)
    assert str(error) == "holed.csv: Signal 'gap' is NaN at time 1 s."


def test_memory_error_during_check_raises_input_error(run_monitor, monkeypatch):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr("falsifier.monitors.explain._ExplanationBuilder", raise_memory_error)
    error = run_monitor("always gap > 2", "good.csv").exception
    assert isinstance(error, InputError)
    assert str(error) == "good.csv: There is not enough memory to check it. Split it."


def test_command_names_predicates_read_once(run_monitor):
    result = run_monitor("(always gap > 9) implies gap > 7", "good.csv", "--json")
    (rule,) = json.loads(result.stdout)["logs"][0]["rules"]
    assert (result.exit_code, rule["read_once"]) == (0, ["gap > 7"])
    assert rule["explanation"].endswith("Read only once, and not at every sample: 'gap > 7'.")


def test_column_used_as_signal_is_not_the_time(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("T,timestamp\n20,0\n25,1\n")
    assert to_lists(read_log(path, ["T"])) == {"time": [0, 1], "T": [20, 25]}
    with pytest.raises(InputError, match="Several columns could be the time"):
        read_log(path, ["timestamp"])


def test_unit_in_name_of_chosen_time_column_is_read_or_refused(tmp_path):
    assert write_and_read_log(tmp_path, "ms_since_boot,ego_speed\n500,1", time="ms_since_boot")["time"] == [0.5]
    with pytest.raises(InputError, match="--time-unit"):
        write_and_read_log(tmp_path, "clockms,ego_speed\n500,1", time="clockms")


def test_unused_columns_are_not_validated(tmp_path):
    np.savez(tmp_path / "log.npz", **EXPECTED, settings={"car": "ours"})
    ego = [{"speed": entry, "pose": [0, 1]} for entry in EXPECTED["ego_speed"]]
    pd.DataFrame({"time": EXPECTED["time"], "ego": ego, "boxes": [[1], [], [2, 3]]}).to_parquet(tmp_path / "log.pq")
    for name in ("log.npz", "log.pq"):
        assert to_lists(read_log(tmp_path / name, ["ego_speed"])) == EXPECTED
    with pytest.raises(InputError, match="one value for each sample"):
        read_log(tmp_path / "log.pq", ["boxes"])


def test_json_numbers_ignore_decimal_mark_of_strings(tmp_path):
    lines = '{"t": 0, "ego_speed": "1,5"}\n{"t": 1, "ego_speed": 1.234}'
    assert write_and_read_log(tmp_path, lines, "log.jsonl")["ego_speed"] == [1.5, 1.234]


def test_long_log_keeps_line_numbers_in_bounded_memory(tmp_path):
    dates = pd.date_range("2024-01-31", periods=6000, freq="500ms").strftime("%Y-%m-%d %H:%M:%S.%f")
    rows = [f"{date};{index},5" + ";unused" * 100 for index, date in enumerate(dates)]
    text = "\n".join(["time;ego_speed" + ";other" * 100, "", *rows])
    (tmp_path / "long.csv").write_text(text)
    tracemalloc.start()
    trace = read_log(tmp_path / "long.csv", ["ego_speed"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(trace["time"], np.arange(6000) / 2)
    assert np.array_equal(trace["ego_speed"], np.arange(6000) + 0.5)
    assert peak < 20e6  # every cell as a Python string would take 35 MB
    with pytest.raises(InputError, match="Line 5003, column 'ego_speed': 'x'"):
        write_and_read_log(tmp_path, text.replace(";5000,5", ";x"))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "npz"])
@pytest.mark.parametrize(("limit", "most"), [("ROWS", 500), ("COLUMNS", 2), ("CELLS", 1500), ("BYTES", 4000)])
def test_oversized_log_is_rejected(tmp_path, monkeypatch, kind, limit, most):
    frame, path = pd.DataFrame({"time": np.arange(1000.0), "gap": 0.0, "other": 0.0}), tmp_path / f"log.{kind}"
    {
        "csv": frame.to_csv,
        "jsonl": lambda path: frame.to_json(path, orient="records", lines=True),
        "parquet": frame.to_parquet,
        "npz": lambda path: np.savez_compressed(path, **frame),
    }[kind](path)
    assert len(read_log(path, ["gap"])["gap"]) == 1000
    monkeypatch.setattr(f"falsifier.monitors.limits.MAX_{limit}", most)
    with pytest.raises(InputError, match=f"limit of {most:,} {limit.lower()}"):
        read_log(path, ["gap"])


def test_downsampled_plot_preserves_brief_violation():
    gap = np.where(np.arange(100_000) == 54_321, -1.0, 3.0)
    line = plot("always gap > 2", {"time": np.arange(100_000), "gap": gap}).axes[0].lines[0]
    assert len(line.get_xdata()) < 5000 and line.get_xdata()[line.get_ydata().argmin()] == 54_321
