"""The top of a config, and the sections that every run has."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from launcher.config.schema.conditions import syntax_errors
from launcher.config.schema.evaluation import Eval
from trainers.duration import Duration
from trainers.schema.base import Component, Section, option, rule, setting
from trainers.schema.components import Dataset, Head, Loss, Model, Task
from trainers.schema.field_types import (
    Interval,
    LocalPath,
    PathOrUrl,
    Period,
    RunLength,
    SlurmTime,
    Time,
)


class Group(Section):
    """A parameter group.

    It also takes the optimizer's other settings, or a `_target_` of its own.
    """

    params: list[str] = setting("Globs of the group's modules or parameters, such as [layer1].")
    lr: float = setting("The group's peak learning rate. Default: optimizer.lr.", gt=0)
    weight_decay: float = setting("The group's weight decay.", ge=0)


class Groups(Section):
    """Holds a `Group` under each name."""

    @rule
    def each_has_parameters(self, config: Any) -> Iterator[str]:
        for name, group in vars(self).items():
            if not vars(group).get("params"):
                key = f"optimizer.groups.{name}.params"
                yield f"{key}: name the group's modules or parameters, as in {key}=[layer1]."


class Optimizer(Component):
    """The keys of `optimizer` that apply to a user's own class too."""

    lr: float = setting("Peak learning rate.", gt=0)
    weight_decay: float = setting("Weight decay, for the model and the sampled centers.", ge=0)
    no_decay: list[str] = setting(
        "Globs of the modules or parameters that don't decay, such as [*.bias,layer1]."
    )
    groups: Groups


class Scheduler(Component):
    """The keys of `scheduler` that apply to torch's schedulers and to a user's own."""

    interval: Period = setting("How often a torch scheduler is stepped.")
    monitor: str | None = setting(
        "The validation score that ReduceLROnPlateau follows. Default: the run's objective."
    )

    @rule
    def has_scores_to_follow(self, config: Any) -> Iterator[str]:
        if not follows_scores(vars(self)):
            return
        if Duration.parse(vars(self).get("interval", 1)) != Duration.parse(1):
            yield "scheduler.interval: this scheduler is stepped at each eval.every. Set that."
        if config.eval.every is None:
            yield "scheduler: it follows a score, and so needs validation. Set eval.every."
        elif Duration.parse(config.eval.every).is_time:
            yield "eval.every: the scheduler counts evaluations, so give steps or epochs here."


def follows_scores(scheduler: Mapping[str, Any]) -> bool:
    """Return whether the scheduler with these settings is stepped at each validation."""
    is_plateau = str(scheduler.get("_target_")).endswith(".ReduceLROnPlateau")
    return is_plateau or bool(scheduler.get("monitor"))


class TrainerSection(Section):
    duration: RunLength | Literal["auto"] = setting(
        "Length of the run, and of its learning-rate schedule. auto is the data set's own default, "
        "which the run's summary shows. For a data set class of your own it is 600 steps, or one "
        "epoch if that is longer."
    )
    stop_after: Interval | None = setting(
        "Save and pause at this point of the run, or after this much time.", resume="free"
    )
    patience: int | None = setting(
        "Stop early after this many evaluations without a better objective.", ge=1
    )
    batch_size: int = setting(
        "Samples in a micro-batch on each device.",
        ge=1,
        le=10_000_000,
        resume="inexact",
        inference="predict",
    )
    accumulate: int = setting(
        "Micro-batches in each optimizer step.", ge=1, le=1_000_000, resume="inexact"
    )
    devices: int = setting(
        "Processes on each node, one for each GPU.",
        ge=1,
        le=256,
        resume="inexact",
        inference="eval",
    )
    nodes: int = setting("Number of nodes. Run the same command on each.", ge=1, resume="inexact")
    strategy: Literal["ddp", "fsdp"] = setting(
        "With ddp, each device holds the whole model. With fsdp, each holds a share of the "
        "weights, the gradients and the optimizer's state.",
        resume="inexact",
    )
    shard: list[str] | None = setting(
        "Globs of the modules that fsdp gathers one at a time, such as [blocks.*]. "
        "Default: the model's repeated blocks.",
        resume="inexact",
    )
    activation_checkpointing: list[str] = setting(
        "Globs of the modules that are computed again in the backward pass, to save memory, such "
        "as [blocks.*].",
        resume="inexact",
    )
    rendezvous: str | None = setting(
        "HOST:PORT of the first node, where several nodes meet.", resume="free"
    )
    timeout: Time = setting(
        "How long a job may make no progress before it is ended, and how long a node waits for "
        "the others to arrive.",
        resume="free",
        inference="export",
    )
    restarts: int = setting(
        "How often a job that died or hung is started again from its checkpoint.",
        ge=0,
        resume="free",
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "Where to train. auto takes a GPU if there is one.", resume="inexact", inference="predict"
    )
    workers: int | Literal["auto"] = setting(
        "Data loader processes for each device. auto is 0 on a CPU, and on a GPU it shares out "
        "the job's spare cores.",
        ge=0,
        le=1024,
        resume="free",
        inference="predict",
    )
    clip_norm: float | None = setting(
        "Clip the model's gradient norm to this value. The class centers are not clipped.", gt=0
    )
    ema: float | None = setting(
        "Decay of a moving average of the weights, such as 0.999. The average is then what is "
        "scored and saved.",
        gt=0,
        lt=1,
    )
    overfit: bool = setting("Train on the first step's batch again and again, as a check.")
    freeze: list[str] = setting(
        "Globs of the modules or parameters that are not trained, such as [layer1,stem.*]."
    )
    tf32: bool | None = setting(
        "On CUDA, let fp32 matrix products and convolutions use TF32. Default: as in torch, "
        "convolutions do and matrix products don't.",
        resume="inexact",
        inference="predict",
    )
    compile: bool = setting(
        "Run the model through torch.compile.", resume="inexact", inference="predict"
    )
    channels_last: bool = setting(
        "On CUDA, use channels-last memory for the convolutions that fsdp doesn't shard.",
        resume="inexact",
        inference="predict",
    )
    deterministic: bool = setting(
        "Use only deterministic kernels. An exact resume on CUDA needs this.",
        resume="inexact",
        inference="predict",
    )
    memory_fraction: float | None = setting(
        "Share of a GPU's memory that the run may take.",
        gt=0,
        le=1,
        resume="free",
        inference="predict",
    )
    detect_anomaly: bool = setting(
        "Stop at the first NaN in a backward pass, and show the forward call behind it.",
        resume="free",
    )
    pdb: bool = setting(
        "Run in the command's own process, and open a debugger on an error.",
        resume="free",
        inference="export",
    )

    @rule
    def debugger_has_a_terminal(self, config: "Config") -> Iterator[str]:
        if self.pdb and self.devices * self.nodes > 1:
            yield "trainer.pdb: a debugger needs one process. Set trainer.devices and nodes to 1."
        if self.pdb and self.restarts:
            yield "trainer.pdb: nothing restarts a job in a debugger. Set trainer.restarts=0."
        if self.pdb and config.cluster:
            yield "trainer.pdb: a debugger needs this terminal. Add cluster=null."

    @rule
    def rendezvous_is_an_address(self, config: "Config") -> Iterator[str]:
        port = re.fullmatch(r".+:(\d{1,5})", self.rendezvous or "")
        if self.rendezvous and not (port and int(port[1]) < 2**16):
            yield f"trainer.rendezvous: expected HOST:PORT, got {self.rendezvous}."

    @rule
    def timeout_is_in_range(self, config: "Config") -> Iterator[str]:
        # torch counts it in whole seconds, and in milliseconds that must fit 32 bits.
        if not 1 <= Duration.parse(self.timeout).amount <= 500 * 3600:
            yield f"trainer.timeout: expected a time from 1s to 500h, got {self.timeout}."

    @rule
    def patience_has_scores(self, config: "Config") -> Iterator[str]:
        if self.patience and config.eval.every is None:
            yield "trainer.patience: early stopping needs validation. Set eval.every."
        elif self.patience and Duration.parse(str(config.eval.every)).is_time:
            yield "eval.every: trainer.patience counts evaluations, so give steps or epochs here."


class ObjectiveSection(Section):
    name: str | None = setting(
        "The metric that picks the best checkpoint and ranks runs. Default: the task's own."
    )
    mode: Literal["max", "min"] | None = setting(
        "Whether a high or a low value is better. Default: what the task says of this score."
    )


class CheckpointSection(Section):
    resume = "free"
    every: Interval | None = setting("How often to save, besides at each best score and the end.")
    keep: int | None = setting(
        "How many of the newest checkpoints to keep, besides the best. null keeps all.", ge=1
    )


class LogSection(Section):
    resume = "free"
    every: Interval = setting("How often to log the loss and the other training metrics.")
    images: Literal["local", "all", "none"] = setting(
        "Where pictures of your data go: to the run's folder, the report and TensorBoard, "
        "to every tracker as well, or nowhere."
    )
    level: Literal["debug", "info", "warning", "error"] = setting(
        "The least severe messages to show.", inference="export"
    )
    memory: bool = setting("Also log the peak memory.")
    ranks: list[int] = setting("The ranks that print their log messages.", ge=0)

    @rule
    def ranks_exist(self, config: "Config") -> Iterator[str]:
        ranks = config.trainer.devices * config.trainer.nodes
        if max(self.ranks, default=0) >= ranks:
            yield f"log.ranks: this run has ranks 0 to {ranks - 1}, not {max(self.ranks)}."


class SweepSection(Section):
    resume = "free"
    parallel: int | None = setting(
        "How many jobs run at once. Default: one on this machine, or a whole grid on Slurm.", ge=1
    )
    trials: int | None = setting("Search with Optuna for this many trials, not a grid.", ge=1)
    halving: int | None = setting(
        "Successive halving. With 3, the best third of the jobs goes on at each rung.", ge=2
    )
    paired: list[str] = setting("Swept keys whose values advance together, as in zip().")


@option("cluster/slurm")
class ClusterSection(Section):
    resume = "free"
    partition: str | None = setting("The Slurm partition to submit to.")
    time: SlurmTime = setting("Time limit, at which the job saves and is requeued.")
    account: str | None = setting("The Slurm account to charge.")
    gpus: int | None = setting("GPUs for each node. Default: trainer.devices, or 0 on a CPU.", ge=0)
    cpus: int | None = setting(
        "Cores for each node. Default: one for each rank and data loader worker.", ge=1
    )
    memory: str | None = setting("Memory for each node, such as 64G.")
    grace: Time = setting("How long before the time limit the job starts to save.")
    options: list[str] = setting("More sbatch options, such as [qos=high,exclusive].")
    wait: bool = setting("Follow the jobs to their end. With false, only submit them.")

    @rule
    def sweep_is_followed(self, config: "Config") -> Iterator[str]:
        if not self.wait and config.sweep.trials:
            yield "cluster.wait: a search submits jobs as others end, so it must wait. Set true."
        elif not self.wait and config.sweep.halving:
            yield "cluster.wait: halving submits jobs as others end, so it must wait. Set true."


class TrackersSection(Section):
    """Holds a `TrackerSection` under each name."""

    resume = "free"


class TrackerSection(Component):
    resume = "free"


class CallbacksSection(Section):
    """Holds a `CallbackSection` under each name."""


class CallbackSection(Component):
    pass


#: The sections that hold any number of others, under names of the user's choice.
NAMED: dict[str, type[Section]] = {
    "tracker": TrackerSection,
    "callbacks": CallbackSection,
    "optimizer.groups": Group,
}


class Amp(Component):
    pass


def why_not_local(key: str, folder: object) -> Iterator[str]:
    """Yield a message if the folder that a run or a sweep writes to is given as a URL."""
    if "://" in str(folder):
        yield f"{key}: this must be a local folder. To keep a copy there, use remote_dir={folder}"


class Config(Section):
    name: str = setting("The run's name, used for its folder and by trackers.", resume="free")
    seed: int = setting("Seeds the weights, the data order, augmentation and sampling.", ge=0)
    output_dir: LocalPath | None = setting(
        "Folder for the run's files. If it holds an unfinished run, that run resumes. "
        "Default: a new folder under outputs/.",
        resume="free",
    )
    remote_dir: PathOrUrl | None = setting(
        "An fsspec URL, such as s3://bucket/run, that holds a copy of the run's folder. A job that "
        "finds its run only there fetches it and resumes.",
        resume="free",
    )
    fork_from: PathOrUrl | None = setting(
        "Start from the whole training state of this run or checkpoint.", exists="folder"
    )
    weights: PathOrUrl | None = setting(
        "Start from the weights in this file, run or URL.", exists="either"
    )
    weights_skip: list[str] = setting(
        "Globs of the modules or tensors that weights= leaves out, such as [fc,layer4.*]. "
        "With these named, the rest of the file must fit the model."
    )
    code: Literal["saved", "current"] | None = setting(
        "What to run if your code has changed since the run began. saved is the copy in the run's "
        "folder, and current is today's files. Default: stop, and name the changed files. "
        "To accept changed data or starting weights, add data=current to the command.",
        resume="free",
        inference="export",
    )
    expect: list[str] = setting(
        'Conditions on the final metrics, such as ["val/loss<=0.5"]. If one fails, the exit '
        "code is 1.",
        resume="free",
        inference="eval",
    )
    trainer: TrainerSection
    objective: ObjectiveSection
    eval: Eval
    checkpoint: CheckpointSection
    log: LogSection
    sweep: SweepSection
    task: Task
    dataset: Dataset
    model: Model
    head: Head
    loss: Loss
    optimizer: Optimizer
    scheduler: Scheduler
    amp: Amp
    tracker: TrackersSection
    callbacks: CallbacksSection
    cluster: ClusterSection

    @rule
    def conditions_can_be_read(self, config: "Config") -> Iterator[str]:
        yield from syntax_errors(self.expect)

    @rule
    def folders_can_be_written(self, config: "Config") -> Iterator[str]:
        yield from why_not_local("output_dir", self.output_dir)
        if str(self.remote_dir).startswith(("http://", "https://")):
            yield (
                "remote_dir: HTTP can't list or write files. For an S3 server, give "
                "s3://BUCKET/FOLDER, and put its address in the variable AWS_ENDPOINT_URL."
            )

    @rule
    def one_starting_point(self, config: "Config") -> Iterator[str]:
        if self.weights and self.fork_from:
            yield "weights: fork_from brings its own weights. Give only one of the two."
        if self.weights_skip and not self.weights:
            yield "weights_skip: it applies to weights=, which is not set. Add weights=FILE."
