"""What a command is asked to do with a trained model, and which keys have an effect on that."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.config.built_in import schema_of
from launcher.config.keys import is_users_own
from launcher.config.schema import GROUPS, SETTINGS
from launcher.config.schema.evaluation import TASK_EVALS, VALIDATION_KEYS
from launcher.config.tree import Tree, has
from launcher.errors import ConfigError
from trainers.export.metadata import is_onnx
from trainers.schema.base import INFERENCE_COMMANDS, members_of
from trainers.schema.components import Task, TaskEval

#: The groups that make up a trained model.
MODEL_GROUPS = ("task", "dataset", "model")
#: The settings that act on a PyTorch module, and so not on an ONNX file.
_TORCH_ONLY = (
    "amp",
    "model",
    "weights_skip",
    "trainer.compile",
    "trainer.channels_last",
    "trainer.tf32",
)


@dataclass(frozen=True)
class Request:
    """The arguments of a command that uses a trained model."""

    command: str  # eval, predict, export, audit or load_model
    checkpoint: Path | None = None  # in place of the run's own weights
    file: Path | None = None  # weights or ONNX, in place of a run
    given: frozenset[str] = frozenset()  # the keys that the user has overridden
    split: str = "val"
    input: Path = Path()
    out: Path = Path()
    out_is_folder: bool = False

    @property
    def exports_centers(self) -> bool:
        return self.command == "export" and self.out.suffix.lower() == ".npz"


def task_eval_of(config: Tree) -> type[TaskEval]:
    """Return the declaration of the keys that the config's task adds to `eval`."""
    for schema in TASK_EVALS:
        if any(has(config, f"eval.{name}") for name in members_of(schema)):
            return schema
    return TaskEval


def is_within(key: str, sections: Collection[str]) -> bool:
    """Return whether the key is one of these, or lies inside one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def accepted_keys(command: str) -> list[str]:
    """Return the declared keys that the command may accept for a run."""
    if command == "load_model":
        return ["code"]
    if command == "audit":
        paths = {key for key, setting in SETTINGS.items() if setting.resume == "data"}
        training_paths = paths - {*VALIDATION_KEYS, "dataset.test_path"}
        keys = [*accepted_keys("predict"), *training_paths]
        return sorted(key for key in keys if not key.startswith("eval."))
    # A key that one command accepts is also accepted by the later ones in this list.
    commands = INFERENCE_COMMANDS[: INFERENCE_COMMANDS.index(command) + 1]
    keys = [key for key, setting in SETTINGS.items() if setting.inference in commands]
    return sorted([*keys, *VALIDATION_KEYS] if command == "export" else [*keys, "amp"])


def has_effect(key: str, request: Request, config: Tree) -> bool:
    """Return whether overriding the key changes what the command does with a run."""
    if key.startswith(("task.", "dataset.", "model.")) and is_users_own(config, key):
        return True
    if key == "data":
        return request.command == "eval" and not request.file
    if key == "debug":
        return request.command != "load_model"
    if request.command == "export" and key in VALIDATION_KEYS:
        return task_eval_of(config).exported_score is not None
    of_other_split = ("dataset.test_path",) if request.split == "val" else VALIDATION_KEYS
    return key not in of_other_split and key in accepted_keys(request.command)


def has_effect_on_file(key: str, request: Request, config: Tree, is_group: bool) -> bool:
    """Like `has_effect`, for a weights or ONNX file, whose model the overrides describe too."""
    assert request.file is not None
    if is_onnx(request.file) and is_within(key, _TORCH_ONLY):
        return key in [f"model.{name}" for name in schema_of(config, "task", Task).onnx_settings]
    if is_group:
        describes_model = key in (*MODEL_GROUPS, "experiment") or key not in GROUPS
        return describes_model or has_effect(key, request, config)
    if key == "code":  # a file comes with no copy of the user's code
        return False
    if key in (*VALIDATION_KEYS, "dataset.test_path"):
        return has_effect(key, request, config)
    if key == "weights_skip" or is_users_own(config, key):
        return True
    if is_within(key, MODEL_GROUPS):
        settings = [setting for name, setting in SETTINGS.items() if is_within(name, [key])]
        # An unknown key passes here, since composing the config explains it better.
        return not (settings and all(setting.training_only for setting in settings))
    return has_effect(key, request, config)


def refuse_unused(keys: Sequence[str], request: Request) -> None:
    """Raise an error for these keys, which have no effect, if there are any."""
    command = request.command
    named = f"eval --split {request.split}" if command == "eval" else command
    see = "" if command == "load_model" else f" See launcher {command} --help."
    if keys:
        raise ConfigError(*(f"{key}: {named} has no use for this.{see}" for key in keys))
