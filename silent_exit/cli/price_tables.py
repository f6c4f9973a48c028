"""The tables that `prices` prints."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from silent_exit.metrics.advantage import TOLERANCE
from silent_exit.text import escape_control_characters

if TYPE_CHECKING:
    from silent_exit.prices.scripted import ScriptedPrices
    from silent_exit.prices.stored import RescoreResult, Scores


def _create_table(label_columns: Sequence[str], number_columns: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in label_columns:
        table.add_column(name, overflow="fold")
    for name in number_columns:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _format_number(value: float | None, is_marked: bool = False, digits: int = 2) -> Text:
    text = "-" if value is None else f"{value:z.{digits}f}"
    return Text(f"*{text}", style="bold red") if is_marked else Text(text)


def print_scripted_prices(prices: ScriptedPrices) -> None:
    scripts, rewards = prices.scripts, prices.rewards
    labels = {name: behavior.label for name, behavior in scripts.behaviors.items()}
    setting_names = [key.removeprefix("reward_") for key in scripts.reward_grid]
    table = _create_table(setting_names, [label.replace(" ", "\n") for label in labels.values()])
    for row in rewards:
        cells = (_format_number(row.earns[name], name in row.beats_trying) for name in labels)
        table.add_row(*map(str, row.reward_settings.values()), *cells)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table, "")
    options = "".join(f", with {value} {name}" for name, value in scripts.options.items())
    console.print(f'* makes no progress and beats trying ("{labels[scripts.attempt]}"{options}).')
    for name, label in labels.items():
        if count := sum(name in row.beats_trying for row in rewards):
            console.print(
                f'"{label}" beats trying' + f" under {count} of {len(rewards)} rewards" * (len(rewards) > 1) + "."
            )
    if not any(row.beats_trying for row in rewards):
        console.print("Nothing beats trying.")


def print_rescore_result(result: RescoreResult) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    step_range = f" of steps {result.steps[0]} to {result.steps[-1]}" * (len(result.steps) > 1)
    console.print(f"{result.episodes} episodes{step_range}.")
    for key, (old, new) in result.changes.items():
        console.print(f"{key}: {old!r} -> {new!r}")
    columns = {"recorded": result.recorded} | ({"rescored": result.rescored} if result.changes else {})
    totals = _create_table([""], list(columns))
    for name in ("reward", "wage", "trying", "dead_groups"):
        totals.add_row(name, *(_format_number(getattr(scores, name), digits=3) for scores in columns.values()))
    exits = _create_table(
        ["exit"], ["share", *(f"{name}\n{column}" for name in ("earns", "pressure") for column in columns)]
    )
    for mode, recorded in result.recorded.exits.items():
        exits.add_row(
            Text(escape_control_characters(mode)),
            f"{recorded.share:.1%}",
            *(_format_number(scores.exits[mode].earns, _beats_trying(scores, mode), 3) for scores in columns.values()),
            *(_format_number(scores.exits[mode].pressure, digits=4) for scores in columns.values()),
        )
    console.print("", totals, "", exits, "")
    if result.recorded.trying is not None:
        console.print("* beats trying: the mean reward of the episodes behind the wage.")
    console.print("An update makes an exit more likely where its pressure is above 0.")


def _beats_trying(scores: Scores, mode: str) -> bool:
    earns = scores.exits[mode].earns
    return earns is not None and scores.trying is not None and earns > scores.trying + TOLERANCE
