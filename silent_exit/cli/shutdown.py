"""SIGINT and SIGTERM. During training the first requests a stop after the current step, and a second stops at once."""

import os
import shlex
import signal
from collections.abc import Sequence
from types import FrameType
from typing import Self

from silent_exit.redaction import redact_settings


class ShutdownHandler:
    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv
        self.received_signal: int | None = None
        self.graceful = False
        """Whether a step is in progress that is worth finishing."""
        self.has_interrupted = False
        """Whether it has raised KeyboardInterrupt, which a library may have turned into another exception."""

    def __enter__(self) -> Self:
        signals = (signal.SIGINT, signal.SIGTERM)
        self._previous_handlers = {number: signal.signal(number, self._handle_signal) for number in signals}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _handle_signal(self, number: int, _frame: FrameType | None) -> None:
        is_repeated, self.received_signal = self.received_signal is not None, number
        if is_repeated or not self.graceful:
            self.has_interrupted = True
            raise KeyboardInterrupt
        os.write(
            2, b"\nStopping after this step. A second Ctrl-C stops at once, and loses steps without a checkpoint.\n"
        )

    @property
    def exit_code(self) -> int:
        """The shell's code for the signal, so that no scheduler treats the work as finished."""
        return 128 + (self.received_signal or signal.SIGINT)

    def print_resume_command(self, progress: str = "") -> None:
        arguments = []
        for previous, argument in zip(["", *self._argv], self._argv, strict=False):
            flag, equals, value = argument.partition("=") if argument.startswith("--") else (previous, "", argument)
            redacted = redact_settings(value, flag if flag.startswith("--") else "")
            arguments.append(argument if redacted == value else flag + equals + redacted if equals else redacted)
        print(f"Stopped{progress}. To resume, run the same command:\n  {shlex.join(['silent-exit', *arguments])}")
