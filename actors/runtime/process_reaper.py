"""Cleanup after a driver that was killed, whose Ray agents would otherwise wait many minutes for their head."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def reap_on_exit(processes: set[psutil.Process], temporary_directory: str) -> Iterator[None]:
    """If this process dies inside the block, a subprocess kills `processes` and deletes `temporary_directory`."""
    command = [sys.executable, "-P", __file__, temporary_directory, *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def list_descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _kill_orphans(temporary_directory: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))  # psutil records the start time, so a reused pid is not killed
    sys.stdin.read()  # returns when the driver exits
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(temporary_directory, ignore_errors=True)


if __name__ == "__main__":
    _kill_orphans(*sys.argv[1:])
