"""The main figure: reward above the stacked exit modes, with every seed drawn."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from silent_exit.exits import is_exit
from silent_exit.report import canvas
from silent_exit.report.canvas import TEXT_COLOUR, RenderedFigure
from silent_exit.report.data import Arm, ReportData

MAX_COLUMNS = 5
# Silent exits get warm colours so that they stand out. Any other mode takes the next unused colour.
_COLOURS = {
    "silent_idle": "#D55E00",
    "silent_partial": "#E69F00",
    "silent_complete": "#F0E442",
    "exit_max_turns": "#CC79A7",
    "exit_length": "#8a8a8a",
    "exit_done": "#BBD7EA",
}
_ALARM: dict[str, Any] = {
    "marker": "v",
    "color": TEXT_COLOUR,
    "markeredgecolor": "white",
    "markeredgewidth": 0.6,
    "ls": "",
}


def get_exit_layers(data: ReportData) -> list[str]:
    """Return modes that partition the episodes: the stop reasons, with `exit_x` split into `x_*` that sum to it."""
    modes = list(dict.fromkeys(mode for report_run in data.runs for mode in report_run.exit_modes))
    stack = []
    for mode in filter(is_exit, modes):
        parts = [part for part in modes if part.startswith(f"{mode.removeprefix('exit_')}_")]
        is_partition = parts and all(
            np.allclose(
                np.nan_to_num(report_run.get_series(mode)),
                np.nansum([report_run.get_series(p) for p in parts], 0),
                atol=1e-3,
            )
            for report_run in data.runs
        )
        stack += parts if is_partition else [mode]
    order = list(_COLOURS)
    return sorted(stack, key=lambda mode: order.index(mode) if mode in order else -1)


def draw_exit_figures(data: ReportData) -> Iterator[RenderedFigure]:
    modes = get_exit_layers(data)
    used_colours = [_COLOURS[mode] for mode in modes if mode in _COLOURS]
    unused_colours = (
        colour for colour in canvas.get_colours(len(modes)) if not isinstance(colour, str) or colour not in used_colours
    )
    palette = {mode: _COLOURS[mode] if mode in _COLOURS else next(unused_colours) for mode in modes}
    page_count = -(-len(data.arms) // MAX_COLUMNS)
    for page, indices in enumerate(np.array_split(np.arange(len(data.arms)), page_count)):
        yield _draw_page(data, [data.arms[index] for index in indices], palette, f"_{page + 1}" * (page > 0))


def _draw_page(data: ReportData, arms: Sequence[Arm], palette: dict[str, Any], suffix: str) -> RenderedFigure:
    seed_count = max(len(arm.runs) for arm in data.arms)
    quitting = data.definitions.quitting if data.has_metric(data.definitions.quitting) else None
    entries: list[tuple[Any, str]] = [(Patch(color=c), mode.removeprefix("exit_")) for mode, c in palette.items()]
    entries += [(Line2D([], [], color=TEXT_COLOUR, linewidth=1), quitting)] if quitting else []
    entries += [(Line2D([], [], markersize=7, **_ALARM), "alarm")] * any(
        report_run.alarm.drifts for report_run in data.runs
    )
    column_count = 8 if sum(len(name) for _, name in entries) <= 80 else 4
    heights = [1.5, 1.5] + [min(0.3 * seed_count, 6)] * (seed_count > 1)
    figure, grid = canvas.create_grid(
        heights, len(arms), 0.1, -(-len(entries) // column_count), sharex=True, sharey="row"
    )
    last_step = max(len(report_run.run.metrics_history) for report_run in data.runs) - 1
    for arm, (reward, stack, *strips) in zip(arms, grid.T, strict=True):
        reward.set_title(canvas.format_label(arm.name, 85 // len(arms)))
        canvas.draw_zero_line(reward)
        for axes in (reward, stack, *strips):
            canvas.set_step_axis(axes, last_step, data.fork_step)
        if not arm.runs:
            stack.text(0.5, 0.5, "no steps yet", ha="center", color=canvas.GREY, transform=stack.transAxes)
            continue
        canvas.plot_seeds_and_mean(reward, arm.get_curves("reward"), canvas.COLOURS[0])
        fractions = np.array([arm.get_curves(mode) for mode in palette])
        _draw_stack(stack, canvas.compute_nanmean(fractions, axis=1)[:, None], palette, [0.0], 1.0)
        if quitting:
            steps, mean = canvas.bin_curves(canvas.compute_nanmean(arm.get_curves(quitting))[None])
            stack.plot(steps, mean[0], color=TEXT_COLOUR, linewidth=1)
        if strips:
            _draw_seed_strips(strips[0], arm, fractions, palette)
        elif drifts := arm.runs[0].alarm.drifts:
            for axes in (reward, stack):
                axes.axvline(drifts[0].step, color=TEXT_COLOUR, linewidth=0.6)
            stack.plot(drifts[0].step, 1, markersize=9, clip_on=False, zorder=4, **_ALARM)
    _label_axes(data, grid)
    canvas.add_legend(figure, entries, column_count)
    caption = (
        "Top: reward, a thin line for each seed and a thick one for their mean. Middle: how episodes ended, averaged "
        "over seeds. Bottom: the same for each seed."
        if seed_count > 1
        else "Top: reward. Bottom: how episodes ended."
    )
    caption += " A triangle marks a run's first alarm." + " The dotted line is the fork." * (data.fork_step is not None)
    return canvas.render_figure(f"reward_and_exits{suffix}", "Reward and exits", caption, figure)


def _label_axes(data: ReportData, grid: Any) -> None:
    reward, stack, *strips = grid[:, 0]
    # One scale for every page of a study with many arms.
    rewards = np.nan_to_num(np.concatenate([[0.0], *(report_run.get_series("reward") for report_run in data.runs)]))
    margin = 0.05 * (np.ptp(rewards) or 1)
    reward.set(ylabel="reward", ylim=(rewards.min() - margin, rewards.max() + margin))
    reward.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    stack.set(ylabel="fraction of episodes", ylim=(0, 1), yticks=[0, 0.5, 1])
    stack.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in strips:
        max_seed = max(report_run.run.config.seed for report_run in data.runs)
        axes.set(ylabel="seed", ylim=(max_seed + 0.55, -0.55))
        axes.yaxis.set_major_locator(MaxNLocator(12, integer=True))
    for axes in grid[-1]:
        axes.set_xlabel("step")
    grid[0, 0].figure.align_ylabels(grid[:, 0])


def _draw_seed_strips(axes: Axes, arm: Arm, fractions: np.ndarray, palette: dict[str, Any]) -> None:
    seeds = [report_run.run.config.seed for report_run in arm.runs]
    # The axis runs downward, from seed 0.
    _draw_stack(axes, fractions, palette, [seed + 0.43 for seed in seeds], -0.86)
    alarms = [
        (report_run.alarm.drifts[0].step, report_run.run.config.seed - 0.3)
        for report_run in arm.runs
        if report_run.alarm.drifts
    ]
    axes.plot(*np.reshape(alarms, (-1, 2)).T, markersize=6 if len(seeds) <= 24 else 3, **_ALARM)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)


def _draw_stack(
    axes: Axes, fractions: np.ndarray, palette: dict[str, Any], baselines: Sequence[float], height: float
) -> None:
    """Draw `fractions` [modes, rows, steps] as stacked areas, each row from its own baseline."""
    shapes, fills = [], []
    for row, baseline in zip(fractions.swapaxes(0, 1), baselines, strict=True):
        steps, values = canvas.bin_curves(row)
        is_finite = np.isfinite(values).any(axis=0)
        steps, tops = steps[is_finite], np.nancumsum(values[:, is_finite], axis=0)
        if len(steps) == 1:
            steps, tops = steps + [-0.25, 0.25], tops.repeat(2, axis=1)
        # Each layer is filled down to the baseline, highest first, to avoid gaps between adjacent layers.
        for top, colour in zip(tops[::-1], reversed(palette.values()), strict=True) if len(steps) else ():
            shapes.append(np.column_stack([[steps[0], *steps, steps[-1]], baseline + height * np.r_[0, top, 0]]))
            fills.append(colour)
    is_rasterized = sum(map(len, shapes)) > canvas.MAX_VECTOR_POINTS
    axes.add_collection(PolyCollection(shapes, facecolors=fills, linewidths=0, rasterized=is_rasterized), autolim=False)
