import json

import huggingface_hub.constants
import pytest
import sentencepiece
import torch
import transformers
from transformers import AutoTokenizer, BertForSequenceClassification, BertModel

from tests.domains.text.building import (
    SMALL,
    WORDS,
    evaluator,
    save_bert,
    task_of,
    whole_batch,
    write,
)
from trainers.errors import InputError


def ids(task, *text):
    return next(task.encoder.whole([text])).ids


def reopened(task, folder):
    task.save_files(folder)
    return AutoTokenizer.from_pretrained(folder)


def test_pretrained_weights_load_as_fp32_and_the_new_ones_are_named(tmp_path, caplog):
    saved = save_bert(tmp_path, BertModel).half()
    saved.save_pretrained(tmp_path)
    with caplog.at_level("INFO"):
        model = task_of("text_classification", f"model.name={tmp_path}").model
    torch.testing.assert_close(model.bert.state_dict(), saved.float().state_dict(), rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert "lacks: classifier.bias, classifier.weight." in caplog.text


def test_a_head_is_kept_for_the_same_classes_and_replaced_for_more(tmp_path):
    names = {0: "LATE", 1: "EARLY", 2: "MIDDLE"}
    saved = save_bert(tmp_path / "same", BertForSequenceClassification, id2label=names)
    model = task_of("text_classification", f"model.name={tmp_path}/same").model
    assert model.config.id2label == {0: "late", 1: "early", 2: "middle"}
    assert torch.equal(model.classifier.weight, saved.classifier.weight)
    save_bert(tmp_path / "two", BertForSequenceClassification)
    assert task_of("text_classification", f"model.name={tmp_path}/two").model.num_labels == 3


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("wanted", [True, False, None])
def test_lower_case_overrules_the_tokenizer_and_is_saved(tmp_path, own, wanted):
    save_bert(tmp_path / "base", BertModel, lower_case=own)
    case = f"model.lower_case={json.dumps(wanted)}"
    task = task_of("text_classification", f"model.name={tmp_path}/base", case)
    word = "cat" if (own if wanted is None else wanted) else "Cat"
    expected = [2, 5 + WORDS.index(word), 4, 3]
    assert ids(task, "Cat [MASK]") == expected
    assert reopened(task, tmp_path / "run")("Cat [MASK]").input_ids == expected


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_sentencepiece_file_splits_as_sentencepiece_does(tmp_path, kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "The Cats sat", "a fat cat"] * 5),
        model_prefix=tmp_path / "pieces",
        model_type=kind,
        vocab_size=30,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    file = tmp_path / "pieces.model"
    pieces, text = sentencepiece.SentencePieceProcessor(str(file)), "The fat  Cats sat ü"
    task = task_of("masked_lm", f"model.tokenizer={file}")
    assert ids(task, text) == pieces.encode(text, add_bos=True, add_eos=True)
    assert ids(task, "the [MASK] sat")[1:-1] == [
        *pieces.encode("the"),
        task.tokenizer.mask_token_id,
        *pieces.encode("sat"),
    ]
    assert task.model.config.vocab_size == len(pieces) + 2  # with [PAD] and [MASK]
    lower = task_of("masked_lm", f"model.tokenizer={file}", "model.lower_case=true")
    file.unlink()
    assert reopened(lower, tmp_path / "run")(text).input_ids[1:-1] == pieces.encode(text.lower())


@pytest.mark.parametrize("name", ["text_classification", "question_answering", "masked_lm"])
@pytest.mark.parametrize("kind", [{}, {"model_type": "roberta", "type_vocab_size": 1}])
def test_a_configuration_file_builds_its_model(tmp_path, name, kind):
    save_bert(tmp_path / "words", BertModel)
    config = write(tmp_path / "bert_config.json", "\ufeff" + json.dumps(SMALL | kind))
    task = task_of(name, f"model.config={config}", f"model.tokenizer={tmp_path}/words")
    assert task.model.config.model_type == kind.get("model_type", "bert")
    assert task.model.get_input_embeddings().weight.shape == (5 + len(WORDS), 16)
    assert all(x == x for x in evaluator(task).scores("val").values())
    assert ("token_type_ids" in reopened(task, tmp_path / "run")("cat", "mat")) == (not kind)


def test_a_larger_vocabulary_gets_more_embeddings(tmp_path):
    task_of("masked_lm").tokenizer.save_pretrained(tmp_path / "bytes")
    saved = save_bert(tmp_path / "base", transformers.BertForMaskedLM)
    task = task_of("masked_lm", f"model.name={tmp_path}/base", f"model.tokenizer={tmp_path}/bytes")
    old, new = (model.get_input_embeddings().weight for model in (saved, task.model))
    assert len(new) == len(task.tokenizer) > len(old)
    assert torch.equal(new[: len(old)], old)
    assert task(whole_batch(task.train_data))["loss"].isfinite()


def test_dropout_is_the_models_own_unless_it_is_set(tmp_path):
    save_bert(tmp_path, BertModel, hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.3)
    for setting, expected in {"null": {0.2, 0.3}, "0": {0}, "0.4": {0.4}}.items():
        task = task_of("text_classification", f"model.name={tmp_path}", f"model.dropout={setting}")
        assert {m.p for m in task.modules() if isinstance(m, torch.nn.Dropout)} == expected


def test_checkpointing_recomputes_and_gives_the_same_gradients():
    def run(setting):
        task, calls = (
            task_of("masked_lm", "model.dropout=0.1", f"model.checkpointing={setting}"),
            [],
        )
        layer = task.model.bert.encoder.layer[0].intermediate
        layer.register_forward_hook(lambda *_: calls.append(1))
        task(whole_batch(task.train_data))["loss"].backward()
        return len(calls), [parameter.grad for parameter in task.parameters()]

    (once, expected), (twice, gradients) = run("false"), run("true")
    assert (once, twice) == (1, 2)
    torch.testing.assert_close(gradients, expected)


def test_models_that_cannot_be_had_get_a_short_error(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    save_bert(tmp_path / "whole", BertModel).save_pretrained(tmp_path / "wordless")
    own_code = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    write(tmp_path / "custom/config.json", json.dumps(own_code))
    write(tmp_path / "custom/mine.py", "raise SystemExit")
    write(tmp_path / "gpt.json", '{"model_type": "gpt2"}')
    write(tmp_path / "typo.json", '{"model_type": "robertta"}')
    write(tmp_path / "cut.json", '{"model_type"')
    mistakes = {
        "model.name=nobody/nothing": "model.name: can't load nobody/nothing: it is no path",
        "model.name=DIR/wordless": "holds no tokenizer",
        "model.name=DIR/custom": "needs code of its own",
        "model.tokenizer=DIR/gpt.json": "is not a SentencePiece",
        "model.tokenizer=DIR/whole model.config=DIR/gpt.json": "no AutoModelForMaskedLM for gpt2",
        "model.tokenizer=DIR/whole model.config=DIR/typo.json": "Did you mean roberta",
        "model.tokenizer=DIR/whole model.config=DIR/cut.json": "model.config: .*line 1 column",
        "task.max_tokens=513": "at most 512 tokens",
    }
    for overrides, message in mistakes.items():
        with pytest.raises(InputError, match=message) as caught:
            task_of("masked_lm", *(x.replace("DIR", str(tmp_path)) for x in overrides.split()))
        assert "\n" not in str(caught.value)
