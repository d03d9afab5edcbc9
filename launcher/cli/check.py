"""`launcher check`: validates each job of a run or a sweep, and writes no run."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from launcher.cli import show
from launcher.config.built_in import built_in_option
from launcher.config.compose import Composer
from launcher.config.targets import targets_in, why_not_found
from launcher.config.tree import Tree, select
from launcher.errors import ConfigError
from launcher.execution.launch import check_process_count, prepare, require_rendezvous
from launcher.execution.process import run_in_process
from launcher.execution.resume_check import check_resume
from launcher.execution.runner import LocalRunner
from launcher.job.job import Job, Outcome
from launcher.results.outcomes import check_junit_path, write_junit
from launcher.sweeps.matrix import Point, TrainingMatrix
from trainers.errors import in_units


def define_check(parser: argparse.ArgumentParser) -> None:
    show.add_flags(parser)
    add = parser.add_argument
    add("--build", action="store_true", help="Also build everything, and take one step.")
    add("--resume", action="store_true", help="Also prove that a few steps resume exactly.")
    parser.set_defaults(handler=_check)


def _check(args: argparse.Namespace) -> int:
    composer = show.source_of(args).composer(args.overrides)
    if show.show_if_asked(args, composer, args.overrides):
        return 0
    try:
        points, parallel = _points(composer, args.overrides)
    except ConfigError as error:
        points, parallel = [Point([], [], problems=error.problems)], 1
    composer.print_notes()
    check_junit_path(args.junit, [point.config for point in points])
    builds = args.build or args.resume
    for point in points:
        if builds and point.config:
            check_process_count(point.config, min(parallel, len(points)))
    verdicts = []
    for point, outcome in _check_each(points, args, parallel):
        _print_verdict(point, outcome, alone=len(points) == 1, built=builds)
        verdicts.append((point.label, outcome))
    codes = [outcome.exit_code for _, outcome in verdicts]
    if len(points) > 1:
        print(f"{codes.count(0)} of {len(codes)} jobs are ok")
    write_junit(args.junit, "launcher check", verdicts)
    return max(codes)


def _points(composer: Composer, overrides: Sequence[str]) -> tuple[list[Point], int]:
    """Return the jobs to check, and how many of them may run at once."""
    matrix = TrainingMatrix(composer, overrides)
    if not matrix.swept:
        config = composer.compose(overrides)
        if not config["sweep"]["trials"]:
            require_rendezvous(config)
            return [Point([], list(overrides), prepare(config, overrides)[0].config)], 1
    return matrix.points(), matrix.settings()["parallel"] or 1


def _check_each(
    points: list[Point], args: argparse.Namespace, parallel: int
) -> Iterator[tuple[Point, Outcome]]:
    building: dict[str, Point] = {}
    runner, why_missing = LocalRunner(parallel), cache(why_not_found)
    for point in points:
        for key, target in targets_in(point.config):
            if why := why_missing(target):
                point.problems.append(f"{key}: can't load {target}: {why}")
        if point.problems:
            yield point, Outcome("invalid", 2, "\n".join(point.problems))
        elif args.resume:
            yield point, check_resume(point.config)
        elif not args.build:
            yield point, Outcome("finished")
        elif len(points) == 1:
            yield point, run_in_process(_dry_run(point, log=None))
        else:
            job = _dry_run(point, log=Path(os.devnull))
            building[job.id] = point
            runner.submit([job])
    while building:
        for job, outcome in runner.poll():
            yield building.pop(job.id), outcome


def _dry_run(point: Point, log: Path | None) -> Job:
    """Return the job as a dry run on one node, since the other nodes aren't here."""
    trainer = point.config["trainer"] | {"nodes": 1}
    return Job(point.config | {"trainer": trainer}, Path(), [], dry_run=True, log=log)


def _print_verdict(point: Point, outcome: Outcome, alone: bool, built: bool) -> None:
    if not outcome.exit_code:
        label = "" if alone else f"      {point.label}"
        print(f"ok{label}{_describe_head(point.config, built)}")
    elif alone:
        problems = point.problems or [outcome.error or outcome.status]
        sys.stderr.write((outcome.traceback or "") + "".join(f"error: {p}\n" for p in problems))
    else:
        cause = (outcome.error or outcome.status).replace("\n", "\n        ")
        print(f"FAILED  {point.label}\n        {cause}")


def _describe_head(config: Tree, built: bool) -> str:
    """Return the end of a verdict's line, which estimates the memory of the head, if any."""
    if "head" not in config:
        return ""
    classes, width = select(config, "dataset.num_classes"), select(config, "model.embedding_size")
    if not (isinstance(classes, int) and isinstance(width, int)):
        return "" if built else "; to see the head's memory, give dataset.num_classes or --build"
    from trainers.partial_fc.planning import HeadPlan, rule_before_building

    option, rule = built_in_option("head", config["head"]), rule_before_building(config)
    device = "cuda" if config["trainer"]["device"] == "cuda" else "cpu"
    plan = HeadPlan(option, config["head"], config["trainer"], rule, classes, width, device)
    size = plan.peak_bytes()
    return f"; head memory: {in_units(size)} per device, for {classes:,} classes" if size else ""
