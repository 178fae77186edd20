import math

from raydebias.search import results_writer
from raydebias.search.study import Study
from raydebias.store.locked_output import LockedOutput
from raydebias.trials import run
from tests.helpers import search


def test_curves_are_mirrored_before_their_run_counts_as_finished(tmp_path, monkeypatch):
    """A finished run is never repeated, so curves that reach the bucket later are lost to a kill."""
    mirrored, up_to_date = {}, []

    def checking(finish):
        def checked(*arguments):
            events = list(tmp_path.rglob("events.out.*"))
            up_to_date.append(bool(events) and all(mirrored.get(path) == path.read_bytes() for path in events))
            return finish(*arguments)

        return checked

    monkeypatch.setattr(results_writer, "PUBLISH_SECONDS", math.inf)
    monkeypatch.setattr(LockedOutput, "mirror", lambda self, path: mirrored.update({path: path.read_bytes()}))
    monkeypatch.setattr(Study, "tell", checking(Study.tell))
    monkeypatch.setattr(run, "_test", checking(run._test))
    search(tmp_path, search={"trials": 2, "final_seeds": 1})
    assert up_to_date == [True] * 3
