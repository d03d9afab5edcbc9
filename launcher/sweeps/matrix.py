"""Every job of a sweep, composed and checked before any starts."""

import itertools
import math
import multiprocessing
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from launcher import secrets
from launcher.config.compose import Composer
from launcher.config.tree import Tree, without_meta
from launcher.errors import ConfigError
from launcher.runs.migrate import continue_as
from launcher.runs.provenance import cores
from launcher.sweeps.axes import MAX_JOBS, Axis, Span, read_axes, too_many
from launcher.sweeps.shared import SharedSettings
from trainers.errors import suggest
from trainers.lifetime import die_with_parent

_Values = dict[str, object]
# Below this many calls to Hydra, starting processes costs more than it saves.
_MANY_COMPOSITIONS = 8


@dataclass
class Point:
    """One combination of values, and its config or what is wrong with it."""

    swept: list[str]
    overrides: list[str]
    config: Tree = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return " ".join(self.swept) or "job"


class Matrix:
    def __init__(self, composer: Composer, arguments: Sequence[str]) -> None:
        self._composer = composer
        typed = read_axes(arguments, composer.search_path)
        params = SharedSettings(composer, *_fixed_and_first(typed)).params()
        self.axes = read_axes([*params, *arguments], composer.search_path)
        self.swept = [axis for axis in self.axes if axis.swept]
        #: The config of a job that the sweep's folder holds already.
        self.earlier: Tree = {}
        self.shared = SharedSettings(composer, *_fixed_and_first(self.axes))

    def points(self) -> list[Point]:
        """What to check before starting: a grid's jobs, or the extremes of a search."""
        settings = self.shared.sweep()
        if not settings["trials"]:
            return self._grid(settings["paired"])
        if settings["paired"]:
            raise ConfigError("sweep.paired: a search draws each key on its own. Leave this out.")
        if not self.swept:
            raise ConfigError("sweep.trials: give a key several values, or an interval(…).")
        if settings["trials"] > MAX_JOBS:
            raise too_many(settings["trials"])
        return self._extremes()

    def _grid(self, paired: Sequence[str]) -> list[Point]:
        for axis in self.swept:
            if isinstance(axis.values, Span):
                raise ConfigError(
                    f"{axis.override}: an interval needs a search. Add sweep.trials=N."
                )
        groups = self._groups(paired)
        if (count := math.prod(len(group[0].probes) for group in groups)) > MAX_JOBS:
            raise too_many(count)
        steps = [
            [{axis.name: axis.probes[i] for axis in group} for i in range(len(group[0].probes))]
            for group in groups
        ]
        combinations = (
            {k: v for step in row for k, v in step.items()} for row in itertools.product(*steps)
        )
        return self._distinct(self._settle(self._compose_all(list(combinations))))

    def _extremes(self) -> list[Point]:
        """For a search: each choice and each end of an interval, once."""
        first = {axis.name: axis.probes[0] for axis in self.swept}
        others = [first | {axis.name: value} for axis in self.swept for value in axis.probes[1:]]
        return self._settle(self._compose_all([first, *others]))

    def point(self, values: _Values, number: int) -> Point:
        overrides = [axis.at(values.get(axis.name)) for axis in self.axes]
        point = Point([], overrides)
        try:
            draft = self._composer.draft(overrides)
            if self.swept:
                point.absent, draft.unknown = draft.unknown, {}
            point.notes = draft.notes
            point.config = self._composer.finish(draft, complete=True, job_number=number)
            continue_as(self.earlier, point.config, overrides)
        except ConfigError as error:
            point.problems = error.problems
        swept = (axis for axis in self.swept if axis.key not in point.absent)
        point.swept = [secrets.redact_override(axis.at(values[axis.name])) for axis in swept]
        point.overrides = [a.at(values.get(a.name)) for a in self.axes if a.key not in point.absent]
        return point

    def _compose_all(self, combinations: list[_Values]) -> list[Point]:
        """Jobs with the same options share one call to Hydra, so they are composed together."""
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
        self._composer.notes |= {note: None for point in points.values() for note in point.notes}
        return [points[number] for number in range(len(points))]

    def _groups(self, paired: Sequence[str]) -> list[list[Axis]]:
        keys = [axis.key for axis in self.swept]
        for key in paired:
            if key not in keys:
                raise ConfigError(f"sweep.paired: {key} is not swept. {suggest(key, keys)}")
        together = [axis for axis in self.swept if axis.key in paired]
        if len({len(axis.probes) for axis in together}) > 1:
            counts = ", ".join(f"{axis.key} has {len(axis.probes)}" for axis in together)
            raise ConfigError(f"sweep.paired: the lists must be equally long, but {counts}.")
        alone = [[axis] for axis in self.swept if axis.key not in paired]
        return [together, *alone] if together else alone

    def _settle(self, points: list[Point]) -> list[Point]:
        """A key that some jobs lack applies to the others. One that all lack is a mistake."""
        for key in dict.fromkeys(key for point in points for key in point.absent):
            having = sum(key not in point.absent for point in points)
            if having:
                note = f"{key} exists under only some options, and applies to those."
                self._composer.notes[note] = None
            for point in points if not having else []:
                point.problems.append(point.absent[key])
        return points

    def _distinct(self, points: list[Point]) -> list[Point]:
        unique: dict[str, Point] = {}
        for point in points:
            key = point.label if point.problems else repr(without_meta(point.config))
            unique.setdefault(key, point)
        return list(unique.values())


_worker_matrix: Matrix
_secrets_at_start: int


def _start_worker(matrix: Matrix) -> None:
    global _worker_matrix, _secrets_at_start
    _worker_matrix, _secrets_at_start = matrix, len(secrets.known)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    die_with_parent()


def _compose_in_worker(batch: list[tuple[_Values, int]]) -> list[Point]:
    """Nothing, once a file has held a secret: that must go into the main process's environment."""
    points = [_worker_matrix.point(*job) for job in batch]
    return points if len(secrets.known) == _secrets_at_start else []


def _fixed_and_first(axes: Sequence[Axis]) -> tuple[list[str], list[str]]:
    fixed = [axis.at("") for axis in axes if not axis.swept]
    return fixed, [axis.at(axis.probes[0]) for axis in axes if axis.swept]


def refuse_problems(points: Sequence[Point]) -> None:
    """Each problem once, with the first job that has it unless all do."""
    jobs: dict[str, list[Point]] = {}
    for point in points:
        for problem in point.problems:
            jobs.setdefault(problem, []).append(point)
    if jobs:
        raise ConfigError(
            *(
                problem
                if len(having) == len(points)
                else f"{problem} ({len(having)} job(s), such as {having[0].label})"
                for problem, having in jobs.items()
            )
        )
