"""eval, predict and export, from a run that has moved and lost its training data."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from tests.command import Run
from tests.domains.images.formats import write_rec
from tests.domains.images.using import embed, metadata_of, scaled, train_and_move
from trainers.domains.images.onnx_model import OnnxModel


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = ("checkpoint.every=4", "dataset.augment.flip=true")
    return train_and_move(tmp_path_factory.mktemp("trained"), "faces", *settings)


def val_scores(run):
    return {k: v for k, v in run.record["metrics"].items() if k.startswith("val/")}


def test_eval_repeats_the_runs_scores_and_leaves_it_alone(trained):
    run = Run(trained.cwd / "faces")
    before = run.snapshot()
    last = val_scores(run)
    unmet = trained("eval", "faces/model.safetensors", 'expect=["val/accuracy>2"]', code=1)
    assert json.loads(unmet.out) == last
    assert "Expected val/accuracy>2" in unmet.err
    met = ("trainer.devices=2", 'expect=["val/accuracy>0"]')
    earlier = json.loads(trained("eval", "faces/checkpoints/step-4", *met).out)
    assert earlier["val/auc"] == run.series("val/auc")[4] != last["val/auc"]
    assert run.snapshot() == before


def test_eval_takes_new_targets(trained):
    (trained.cwd / "new.txt").write_text("c 1 2\nc 1 e 1\ne 2 3\nc 3 e 4\n")
    new = ("eval.targets=[new.txt]", "eval.images=val")
    auc = json.loads(trained("eval", "faces", *new).out)["val/auc"]
    names = ("c/c_0001", "c/c_0002", "c/c_0001", "e/e_0001", "e/e_0002", "e/e_0003", "c/c_0003")
    files = [trained.cwd / f"val/{name}.png" for name in (*names, "e/e_0004")]
    vectors = sum(embed(Run(trained.cwd / "faces"), files))
    cosines = torch.cosine_similarity(vectors[::2], vectors[1::2])
    assert auc == (cosines[::2, None] > cosines[1::2]).float().mean()


def test_predicted_and_exported_embeddings_are_the_models(trained):
    trained("predict", "faces", "val", "--out", "out/e.npz", "trainer.batch_size=3")
    saved = np.load(trained.cwd / "out/e.npz")
    files = [trained.cwd / "val" / name for name in saved["path"]]
    assert sorted(files) == sorted(trained.cwd.glob("val/*/*"))
    assert saved["label"].tolist() == [file.parent.name for file in files]
    run = Run(trained.cwd / "faces")
    expected = torch.nn.functional.normalize(sum(embed(run, files))).numpy()
    np.testing.assert_allclose(saved["embedding"], expected, atol=1e-6)

    trained("export", "faces", "--out", "m.onnx")
    session = onnxruntime.InferenceSession(trained.cwd / "m.onnx")
    np.testing.assert_allclose(session.run(None, {"images": scaled(files)})[0], expected, atol=1e-4)
    about = metadata_of(trained.cwd / "m.onnx")
    assert about["threshold"] == run.record["metrics"]["val/threshold"]
    assert "é g" not in json.dumps(about, ensure_ascii=False)  # the identities stay private
    assert about["preprocessing"].items() >= {"height": 8, "mean": 127.5, "std": 127.5}.items()
    assert str(Path(__file__).parents[3]).encode() not in (trained.cwd / "m.onnx").read_bytes()

    scores = json.loads(trained("eval", "m.onnx", "dataset.val_path=val").out)
    assert scores == pytest.approx(val_scores(run), abs=1e-5)
    # IJB needs the lengths that the graph's last step takes away.
    lengths = OnnxModel(trained.cwd / "m.onnx")(torch.from_numpy(scaled(files)))
    torch.testing.assert_close(lengths, sum(embed(run, files)), atol=1e-4, rtol=1e-4)
    assert "by itself" in trained.refused("eval", "m.onnx", "eval.flip=false")


def test_an_export_has_only_thresholds_that_were_measured_for_it(trained):
    def exported(*arguments):
        err = trained("export", *arguments, "--out", "t.safetensors").err
        return metadata_of(trained.cwd / "t.safetensors").get("threshold"), "no threshold" in err

    recorded = Run(trained.cwd / "faces").series("val/threshold")
    assert exported("faces/checkpoints/step-4") == (recorded[4], False) != (recorded[8], False)
    assert exported("faces", "eval.flip=false") == (None, True)
    threshold, _ = exported("faces", "eval.flip=false", "dataset.val_path=val")
    # The file describes its model, and its preprocessing.
    scores = json.loads(trained("eval", "t.safetensors", "dataset.val_path=val").out)
    assert scores["val/threshold"] == threshold != recorded[8]


def test_predict_takes_lists_and_records_with_their_labels(trained):
    files = sorted(trained.cwd.glob("val/[ce]/*"))[3:7]
    labels = [7, 7, 3, 3]
    lines = (f"{f.relative_to(trained.cwd)} {x}\n" for f, x in zip(files, labels, strict=True))
    (trained.cwd / "list.txt").write_text("".join(lines))
    (trained.cwd / "rec").mkdir()
    records = [(i, labels[i], file.read_bytes()) for i, file in enumerate(files)]
    write_rec(trained.cwd / "rec", records)
    expected = torch.nn.functional.normalize(sum(embed(Run(trained.cwd / "faces"), files)))
    for source in ("list.txt", "rec/train.rec"):
        trained("predict", "faces", source, "--out", "out/any.npz")
        saved = np.load(trained.cwd / "out/any.npz")
        assert saved["label"].tolist() == ["7", "7", "3", "3"]
        np.testing.assert_allclose(saved["embedding"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("audit faces --out x.csv", "If it has moved, add dataset.path="),
        ("eval faces expect=['train/loss<1']", "only metrics that begin with val/"),
        ("eval val", "not a run folder"),
        ("eval faces optimizer.lr=1", "optimizer.lr: eval --split val has no use for this"),
        ("eval faces eval.targets=[no.bin]", "no.bin does not exist"),
        ("eval faces dataset.val_path=null", "held nothing out"),
        ("eval faces dataset.test_path=val", "eval --split val has no use for this"),
        ("eval faces dataset.path=val", "doesn't read the training data"),
        ("predict faces val --out x.npy dataset.max_damaged=1", "Use .npz"),
        ("predict faces val --out x.npy ++dataset.max_damaged=1", "Use .npz"),
        ("eval faces --split test", "dataset.test_path="),
        ("predict faces nothing --out x.csv", "nothing does not exist"),
        ("predict faces val --out x.txt", ".csv, .tsv"),
        ("export faces --out faces/model.safetensors", "the run's own files"),
    ],
)
def test_mistakes_are_explained(trained, command, message):
    assert message in trained.refused(*command.split())
