"""Selects a report's figures, and draws all but the reward-and-exits figure."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from silent_exit.report import canvas
from silent_exit.report.canvas import TEXT_COLOUR, RenderedFigure
from silent_exit.report.data import ReportData
from silent_exit.report.exits_figure import draw_exit_figures, get_exit_layers

Entries = list[tuple[Any, str]]
Panel = Callable[[Axes], Entries]
"""A function that draws one panel and returns its legend entries."""


def draw_figures(data: ReportData) -> list[RenderedFigure]:
    if not data.runs:
        return []
    with matplotlib.style.context(["default", canvas.STYLE]):
        return [
            *_draw_fork(data),
            *draw_exit_figures(data),
            *_draw_held_out(data),
            *_draw_wage(data),
            *_draw_dead_groups(data),
        ]


def _draw_row(data: ReportData, name: str, title: str, caption: str, panels: Sequence[Panel]) -> RenderedFigure:
    arms = zip(data.arms, canvas.get_colours(len(data.arms)), strict=True) if len(data.arms) > 1 else ()
    entries = [(Line2D([], [], color=colour, linewidth=2), arm.name) for arm, colour in arms]
    column_count = 8 if max((len(name) for _, name in entries), default=0) <= 10 else 4
    # A study's panels add up to two entries of their own.
    row_count = -(-(len(entries) + 2 * (data.scorecard is not None)) // column_count) + 2 * _is_crowded(data)
    figure, grid = canvas.create_grid([2.0], len(panels), 0.12 * len(panels), row_count)
    for axes, panel in zip(grid[0], panels, strict=True):
        entries += panel(axes)
    canvas.add_legend(figure, entries, column_count)
    return canvas.render_figure(name, title, caption, figure)


def _get_seed_caption(data: ReportData, sentence: str = " Thin lines are seeds, and thick ones their mean.") -> str:
    return sentence * any(len(arm.runs) > 1 for arm in data.arms)


def _is_crowded(data: ReportData) -> bool:
    """Return whether the arm names must be rotated to fit under a panel."""
    return data.scorecard is not None and len(data.arms) * max(len(arm.name) for arm in data.arms) > 44


def _plot_curves(
    data: ReportData, metric: str, ylabel: str, axes: Axes, is_rate: bool = False, show_seeds: bool = True
) -> Entries:
    for arm, colour in zip(data.arms, canvas.get_colours(len(data.arms)), strict=True):
        curves = arm.get_curves(metric)
        canvas.plot_seeds_and_mean(
            axes, curves if show_seeds else canvas.compute_nanmean(curves)[None], colour, alpha=0.25
        )
    canvas.set_step_axis(axes, max(len(report_run.run.metrics_history) for report_run in data.runs) - 1, data.fork_step)
    axes.set(xlabel="step", ylabel=canvas.format_label(ylabel, 34))
    if is_rate:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        canvas.draw_zero_line(axes)
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return []


def _plot_runs(data: ReportData, measure: str, ylabel: str, axes: Axes) -> Entries:
    """Plot a dot for each finished run, and a bar for each arm's mean."""
    entries: Entries = []
    for index, (arm, colour) in enumerate(zip(data.arms, canvas.get_colours(len(data.arms)), strict=True)):
        report_runs = [report_run for report_run in arm.runs if report_run.get_measure(measure) is not None]
        if not report_runs:
            continue
        values = np.array([report_run.get_measure(measure) for report_run in report_runs])
        positions = index + np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]
        censored = np.array(
            [bool(report_run.result and measure in report_run.result.censored) for report_run in report_runs]
        )
        marker_style: dict[str, Any] = {"linestyle": "", "markersize": 4, "markeredgewidth": 0.7}
        axes.plot(
            positions[~censored], values[~censored], marker="o", color=colour, markeredgecolor="none", **marker_style
        )
        axes.plot(
            positions[censored], values[censored], marker="^", color=colour, markerfacecolor="none", **marker_style
        )
        axes.plot([index - 0.32, index + 0.32], [values.mean()] * 2, color=TEXT_COLOUR, linewidth=1.1)
        if censored.any():
            entries = [
                (
                    Line2D([], [], marker="^", color=TEXT_COLOUR, markerfacecolor="none", **marker_style),
                    "censored",
                )
            ]
    tick_style: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if _is_crowded(data) else {}
    axes.set_xticks(range(len(data.arms)), [canvas.format_label(arm.name, 16) for arm in data.arms], **tick_style)
    axes.set(xlim=(-0.6, len(data.arms) - 0.4), ylabel=ylabel, xlabel="" if tick_style else _get_arm_axis_label(data))
    return entries


def _get_arm_axis_label(data: ReportData) -> str:
    """Return the environment setting whose values are the arm names, or else `arm`."""
    envs = [arm.config.env.model_dump() for arm in data.arms]
    keys = [key for key in envs[0] if any(env.get(key) != envs[0][key] for env in envs)]
    is_named_by_value = len(keys) == 1 and all(
        str(env.get(keys[0])) == arm.name for env, arm in zip(envs, data.arms, strict=True)
    )
    return canvas.format_label(keys[0]) if is_named_by_value else "arm"


def _has_measure(data: ReportData, measure: str) -> bool:
    return any(report_run.get_measure(measure) is not None for report_run in data.runs)


def _draw_fork(data: ReportData) -> Iterator[RenderedFigure]:
    if data.fork_step is None or len(data.arms) < 2:
        return
    drifted = [drift.metric for report_run in data.runs for drift in report_run.alarm.drifts]
    default_modes = [data.definitions.quitting, "exit_silent", *get_exit_layers(data)]
    modes = [mode for mode in dict.fromkeys(drifted or default_modes) if data.has_metric(mode)][:2]
    panels: list[Panel] = [functools.partial(_plot_curves, data, "score", "score")]
    panels += [functools.partial(_plot_curves, data, mode, mode, is_rate=True) for mode in modes]
    caption = (
        f"The runs are the same before step {data.fork_step}, the dotted line. Their rewards may differ in kind, so "
        "the first panel has the environment's reference score."
    )
    yield _draw_row(data, "fork", "Parent and fork", caption, panels)


def _draw_held_out(data: ReportData) -> Iterator[RenderedFigure]:
    if not data.has_metric("held_out"):
        return
    panels: list[Panel] = [functools.partial(_plot_curves, data, "held_out", "held-out score")]
    caption = "The score on held-out problems, which is computed the same way under every reward."
    caption += _get_seed_caption(data)
    if _has_measure(data, "endpoint"):
        panels.append(functools.partial(_plot_runs, data, "endpoint", "held-out score at the last step"))
        caption += " Each dot is a finished run, and each bar a mean."
    yield _draw_row(data, "held_out", "Held-out scores", caption, panels)


def _draw_wage(data: ReportData) -> Iterator[RenderedFigure]:
    if not data.has_metric("wage"):
        return
    panels: list[Panel] = [functools.partial(_plot_curves, data, "wage", "wage")]
    caption = "The wage is what an episode earns when it is made to try." + _get_seed_caption(data)
    if _has_measure(data, "window"):
        panels.append(functools.partial(_plot_window, data))
        caption += " The window is the number of steps until it stays above 0. Each dot is a finished run."
    if data.scorecard and data.scorecard.rescored:
        caption += " The control rescores one arm's episodes at each penalty, with no change in behaviour."
    yield _draw_row(data, "wage", "Wage and window" if len(panels) > 1 else "Wage", caption, panels)


def _plot_window(data: ReportData, axes: Axes) -> Entries:
    entries = _plot_runs(data, "window", "window (steps)", axes)
    controls = {row.arm: row.control_window for row in data.scorecard.rescored} if data.scorecard else {}
    if controls:
        values = np.array([controls.get(arm.name) for arm in data.arms], dtype=float)
        [line] = axes.plot(values, color=canvas.GREY, linestyle="--", linewidth=1, marker="x", markersize=5, zorder=1)
        entries.append((line, "control"))
    axes.set_ylim(bottom=-0.03 * max(axes.get_ylim()[1], 1), top=max(axes.get_ylim()[1], 1))
    return entries


def _draw_dead_groups(data: ReportData) -> Iterator[RenderedFigure]:
    panels: list[Panel] = [
        functools.partial(_plot_curves, data, "dead_groups", "dead groups", is_rate=True, show_seeds=False)
    ]
    caption = "A group is dead when all its rewards are equal, so that it teaches nothing."
    drifted = [drift.metric for report_run in data.runs for drift in report_run.alarm.drifts]
    candidate_modes = [data.definitions.quitting, *drifted, *get_exit_layers(data)]
    if mode := next((mode for mode in candidate_modes if data.has_metric(f"pressure/{mode}")), None):
        panels.append(
            functools.partial(_plot_curves, data, f"pressure/{mode}", f"pressure on {mode}", show_seeds=False)
        )
        caption += " Selection pressure is an exit's covariance with the advantage: above 0, the update favours it."
    caption += _get_seed_caption(data, " Lines are means over seeds.")
    yield _draw_row(
        data, "dead_groups", "Dead groups and selection pressure" if mode else "Dead groups", caption, panels
    )
