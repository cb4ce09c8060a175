"""The report's plots, as SVG that takes its colours from the page."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from falsifier.analysis.results import Analysis
from falsifier.analysis.rules import CHANNELS
from falsifier.report.summary_text import MIN_IMPORTANCE, sort_by_importance
from falsifier.runs import Episodes, History, Result
from falsifier.space import Choice, Factor

# Placeholder colours, which `_render_svg` replaces with the CSS variables of the same names.
_COLOURS = {"soft": "#010101", "line": "#020202", "pass": "#030303", "fail": "#040404", "other": "#050505"}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "falsifier",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _COLOURS["line"],
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _COLOURS["soft"]),
}
_MAX_SCATTER_POINTS = 800  # of each outcome, in a scatter plot


@dataclass(frozen=True)
class Plot:
    title: str
    svg: str


@dataclass(frozen=True)
class _Column:
    label: str
    values: np.ndarray
    options: Sequence[str] = ()

    def label_axis(self, axis: Axis) -> None:
        axis.set_label_text(self.label[:48])
        if 0 < len(self.options) <= 12:
            axis.set_ticks(range(len(self.options)), [option[:10] for option in self.options])


def build_plots(result: Result, analysis: Analysis, history: History) -> list[Plot]:
    episodes, space = history.episodes, result.plan.space
    if not result.judged:
        return []
    names, slices = sort_by_importance(list(space.free), analysis)[:3], space.coordinates
    columns = [_build_column(name, space.factors[name], history.points[:, slices[name]]) for name in names]
    classes = _compute_outcome_masks(episodes, result.plan.blame)
    drawings: list[tuple[str, Callable[[Axes], None]]] = []
    for name, column in zip(names, columns, strict=True):
        if result.failed:
            drawings.append((f"Episodes by {name}", partial(_draw_histogram, classes, column)))
        else:
            margin = _Column("robustness", episodes.leading_robustness)
            drawings.append((f"Robustness by {name}", partial(_draw_scatter, classes, column, margin)))
    if len(columns) > 1:
        drawings.append((f"{names[1]} against {names[0]}", partial(_draw_scatter, classes, columns[0], columns[1])))
    if shares := [item for item in analysis.importance.items() if item[1] >= MIN_IMPORTANCE][:8]:
        drawings.append(("Factor importance", partial(_draw_importance, shares)))
    if result.counterexamples:
        drawings.append(("Discoveries", partial(_draw_discovery_curve, result)))
    return [Plot(title, _render_svg(draw)) for title, draw in drawings]


def _build_column(name: str, factor: Factor, points: np.ndarray) -> _Column:
    values = factor.decode(points)
    if isinstance(factor, Choice):
        return _Column(
            name, np.floor(factor.encode(values)[:, 0] * len(factor.options)), list(map(str, factor.options))
        )
    if values.ndim > 1:
        return _Column(f"{name} (brightness)", values @ CHANNELS["brightness"])
    return _Column(f"{name} ({factor.unit})" if factor.unit else name, values)


def _compute_outcome_masks(episodes: Episodes, target_blame: str | None) -> dict[str, np.ndarray]:
    is_target = episodes.is_target(target_blame)
    return {"fail": is_target, "other": episodes.failed & ~is_target, "pass": episodes.passed}


def _draw_histogram(classes: dict[str, np.ndarray], column: _Column, axes: Axes) -> None:
    values = column.values
    is_discrete = (column.options or values.dtype.kind == "i") and np.ptp(values) < 30
    edges = np.arange(values.min() - 0.5, values.max() + 1) if is_discrete else np.histogram_bin_edges(values, 14)
    colours = [_COLOURS[name] for name in classes]
    axes.hist([values[rows] for rows in classes.values()], edges.tolist(), stacked=True, color=colours, rwidth=0.88)
    column.label_axis(axes.xaxis)
    axes.set_ylabel("episodes")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _draw_scatter(classes: dict[str, np.ndarray], x: _Column, y: _Column, axes: Axes) -> None:
    rng = np.random.default_rng(0)
    for name, mask in reversed(classes.items()):
        rows = rng.permutation(np.flatnonzero(mask))[:_MAX_SCATTER_POINTS]
        spread = [column.values[rows] + bool(column.options) * rng.uniform(-0.3, 0.3, len(rows)) for column in (x, y)]
        axes.plot(*spread, "o", color=_COLOURS[name], markersize=3.5, markeredgewidth=0, alpha=0.8)
    x.label_axis(axes.xaxis)
    y.label_axis(axes.yaxis)


def _draw_importance(shares: Sequence[tuple[str, float]], axes: Axes) -> None:
    positions = range(len(shares), 0, -1)
    axes.barh(positions, [share for _, share in shares], height=0.6, color=_COLOURS["soft"])
    axes.set_yticks(positions, [name[:20] for name, _ in shares])
    axes.set_xlabel("share of what the factors predict")


def _draw_discovery_curve(result: Result, axes: Axes) -> None:
    ids = sorted(failure.id for failure in result.counterexamples)
    axes.step([0, *ids, result.episodes], [*range(len(ids) + 1), len(ids)], where="post", color=_COLOURS["fail"])
    axes.set(xlabel="episodes", ylabel="counterexamples")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _render_svg(draw: Callable[[Axes], None]) -> str:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        figure = Figure(figsize=(3.8, 2.5), layout="constrained")
        draw(figure.subplots())
        figure.savefig(text := io.StringIO(), format="svg", transparent=True)
    svg = re.sub(r"(?s)^.*?(?=<svg)|<metadata>.*?</metadata>|<style.*?</style>", "", text.getvalue())
    for name, colour in _COLOURS.items():
        svg = re.sub(f"(fill|stroke): {colour}", rf"\1: var(--{name})", svg)
    return svg
