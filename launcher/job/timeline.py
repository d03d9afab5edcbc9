"""Works out a run's length in steps, from its config, its data and what its task counts."""

from contextlib import suppress
from dataclasses import replace

from launcher.config.built_in import built_in_option
from launcher.config.schema import OPTIONS
from launcher.config.tree import Tree, leaves
from launcher.errors import ConfigError
from trainers.data.loader import Loader
from trainers.data.protocols import check_data_set, length_of
from trainers.data.streams import StreamState
from trainers.duration import Duration, Timeline, check_batch
from trainers.errors import InputError
from trainers.schema.components import Dataset
from trainers.task import Task

_SAMPLED = 32  # steps, to tell how many tokens one has


def build_timeline(config: Tree, task: Task, loader: Loader, earlier: Timeline | None) -> Timeline:
    check_data_set(task.train_data)
    step_tokens = earlier.step_tokens if earlier else 0
    if not step_tokens and (key := _length_in_tokens(config)):
        step_tokens = _count_tokens(key, task, loader)
    duration, samples = config["trainer"]["duration"], length_of(task.train_data)
    if duration == "auto":
        duration = _auto_duration(config["dataset"], samples, loader.global_batch)
    own = Timeline.of(duration, samples, loader.global_batch, step_tokens)
    return replace(earlier, step_tokens=step_tokens) if earlier else own


def _auto_duration(dataset: Tree, samples: int | None, global_batch: int) -> str:
    schema = OPTIONS["dataset"].get(built_in_option("dataset", dataset) or "")
    if schema and issubclass(schema, Dataset):
        return schema.auto_duration
    if samples is None:
        raise ConfigError(
            "trainer.duration: the stream has no __len__, so give the run's length, as in "
            "trainer.duration=10000steps, 1e6samples or 2e9tokens."
        )
    covers_data = Duration.parse(Dataset.auto_duration).amount >= samples // global_batch
    return Dataset.auto_duration if covers_data else "1epochs"


def _length_in_tokens(config: Tree) -> str | None:
    timed = {name: config[name] for name in ("trainer", "eval", "log", "checkpoint", "scheduler")}
    for key, value in leaves(timed):
        for each in value if isinstance(value, list) else [value]:
            with suppress(InputError):
                if Duration.parse(each).unit == "tokens":
                    return key
    return None


def _count_tokens(key: str, task: Task, loader: Loader) -> int:
    """What the task counts in a step, as a mean over the first ones."""
    check_batch(length_of(task.train_data), loader.global_batch)
    # In a worker, since reading may change a data set, and a resume doesn't count again.
    apart = replace(loader, workers=max(1, loader.workers), stream=StreamState(), unread={})
    steps = apart.steps(task.train_data, 0, _SAMPLED)
    (total,) = loader.world.sum([sum(task.count(batch) for step in steps for batch in step)])
    if total in (0, _SAMPLED * loader.global_batch):
        raise ConfigError(
            f"{key}: {type(task).__name__} counts samples, not tokens. Give this in samples, or "
            "let the task's count method return the number of tokens in a batch."
        )
    return max(1, round(total / _SAMPLED))
