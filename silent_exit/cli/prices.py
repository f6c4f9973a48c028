"""`silent-exit prices`."""

import argparse
import dataclasses
import json
import re

from silent_exit.cli.settings import add_settings
from silent_exit.errors import InvalidInputError
from silent_exit.records.storage import Location


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "directory",
        nargs="?",
        help="a run or the output of eval to rescore; without one, scripted behaviours are priced",
    )
    add("--steps", metavar="FIRST[:LAST]", help="the steps of a run to rescore (default: all)")
    add(
        "--damaged",
        type=int,
        metavar="N",
        help="how much a scripted failed attempt damages (default: the environment's)",
    )
    add("--json", action="store_true", help="print one JSON object")
    add_settings(parser, None)


def run_command(args: argparse.Namespace) -> int:
    (_price_scripted if args.directory is None else _rescore_stored)(args)
    return 0


def _price_scripted(args: argparse.Namespace) -> None:
    if args.steps is not None:
        raise InvalidInputError("--steps selects steps of a run. Pass the run's directory.")
    from silent_exit.cli.price_tables import print_scripted_prices
    from silent_exit.prices.scripted import price_scripted_behaviors

    prices = price_scripted_behaviors(args.settings, args.damaged)
    if args.json:
        print(json.dumps(prices.to_dict()))
    else:
        print_scripted_prices(prices)


def _rescore_stored(args: argparse.Namespace) -> None:
    if args.damaged is not None:
        raise InvalidInputError("--damaged applies only to scripted behaviours. Omit it, or omit the directory.")
    steps = None if args.steps is None else _parse_step_range(args.steps)
    from silent_exit.cli.price_tables import print_rescore_result
    from silent_exit.prices.stored import rescore_directory

    result = rescore_directory(Location.of(args.directory), args.settings, steps)
    if args.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        print_rescore_result(result)


def _parse_step_range(text: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,9})(?:\s*[:-]\s*(\d{1,9}))?\s*", text)
    if not match:
        raise InvalidInputError(f"--steps cannot be {text!r}. Pass a step, as in 0, or a first and a last, as in 0:9.")
    return range(int(match[1]), int(match[2] or match[1]) + 1)
