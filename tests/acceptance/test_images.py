import json
import tarfile

import pytest

from tests.command import Run
from tests.tutorial import EXPECTED, blocks, printed_by

#: The tutorial's recipe before it began from a pretrained model.
FROM_SCRATCH = (
    *("dataset=image_folder", "dataset.path=photos", "dataset.image_size=32"),
    *("dataset.holdout=0.25", "dataset.augment.flip=true"),
    *("trainer.duration=5epochs", "trainer.batch_size=16"),
)


@pytest.mark.parametrize("seed", range(5))
def test_the_tutorial_learns_the_orl_faces(launcher, data, monkeypatch, seed):
    monkeypatch.chdir(launcher.cwd)
    with tarfile.open(data / "faces/orl_faces.tar.gz") as archive:
        archive.extractall(filter="data")
    photos = (launcher.cwd / "orl_faces").rename("photos")
    for number, name in enumerate(("alice", "bob"), start=1):
        for photo in [*(photos / f"s{number}").rename(photos / name).iterdir()]:
            photo.rename(photo.with_suffix(".jpg"))  # they are read by their content
    code = dict(blocks())
    (launcher.cwd / "conf/experiment").mkdir(parents=True)
    (launcher.cwd / "conf/experiment/photos.yaml").write_text(code["yaml"])

    recipe = ("--config-dir", "conf", "experiment=photos")
    launcher(*recipe, f"seed={seed}", "output_dir=run", timeout=1800)
    run = Run(launcher.cwd / "run")
    before = launcher.train(f"seed={seed}", base=FROM_SCRATCH, into="before")
    untrained, *_, trained = run.series("val/accuracy").values()
    from_scratch = before.record["objective"]["value"]
    print(f"seed {seed}: {untrained:.3f} untrained, {trained:.3f}, {from_scratch:.3f} from scratch")
    assert len(json.loads((run.dir / "holdout.json").read_text())["held_out"]) == 10
    assert trained > max(untrained, from_scratch)
    launcher("export", "run", "--out", "model.onnx", timeout=600)
    assert printed_by(code["python"]) == EXPECTED[1]


def test_a_pretrained_resnet_learns_the_orl_faces(launcher, data):
    with tarfile.open(data / "faces/orl_faces.tar.gz") as archive:
        archive.extractall(launcher.cwd, filter="data")
    settings = (
        "dataset.path=orl_faces",
        "model.name=timm/resnet18.a1_in1k",
        "dataset.image_size=112",
    )
    launcher(
        "experiment=finetune", *settings, "dataset.holdout=0.2", "output_dir=run", timeout=1800
    )
    top1 = Run(launcher.cwd / "run").record["objective"]["value"]
    print(f"top-1 on the hold-out: {top1}")
    assert top1 > 0.95
