"""Which keys a config has, which of them are the user's own, and what to say about the others."""

from typing import NamedTuple

from launcher.config.built_in import built_in_option, is_ours, option_defaults
from launcher.config.schema import COMPONENTS, GROUPS, OPTIONS, SETTINGS
from launcher.config.schema.root import NAMED, Config
from launcher.config.tree import META, Tree, has, leaves, select
from trainers.errors import nearest
from trainers.schema.base import Section, Setting, members_of

#: The keys that Hydra's `instantiate` reads.
INSTANTIATE_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")
#: For error messages: what to type here, and the names for the same thing in PLSC, PaddleX,
#: Graphcore's BERT, NeMo and Lightning.
_EQUIVALENTS = {
    "experiment=NAME, or --from FILE": "config",
    "experiment=NAME, or model.config=FILE": "config_file",
    "trainer.compile=true": "is_static to_static",
    "model=NAME": "backbone network",
    "model.embedding_size=N": "embedding_size",
    "model.dropout=SHARE": "dropout",
    "head=partial_fc or head=dense": "classifier model_parallel",
    "head.sample_rate=SHARE": "sample_ratio",
    "loss=NAME": "loss",
    "amp=fp16": "fp16 use_amp",
    "amp=fp16 amp.level=O1, or amp=fp32": "amp amp_level amp_opt_level",
    "amp.dynamic=true": "use_dynamic_loss_scaling",
    "amp.init_scale=N": "init_loss_scaling",
    "amp.max_scale=N": "max_loss_scaling",
    "amp.growth_interval=N": "incr_every_n_steps",
    "amp.growth_factor=N": "incr_ratio",
    "amp.backoff_interval=N": "decr_every_n_nan_or_inf",
    "amp.backoff_factor=N": "decr_ratio",
    "amp.force_half=[NAMES]": "custom_white_list",
    "amp.force_fp32=[NAMES]": "custom_black_list",
    "optimizer=NAME": "optimizer",
    "optimizer.lr=RATE": "lr learning_rate",
    "optimizer.momentum=SHARE": "momentum",
    "optimizer.weight_decay=N": "weight_decay",
    "the optimizer's keys, such as optimizer.betas=[0.95,0.5]": "opt_args",
    "scheduler=piecewise scheduler.gamma=FACTOR": "lr_decay",
    "scheduler=exponential scheduler.gamma=FACTOR": "gamma",
    "scheduler=piecewise scheduler.boundaries=[STEPS], counted from step 0": "decay_boundaries",
    "scheduler.warmup=500steps": "warmup_num warmup_steps",
    "scheduler.warmup=10%": "warmup_ratio",
    "scheduler.hold=500steps": "hold_steps",
    "scheduler.hold=10%": "hold_ratio",
    "scheduler.min_lr=RATE": "min_lr",
    "scheduler.start_step=N, which is last_epoch + 1": "last_epoch",
    "trainer.duration=20epochs or 500steps": "train_num train_unit epochs num_epochs max_steps",
    "trainer.duration=20epochs": "max_epochs",
    "trainer.clip_norm=N": "gradient_clip_val",
    "amp=bf16, amp=fp16 or amp=fp32": "precision",
    "trainer.duration=1e6samples": "total_num_train_samples",
    "trainer.batch_size=N": "batch_size micro_batch_size",
    "trainer.accumulate=N": "grad_acc_steps_per_replica accumulate_grad_batches",
    "trainer.devices=N": "replicas gpus num_gpus",
    "trainer.workers=N": "num_workers",
    "trainer.patience=N": "patience",
    "head.workspace_mb=N or trainer.memory_fraction=SHARE": "available_memory_proportion",
    "dataset=NAME": "dataset",
    "dataset=synthetic": "use_synthetic_dataset generated_dataset",
    "dataset.path=PATH": "data_dir dataset_dir train_dataset",
    "dataset.val_path=PATH": "eval_dataset",
    "dataset=image_list dataset.label_file=FILE": "label_file",
    "dataset=image_list dataset.packed=true": "is_bin",
    "dataset.num_classes=N": "num_classes",
    "dataset.lookback=N": "seq_len",
    "dataset.horizon=N": "predict_len",
    "dataset.stride=N": "sampling_stride",
    "dataset.time_column=NAME": "time_col",
    "dataset.columns=[NAMES]": "target_cols",
    "eval.every=2000steps, or null for none": "do_validation_while_train validation_interval_step",
    "eval.targets=[FILES]": "val_targets",
    "output_dir=DIR": "logdir output save_dir save_ckpt_path",
    "log.every=50steps": "log_interval_step log_interval",
    "log.level=LEVEL": "logging",
    "log.memory=true": "print_mem_info",
    "log.ranks=[0,1]": "log_ranks",
    "launcher resume DIR, or fork_from=DIR": "resume checkpoint_dir",
    "checkpoint.keep=N": "max_num_last_checkpoint",
    "weights=PATH": "pretrained_ckpt_path pretrained_weights",
    "tracker=wandb": "enable_wandb",
    "tracker=wandb tracker.wandb.entity=NAME": "wandb_entity_name",
    "tracker=wandb tracker.wandb.project=NAME": "wandb_project_name",
    "launcher check --build trainer.compile=true": "compile_only",
    "launcher with no command, which trains": "do_training",
    "launcher eval RUN": "do_validation",
    "launcher eval RUN --split test, or launcher predict": "do_test",
    "task=text_classification dataset=glue dataset.name=NAME": "glue_task",
    "task=speech model=quartznet": "asr_model",
    "model.name=NAME": "pretrained_model_name",
    "model.tokenizer=NAME": "tokenizer_name tokenizer_model",
    "model.lower_case=true": "do_lower_case",
}
FOREIGN_NAMES = {name: ours for ours, names in _EQUIVALENTS.items() for name in names.split()}


class SectionSchema(NamedTuple):
    """The class that declares a section's keys, and whether the section takes no others."""

    cls: type[Section]
    is_closed: bool


ROOT = SectionSchema(Config, is_closed=False)


def member_schema(config: Tree, parent: SectionSchema, key: str) -> SectionSchema | Setting | None:
    """Return what is declared for `key`, which lies directly inside the section `parent`."""
    section, _, name = key.rpartition(".")
    member = NAMED.get(section) or members_of(parent.cls).get(name)
    if member is None or isinstance(member, Setting):
        return member
    if key not in COMPONENTS and section != "tracker":
        return SectionSchema(member, is_closed=key not in NAMED and section not in NAMED)
    group, node = section or key, select(config, key)
    if not (option := built_in_option(group, node)):
        return SectionSchema(member, is_closed=False)
    # A user's own file may give one of torch's classes any argument that it takes.
    chosen = select(config, f"{META}.options.{group}") == option
    shipped = chosen and group not in select(config, f"{META}.own", ())
    return SectionSchema(OPTIONS[group][option], shipped or is_ours(group, node))


def _walk(config: Tree, key: str) -> tuple[SectionSchema, SectionSchema | Setting | None, str]:
    """Follow a dotted key through the schema, as far as it is declared.

    Return the innermost section on the way, what it declares for the next part of the key, and the
    key up to that part.
    """
    parent, parts = ROOT, key.split(".")
    for depth in range(1, len(parts) + 1):
        reached = ".".join(parts[:depth])
        member = member_schema(config, parent, reached)
        if not isinstance(member, SectionSchema) or reached == key:
            break
        # An absent section has no keys, as `head` in a task without one. Callbacks and groups
        # are the exception, since an override may create them.
        if not has(config, reached) and not reached.startswith(("callbacks", "optimizer.groups")):
            return SectionSchema(Section, is_closed=True), None, reached
        parent = member
    return parent, member, reached


def declaration(config: Tree, key: str) -> Setting | None:
    """Return the `Setting` that declares this key, or None."""
    _, member, reached = _walk(config, key)
    return member if isinstance(member, Setting) and reached == key else None


def is_users_own(config: Tree, key: str) -> bool:
    """Return whether the key is the user's: at the top level, or an argument of their class."""
    parent, member, reached = _walk(config, key)
    is_for_hydra = reached.rpartition(".")[2] in INSTANTIATE_KEYS[1:] and "." in reached
    if key.rpartition(".")[0] in NAMED:
        return True
    if isinstance(member, Setting):
        return member.type.is_open and reached != key
    return member is None and (is_for_hydra or not parent.is_closed)


def explain_unknown(config: Tree, key: str) -> str:
    """Return the error message for a key that the config lacks, with what to type instead."""
    section, _, rest = key.partition(".")
    if key == "data":
        return "data: this takes only data=current. To choose a data set, use dataset=NAME."
    if inner := [name for name in SETTINGS if name.startswith(f"{key}.")]:
        return f"{key}: this is a section. Set one of its keys, such as {inner[0]}."
    if key in SETTINGS and section in ("cluster", "tracker"):
        choice = "cluster=slurm" if section == "cluster" else f"tracker={rest.partition('.')[0]}"
        return f"{key}: add {choice} to use this."
    present = [name for name, _ in leaves(config) if name != key]
    present = [name for name in present if name.startswith("hydra.") == (section == "hydra")]
    # Suggest only valid keys, since the config may hold other mistakes too.
    present = [name for name in present if section == "hydra" or _is_valid(config, name)]
    if section in COMPONENTS and section not in config:
        return f"{key}: this task has no {section}."
    if section in COMPONENTS and (option := built_in_option(section, config[section])):
        present += [name for name, _ in leaves({section: option_defaults(section, option)})]
        owners = [name for name in OPTIONS[section] if has(option_defaults(section, name), rest)]
        if owners and option not in owners:
            return (
                f"{key}: {section}={option} has no such key. "
                f"It belongs to {section}={' or '.join(owners)}."
            )
    return f"{key}: no such key. {_hint(key, list(dict.fromkeys(present)))}"


def _is_valid(config: Tree, key: str) -> bool:
    return key.endswith("._target_") or bool(declaration(config, key)) or is_users_own(config, key)


def _hint(key: str, present: list[str]) -> str:
    section, _, name = key.rpartition(".")
    siblings = {k.removeprefix(f"{section}."): k for k in present if k.startswith(f"{section}.")}
    elsewhere = [k for k in present if k.endswith(f".{name}") or k == name]
    if close := nearest(name, siblings, cutoff=0.65):
        return f"Did you mean {siblings[close]}?"
    if elsewhere:
        return f"Did you mean {' or '.join(elsewhere)}?"
    if ours := hint_for_foreign_name(name):
        return ours
    if not siblings and (close := nearest(key, [*present, *GROUPS])):
        return f"Did you mean {close}?"
    if names := [x for x in siblings if x[0] != "_"]:
        return f"{section} has {', '.join(names)}."
    return "--help lists the keys."


def similar_name(name: str, ours: list[str]) -> str | None:
    """Return the name of ours of which this one is probably a misspelling, or None."""
    swapped = (other for other in ours if sorted(other) == sorted(name) and other[0] == name[0])
    return nearest(name, ours, cutoff=0.84) or next(swapped, None)


def hint_for_foreign_name(name: str) -> str | None:
    """Return what to use in place of a key or a flag of another framework, or None."""
    ours = FOREIGN_NAMES.get(name.lstrip("-").replace("-", "_"))
    return f"Use {ours}." if ours else None
