"""eval, predict and export, from a run that has moved and lost its training data."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from sklearn.metrics import top_k_accuracy_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher import load_model
from tests.command import Command, Run
from tests.domains.images.formats import write_rec
from trainers.data.holdout import hold_out_samples
from trainers.domains.images.models import ConvNet
from trainers.export.onnx_model import OnnxModel

NAMES = ["=cmd", "b", "c", "d", "e", "f", "é g"]
SMALL = (
    *("dataset=image_folder", "dataset.path=train", "dataset.image_size=8", "model.widths=[4]"),
    *("model.embedding_size=8", "trainer.batch_size=8", "trainer.device=cpu"),
)


def write_classes(folder, names, count, seed):
    for name in names:
        (folder / name).mkdir(parents=True)
        look = np.random.default_rng(NAMES.index(name)).integers(256, size=(8, 8, 3))
        for number, noise in enumerate(np.random.default_rng(seed).normal(0, 90, (count, 8, 8, 3))):
            picture = Image.fromarray((look + noise).clip(0, 255).astype(np.uint8))
            picture.save(folder / name / f"{name}_{number + 1:04}.png")


def scaled(files):
    pixels = np.stack([np.asarray(Image.open(file)) for file in files]).transpose(0, 3, 1, 2)
    return (pixels.astype(np.float32) - 127.5) / 127.5


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    launcher = Command(tmp_path_factory.mktemp("trained"))
    write_classes(launcher.cwd / "train", NAMES, 6, seed=0)
    write_classes(launcher.cwd / "val", NAMES[::2], 5, seed=1)
    common = (
        "dataset.val_path=val",
        "trainer.duration=8steps",
        "eval.every=4",
        "checkpoint.keep=3",
    )
    launcher.train(*common, "checkpoint.every=4", "dataset.augment.flip=true", into="a", base=SMALL)
    launcher.train(*common, "task=classification", into="b", base=SMALL, DRAW_PLOTS="1")
    (launcher.cwd / "a").rename(launcher.cwd / "faces")
    (launcher.cwd / "b").rename(launcher.cwd / "labels")
    shutil.rmtree(launcher.cwd / "train")
    return launcher


def embed(run, files):
    model = ConvNet((3, 8, 8), [4], 8, 0.0).eval()
    model.load_state_dict({k: v for k, v in run.weights.items() if not k.startswith("task.")})
    with torch.no_grad():
        return model(torch.from_numpy(scaled(files))), model(
            torch.from_numpy(scaled(files)).flip(3)
        )


def val_scores(run):
    return {k: v for k, v in run.record["metrics"].items() if k.startswith("val/")}


def metadata_of(file):
    if file.suffix == ".onnx":
        return {p.key: json.loads(p.value) for p in onnx.load(file).metadata_props}
    with safe_open(file, "pt") as opened:
        return {k: json.loads(x) for k, x in opened.metadata().items() if k != "format"}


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


def test_classification_scores_and_labels_match_a_reference(trained):
    run, files = Run(trained.cwd / "labels"), sorted(trained.cwd.glob("val/*/*"))
    layer = [run.weights[f"task.classifier.{name}"] for name in ("weight", "bias")]
    logits = torch.nn.functional.linear(embed(run, files)[0], *layer)
    truth = [NAMES.index(file.parent.name) for file in files]
    expected = {
        f"val/top{k}": top_k_accuracy_score(truth, logits, k=k, labels=range(7)) for k in (1, 5)
    }
    expected["val/loss"] = torch.nn.functional.cross_entropy(logits, torch.tensor(truth)).item()
    assert json.loads(trained("eval", "labels").out) == pytest.approx(expected)
    torch.testing.assert_close(load_model(run.dir)(torch.from_numpy(scaled(files))), logits)
    assert (
        "val/confusion" in EventAccumulator(str(run.dir / "tensorboard")).Reload().Tags()["images"]
    )

    trained("predict", "labels", "val", "--out", "labels.csv")
    rows = list(csv.DictReader((trained.cwd / "labels.csv").read_text().splitlines()))
    assert [row["label"].lstrip("'") for row in rows] == [NAMES[i] for i in logits.argmax(1)]
    assert (rows[0]["path"], rows[0]["given_label"]) == ("'=cmd/=cmd_0001.png", "'=cmd")
    trained("export", "labels", "--out", "m.safetensors")
    assert metadata_of(trained.cwd / "m.safetensors")["classes"] == NAMES
    scores = json.loads(trained("eval", "m.safetensors", "dataset.val_path=val").out)
    assert scores == pytest.approx(expected)


def test_a_damaged_input_stops_predict_unless_it_may_be_skipped(trained):
    shutil.copytree(trained.cwd / "val/c", trained.cwd / "some")
    (trained.cwd / "some/c_0003.png").write_bytes(b"junk")
    (trained.cwd / "old.jsonl").write_text("kept")
    assert "c_0003.png" in trained.refused("predict", "labels", "some", "--out", "old.jsonl")
    assert (trained.cwd / "old.jsonl").read_text() == "kept"
    result = trained("predict", "labels", "some", "--out", "old.jsonl", "dataset.max_damaged=1")
    assert (json.loads(result.out)["rows"], result.err.count("c_0003.png")) == (4, 1)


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
        ("eval faces --split test", "dataset.test_path="),
        ("predict faces nothing --out x.csv", "nothing does not exist"),
        ("predict faces val --out x.txt", ".csv, .tsv"),
        ("predict labels val --out x.npy", "use .npz"),
        ("export faces --out faces/model.safetensors", "the run's own files"),
    ],
)
def test_mistakes_are_explained(trained, command, message):
    assert message in trained.refused(*command.split())


def test_a_hold_out_takes_its_share_of_each_class_and_leaves_it_one():
    labels = np.repeat(np.arange(5), [10, 20, 1, 30, 39])
    holdout = hold_out_samples(labels, None, str, 0.2)
    train, held = holdout.kept, holdout.held
    assert np.bincount(labels[held]).tolist() == [2, 4, 0, 6, 8]
    assert sorted([*train, *held]) == list(range(100))


def test_a_hold_out_is_scored_only_while_the_training_data_is_the_same(launcher):
    write_classes(launcher.cwd / "train", NAMES[:3], 10, seed=0)
    run = launcher.train("task=classification", "trainer.duration=2steps", base=SMALL)
    assert json.loads(launcher("eval", "run").out)["val/loss"] == run.record["metrics"]["val/loss"]
    (launcher.cwd / "train/b").rename(launcher.cwd / "train/z")
    assert "dataset.val_path" in launcher.refused("eval", "run")

    other = ("task=classification", "trainer.duration=0steps", "weights=run")
    err = launcher.train(*other, into="other", base=SMALL).result.err
    assert "trained for other classes" in err
    assert "absent or of another shape: task.classifier.weight" in err


def test_an_image_that_is_too_small_for_the_model_is_explained(launcher):
    model = ("model=timm", "model.name=densenet121", "model.pretrained=false")
    assert "dataset.image_size: 16×16 is too small" in launcher.refused("check", "--build", *model)


def test_a_classifier_of_format_1_predicts_without_its_data(launcher):
    write_classes(launcher.cwd / "new", NAMES[-2:], 3, seed=5)
    launcher("predict", Path(__file__).parent / "format-1", "new", "--out", "labels.json")
    labels = json.loads((launcher.cwd / "labels.json").read_text())
    assert list(labels.values()) == ["f"] * 3 + ["é g"] * 3
