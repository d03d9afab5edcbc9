import csv
import os
import unicodedata

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.domains.images.formats import flat, open_data, packed, shades, write_files
from tests.tables.formats import save
from trainers.data import delimited as line_reader
from trainers.domains.images.decode import MAX_BYTES
from trainers.domains.images.image_list import parse_list
from trainers.errors import DamagedSample, InputError

FILES = {"a/1.png": flat(1), "José/my face 2.JPG": flat(2), "顔/3, 4.png": flat(3)}
CLEAN = "a/1.png\t0\nJosé/my face 2.JPG\t1\n顔/3, 4.png\t0\n"
reusing_the_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def listed(root, text, files=FILES, **settings):
    write_files(root / "images", files)
    (root / "list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_data("image_list", root / "images", label_file=root / "list.txt", **settings).train


def table(row, *header):
    samples = enumerate(zip(FILES, (0, 1, 0), (17, 3, 9), strict=True))
    rows = (row.format(index=i, path=a, label=b, shuffled=c) for i, (a, b, c) in samples)
    return "\n".join([*header, *rows])


def with_labels(*labels):
    return "".join(f"a/1.png {label}\n" for label in labels)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\t", " "),
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n").rstrip(),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("\t", "   ").replace("\n", " \n  "),
        CLEAN.replace("\t", ";").replace("\n", ",0;\n;;\n"),
        "".join('"{}","{}"\n'.format(*line.split("\t")) for line in CLEAN.splitlines()),
        "path\tlabel\n" + CLEAN,
        "Faces, collected in 2024\n\nimage label\n" + CLEAN,
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("\t", " ", 1),
        CLEAN.replace("\t", ","),
        CLEAN.replace("\t", "\t\t", 1),
        table("{shuffled}\t{label}.000000\t{path}"),
        table("{shuffled}\t{label}.000000\t7.000000\t{path}"),
        table("{index}.0\t{label}.0e+00\t{path}", "Exported today\t\t"),
        table(' "{path}"\t{label}'),
        table("{path};{label};", "a;b;notes"),
        table("{label}\t{path}"),
        table("{index}\t{path}\t{label}"),
        table('{index},"{path}",{label}'),
        table('{index} "{path}" {label}'),
        table('{shuffled},"{path}",{label}.0', ",image,y"),
        table("x{index};{label};5;{path}", "id;Label;camera;File"),
        table('"{index}","{path}",{label}', '"path","label"'),
        table('{{"label": {label}, "file_name": "{path}", "width": 4}}'),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_lists_as_people_save_them(tmp_path, text):
    data = listed(tmp_path, text)
    assert (shades(data), data.labels.tolist(), data.class_names) == ([1, 2, 3], [0, 1, 0], None)


@pytest.mark.parametrize(
    ("row", "header"),
    [('"{}",{}', "filename,label\n"), ("{} {}", ""), ("{}\t{} ", ""), ("{1};{0}", "breed;image\n")],
)
def test_labels_may_be_names(tmp_path, row, header):
    text = header + "\n".join(map(row.format, FILES, ("pug", "Éire", "E\u0301ire")))
    data = listed(tmp_path, text)
    assert (shades(data), data.labels.tolist()) == ([1, 2, 3], [0, 1, 1])
    assert data.class_names == ["pug", "Éire"]


@pytest.mark.parametrize("names", [("pug", "Great Dane", "pug"), ("Great Dane", "pug", "pug")])
def test_between_spaces_both_a_path_and_a_name_may_hold_spaces(tmp_path, names):
    data = listed(tmp_path, "\n".join(map("{} {}".format, FILES, names)))
    assert (shades(data), tuple(map(data.label, range(3)))) == ([1, 2, 3], names)


def test_a_validation_list_may_have_one_image_of_each_class(tmp_path):
    (tmp_path / "val.csv").write_text("breed,image\npug,a.jpg\nlab,b.jpg")
    assert parse_list(tmp_path / "val.csv", "score").classes == ["lab", "pug"]


def test_a_named_label_may_differ_in_every_row_and_in_case_alone(tmp_path):
    data = listed(tmp_path, "label,path\na,a/1.png\nA,a/1.png", exact_labels=True)
    assert (data.class_names, data.labels.tolist()) == (["A", "a"], [1, 0])


def test_a_name_may_hold_the_separator_and_begin_with_a_digit(tmp_path):
    data = listed(tmp_path, 'a/1.png,"5 kg, red"\na/1.png,blue')
    assert data.class_names == ["5 kg, red", "blue"]


@pytest.mark.parametrize(
    "text", ["file name label\nmy 1.png 0\n2.png 1", "my 1.bin\t0\t\n2.bin\t1"]
)
def test_an_odd_first_row_does_not_decide_the_layout(tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    names, labels, *_ = parse_list(tmp_path / "list.txt")
    assert ([names[0][:4], names[1][:1]], labels.tolist()) == ([b"my 1", b"2"], [0, 1])


def test_a_list_may_be_parquet(tmp_path):
    write_files(tmp_path, FILES)
    rows = [{"label": float(i % 2), "path": name} for i, name in enumerate(FILES)]
    data = open_data("image_list", save(tmp_path / "list.parquet", rows)).train
    assert data.fingerprint() == listed(tmp_path, CLEAN).fingerprint()
    assert data.line(2).endswith("list.parquet, row 3")


@pytest.mark.parametrize(
    ("written", "stated"), [((2, 1, 3), 3), ((10, 2, 11), 12), ((10, 2, 10**17), None)]
)
def test_labels_may_start_at_one_or_have_gaps(tmp_path, written, stated):
    data = listed(tmp_path, with_labels(*written), num_classes=stated)
    assert (data.labels.tolist(), data.num_classes) == ([1, 0, 2], 3)
    assert data.class_names == [str(label) for label in sorted(written)]


@pytest.mark.parametrize(
    ("text", "stated", "message"),
    [
        ("\n" + with_labels(0, 1, 2), 2, "line 4: the label 2 is outside 0 to 1"),
        (with_labels(1, 3, 2), 2, "line 2: the label 3 is outside 1 to 2"),
        (with_labels(0, 1), 3, "has 2 classes"),
        (with_labels(0, -1), None, "line 2: expected a path and then a label"),
        (with_labels(1.5, 0), None, "line 1: expected a path"),
        (with_labels("cat", 0, 1), None, "line 1: expected a path"),
        (with_labels(0, 1, ""), None, "line 3: expected a path"),
        (with_labels(0, 10**18), None, "line 2: expected a path"),
        (CLEAN + "a/1.png\tcat\t1", None, "line 4: expected a path"),
        (with_labels(0, 0), None, "training needs two classes"),
        (with_labels(0) + "x" * 9000, None, "line 2: expected a path"),
        (with_labels("cat", "Cat"), None, "has both the labels 'Cat' and 'cat'"),
        (with_labels("cat", "dog", 0.5), None, "line 3: expected a path"),
        ("0\t\ta/1.png\n1\t0\ta/1.png", None, "line 1: expected a path"),
        ("a/1.png;1 5\na/1.png;2 3", None, "line 1: expected a path"),
        (with_labels(0, "1.000"), None, "line 2: expected a path"),
        ("a/1.png:0\n" + CLEAN, None, "line 1: expected a path"),
        (CLEAN + "a/\0.png\t1", None, "line 4: expected a path"),
        ("a/1.png,0,5\na/1.png,1,5", None, "line 1: .*not clear which column holds the label"),
        ("7,a/1.png,0\n3,a/1.png,1", None, "line 1: .*not clear which"),
        ("0 a/1.png\n1 a/1.png\n2 a/1.png", None, "line 1: .*not clear which"),
        ("id,path\nx7,a/1.png\nx3,a/1.png", None, "line 2: .*not clear which"),
        ("a/1.png cat train\na/1.png dog val", None, "line 1: .*not clear which"),
        ("image,caption\na/1.png,A dog\na/1.png,A cat", None, "line 2: .*not clear which"),
        ("a/1.png 1_mask.png\na/1.png 2_mask.png", None, "line 1: .*not clear which"),
        ("path,label,split\na/1.png,0,train\na/1.png,1,x", None, "line 3: its split is 'x'"),
        (with_labels("cat", "dog", "cat", "NaN"), None, "has the label NaN"),
        ("a/1.png\na/1.png", None, "line 1: expected a path"),
        ("who,path,camera\n0,a/1.png,0\n1,a/1.png,1", None, "line 2: .*not clear which"),
        (",path\n0,a/1.png\n1,a/1.png", None, "line 2: .*not clear"),
        (CLEAN + "a/2.png 1", None, r"line 4: .*a/2\.png: .*no such file"),
        ("b/1.png 0\nb/2.png 1", None, r"line 1: there is no .*images/b/1\.png.* Set dataset"),
        (CLEAN.encode("latin-1", "ignore"), None, "line 2: not UTF-8"),
        (CLEAN.encode("utf-16"), None, "line 1: not UTF-8"),
        ("\n\n", None, "holds no images"),
        ("path,label\n", None, "holds no images"),
        ("path,label,x,y,w,h\n", None, "holds no images"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_list_is_explained(tmp_path, text, stated, message):
    with pytest.raises(InputError, match=rf"list\.txt.*{message}"):
        listed(tmp_path, text, num_classes=stated)


def test_lists_and_their_folders_are_found(tmp_path):
    write_files(tmp_path / "data", FILES | {"val/a/1.png": flat(9), "val/label.txt": b"a/1.png 7"})
    root = tmp_path / "data"
    with pytest.raises(InputError, match=r"dataset\.label_file=FILE"):
        open_data("image_list", root).train  # noqa: B018
    write_files(tmp_path, {"data/train_list.txt": CLEAN.encode(), "test.txt": b"a/1.png 1"})
    for path in (root, root / "train_list.txt"):
        data = open_data("image_list", path, val_path=root / "val", test_path=tmp_path / "test.txt")
        assert [shades(each) for each in (data.train, data.val, data.test)] == [[1, 2, 3], [9], [1]]
        assert (data.val.class_names, data.test.class_names) == (["7"], ["1"])


def test_packed_files_are_read_if_said_to_be(tmp_path):
    values = (flat(1), np.frombuffer(flat(2), np.uint8), flat(3))
    files = dict(zip(FILES, map(packed, values, (2, 4, 5)), strict=True))
    assert shades(listed(tmp_path, CLEAN, files, packed=True)) == [1, 2, 3]
    with pytest.raises(DamagedSample, match=r"line 1: .*Set dataset\.packed=true"):
        shades(listed(tmp_path, CLEAN, files))
    with pytest.raises(DamagedSample, match=r"line 1: .*not packed"):
        shades(listed(tmp_path, CLEAN, packed=True))
    with pytest.raises(DamagedSample, match=r"line 1: .*a/1\.png: .*asks for 'builtins\.print'"):
        shades(listed(tmp_path, CLEAN, files | {"a/1.png": packed(print)}, packed=True))


@pytest.mark.parametrize("harm", ["missing", "pipe", "vast"])
def test_an_unreadable_file_that_may_be_skipped_waits_for_the_loader(tmp_path, harm):
    write_files(tmp_path / "images", FILES)
    file = tmp_path / "images" / "a" / "1.png"
    os.truncate(file, MAX_BYTES + 1) if harm == "vast" else file.unlink()
    if harm == "pipe":
        os.mkfifo(file)
    data = listed(tmp_path, CLEAN, {}, max_damaged=1)
    assert len(data.fingerprint()) == 64
    cause = {"missing": "No such file", "pipe": "empty", "vast": "limit of 512 MiB"}[harm]
    with pytest.raises(DamagedSample, match=rf"list\.txt, line 1: .*a/1\.png: .*{cause}"):
        data[0]


def test_the_fingerprint_is_of_content_and_not_of_place_or_spelling(tmp_path):
    original = listed(tmp_path / "a", CLEAN).fingerprint()
    assert listed(tmp_path / "b", "\n" + CLEAN.replace("\t", " ")).fingerprint() == original
    assert listed(tmp_path / "b", CLEAN[:-2] + "1").fingerprint() != original
    assert listed(tmp_path / "b", CLEAN, FILES | {"a/1.png": flat(7)}).fingerprint() != original


@reusing_the_folder
@given(
    samples=st.lists(st.tuples(st.text("aé1 ,./", max_size=6), st.integers(0, 10**18 - 1))),
    separator=st.sampled_from(["\t", " ", ", ", ";"]),
    ending=st.sampled_from(["\n", "\r\n", " \n\n"]),
    block=st.integers(1, 80),
)
def test_blocks_of_any_size_give_what_was_written(
    tmp_path, monkeypatch, samples, separator, ending, block
):
    monkeypatch.setattr(line_reader, "BLOCK_BYTES", block)
    samples = [(f"x{name}.jpg", label) for name, label in samples]
    text = "".join(f"{name}{separator}{label}{ending}" for name, label in samples)
    (tmp_path / "list.txt").write_bytes(text.encode())
    names, labels, lines, *_ = parse_list(tmp_path / "list.txt")
    assert [(names[i].decode(), label) for i, label in enumerate(labels)] == samples
    assert lines.tolist() == [1 + i * ending.count("\n") for i in range(len(samples))]


@settings(reusing_the_folder, max_examples=100)
@given(st.binary() | st.text('a.19²\t ;,"\r\n').map(str.encode))
def test_any_bytes_give_a_list_or_our_own_error(tmp_path, content):
    (tmp_path / "list.txt").write_bytes(content)
    try:
        names, labels, *_ = parse_list(tmp_path / "list.txt")
        outcome = len(names) == len(labels) and (np.diff(names.bounds) > 0).all()
    except InputError as error:
        outcome = "list.txt" in str(error)
    assert outcome


@pytest.mark.parametrize(
    "rows",
    [
        [("a/0.heic", "cat"), ("a/1.jpg", "dog"), ("a/2.jpg", "cat")],
        [(f"a/{digit}.jpg", digit) for digit in "0123456789ABCDEF"],
        [("a/0.jpg", "Ann"), ("a/1.jpg", "Smith, J")],
    ],
)
def test_every_row_keeps_its_path_and_its_class(tmp_path, rows):
    with (path := tmp_path / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    found = parse_list(path)
    classes = [found.classes[label] for label in found.labels]
    assert [(found.names[i].decode(), name) for i, name in enumerate(classes)] == rows


def test_a_column_that_means_something_else_is_not_taken_for_the_label(tmp_path):
    (path := tmp_path / "table.csv").write_text("path,fold\na/0.jpg,0\na/1.jpg,1")
    with pytest.raises(InputError, match="named label"):
        parse_list(path)
