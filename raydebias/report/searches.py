"""Where searches stand, and how one is followed and stopped from outside: all through their folders."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from raydebias.errors import InputError, RunError
from raydebias.progress import Progress
from raydebias.report.summary import Summary
from raydebias.store import layout
from raydebias.store.activity import SILENT_SECONDS, Activity, default_root, joined_folders, read_activity, user
from raydebias.store.folder import Folder
from raydebias.store.output import Output

STATES = ("complete", "pruned", "failed", "running")
COLUMNS = ["search", "owner", "started (UTC)", "state", "progress", "best score", "used"]
READERS = 16  # Each of a bucket's files takes a round trip.
LOOK_SECONDS = 1.0


@dataclass(frozen=True)
class Standing:
    state: str
    progress: str
    activity: Activity | None

    @classmethod
    def of(cls, out: Folder) -> "Standing":
        activity = read_activity(out)
        if activity and activity.alive:
            return cls("running", activity.progress, activity)
        status = out.read_json(layout.STATUS) or {}
        state = status.get("state", "starting")
        if state == "running" and time.time() > status["updated"] + SILENT_SECONDS:
            state = "killed"
        if activity and activity.state != "ended" and state != "finished":
            state = "killed" if activity.state == "running" else activity.state
        progress = str(Progress(status["task"], status["done"], status["total"])) if status else ""
        return cls(state, progress, activity)


def describe_usage(activity: Activity) -> str:
    hours = f"{activity.node_hours:,.2f} node-hours"
    return hours if activity.dollars is None else f"{hours}, ${activity.dollars:,.2f}"


def is_search(out: Folder) -> bool:
    return out.exists(layout.ACTIVITY) or out.exists(layout.STUDY)


def find_search(name: str) -> Folder:
    """By its folder, or by its name under the default one."""
    places = [Folder.at(name)]
    if "/" not in name.rstrip("/"):
        places.append(default_root() / name.rstrip("/"))
    for out in places:
        if is_search(out):
            return out
    raise InputError(f"There is no search in {name}. `raydebias searches` lists them.")


def searches_table(place: str | None) -> list[list[str]]:
    """A header, and a row for each search in the place, the oldest first."""
    root = Folder.at(place) if place else default_root()
    if place and not root.exists(""):
        raise InputError(f"{root} does not exist.")
    folders = [root] if is_search(root) else root.folders()
    if not place:
        folders += joined_folders()
    with ThreadPoolExecutor(READERS) as readers:
        rows = filter(None, readers.map(_row, dict.fromkeys(folders)))
        return [COLUMNS, *sorted(rows, key=lambda row: (row[2], row[0]))]


def _row(out: Folder) -> list[str] | None:
    try:
        if not is_search(out):
            return None
        standing = Standing.of(out)
        best = _best(out)
    except (InputError, OSError):  # `status` names the fault, and the others are still listed.
        return [str(out), "", "", "unreadable", "", "", ""]
    activity = standing.activity
    progress = standing.progress.partition(", best ")[0]
    if activity is None:
        return [str(out), "", "", standing.state, progress, best, ""]
    started = time.strftime("%Y-%m-%d %H:%M", time.gmtime(activity.started))
    return [str(out), activity.owner, started, standing.state, progress, best, describe_usage(activity)]


def _best(out: Folder) -> str:
    trials = [row for row in Output(str(out)).trials if row["state"] == "complete"]
    best = max(trials, key=lambda row: row["objective"], default=None)
    return f"{best['objective']:.3f} ({best['label']})" if best else ""


def stop(out: Folder) -> str:
    """Waits until the search has ended, and says how it stands."""
    standing = Standing.of(out)
    if standing.state != "running":
        if standing.activity and standing.activity.state == "running":  # This machine's clock may be ahead of its.
            out.write_json(layout.STOP, user())
            return f"The search in {out} has been silent for a minute. If it still runs, it stops now."
        return f"The search in {out} is not running. Its state: {standing.state}."
    out.write_json(layout.STOP, user())
    deadline = time.monotonic() + 2 * SILENT_SECONDS
    while (standing := Standing.of(out)).state == "running":
        if time.monotonic() > deadline:
            raise RunError(f"The search in {out} has not stopped yet. It does so once its present step ends.")
        time.sleep(LOOK_SECONDS)
    if standing.state == "finished":
        return f"The search in {out} has finished."
    return f"The search in {out} has stopped. The command that began it resumes it."


def follow(out: Folder) -> Iterator[str]:
    """The log so far, and then what is added until the search ends."""
    shown = 0
    while True:
        state = Standing.of(out).state
        text = (out.read(layout.SEARCH_LOG) or b"").decode(errors="replace")
        yield text[shown:]
        shown = max(shown, len(text))
        if state != "running":
            yield f"{out}: {state}\n"
            return
        time.sleep(LOOK_SECONDS)


def study_table(summary: Summary) -> list[list[str]]:
    rows = [["study", "trials", *STATES, "best objective", "final runs"]]
    for entry in summary.entries:
        counts: Counter[str] = Counter(row.state for row in entry.trials)
        best = max((row.objective or 0 for row in entry.trials if row.state == "complete"), default=None)
        numbers = [entry.study.budget, *(counts[state] for state in STATES)]
        finals = f"{len(entry.finals)}/{entry.study.final_seeds}"
        rows.append([entry.name, *map(str, numbers), "–" if best is None else f"{best:.3f}", finals])
    return rows
