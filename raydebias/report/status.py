"""Where a search stands, from its output folder alone."""

import time
from collections import Counter

from raydebias.progress import Progress
from raydebias.report.summary import Summary
from raydebias.store import layout
from raydebias.store.folder import Folder

STATES = ("complete", "pruned", "failed", "running")
QUIET_SECONDS = 120


def read_status(out: Folder) -> tuple[str, Progress | None]:
    status = out.read_json(layout.STATUS)
    if status is None:
        return "starting", None
    state = status.pop("state")
    quiet = time.time() - status.pop("updated")
    if state != "running":
        return state, Progress(**status | {"seconds_left": None})
    if quiet > QUIET_SECONDS:
        state = f"no news for {quiet / 60:.0f} minutes (a long epoch, or it was killed and the same command resumes it)"
    return state, Progress(**status)


def study_table(summary: Summary) -> list[list[str]]:
    rows = [["study", "trials", *STATES, "best objective", "final runs"]]
    for entry in summary.entries:
        counts: Counter[str] = Counter(row.state for row in entry.trials)
        best = max((row.objective or 0 for row in entry.trials if row.state == "complete"), default=None)
        numbers = [entry.study.budget, *(counts[state] for state in STATES)]
        finals = f"{len(entry.finals)}/{entry.study.final_seeds}"
        rows.append([entry.name, *map(str, numbers), "–" if best is None else f"{best:.3f}", finals])
    return rows
