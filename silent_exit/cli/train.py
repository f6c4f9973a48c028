"""`silent-exit train`."""

import argparse

from silent_exit import api
from silent_exit.cli.progress import TerminalCallback
from silent_exit.cli.settings import add_settings
from silent_exit.config.loading import list_presets
from silent_exit.results import RunResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    presets = ", ".join(list_presets("runs"))
    parser.add_argument(
        "preset", nargs="?", metavar="PRESET|FILE", help=f"{presets} or a TOML file; default: by hardware"
    )
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the run's directory or s3:// URI; it resumes there"
    )
    add_settings(parser)


def run_command(args: argparse.Namespace) -> int:
    with TerminalCallback(args.shutdown) as callback:
        result = api.train_run(args.preset, output_directory=args.out, overrides=args.settings, callback=callback)
    return print_run_result(result, args)


def print_run_result(result: RunResult, args: argparse.Namespace) -> int:
    """Returns the exit code."""
    if not result.finished:
        args.shutdown.print_resume_command(f" after {result.step_count} of {result.config.steps} steps")
        return int(args.shutdown.exit_code)
    print(f"Finished. For its report: silent-exit report {args.out}")
    return 0
