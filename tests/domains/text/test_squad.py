import json

import pytest

from tests.tables.formats import save
from trainers.domains.text.squad import Squad
from trainers.errors import InputError

CONTEXT = " Box 7 holds ten pears."


def row(id, *texts, **changes):
    answers = {"text": list(texts), "answer_start": [CONTEXT.find(text) for text in texts]}
    return {
        "id": id,
        "title": "t",
        "context": CONTEXT,
        "question": "?",
        "answers": answers,
    } | changes


def train(path):
    return Squad(str(path), None, None, 0, 0).train


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "saved", "wrapped.json"])
def test_what_datasets_saves_is_the_same_data_as_the_original(tmp_path, name):
    answers = [{"text": "ten pears", "answer_start": 13}, {"text": "pears", "answer_start": 17}]
    qas = [{"id": i, "question": "?", "answers": a} for i, a in (("x", answers), ("y", []))]
    original = {"data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]}
    (tmp_path / "original.json").write_text(json.dumps(original))
    path = save(tmp_path / name, rows := [row("x", "ten pears", "pears"), row("y")])
    if name == "wrapped.json":
        path.write_text(json.dumps({"version": "2", "data": rows}))
    questions = train(path)
    assert (list(questions.ids), questions.answers(0)) == (["x", "y"], ["ten pears", "pears"])
    assert (questions.span(0), questions.span(1)) == ((13, 22), None)
    assert questions.fingerprint() == train(tmp_path / "original.json").fingerprint()


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"text": ["ten"], "answer_start": [0]}, "the context has ' Bo' at 0, not 'ten'"),
        ({"text": ["ten"], "answer_start": []}, "its answers .* differ in length"),
        ("ten", "its answers are not in SQuAD's format"),
        (None, "it has no answers"),
    ],
)
def test_a_wrong_answer_is_named_with_its_line(tmp_path, answers, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: {message}"):
        train(save(tmp_path / "a.jsonl", [row("x", "ten"), row("y", answers=answers)]))
