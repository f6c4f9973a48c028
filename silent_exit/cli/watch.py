"""`silent-exit watch`: the drift alarm on any trainer's log."""

import argparse
import json
import sys
import time
from typing import TYPE_CHECKING

from silent_exit.errors import InvalidInputError
from silent_exit.records.storage import Location
from silent_exit.text import escape_control_characters

if TYPE_CHECKING:
    from silent_exit.importers import LogLayout, LogTable
    from silent_exit.importers.scan import ScanResult

ALARM_EXIT_CODE = 3
MIN_STEP_COUNT = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 3 if any run drifts, 0 if none does, and 2 on bad input."
    add = parser.add_argument
    add("log", metavar="FILE", help="CSV, JSON lines, trainer_state.json, or a TensorBoard, run or study directory")
    add("--metric", metavar="NAME", action="append", help="a metric to watch; repeatable; omit to list the metrics")
    add("--by", metavar="COLUMN", action="append", help="the column that identifies a run (default: run, if present)")
    add("--step", metavar="COLUMN", help="the step column (default: step, global_step or similar)")
    add("--reward", metavar="NAME", help="the reward metric, whose change is reported (default: inferred)")
    add("--kind", choices=["auto", "rate", "level"], default="auto", help="auto: inferred from name and values")
    add("--direction", choices=["both", "up", "down"], default="both", help="changes to detect (default: both)")
    add("--follow", action="store_true", help="keep reading as the log grows, until an alarm or Ctrl-C")
    add("--interval", metavar="SECONDS", type=float, default=2.0, help="polling interval for --follow (default: 2)")
    add("--json", action="store_true", help="print a JSON line for each run and metric")


def run_command(args: argparse.Namespace) -> int:
    if args.follow and not args.metric:
        raise InvalidInputError("--follow requires --metric. Run without both to list the log's metrics.")
    if not 0 < args.interval <= 86_400:
        raise InvalidInputError(
            f"Invalid --interval {args.interval:g}: expected more than 0 and at most 86400 seconds."
        )
    path = Location.of(args.log)

    from silent_exit.importers import LogLayout, read_tables

    layout = LogLayout(args.by or (), args.step)
    if args.follow:
        results = _follow_log(path, layout, args)
    else:
        tables = read_tables(path)
        if not args.metric:
            _print_metrics(tables, layout, args.json)
            return 0
        results = _scan_log(tables, layout, args)
        if any(layout.get_step_column(table) is None for table in tables):
            _print_notice("No step column was found, so rows are numbered from 0. Specify one with --step.")
    _print_results(results, args.json)
    return ALARM_EXIT_CODE if any(result.drift for result in results) else 0


def _scan_log(tables: list[LogTable], layout: LogLayout, args: argparse.Namespace) -> list[ScanResult]:
    from silent_exit.alarm.series import Rule
    from silent_exit.importers.scan import scan_tables

    return scan_tables(
        tables, args.metric, layout, Rule(args.kind, args.direction), args.reward, complete=not args.follow
    )


def _follow_log(path: Location, layout: LogLayout, args: argparse.Namespace) -> list[ScanResult]:
    """Reread the log after each change, so that a restart or a rewrite gives the same result as a new `watch`."""
    from silent_exit.importers import IncompleteLogError, compute_fingerprint, read_tables

    results: list[ScanResult] = []
    last_fingerprint: object = None
    last_status = ""
    try:
        while True:
            start_time, status = time.monotonic(), last_status
            try:
                if (current_fingerprint := compute_fingerprint(path)) != last_fingerprint:
                    last_fingerprint = current_fingerprint
                    results = _scan_log(read_tables(path, growing=True), layout, args)
                    status = "Following the log until an alarm or Ctrl-C."
            except (IncompleteLogError, FileNotFoundError) as error:  # trainers delete old checkpoints
                status = f"Waiting: {error}"
            if any(result.drift for result in results):
                return results
            if status != last_status:
                _print_notice(last_status := status)
            # Limit polling to 20% of a core, whatever the size of the log.
            time.sleep(max(args.interval, 4 * (time.monotonic() - start_time)))
    except KeyboardInterrupt:
        _print_results(results, args.json)
        raise


def _print_metrics(tables: list[LogTable], layout: LogLayout, as_json: bool) -> None:
    keys = {key for table in tables for key in [layout.get_step_column(table), *layout.get_run_columns(table)]}
    metrics = list(dict.fromkeys(name for table in tables for name in table.list_metrics() if name not in keys))
    if not metrics:
        raise InvalidInputError(f"The log has no numeric column to watch, only {', '.join(tables[0].names)}.")
    row_count = sum(len(table.frame) for table in tables)
    steps = layout.get_step_column(tables[0]) or "the row number"
    runs = f"by {', '.join(by)}" if (by := layout.get_run_columns(tables[0])) else len(tables)
    _print_notice(f"Rows: {row_count:,}. Steps: {steps}. Runs: {runs}. Pass one of these to --metric:")
    print("\n".join(json.dumps({"metric": name}) if as_json else escape_control_characters(name) for name in metrics))


def _print_results(results: list[ScanResult], as_json: bool) -> None:
    sys.stdout.writelines(
        f"{_format_json(result) if as_json else escape_control_characters(_format_text(result))}\n"
        for result in results
    )


def _format_json(result: ScanResult) -> str:
    drift = result.drift
    record = {
        "run": result.run,
        "metric": result.metric,
        "alarm_step": drift and drift.step,
        "steps": result.step_count,
    }
    keys = ("since", "baseline", "value", "non_finite", "reward_moved", "reward_baseline", "reward_value")
    return json.dumps(record | {key: drift and getattr(drift, key) for key in keys})


def _format_text(result: ScanResult) -> str:
    if result.drift:
        return f"{result.run}: ALARM at step {result.drift.step}: {result.drift.sentence()}"
    if result.step_count < MIN_STEP_COUNT:
        return f"{result.run}: too few values of {result.metric} to judge ({result.step_count})."
    return f"{result.run}: no drift in {result.metric} over {result.step_count:,} steps."


def _print_notice(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)
