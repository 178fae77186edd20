"""Keeps the output folder's tables, status and winners up with the search."""

import dataclasses
import time
from collections.abc import Sequence

from raydebias.config.plan import StudySpec
from raydebias.learners.base import EpochResult
from raydebias.progress import Progress, advance, log
from raydebias.search.boards import Boards
from raydebias.search.listener import Listener
from raydebias.search.study import Study
from raydebias.selection.effects import Effects, families
from raydebias.store import layout, tables
from raydebias.store.locked_output import LockedOutput
from raydebias.store.output import Manifest, StudyEntry, Winner
from raydebias.store.proxy_file import read_proxy
from raydebias.store.tables import ResultRow, Row, TrialRow
from raydebias.store.written import Written
from raydebias.trials.job import JobResult, Trial

# The tables are rewritten whole, so doing it for every event would make long searches quadratic.
PUBLISH_SECONDS = 2.0
LISTENERS: list[type[Listener]] = [Boards]


class ResultsWriter:
    def __init__(self, locked: LockedOutput, manifest: Manifest, trackers: Sequence[type[Listener]] = ()) -> None:
        self.locked = locked
        self.out = locked.out
        self.written = Written(locked.out)
        self.manifest = manifest
        self.trial_rows: dict[tuple[str, int], list[TrialRow]] = {}
        self._results: dict[str, Row] = {}
        self._published = 0.0
        self._journal_size = 0
        self.expects_gpu = False
        self.cause: BaseException | None = None  # Of this command's first failure.
        self._sound_proxies: set[str] = set()
        self.save_manifest()
        self._listeners = [listener(locked, manifest) for listener in (*LISTENERS, *trackers)]

    def _mirror_journal(self) -> None:
        """A bucket's journal may lag: a trial that it lacks is drawn and run again, and its files are swept."""
        path = self.locked.local / layout.JOURNAL
        size = path.stat().st_size if path.exists() else 0
        if size != self._journal_size:
            self.locked.mirror(path)
            self._journal_size = size

    def save_manifest(self) -> None:
        self._mirror_journal()  # It must hold the trial that the manifest names as a winner.
        for name in (layout.STUDY, layout.STUDY_BACKUP):
            self.out.write_json(name, self.manifest.as_dict())

    def keep_log(self, run: str, end: JobResult) -> None:
        if end.cause and self.cause is None:
            self.cause = end.cause.error
        if end.log and not end.fatal:
            self.out.write(f"{layout.LOGS}/{run}.txt", end.log.encode(errors="replace"))

    def where_logged(self, run: str) -> str:
        name = f"{layout.LOGS}/{run}.txt"
        return f"\n  Its log: {self.out}/{name}" if self.out.exists(name) else ""

    def forget_restarted(self) -> None:
        """Remove what studies left that had only failed, under code that has since been edited."""
        for name in self.manifest.restart:
            for kind in (layout.CHECKPOINTS, layout.LOGS, layout.MODELS, layout.TENSORBOARD):
                self.written.sweep(f"{kind}/{layout.slug(name)}")
            log.info("The code of %s has changed, so its failed runs start again.", name)
        if self.manifest.restart:
            self.manifest.restart = []
            self.save_manifest()

    def final_runs(self, study: str) -> dict[int, str]:
        """The seeds and names of the runs that test a study's winner."""
        entry = self.manifest.studies[study]
        seed = self.manifest.space["search"]["seed"]
        if entry.winner is None:
            return {}
        number = entry.winner.number
        seeds = [seed] if number is None else range(seed + 1, seed + 1 + entry.final_seeds)
        return {seed: layout.final_run(study, number, seed) for seed in seeds}

    def result(self, run: str) -> Row | None:
        if run not in self._results:
            found = (self.out / layout.MODELS / run).read_json(layout.RESULT)
            if found:
                self._results[run] = found
        return self._results.get(run)

    def has_results(self, study: str) -> bool:
        return any(map(self.result, self.final_runs(study).values()))

    def forget_failures(self, study: str) -> None:
        """A final run may have failed for lack of memory, so each new start tries it again."""
        for run in self.final_runs(study).values():
            if (self.result(run) or {}).get("error"):
                (self.out / layout.MODELS / run).remove(layout.RESULT)
                del self._results[run]

    def has_proxy(self, study: str) -> bool:
        """Whether the study's proxy is ready. The first time that it is, note what it found."""
        entry = self.manifest.studies[study]
        if entry.proxy in self._sound_proxies:
            return True
        stored = read_proxy(self.out / layout.PROXIES / entry.proxy)
        if stored is None:
            return False
        self._sound_proxies.add(entry.proxy)
        lacking = [each for each in self.manifest.studies.values() if each.proxy == entry.proxy and not each.findings]
        if not lacking:
            return True
        for each in lacking:
            each.findings = stored.summary
        self.manifest.hardware = stored.device
        self.manifest.precision = stored.precision
        if self.expects_gpu and stored.device.startswith("CPU"):
            log.warning("Ray gave a worker a GPU that torch cannot use, so it trains on its CPU. Check the driver.")
        self.save_manifest()
        log.debug("The proxy of %s found %s", study, stored.summary)
        return True

    def begin(self, trial: Trial, entry: StudyEntry) -> None:
        for listener in self._listeners:
            listener.begin(trial, entry)

    def epoch(self, trial: Trial, epoch: EpochResult) -> None:
        if epoch.note:
            log.warning("%s", epoch.note)
        for listener in self._listeners:
            listener.epoch(trial, epoch)

    def end(self, trial: Trial, state: str) -> None:
        result = self.result(trial.name) if trial.is_final else None
        for listener in self._listeners:
            listener.end(trial, state, result or {})

    def close(self) -> None:
        for listener in self._listeners:
            listener.close()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._published > PUBLISH_SECONDS

    def publish(self, progress: Progress, state: str = "running") -> None:
        studies = self.manifest.studies
        keys = list(self.manifest.space["matrix"])
        if self.manifest.command == "tune":
            self._mirror_journal()
            order = {name: index for index, name in enumerate(studies)}
            trials = sorted(self.trial_rows, key=lambda key: (order[key[0]], key[1]))
            rows = [row.as_dict() for key in trials for row in self.trial_rows[key]]
            searched = [key for entry in studies.values() for key in entry.searched]
            self.written.write(layout.TRIALS, tables.encode_trials(rows, keys, searched))
        self.written.write(layout.RESULTS, tables.encode_results(map(ResultRow.as_dict, self.result_rows()), keys))
        for listener in self._listeners:
            listener.flush()
        status = {"state": state, "updated": time.time()} | dataclasses.asdict(progress)
        self.out.write_json(layout.STATUS, status)
        self._published = time.monotonic()
        advance(progress)

    def result_rows(self) -> list[ResultRow]:
        rows = []
        for study, entry in self.manifest.studies.items():
            for seed, run in self.final_runs(study).items():
                result = self._results.get(run)
                if result and entry.winner:
                    model = None if result.get("error") else f"{layout.MODELS}/{run}"
                    about = {"label": entry.label, "method": entry.method, **entry.cell}
                    rows.append(ResultRow(**about, **result, seed=seed, model=model, trial=entry.winner.number))
        return rows


class Winners:
    def __init__(self, studies: dict[str, Study], writer: ResultsWriter) -> None:
        self.writer = writer
        self.entries = writer.manifest.studies
        self._families: dict[str, list[Study]] = {}
        for family in families({name: self.entries[name] for name in studies}):
            members = [studies[name] for name in family]
            self._families |= dict.fromkeys(family, members)

    def settle(self, spec: StudySpec, out_of_time: bool) -> list[StudySpec]:
        """Returns those of its family whose winners may now have their final runs."""
        if spec.name not in self._families:  # A run of `train`.
            self._name(spec, Winner(number=None, objective=None, config=spec.tree))
            return [spec]
        family = self._families[spec.name]
        # A winner stays when another ratio joins the search, so that only the new work runs.
        named = [study for study in family if study.settled and self._is_final(study)]
        unnamed = [study for study in family if study not in named and study.leaders]
        settled = all(study.settled for study in family)
        if settled or (out_of_time and not any(study.running for study in family)):
            self._choose(unnamed, family, provisional=not settled)
            named += unnamed
        else:
            for study in unnamed:
                self._reopen(study.spec)
        return [study.spec for study in named]

    def _is_final(self, study: Study) -> bool:
        winner = self.entries[study.spec.name].winner
        return winner is not None and not winner.provisional

    def _choose(self, studies: list[Study], family: list[Study], provisional: bool) -> None:
        if not studies:
            return
        entries = {study.spec.name: self.entries[study.spec.name] for study in family}
        rows = self.writer.trial_rows
        trials = {name: [rows[key][0] for key in sorted(rows) if key[0] == name] for name in entries}
        effects = Effects(entries, trials)
        for study in studies:
            leaders = [trial.number for trial in study.leaders]
            best = study.frozen(effects.winner(study.spec.name, leaders, study.defaults))
            config = best.user_attrs["config"]
            winner = Winner(number=best.number, objective=best.value, config=config, provisional=provisional)
            self._name(study.spec, winner)

    def _reopen(self, spec: StudySpec) -> None:
        """Later trials may displace an earlier winner's model, so it stands only if it has final runs."""
        winner = self.entries[spec.name].winner
        if winner and self.writer.has_results(spec.name):
            self._name(spec, winner.model_copy(update={"provisional": True}))
        else:
            self._name(spec, None)

    def _name(self, spec: StudySpec, winner: Winner | None) -> None:
        entry = self.entries[spec.name]
        if entry.winner != winner:
            entry.winner = winner
            self.writer.save_manifest()
