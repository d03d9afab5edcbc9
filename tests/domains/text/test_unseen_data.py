"""Validation data is never trained on, and no file is taken for other data than it holds."""

import csv
import json

import pytest

from tests.unseen import SHORT, assert_same_scores, held_out, write_rows

TEXT = (*SHORT, "task=text_classification", "dataset=text", "dataset.path=a.csv")


@pytest.mark.parametrize("task", ["text_classification", "masked_lm"])
def test_removing_texts_moves_no_other(launcher, task):
    rows = [f"item {number},{number % 2}" for number in range(60)]

    def held(rows, into):
        write_rows(launcher.cwd / "a.csv", "text,label", rows)
        names = held_out(launcher.train(f"task={task}", base=TEXT, into=into))
        if task == "masked_lm":
            return set(names)
        return {rows[int(name.split()[1]) - 2].split(",")[0] for name in names}

    before = held(rows, "first")
    assert held(rows[9::-1] + rows[15:], "second") == before - {f"item {n}" for n in range(10, 15)}
    assert len(before) > 2


def test_texts_follow_their_split_column(launcher):
    rows = [f"item {number},{number % 2}" for number in range(12)]
    assert_same_scores(launcher, TEXT, "text,label", rows, "a.csv")
    write_rows(launcher.cwd / "a.csv", "text,label,split", ["a,0,train", "b,1,spare"])
    assert "a.csv, line 3: its split is 'spare'" in launcher.refused(*TEXT)


@pytest.mark.parametrize("task", ["text_classification", "masked_lm"])
def test_training_texts_are_refused_unless_they_are_as_few_as_in_a_benchmark(launcher, task):
    rows = [f"item {number},{number % 2}" for number in range(100, 220)]
    settings = (*TEXT, f"task={task}", "dataset.val_path=b.csv")
    write_rows(launcher.cwd / "a.csv", "text,label", rows[:20])
    write_rows(launcher.cwd / "b.csv", "text,label", rows[15:25])
    assert "dataset.val_path: it overlaps" in launcher.refused(*settings)
    write_rows(launcher.cwd / "b.csv", "text,label", rows[19:119])
    assert "1.0% of its" in launcher.train(base=settings).result.err


def test_training_questions_are_refused(launcher):
    answers = {"text": ["b"], "answer_start": [2]}
    rows = [{"context": "a b", "question": f"{n}?", "answers": answers} for n in range(4)]
    (launcher.cwd / "a.jsonl").write_text("\n".join(map(json.dumps, rows[:3])))
    (launcher.cwd / "b.jsonl").write_text("\n".join(map(json.dumps, rows[2:])))
    data = ("dataset=squad", "dataset.path=a.jsonl", "dataset.val_path=b.jsonl")
    assert "50.0% of its questions" in launcher.refused(*SHORT, "task=question_answering", *data)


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


def test_lists_of_labels_are_not_taken_for_classes(launcher):
    rows = [f'item {n},"{[n % 2, n % 3 // 2]}"' for n in range(12)]
    write_rows(launcher.cwd / "a.csv", "text,label", rows)
    assert "can't have several labels" in launcher.refused(*TEXT)


def test_utf_16_is_refused_with_the_fix(launcher):
    (launcher.cwd / "a.csv").write_text("text,label\na,0\nb,1\n", "utf-16")
    assert "a.csv, line 1: not UTF-8 text. Save it as UTF-8." in launcher.refused(*TEXT)


def test_a_fine_tune_holds_out_no_text_of_sources_that_had_no_hold_out(launcher):
    rows = [f"item {number},{number % 2}" for number in range(60)]
    write_rows(launcher.cwd / "a.csv", "text,label", rows[:25])
    launcher.train("dataset.holdout=0", base=TEXT)
    write_rows(launcher.cwd / "a.csv", "text,label", rows[25:50])
    launcher.train("dataset.holdout=0", "weights=run", base=TEXT, into="second")
    write_rows(launcher.cwd / "a.csv", "text,label", rows)
    third = launcher.train("dataset.holdout=0.3", "weights=second", base=TEXT, into="third")
    assert min(int(name.split()[1]) - 2 for name in held_out(third)) >= 50
