"""Files that could be taken for other data than they hold."""

import csv
import json

import pytest

from tests.domains.speech.corpus import write_lines, write_manifest
from tests.test_unseen_data import SERIES, SPEECH, TEXT
from tests.unseen import SHORT, write_rows


def test_a_series_does_not_forecast_a_counter(launcher):
    rows = [f"{10 * n},{2000 + n},{n * 7 % 11},{n * 7 % 40}" for n in range(40)]
    write_rows(launcher.cwd / "a.csv", "no,year,load,shuffled", rows)
    run = launcher.train(base=SERIES)
    assert json.loads((run.dir / "data.json").read_text())["columns"] == ["load"]
    write_rows(launcher.cwd / "a.csv", "id,year,load,x", ["1" + rows[0], *rows[1:]])
    assert "its column id may hold identifiers" in launcher.refused(*SERIES)


def test_glue_is_the_same_data_with_and_without_csv_quoting(launcher):
    rows = [("sentence", "label"), ('"Good" film', 1), ('"all of it"', 0), ("plain", 1)]
    glue = (*SHORT, "task=text_classification", "dataset=glue", "dataset.name=sst2")
    glue += ("dataset.path=.",)
    write_rows(launcher.cwd / "dev.tsv", "sentence\tlabel", ["other\t1"])
    write_rows(launcher.cwd / "train.tsv", "", (f"{text}\t{label}" for text, label in rows))
    expected = launcher.train(base=glue).record["fingerprint"]
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        with (launcher.cwd / "train.tsv").open("w", newline="") as file:
            csv.writer(file, delimiter="\t", quoting=quoting).writerows(rows)
        assert launcher.train(base=glue, into=f"run{quoting}").record["fingerprint"] == expected
    write_rows(launcher.cwd / "train.tsv", "sentence\tlabel", ["a\t1", '"b, c"\t0'])
    assert "train.tsv, line 3: the quotes around a cell" in launcher.refused(*glue)


@pytest.mark.parametrize("field", ["duration", "offset"])
def test_a_time_of_nan_is_refused(launcher, field):
    path = write_manifest(launcher.cwd / "a.json", "ab")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    write_lines(path, lines[0], lines[1] | {field: float("nan")})
    assert f"a.json, line 2: its {field} is 'NaN'" in launcher.refused(*SPEECH)


def test_lists_of_labels_are_not_taken_for_classes(launcher):
    rows = [f'item {n},"{[n % 2, n % 3 // 2]}"' for n in range(12)]
    write_rows(launcher.cwd / "a.csv", "text,label", rows)
    assert "can't have several labels" in launcher.refused(*TEXT)


def test_utf_16_is_refused_with_the_fix(launcher):
    (launcher.cwd / "a.csv").write_text("text,label\na,0\nb,1\n", "utf-16")
    assert "a.csv, line 1: not UTF-8 text. Save it as UTF-8." in launcher.refused(*TEXT)
