"""Upgrades stored configs, records, sweeps and exports as they are read.

Only the readers of those files import this module, so all other code knows only today's format.

- Format 1 is that of release bff139a.
- Format 2, of release 369f5bd, added the `META` section and the user's own top-level keys to a
  config. It added the copy of the user's code and the list of launches to a record.
- Format 3 added the config, the hashes of the input files and the hold-out's format to a record.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.config.built_in import (
    CONF,
    built_in_option,
    components,
    fill_defaults,
    option_defaults,
)
from launcher.config.hidden import copy_setting, hidden_in, spelled_alike
from launcher.config.overrides import key_of
from launcher.config.schema import COMPONENTS, GROUPS
from launcher.config.schema.root import Config
from launcher.config.targets import targets_in
from launcher.config.tree import META, Tree, assign, escape, has, leaves, map_text, select, show
from launcher.errors import ConfigError
from launcher.secrets import MASK, PREFIX
from trainers.schema.base import members_of

if TYPE_CHECKING:
    from trainers.data.file_sets import Stamps

FORMAT = 3

#: Each `_target_` of ours that a release has shipped, with the file in conf/ that names it today.
_RELEASED_TARGETS = {
    "trainers.precision.modes.auto": "amp/auto",
    "trainers.precision.modes.bf16": "amp/bf16",
    "trainers.precision.modes.fp16": "amp/fp16",
    "trainers.precision.modes.fp32": "amp/fp32",
    "trainers.data.text.glue.Glue": "dataset/glue",
    "trainers.data.images.glyphs.Glyphs": "dataset/glyphs",
    "trainers.data.images.folder.ImageFolder": "dataset/image_folder",
    "trainers.data.images.image_list.ImageList": "dataset/image_list",
    "trainers.data.speech.manifest.Manifest": "dataset/manifest",
    "trainers.data.images.recordio.RecordIO": "dataset/recordio",
    "trainers.data.text.squad.Squad": "dataset/squad",
    "trainers.data.images.synthetic.Synthetic": "dataset/synthetic",
    "trainers.data.series.synthetic.SyntheticSeries": "dataset/synthetic_series",
    "trainers.data.speech.synthetic.SyntheticSpeech": "dataset/synthetic_speech",
    "trainers.data.text.synthetic.SyntheticText": "dataset/synthetic_text",
    "trainers.data.text.files.TextFiles": "dataset/text",
    "trainers.data.text.text_files.TextFiles": "dataset/text",
    "trainers.data.series.files.TimeSeries": "dataset/timeseries",
    "trainers.data.series.timeseries.TimeSeries": "dataset/timeseries",
    "trainers.callbacks.debugging.Profile": "debug/profile",
    "trainers.heads.dense.DenseHead": "head/dense",
    "trainers.heads.partial_fc.PartialFC": "head/partial_fc",
    "trainers.heads.margin.AdaFace": "loss/adaface",
    "trainers.heads.margin.arcface": "loss/arcface",
    "trainers.heads.margin.Margin": "loss/combined",
    "trainers.heads.margin.cosface": "loss/cosface",
    "trainers.heads.margin.sphereface": "loss/sphereface",
    "trainers.models.convnet.ConvNet": "model/convnet",
    "trainers.models.linear_forecast.DLinear": "model/dlinear",
    "trainers.models.iresnet.IResNet100": "model/iresnet100",
    "trainers.models.iresnet.IResNet18": "model/iresnet18",
    "trainers.models.iresnet.IResNet34": "model/iresnet34",
    "trainers.models.iresnet.IResNet50": "model/iresnet50",
    "trainers.models.mlp.MLP": "model/mlp",
    "trainers.models.mobilefacenet.MobileFaceNet": "model/mobilefacenet",
    "trainers.models.linear_forecast.NLinear": "model/nlinear",
    "trainers.models.quartznet.QuartzNet": "model/quartznet",
    "trainers.models.quartznet.QuartzNet15x5": "model/quartznet15x5",
    "trainers.models.timm_model.timm_model": "model/timm",
    "trainers.models.transformer.transformer": "model/transformer",
    "trainers.optim.lamb.Lamb": "optimizer/lamb",
    "trainers.optim.novograd.NovoGrad": "optimizer/novograd",
    "trainers.optim.schedules.Constant": "scheduler/constant",
    "trainers.optim.schedules.Cosine": "scheduler/cosine",
    "trainers.optim.schedules.Exponential": "scheduler/exponential",
    "trainers.optim.schedules.InverseSqrt": "scheduler/inverse_sqrt",
    "trainers.optim.schedules.Linear": "scheduler/linear",
    "trainers.optim.schedules.Noam": "scheduler/noam",
    "trainers.optim.schedules.Piecewise": "scheduler/piecewise",
    "trainers.optim.schedules.Polynomial": "scheduler/polynomial",
    "trainers.tasks.classification.Classification": "task/classification",
    "trainers.tasks.forecasting.Forecasting": "task/forecasting",
    "trainers.tasks.masked_lm.MaskedLM": "task/masked_lm",
    "trainers.tasks.question_answering.QuestionAnswering": "task/question_answering",
    "trainers.tasks.recognition.Recognition": "task/recognition",
    "trainers.tasks.speech.Speech": "task/speech",
    "trainers.tasks.text_classification.TextClassification": "task/text_classification",
    "trainers.monitor.mlflow.MLflow": "tracker/mlflow",
    "trainers.monitor.tensorboard.TensorBoard": "tracker/tensorboard",
    "trainers.monitor.wandb.WeightsAndBiases": "tracker/wandb",
}
#: An entry of `META`, for a config that was stored in format 1, without the user's top-level keys.
_PARTIAL = "partial"
_EXTENSIONS = "bmp gif jfif jpeg jpg pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
#: The keys that format 1 lacked and whose default would read its data otherwise, by data set.
_IMPLIED_IN_FORMAT_1: dict[str | None, Tree] = {
    "image_folder": {"exact_labels": True, "extensions": _EXTENSIONS},
    "text": {"exact_labels": True},
}
#: The defaults that formats 1 and 2 had, for each key whose default has changed since.
_OLD_DEFAULTS: dict[str, list[Any]] = {
    "dataset.exact_labels": [True],
    "dataset.extensions": [_EXTENSIONS],
    "dataset.augment.flip": [True],
    "dataset.holdout": [0.1, 0.2],
    "head.workspace_mb": [256],
    "optimizer.lr": [5e-3, 0.01, 1e-3, 5e-5],
    "trainer.duration": ["600steps", "100steps"],
}
#: How format 2 stored a value with a secret: it reads a variable, or another key that does.
_REFERS_TO_SECRET = re.compile(r"(?<!\\)\$\{oc\.env:|^\$\{(?!output_dir\})[\w.]+\}$")
_VARIABLE = re.compile(r"(\$\{oc\.decode:)?\$\{oc\.env:[^{}]*\}(?(1)\})")


def migrate_saved_config(config: Tree) -> Tree:
    """Upgrade a config that a user has saved, such as the output of `--cfg job`, in place."""
    meta = config.setdefault(META, {})
    if not isinstance(meta, dict):
        raise ConfigError(f"{META}: launcher writes this section. Leave it out.")
    _update_targets(config)
    meta.pop("built_in", None)  # format 2 listed the shipped options again
    if meta.pop("plain", False):  # format 2 marked the runs that were begun in format 1
        _convert_arguments(config)
    if "options" not in meta:
        for key, group, node in components(config):
            name = built_in_option(group, node)
            if name and key == group and node.keys() <= option_defaults(group, name).keys():
                meta.setdefault("options", {})[group] = name
    return config


def migrate_stored_config(config: Tree, stored_format: int, overrides: Sequence[str]) -> Tree:
    """Upgrade the config of a run or of a sweep's job, in place.

    Args:
        config: The config as it was stored.
        stored_format: The format of the record or the sweep that it belongs to.
        overrides: The overrides that the run was started with.

    Raises:
        ValueError: If the config has lost its end, where `META` has stood since format 2.
    """
    is_format_1 = stored_format == 1 and META not in config
    if not is_format_1 and not isinstance(config.get(META), dict):
        raise ValueError("it is cut short")
    migrate_saved_config(config)
    if is_format_1:
        _upgrade_format_1(config, overrides)
    if stored_format < 3:
        _upgrade_format_2(config)
    config.setdefault("tracker", {})
    fill_defaults(config)
    return config


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the content of run.json, in place."""
    if record["format"] == 1 and "provenance" in record:  # which is that of the last launch
        record.setdefault("launches", [record["provenance"]])
    if record["format"] < 3 and "fingerprint" in record:  # unlike in a failure.json
        record["holdout_format"] = 2
    return record


def migrate_export_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Add the entry "launcher" to a format-1 export of an image run, which describes its input."""
    about = metadata.get("preprocessing")
    if "launcher" in metadata or not isinstance(about, dict):
        return metadata
    if not {"colours", "height"} <= about.keys():  # another tool wrote this entry
        return metadata
    size, side = about["height"], about.get("shorter_side")
    settings = {
        "dataset.image_size": size,
        "dataset.channels": 3 if about["colours"] == "RGB" else 1,
        "dataset.center_crop": size / (side + 0.5) if side else None,  # the side was rounded down
        "dataset.augment.flip": metadata.get("flip", False),
    }
    task = "classification" if "classes" in metadata else "recognition"
    options = {"task": task, "dataset": "image_folder"}
    return metadata | {"launcher": {"options": options, "settings": settings}}


def migrate_sweep(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the content of sweep.json, in place. Each older job is marked as `migrated`."""
    stored_format, search = content["format"], content["command"].get("search")
    for job in content["jobs"].values():
        config = map_text(job["config"], escape) if stored_format == 1 else job["config"]
        job["config"] = migrate_stored_config(config, stored_format, job["overrides"])
        if stored_format < FORMAT:
            job["migrated"] = True
    if search and stored_format == 1:
        search["axes"] = [entry for entry in search.pop("space") if "=" in entry]
    if search and stored_format < 3:
        typed = [x.replace("head.backend=c", "head.backend=auto") for x in search["overrides"]]
        trials = [job["config"] for job in content["jobs"].values()]
        search["overrides"] = [*typed, *_old_defaults_of(trials, typed, search["axes"])]
    return content


def migrate_input_files(
    stored: dict[str, list["Stamps"]], names_format: bool, today: Mapping[str, Sequence[object]]
) -> dict[str, list["Stamps"]]:
    """Upgrade the content of data_files.zip.

    Args:
        stored: The sets of files, by label.
        names_format: Whether the archive names its format, as it does since format 3.
        today: The sets of files that the job finds now, by label.
    """
    if not names_format:
        stored = {label: [*map(_without_sampled_checksums, sets)] for label, sets in stored.items()}
    # Format 2 put all that a user's data set names under "train", in the order of its keys.
    keys = [key for key, sets in today.items() if key.startswith("dataset.") for _ in sets]
    if today.get("train") or len(keys) != len(stored.get("train", ())):
        return stored
    relabelled = {label: sets for label, sets in stored.items() if label != "train"}
    for key, stamps in zip(keys, stored.get("train", ()), strict=True):
        relabelled.setdefault(key, []).append(stamps)
    return relabelled


def complete_config(stored: Tree, current: Tree) -> Tree:
    """Return a copy of a stored config that can be compared with one that was composed today.

    What an older format left out is taken from `current`, so that it counts as unchanged.
    """
    stored = map_text(stored, str)
    _accept_unhashed_values(stored, current)
    _, stored = spelled_alike([current, stored])
    return _complete_format_1(stored, current)


def complete_configs(configs: Sequence[Tree]) -> list[Tree]:
    """Return the configs of several runs, with what format 1 left out taken from a newer one."""
    newer = next((x for x in configs if x and not has(x, f"{META}.{_PARTIAL}")), {})
    return [_complete_format_1(config, newer) for config in configs]


def _update_targets(node: Any) -> None:
    """Point each released `_target_`, at any depth, to where its class is today."""
    if isinstance(node, dict):
        option = _RELEASED_TARGETS.get(str(node.get("_target_")))
        if option and (CONF / f"{option}.yaml").is_file():  # a domain may have been deleted
            _, node["_target_"] = next(targets_in(option_defaults(*option.split("/"))))
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            _update_targets(item)


def _convert_arguments(config: Tree) -> None:
    """Keep giving the user's classes plain lists and dicts, as format 1 did."""
    for _, group, node in components(config):
        has_containers = any(isinstance(value, list | dict) for value in node.values())
        if has_containers and group != "optimizer" and not built_in_option(group, node):
            node.setdefault("_convert_", "all")


def _upgrade_format_1(config: Tree, overrides: Sequence[str]) -> None:
    config[META][_PARTIAL] = True
    _convert_arguments(config)
    dataset = built_in_option("dataset", config["dataset"])
    config["dataset"] |= deepcopy(_IMPLIED_IN_FORMAT_1.get(dataset, {}))
    for override in overrides:
        key, _, name = override.lstrip("+").partition("=")
        if name and "." not in key and (key in COMPONENTS or key not in config):
            config[META].setdefault("options", {}).setdefault(key, name)


def _upgrade_format_2(config: Tree) -> None:
    if select(config, "head.backend") == "c" and built_in_option("head", config["head"]):
        config["head"]["backend"] = "auto"  # the backend in C is gone
    task, dataset = (built_in_option(group, config.get(group)) for group in ("task", "dataset"))
    is_longer_now = task == "classification" and dataset in ("glyphs", "synthetic")
    if is_longer_now and select(config, "trainer.duration") == "auto":
        config["trainer"]["duration"] = "600steps"


def _old_defaults_of(trials: list[Tree], typed: list[str], axes: list[str]) -> list[str]:
    """Return the overrides that give a search's new trials the defaults that its old ones had."""
    if not trials or any(key_of(axis) in GROUPS for axis in axes):
        return []  # each option has its own defaults, so the search is refused if they changed
    overrides = []
    for key, old_defaults in _OLD_DEFAULTS.items():
        value = select(trials[0], key)
        is_shared = all(select(trial, key) == value for trial in trials)
        if is_shared and value in old_defaults and key not in map(key_of, typed):
            overrides.append(f"{key}={show(value)}")
    for key, _, node in components(trials[0]):
        if node.get("_convert_") == "all":
            overrides.append(f"++{key}._convert_=all")
    return overrides


def _without_sampled_checksums(stamps: "Stamps") -> "Stamps":
    """Forget the checksums of a large set of files, which format 2 took of samples only."""
    from trainers.data.file_sets import CHECKSUM, SIZE, UNKNOWN  # imports NumPy

    is_small = len(stamps.table) <= 5000 and stamps.table[:, SIZE].sum() <= 128 * 2**20
    if stamps.files.parsed or is_small:
        return stamps
    table = stamps.table.copy()
    table[:, CHECKSUM] = UNKNOWN
    return replace(stamps, table=table)


def _complete_format_1(stored: Tree, current: Tree) -> Tree:
    """Take from `current` what format 1 left out, or wrote out in place of an interpolation."""
    if not has(stored, f"{META}.{_PARTIAL}"):
        return stored
    stored = map_text(stored, str)
    stored |= {name: x for name, x in current.items() if name not in (META, *members_of(Config))}
    for key, value in leaves(current):
        if re.search(r"\$\{(output_dir|oc\.env:)", str(value)) and has(stored, key):
            assign(stored, key, value)
    for key, _, node in components(stored):
        node.pop("_convert_", None)
        if has(current, f"{key}._convert_"):
            node["_convert_"] = select(current, f"{key}._convert_")
    stored[META]["hidden"] = dict(hidden_in(current))
    return stored


def _accept_unhashed_values(stored: Tree, current: Tree) -> None:
    """Count a value that format 2 masked as unchanged, if what is left of it fits today's.

    That format took values for secrets by their names and lengths, and kept no hash of them.
    """
    rests = select(stored, f"{META}.masked", {})
    for key, value in list(leaves(stored)):
        is_old_secret = key in rests or _REFERS_TO_SECRET.search(str(value))
        if not is_old_secret or key in hidden_in(stored) or not has(current, key):
            continue
        was_typed = PREFIX in str(value)
        if not (was_typed or key in hidden_in(current)):
            continue
        rest = rests.get(key) or (_VARIABLE.sub(MASK, str(value)) if was_typed else MASK)
        with suppress(OmegaConfBaseException):
            today = OmegaConf.create(current | {"output_dir": escape("${output_dir}")})
            pattern = ".*".join(map(re.escape, rest.split(MASK)))
            if re.fullmatch(pattern, str(OmegaConf.select(today, key)), re.DOTALL):
                copy_setting(key, current, stored)
