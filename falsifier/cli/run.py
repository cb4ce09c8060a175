"""`falsifier run`: searches a scenario."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from falsifier.cli import options
from falsifier.cli.output_directories import create_output_directory

if TYPE_CHECKING:
    from falsifier.analysis.results import Analysis
    from falsifier.runs import Counterexample, Result, RunStatistics

INTERRUPTED = 130  # the shell's status for Ctrl-C
IDLE_HINT_SECONDS = 30


@options.add_rig_options
def run_scenario(
    scenario: options.Scenario,
    budget: Annotated[int | None, Option(metavar="N", help="Stop after N episodes. With no other limit, 1000.")] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Stop after M minutes.")] = None,
    stop_at: Annotated[int | None, Option(metavar="N", min=1, help="Stop at N counterexamples.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The same seed gives the same result. 0 by default.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder; by default a new one in ./runs.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, or in the folder given as SCENARIO.")
    ] = False,
    search: Annotated[
        str | None, Option(metavar="NAME", help="Another strategy, such as random, sobol or file.py:name.")
    ] = None,
    blame: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The failures to seek: perception, sensor, controller, unavoidable, or any avoidable one. "
            "By default perception, or any with --controller or --detector truth.",
        ),
    ] = None,
    alpha: Annotated[float | None, Option(metavar="A", help="The least distance between counterexamples; 0.1.")] = None,
    spec: options.Spec = None,
    settings: options.Set = None,
    *,
    rig: options.RigParts,
    workers: options.Workers = None,
    ray: options.Ray = None,
    timeout: options.Timeout = None,
    fail_on_violation: Annotated[
        bool, Option("--fail-on-violation", help="Exit with 0 only if every episode got a verdict and passed.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Search a scenario for counterexamples."""
    from falsifier.cli.output import print_json, reserve_stdout, show_progress
    from falsifier.cli.summary import print_summary
    from falsifier.loop.system_config import Rig
    from falsifier.run_config import Setup
    from falsifier.runs import Evaluator
    from falsifier.runs.gate import evaluate_gate
    from falsifier.runs.run import DEFAULT_BUDGET, build_metadata, execute_run
    from falsifier.runs.writer import read_metadata

    setup = Setup(scenario, options.parse_key_value_options("--set", settings), spec, Rig(**rig))
    is_run_path = resume and out is None and os.path.isdir(scenario) and read_metadata(scenario)
    out = Path(scenario) if is_run_path else _find_latest_run(scenario) if resume and out is None else out
    with reserve_stdout(as_json), create_output_directory(out, "runs", scenario) as directory:
        if stored := resume and read_metadata(directory):  # omitted options default to the stored values
            if stored.setup or is_run_path:
                known = stored.setup if is_run_path else {**(stored.setup or {}), "scenario": None}
                before = Setup.from_description(known, settings=setup.settings, spec=spec, **rig)
                setup = before if is_run_path else replace(before, scenario=scenario)
            seed, alpha = stored.seed if seed is None else seed, stored.alpha if alpha is None else alpha
            search, timeout = search or stored.search, stored.timeout if timeout is None else timeout
            blame = stored.blame if blame is None else blame
        if budget is None and minutes is None and stop_at is None:
            budget, minutes, stop_at = stored.limits if stored else (DEFAULT_BUDGET, None, None)
        with ExitStack() as stack:
            with show_progress("Loading"):
                subject = stack.enter_context(setup.spread(workers=workers, ray=ray, timeout=timeout, episodes=budget))
            alpha = 0.1 if alpha is None else alpha
            plan = setup.attach_to_metadata(
                build_metadata(subject, budget, minutes, stop_at, alpha, seed or 0, search, timeout, blame)
            )
            with show_progress("Searching") as advance:

                def report_progress(stats: RunStatistics) -> None:
                    limits = ((stats.episodes, budget), (stats.seconds / 60, minutes), (stats.found, stop_at))
                    fraction = max(done / limit for done, limit in limits if limit)
                    advance(fraction, f"{stats.episodes:,} episodes, {stats.found:,} found")

                with _report_idle_cores(workers is None and ray is None and type(subject) is Evaluator):
                    result = execute_run(subject, plan, search, directory, resume, report_progress)
            analysis = _analyse_result(result)
        pictures, report, interrupted = _write_outputs(result, analysis, directory) if analysis else ([], None, True)
    if as_json:
        print_json(
            result.describe() | (analysis.describe() if analysis else {}) | {"pictures": pictures, "report": report}
        )
    else:
        print_summary(result, analysis, directory)
        if pictures:
            typer.echo(f"Pictures: {', '.join(pictures)}")
        if report:
            typer.echo(f"Report: {report}")
    if interrupted:
        raise typer.Exit(INTERRUPTED)
    verdict = evaluate_gate(
        passed=result.passed, failed=result.failed, inconclusive=result.inconclusive, errors=result.errors
    )
    if fail_on_violation and not verdict.ok:
        typer.echo(verdict.message, err=True)
        raise typer.Exit(verdict.exit_status)


@contextmanager
def _report_idle_cores(enabled: bool) -> Iterator[None]:
    """Suggest --workers after a long single-core run, since user code is not replicated by default."""
    started, busy = time.monotonic(), time.process_time()
    yield
    seconds = time.monotonic() - started
    if enabled and seconds > IDLE_HINT_SECONDS and time.process_time() - busy < 1.1 * seconds:
        from falsifier.runs.host_resources import count_cores

        if count_cores() > 1:
            typer.echo(
                f"If copies of this system can run side by side, --workers {count_cores()} may be faster.", err=True
            )


def _analyse_result(result: Result) -> Analysis | None:
    """Return the analysis, or None if the run or the analysis was interrupted."""
    from falsifier.cli.output import show_progress

    if result.stopped != "interrupted":
        with suppress(KeyboardInterrupt), show_progress("Analysing"):
            from falsifier.analysis.modes import analyse

            return analyse(result)
    return None


def _write_outputs(result: Result, analysis: Analysis, directory: Path) -> tuple[list[str], str | None, bool]:
    """Write the images and the report. Return the paths written, and whether Ctrl-C interrupted the writing."""
    from falsifier.cli.output import show_progress

    pictures, report = [], None
    try:
        with show_progress("Drawing"):
            from falsifier.report.html_report import write_report

            with _report_errors("No episodes were recorded"):
                pictures = _capture_images(result, analysis, directory)
            with _report_errors("No report was written"):
                report = str(write_report(replace(result, subject=None), directory))
    except KeyboardInterrupt:
        return pictures, None, True
    return pictures, report, False


@contextmanager
def _report_errors(message: str) -> Iterator[None]:
    """Print an exception instead of raising it, so that the summary of the stored run is still shown."""
    try:
        yield
    except Exception as error:
        typer.echo(f"{message}: {type(error).__name__}: {error}", err=True)


def _capture_images(result: Result, analysis: Analysis, directory: Path) -> list[str]:
    """Record episodes once, for both the report and the images. Return the image paths."""
    from falsifier.loop.closed_loop import ClosedLoop
    from falsifier.report.capture import capture_clips
    from falsifier.report.images import write_recording_images

    clips, recording = capture_clips(result, analysis)
    by_id, system = {each.id: each for each in result.counterexamples}, result.subject and result.subject.system
    if not (by_id and recording and isinstance(system, ClosedLoop)):
        return []
    shown = [by_id[clip.id] for clip in clips]
    key_frames = [(each.diagnosis or {}).get("key_frame") for each in shown]
    return list(
        map(str, write_recording_images(system, recording, list(map(_format_caption, shown)), directory, key_frames))
    )


def _format_caption(failure: Counterexample) -> str:
    blame = f", blame {failure.blame}" if failure.blame else ""
    diagnosis = failure.diagnosis["text"] if failure.diagnosis else ""
    return f"{failure.id}: robustness {failure.robustness:.3g}{blame}. {diagnosis}"


def _find_latest_run(scenario: str) -> Path | None:
    """Return the last directory that `create_output_directory` created for `scenario`, or None."""
    named = (each.name.rpartition("-") for each in Path("runs").glob("*-*"))
    numbers = [int(number) for stem, _, number in named if stem == Path(scenario).stem and number.isdecimal()]
    return Path("runs", f"{Path(scenario).stem}-{max(numbers)}") if numbers else None
