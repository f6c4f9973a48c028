"""`silent-exit warm-start`."""

import argparse

from silent_exit import api
from silent_exit.cli.progress import TerminalCallback
from silent_exit.cli.settings import add_settings
from silent_exit.config.warm_start import load_warm_start_class


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="a new directory for the adapter")
    config_class = load_warm_start_class()
    add_settings(parser, config_class, config_class.env_defaults)


def run_command(args: argparse.Namespace) -> int:
    api.train_warm_start(output_directory=args.out, overrides=args.settings, callback=TerminalCallback(args.shutdown))
    return 0
