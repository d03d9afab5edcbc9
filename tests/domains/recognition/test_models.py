import pytest
import torch
from torch.nn import functional as F

from launcher.job.build import build_trainer
from tests.composing import COMPOSER
from trainers.domains.recognition import models
from trainers.domains.recognition.models import MobileFaceNet
from trainers.world import World

FACE = (3, 112, 112)


@pytest.mark.parametrize(
    ("model", "width", "parameters"),
    [  # counted on arcface_torch's own models
        (models.IResNet18, 512, 24_025_600),
        (models.IResNet34, 512, 34_139_328),
        (models.IResNet50, 512, 43_590_848),
        (models.IResNet100, 512, 65_156_160),
        (MobileFaceNet, 128, pytest.approx(990_000, rel=0.02)),  # the paper's 0.99M
    ],
)
def test_sizes_are_the_published_ones(model, width, parameters):
    with torch.device("meta"):
        net = model(FACE, width, 0.0, False)
        assert net(torch.empty(1, *FACE)).shape == (1, width)
    assert sum(parameter.numel() for parameter in net.parameters()) == parameters


def test_iresnet_computes_the_papers_formula_from_arcface_torchs_names():
    net = models.IResNet18((3, 16, 16), 8, 0.0, False)
    net(torch.randn(64, 3, 16, 16))
    w, x = net.eval().state_dict(), torch.randn(2, 3, 16, 16)

    def norm(x, name):
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(w[f"{name}.{part}"] for part in parts))

    def conv(x, name, stride=1):
        weight = w[f"{name}.weight"]
        return F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)

    y = F.prelu(norm(conv(x, "conv1"), "bn1"), w["prelu.weight"])
    for unit in (f"layer{stage}.{number}" for stage in "1234" for number in "01"):
        first = unit.endswith("0")
        z = norm(conv(norm(y, f"{unit}.bn1"), f"{unit}.conv1"), f"{unit}.bn2")
        z = conv(F.prelu(z, w[f"{unit}.prelu.weight"]), f"{unit}.conv2", 1 + first)
        y = norm(conv(y, f"{unit}.downsample.0", 2), f"{unit}.downsample.1") if first else y
        y = y + norm(z, f"{unit}.bn3")
    expected = norm(F.linear(norm(y, "bn2").flatten(1), w["fc.weight"], w["fc.bias"]), "features")
    torch.testing.assert_close(net(x), expected)


@pytest.mark.parametrize(
    "model",
    ["model=iresnet18", "model=mobilefacenet", "model=timm model.name=test_resnet"],
)
def test_checkpointing_keeps_less_and_changes_nothing(model, tmp_path):
    def step(checkpointing):
        options = [*model.split(), "model.embedding_size=8", f"model.checkpointing={checkpointing}"]
        options += ["model.pretrained=false"] * ("timm" in model) + ["trainer.batch_size=4"]
        config = COMPOSER.compose([*options, "dataset.num_classes=30", "tracker=none"])
        trainer, kept = build_trainer(config, World(torch.device("cpu")), tmp_path), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            trainer.dry_run()
        return trainer.task.model.state_dict(), sum(x.numel() for x in kept)

    (plain, plain_size), (recomputed, size) = step(False), step(True)
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)
    assert size < 0.6 * plain_size
