"""The `silent-exit` command."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from silent_exit.cli.parser import CommandParser
from silent_exit.cli.shutdown import ShutdownHandler
from silent_exit.errors import ExecutionError, InvalidInputError
from silent_exit.redaction import redact_text

COMMANDS = {
    "train": "Train one run, or resume it.",
    "study": "Train arms x seeds on a shared pool, and test the hypotheses.",
    "report": "Write the report of a run or a study.",
    "eval": "Evaluate a model, a run's weights or an endpoint without training.",
    "prices": "Show what each behaviour earns, or rescore stored episodes.",
    "watch": "Detect drift in any trainer's log.",
    "fork": "Continue from a run's checkpoint under other settings.",
    "warm-start": "Train a starting adapter on an environment's demonstrations.",
}


class _VersionAction(argparse.Action):
    """Unlike argparse's own, it reads the package metadata only when the flag is passed."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(version("silent-exit"))
        parser.exit()


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Only the named command's module is imported. One that takes dotted flags gets them as `args.settings`."""
    root = argparse.ArgumentParser(
        "silent-exit", description="See what a reward really teaches.", suggest_on_error=True
    )
    root.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    subparsers = root.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=CommandParser)
    for name, summary in COMMANDS.items():
        parser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if argv and argv[0] == name:
            module = importlib.import_module(f"silent_exit.cli.{name.replace('-', '_')}")
            module.add_arguments(parser)
            parser.set_defaults(run_command=module.run_command)
            if parser.get_default("settings") is not None:
                return parser.parse_with_settings(argv[1:])
    return root.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    with ShutdownHandler(argv) as shutdown:
        try:
            args = parse_arguments(argv)
            args.shutdown = shutdown
            exit_code = int(args.run_command(args))
            sys.stdout.flush()
            return exit_code
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit
            return 128 + signal.SIGPIPE
        except BaseException as error:
            # Ctrl-C also reaches child processes, and libraries then raise errors of their own.
            if shutdown.has_interrupted or isinstance(error, KeyboardInterrupt):
                return shutdown.exit_code
            if not isinstance(error, InvalidInputError | ExecutionError | OSError):
                raise
            print(f"silent-exit: {redact_text(str(error))}", file=sys.stderr)
            return 2 if isinstance(error, InvalidInputError) else 1
