import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tables.formats import save
from trainers.data import delimited as lines
from trainers.data.protocols import Damage
from trainers.data.tables import Columns, Table
from trainers.errors import InputError

ROWS = [{"Text": "007", "n": 1.5, "more": [1]}, {"Text": "é\nx", "n": None, "more": [2]}]


def read(path, *required, allowed=0):
    return list(Columns(required, ["n"], "Fix it.").read(path, Damage(allowed)))


@pytest.mark.parametrize(
    ("name", "place"),
    [("a.json", "line 9"), ("a.jsonl", "line 2"), ("a.parquet", "row 2"), ("saved", "row 2")],
)
def test_each_format_gives_text_and_names_its_rows(tmp_path, name, place):
    path = save(tmp_path / name, ROWS)
    assert [row for _, row in read(path, "text")] == [{"text": "007", "n": "1.5"}, {"text": "é\nx"}]
    with pytest.raises(InputError, match=f"{name}, {place}: it has no n"):
        read(path, "n")
    with pytest.raises(InputError, match="it has no more"):  # a list is no cell
        read(path, "more")
    with pytest.raises(InputError, match=r"has no column label\. It begins with: Text, n, more"):
        read(path, "label")
    renamed = path.rename(tmp_path / "any.txt")
    assert len(read(renamed, "text")) == 2


@pytest.mark.parametrize("form", ["{}\n{}", "[{},\n{}]"])
def test_pythons_nan_is_a_missing_value(tmp_path, form):
    rows = {"text": 'a "NaN" \\', "n": float("nan")}, {"text": "NaN", "n": 1}
    (path := tmp_path / "a.json").write_text(form.format(*map(json.dumps, rows)))
    assert read(path, "text") == [(1, {"text": 'a "NaN" \\'}), (2, {"text": "NaN", "n": "1"})]


def test_a_folder_of_saved_splits_names_one(tmp_path):
    save(tmp_path / "train", ROWS)
    with pytest.raises(InputError, match=f"Name one, such as {tmp_path}/train"):
        read(tmp_path, "text")


@pytest.mark.parametrize("order", [1, -1])
def test_a_tsv_file_may_have_quoted_line_breaks(tmp_path, order):
    rows = [("text", "n"), ('two\n"lines"', "1"), ("plain", "2")]
    with (path := tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(row[::order] for row in rows)
    assert [(line, *row.values()) for line, row in read(path, "text")] == [
        (2, *rows[1]),
        (4, *rows[2]),
    ]


def test_a_key_may_first_appear_far_down(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"text": "a"}] * 300 + [{"text": "b", "N": 2}])
    assert read(path, "text")[-1] == (301, {"text": "b", "n": "2"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"}, {"other": 1}]', ", row 2: it has no text"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}\n{}]', ", line 4: it is not a JSON array"),
        ("a.json", b'[\n{"text": "a"},\n5]', ", line 3: expected a JSON object"),
        ("a.json", b'{"text": {"0": "a"}, "n": {"0": 1}}', " is one JSON object"),
        ("a.csv.gz", b"\x1f\x8b", ": such files are not read"),
        ("a.json", b'[{"text": "\xe9"}]', " is not UTF-8"),
        ("a.jsonl", b"text\na\n", ", line 1: expected a JSON object"),
        ("a.parquet", b"PAR1\x15cut short", ": .*Parquet"),
        ("a.csv", b'text\n"open\na\n"b" c\nd\n', ", line 2: its quotes don't pair up"),
        ("a.csv", b"text\na\n\xe9\n", ", line 3: not UTF-8"),
    ],
)
def test_a_broken_file_is_named_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name + message):
        read(tmp_path / name, "text")


def test_numbers_name_the_line_of_the_first_that_is_none(tmp_path):
    (tmp_path / "a.txt").write_text("Title\n1 2.5\n\n3  4 \n5 x\n6\n")
    table = Table(tmp_path / "a.txt", lambda row: row[0].isdecimal(), " ")
    ((found, (first, second)),) = table.blocks([0, 1])
    assert table.numbers(found, first, "int32").tolist() == [1, 3, 5, 6]
    assert table.numbers(found[:2], second[:2]).tolist() == [2.5, 4]
    with pytest.raises(InputError, match="line 5: expected a number, but got 'x'"):
        table.numbers(found, second)


_CELLS = st.sampled_from(["a", "b", "é 1", "text", "", "x ", 'a "b"', "a,b;c", "a\nb"])


@settings(max_examples=60)
@given(st.lists(st.lists(_CELLS, max_size=3)), st.sampled_from(",;|"), st.integers(1, 40))
def test_blocks_of_any_size_give_the_rows_and_lines_that_were_written(
    tmp_path_factory, rows, separator, size
):
    content, expected, too_wide = io.StringIO(), [], 0
    writer = csv.writer(content, delimiter=separator)
    writer.writerow(["text", "n"])
    for row in rows:
        if any(row[2:]):
            too_wide += 1
        elif any(row):
            line = content.getvalue().count("\n") + 1
            expected.append((line, dict(zip(["text", "n"], row, strict=False))))
        writer.writerow(row)
    path = tmp_path_factory.getbasetemp() / "blocks.csv"
    path.write_bytes(content.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", size)
        assert read(path, "text", allowed=too_wide) == expected
