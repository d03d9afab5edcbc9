import numpy as np
import pytest
import torch
from PIL import Image

from tests.domains.images.formats import encode, noise, open_data, write_files
from trainers.domains.images.augment import RandomCrop
from trainers.seeds import derive

transforms = pytest.importorskip("torchvision.transforms")


@pytest.mark.parametrize("size", [(50, 83, 3), (97, 40, 3), (9, 7, 3), (16, 16, 3)])
@pytest.mark.parametrize("share", [None, 0.875, 1.0])
def test_resizing_matches_torchvision_as_the_export_describes_it(tmp_path, size, share):
    write_files(tmp_path, {"a/1.jpg": noise(0, size)})
    settings = {"val_path": tmp_path, "image_size": 14, "channels": 3, "center_crop": share}
    data = open_data("image_folder", tmp_path, **settings).val
    side = {None: None, 0.875: 16, 1.0: 14}[share]
    assert data.preprocessing.describe().get("shorter_side") == side
    steps = transforms.Resize(side or (14, 14)), transforms.CenterCrop(14), transforms.PILToTensor()
    expected = transforms.Compose(steps)(Image.open(tmp_path / "a/1.jpg"))
    torch.testing.assert_close(data[0][0], expected, rtol=0, atol=1 if share else 0)


@pytest.mark.parametrize(("size", "count"), [((500, 375), 1500), ((40, 900), 100)])
def test_random_crops_are_spread_like_torchvisions(size, count):
    crops = RandomCrop.for_each(derive(np.arange(count)), 0.08)
    left, top, right, bottom = np.array([crop.box(*size) for crop in crops]).T
    assert min(left.min(), top.min(), size[0] - right.max(), size[1] - bottom.max()) >= 0
    torch.manual_seed(0)
    image, draw = Image.new("L", size), transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in crops]).T
    # Where no attempt fits, theirs is always in the middle.
    compared = slice(0 if size == (500, 375) else 2, 4)
    ours = np.array([top, left, bottom - top, right - left])
    np.testing.assert_allclose(
        np.percentile(ours[compared], [25, 50, 75], axis=1),
        np.percentile(theirs[compared], [25, 50, 75], axis=1),
        atol=15,
    )


def test_only_training_is_cropped_by_its_keys_and_at_full_resolution(tmp_path):
    stripes = np.tile(np.arange(64) // 4 % 2 * 255, (64, 1))  # all grey at 8 pixels
    write_files(tmp_path, {"a/1.png": encode(stripes), "b/1.png": encode(stripes)})
    augment = {"crop": 0.05, "flip": False}
    data = open_data("image_folder", tmp_path, augment, image_size=8).train
    indices, keys = np.zeros(32, np.int64), derive(np.arange(32))
    cropped = data.read_batch(indices, keys)[0]
    assert data.read_batch(indices, None)[0][..., 1:-1].float().std() < 5
    assert cropped.float().std(dim=(1, 2, 3)).max() > 50
    assert cropped[5:7].equal(data.read_batch(indices[5:7], keys[5:7])[0])
