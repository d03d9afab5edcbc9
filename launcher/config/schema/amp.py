"""The options of the `amp` group."""

from collections.abc import Iterator
from typing import Literal

from launcher.config.schema.root import Amp, Config
from trainers.schema.base import option, rule, setting


@option("amp/fp32")
class Fp32(Amp):
    pass


@option("amp/bf16")
class Half(Amp):
    level: Literal["O1", "O2"] = setting(
        "O1 is autocast. O2 also stores half-precision weights, with fp32 master copies.",
        inference="predict",
    )
    force_half: list[str] = setting(
        "Torch functions, or globs of modules, to run in half precision.", inference="predict"
    )
    force_fp32: list[str] = setting(
        "Torch functions, or globs of modules, to run in fp32.", inference="predict"
    )

    @rule
    def lists_are_apart(self, config: Config) -> Iterator[str]:
        for entry in sorted(set(self.force_half) & set(self.force_fp32)):
            yield f"amp.force_half: {entry} is in amp.force_fp32 too. Keep it in one of them."


@option("amp/auto", "amp/fp16")
class Scaled(Half):
    init_scale: float = setting("The loss scale at the start of training.", gt=0)
    max_scale: float = setting("The loss scale never grows past this.", gt=0)
    dynamic: bool = setting("Adapt the loss scale to overflows. If false, it stays at init_scale.")
    growth_interval: int = setting("Steps without overflow before the loss scale grows.", ge=1)
    growth_factor: float = setting(
        "Multiplies the loss scale after growth_interval steps without overflow.", gt=1
    )
    backoff_interval: int = setting("Overflows in a row before the loss scale falls.", ge=1)
    backoff_factor: float = setting(
        "Multiplies the loss scale after backoff_interval overflows.", gt=0, lt=1
    )

    @rule
    def scale_is_under_its_cap(self, config: Config) -> Iterator[str]:
        if self.init_scale > self.max_scale:
            yield (
                f"amp.init_scale: {self.init_scale:g} is above amp.max_scale, "
                f"{self.max_scale:g}. Lower the one or raise the other."
            )
