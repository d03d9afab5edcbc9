"""Works out a run's length in steps, from its config, its data and what its task counts."""

from contextlib import suppress
from dataclasses import replace

from launcher.config.built_in import built_in_option, schema_of
from launcher.config.tree import Tree, leaves
from launcher.errors import ConfigError
from trainers.data.loader import Loader
from trainers.data.protocols import check_data_set, length_of
from trainers.data.streams import StreamState
from trainers.duration import Duration, Timeline, check_batch
from trainers.errors import InputError
from trainers.schema import components
from trainers.task import Task

#: The tokens of a step are counted as a mean over this many steps.
_COUNTED_STEPS = 32


def build_timeline(config: Tree, task: Task, loader: Loader, earlier: Timeline | None) -> Timeline:
    """Return the run's length in steps. A run that continues keeps its `earlier` one."""
    check_data_set(task.train_data)
    step_tokens = earlier.step_tokens if earlier else 0
    if not step_tokens and (key := _key_in_tokens(config)):
        step_tokens = _count_tokens(key, task, loader)
    duration, samples = config["trainer"]["duration"], length_of(task.train_data)
    if duration == "auto":
        duration = _auto_duration(config, samples, loader.global_batch)
    own = Timeline.of(duration, samples, loader.global_batch, step_tokens)
    return replace(earlier, step_tokens=step_tokens) if earlier else own


def _auto_duration(config: Tree, samples: int | None, global_batch: int) -> str:
    """Return what `trainer.duration=auto` stands for."""
    dataset = schema_of(config, "dataset", components.Dataset)
    if issubclass(dataset, components.Files):
        return dataset.auto_duration
    if built_in_option("dataset", config["dataset"]):
        task = schema_of(config, "task", components.Task)
        return task.generated_duration or dataset.auto_duration
    if samples is None:
        raise ConfigError(
            "trainer.duration: the stream has no __len__, so give the run's length, as in "
            "trainer.duration=10000steps, 1e6samples or 2e9tokens."
        )
    covers_data = Duration.parse(dataset.auto_duration).amount >= samples // global_batch
    return dataset.auto_duration if covers_data else "1epochs"


def _key_in_tokens(config: Tree) -> str | None:
    """Return a key whose value is a number of tokens, if there is one."""
    timed = {name: config[name] for name in ("trainer", "eval", "log", "checkpoint", "scheduler")}
    for key, value in leaves(timed):
        for each in value if isinstance(value, list) else [value]:
            with suppress(InputError):
                if Duration.parse(each).unit == "tokens":
                    return key
    return None


def _count_tokens(key: str, task: Task, loader: Loader) -> int:
    """Return how many tokens the task counts in a step, as a mean over the first ones."""
    check_batch(length_of(task.train_data), loader.global_batch)
    # This reads in a worker, since reading may change a data set, and a resume doesn't count again.
    apart = replace(loader, workers=max(1, loader.workers), stream=StreamState(), unread={})
    steps = apart.steps(task.train_data, 0, _COUNTED_STEPS)
    (total,) = loader.world.sum([sum(task.count(batch) for step in steps for batch in step)])
    if total in (0, _COUNTED_STEPS * loader.global_batch):
        raise ConfigError(
            f"{key}: {type(task).__name__} counts samples, not tokens. Give this in samples, or "
            "let the task's count method return the number of tokens in a batch."
        )
    return max(1, round(total / _COUNTED_STEPS))
