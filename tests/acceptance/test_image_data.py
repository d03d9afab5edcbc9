import csv
import hashlib
import json
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

from tests.domains.images.formats import open_data
from trainers.domains.images.recordio import RecordFile, parse_idx

SAMPLES = ("insightface_orl", "insightface_orl_vector_labels", "im2rec_orl")


def expected_records(folder):
    """What MXNet reads: each key's labels, and the size and MD5 of its image."""
    with (folder / "expected.tsv").open() as file:
        return {
            int(row["key"]): (
                tuple(map(float, row["label"].split(","))),
                int(row["payload_bytes"]),
                row["payload_md5"],
            )
            for row in csv.DictReader(file, delimiter="\t")
        }


def summary(image):
    return len(image), hashlib.md5(image).hexdigest()


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_record_is_what_mxnet_reads(data, sample):
    folder = data / "recordio" / sample
    file, (keys, offsets) = RecordFile(folder / "train.rec"), parse_idx(folder / "train.idx")
    records = dict(zip(keys.tolist(), map(file.record, offsets.tolist()), strict=True))
    actual = {key: (labels, *summary(image)) for key, (labels, image) in records.items()}
    assert actual == expected_records(folder)


@pytest.mark.parametrize("bare", [False, True], ids=["as it comes", "the .rec alone"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_the_data_set_is_the_images_with_their_classes(data, tmp_path, sample, bare):
    folder = data / "recordio" / sample
    path = shutil.copy(folder / "train.rec", tmp_path) if bare else folder
    images = open_data("recordio", path).train
    assert [
        (key, label, *summary(images.encoded(index)))
        for index, (key, label) in enumerate(zip(images.keys, images.labels, strict=True))
    ] == [
        (key, labels[0], size, md5)
        for key, (labels, size, md5) in expected_records(folder).items()
        if size
    ]
    assert len(images.read_images(np.arange(len(images)))) == len(images)


def test_from_recordio_to_a_deployable_model(launcher, data):
    onnxruntime = pytest.importorskip("onnxruntime")
    bins, faces = data / "verification_bin", launcher.cwd / "faces"
    shutil.copytree(data / "recordio/insightface_orl", faces, copy_function=shutil.copyfile)
    faces.chmod(0o755)
    run = launcher.train(
        *("dataset=recordio", "dataset.path=faces", f"eval.targets=[{bins}/orl_bytes.bin]"),
        *("dataset.image_size=32", "trainer.duration=60steps", "trainer.batch_size=32"),
        base=(),
    )
    accuracy, losses = run.record["objective"]["value"], list(run.series("train/loss").values())
    assert losses[-1] < losses[0]
    assert accuracy > 0.8
    shutil.rmtree(faces)
    run.dir.rename(launcher.cwd / "moved")

    names = ("orl_bytes", "orl_numpy", "orl_python2", "small_lfw")
    result = launcher(
        "eval", "moved", f"eval.targets=[{','.join(f'{bins}/{n}.bin' for n in names)}]"
    )
    scores = json.loads(result.out)
    print(scores)
    first, second, third, lfw = (
        {key.split("/")[-1]: value for key, value in scores.items() if f"/{name}/" in key}
        for name in names
    )
    assert first == second == third
    assert first["accuracy"] == accuracy
    assert set(lfw) == {"accuracy", "accuracy_std"}
    assert "small_lfw.bin has only matching pairs" in result.err

    with tarfile.open(data / "faces/orl_faces.tar.gz") as archive:
        archive.extractall(launcher.cwd, filter="data")
    launcher("predict", "moved", "orl_faces/s40", "--out", "faces.npz")
    launcher("export", "moved", "--out", "faces.onnx")
    predicted = np.load(launcher.cwd / "faces.npz")
    photos = [Image.open(launcher.cwd / "orl_faces/s40" / name) for name in predicted["path"]]
    pixels = np.stack(
        [p.convert("RGB").resize((32, 32), Image.Resampling.BILINEAR) for p in photos]
    )
    inputs = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
    session = onnxruntime.InferenceSession(launcher.cwd / "faces.onnx")
    (embeddings,) = session.run(None, {"images": inputs})
    assert len(embeddings) == 10
    print("largest difference:", np.abs(embeddings - predicted["embedding"]).max())
    np.testing.assert_allclose(embeddings, predicted["embedding"], rtol=0, atol=1e-4)
