"""Through the real command: a run learns, and its folder serves alone."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from transformers import AutoTokenizer, BertModel

from tests.domains.text.building import save_bert, write

BRIEF = ("trainer.batch_size=16", "eval.every=100%", "tracker=none", "trainer.device=cpu")


def open_run(head, run):
    auto = getattr(transformers, f"AutoModelFor{head}")
    model, report = auto.from_pretrained(run.dir, output_loading_info=True)
    assert not any(report.values())
    loaded = model.state_dict()
    tied = {name: run.weights[stored] for name, stored in model.all_tied_weights_keys.items()}
    torch.testing.assert_close(loaded, run.weights | tied, rtol=0, atol=0)
    return model, AutoTokenizer.from_pretrained(run.dir)


def test_a_fine_tuned_classifier_predicts_and_exports_without_its_sources(launcher):
    sources = launcher.cwd / "sources"
    save_bert(sources, BertModel, initializer_range=0.3)
    write(sources / "a.csv", "text,label\n" + "good film,süß\nvery bad film,007\n" * 20)
    run = launcher.train(
        *("dataset=text", "dataset.path=sources/a.csv", "model.name=sources", "optimizer.lr=0.005"),
        *("trainer.duration=30steps", "trainer.workers=1", *BRIEF),
        base=["task=text_classification"],
    )
    assert run.record["objective"] == {"name": "val/accuracy", "mode": "max", "value": 1}
    assert "fork" not in run.result.err  # tokenizers would complain of the worker
    shutil.rmtree(sources)
    model, tokenizer = open_run("SequenceClassification", run)
    assert model.config.id2label == {0: "007", 1: "süß"}

    texts = ["very bad film", "good film", "the cats sat on the very very good mat ."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    logits = model(**inputs).logits.detach()
    launcher(
        "predict", "run", write(launcher.cwd / "new.txt", "\n".join(texts)), "--out", "out.csv"
    )
    rows = list(csv.DictReader((launcher.cwd / "out.csv").read_text().splitlines()))
    assert [(row["label"], row["text"]) for row in rows[:2]] == [
        ("007", texts[0]),
        ("süß", texts[1]),
    ]
    probabilities = [float(row["probability"]) for row in rows]
    assert probabilities == pytest.approx(logits.softmax(dim=1).amax(dim=1).tolist(), abs=1e-5)

    launcher("export", "run", "--out", "model.onnx")
    session = onnxruntime.InferenceSession(launcher.cwd / "model.onnx")
    (exported,) = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    torch.testing.assert_close(torch.tensor(exported), logits)


def test_question_answering_learns_and_writes_the_scorers_file(launcher):
    run = launcher.train("trainer.duration=60steps", *BRIEF, base=["task=question_answering"])
    assert run.series("val/f1")[0] < 0.3 < 0.8 < run.series("val/f1")[60]
    open_run("QuestionAnswering", run)
    passages = "id,question,context\nx,number?,b c 42 d e f\ny,number?,k l m n o k\n"
    launcher("predict", "run", write(launcher.cwd / "new.csv", passages), "--out", "out.json")
    assert json.loads((launcher.cwd / "out.json").read_text()) == {"x": "42", "y": ""}


def test_masked_lm_learns_and_its_weights_stay_tied(launcher):
    run = launcher.train("trainer.duration=30steps", *BRIEF, base=["task=masked_lm"])
    assert run.series("val/loss")[30] < run.series("val/loss")[0] - 1
    model, _ = open_run("MaskedLM", run)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_weights_leave_out_a_classifier_for_other_classes(launcher):
    base = ("task=text_classification", "dataset=text", "trainer.duration=0steps", *BRIEF)
    for name in ("yes", "red"):
        write(launcher.cwd / f"{name}.csv", "text,label\n" + f"a,{name}\nb,other\n" * 20)
    first = launcher.train("dataset.path=yes.csv", "trainer.duration=1steps", base=base).weights
    other = launcher.train("dataset.path=red.csv", "weights=run", into="other", base=base).weights
    changed = {name for name in first if not torch.equal(first[name], other[name])}
    assert changed == {"classifier.weight", "classifier.bias"}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_regression_under_bf16_keeps_the_digits_of_its_outputs(launcher, level):
    rows = "".join(f"{'a b c d'[: 1 + n % 7]},{n}\n" for n in range(20))
    (launcher.cwd / "rows.csv").write_text("text,label\n" + rows)
    data = ("task=text_classification", "dataset=text", "dataset.path=rows.csv")
    data += ("dataset.regression=true", "trainer.batch_size=2", "trainer.device=cpu")
    launcher.train("amp=bf16", f"amp.level={level}", "trainer.duration=1steps", base=data)
    launcher("predict", "run", "rows.csv", "--out", "out.npz")
    numbers = torch.from_numpy(np.load(launcher.cwd / "out.npz")["label"])
    assert (numbers != numbers.bfloat16().float()).all()
