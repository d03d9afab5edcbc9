"""Any of timm's image models, as a map from images in [−1, 1] to features."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from trainers.activation_checkpointing import checkpoint_repeated_blocks
from trainers.domains.images.models import EmbeddingNorm
from trainers.errors import InputError, nearest

log = logging.getLogger(__name__)


class _UpToStage(nn.Module):
    """Averages the one feature map that a timm model with `features_only` gives."""

    def __init__(self, backbone: Any, dropout: float | None) -> None:
        super().__init__()
        self.backbone, self.dropout = backbone, nn.Dropout(dropout or 0)
        self.pretrained_cfg = backbone.pretrained_cfg
        (self.num_features,) = backbone.feature_info.channels()
        self._axes = (1, 2) if getattr(backbone, "output_fmt", None) == "NHWC" else (2, 3)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        (features,) = self.backbone(images)
        return self.dropout(features.mean(self._axes))


def timm_model(
    input_shape: Sequence[int],
    name: str,
    pretrained: bool,
    embedding_size: int | None,
    dropout: float | None,
    checkpointing: bool,
    run_folder: Path | None,
    stage: int | None = None,
) -> nn.Module:
    """Return timm's own module. It gets hooks and no wrapper, so its weights keep their names.

    With `stage`, the part of it up to that feature map is the result's `backbone`.
    """
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    model = _create(name, input_shape, pretrained and not run_folder, dropout, stage)
    if checkpointing:
        checkpoint_repeated_blocks(model)

    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(-1, 1, 1) for key in ("mean", "std"))
    if input_shape[0] != len(mean):
        mean, std = mean.mean(), std.mean()
    model.register_buffer("input_scale", 0.5 / std, persistent=False)
    model.register_buffer("input_shift", (0.5 - mean) / std, persistent=False)
    model.register_forward_pre_hook(_standardise)

    features = getattr(model, "head_hidden_size", model.num_features)
    model.embedding_size = embedding_size or features
    if embedding_size:
        linear = nn.Linear(features, embedding_size, bias=False)
        model.to_embedding = nn.Sequential(linear, EmbeddingNorm(embedding_size, affine=False))
        model.register_forward_hook(_embed)
    return model


def _create(
    name: str, shape: Sequence[int], pretrained: bool, dropout: float | None, stage: int | None
) -> Any:
    settings = _pretrained_cfg_of(name)
    if pretrained and not (settings and settings.has_weights):
        raise InputError(f"model.pretrained: timm has no weights for {name}. Set it to false.")
    # Transformers are built for one size, and timm then resamples their position embeddings.
    more: Any = {"img_size": tuple(shape[1:])} if settings and settings.fixed_input_size else {}
    if stage is not None:
        _check_stage(name, stage)
        more |= {"features_only": True, "out_indices": (stage,)}
    for library in ("timm", "httpx", "httpx2"):
        logging.getLogger(library).setLevel(logging.WARNING)
    try:
        model = timm.create_model(
            name, pretrained, num_classes=0, in_chans=shape[0], drop_rate=dropout, **more
        )
    except OSError as error:
        raise InputError(
            f"model.name: could not fetch the weights of {name}: {str(error).splitlines()[0]} "
            "Offline, set model.pretrained=false and weights=FILE."
        ) from error
    if pretrained:
        log.info("Loaded timm's weights for %s, without their classifier.", name)
    return model if stage is None else _UpToStage(model, dropout)


def _check_stage(name: str, stage: int) -> None:
    count = len(getattr(timm.create_model(name), "feature_info", ()))
    if stage >= count:
        raise InputError(f"model.stage: timm's {name} has {count} stages, numbered from 0.")


def _pretrained_cfg_of(name: str) -> Any:
    try:
        if timm.is_model(name):
            return timm.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        pass
    close = nearest(name, timm.list_pretrained() if "." in name else timm.list_models())
    hint = f"Did you mean {close}?" if close else "timm.list_models() lists them."
    raise InputError(f"model.name: timm has no model {name}. {hint}")


def _standardise(model: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0] * model.input_scale + model.input_shift


def _embed(model: Any, _inputs: object, features: torch.Tensor) -> torch.Tensor:
    return model.to_embedding(features)
