"""`silent-exit fork`."""

import argparse

from silent_exit import api
from silent_exit.cli.progress import TerminalCallback
from silent_exit.cli.settings import add_settings
from silent_exit.cli.train import print_run_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("parent", metavar="RUN", help="the run to continue from; it is only read")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the fork's directory or s3:// URI; it resumes there"
    )
    parser.add_argument(
        "--at", type=int, metavar="STEP", help="default: just after the first alarm, or else the latest"
    )
    add_settings(parser)


def run_command(args: argparse.Namespace) -> int:
    with TerminalCallback(args.shutdown) as callback:
        result = api.fork_run(
            args.parent, output_directory=args.out, overrides=args.settings, step=args.at, callback=callback
        )
    return print_run_result(result, args)
