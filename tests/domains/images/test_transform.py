"""`dataset.transform`, and mirroring."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.command import TINY, Run, assert_same_run
from tests.domains.images.formats import noise, open_data, write_files
from trainers.domains.images.augment import Augment
from trainers.domains.images.generated import Glyphs, Synthetic
from trainers.errors import InputError
from trainers.seeds import derive, signed_uniform

BOTH, KEYS = np.arange(2), derive(np.arange(2))
HALVES = ([0.5] * 3, [0.5] * 3)
FLOATS = (v2.ToImage(), v2.ToDtype(torch.float32, scale=True))


@pytest.fixture
def transformed(tmp_path):
    write_files(tmp_path, {f"{n}/1.png": noise(n, (12, 12, 3), "png") for n in range(2)})
    settings = {"channels": 3, "image_size": 8}
    return lambda *steps: (
        open_data("image_folder", tmp_path, transform=v1.Compose(steps), **settings).train
    )


@pytest.mark.parametrize(
    "ending",
    [
        (),
        (v1.PILToTensor(),),
        (v1.ToTensor(),),
        (v1.ToTensor(), v1.Normalize(*HALVES)),
        FLOATS,
        (*FLOATS, v2.Normalize(*HALVES)),
    ],
)
def test_every_kind_of_result_gives_the_same_bytes_and_only_in_training(
    transformed, tmp_path, ending
):
    data = transformed(v1.CenterCrop(8), *ending)
    image = Image.open(tmp_path / "0/1.png")
    assert data.read_batch(BOTH, KEYS)[0][0].equal(v1.PILToTensor()(image)[:, 2:10, 2:10])
    evaluated = v1.PILToTensor()(v1.Resize(8)(image))
    assert data.read_batch(BOTH, None)[0][0].equal(evaluated)
    assert transformed(*ending).read_batch(BOTH, KEYS)[0][0].equal(evaluated)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ((v1.ToTensor(), v1.Normalize([0.485] * 3, [0.229] * 3)), r"about \[-2.12, 2.25\]"),
        ((v2.ToImage(), v2.ToDtype(torch.float32)), r"about \[0, 255\]"),
        ((v1.ToTensor(), lambda x: x - 0.5), r"about \[-0.5, 0.5\]"),
        ((v1.Grayscale(),), "an image of mode L"),
        ((v1.FiveCrop(4),), "a tuple"),
    ],
)
def test_a_result_that_evaluation_would_not_match_is_refused(transformed, steps, message):
    with pytest.raises(InputError, match=rf"dataset\.transform: .*{message}"):
        transformed(*steps).read_batch(BOTH, KEYS)


def test_strong_augmentation_is_not_taken_for_another_scale(transformed):
    steps = (v2.RandAugment(), v2.ColorJitter(0.6, 0.6), v2.RandomInvert(), *FLOATS)
    steps += (v2.Normalize(*HALVES), v2.RandomErasing(value="random"))
    data = transformed(*steps)
    batch = data.read_batch(BOTH, KEYS)[0]
    assert batch[1:].equal(transformed(*steps).read_batch(BOTH[1:], KEYS[1:])[0])
    assert not batch.equal(data.read_batch(BOTH, KEYS + 1)[0])


def test_generated_images_are_transformed_too():
    invert = v2.functional.invert
    for data in (Glyphs(2, 2, 8, 0, {}, invert), Synthetic(2, 2, 8, 3, invert)):
        assert data.read_batch(BOTH, KEYS)[0].equal(255 - data.read_batch(BOTH, None)[0])


AUGMENT = """
_target_: torchvision.transforms.v2.Compose
transforms:
  - {_target_: torchvision.transforms.v2.RandomResizedCrop, size: 8, scale: [0.5, 1.0]}
  - {_target_: torchvision.transforms.ColorJitter, brightness: 0.4}
  - {_target_: torchvision.transforms.ToTensor}
"""


def test_a_run_with_a_transform_resumes_exactly(launcher):
    write_files(launcher.cwd, {"conf/dataset/transform/strong.yaml": AUGMENT.encode()})
    base = ("-cd", "conf", *TINY, "+dataset/transform=strong", "dataset.augment.flip=true")
    base += ("tracker=none", "task=classification")
    unbroken = launcher.train(base=base, into="unbroken")
    paused = launcher.train("trainer.stop_after=4", "trainer.workers=1", base=base)
    change = "dataset.transform.transforms.1.brightness=0.1"
    assert "dataset.transform" in launcher.refused("resume", "run", change)
    launcher("resume", "run", "trainer.workers=0")
    assert_same_run(Run(paused.dir), unbroken)


@pytest.mark.parametrize("others", [{}, {"brightness": 0.3}, {"rotate": 20}])
def test_mirroring_comes_before_the_other_changes(others):
    images, keys = torch.randint(256, (16, 3, 5, 5), dtype=torch.uint8), derive(np.arange(16))
    chosen = signed_uniform(keys, 1)[:, 0] < 0
    mirrored = torch.stack([x.flip(-1) if c else x for x, c in zip(images, chosen, strict=True)])
    expected = Augment(**others)(mirrored, keys)
    assert Augment(flip=True, **others)(images, keys).equal(expected)
