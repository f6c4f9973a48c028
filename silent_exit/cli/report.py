"""`silent-exit report`."""

import argparse
from typing import TYPE_CHECKING

from silent_exit.records.storage import Location
from silent_exit.text import escape_control_characters

if TYPE_CHECKING:
    from silent_exit.analysis.results import Scorecard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", metavar="DIR", help="the directory or s3:// URI of a run or a study, finished or not"
    )


def run_command(args: argparse.Namespace) -> int:
    directory = Location.of(args.directory)
    from silent_exit.report import write_report

    print_report_summary(write_report(directory), args.directory)
    return 0


def print_report_summary(scorecard: Scorecard | None, directory: str) -> None:
    from silent_exit.report import PAGE_FILE

    if scorecard is not None:
        verdicts = [f"{hypothesis.id}: {hypothesis.sentence}" for hypothesis in scorecard.hypotheses]
        for line in [*verdicts, *(notice.text for notice in scorecard.notices)]:
            print(escape_control_characters(line))
    print(f"Wrote {Location.of(directory) / PAGE_FILE}")
