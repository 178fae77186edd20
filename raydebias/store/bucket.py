"""Arrow's clients for S3 and Google Cloud Storage, made to outlast an outage and to leave no part of an object."""

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pyarrow import fs

from raydebias.progress import log

Result = TypeVar("Result")

OUTAGE_SECONDS = 300.0
# After giving up or Ctrl-C, nothing is tried again for this long. Each step of stopping would otherwise wait anew.
STOPPING_SECONDS = 60.0
LONGEST_PAUSE_SECONDS = 10.0
READ_ATTEMPTS = 10
# Arrow raises a plain OSError for most faults, so only its words tell which may pass.
PASSING_FAULTS = (
    "SERVICE_UNAVAILABLE",
    "SLOW_DOWN",
    "THROTTLING",
    "INTERNAL_FAILURE",
    "REQUEST_TIMEOUT",
    "NETWORK_CONNECTION",
    "HTTP status 429",
    "HTTP status 5",
)


class Bucket:
    """Paths begin with the bucket's name."""

    write_interval = 0.0  # The seconds between two writes of one object.

    def __init__(self, address: str) -> None:
        self.address = address
        self._written: dict[str, float] = {}
        self._stopping_until = -math.inf
        self._warned = -math.inf
        self.has_answered = False

    @functools.cached_property
    def system(self) -> fs.FileSystem:
        return fs.FileSystem.from_uri(self.address)[0]

    def read(self, path: str) -> bytes | None:
        return self.retrying(lambda: self._read(path))

    def write(self, path: str, data: bytes, check: Callable[[], None]) -> None:
        """`check` raises if the write is no longer allowed."""

        def attempt() -> None:
            check()
            # Arrow commits an upload that an exception cuts short. No signal raises one in another thread.
            with ThreadPoolExecutor(1) as thread:
                # Ctrl-C during a thread's start leaves it unjoined, so it starts with nothing to write.
                thread.submit(lambda: None).result()
                thread.submit(self._write, path, data).result()

        time.sleep(max(self._written.get(path, -math.inf) + self.write_interval - time.monotonic(), 0))
        self.retrying(attempt)
        self._written[path] = time.monotonic()

    def retrying(self, call: Callable[[], Result]) -> Result:
        """Arrow's own retries end after a few seconds, and Ctrl-C cannot interrupt them."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        pause = 1.0
        try:
            while True:
                try:
                    result = call()
                    self.has_answered = True
                    return result
                except OSError as error:
                    if not self._may_pass(error) or time.monotonic() < self._stopping_until:
                        raise
                    if time.monotonic() >= deadline:
                        self._stopping_until = time.monotonic() + STOPPING_SECONDS
                        raise
                    self._warn(error)
                time.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        except KeyboardInterrupt:
            self._stopping_until = time.monotonic() + STOPPING_SECONDS
            raise

    def _warn(self, error: OSError) -> None:
        if time.monotonic() > self._warned + OUTAGE_SECONDS:
            self._warned = time.monotonic()
            log.warning("%s does not answer. Trying again for %g minutes: %s", self.address, OUTAGE_SECONDS / 60, error)

    def _may_pass(self, error: OSError) -> bool:
        return any(fault in str(error) for fault in PASSING_FAULTS)

    def _read(self, path: str) -> bytes | None:
        # Arrow asks for an object's size, and then for that many bytes. One that grew between the two is cut.
        for _ in range(READ_ATTEMPTS):
            try:
                with self.system.open_input_file(path) as file:
                    data = file.read()
            except FileNotFoundError:
                return None
            if self.system.get_file_info(path).size == len(data):
                return data
        raise OSError(f"{path} changed each time that it was read")

    def _write(self, path: str, data: bytes) -> None:
        with self.system.open_output_stream(path, compression=None) as file:
            file.write(data)


class GoogleBucket(Bucket):
    write_interval = 1.0  # Google refuses more.
    # Left alone, Arrow retries in silence for 15 minutes, even where it has no credentials.
    RETRY_SECONDS = 3

    @functools.cached_property
    def system(self) -> fs.FileSystem:
        return fs.FileSystem.from_uri(f"{self.address}?retry_limit_seconds={self.RETRY_SECONDS}")[0]

    def _may_pass(self, error: OSError) -> bool:
        gave_up = "Retry policy exhausted" in str(error)
        if "OAuth2 access token" in str(error):
            # With no credentials, the client asks a metadata server, which is not there. One that is there may be busy.
            no_server = "CURL error" in str(error) and not self.has_answered
            if no_server or not gave_up:
                raise PermissionError(
                    f"Google credentials for {self.address} were not found, or were refused. "
                    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
                ) from error
        return gave_up or isinstance(error, InterruptedError)

    def _read(self, path: str) -> bytes | None:
        # A stream is one request. A file is two, and Arrow fails if the object is rewritten between them.
        try:
            stream = self.system.open_input_stream(path, compression=None)
        except FileNotFoundError:
            return None
        with stream:
            try:
                return stream.read()
            except FileNotFoundError as error:  # A broken download is taken up again from the same generation.
                raise InterruptedError(f"{path} was rewritten while it was read") from error


@functools.cache
def bucket_at(address: str) -> Bucket:
    return GoogleBucket(address) if address.startswith("gs://") else Bucket(address)
