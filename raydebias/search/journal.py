"""Optuna's journal file, the only record of a search's trials."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from raydebias.errors import InputError


def parse_journal(data: bytes, where: object) -> list[dict[str, Any]]:
    """The whole lines. A crash or a full disk can cut the last one short."""
    try:
        return [json.loads(line) for line in data.split(b"\n")[:-1]]
    except ValueError as error:
        raise InputError(f"{where} is damaged: {error}.") from None


class MemoryJournal(BaseJournalBackend):
    def __init__(self, logs: list[dict[str, Any]]) -> None:
        self.logs = logs

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        return self.logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.logs += json.loads(json.dumps(logs))


class FileJournal(MemoryJournal):
    """Optuna's file format without its lock file, which would block the start after a kill -9.

    The output folder's lock already allows one writer. Entries reach the disk together, at `commit`.
    """

    def __init__(self, path: Path) -> None:
        path.touch()
        data = path.read_bytes()
        super().__init__(parse_journal(data, path))
        self.path = path
        self._written = len(self.logs)
        self._size = data.rfind(b"\n") + 1

    def commit(self) -> None:
        if self._written == len(self.logs):
            return
        lines = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in self.logs[self._written :])
        with self.path.open("rb+") as file:
            file.truncate(self._size)
            file.seek(self._size)
            file.write(lines.encode())
            file.flush()
            os.fsync(file.fileno())
        self._written = len(self.logs)
        self._size += len(lines)
