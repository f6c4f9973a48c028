"""Files in a local directory or under an s3:// URI, through one `pyarrow.fs` interface."""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self
from urllib.parse import parse_qsl, urlsplit

from silent_exit.errors import InvalidInputError

if TYPE_CHECKING:
    from pyarrow import fs

type PathLike = str | os.PathLike[str] | Location

_TEMPORARY_NAME = re.compile(r".+\.[0-9a-f]{8}\.partial")
_S3_TIMEOUT_SECONDS = 60  # the SDK's default is 3, which a busy server exceeds
_S3_OPTIONS = ("endpoint_override", "scheme", "region")


def is_temporary_file(name: str) -> bool:
    """Whether an interrupted `Location.write_bytes` left a file of this name."""
    return bool(_TEMPORARY_NAME.fullmatch(name))


@functools.cache
def _get_file_system(remote: bool, query: str) -> fs.FileSystem:
    from pyarrow import fs

    if not remote:
        return fs.LocalFileSystem()
    # Without a region, the AWS SDK asks the cloud's metadata service for one.
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return fs.S3FileSystem(**{"region": region, **dict(parse_qsl(query))}, request_timeout=_S3_TIMEOUT_SECONDS)


@dataclass(frozen=True)
class Location:
    """A file or directory. It holds no credentials, so it is safe to print, store and send to a worker."""

    path: str
    remote: bool = False
    query: str = ""

    @classmethod
    def of(cls, path: PathLike) -> Location:
        if isinstance(path, Location):
            return path
        text = os.fspath(path)
        if "://" not in text:
            return cls(os.path.abspath(os.path.expanduser(text)))
        uri = urlsplit(text)
        if uri.scheme != "s3" or not uri.netloc:
            raise InvalidInputError(
                f"A path must be local or s3://bucket/prefix, and this {uri.scheme}:// URI is neither."
            )
        if "@" in text or any(key not in _S3_OPTIONS for key, _ in parse_qsl(uri.query)):
            raise InvalidInputError(
                f"An s3:// URI takes no credentials, and no options but {', '.join(_S3_OPTIONS)}. "
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment."
            )
        return cls((uri.netloc + uri.path).rstrip("/"), True, uri.query)

    def __str__(self) -> str:
        return f"s3://{self.path}{'?' * bool(self.query)}{self.query}" if self.remote else self.path

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    @property
    def _file_system(self) -> fs.FileSystem:
        return _get_file_system(self.remote, self.query)

    def is_file(self) -> bool:
        return bool(self._file_system.get_file_info(self.path).is_file)

    def list_directory(self) -> list[str]:
        """The sorted names of its entries. Empty if it is not a directory."""
        from pyarrow import fs

        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(entry.base_name for entry in self._file_system.get_file_info(fs.FileSelector(self.path)))
        return []

    def read_bytes(self) -> bytes:
        with self._file_system.open_input_stream(self.path, compression=None) as stream:
            return bytes(stream.read())

    def write_bytes(self, *parts: bytes | memoryview) -> None:
        """Replace the file atomically, creating its directory if needed."""
        if self.remote:
            # Closing a stream commits what it holds, even after an exception. So the parts are validated first, and
            # uploaded on a thread that KeyboardInterrupt cannot reach. pyarrow commits nothing after a failed request.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(self._upload, [memoryview(part) for part in parts]).result()
            return
        os.makedirs(self.parent.path, exist_ok=True)
        temporary = self.parent / f"{self.name}.{uuid.uuid4().hex[:8]}.partial"
        try:
            temporary._write_and_sync("wb", parts)
            self._file_system.move(temporary.path, self.path)
        finally:
            temporary.remove()

    def append_bytes(self, data: bytes) -> None:
        if self.remote:  # S3 has no append
            self.write_bytes(self.read_bytes() if self.is_file() else b"", data)
        else:
            self._write_and_sync("ab", [data])

    def _upload(self, parts: list[memoryview]) -> None:
        with self._file_system.open_output_stream(self.path, compression=None) as stream:
            stream.writelines(parts)

    def _write_and_sync(self, mode: str, parts: Iterable[bytes | memoryview]) -> None:
        """pyarrow's local streams cannot fsync, which a committed step needs to survive a power failure."""
        with open(self.path, mode) as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())

    def remove(self) -> None:
        """Delete a file, or a directory and its contents. It may be missing already."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_file():
                self._file_system.delete_file(self.path)
            elif self._file_system.get_file_info(self.path).type.name == "Directory":
                self._file_system.delete_dir(self.path)

    def copy_to(self, target: Location) -> None:
        """Copy a file, or a directory and its contents. Unlike `pyarrow.fs.copy_files`, it is atomic per file."""
        if self.is_file():
            target.write_bytes(self.read_bytes())
            return
        for name in self.list_directory():
            (self / name).copy_to(target / name)
