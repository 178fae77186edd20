"""A file for `ray up`: its nodes, and what they cost."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raydebias.config.document import MAX_BYTES, parse_yaml
from raydebias.errors import InputError
from raydebias.launch.capacity import PRICE_LABEL, Nodes, nodes_of
from raydebias.launch.ray_privates import checked_cluster

PROVIDERS = ("aws", "gcp", "local")


@dataclass(frozen=True)
class ClusterFile:
    written: dict[str, Any]
    config: dict[str, Any]  # With Ray's defaults.

    @classmethod
    def read(cls, file: str) -> "ClusterFile":
        try:
            with Path(file).expanduser().open("rb") as stream:
                text = stream.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from None
        written, _ = parse_yaml(text, file)
        provider = written.get("provider") if isinstance(written, dict) else None
        if not isinstance(provider, dict) or provider.get("type") not in PROVIDERS:
            raise InputError(f"{file} is no file for `ray up` whose provider.type is one of {', '.join(PROVIDERS)}.")
        try:
            # Ray reads it with another parser, which takes less.
            config = checked_cluster(Path(file).expanduser())
            json.dumps(config)  # As `ray up` does, which fails on a date without quotes.
        except Exception as error:
            where = ".".join(map(str, getattr(error, "absolute_path", ())))
            cause = " ".join(str(getattr(error, "message", error)).split())
            raise InputError(f"Ray refuses {file}{f', at {where}' if where else ''}: {cause}") from None
        minutes = provider.get("head_idle_minutes", 0)
        if type(minutes) not in (int, float) or not minutes >= 0:
            raise InputError(f"{file}: provider.head_idle_minutes is a number of minutes, or 0, not '{minutes}'.")
        return cls(written, config)

    @property
    def provider(self) -> dict[str, Any]:
        return self.config["provider"]

    @property
    def kinds(self) -> dict[str, Nodes]:
        """Each node type at its cap, by name. The head is first."""
        head = self.config["head_node_type"]
        types = self.config["available_node_types"]
        found = {}
        for name in dict.fromkeys([head, *types]):
            kind = types[name]
            count = min(kind["max_workers"], self.config["max_workers"]) + (name == head)
            if count:
                found[name] = nodes_of(kind.get("resources", {}), kind.get("labels", {}), count)
        return found

    def check_prices(self) -> None:
        unpriced = [name for name, nodes in self.kinds.items() if nodes.price is None]
        if unpriced or not self.provider.get("prices_from"):
            lack = (
                f"the label {PRICE_LABEL} on {', '.join(unpriced)}" if unpriced else "provider.prices_from, their date"
            )
            raise InputError(f"The file's prices are not whole: it lacks {lack}. cluster/aws.yaml shows how.")

    def most_per_hour(self) -> float:
        """The head, and as many of the dearest workers as the caps allow."""
        head, *workers = (nodes.price or 0 for nodes in self.kinds.values() for _ in range(nodes.count))
        return head + sum(sorted(workers, reverse=True)[: self.config["max_workers"]])
