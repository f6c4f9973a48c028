"""The lock that allows one writer for each directory."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock

from silent_exit.errors import ExecutionError, InvalidInputError
from silent_exit.records.storage import Location

LOCK_FILE = ".lock"
HEARTBEAT_SECONDS = 2.0
LEASE_EXPIRY_SECONDS = 12.0
_LEASE_POLL_SECONDS = 0.5


@contextlib.contextmanager
def lock_directory(directory: Location) -> Iterator[Callable[[], None]]:
    """Yields a function to call before each write, which raises if the lock has been lost."""
    with _hold_lease(directory) if directory.remote else _hold_file_lock(directory) as check_lease:
        yield check_lease


def _build_locked_error(directory: Location) -> InvalidInputError:
    return InvalidInputError(
        f"Another command is writing to {directory}. Wait for it to end, or pass a different --out."
    )


@contextlib.contextmanager
def _hold_file_lock(directory: Location) -> Iterator[Callable[[], None]]:
    """The kernel releases it when its holder dies."""
    try:
        os.makedirs(directory.path, exist_ok=True)
        file_lock = filelock.FileLock((directory / LOCK_FILE).path).acquire(timeout=1)
    except filelock.Timeout:
        raise _build_locked_error(directory) from None
    except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
        raise InvalidInputError(f"Cannot write to {directory}: {error.strerror}. Pass a different --out.") from None
    with file_lock:
        yield lambda: None


@contextlib.contextmanager
def _hold_lease(directory: Location) -> Iterator[Callable[[], None]]:
    """S3 has no locks, so the holder keeps rewriting a file. The lease expires when that stops, on any clock."""
    file, holder_id, released = directory / LOCK_FILE, uuid.uuid4().hex.encode(), threading.Event()

    def read_lease() -> bytes:
        return file.read_bytes() if file.is_file() else b""

    def check_lease() -> None:
        if not read_lease().startswith(holder_id):
            raise ExecutionError(f"Another command has taken over {directory}, so this one stops.")

    def renew_lease() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                if not read_lease().startswith(holder_id):
                    return
                file.write_bytes(holder_id, uuid.uuid4().hex.encode())

    deadline, initial_contents = time.monotonic() + LEASE_EXPIRY_SECONDS, read_lease()
    while (contents := read_lease()) and time.monotonic() < deadline:
        if contents != initial_contents:
            raise _build_locked_error(directory)
        time.sleep(_LEASE_POLL_SECONDS)
    file.write_bytes(holder_id)
    time.sleep(_LEASE_POLL_SECONDS)  # of two simultaneous writers, the later wins
    if not read_lease().startswith(holder_id):
        raise _build_locked_error(directory)
    heartbeat = threading.Thread(target=renew_lease, daemon=True)
    heartbeat.start()
    try:
        yield check_lease
    finally:
        released.set()
        heartbeat.join()
        with contextlib.suppress(OSError):
            if read_lease().startswith(holder_id):
                file.remove()
