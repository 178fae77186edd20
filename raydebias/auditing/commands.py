"""The commands that follow an audit."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from raydebias.config.document import PATH_KEYS
from raydebias.config.sections import DataSpec
from raydebias.store.folder import Folder


@dataclass(frozen=True)
class Commands:
    data: DataSpec
    settings: list[str]  # The audit's `--set` values, which they repeat.
    out: Folder
    compared: Path | None

    def again(self, changes: Mapping[str, str] | None = None) -> str:
        compare = ["--compare", str(self.compared)] if self.compared else []
        return self._command(["audit"], [*compare, "--out", str(self.out)], changes)

    def search(self, changes: Mapping[str, str] | None = None, flags: Sequence[str] = ()) -> str:
        return self._command(["tune", "--space", "own_images"], flags, changes)

    def _command(self, start: list[str], flags: Sequence[str], changes: Mapping[str, str] | None) -> str:
        values = {}
        for text in self.settings:
            key, _, value = text.partition("=")
            key = key.strip()
            # A path that was typed from one folder must work from any.
            whole = getattr(self.data, key.removeprefix("data.")) if key in PATH_KEYS else None
            values[key] = whole or value
        values |= changes or {}
        words = ["raydebias", *start, "--data", self.data.source, *flags]
        for key in values:
            words += ["--set", f"{key}={values[key]}"]
        return shlex.join(words)
