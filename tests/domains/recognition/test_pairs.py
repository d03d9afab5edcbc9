import json
import os
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.domains.images.formats import flat, write_files
from trainers.domains.images.decode import Preprocessing
from trainers.domains.recognition.pairs_file import parse_pairs, read_pairs
from trainers.errors import InputError

A, B, C = "José/José_0001.jpg", "José/José_0002.PNG", "Al/Al_0012.png"
CLEAN = "1\t1\nJosé\t1\t2\nJosé\t1\tAl\t12\n"


def paths(row, header="", flags=(1, 0)):
    rows = ((A, B, flags[0], 0), (A, C, flags[1], 1))
    return header + "".join(row.format(*each) + "\n" for each in rows)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    write_files(root, dict.fromkeys((A, B, C), flat(0)))

    def read(text):
        (root / "pairs.txt").write_bytes(text.replace("ROOT", str(root)).encode())
        pairs = read_pairs(root / "pairs.txt", root, Preprocessing((1, 4, 4)))
        files = [os.path.relpath(pairs.images.path(i), root) for i in pairs.members.ravel()]
        return files, pairs.same.tolist(), len(pairs.images)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n").rstrip(),
        CLEAN.replace("\t", "  "),
        CLEAN.replace("\t", " ", 3),
        CLEAN.replace("\t", ";").replace("2\nJ", "2;\nJ"),
        CLEAN.removeprefix("1\t"),
        CLEAN.removeprefix("1\t1\n"),
        CLEAN.replace("1\t1\n", "name\timagenum1\timagenum2\t\n").replace("\t", ","),
        "My pairs, version 2 of them\n" + CLEAN,
        unicodedata.normalize("NFD", CLEAN),
        paths("{} {} {}"),
        paths("{} {} {}", "1 1\n"),
        paths("{2} {0} {1}"),
        paths("ROOT/{}\t./{}\t{}.0").replace("./" + B, B),
        paths("{},{},{}", "left,right,same\n", ("True", "False")).replace("/", "\\"),
        paths('"{}" "{}" {}', flags=(1, -1)),
        paths("{3},{0},{1},{2}", ",a,b,y\n"),
        paths("{3};{2};{0};{1};7", "fold;is_same;a;b;age\n"),
        unicodedata.normalize("NFD", paths("{} {} {}")),
        json.dumps([{"a": A, "b": B, "same": True}, {"a": A, "b": C, "same": False}]),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_pairs_files_as_people_save_them(read, text):
    assert read(text) == ([A, B, A, C], [True, False], 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2\nAl 12 12\nAl 12\n", "line 3: expected 'name i j'"),
        ("2\nAl 12\nAl 12 12\nAl 12 12\n", "line 2: expected 'name i j'"),
        ("Al 12\nAl 12 12\nAl 12 12\n", "line 1: expected 'name i j'"),
        ("Al 12 12\nAl 12 13\n", "line 2: there is no image .*Al_0013"),
        ("3\nAl 12 12\nAl 12 12\n", "promises 6 pairs, but 2 follow"),
        ("", "found 0 pair"),
        (paths("{} {}"), "line 1: expected .* two paths and 1 or 0"),
        (paths("{} {} {}", flags=(1, 2)), "line 2: expected"),
        (paths("{} {} {}", f"{A} {B} maybe\n"), "line 1: expected"),
        (paths("{} {} {} {}"), "line 1: expected"),
        (paths("{} {} {}").replace("12.png", "12.jpg"), r"line 2: there is no image .*12\.jpg"),
    ],
)
def test_a_wrong_pairs_file_is_explained(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary() | st.text('a19²\t ;,"\r\n\0').map(str.encode))
def test_any_bytes_give_pairs_or_our_own_error(tmp_path, content):
    (tmp_path / "pairs.txt").write_bytes(content)
    try:
        outcome = len(parse_pairs(tmp_path / "pairs.txt")) >= 2
    except InputError as error:
        outcome = "pairs.txt" in str(error)
    assert outcome


def test_a_column_that_means_something_else_is_not_taken_for_the_label(tmp_path):
    (path := tmp_path / "table.csv").write_text(
        "a,b,is_different\na/0.jpg,a/1.jpg,0\na/0.jpg,b/1.jpg,1"
    )
    with pytest.raises(InputError, match="named same"):
        parse_pairs(path)
