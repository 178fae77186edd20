"""The cells of a table, however it was saved."""

import pytest

from raydebias import InputError
from raydebias.images.readers.tables import read_rows

TABLE = [["path", "label"], ["a.png", "cat"]]


def cells(tmp_path, text, encoding="utf-8", name="table.csv"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return [row for _, row in read_rows(tmp_path / name)]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,cat",
        "\ufeffpath,label\r\na.png,cat\r\n",
        '"path","label"\n"a.png","cat"\n',
        '"path",label\na.png, "cat"\n',
        "\n \n,\npath,label\n\na.png,cat\n,\n",
        "sep=,\npath,label\na.png,cat\n",
    ],
)
def test_every_separator_gives_the_same_cells(tmp_path, text, separator):
    assert cells(tmp_path, text.replace(",", separator)) == TABLE


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path\na b.png\nc,d.png\n", [["path"], ["a b.png"], ["c,d.png"]]),
        ('"image id"\n"a,b"\n', [["image id"], ["a,b"]]),
        ("path;label;weight, kg\na;b;1,5\n", [["path", "label", "weight, kg"], ["a", "b", "1,5"]]),
        ("path,label,sex (m|f)\na,b;c;d,m\n", [["path", "label", "sex (m|f)"], ["a", "b;c;d", "m"]]),
        ("path\tlabel\na\tb, c, d\n", [["path", "label"], ["a", "b, c, d"]]),
        ("file name|label\n'a|b's\n", [["file name", "label"], ["'a", "b's"]]),
        ('path,label\nC:\\a.png,"say ""b""\nc"\n', [["path", "label"], ["C:\\a.png", 'say "b"\nc']]),
    ],
)
def test_a_cell_may_hold_another_separator(tmp_path, text, expected):
    assert cells(tmp_path, text) == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("table.csv", '"path";"label"\r\n"a.png";"café"\r\n'), ("table.jsonl", '{"path": "a.png", "label": "café"}\n')],
)
def test_another_encoding_is_named(tmp_path, name, text, encoding):
    with pytest.raises(InputError, match="not UTF-8"):
        cells(tmp_path, text, encoding, name)
