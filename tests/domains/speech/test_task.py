import io
import itertools
import json
import math

import numpy as np
import onnxruntime
import pytest
import sentencepiece
import soundfile
import torch

from launcher.errors import ConfigError
from launcher.runs.folder import RunFolder
from tests.composing import COMPOSER
from tests.domains.speech.corpus import (
    build,
    build_on,
    evaluator,
    whole_batch,
    write_lines,
    write_manifest,
)
from trainers.domains.speech.task import Speech
from trainers.errors import InputError
from trainers.evaluation import evaluating
from trainers.export.formats import export

FEW = ("dataset.num_samples=4", "dataset.holdout=0")


def warmed(task):
    """Fresh statistics map zeros to zeros, which would hide any leak of padding."""
    for module in task.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.normal_(module.bias)
    task(whole_batch(task))
    return task


def train_pieces(path, **settings):
    model, texts = io.BytesIO(), iter(["the cat sat", "the hat", "a cat hat"] * 4)
    settings |= {"model_type": "bpe", "vocab_size": 16, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=model, **settings
    )
    path.write_bytes(model.getvalue())
    return path


def test_the_default_job_learns_and_transcribes_other_files(launcher, tmp_path):
    quick = ("trainer.duration=80steps", "eval.every=100%", "dataset.holdout=0.05", "tracker=none")
    run = launcher.train(*quick, base=("task=speech", "trainer.device=cpu"))
    assert run.series("val/wer")[0] > 0.9
    assert run.record["objective"]["name"] == "val/wer"
    assert run.record["objective"]["value"] < 0.1

    clips, unseen = build("dataset.num_samples=703").dataset.train, (700, 701, 702)
    soundfile.write(tmp_path / "talk.flac", np.concatenate([clips[i] for i in unseen]), 8000)
    seconds = clips.samples[700:] / 8000
    spans = [{"offset": seconds[:i].sum(), "duration": seconds[i]} for i in range(3)]
    write_lines(tmp_path / "talk.json", *({"audio_filepath": "talk.flac"} | s for s in spans))
    launcher("predict", "run", "talk.json", "--out", "out.jsonl")
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    for row, index, span in zip(rows, unseen, spans, strict=True):
        assert row == pytest.approx({"path": "talk.flac", "text": clips.text(index), **span})


def test_15x5_has_the_published_size(tmp_path):
    path = write_manifest(tmp_path / "m.json", ["abcdefghijklm nopqrstuvwxyz'"], [1])
    data = ("dataset=manifest", f"dataset.path={path}", "dataset.holdout=0")
    task = build("model=quartznet15x5", *data)
    assert round(sum(p.numel() for p in task.parameters()) / 1e6, 1) == 18.9


def test_the_size_keys_shape_the_model():
    sizes = ("model.widths=[4,6,8]", "model.kernels=[3,5,7]", "model.blocks=2", "model.repeats=3")
    task = build(*FEW, *sizes, "model.dropout=0.5")
    depthwise = [m for name, m in task.named_modules() if name.endswith("depthwise")]
    assert [m.kernel_size[0] for m in depthwise] == [3] + [3] * 6 + [5] * 6 + [7]
    assert [m.in_channels for m in depthwise] == [64] + [4] * 7 + [6] * 6
    assert task(whole_batch(task)) != task(whole_batch(task))


def test_a_users_own_model_gets_the_sizes_and_the_characters():
    class Framewise(torch.nn.Linear):
        def forward(self, features, lengths):
            return super().forward(features)

    def build_model(num_bands, num_classes):
        return Framewise(num_bands, num_classes)

    task = Speech(build_model, build(*FEW).dataset, None)
    assert task.model.out_features == len(set("".join(task.train_data.references()))) + 1
    assert task(whole_batch(task)).isfinite()
    with pytest.raises(InputError, match="dataset=manifest"):
        Speech(build_model, [], None)


@pytest.mark.parametrize(
    "mistake",
    ["model.kernels=[9,9]", "model.kernels=[9,9,4]", "model.widths=[]", "dataset.sample_hz=16"],
)
def test_impossible_sizes_are_refused(mistake):
    with pytest.raises(ConfigError, match=mistake.partition("=")[0]):
        COMPOSER.compose(["task=speech", mistake])


def test_the_loss_sums_every_alignment_and_averages_over_clips(tmp_path):
    texts = ["ab", "aa", ""]
    task = build_on(write_manifest(tmp_path / "m.json", texts, [0.07, 0.09, 0.03]))
    batch, losses = whole_batch(task), []
    logits = task.model(batch["features"], batch["frames"])
    for text, frames, chances in zip(texts, (4, 5, 2), logits.softmax(2).tolist(), strict=True):
        total = 0
        for path in itertools.product("ab-", repeat=frames):
            if "".join(c for c, _ in itertools.groupby(path)).replace("-", "") == text:
                total += math.prod(chances[t]["ab-".index(c)] for t, c in enumerate(path))
        losses.append(-math.log(total))
    assert task(batch).item() == pytest.approx(np.mean(losses), rel=1e-5)
    assert task.count(batch) == 3


def test_error_rates_are_over_the_corpus_and_count_unseen_characters(tmp_path):
    train = write_manifest(tmp_path / "m.json", ["to be or not"])
    val = write_manifest(tmp_path / "val.json", ["To be or not", "zoo"], [0.5, 0.6])
    task = build_on(train, f"dataset.val_path={val}", "model.lower_case=true")
    guesses = {"text": ["to be not", "too"], "loss": torch.tensor([1.0, 2.0])}
    assert task.evaluate("val", lambda _: guesses) == {"wer": 2 / 5, "cer": 4 / 15, "loss": 1.5}
    assert math.isfinite(evaluator(task, amp="bf16").scores("val")["val/loss"])


def test_a_clip_is_heard_alike_whatever_is_beside_it(tmp_path):
    path = write_manifest(tmp_path / "m.json", ["ab", "cd", "ef"], [0.15, 0.9, 0.32])
    task = warmed(build_on(path, f"dataset.val_path={path}"))
    alone, together = evaluator(task, 1), evaluator(task, 3)
    assert alone.scores("val") == pytest.approx(together.scores("val"), rel=1e-5)
    rows = list(together.rows(tmp_path))
    assert rows == list(alone.rows(path)) == [next(alone.rows(tmp_path / r["path"])) for r in rows]
    assert all(row["text"] for row in rows)


@pytest.mark.parametrize(("lower_case", "tokens"), [("null", " AaΣΩ"), ("true", " aςω")])
def test_characters_come_from_the_training_text(tmp_path, lower_case, tokens):
    path = write_manifest(tmp_path / "m.json", ["Aa ΩΣ"])
    vocabulary = build_on(path, f"model.lower_case={lower_case}").model.vocabulary
    assert "".join(vocabulary.tokens) == tokens
    blank, first = len(tokens), tokens[1]
    assert vocabulary.transcript([0, 1, 1, blank, 1, 0, blank, 0, 1]) == f"{first}{first} {first}"


def test_sentencepiece_stays_with_the_run(tmp_path):
    file, path = (
        train_pieces(tmp_path / "sp.model"),
        write_manifest(tmp_path / "m.json", ["The Cat"]),
    )
    settings = ["task=speech", "dataset=manifest", f"dataset.path={path}", "dataset.holdout=0"]
    settings += [f"model.tokenizer={file}", "model.lower_case=true"]
    task, run = build(*settings[1:]), RunFolder(tmp_path / "run")
    tokens = sentencepiece.SentencePieceProcessor(str(file)).encode("the cat")
    assert whole_batch(task)["tokens"].tolist() == tokens
    assert len(tokens) < len("the cat")
    run.path.mkdir()
    run.write_metadata(task.dataset.metadata)
    task.save_files(run.path)
    file.unlink()
    path.write_text("")
    vocabulary = build(*settings[1:], run=run).model.vocabulary
    assert vocabulary.transcript([x for token in tokens for x in (token, token, 16)]) == "the cat"


def test_tokenizer_mistakes_are_named(tmp_path, caplog):
    path = write_manifest(tmp_path / "m.json", ["a hat", "The Cat"])
    whole_batch(build_on(path, f"model.tokenizer={train_pieces(tmp_path / 'sp.model')}"))
    assert "can't spell 1 of 2 transcripts" in caplog.text
    train_pieces(tmp_path / "tokenizer.model", normalization_rule_name="nmt_nfkc_cf")
    folding = f"model.tokenizer={tmp_path}"
    assert build_on(path, folding).train_data.references() == ["a hat", "the cat"]
    with pytest.raises(InputError, match="folds case"):
        build_on(path, folding, "model.lower_case=false")
    (tmp_path / "empty").touch()
    for wrong in (path, tmp_path / "empty", tmp_path / "gone"):
        with pytest.raises(InputError, match=r"model\.tokenizer: .*Name a SentencePiece"):
            build_on(path, f"model.tokenizer={wrong}")


def test_onnx_takes_any_batch_and_length(tmp_path):
    task = warmed(build(*FEW, "model.widths=[8]", "model.kernels=[5]"))
    export(task, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for lengths in ([1], [230, 17, 64]):
        features, frames = torch.randn(len(lengths), lengths[0], 64), torch.tensor(lengths)
        got, kept = session.run(None, {"features": features.numpy(), "lengths": frames.numpy()})
        with evaluating(task):
            np.testing.assert_allclose(got, task.model(features, frames).log_softmax(2), atol=1e-4)
        assert kept.tolist() == [math.ceil(length / 2) for length in lengths]
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert about["vocabulary"] == sorted(set("".join(task.train_data.references())))
    assert about["blank"] == got.shape[2] - 1
    assert about["preprocessing"]["sample_hz"] == 8000


@pytest.mark.cuda
def test_deterministic_training_works_on_cuda(launcher):
    base = ("task=speech", "trainer.device=cuda", "trainer.deterministic=true")
    first, second = (launcher.train(base=base, into=name) for name in "ab")
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)
