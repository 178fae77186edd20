"""The table as Markdown, LaTeX and CSV. Users' names stay text in each."""

import re

from raydebias.report.summary import BIAS_MARK, COLLAPSE_MARK, FAILURE_MARK, Summary
from raydebias.store import tables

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
    **dict(zip("αβγζηλτσ", map("$\\{}$".format, "alpha beta gamma zeta eta lambda tau sigma".split()), strict=True)),  # noqa: SIM905
}


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def _latex(text: str) -> str:
    # pdfLaTeX stops at most characters beyond Latin-1, so those stand as their code points.
    return "".join(
        _LATEX.get(c, c if c < "\x7f" or ("À" <= c <= "ÿ" and c not in "ÐðÞþ") else f"U+{ord(c):04X}") for c in text
    )


def as_markdown(summary: Summary) -> str:
    parts = []
    for column in summary.metrics:
        header, *rows = ([_markdown(cell) for cell in row] for row in summary.table(column))
        lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
        parts += ["\n".join(f"| {' | '.join(line)} |" for line in lines), summary.caption(column)]
    return "\n\n".join([*parts, " ".join(summary.legend())]) + "\n"


def as_latex(summary: Summary) -> str:
    lines = []
    for column in summary.metrics:
        table = summary.table(column)
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in table)
        caption = _latex(" ".join([summary.caption(column), *summary.legend()]))
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}", r"\hline", header, r"\hline", *rows]
        lines += [r"\hline", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def as_csv(summary: Summary) -> str:
    """A row for each study, with fractions."""
    scores = list(dict.fromkeys([*summary.metrics, *tables.TEST_SCORES]))
    rows = [
        {"label": entry.label, "method": entry.study.method, **entry.study.cell}
        | {
            f"{score}_{name}": of(score)
            for score in scores
            for name, of in (("mean", entry.mean), ("std", entry.spread))
        }
        | {"seeds": len(entry.values("test_accuracy")), "selected_by": summary.objective}
        | {"trials": entry.ended, "reads_bias_labels": entry.study.reads_bias}
        for entry in summary.entries
    ]
    return tables.encode_csv(rows, list(rows[0]))
