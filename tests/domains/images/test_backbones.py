from functools import partial

import pytest
import timm
import torch

from launcher.job.build import build_trainer
from tests.composing import COMPOSER
from trainers.domains.images.timm_model import timm_model
from trainers.errors import InputError
from trainers.world import World


def from_timm(name, shape=(3, 32, 32), embedding_size=None, dropout=None, pretrained=False):
    return timm_model(shape, name, pretrained, embedding_size, dropout, False, None)


@pytest.mark.parametrize("name", ["timm/test_resnet.r160_in1k", "resnet10t", "test_vit"])
def test_timms_models_get_their_own_normalisation_and_keep_their_names(name):
    ours = from_timm(name).eval()
    size = {"img_size": 32} if "vit" in name else {}
    theirs = timm.create_model(name.removeprefix("timm/"), num_classes=0, **size).eval()
    theirs.load_state_dict(ours.state_dict())
    settings = timm.data.resolve_model_data_config(theirs)
    mean, std = (torch.tensor(settings[key])[:, None, None] for key in ("mean", "std"))
    pixels = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(ours(2 * pixels - 1), theirs((pixels - mean) / std))


def test_timm_takes_grey_images_an_embedding_size_and_dropout():
    model, images = from_timm("test_vit", (1, 48, 48), 5, dropout=0.5), torch.randn(3, 1, 48, 48)
    assert model(images).shape == (3, 5)
    assert not model(images).equal(model(images))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_stage_is_the_mean_of_that_feature_map_of_a_tall_image(name):
    ours = timm_model((3, 64, 32), name, False, None, None, False, None, stage=2).eval()
    size = {"img_size": (64, 32)} if "vit" in name else {}
    theirs = timm.create_model(name, features_only=True, out_indices=(2,), **size).eval()
    theirs.load_state_dict(ours.backbone.state_dict())
    images = torch.randn(2, 3, 64, 32)
    (expected,) = theirs(images * ours.input_scale + ours.input_shift)
    torch.testing.assert_close(ours(images), expected.mean((2, 3)))
    assert timm_model((3, 64, 32), name, False, 5, None, False, None, 2)(images).shape == (2, 5)
    with pytest.raises(InputError, match=r"model\.stage: .* stages"):
        timm_model((3, 64, 32), name, False, None, None, False, None, stage=99)


def test_timms_mistakes_are_explained():
    with pytest.raises(InputError, match=r"Did you mean resnet18\.a1_in1k"):
        from_timm("resnet18.a1_in1")
    with pytest.raises(InputError, match=r"model\.pretrained: timm has no weights"):
        from_timm("resnet200", pretrained=True)


@pytest.mark.parametrize("pretrained", [False, True])
def test_pretrained_loads_timms_weights(pretrained, tmp_path, monkeypatch):
    published = timm.create_model("test_resnet").state_dict()
    torch.save(published, tmp_path / "published.pth")
    local = {"file": str(tmp_path / "published.pth")}
    create = partial(timm.create_model, pretrained_cfg_overlay=local)
    monkeypatch.setattr(timm, "create_model", create)
    settings = ["model=timm", "model.name=test_resnet", f"model.pretrained={pretrained}"]
    config = COMPOSER.compose([*settings, "dataset=synthetic", "task=classification"])
    model = build_trainer(config, World(torch.device("cpu")), tmp_path).task.model
    assert torch.equal(model.conv1[0].weight, published["conv1.0.weight"]) == pretrained
