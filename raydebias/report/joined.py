"""Several searches as one table. Figures share a column only where they come from the same images and splits."""

from collections import Counter
from collections.abc import Sequence

from raydebias.config.plan import data_title
from raydebias.report.summary import BALANCED, BIAS_MARK, Entry, Summary, legend_of


class Joined:
    def __init__(self, summaries: Sequence[Summary]) -> None:
        self.summaries = summaries
        self.names = _names(summaries)
        self._titles: dict[tuple[str, str], str] = {}
        uses: Counter[str] = Counter()
        for entry in self._entries():
            if _column(entry) not in self._titles:
                title = f"{data_title([entry.study.settings['data']['source']])} {entry.cell}".replace(" data.", " ")
                uses[title] += 1
                self._titles[_column(entry)] = title.strip() if uses[title] == 1 else f"{title.strip()} ({uses[title]})"
        self._has_twins = len(uses) < len(self._titles)
        metrics = [metric for summary in summaries for metric in summary.metrics]
        if len({(_column(entry), entry.study.proxy) for entry in self._entries()}) > len(self._titles):
            # Each proxy finds other images hard.
            metrics = [BALANCED if metric == "test_hard_accuracy" else metric for metric in metrics]
        self.metrics = list(dict.fromkeys(metrics))

    def _entries(self) -> list[Entry]:
        return [entry for summary in self.summaries for entry in summary.entries]

    def table(self, column: str) -> list[list[str]]:
        """A method has one row, unless two searches ran it on the same data. Then each search has its own."""
        places = Counter((entry.label, _column(entry)) for entry in self._entries())
        repeated = {label for (label, _), count in places.items() if count > 1}
        rows: dict[str, dict[tuple[str, str], str]] = {}
        for name, summary in zip(self.names, self.summaries, strict=True):
            for entry in summary.entries:
                title = entry.label + BIAS_MARK * entry.study.reads_bias
                if entry.label in repeated:
                    title += f" ({name})"
                rows.setdefault(title, {})[_column(entry)] = entry.text(column)
        body = [[title, *(cells.get(key, "") for key in self._titles)] for title, cells in rows.items()]
        return [["method", *self._titles.values()], *body]

    def caption(self, column: str) -> str:
        """Each search's own, since their budgets and objectives may differ."""
        named: dict[str, list[str]] = {}
        for name, summary in zip(self.names, self.summaries, strict=True):
            models = ", ".join(dict.fromkeys(entry.study.model.backbone for entry in summary.entries))
            named.setdefault(f"{summary.caption(column)} Backbone: {models}.", []).append(name)
        return " ".join(f"{', '.join(names)}: {caption}" for caption, names in named.items())

    def legend(self) -> list[str]:
        twins = ["A numbered column has data of the same name, but other images, splits or sizes."]
        return legend_of(self._entries()) + twins * self._has_twins


def _column(entry: Entry) -> tuple[str, str]:
    """A cell's data settings are in the fingerprint."""
    others = {key: value for key, value in entry.study.cell.items() if not key.startswith("data.")}
    return entry.study.fingerprint, str(others)


def _names(summaries: Sequence[Summary]) -> list[str]:
    """Their folders' names, numbered where two are the same."""
    names = [summary.out.name for summary in summaries]
    return [f"{name} {at}" if names.count(name) > 1 else name for at, name in enumerate(names, 1)]
