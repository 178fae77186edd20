"""A folder on a disk or in a bucket, in which files appear whole or not at all."""

import contextlib
import itertools
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyarrow import fs

from raydebias.errors import InputError, LeaseLostError
from raydebias.progress import log
from raydebias.store import layout
from raydebias.store.bucket import Bucket, Result, bucket_at
from raydebias.store.cache import PARTIAL

# How long one look at a lease allows writing.
LEASE_CHECK_SECONDS = 1.0
DOWNLOAD_BYTES = 2**24
OPEN_ELSEWHERE = (5, 32)  # Windows's codes.
_lease_seen: dict[str, float] = {}


def write_whole(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while a program such as Excel has the file open, so this waits until that closes it."""
    for attempt in itertools.count():
        try:
            partial.replace(path)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in OPEN_ELSEWHERE or not os.access(path, os.W_OK):
                raise
        if attempt == 1:
            log.warning("Another program has %s open. This goes on once it is closed.", path)
        time.sleep(1)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


@dataclass(frozen=True)
class Folder:
    location: str  # An absolute path, or an s3:// or gs:// address.
    # The folder that holds a lease, and the token without which no process may change anything in it.
    lease: tuple[str, str] | None = field(default=None, compare=False)

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> "Folder":
        text = os.fspath(location).removeprefix("file://")
        if "://" not in text:
            return cls(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111
        if not text.startswith(("s3://", "gs://")) or not all(text[5:].rstrip("/").split("/")):
            raise InputError(f"'{text}' is not a folder, an s3://bucket/name or a gs://bucket/name.")
        return cls(text.rstrip("/"))

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, location=f"{self.location}/{name}")

    @property
    def name(self) -> str:
        return Path(self.location).name

    @property
    def parent(self) -> "Folder":
        return Folder(os.path.dirname(self.location))  # noqa: PTH120 (a Path would join an address's two slashes)

    @property
    def remote(self) -> bool:
        return "://" in self.location

    @property
    def write_interval(self) -> float:
        """The seconds that `write` leaves between two writes of one file."""
        return self._bucket.write_interval if self.remote else 0

    def check_lease(self) -> None:
        if self.lease and time.time() > _lease_seen.get(self.lease[1], 0) + LEASE_CHECK_SECONDS:
            root, token = self.lease
            now = time.time()
            holder = Folder(root).read_json(layout.LEASE) or {}
            if holder.get("token") != token:
                raise LeaseLostError(f"Another search took over {root}, so this one has stopped.")
            _lease_seen[token] = now

    @property
    def _bucket(self) -> Bucket:
        return bucket_at(self.bucket_address)

    @property
    def bucket_address(self) -> str:
        return "/".join(self.location.split("/")[:3])

    def _path(self, name: str = "") -> str:
        """As Arrow takes it."""
        return f"{self.location}/{name}".rstrip("/").rpartition("://")[2]

    def _ask(self, call: Callable[[fs.FileSystem], Result]) -> Result:
        if not self.remote:
            return call(fs.LocalFileSystem())
        return self._bucket.retrying(lambda: call(self._bucket.system))

    def read(self, name: str) -> bytes | None:
        """A file's contents, or None where there is no such file."""
        if self.remote:
            return self._bucket.read(self._path(name))
        try:
            return Path(self._path(name)).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def download(self, name: str, path: Path) -> None:
        def copy(system: fs.FileSystem) -> None:
            with system.open_input_stream(self._path(name), compression=None) as source, path.open("wb") as file:
                shutil.copyfileobj(source, file, DOWNLOAD_BYTES)

        self._ask(copy)

    def read_json(self, name: str) -> Any:
        data = self.read(name)
        if data is None:
            return None
        try:
            return json.loads(data)
        except ValueError as error:
            raise InputError(
                f"{self}/{name} is damaged: {error}. Restore it, or delete it to have it made again."
            ) from None

    def write(self, name: str, data: bytes) -> None:
        if self.remote:
            self._bucket.write(self._path(name), data, self.check_lease)
        else:
            write_whole(Path(self._path(name)), data)

    def check_writable(self) -> None:
        """So that a command fails before its work, not after."""
        if not self.remote:
            nearest = next(
                path for path in (Path(self.location), *Path(self.location).parents) if os.path.lexists(path)
            )
            try:
                tempfile.TemporaryFile(dir=nearest).close()
            except OSError as error:
                raise InputError(f"Cannot write to {self}: {error.strerror}. Use another --out.") from None

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json_bytes(value))

    def exists(self, name: str) -> bool:
        return self.info(name).type != fs.FileType.NotFound

    def has_contents(self, name: str) -> bool:
        return bool(self.info(name).size)

    def info(self, name: str) -> fs.FileInfo:
        return self._ask(lambda system: system.get_file_info(self._path(name)))

    def files(self) -> list[str]:
        """Every file below this folder, by its path from here."""
        return sorted(self.listing())

    def listing(self, recursive: bool = True) -> dict[str, fs.FileInfo]:
        path = self._path()
        below = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        found = self._ask(lambda system: system.get_file_info(below))
        return {item.path[len(path) + 1 :]: item for item in found if item.is_file}

    def folders(self) -> list["Folder"]:
        """Those directly in this one."""
        if self.location.startswith("gs://"):  # There Arrow lists only the folders that it made itself.
            return [self / name for name in sorted({name.split("/")[0] for name in self.listing() if "/" in name})]
        inside = fs.FileSelector(self._path(), allow_not_found=True)
        found = self._ask(lambda system: system.get_file_info(inside))
        return [self / item.base_name for item in found if item.type == fs.FileType.Directory]

    def remove(self, name: str) -> None:
        def delete(system: fs.FileSystem) -> None:
            self.check_lease()
            with contextlib.suppress(FileNotFoundError):
                system.delete_file(self._path(name))

        self._ask(delete)
        if not self.remote:  # As in a bucket, a folder goes with its last file.
            with contextlib.suppress(OSError):
                Path(self._path(name)).parent.rmdir()
