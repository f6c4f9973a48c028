"""The shared style of the figures, and shared plotting helpers."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from silent_exit.text import escape_control_characters

WIDTH = 9.0
TEXT_COLOUR, GREY = "#1a1a1a", "#8a8a8a"
# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6b6b6b", "#F0E442")
MAX_POINTS = 300
# Above this many points an artist is rasterised, which keeps the SVG of a large study small.
MAX_VECTOR_POINTS = 12_000
STYLE: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "silent-exit",
    # A dollar sign in an arm's name is text.
    "text.parse_math": False,
    "text.usetex": False,
}


@dataclass(frozen=True)
class RenderedFigure:
    name: str
    title: str
    caption: str
    svg: bytes
    png: bytes


def render_figure(name: str, title: str, caption: str, figure: Figure) -> RenderedFigure:
    svg, png = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings():
        # The SVG leaves such a character to the viewer's fonts, and the PNG shows a box.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
        figure.savefig(png, format="png", dpi=200)
    return RenderedFigure(name, title, caption, svg.getvalue(), png.getvalue())


def create_grid(
    heights: Sequence[float], column_count: int, column_gap: float, legend_rows: int, **subplot_options: Any
) -> tuple[Figure, Any]:
    """Create a figure whose rows have `heights` in inches. Fixed margins are much faster than a layout engine."""
    top, row_gap, bottom = 0.32, 0.16, 0.58 + 0.2 * legend_rows
    height = top + sum(heights) + row_gap * (len(heights) - 1) + bottom
    figure = Figure(figsize=(WIDTH, height))
    margins = {"left": 0.08, "right": 0.985, "top": 1 - top / height, "bottom": bottom / height}
    spacing = {"wspace": column_gap, "hspace": row_gap / np.mean(heights), "height_ratios": heights}
    return figure, figure.subplots(
        len(heights), column_count, squeeze=False, gridspec_kw=margins | spacing, **subplot_options
    )


def get_colours(count: int) -> list[Any]:
    spectrum = matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, count))
    return list(COLOURS[:count] if count <= len(COLOURS) else spectrum)


def format_label(text: str, max_length: int = 24) -> str:
    """Truncate user-supplied text to `max_length`, and escape characters that XML does not allow."""
    text = escape_control_characters(text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def compute_nanmean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Like np.nanmean, but with no warning for an all-NaN slice."""
    counts = np.isfinite(values).sum(axis)
    return np.nansum(values, axis) / np.where(counts, counts, np.nan)


def bin_curves(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return steps and [rows, points], averaging long curves over equal bins to at most MAX_POINTS points."""
    table = np.vstack([np.arange(curves.shape[1]), curves])
    span = max(1, -(-table.shape[1] // MAX_POINTS))
    table = np.pad(table, ((0, 0), (0, -table.shape[1] % span)), constant_values=np.nan)
    table = compute_nanmean(table.reshape(len(table), -1, span), axis=2)
    return table[0], table[1:]


def plot_seeds_and_mean(axes: Axes, curves: np.ndarray, colour: Any, alpha: float = 0.35) -> None:
    """Plot a thin line for each seed, and a thick line for their mean."""
    steps, rows = bin_curves(curves)
    if len(rows) > 1:
        lines = [np.column_stack([steps, row])[np.isfinite(row)] for row in rows]
        is_rasterized = rows.size > MAX_VECTOR_POINTS // 6
        axes.add_collection(
            LineCollection(lines, colors=[colour], linewidths=0.6, alpha=alpha, rasterized=is_rasterized)
        )
    mean = compute_nanmean(rows)
    is_finite = np.isfinite(mean)
    marker = "o" if is_finite.sum() <= 12 else None
    axes.plot(steps[is_finite], mean[is_finite], color=colour, linewidth=1.6, marker=marker, markersize=3, zorder=3)


def set_step_axis(axes: Axes, last_step: int, fork_step: int | None) -> None:
    axes.set_xlim(-0.02 * max(last_step, 1), 1.02 * max(last_step, 1))
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    if fork_step is not None:
        axes.axvline(fork_step, color=TEXT_COLOUR, linewidth=0.8, linestyle=":")


def draw_zero_line(axes: Axes) -> None:
    axes.axhline(0, color=GREY, linewidth=0.6, zorder=0)


def add_legend(figure: Figure, entries: Sequence[tuple[Any, str]], column_count: int) -> None:
    if entries:
        handles, names = zip(*entries, strict=True)
        figure.legend(
            handles,
            map(format_label, names),
            loc="lower center",
            ncols=column_count,
            columnspacing=1.4,
            handlelength=1.6,
        )
