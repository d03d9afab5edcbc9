import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import ConfigError
from tests.domains.text.building import compose, evaluator, task_of, write
from trainers.data import delimited as lines
from trainers.domains.text.data import Glue, TextFiles
from trainers.errors import InputError

CLEAN = [("007", "NA"), ('a "fine" café, 日本', "pos")]
UNTIDY = {
    "clean.csv": 'text,label\n007,NA\n"a ""fine"" café, 日本",pos\n',
    "windows.csv": '\ufefftext,label\r\n007,NA\r\n\r\n,\r\n"a ""fine"" café, 日本",pos',
    "excel.CSV": 'sep=;\nReviews;;\nLabel ;n; TEXT\nNA;1;007\npos ;2;"a ""fine"" café, 日本";\n',
    "joined.csv": 'text,label\n007,NA\ntext,label\n"a ""fine"" café, 日本",pos\n',
    "raw.tsv": 'text\tlabel\n007\tNA\na "fine" café, 日本\tpos\n',
    "quoted.txt": '"text"\t"label"\n007\tNA\n"a ""fine"" café, 日本"\tpos\n',
    "array.json": json.dumps([{"text": a, "label": b} for a, b in CLEAN], indent=2),
    "lines.jsonl": "\ufeff"
    + "\r\n\r\n".join(json.dumps({"label": b, "text": a}) for a, b in CLEAN),
}


def files(path, regression=False, max_damaged=0):
    return TextFiles(str(path), None, None, ["text"], "label", regression, 0, max_damaged)


def pairs(texts):
    return [(*texts[i], texts.labels[i]) for i in range(len(texts))]


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_tables_give_the_clean_rows(tmp_path, name):
    assert pairs(files(write(tmp_path / name, UNTIDY[name])).train) == CLEAN


@given(st.lists(st.text('ab,;"\n\té\u2028 '), min_size=1), st.sampled_from(",;"))
def test_what_csv_writes_comes_back(tmp_path_factory, texts, separator):
    content, expected = io.StringIO(), [(f"<{text}>", "x") for text in texts]
    writer = csv.writer(content, delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerows([("text", "label"), *expected])
    path = write(tmp_path_factory.getbasetemp() / "any.csv", content.getvalue())
    assert pairs(files(path).train) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review,label\nx,1\n", "no column text. It begins with: review, label. Set"),
        ("a.csv", "", "It is empty"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "text,label,text\nx,1,y\n", "line 1: 2 columns are named text"),
        ("a.csv", 'text,label\n"x\ny",1\nso, so,1\n', "line 4: it has 3 columns, not 2"),
        ("a.csv", 'text,label\nx,1\n"open,1\ny,0\n', "line 3: its quotes don't pair up"),
        ("a.csv", "text,label\n,1\n,0\n", "no text in the column text"),
        ("a.csv", "text,label\nx,\n", "line 2: its label is empty"),
        ("a.csv", "text,label\n,-\nx,1\n", "line 2: it has neither a text nor a label"),
        ("a.csv", "text,label\nx,1\ny,0\nz,2\nTotal,3\n", "line 5: it is the total"),
        ("a.csv", "id,text,label\n1,x,1\n2,y,0\n3,z,2\nTotal,,3\n", "line 5: it is the total"),
        ("a.tsv", "text\tlabel\nx\n", "line 2: it has no label"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": null, "label": 1}', "line 2: it has no t"),
        ("a.jsonl", '{"body": "x", "label": 1}', "no column text. It begins with: body, label"),
        ("a.json", '[{"text": "x", "label": [1, 2]}]', "line 1: it has no label"),
    ],
)
def test_a_bad_table_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        files(write(tmp_path / name, content)).train  # noqa: B018


def test_other_encodings_folders_and_endless_lines_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 20)
    monkeypatch.setattr(lines, "BLOCK_BYTES", 15)
    (tmp_path / "a.csv").write_text("text,label\ncafé,1", "cp1252")
    write(tmp_path / "b.csv", f"text,label\n{'x' * 30},1")
    for name, message in {"a.csv": "Save it as UTF-8", "b.csv": "line 2", "": "directory"}.items():
        with pytest.raises(InputError, match=message):
            files(tmp_path / name).train  # noqa: B018


def test_damaged_rows_are_skipped_up_to_the_allowance(tmp_path):
    path = write(tmp_path / "a.csv", "text,label\nx,1\ny\nz,\nw,0\n")
    dataset = files(path, max_damaged=2)
    assert pairs(dataset.train) == [("x", "1"), ("w", "0")]
    assert len(dataset.damage.skipped) == 2
    with pytest.raises(InputError, match=r"line 4.*max_damaged=1"):
        files(path, max_damaged=1).train  # noqa: B018


def test_spellings_of_a_label_are_one_class(tmp_path):
    train = write(tmp_path / "a.csv", "text,label\nx,1.0\ny, 1\nz,no\n")
    val = write(tmp_path / "b.csv", "text,label\nx,No\ny,01\n")
    data = ("text_classification", "dataset=text", f"dataset.path={train}")
    task = task_of(*data, f"dataset.val_path={val}")
    assert task.model.config.id2label == {0: "1", 1: "no"}
    assert task.train_data.targets["label"].tolist() == [0, 0, 1]
    assert task._val[""].targets["label"].tolist() == [1, 0]
    write(train, "text,label\nx,No\ny,no\nz,yes\n")
    with pytest.raises(InputError, match=r"a\.csv has both the labels 'No' and 'no'"):
        task_of(*data)


def test_decimal_commas_are_read_unless_they_might_be_thousands(tmp_path):
    path = write(tmp_path / "a.csv", "text;label\nx;1,5\ny;-0,125\nz;2e1\n")
    assert list(map(float, files(path, regression=True).train.labels)) == [1.5, -0.125, 20]
    for number in ("1,234", "nan", "high"):
        with pytest.raises(InputError, match=f"line 2: the label {number} is not a plain number"):
            files(write(path, f"text;label\nx;{number}"), regression=True).train  # noqa: B018


A, B = '"An open quote', 'and "a pair"'
_PAIR = "index\tsentence1\tsentence2"
_MNLI = "index\tsentence1_parse\tsentence1\tsentence2\tlabel1\tgold_label"
GLUE = {
    "cola": f"gj04\t1\t\t{A}",
    "mnli": f"{_MNLI}\n0\t(S)\t{A}\t{B}\tentailment\tneutral",
    "mrpc": f"\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t5\t6\t{A}\t{B}",
    "qnli": f"index\tquestion\tsentence\tlabel\n0\t{A}\t{B}\tnot_entailment",
    "qqp": f"id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t5\t6\t{A}\t{B}\t1",
    "rte": f"{_PAIR}\tlabel\n0\t{A}\t{B}\tentailment",
    "sst2": f"sentence\tlabel\n{A}\t0",
    "stsb": f"{_PAIR}\tscore\n0\t{A}\t{B}\t3.800",
    "wnli": f"{_PAIR}\tlabel\n0\t{A}\t{B}\t0",
}


@pytest.mark.parametrize("name", GLUE)
def test_each_glue_layout(tmp_path, name):
    write(tmp_path / "train.tsv", GLUE[name] + "\r\n\r\n")
    label = {"cola": "1", "mrpc": "1"}.get(name, GLUE[name].split("\t")[-1])
    texts = (A,) if name in ("cola", "sst2") else (A, B)
    assert pairs(Glue(name, str(tmp_path), None, None, 0).train) == [(*texts, label)]


def glue_task(name, folder, *overrides):
    glue = ("dataset=glue", f"dataset.name={name}", f"dataset.path={folder}")
    return task_of("text_classification", *glue, *overrides)


def test_mnli_scores_both_dev_sets_and_predicts_for_the_server(tmp_path):
    for name in ("train", "dev_matched"):
        write(tmp_path / "MNLI" / f"{name}.tsv", GLUE["mnli"])
    write(tmp_path / "MNLI/dev_mismatched.tsv", GLUE["mnli"].replace("neutral", "contradiction"))
    task = glue_task("mnli", tmp_path)
    task.model.classifier.bias.data[1] = 9
    scores = evaluator(task).scores("val")
    assert (scores["val/accuracy"], scores["val/mismatched/accuracy"]) == (1, 0)
    test = write(tmp_path / "test_matched.tsv", f"{_PAIR}\n7\t{A}\t{B}\n")
    assert list(evaluator(task).rows(test)) == [{"index": "7", "prediction": "neutral"}]


def test_stsb_predictions_stay_on_its_scale_and_cola_ranks_by_matthews(tmp_path):
    for name in ("stsb", "cola"):
        for file in ("train.tsv", "dev.tsv"):
            write(tmp_path / name / file, GLUE[name])
    task = glue_task("stsb", tmp_path / "stsb")
    task.model.classifier.bias.data[0] = 9
    assert [row["prediction"] for row in evaluator(task).rows(tmp_path / "stsb/dev.tsv")] == [5]
    assert task.objective == ("val/pearson", "max")
    assert glue_task("cola", tmp_path / "cola").objective == ("val/matthews", "max")


def test_glue_mistakes_say_what_to_change(tmp_path):
    with pytest.raises(InputError, match=r"holds no train\.tsv.*RTE folder"):
        glue_task("rte", tmp_path)
    for file in ("train.tsv", "dev.tsv"):
        write(tmp_path / file, GLUE["rte"])
    with pytest.raises(InputError, match=r"Is it MRPC\? If not, set dataset\.name"):
        glue_task("mrpc", tmp_path)
    with pytest.raises(InputError, match="line 2: the label entailment is none of 0, 1"):
        glue_task("wnli", tmp_path)
    test = write(tmp_path / "test.tsv", f"{_PAIR}\n0\t{A}\t{B}")
    with pytest.raises(InputError, match="give them to launcher predict"):
        glue_task("rte", tmp_path, f"dataset.test_path={test}")


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ("task=masked_lm model.config=FILE", "model.tokenizer"),
        ("task=masked_lm model.config=FILE model.name=bert", "model.config"),
        ("experiment=wikitext dataset.path=FILE dataset.regression=true", "dataset.regression"),
        ("experiment=wikitext dataset.path=FILE dataset.columns=[a,b,c]", "dataset.columns"),
        ("task=text_classification dataset=text dataset.columns=[label]", "dataset.columns"),
        ("task=question_answering task.max_tokens=128", "task.stride"),
        ("experiment=glue_mrpc dataset.path=. dataset.name=sst-2", "dataset.name"),
    ],
)
def test_settings_that_do_not_fit(overrides, key):
    with pytest.raises(ConfigError, match=f"{key}: "):
        compose(*(word.replace("FILE", __file__) for word in overrides.split()))


def test_the_high_rate_comes_and_goes_with_the_generated_data():
    assert compose("task=text_classification")["optimizer"]["lr"] == 3e-3
    real = compose("task=text_classification", "dataset=glue", "dataset.path=.")
    assert real["optimizer"]["lr"] == 3e-5
