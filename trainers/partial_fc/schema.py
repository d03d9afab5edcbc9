"""The options of the `head` and `loss` groups."""

from collections.abc import Iterator
from typing import Literal

from trainers.partial_fc import MAX_SUB_CENTERS
from trainers.schema.base import Section, option, rule, setting
from trainers.schema.components import Head, Loss


@option("head/dense")
class Dense(Head):
    pass


@option("head/partial_fc")
class PartialFC(Head):
    sample_rate: float = setting("Share of the classes sampled in each step.", gt=0, le=1)
    sub_centers: int = setting(
        "Number of centers for each class. A sample is compared with the nearest one, so that "
        "mislabelled samples can gather at the others (sub-center ArcFace).",
        ge=1,
        le=MAX_SUB_CENTERS,
    )
    filter_threshold: float | None = setting(
        "Leave another class out of a sample's softmax if its cosine to the sample is above this "
        "(inter-class filtering). Null leaves none out.",
        gt=0,
        le=1,
    )
    logq: bool = setting(
        "Correct the softmax for its sampling, so that it estimates the softmax of all classes."
    )
    rule: Literal["sgd", "adam", "adamw"] | None = setting(
        "The centers' update rule. Null takes the one that is nearest to the optimizer."
    )
    momentum: float | None = setting(
        "The centers' momentum, or their first beta under Adam. Null takes the optimizer's. With "
        "0, SGD keeps no state, and needs about ten times the head.lr_scale.",
        ge=0,
        lt=1,
    )
    weight_decay: float | None = setting(
        "The weight decay of the sampled centers. Null takes the optimizer's.", ge=0
    )
    dtype: Literal["fp32", "bf16", "int8"] = setting(
        "How the centers and their state are stored. int8 adds a scale to each center, and keeps "
        "the state in bf16."
    )
    backend: Literal["auto", "torch", "triton"] = setting(
        "Which code runs the head: torch's operations, or Triton kernels on a GPU.",
        resume="inexact",
    )
    workspace_mb: float | Literal["auto"] = setting(
        "Limit on the head's scratch memory, in MiB. auto is 256 on a CPU, and on a GPU a quarter "
        "of the memory that the centers leave free.",
        gt=0,
        resume="inexact",
    )


class Margin(Loss):
    scale: float = setting("Multiplies the cosines before the softmax.", gt=0)


@option("loss/arcface", "loss/cosface")
class AdditiveMargin(Margin):
    margin: float = setting("The margin that the true class must win by.", ge=0)

    @rule
    def margin_can_be_met(self, config: Section) -> Iterator[str]:
        if self.margin >= 2:
            yield f"loss.margin: no sample can meet a margin of {self.margin}. Try 0.2 to 0.5."


@option("loss/adaface")
class AdaFace(AdditiveMargin):
    h: float = setting("How strongly the embedding's norm moves the margin.", ge=0)
    momentum: float = setting("Momentum of the running statistics of the norms.", ge=0, lt=1)


@option("loss/sphereface")
class SphereFace(Margin):
    margin: float = setting("Multiplies the angle to the true class, so it needs 1 or more.", ge=1)


@option("loss/combined")
class Combined(Margin):
    m1: float = setting("Multiplies the angle to the true class.", gt=0)
    m2: float = setting("Is added to the angle to the true class, in radians.", ge=0)
    m3: float = setting("Is subtracted from the cosine of the true class.", ge=0)
