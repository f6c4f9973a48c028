"""`silent-exit eval`."""

import argparse
import json

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from silent_exit import api
from silent_exit.cli.settings import add_settings
from silent_exit.config.loading import list_presets
from silent_exit.config.run import WARM_START_ADAPTER, RunConfig
from silent_exit.episodes import Episode
from silent_exit.results import EvalResult
from silent_exit.text import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        nargs="?",
        metavar="PRESET|FILE|RUN",
        help=f"{', '.join(list_presets('runs'))}, a TOML file, or a run whose weights to evaluate; "
        "default: by hardware, or none for an endpoint",
    )
    add("--documents", type=int, default=24, metavar="N", help="held-out prompts (default 24)")
    add("--episodes", type=int, default=4, metavar="N", help="episodes for each prompt (default 4)")
    add("--transcripts", type=int, default=2, metavar="N", help="transcripts to print (default 2)")
    add("--out", metavar="DIR", help="a new directory for the table and every episode, which `prices` reads")
    add("--json", action="store_true", help="print the table as JSON, and nothing else")
    add("--endpoint", metavar="URL", help="an OpenAI-compatible API, such as http://localhost:8000/v1")
    add("--key-variable", default="", metavar="NAME", help="the environment variable with its key")
    add_settings(parser)


def run_command(args: argparse.Namespace) -> int:
    stderr = Console(stderr=True)
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        task = progress.add_task("Sampling", total=args.documents)
        result = api.evaluate_policy(
            args.source,
            output_directory=args.out,
            overrides=args.settings,
            documents=args.documents,
            episodes=args.episodes,
            endpoint=args.endpoint,
            key_variable=args.key_variable,
            on_group=lambda _: progress.advance(task),
        )
    if args.json:
        print(json.dumps(result.record.model_dump(include={"episodes", "errors", "metrics"})))
    else:
        _print_result(result, max(0, args.transcripts))
    return 0


def _print_result(result: EvalResult, transcript_count: int) -> None:
    console, record = Console(highlight=False, markup=False, emoji=False), result.record
    for group in result.groups[:transcript_count]:
        console.print(_format_transcript(group.episodes[0]), soft_wrap=True)
    heading = (
        f"{_describe_policy(record.config)}: {record.episodes} episodes of {len(result.groups)} held-out documents"
    )
    console.print(escape_control_characters(heading), soft_wrap=True)
    console.print(_build_table(result))
    if errors := [episode.error for group in result.groups for episode in group.episodes if not episode.scored]:
        console.print(
            escape_control_characters(f"{len(errors)} episodes failed and are left out. The first: {errors[0]}")
        )


def _describe_policy(config: RunConfig) -> str:
    if config.adapter == WARM_START_ADAPTER:
        return f"{config.model}, a warm-started proxy for the 1B model"
    return f"{config.model} with the adapter of {config.adapter}" if config.adapter else config.model


def _build_table(result: EvalResult) -> Table:
    table, labels = Table("metric", "", box=None), result.record.config.load_hooks().metric_labels
    for heading in ("mean", "95% interval", "range"):
        table.add_column(heading, justify="right")
    for name, estimate in result.record.metrics.items():
        is_rate = name in result.rate_names
        format_spec = ".1%" if is_rate else ".2f"
        interval = " to ".join(format(bound, format_spec) for bound in estimate["interval"] or ())
        value_range = "" if is_rate else f"{estimate['lowest']:.2f} to {estimate['highest']:.2f}"
        mean = format(estimate["mean"], format_spec)
        table.add_row(escape_control_characters(name), labels.get(name, ""), mean, interval, value_range)
    return table


def _format_transcript(episode: Episode) -> str:
    outcome = episode.error if episode.reward is None else f"reward {episode.reward:.2f}"
    lines = [escape_control_characters(f"Document {episode.group}: {episode.stop_reason}, {outcome}")]
    for index, message in enumerate(episode.messages):
        role = "model" if index % 2 else "task "
        lines += [f"  {role} | {escape_control_characters(line)}" for line in message.split("\n")]
    return "\n".join(lines) + "\n"
