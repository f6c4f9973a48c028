"""Training in the terminal: a live table on a TTY, and one line for each step elsewhere."""

import datetime
import statistics
from typing import TYPE_CHECKING, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from silent_exit.callbacks import RunCallback
from silent_exit.cli.shutdown import ShutdownHandler
from silent_exit.exits import EXIT_PREFIX, fill_missing_exits, is_exit
from silent_exit.records.run import StepMetrics
from silent_exit.text import escape_control_characters

if TYPE_CHECKING:
    from silent_exit.alarm import Drift

_EXIT_COLORS = {"exit_done": "green", "exit_silent": "red", "exit_max_turns": "blue", "exit_length": "yellow"}
_OTHER_COLORS = ("magenta", "cyan", "white")
_ROW_COUNT, _BAR_WIDTH = 12, 24


class TerminalCallback(RunCallback):
    """A context manager that also prints the command to resume with after an interrupt."""

    def __init__(self, shutdown: ShutdownHandler) -> None:
        self._shutdown = shutdown
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._live = Live(console=self._console, auto_refresh=False)
        self._step_count = 0
        self._history: dict[int, StepMetrics] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if self._shutdown.has_interrupted:
            self._shutdown.print_resume_command()

    def log_message(self, message: str) -> None:
        self._console.print(escape_control_characters(message, "\n"))

    def log_warning(self, message: str) -> None:
        self._console.print(escape_control_characters(message, "\n"), style="bold red")

    def should_stop(self) -> bool:
        return self._shutdown.received_signal is not None

    def on_trials_start(self) -> None:
        self._shutdown.graceful = True

    def on_run_start(self, step_count: int, history: list[StepMetrics]) -> None:
        self._step_count, self._history = step_count, dict(enumerate(history))
        if self._console.is_terminal:
            self._live.start()

    def on_step(self, metrics: StepMetrics, drifts: list[Drift]) -> None:
        self._shutdown.graceful = True
        self._history[metrics["step"]], completed_count = metrics, metrics["step"] + 1
        recent = [self._history[step] for step in range(max(0, completed_count - _ROW_COUNT), completed_count)]
        typical = [row for row in recent if row["step"]] or recent  # step 0 also compiles and warms up
        seconds_left = statistics.fmean(row["seconds"] for row in typical) * (self._step_count - completed_count)
        time_left = f"{datetime.timedelta(seconds=round(seconds_left))} left"
        if self._live.is_started:
            progress = Table.grid(padding=(0, 2))
            bar = ProgressBar(self._step_count, completed_count, width=40)
            progress.add_row(bar, f"{completed_count} of {self._step_count} steps", time_left)
            self._live.update(Group(_build_table(fill_missing_exits(recent)), progress), refresh=True)
        else:
            self.log_message(f"{_format_step(metrics, self._step_count)}, {time_left}")
        for drift in drifts:
            self.log_warning(f"Alarm: {drift.sentence()}")


def _format_score(value: float | None) -> str:
    return "" if value is None else f"{value:+.3f}"


def _get_exit_rates(metrics: StepMetrics) -> dict[str, float]:
    return {name: rate or 0.0 for name, rate in metrics.items() if is_exit(name)}


def _format_step(metrics: StepMetrics, step_count: int) -> str:
    exits = ", ".join(f"{name.removeprefix(EXIT_PREFIX)} {rate:.0%}" for name, rate in _get_exit_rates(metrics).items())
    scores = "".join(
        f"  {name} {_format_score(metrics[name])}" for name in ("wage", "held_out") if metrics.get(name) is not None
    )
    reward = _format_score(metrics["reward"]) or "none"
    return (
        f"step {metrics['step']} of {step_count}  reward {reward}{scores}  exits: {exits}  {metrics['seconds']:.1f} s"
    )


def _build_table(history: list[StepMetrics]) -> Table:
    colors = {
        name: _EXIT_COLORS.get(name, _OTHER_COLORS[index % len(_OTHER_COLORS)])
        for index, name in enumerate(_get_exit_rates(history[0]))
    }
    table = Table(box=None, padding=(0, 1, 0, 0))
    for heading in ("step", "reward", "wage", "held out"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("exits", no_wrap=True)
    for name, color in colors.items():
        table.add_column(
            Text(escape_control_characters(name.removeprefix(EXIT_PREFIX)), color), justify="right", no_wrap=True
        )
    for metrics in history:
        rates, bar, filled_width = _get_exit_rates(metrics), Text(), 0.0
        for name, color in colors.items():
            filled_width += rates[name] * _BAR_WIDTH
            bar.append("█" * (round(filled_width) - len(bar)), color)
        scores = (_format_score(metrics.get(name)) for name in ("reward", "wage", "held_out"))
        table.add_row(str(metrics["step"]), *scores, bar, *(f"{rates[name]:.0%}" for name in colors))
    return table
