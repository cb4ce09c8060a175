"""The report of a run, as one self-contained HTML file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from falsifier.analysis.formatting import append_unit, format_command, format_count, format_value
from falsifier.analysis.results import Analysis
from falsifier.analysis.selection import load_or_compute_analysis
from falsifier.errors import InputError
from falsifier.files import check_replaceable, write_atomically
from falsifier.report import summary_text
from falsifier.report.clips import Clip, load_clips
from falsifier.report.plots import build_plots
from falsifier.report.templates import read_asset, render_template
from falsifier.runs import History, Outcome, Result, open_run, strict_json
from falsifier.runs.store import DirectoryPath
from falsifier.space import Choice, Real, Space

MAX_TABLE_CELLS = 600_000  # in the table, which bounds the size of the page
MAX_LISTED_OPTIONS = 40  # that are listed of a choice
_GENERATOR_TAG = b'<meta name="generator" content="falsifier">'


def write_report(run: DirectoryPath | Result, out: DirectoryPath | None = None) -> Path:
    """Write the HTML report of a run. An existing file is replaced only if it is a report.

    Args:
        run: A run directory, which is only read, or a result. A result that has a system and no clips records them.
        out: The output file or directory; by default `report.html` in the run directory.

    Returns:
        The path of the report.

    Raises:
        InputError: The run cannot be read, `out` is None for a run that is not stored, or `out` is another file.
    """
    result = run if isinstance(run, Result) else open_run(run)
    if out is None and result.folder is None:
        raise InputError("`out` is required for a run with no directory, as in write_report(result, 'report.html').")
    path = Path(out or result.folder or "").expanduser()
    path = path / "report.html" if path.is_dir() else path
    check_replaceable(path, "a report", _GENERATOR_TAG)
    analysis, clips = load_or_compute_analysis(result), load_clips(result.folder) if result.folder else None
    if clips is None and result.subject:
        from falsifier.report.capture import capture_clips

        clips, _ = capture_clips(result, analysis)
    write_atomically(path, render_page(result, analysis, clips or ()).encode(errors="replace"))
    return path


def render_page(result: Result, analysis: Analysis, clips: Sequence[Clip]) -> str:
    history, plan = result.history(), result.plan
    setup, episodes, directory = plan.setup or {}, history.episodes, result.folder
    if directory and directory.is_relative_to(Path.cwd()):
        directory = directory.relative_to(Path.cwd())
    modes = {member: number for number, mode in enumerate(analysis.modes, 1) for member in mode.members}
    failures, typical = {c.id: c for c in result.counterexamples}, {mode.representative for mode in analysis.modes}
    groups: dict[int, list[int]] = {}
    for clip in sorted(clips, key=lambda clip: clip.id not in typical):
        groups.setdefault(modes.get(clip.id, 0), []).append(clip.id)
    table = _build_episode_table(result, analysis, history, modes, [clip.id for clip in clips])
    data = {
        "clips": {c.id: vars(c) | {"diagnosis": c.id in failures and failures[c.id].diagnosis} for c in clips},
        "table": table,
        "replay": format_command("replay", directory) if directory and setup else None,
    }
    return render_template(
        "falsifier.report",
        "report.html",
        title=setup["scenario"] if isinstance(setup.get("scenario"), str) else directory.name if directory else "Run",
        result=result,
        analysis=analysis,
        sentences=summary_text,
        counted=format_count,
        command=format_command,
        folder=directory,
        rig=_format_system_config(setup),
        blames=summary_text.count_blames(result),
        nearest=episodes.leading_robustness[episodes.passed].min() if episodes.passed.any() else None,
        groups=groups,
        factors=_build_factor_rows(plan.space, history),
        plots=build_plots(result, analysis, history),
        listed=len(table["rows"]),
        data=json.loads(strict_json.to_json(data)),
        script="".join(read_asset("falsifier.report", name) for name in ("player.js", "table.js")),
    )


def _format_system_config(setup: Any) -> list[str]:
    parts = {part: value for part, value in setup.get("rig", {}).items() if value and part != "device"}
    return [
        f"{part.replace('_', ' ')} "
        + (", ".join(f"{k}={v}" for k, v in value.items()) if type(value) is dict else value)
        for part, value in parts.items()
    ]


def _build_factor_rows(space: Space, history: History) -> list[tuple[str, str, str]]:
    """Return each factor's name, its range, and the range that the episodes with a verdict covered."""
    decided, slices, rows = history.episodes.passed | history.episodes.failed, space.coordinates, []
    for name, factor in space.factors.items():
        if name in space.fixed:
            rows.append((name, append_unit(f"fixed at {space.fixed[name]}", factor.unit), ""))
            continue
        values = factor.decode(history.points[decided, slices[name]])
        if isinstance(factor, Real):
            ends = (values.min().item(), values.max().item()) if len(values) else ()
            covered = " to ".join(format_value(factor, value, 100) for value in ends) or "none"
            rows.append((name, append_unit(f"{factor.low:g} to {factor.high:g}", factor.unit), covered))
        elif isinstance(factor, Choice):
            listed = ", ".join(map(str, factor.options[:MAX_LISTED_OPTIONS])) + (
                ", ..." if factor.options[MAX_LISTED_OPTIONS:] else ""
            )
            rows.append((name, listed, f"{len(set(factor.to_json_values(values)))} of {len(factor.options)}"))
        else:
            rows.append((name, "any colour", format_count(len(set(factor.to_json_values(values))), "colour")))
    return rows


def _build_episode_table(
    result: Result, analysis: Analysis, history: History, modes: dict[int, int], clips: list[int]
) -> Any:
    """Tabulate the counterexamples, then the other episodes by ascending robustness, up to `MAX_TABLE_CELLS` cells."""
    space, episodes = result.plan.space, history.episodes
    names, failure_ids = (
        summary_text.sort_by_importance(list(space.free), analysis),
        [each.id for each in result.counterexamples],
    )
    others = np.argsort(episodes.leading_robustness, kind="stable") + 1
    ids = list(dict.fromkeys([*failure_ids, *clips, *others.tolist()]))
    ids = [each for each in ids if each <= len(others)][: MAX_TABLE_CELLS // (len(names) + 6)]
    rows = np.array(ids, int) - 1
    part, scenes = episodes.take_rows(rows), space.decode(history.points[rows])
    columns: list[tuple[str, list[Any]]] = [
        ("id", ids),
        ("outcome", [Outcome(each).name for each in part.outcome]),
        ("robustness", [float(f"{each:.4g}") for each in part.leading_robustness]),
        ("blame", part.blame.tolist()),
        ("mode", [modes.get(each) for each in ids]),
    ]
    if len(rules := result.plan.rules) > 1:
        columns.append(("breaks", [rules[row.argmax()] if row.any() else None for row in part.broken]))
    units = [""] * len(columns) + [space.factors[name].unit for name in names]
    for name in names:
        factor = space.factors[name]
        values = factor.to_json_values(scenes[name])
        columns.append(
            (name, [float(format_value(factor, each)) for each in values] if isinstance(factor, Real) else values)
        )
    return {
        "columns": [name for name, _ in columns],
        "units": units,
        "rows": list(zip(*(values for _, values in columns), strict=True)),
        "found": len(failure_ids),
    }
