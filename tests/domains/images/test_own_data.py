"""Classification on a user's own data set, whose labels and attributes are checked."""

import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from tests.project.own_data import Corners
from tests.training.building import trainer_of
from trainers.domains.images.task import labels_of
from trainers.errors import InputError

CORNERS = ("dataset=line", "dataset._target_=own_data.Corners", "trainer.batch_size=4")
CORNERS += ("trainer.duration=3steps", "trainer.device=cpu", "tracker=none")
IDENTITY = ("model=identity",)


def seen(launcher, name="seen"):
    return (launcher.cwd / name).read_text().split()


def test_a_generator_in_dataset_transform_differs_between_workers(launcher):
    for number in range(8):
        (folder := launcher.cwd / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), number).save(folder / f"{number}.png")
    base = ("task=classification", "model=mlp", "trainer.batch_size=4", "tracker=none")
    base += ("dataset=image_folder", "dataset.path=images", "dataset.image_size=8")
    given = ("+dataset.transform._target_=own_data.Speckle", "trainer.duration=4steps")
    launcher.train(*given, "dataset.holdout=0", "trainer.workers=2", base=base, SEEN="seen")
    assert len(seen(launcher)) == len(set(seen(launcher))) == 16


@pytest.mark.parametrize("listing", ["renumbered", "subset"])
def test_a_samples_own_label_wins(launcher, listing):
    data = ("dataset._target_=own_data.corners", f"+dataset.listing={listing}")
    run = launcher.train("task=classification", *IDENTITY, *data, base=("-cd", "conf", *CORNERS))
    assert set(run.series("val/top1").values()) == {1}
    assert set(run.series("train/top1").values()) == {1}


def test_a_wrong_label_that_shows_only_later_stops_the_run(launcher):
    data = ("dataset._target_=own_data.corners", "+dataset.listing=one_of_many")
    given = ("task=classification", *IDENTITY, *data, "trainer.duration=1epochs")
    run = launcher.train(*given, base=("-cd", "conf", *CORNERS), code=2)
    assert "sample 1 of Corners has the label 0, but its `labels` or `targets`" in run.result.err


def test_listed_labels_spare_the_reading_also_within_subsets():
    class Counted(Corners):
        reads = 0

        def __getitem__(self, index):
            Counted.reads += 1
            return super().__getitem__(index)

    part = Counted(each=250, labels=["cat", "dog"])
    part.targets = torch.tensor(part.own)
    data = Subset(ConcatDataset([part, part]), range(1999, 0, -2))
    assert labels_of(data).tolist() == (part.own * 2)[::-2]
    assert Counted.reads <= 128


def test_looking_at_the_data_leaves_the_classifier_to_the_seed(own_modules):
    given = ("task=classification", "model=mlp", *CORNERS, "+dataset.num_classes=4")
    first, second = (trainer_of(*given, f"seed={n}").task.classifier.weight for n in (0, 1))
    assert not torch.equal(first, second)


def test_a_validation_label_beyond_the_training_classes_is_refused(own_modules):
    val = ("+dataset.val._target_=own_data.Corners", "+dataset.classes=[0,1]")
    with pytest.raises(InputError, match="`val` has the label 3, but the training data has only 2"):
        trainer_of("task=classification", "model=mlp", *CORNERS, *val, "+dataset.num_classes=2")


@pytest.mark.parametrize(
    "attribute",
    [
        "test=true",
        "val=0.1",
        "val=val.csv",
        "val=[1,2]",
        "holdout=true",
        "holdout=5",
        "num_classes=four",
        "input_shape=4",
        "class_names=names.txt",
        "class_names=[a,b]",
        "fingerprint=ab12",
        "read_batch=32",
    ],
)
def test_an_attribute_that_means_something_else_is_refused(own_modules, attribute):
    name = attribute.partition("=")[0]
    given = ("task=classification", "model=mlp", *CORNERS, "++dataset.num_classes=4")
    with pytest.raises(InputError, match=f"`{name}` of Corners"):
        trainer_of(*given, f"++dataset.{attribute}").task.fingerprint()
