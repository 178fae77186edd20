"""Names each study's winner, once the trials of its method have ended at every bias ratio."""

from raydebias.config.plan import StudySpec
from raydebias.search.results_writer import ResultsWriter
from raydebias.search.study import Study
from raydebias.selection.effects import Effects, families
from raydebias.store.manifest import Winner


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
