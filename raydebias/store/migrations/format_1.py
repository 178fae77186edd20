"""From format 1 to format 2."""

from typing import Any

from raydebias.store.migrations.editing import pin


def study(record: dict[str, Any]) -> None:
    pin(record, "data", "split_rule", "stratified")
    pin(record, "proxy", "kind", "gce")
    record["objective"] = record["space"]["search"]["objective"]
    record["spreads_bias"] = False
