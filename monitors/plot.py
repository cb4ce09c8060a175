"""A figure of one episode: its signals, and the robustness of each sub-formula."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from falsifier.errors import InputError
from falsifier.monitors.downsampling import select_extreme_indices
from falsifier.monitors.evaluate import Mode, evaluate_all_nodes
from falsifier.monitors.explain import explain_episode
from falsifier.monitors.formula import TERMS
from falsifier.monitors.rulebook import SpecLike, as_rulebook
from falsifier.monitors.spec import read_single_episode
from falsifier.monitors.traces import Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 24
_SEGMENT_COUNT = 2000


def plot(spec: SpecLike, trace: Trace, path: str | Path | None = None) -> Figure:
    """Plot each signal and the robustness of each sub-formula, with a line at the deciding time.

    Args:
        spec: Any value that `as_rulebook` accepts, with at least one formula.
        trace: One episode: "time" in seconds and each signal, shape (T,).
        path: The image file to write, if any.

    Returns:
        A matplotlib figure with at most 24 panels.

    Raises:
        InputError: `spec` has no formula, `trace` is invalid, or `path` cannot be written.
    """
    from matplotlib.figure import Figure

    rulebook = as_rulebook(spec)
    if not (specs := rulebook.specs):
        raise InputError("A Python function has no sub-formulas to plot.")
    batch = read_single_episode(trace, tuple(sorted(rulebook.signals)))
    size = batch.length[0]
    panels = [(name, values[0, :size], None) for name, values in batch.signals.items()]
    parts = []
    for rule in specs:
        decision_time = explain_episode(rule.formula, batch).time
        values = evaluate_all_nodes(rule.formula, batch, Mode.ROBUSTNESS)
        nodes_by_text = {node.text: node for node in reversed(rule.formula.nodes) if node.text and node.op not in TERMS}
        parts += [(text, values[node][0, :size], decision_time) for text, node in nodes_by_text.items()]
    shown = [*panels[: MAX_PANELS // 2], *parts][:MAX_PANELS]

    figure = Figure(figsize=(9, 0.6 + 1.25 * len(shown)), layout="constrained")
    column = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for axes, panel in zip(column, shown, strict=True):
        _draw_panel(axes, batch.time[0, :size], *panel)
    omitted_count = len(panels) + len(parts) - len(shown)
    column[-1].set_xlabel("time (s)" + (f"; {omitted_count} more panels are left out" if omitted_count else ""))
    if path is not None:
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise InputError(f"Could not save the plot as {path}: {error}") from None
    return figure


def _draw_panel(axes: Axes, time: np.ndarray, title: str, values: np.ndarray, decision_time: float | None) -> None:
    """A signal if `decision_time` is None, else a robustness."""
    indices = select_extreme_indices([values], len(time), _SEGMENT_COUNT)
    time, values = time[indices], values[indices]
    axes.set_title(textwrap.shorten(title, 110), loc="left", fontsize=9, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.2)
    colour, edges = "0.2" if decision_time is None else "tab:blue", axes.get_xaxis_transform()
    axes.plot(time, np.where(np.isfinite(values), values, np.nan), color=colour, marker="." if len(time) < 60 else "")
    for infinity, height, marker in ((np.inf, 0.95, "^"), (-np.inf, 0.05, "v")):
        times = time[values == infinity]
        axes.plot(times, np.full(len(times), height), marker, color=colour, markersize=3, transform=edges)
    if decision_time is not None:
        axes.set_ylabel("robustness", fontsize=8)
        axes.axhline(0, color="0.6", linewidth=0.8)
        axes.axvline(decision_time, color="0.2", linestyle=":")
        axes.fill_between(time, 0, (values < 0) * 1.0, step="mid", color="tab:red", alpha=0.12, lw=0, transform=edges)
