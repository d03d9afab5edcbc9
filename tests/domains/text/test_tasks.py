"""Each task against the loss and the outputs of transformers' own models, one text at a time."""

import itertools
import json

import numpy as np
import pytest
import torch
from transformers import BertForMaskedLM, BertModel
from transformers.trainer_pt_utils import LabelSmoother

from launcher.errors import ConfigError
from tests.domains.text.building import (
    CPU,
    evaluator,
    save_bert,
    task_of,
    whole_batch,
    write,
    write_squad,
)
from trainers.data.loader import Loader
from trainers.data.protocols import Damage
from trainers.domains.text.squad import Squad, questions_to_answer
from trainers.domains.text.task import padded_length
from trainers.errors import InputError
from trainers.monitor.recorder import numbers_in
from trainers.seeds import derive

TASKS = ("text_classification", "question_answering", "masked_lm")


def from_file(name, path, *overrides):
    dataset = "squad" if name == "question_answering" else "text"
    return task_of(name, f"dataset={dataset}", f"dataset.path={path}", *overrides)


@pytest.mark.parametrize("name", TASKS)
def test_scores_and_losses_do_not_depend_on_the_batch(name):
    task = task_of(name)
    small, large = (numbers_in(evaluator(task, size).scores("val")) for size in (7, 200))
    assert small == pytest.approx(large, rel=1e-5)

    def loss_and_count(indices):
        batch = task.train_data.read_batch(indices, derive(indices))
        assert batch["input_ids"].shape[1] == batch["attention_mask"].sum(dim=1).max()
        loss, task.samples_per_batch = task(batch), len(indices)
        return (loss["loss"] if isinstance(loss, dict) else loss).item(), task.count(batch)

    losses, counts = zip(*map(loss_and_count, np.arange(8)[:, None]), strict=True)
    together = (np.average(losses, weights=counts), sum(counts))
    assert loss_and_count(np.arange(8)) == pytest.approx(together, rel=1e-5)


@pytest.mark.parametrize("name", TASKS)
def test_the_padding_for_a_gpu_leaves_few_lengths_and_the_same_scores(name, monkeypatch):
    stride = ["task.stride=9"] * (name == "question_answering")
    task, lengths = task_of(name, "task.max_tokens=40", *stride), set()
    expected = numbers_in(evaluator(task, 10).scores("val"))
    task.model.register_forward_pre_hook(
        lambda _, __, inputs: lengths.add(inputs["input_ids"].shape[1]), with_kwargs=True
    )
    monkeypatch.setattr("trainers.domains.text.task.plans_each_shape", lambda device: True)
    assert numbers_in(evaluator(task, 10).scores("val")) == pytest.approx(expected, rel=1e-5)
    assert {32} <= lengths <= {16, 32, 40}


def test_that_padding_adds_a_quarter_at_most_to_a_long_text():
    padded = {length: padded_length(length) for length in range(1, 513)}
    assert len(set(padded.values())) == 16
    assert all(n <= longer <= max(n + 15, 1.25 * n) for n, longer in padded.items())


def test_grouping_by_length_saves_padding():
    def padding(grouped):
        task = task_of("text_classification", f"task.group_by_length={grouped}")
        steps = evaluator(task, 4).loader.steps(task.train_data, 0, 10)
        return sum((batch["attention_mask"] == 0).sum() for (batch,) in steps)

    assert padding(True) < padding(False) / 2


def test_a_step_deals_its_own_samples_to_micro_batches_by_length():
    task = task_of("text_classification")
    (whole,) = next(Loader(CPU, task.collate, 0, 16, 1, 0).steps(task.train_data, 0, 1))
    parts = next(Loader(CPU, task.collate, 0, 4, 4, 0).steps(task.train_data, 0, 1))
    lengths = torch.cat([part["attention_mask"].sum(1) for part in parts]).tolist()
    assert lengths == sorted(whole["attention_mask"].sum(1).tolist())
    assert parts[0]["input_ids"].shape[1] < whole["input_ids"].shape[1]


@pytest.mark.parametrize("regression", [False, True])
def test_pairs_get_the_inputs_and_the_loss_of_transformers(tmp_path, regression):
    save_bert(tmp_path / "base", BertModel)
    first, second = (
        ["good film", "the cat sat on the very very bad mat"],
        ["bad", "who sat where ?"],
    )
    table = "".join(f"{b},{y},{a}\n" for a, b, y in zip(first, second, [10, 9], strict=True))
    task = from_file(
        "text_classification",
        write(tmp_path / "a.csv", f"b,y,a\n{table}"),
        *("dataset.columns=[a,b]", "dataset.label_column=y", f"dataset.regression={regression}"),
        *(f"model.name={tmp_path}/base", "task.max_tokens=11", "dataset.holdout=0"),
    ).eval()
    inputs = task.tokenizer(
        first, second, padding=True, truncation=True, max_length=11, return_tensors="pt"
    )
    batch, labels = whole_batch(task.train_data), [10.0, 9.0] if regression else [1, 0]
    torch.testing.assert_close(batch, {**inputs, "label": torch.tensor(labels)})
    torch.testing.assert_close(
        task(batch)["loss"], task.model(**inputs, labels=batch["label"]).loss
    )


def test_label_smoothing_is_that_of_transformers_and_spares_the_validation_loss():
    plain, task = (task_of("text_classification", f"task.label_smoothing={x}") for x in (0, 0.3))
    for each in (plain, task):
        each.model.classifier.bias.data[0] = 2
    batch = whole_batch(task.train_data)
    expected = LabelSmoother(0.3)(task.outputs(batch), batch["label"])
    torch.testing.assert_close(task(batch)["loss"], expected)
    assert evaluator(task).scores("val")["val/loss"] == evaluator(plain).scores("val")["val/loss"]


@pytest.mark.parametrize("data", ["text dataset.regression=true", "glue dataset.name=stsb"])
def test_numbers_are_not_smoothed(data):
    settings = f"dataset={data} dataset.path=. task.label_smoothing=0.1"
    with pytest.raises(ConfigError, match="label_smoothing: these labels are numbers"):
        task_of("text_classification", *settings.split())


def test_holdout_takes_its_share_of_each_class_and_unknown_classes_are_refused(tmp_path):
    path = write(tmp_path / "a.csv", "text,label\n" + "x,rare\n" * 10 + "y,usual\n" * 30)
    task = from_file("text_classification", path, "dataset.holdout=0.2")
    assert whole_batch(task.train_data)["label"].bincount().tolist() == [8, 24]
    task.model.classifier.bias.data[1] = 9
    assert evaluator(task).scores("val")["val/accuracy"] == 6 / 8
    other = write(tmp_path / "b.csv", "text,label\nx,rare\ny,usal\n")
    for key in ("val_path", "test_path"):
        with pytest.raises(InputError, match=r"b\.csv, line 3: .* no class usal\. Change it to"):
            from_file("text_classification", path, f"dataset.{key}={other}")
    with pytest.raises(InputError, match="has 1 distinct labels"):
        from_file("text_classification", write(path, "text,label\nx,1\ny,1\n"))


@pytest.mark.parametrize("name", ["text_classification", "masked_lm"])
def test_the_fingerprint_follows_the_content_and_not_the_path(tmp_path, name):
    def fingerprint(file, text):
        path = write(tmp_path / file, f"text,label\n{text},0\nb,1\n")
        return from_file(name, path, f"dataset.val_path={path}").fingerprint()

    first = fingerprint("a.csv", "x")
    assert first == fingerprint("b.csv", "x")
    assert dict(first.items() & fingerprint("a.csv", "y").items()).keys() <= {"classes"}


LONG = "é " + " ".join(f"{letter}{letter}" for letter in "bcdefghijklmnopqrstuvwxyz")


def test_windows_cover_the_passage_and_point_to_the_answer_where_it_is_whole(tmp_path):
    path = write_squad(tmp_path / "a.json", {LONG: [("q " * 30, "mm nn")]})
    task = from_file(
        "question_answering", path, "task.max_tokens=23", "task.stride=3", "dataset.holdout=0"
    )
    tokenizer, batch = task.tokenizer, whole_batch(task.train_data)
    passage = tokenizer(LONG, add_special_tokens=False).input_ids
    question = tokenizer("q " * 9 + "q").input_ids
    assert len(task.train_data) == 1 + np.ceil((len(passage) - 10) / 3)
    for number, (ids, (first, last)) in enumerate(
        zip(batch["input_ids"].tolist(), batch["answer"], strict=True)
    ):
        window = passage[3 * number : 3 * number + 10]
        assert ids[: 13 + len(window)] == [*question, *window, tokenizer.sep_token_id]
        expected = " mm nn" if "mm nn" in tokenizer.decode(window) else "[CLS]"
        assert tokenizer.decode(ids[first : last + 1]) == expected
    assert batch["answer"].any()


@pytest.mark.parametrize("longest", [1, 4])
def test_the_answer_is_the_best_span_of_any_window(tmp_path, longest):
    path = write_squad(tmp_path / "a.json", {LONG: [("q", "mm")]})
    settings = ("task.max_tokens=24", "task.stride=8", f"task.max_answer_tokens={longest}")
    task = from_file("question_answering", path, *settings, "dataset.holdout=0").eval()
    windows = task.tokenizer(
        *("q", LONG),
        truncation="only_second",
        max_length=24,
        stride=20 - 8,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    spans, nones = [], []
    for window in windows.encodings:
        inputs = {"input_ids": [window.ids], "token_type_ids": [window.type_ids]}
        output = task.model(**{name: torch.tensor(x) for name, x in inputs.items()})
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        nones.append(starts[0] + ends[0])
        inside = [i for i, part in enumerate(window.sequence_ids) if part == 1]
        for i, j in itertools.product(inside, inside):
            if 0 <= j - i < longest:
                spans.append((starts[i] + ends[j], window.offsets[i][0], window.offsets[j][1]))
    score, start, end = max(spans)
    (row,) = evaluator(task, 2).rows(path)
    assert row["answer"] == LONG[start:end].strip() == LONG[row["start"] : end]
    assert row["score"] == pytest.approx(score - min(nones), abs=1e-5)

    table = write(tmp_path / "a.csv", f"context,question\n{LONG},q\n,q\n")
    for margin, expected in {0.01: row["answer"], -0.01: ""}.items():
        threshold = f"task.no_answer_threshold={margin - float(row['score'])}"
        task = from_file("question_answering", path, *settings, "dataset.holdout=0", threshold)
        assert [row["answer"] for row in evaluator(task).rows(table)] == [expected, ""]


@pytest.mark.parametrize(("answer", "abstains"), [("b", False), (None, True)])
def test_it_abstains_only_if_training_does_and_holds_out_whole_passages(tmp_path, answer, abstains):
    passages = {"b c": [("q", "b"), ("r", answer)], "d e": [("q", "d"), ("r", "e"), ("s", "e")]}
    path = write_squad(tmp_path / "a.json", passages)
    task = from_file("question_answering", path)
    assert len(task.train_data) == 3

    def favour_no_answer(_module, _inputs, logits):
        logits[:, 0] += 100

    task.model.qa_outputs.register_forward_hook(favour_no_answer)
    assert {row["answer"] == "" for row in evaluator(task).rows(path)} == {abstains}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answers": [{"text": "b", "answer_start": 2}]}, "question 7: the context has 'c' at 2"),
        ({"answers": None}, "question 7: it has no answers"),
        ({"question": None}, r"not in SQuAD's format: .*qas\[0\]\.question"),
    ],
)
def test_a_bad_squad_file_is_named_with_its_question(tmp_path, change, message):
    paragraph = {"context": "b c", "qas": [{"id": 7, "question": "q"} | change]}
    path = write(
        tmp_path / "a.json", "\ufeff" + json.dumps({"data": [{"paragraphs": [paragraph]}]})
    )
    with pytest.raises(InputError, match=message):
        Squad(str(path), None, None, 0, 0).train  # noqa: B018


def test_questions_that_share_an_id_are_not_answered(tmp_path):
    with pytest.raises(InputError, match="two questions have the id 1"):
        questions_to_answer(
            write(tmp_path / "a.csv", "id,question,context\n1,a,b\n1,c,d"), Damage()
        )


def test_blocks_hold_all_the_text_in_order_and_whole_lines_are_held_out(tmp_path):
    lines = [f"line {number} é" for number in range(40)]
    path = write(tmp_path / "a.txt", "\ufeff" + "\r\n\r\n".join(lines))

    def text(share):
        task = from_file("masked_lm", path, "task.max_tokens=16", f"dataset.holdout={share}")
        batch = whole_batch(task.train_data.tokens)
        assert batch["input_ids"].shape[1] == 16
        return task.tokenizer.decode(batch["input_ids"].flatten(), skip_special_tokens=True)

    assert text(0).strip() == "\n".join(lines)
    kept = text(0.25).strip().split("\n")
    assert kept == [line for line in lines if line in kept]
    assert len(kept) / len(lines) == pytest.approx(0.75, abs=0.1)
    with pytest.raises(InputError, match="is read as plain text"):
        from_file("masked_lm", path, "dataset.columns=[body]")


def test_masks_follow_berts_rule_and_the_loss_is_that_of_transformers(tmp_path):
    path = write(tmp_path / "a.txt", "the cat sat on a mat " * 400)
    task = from_file("masked_lm", path, "task.max_tokens=102", "task.mask_rate=0.3")
    data = task.train_data
    batch, plain = whole_batch(data, derive(np.arange(len(data)))), whole_batch(data.tokens)
    labels = torch.full_like(plain["input_ids"], -100).scatter(
        1, batch["positions"], batch["labels"]
    )
    hidden, inputs = labels != -100, batch["input_ids"]
    assert hidden.sum(dim=1).tolist() == [30] * len(data)
    assert not hidden[:, [0, -1]].any()
    assert torch.equal(inputs.where(~hidden, labels), plain["input_ids"])
    shares = [(inputs == x)[hidden].float().mean() for x in (task.tokenizer.mask_token_id, labels)]
    assert shares == pytest.approx([0.8, 0.1], abs=0.03)
    assert task.count(batch) == hidden.sum()
    torch.testing.assert_close(task(batch)["loss"], task.model(inputs, labels=labels).loss)
    assert not torch.equal(whole_batch(data, derive(1, np.arange(len(data))))["input_ids"], inputs)


def test_predict_fills_each_mask_with_the_likeliest_token(tmp_path):
    model = save_bert(tmp_path / "base", BertForMaskedLM, initializer_range=1.0).eval()
    task, texts = (
        task_of("masked_lm", f"model.name={tmp_path}/base"),
        ["[MASK]", "Cat [MASK] [MASK]."],
    )
    path = write(tmp_path / "a.txt", "\n\n".join(texts))
    for text, row in zip(texts, evaluator(task).rows(path), strict=True):
        ids = task.tokenizer(text, return_tensors="pt").input_ids
        best = model(ids).logits[ids == task.tokenizer.mask_token_id].softmax(dim=1).max(dim=1)
        words = task.tokenizer.convert_ids_to_tokens(best.indices)
        assert row["filled"] == text.replace("[MASK]", "{}").format(*words).replace(" ##", "")
        torch.testing.assert_close(row["probability"], best.values.prod())
    for text, message in {"the cat": "no .MASK.", "cat " * 200 + "[MASK]": "203 tokens"}.items():
        with pytest.raises(InputError, match=f"line 2: .*{message}"):
            list(evaluator(task).rows(write(path, f"[MASK]\n{text}")))
