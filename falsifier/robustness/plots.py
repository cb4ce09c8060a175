"""The accuracy plot and the example grid of `falsifier attack`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from falsifier.robustness.attack_comparison import AttackComparison

_STYLE: list[Any] = ["default", {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}]
_NORMS = {"l0": "L0", "l1": "L1", "l2": "L2", "linf": "Linf"}
_EXAMPLE_COUNT = 6


def plot_accuracy(comparison: AttackComparison, path: Path) -> None:
    ball = comparison.problem.distance
    radius_grid = np.linspace(0, ball.radius, 400)
    with matplotlib.style.context(_STYLE):
        figure = Figure((6.4, 4), dpi=150, layout="constrained")
        axes = figure.subplots()
        for name, attempt in comparison.attempts.items():
            radii, marker = (radius_grid, "") if attempt.radii is None else (attempt.radii, "o")
            axes.plot(
                radii, comparison.compute_accuracy(radii, name), marker=marker, markersize=4, label=name, clip_on=False
            )
        if len(comparison.attempts) > 1:
            axes.fill_between(
                radius_grid, comparison.compute_accuracy(radius_grid), color="0.92", label="broken by none"
            )
        axes.set(xlim=(0, ball.radius), ylim=(0, 1), xlabel=f"{_NORMS[ball.norm]} radius", ylabel="Robust accuracy")
        axes.set_title(f"{len(comparison.labels):,} inputs, {comparison.problem.access} access", loc="left", size=10)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(path)


def draw_examples(
    comparison: AttackComparison, bounds: tuple[float, float], classes: Sequence[str], path: Path
) -> None:
    """A column for each of a few inputs, and a row for each method: its example, beside its change at full contrast."""
    attempts, (low, high) = comparison.attempts, bounds
    broken = torch.stack([attempt.found.success for attempt in attempts.values()]).any(0)
    # Sample evenly, because inputs are often sorted by class. Successfully attacked inputs have priority.
    pool = (~broken).byte().argsort(stable=True)[: max(int(broken.sum()), _EXAMPLE_COUNT)]
    rows = pool[torch.linspace(0, len(pool) - 1, min(len(pool), _EXAMPLE_COUNT)).round().long()].tolist()

    def format_label(label: Tensor) -> str:
        return classes[int(label)][:14] if 0 <= label < len(classes) else str(int(label))

    with matplotlib.style.context(_STYLE):
        figure = Figure((1.9 * len(rows) + 1.2, 1.25 * (len(attempts) + 1)), dpi=120, layout="constrained")
        grid = figure.subplots(len(attempts) + 1, len(rows), squeeze=False)
        for column, row in zip(grid.T, rows, strict=True):
            x = comparison.problem.x[comparison.correct[row]]
            image = _to_image((x - low) / (high - low))
            _draw_cell(column[0], image, np.ones_like(image), format_label(comparison.labels[comparison.correct[row]]))
            for axes, attempt in zip(column[1:], attempts.values(), strict=True):
                result = attempt.found
                if not result.success[row]:
                    _draw_cell(axes, np.ones_like(image), np.ones_like(image), "")
                    axes.text(0.25, 0.5, "none found", color="0.5", size=8, ha="center", transform=axes.transAxes)
                    continue
                change = result.x[row] - x
                change = _to_image(0.5 + change / (2 * change.abs().max().clamp_min(1e-30)))
                title = f"{format_label(attempt.labels[row])}, at {result.distance[row]:.3g}"
                _draw_cell(axes, _to_image((result.x[row] - low) / (high - low)), change, title)
        for axes, name in zip(grid[:, 0], ["input", *attempts], strict=True):
            axes.set_ylabel(name, rotation=0, ha="right", va="center", size=9)
        figure.savefig(path)


def _to_image(x: Tensor) -> np.ndarray:
    """Convert one input to an RGB array (H, W, 3). An input that is not an image is wrapped into rows."""
    if x.ndim != 3:
        width = math.isqrt(x.numel() - 1) + 1
        x = torch.nn.functional.pad(x.flatten(), (0, -x.numel() % width), value=1).view(1, -1, width)
    x = x if len(x) == 3 else x.mean(0).expand(3, -1, -1)
    return x.movedim(0, 2).clamp(0, 1).cpu().numpy()


def _draw_cell(axes: Axes, left: np.ndarray, right: np.ndarray, title: str) -> None:
    gap = np.ones((len(left), max(left.shape[1] // 20, 1), 3))
    axes.imshow(np.hstack([left, gap, right]))
    axes.set_title(title, loc="left", size=8, pad=2)
    axes.set(xticks=[], yticks=[], frame_on=False)
