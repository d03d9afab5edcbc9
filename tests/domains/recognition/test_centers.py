"""Class centers have names: `weights=` keeps them by name, and `export` writes them."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.domains.images.formats import insightface, noise, write_people, write_rec
from tests.unseen import SHORT, held_out

FOLDER = (
    *(*SHORT, "dataset.image_size=8", "model.widths=[4]", "model.embedding_size=8"),
    *("dataset=image_folder", "dataset.path=people", "eval.every=null"),
)
#: One step that changes nothing, so that the checkpoint has the centers as they were started.
UNCHANGED = ("optimizer.lr=1e-30", "trainer.freeze=[model]")


def exported(launcher, run):
    launcher("export", run, "--out", "centers.npz")
    with np.load(launcher.cwd / "centers.npz") as file:
        return dict(zip(file["names"].tolist(), torch.from_numpy(file["centers"]), strict=True))


def mean_directions(launcher, run):
    launcher("predict", run, "people", "--out", "embeddings.npz")
    with np.load(launcher.cwd / "embeddings.npz") as file:
        labels, embeddings = file["label"], torch.from_numpy(file["embedding"])
    return {x: F.normalize(embeddings[labels == x].mean(0), dim=0) for x in set(labels.tolist())}


@pytest.mark.parametrize(
    "settings", ["trainer.devices=2", "head.dtype=int8 eval.max_samples=8", "head=dense"]
)
def test_known_classes_keep_their_centers_and_new_ones_start_at_their_mean(launcher, settings):
    write_people(launcher.cwd / "people", 20, each=3)
    added = ["p00", "p07", "p13", "p19"]
    for name in added:
        (launcher.cwd / "people" / name).rename(launcher.cwd / name)
    first = launcher.train("dataset.holdout=0.25", base=FOLDER)
    before = exported(launcher, "run")
    assert before.keys() == {f"p{n:02}" for n in range(20)} - {*added, *held_out(first)}
    assert_close(torch.stack([*before.values()]), F.normalize(first.rows()["centers"]))

    for name in added:
        (launcher.cwd / name).rename(launcher.cwd / "people" / name)
    gone = next(iter(before))
    shutil.rmtree(launcher.cwd / "people" / gone)
    start = ("weights=run", "dataset.holdout=0", *UNCHANGED, *settings.split())
    launcher.train(*start, base=FOLDER, into="second")
    expected = mean_directions(launcher, "run") | before
    del expected[gone]
    tolerance = 1e-2 if "int8" in settings else 1e-5
    assert_close(exported(launcher, "second"), expected, rtol=0, atol=tolerance)


def test_centers_follow_their_data_set_into_a_list_and_out_of_it(launcher):
    def train(into, paths, *more):
        reader = "recordio" if "packed" in paths else "image_folder"
        data = (f"dataset={reader}", f"dataset.path={paths}", "dataset.holdout=0.25")
        run = launcher.train(*data, *more, base=FOLDER, into=into)
        names = json.loads((run.dir / "center_names.json").read_text())["head"]
        return set(held_out(run)), dict(zip(map(str, names), run.rows()["centers"], strict=True))

    def shared(before, after, prefix=""):
        return [torch.equal(center, after[prefix + name]) for name, center in before.items()]

    write_people(launcher.cwd / "people", 12)
    labels = np.arange(1, 13).repeat(2).tolist()
    write_rec(launcher.cwd / "packed", insightface(labels, map(noise, range(24))))
    held, alone = train("alone", "people")
    write_people(launcher.cwd / "people", 13)  # names hold although the data has changed
    both_held, both = train("both", "[packed,people]", "weights=alone", *UNCHANGED)
    assert all(shared(alone, both, "people/"))
    assert {f"people/{name}" for name in held} <= both_held

    # Numbers hold only in the very same data.
    _, packed = train("packed_run", "packed", "weights=both", *UNCHANGED)
    assert all(shared(packed, both, "packed/"))
    write_rec(launcher.cwd / "packed", insightface(labels[:-4], map(noise, range(50, 70))))
    _, other = train("other", "packed", "weights=packed_run", *UNCHANGED)
    assert not any(shared(other, packed))


def test_declined_centers_start_as_without_weights_and_old_runs_name_theirs_by_the_data(launcher):
    write_people(launcher.cwd / "people", 12)
    run = launcher.train("dataset.holdout=0.25", base=FOLDER)
    plain = launcher.train("dataset.holdout=0.25", *UNCHANGED, base=FOLDER, into="plain")
    declining = ("dataset.holdout=0.25", "weights=run", "weights_skip=[head]", *UNCHANGED)
    declined = launcher.train(*declining, base=FOLDER, into="declined")
    assert torch.equal(declined.rows()["centers"], plain.rows()["centers"])

    recorded = exported(launcher, "run")
    (run.dir / "center_names.json").unlink()
    assert_close(exported(launcher, "run"), recorded)
    shutil.rmtree(launcher.cwd / "people" / "p00")
    assert "which has changed" in launcher.refused("export", "run", "--out", "centers.npz")


def test_the_centers_of_all_of_arcface_torchs_ranks_are_read(launcher):
    write_people(launcher.cwd / "people", 23)
    backbone = launcher.train(base=FOLDER).weights
    centers = torch.randn(23, 8)

    def save(rank, shard, backbone=backbone):
        state = {"state_dict_backbone": backbone, "state_dict_softmax_fc": {"weight": shard}}
        torch.save({"global_step": 7, **state}, launcher.cwd / f"checkpoint_gpu_{rank}.pt")

    for rank, shard in enumerate(centers.tensor_split(11)):
        save(rank, shard.clone())
    start = ("weights=checkpoint_gpu_0.pt", "dataset.holdout=0.25", *UNCHANGED)
    run = launcher.train(*start, "trainer.devices=2", base=FOLDER, into="second")
    expected = {f"p{n:02}": center for n, center in enumerate(F.normalize(centers))}
    expected = {name: x for name, x in expected.items() if name not in held_out(run)}
    assert_close(exported(launcher, "second"), expected)

    write_people(launcher.cwd / "staff", 3)
    launcher.train(*start, "dataset.path=[staff,people]", base=FOLDER, into="more")
    more = exported(launcher, "more")
    assert_close({name: more[f"people/{name}"] for name in expected}, expected)

    (launcher.cwd / "checkpoint_gpu_10.pt").unlink()
    run = launcher.train(*start, base=FOLDER, into="third")
    assert "hold 21 centers, and the data has another number" in run.result.err
    means = mean_directions(launcher, "run")
    assert_close(exported(launcher, "third"), {name: means[name] for name in expected})

    save(10, centers[21:], {name: x + 1 for name, x in backbone.items()})
    assert "are not of the same step" in launcher.refused(*FOLDER, *start)
