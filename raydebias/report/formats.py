"""The table as Markdown, LaTeX and CSV. Users' names stay text in each."""

import re

from raydebias.report.joined import Joined
from raydebias.report.summary import BIAS_MARK, COLLAPSE_MARK, FAILURE_MARK, Entry, Summary
from raydebias.store import layout, tables
from raydebias.store.written import Written

_GREEK = {"α": "alpha", "β": "beta", "γ": "gamma", "ζ": "zeta", "η": "eta", "λ": "lambda", "τ": "tau", "σ": "sigma"}
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # These would continue the \\ before them.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "–": "--",
    BIAS_MARK: r"$^\dagger$",
    COLLAPSE_MARK: r"$^\ddagger$",
    FAILURE_MARK: r"$^\S$",
    **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
}


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def _latex(text: str) -> str:
    return "".join(map(_latex_character, text))


def _latex_character(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    is_accented = "À" <= character <= "ÿ" and character not in "ÐðÞþ"
    if character < "\x7f" or is_accented:
        return character
    return f"U+{ord(character):04X}"  # pdfLaTeX would stop at the character itself.


def _markdown_row(cells: list[str]) -> str:
    return "| " + " | ".join(map(_markdown, cells)) + " |"


def _latex_row(cells: list[str]) -> str:
    return " & ".join(map(_latex, cells)) + r" \\"


def as_markdown(summary: Summary | Joined) -> str:
    paragraphs = []
    for column in summary.metrics:
        header, *rows = summary.table(column)
        alignments = ["---"] + ["---:"] * (len(header) - 1)
        paragraphs.append("\n".join(map(_markdown_row, [header, alignments, *rows])))
        paragraphs.append(summary.caption(column))
    paragraphs.append(" ".join(summary.legend()))
    return "\n\n".join(paragraphs) + "\n"


def as_latex(summary: Summary | Joined) -> str:
    lines = []
    for column in summary.metrics:
        header, *rows = summary.table(column)
        alignments = "l" + "r" * (len(header) - 1)
        caption = _latex(" ".join([summary.caption(column), *summary.legend()]))
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\hline",
            _latex_row(header),
            r"\hline",
            *map(_latex_row, rows),
            r"\hline",
            r"\end{tabular}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def as_csv(summary: Summary | Joined) -> str:
    """A row for each study, with fractions."""
    if isinstance(summary, Summary):
        rows = [_csv_row(entry, summary, summary.metrics) for entry in summary.entries]
    else:
        rows = [
            {"search": name, "fingerprint": entry.study.fingerprint} | _csv_row(entry, each, summary.metrics)
            for name, each in zip(summary.names, summary.summaries, strict=True)
            for entry in each.entries
        ]
    return tables.encode_csv(rows, list(dict.fromkeys(key for row in rows for key in row)))


def write_tables(summary: Summary | Joined, written: Written) -> None:
    for name, as_text in zip(layout.TABLES, (as_markdown, as_latex, as_csv), strict=True):
        written.write(name, as_text(summary).encode())


def _csv_row(entry: Entry, summary: Summary, metrics: list[str]) -> tables.Row:
    row: tables.Row = {"label": entry.label, "method": entry.study.method, **entry.study.cell}
    for score in (*metrics, *tables.TEST_SCORES):
        row[f"{score}_mean"] = entry.mean(score)
        row[f"{score}_std"] = entry.spread(score)
    row["seeds"] = len(entry.values("test_accuracy"))
    row["selected_by"] = summary.objective
    row["trials"] = entry.ended
    row["reads_bias_labels"] = entry.study.reads_bias
    return row
