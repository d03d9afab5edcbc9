"""Reads Hydra's sweep syntax, and composes and checks every job of a sweep before any starts."""

import itertools
import math
import multiprocessing
import os
import re
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from hydra.core.override_parser.types import Glob
from hydra.types import RunMode

from launcher import secrets
from launcher.config.choices import RECIPES
from launcher.config.compose import Composer
from launcher.config.freeze import (
    Draft,
    Resolver,
    absolute,
    hydra_config_of,
    is_customized,
    plain_path,
)
from launcher.config.overrides import Override, key_of, parse_with_hydra, split_items
from launcher.config.schema import SETTINGS
from launcher.config.schema.root import why_not_local
from launcher.config.tree import Tree, leaves, select, to_tree, without_meta
from launcher.config.validate import SchemaCheck
from launcher.errors import ConfigError
from launcher.runs.provenance import cores
from trainers.errors import suggest
from trainers.system.signals import die_with_parent

MAX_JOBS = 10_000
_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float|str|bool)\(.*\)")
#: Below this many calls to Hydra, starting processes costs more than it saves.
_MANY_COMPOSITIONS = 8

#: One job's values, by the name of their axis.
_Values = dict[str, object]
#: Returns the names of a config group's options.
_Options = Callable[[str], list[str]]

# `_start_worker` sets these in each process that composes jobs.
_worker_matrix: "Matrix"
_secrets_at_start: int


@dataclass(frozen=True)
class SearchRange:
    """An interval of numbers for a search to draw from."""

    low: float
    high: float
    log: bool
    is_integer: bool


@dataclass(frozen=True)
class Axis:
    """One override of a sweep's command, with the values that it stands for."""

    override: Override
    values: Sequence[str] | SearchRange
    swept: bool = True
    #: How many earlier axes have the same key.
    repeat: int = 0

    @property
    def key(self) -> str:
        return self.override.key

    @property
    def name(self) -> str:
        """The key, with a number if an earlier axis has the same key."""
        return f"{self.key} ({self.repeat + 1})" if self.repeat else self.key

    @property
    def has_dicts(self) -> bool:
        return any(str(value).startswith("{") for value in self.choices_or_ends)

    @property
    def choices_or_ends(self) -> Sequence[object]:
        """The values, or the two ends of a range."""
        if isinstance(self.values, SearchRange):
            return [self.values.low, self.values.high]
        return self.values

    def at(self, value: object) -> str:
        """Return the override that sets one of the values."""
        return str(replace(self.override, text=str(value)) if self.swept else self.override)


def read_axes(arguments: Sequence[str], options: _Options, has_our_keys: bool = True) -> list[Axis]:
    """Return an axis for each argument. Without `has_our_keys`, no key's name means anything.

    As in a single job, the last override with the same key and prefix wins, but dicts merge.
    """
    axes: list[Axis] = []
    problems = []
    for argument in arguments:
        try:
            axis = _parse_axis(Override.parse(argument), options, has_our_keys)
            if axis.swept and _is_shared(axis.key, has_our_keys):
                raise ConfigError(
                    f"{argument}: the whole sweep shares this. Quote it if it is one value."
                )
        except ConfigError as error:
            problems += error.problems
            continue
        same_key = [other for other in axes if other.key == axis.key]
        earlier = [other for other in same_key if other.override.prefix == axis.override.prefix]
        if earlier and not (earlier[-1].has_dicts and axis.has_dicts):
            axes[axes.index(earlier[-1])] = replace(axis, repeat=earlier[-1].repeat)
        else:
            axes.append(replace(axis, repeat=len(same_key)))
    if problems:
        raise ConfigError(*problems)
    return axes


def too_many_jobs(count: float) -> ConfigError:
    return ConfigError(
        f"This sweep has {count:,.0f} jobs, and the limit is {MAX_JOBS:,}. "
        "Use fewer values, or search with sweep.trials=N and interval(…)."
    )


def _is_shared(key: str, has_our_keys: bool) -> bool:
    if key.startswith(("hydra.", "hydra/")):
        return True
    return has_our_keys and (
        key in ("output_dir", "remote_dir", "expect") or key.startswith("sweep.")
    )


def _parse_axis(override: Override, options: _Options, has_our_keys: bool) -> Axis:
    text = override.text or ""
    # Split here, so that each value keeps its spelling and needs no quotes.
    items = split_items(text)
    if len(items) > 1:
        return _swept_axis(override, items)
    if not _FUNCTION.fullmatch(text):
        return Axis(override, [text], swept=False)
    parsed = parse_with_hydra(f"key={text}")
    if parsed is None:
        raise ConfigError(f"{override}: Hydra can't read this. Quote it if it is plain text.")
    sweep: Any = parsed.value()
    if not parsed.is_sweep_override():
        return Axis(override, [text], swept=False)
    if isinstance(sweep, Glob):
        return _swept_axis(override, sweep.filter(options(override.key.partition("@")[0])))
    if parsed.is_interval_sweep():
        known = SETTINGS.get(override.key) if has_our_keys else None
        takes_integer = known is not None and known.type.is_integer
        is_integer = isinstance(sweep.start, int) or takes_integer
        span = SearchRange(sweep.start, sweep.end, "log" in sweep.tags, is_integer)
        if not 0 < span.high - span.low < math.inf or (span.log and span.low <= 0):
            raise ConfigError(f"{override}: an interval must rise, and be above 0 to be log.")
        return _swept_axis(override, span)
    if parsed.is_range_sweep():
        count = (sweep.stop - sweep.start) / sweep.step if sweep.step else math.inf
        if not count <= MAX_JOBS:
            raise too_many_jobs(count)
    return _swept_axis(override, list(parsed.sweep_string_iterator()))


def _swept_axis(override: Override, values: Sequence[str] | SearchRange) -> Axis:
    if not values:
        raise ConfigError(f"{override}: this gives no values.")
    if override.key.startswith("hydra.sweeper.params."):
        return Axis(override, [override.text or ""], swept=False)
    return Axis(override, values)


class SharedSettings:
    """The settings that a whole sweep shares, which are read before its jobs are composed.

    `fixed` are the overrides that all jobs have, and `first` are the first job's others.
    """

    def __init__(self, composer: Composer, fixed: Sequence[str], first: Sequence[str] = ()) -> None:
        recipes = [text for text in first if key_of(text) in RECIPES]
        try:
            draft = _draft(composer, [*fixed, *recipes])
        except ConfigError:  # a fixed choice may need a swept one
            draft = _draft(composer, [*fixed, *first])
        self._typed = {override.key for override in draft.overrides}
        self._mistakes = [text for text in draft.problems if text.startswith("sweep.")]
        self._raw, self.config = to_tree(draft.config), draft.config
        self.config.hydra.runtime.cwd = os.getcwd()

    @property
    def is_multirun(self) -> bool:
        is_search = bool(select(self._raw, "sweep.trials"))
        return is_search or self._raw["hydra"]["mode"] is RunMode.MULTIRUN

    @property
    def uses_plugins(self) -> bool:
        chosen = self._raw["hydra"]["runtime"]["choices"]
        return any(chosen[f"hydra/{kind}"] != "basic" for kind in ("sweeper", "launcher"))

    def params(self) -> list[str]:
        """Return the overrides in `hydra.sweeper.params`."""
        params = self._value("hydra.sweeper.params") or {}
        return [f"{key}={'null' if value is None else value}" for key, value in leaves(params)]

    def sweep(self) -> Tree:
        """Return the `sweep` section, checked."""
        section = {"sweep": self._value("sweep")}
        if problems := [*self._mistakes, *SchemaCheck(section).problems.values()]:
            raise ConfigError(*problems)
        return section["sweep"]

    def folder(self) -> str | None:
        """Return the sweep's folder, if the user has named one."""
        keys = [f"hydra.{key}" for key in ("sweep.dir", "run.dir") if is_customized(self._raw, key)]
        refers_to_job = "${hydra" in str(self._raw["output_dir"])
        # output_dir wins over hydra.run.dir, but over hydra.sweep.dir only if it was typed.
        wins = "output_dir" in self._typed or "hydra.sweep.dir" not in keys
        if wins and self._raw["output_dir"] is not None and not refers_to_job:
            keys.insert(0, "output_dir")
        if not keys:
            return None
        folder = plain_path(self._value(keys[0]))
        if problems := list(why_not_local(keys[0], folder)):
            raise ConfigError(*problems)
        return absolute(folder)

    def _value(self, key: str) -> Any:
        resolver = Resolver(self.config)
        with hydra_config_of(self.config):
            value = resolver.resolve(select(self._raw, key), tuple(key.split(".")))
        if problems := resolver.problems | resolver.waiting:
            raise ConfigError(*problems.values())
        return value


def _draft(composer: Composer, overrides: Sequence[str]) -> Draft:
    with suppress(ConfigError):  # tried first, since the jobs can reuse this composition
        return composer.draft(overrides)
    return composer.draft(overrides, skip_missing=True)


def asks_for_sweep(composer: Composer, overrides: Sequence[str]) -> bool:
    """Return whether the config asks for a sweep without -m, as by setting `sweep.trials`."""
    others = [text for text in overrides if key_of(text) != "sweep.trials"]
    with suppress(ConfigError):  # composing reports it, together with every other problem
        return SharedSettings(composer, others).is_multirun
    return False


@dataclass
class Point:
    """One combination of values, and its config or what is wrong with it."""

    swept: list[str]
    overrides: list[str]
    config: Tree = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    #: The overridden keys that this job's options lack, with the message for each.
    absent: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return " ".join(self.swept) or "job"


class Matrix(ABC):
    """The jobs that a sweep's command stands for. A subclass composes one kind of job."""

    def __init__(self, axes: list[Axis], notes: dict[str, None]) -> None:
        self.axes = axes
        self.swept = [axis for axis in axes if axis.swept]
        #: The notes for the user about the jobs composed so far, as an ordered set.
        self.notes = notes

    @abstractmethod
    def settings(self) -> Tree:
        """Return the `sweep` section, checked."""

    @abstractmethod
    def _compose(self, point: Point, number: int) -> None:
        """Give the point its config from its overrides, or raise a `ConfigError`."""

    def points(self) -> list[Point]:
        """Return the jobs to check before starting: all of a grid, or the extremes of a search."""
        settings = self.settings()
        if not settings["trials"]:
            return self._grid(settings["paired"])
        if settings["paired"]:
            raise ConfigError("sweep.paired: a search draws each key on its own. Leave this out.")
        if not self.swept:
            raise ConfigError("sweep.trials: give a key several values, or an interval(…).")
        if settings["trials"] > MAX_JOBS:
            raise too_many_jobs(settings["trials"])
        return self._extremes()

    def _grid(self, paired: Sequence[str]) -> list[Point]:
        for axis in self.swept:
            if isinstance(axis.values, SearchRange):
                raise ConfigError(
                    f"{axis.override}: an interval needs a search. Add sweep.trials=N."
                )
        groups = self._paired_axes(paired)
        count = math.prod(len(group[0].choices_or_ends) for group in groups)
        if count > MAX_JOBS:
            raise too_many_jobs(count)
        steps = [
            [
                {axis.name: axis.choices_or_ends[i] for axis in group}
                for i in range(len(group[0].choices_or_ends))
            ]
            for group in groups
        ]
        combinations = (
            {k: v for step in row for k, v in step.items()} for row in itertools.product(*steps)
        )
        return self._distinct(self._report_absent_keys(self._compose_all(list(combinations))))

    def _extremes(self) -> list[Point]:
        """Return a job for each choice and for each end of an interval."""
        first = {axis.name: axis.choices_or_ends[0] for axis in self.swept}
        others = [
            first | {axis.name: value} for axis in self.swept for value in axis.choices_or_ends[1:]
        ]
        return self._report_absent_keys(self._compose_all([first, *others]))

    def point(self, values: _Values, number: int) -> Point:
        """Compose the job with these values, which are by the name of their axis."""
        overrides = [axis.at(values.get(axis.name)) for axis in self.axes]
        point = Point([], overrides)
        try:
            self._compose(point, number)
        except ConfigError as error:
            point.problems = error.problems
        swept = (axis for axis in self.swept if axis.key not in point.absent)
        point.swept = [secrets.redact_override(axis.at(values[axis.name])) for axis in swept]
        point.overrides = [a.at(values.get(a.name)) for a in self.axes if a.key not in point.absent]
        return point

    def _compose_all(self, combinations: list[_Values]) -> list[Point]:
        return [self.point(values, number) for number, values in enumerate(combinations)]

    def _paired_axes(self, paired: Sequence[str]) -> list[list[Axis]]:
        keys = [axis.key for axis in self.swept]
        for key in paired:
            if key not in keys:
                raise ConfigError(f"sweep.paired: {key} is not swept. {suggest(key, keys)}")
        together = [axis for axis in self.swept if axis.key in paired]
        if len({len(axis.choices_or_ends) for axis in together}) > 1:
            counts = ", ".join(f"{axis.key} has {len(axis.choices_or_ends)}" for axis in together)
            raise ConfigError(f"sweep.paired: the lists must be equally long, but {counts}.")
        alone = [[axis] for axis in self.swept if axis.key not in paired]
        return [together, *alone] if together else alone

    def _report_absent_keys(self, points: list[Point]) -> list[Point]:
        """Note each key that only some jobs have. A key that all jobs lack is a problem of each."""
        for key in dict.fromkeys(key for point in points for key in point.absent):
            if any(key not in point.absent for point in points):
                note = f"{key} exists under only some options, and applies to those."
                self.notes[note] = None
            else:
                for point in points:
                    point.problems.append(point.absent[key])
        return points

    def _distinct(self, points: list[Point]) -> list[Point]:
        unique: dict[str, Point] = {}
        for point in points:
            key = point.label if point.problems else repr(without_meta(point.config))
            unique.setdefault(key, point)
        return list(unique.values())


class TrainingMatrix(Matrix):
    """The jobs of `launcher -m`, which train a task."""

    def __init__(self, composer: Composer, arguments: Sequence[str]) -> None:
        self._composer, options = composer, composer.search_path.options
        typed = read_axes(arguments, options)
        params = SharedSettings(composer, *_fixed_and_first(typed)).params()
        super().__init__(read_axes([*params, *arguments], options), composer.notes)
        self.shared = SharedSettings(composer, *_fixed_and_first(self.axes))

    def settings(self) -> Tree:
        return self.shared.sweep()

    def _compose(self, point: Point, number: int) -> None:
        draft = self._composer.draft(point.overrides)
        if self.swept:
            point.absent, draft.unknown = draft.unknown, {}
        point.notes = draft.notes
        point.config = self._composer.finish(draft, complete=True, job_number=number)

    def _compose_all(self, combinations: list[_Values]) -> list[Point]:
        """Compose the jobs in batches with the same options, which share one call to Hydra."""
        groups = [axis.name for axis in self.swept if self._composer.is_choice(axis.override)]
        batches: dict[str, list[tuple[_Values, int]]] = {}
        for number, values in enumerate(combinations):
            batches.setdefault(repr([values[name] for name in groups]), []).append((values, number))
        if len(batches) < _MANY_COMPOSITIONS or cores() == 1:
            composed = [[self.point(*job) for job in batch] for batch in batches.values()]
        else:
            fork, workers = multiprocessing.get_context("fork"), min(cores(), len(batches) // 4)
            with ProcessPoolExecutor(workers, fork, _start_worker, (self,)) as pool:
                done = pool.map(_compose_in_worker, batches.values())
                composed = [
                    points or [self.point(*job) for job in batch]
                    for points, batch in zip(done, batches.values(), strict=True)
                ]
        numbers = (number for batch in batches.values() for _, number in batch)
        points = dict(zip(numbers, itertools.chain(*composed), strict=True))
        self.notes |= {note: None for point in points.values() for note in point.notes}
        return [points[number] for number in range(len(points))]


def _start_worker(matrix: Matrix) -> None:
    global _worker_matrix, _secrets_at_start
    _worker_matrix, _secrets_at_start = matrix, len(secrets.known)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    die_with_parent()


def _compose_in_worker(batch: list[tuple[_Values, int]]) -> list[Point]:
    """Compose a batch, or return nothing if a file has held a secret.

    The main process then composes the batch itself, since its environment must get the secret.
    """
    points = [_worker_matrix.point(*job) for job in batch]
    return points if len(secrets.known) == _secrets_at_start else []


def _fixed_and_first(axes: Sequence[Axis]) -> tuple[list[str], list[str]]:
    fixed = [axis.at("") for axis in axes if not axis.swept]
    return fixed, [axis.at(axis.choices_or_ends[0]) for axis in axes if axis.swept]


def refuse_problems(points: Sequence[Point]) -> None:
    """Raise each problem once, and name a job that has it unless all do."""
    jobs: dict[str, list[Point]] = {}
    for point in points:
        for problem in point.problems:
            jobs.setdefault(problem, []).append(point)
    messages = []
    for problem, having in jobs.items():
        if len(having) < len(points):
            problem += f" ({len(having)} job(s), such as {having[0].label})"
        messages.append(problem)
    if messages:
        raise ConfigError(*messages)
