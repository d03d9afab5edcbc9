"""Speech recognition, with its data sets and models."""

from collections.abc import Iterator

from trainers.schema.base import Section, option, rule, setting
from trainers.schema.components import (
    Files,
    Generated,
    HoldsOut,
    Layers,
    SkipsDamage,
    Task,
    Tokenized,
)


class SpecAugment(Section):
    training_only = True
    freq_masks: int = setting("Number of SpecAugment's masks across the mel bands.", ge=0)
    freq_width: float = setting("Widest frequency mask, as a share of the bands.", ge=0, lt=1)
    time_masks: int = setting("Number of SpecAugment's masks across time.", ge=0)
    time_width: float = setting("Widest time mask, as a share of the clip.", ge=0, lt=1)


class Audio(HoldsOut):
    sample_hz: int = setting(
        "The sample rate that audio is converted to. 16000 is usual.", ge=4000, le=192_000
    )
    augment: SpecAugment


@option("dataset/synthetic_speech")
class SyntheticSpeech(Audio, Generated):
    auto_duration = "100steps"


@option("dataset/manifest")
class Manifest(Audio, SkipsDamage, Files):
    auto_duration = "50epochs"


@option("model/quartznet", "model/quartznet15x5")
class QuartzNet(Tokenized, Layers):
    kernels: list[int] = setting("An odd kernel size for each of model.widths.", ge=1)
    blocks: int = setting("Number of residual blocks for each width but the last.", ge=1)
    repeats: int = setting("Number of separable convolutions in a block.", ge=1)

    @rule
    def kernels_fit_the_widths(self, config: Section) -> Iterator[str]:
        kernels, count = self.kernels, len(self.widths)
        if not count:
            yield "model.widths: QuartzNet needs at least one width, such as [64,64]."
        elif len(kernels) != count:
            yield f"model.kernels: give one for each of the {count} model.widths, not {kernels}."
        if even := [kernel for kernel in kernels if kernel % 2 == 0]:
            yield f"model.kernels: each must be odd, such as {even[0] + 1} in place of {even[0]}."


@option("task/speech")
class Speech(Task):
    extra = "speech"
    datasets = (Audio,)
    models = (QuartzNet,)
    synthetic = "synthetic_speech"
    default_reader = "manifest"
