import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from falsifier import Choice, InputError, Real, Space, falsify, open_run, write_report
from falsifier.cli import app
from falsifier.report.clips import load_clips

INJECTION_TEXT = '</script><img src=x onerror=alert(1)> "$^$" 霧'
SPACE = Space(**{"fog": Real(0, 1), INJECTION_TEXT: Choice(INJECTION_TEXT, "=1+1")})
# The first format of the recordings, which every later release must read.
CLIPS_1 = """{"format": 1, "clips": [{"id": 1, "outcome": "failed", "explanation": "As first stored.", "decided": 1.0,
"time": [0, 1], "signals": {"gap": ["inf", -1]}, "film": null}]}"""


def simulate_scenes(scenes):
    time = np.linspace(0, 1, 2001)
    return {"time": time, "gap": 0.7 - scenes["fog"][:, None] * (np.arange(2001) == 777)}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def open_page(browser):
    page, errors = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert errors == []


@pytest.fixture
def result(tmp_path):
    return falsify(simulate_scenes, SPACE, "always (gap > 0)", budget=64, search="sobol", out=tmp_path / "run")


def test_table_filters_sorts_and_escapes_names(result, open_page):
    page, frame = open_page(write_report(result)), result.to_frame()
    assert page.locator("img").count() == 0
    assert INJECTION_TEXT in page.locator("#episodes thead").text_content()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.select_option("#among", "all")
    page.fill("#filter", "fog > 0.25 passed")
    expect(page.locator("#count")).to_contain_text(f"of {((frame.fog > 0.25) & (frame.fog < 0.7)).sum()}")
    page.get_by_role("button", name="robustness").click()
    nearest = frame[frame.outcome == "passed"].sort_values("robustness").id.iloc[0]
    expect(page.locator("#episodes td").first).to_have_text(str(nearest))
    for clip in load_clips(result.folder):  # thinned, but not of its one violating sample
        assert len(clip.time) < 400 and min(clip.signals["gap"]) < 0 and clip.decided == pytest.approx(777 / 2000)


def test_clips_play_after_scenario_file_is_deleted(tmp_path, open_page):
    code = tmp_path / "late.py"
    code.write_text("def control(seen):\n    return {'acceleration': 0.0}\n")
    arguments = ["run", "stopped-car", "--budget", "3", "--detector", "truth", "--controller", f"{code}:control"]
    done = CliRunner().invoke(app, [*arguments, "--out", str(tmp_path / "run")], catch_exceptions=False)
    assert "Report:" in done.stdout and "sheet.png" in done.stdout, done.output
    code.unlink()
    page = open_page(write_report(tmp_path / "run"))
    camera, slider = page.get_by_label("The camera's view").first, page.get_by_label("Time").first
    slider.fill("0")
    first = camera.evaluate("canvas => canvas.toDataURL()")
    page.get_by_role("button", name="Play").first.click()
    page.wait_for_function("() => document.querySelector('[type=range]').value > 2")
    assert camera.evaluate("canvas => canvas.toDataURL()") != first
    expect(page.locator(".player .command").first).to_contain_text("falsifier replay")


def test_report_without_failures_shows_minimum_robustness(open_page, tmp_path):
    result = falsify(simulate_scenes, SPACE, "always (gap > -1)", budget=32, search="sobol")
    page = open_page(write_report(result, tmp_path / "safe.html"))
    expect(page.locator("h1")).to_have_text("No failure was found")
    expect(page.locator(".tiles")).to_contain_text(f"Robustness {1.7 - result.to_frame().fog.max():.3g}")
    expect(page.locator(".player button[aria-pressed]")).to_have_count(3)


def test_report_does_not_modify_run_in_progress(tmp_path):
    def write_interim_report(statistics):
        assert "in progress" in write_report(tmp_path).read_text()
        assert load_clips(tmp_path) is None

    falsify(
        simulate_scenes,
        SPACE,
        "always (gap > 0)",
        budget=4,
        search="sobol",
        out=tmp_path,
        progress=write_interim_report,
    )
    assert open_run(tmp_path).episodes == 4 and (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("stored", "message"), [(CLIPS_1, None), (CLIPS_1.replace('t": 1', 't": 2'), "newer"), (CLIPS_1[:60], "damaged")]
)
def test_clip_format_is_validated(result, stored, message):
    with closing(sqlite3.connect(result.folder / "run.sqlite")) as db, db:
        db.execute("INSERT INTO documents VALUES ('clips', ?)", (stored,))
    if message:
        with pytest.raises(InputError, match=message):
            write_report(result.folder)
    else:
        assert "As first stored." in write_report(result.folder).read_text()


def test_write_report_overwrites_only_reports(result):
    (result.folder / "report.html").write_text("mine")
    with pytest.raises(InputError, match="not a report"):
        write_report(result)
    assert (result.folder / "report.html").read_text() == "mine"
