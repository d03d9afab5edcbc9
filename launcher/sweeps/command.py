"""`launcher -m`, also under Hydra's plugins, and `launcher resume` of a sweep."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from launcher.config.compose import Composer
from launcher.config.overrides import quoted
from launcher.config.schema import GROUPS
from launcher.config.search_path import BUILT_IN_ROOT
from launcher.config.tree import META, Tree, is_program, select
from launcher.errors import ConfigError
from launcher.execution.launch import check_process_count, launch, torchrun_sizes
from launcher.execution.mirror import with_remote_sweep
from launcher.execution.process import run_in_process
from launcher.execution.runner import LocalRunner, Runner
from launcher.extras import require_extra
from launcher.job.hydra_job import HydraCallbacks
from launcher.job.job import Job, Outcome
from launcher.results.outcomes import check_junit_path, print_training_outcome, write_junit
from launcher.results.rows import find_rows
from launcher.runs.code import Code
from launcher.runs.differences import describe, result_changing, settings_hash
from launcher.runs.folder import RunFolder, Unreadable, hashed_keys, new_run_path
from launcher.runs.lock import lock_folder
from launcher.runs.remote import in_subfolder, remote_of
from launcher.runs.remote_copy import default_folder, prepare_sweep
from launcher.secrets import redact_override
from launcher.source import Source
from launcher.sweeps.dispatch import Dispatcher, Grid, Strategy
from launcher.sweeps.folder import SweepFolder
from launcher.sweeps.halving import Halving
from launcher.sweeps.matrix import Matrix, Point, TrainingMatrix, refuse_problems
from trainers.errors import TrainingError


def sweep(source: Source, composer: Composer, overrides: Sequence[str], junit: Path | None) -> int:
    """Run the sweep that the overrides describe, and return the exit code."""
    if torchrun_sizes():
        raise ConfigError("-m: a sweep starts its own ranks. Use trainer.devices, not torchrun.")
    matrix = TrainingMatrix(composer, overrides)
    named = matrix.shared.folder()
    if matrix.shared.config.hydra.runtime.choices["hydra/sweeper"] == "launcher":
        raise ConfigError("hydra/sweeper=launcher: this is for your own programs. Leave it out.")
    if matrix.shared.uses_plugins:
        if matrix.settings()["halving"]:
            raise ConfigError(
                "sweep.halving: another sweeper or launcher can't pause and promote jobs. Leave "
                "this out, or hydra/sweeper and hydra/launcher."
            )
        named = named or str(new_run_path("sweep"))
        return sweep_with_plugins(source, composer, overrides, named, junit)

    if named:
        earlier = SweepFolder(Path(named))
        earlier.load()  # also refuses a folder before it is locked
    points, settings = matrix.points(), matrix.settings()
    refuse_problems(points)
    configs, parallel = [point.config for point in points], settings["parallel"]
    _refuse_what_cannot_run(configs, min(parallel or 1, settings["trials"] or len(configs)))
    check_junit_path(junit, configs, named)
    composer.print_notes()
    if remote := remote_of(configs[0]):
        folder = SweepFolder(Path(named) if named else default_folder(remote))
        prepare_sweep(remote, folder.path)
        folder.load()
    else:
        folder = earlier if named else SweepFolder(new_run_path(configs[0]["name"]))

    def prepare() -> None:
        if settings["trials"]:
            kept = (x for x in overrides if not x.startswith("code=") and x != "data=current")
            typed = [redact_override(text) for text in kept]
            command = {"source": asdict(source), "overrides": typed, "cwd": os.getcwd()}
            folder.command["search"] |= command
        else:
            _refuse_changed_defaults(folder, composer, [axis.key for axis in matrix.axes])

    callbacks = HydraCallbacks(matrix.shared.config)
    callbacks.notify("on_multirun_start", config_name=composer.root)
    exit_code = run_sweep(matrix, points, folder, prepare, junit)
    callbacks.notify("on_multirun_end", config_name=composer.root)
    return exit_code


def run_sweep(
    matrix: Matrix,
    points: Sequence[Point],
    folder: SweepFolder,
    prepare: Callable[[], None],
    junit: Path | None = None,
    imported: Code | None = None,
) -> int:
    """Run a grid or a search of any kind of job, and return the exit code.

    Args:
        matrix: The sweep's jobs.
        points: The matrix's points, which have no problems.
        folder: The sweep's folder, which is loaded if it exists.
        prepare: Called once the folder is locked, and before any job is added. It may refuse the
            folder, and adds to `folder.command` what `launcher resume` needs for this kind of job.
        junit: Where to write the outcomes as JUnit XML.
        imported: The user's modules that the jobs run besides those which their configs name.
    """
    settings, configs = matrix.settings(), [point.config for point in points]
    if any(is_program(job["config"]) != is_program(configs[0]) for job in folder.jobs.values()):
        raise ConfigError(
            f"output_dir: {folder.path} holds another program's sweep. Choose another."
        )
    runner = _runner(configs[0], folder.path, settings["parallel"])
    search = _describe_search(folder, matrix, configs[0]) if settings["trials"] else None
    with lock_folder(folder.path) as lock:
        folder.load()
        if "search" in folder.command and not search:
            raise ConfigError(f"output_dir: {folder.path} holds a search. Choose another folder.")
        folder.choose_code_snapshot(configs, imported)
        folder.command = {"search": search} if search else {}
        prepare()
        strategy: Strategy
        halving = settings.get("halving")
        if search:
            from launcher.sweeps.search import Search

            trials = Search(folder, matrix, configs[0], search["objective"])
            strategy = Halving(halving, search=trials) if halving else trials
        else:
            jobs = folder.register_jobs(points)
            strategy = Halving(halving, jobs) if halving else Grid(jobs)
            folder.command |= {"jobs": [*map(folder.name_of, jobs)]}
            folder.command |= {"parallel": settings["parallel"], "halving": halving}
        dispatcher = Dispatcher(folder, lock, strategy, runner)
        return with_remote_sweep(folder.path, configs[0], lambda: dispatcher.run(junit, configs[0]))


def resume_sweep(
    path: Path, overrides: Sequence[str], config_dirs: Sequence[str], junit: Path | None
) -> int:
    """Continue the sweep in this folder, and return the exit code."""
    folder = SweepFolder(path)
    folder.load()
    if command := folder.command.get("program"):
        if config_dirs or junit:
            raise ConfigError(f"resume: {path} is your program's sweep, and takes only overrides.")
        _repeat_program(command, [*overrides, f"hydra.sweep.dir={quoted(str(path))}"])
    if search := folder.command.get("search"):
        # New trials are still to be composed, so a search repeats its command.
        extra = [os.path.abspath(config_dir) for config_dir in config_dirs]
        if os.path.isdir(search["cwd"]):
            os.chdir(search["cwd"])
        source = Source(**search["source"])
        source = replace(source, config_dirs=[*source.config_dirs, *extra])
        repeated = [*search["overrides"], *overrides, f"output_dir={quoted(str(path))}"]
        return sweep(source, source.composer(repeated), repeated, junit)

    search_path = Source(config_dirs, BUILT_IN_ROOT).composer(overrides).search_path

    def compose(name: str) -> Tree:
        frozen = folder.jobs[name]["config"]
        kept = {"halving": folder.command.get("halving")}
        frozen = frozen | {"sweep": frozen["sweep"] | kept}
        return Composer(search_path, BUILT_IN_ROOT, frozen).compose(overrides, complete=False)

    if remote := remote_of(compose(folder.command["jobs"][0])):
        prepare_sweep(remote, path)  # it may have got further on another machine
        folder.load()
    with lock_folder(path) as lock:
        configs, parallel = {}, folder.command["parallel"]
        hashed = set()
        for name in folder.command["jobs"]:
            with suppress(Unreadable):  # the job has not begun
                hashed |= hashed_keys(RunFolder(path / name).read_record())
        for name in folder.command["jobs"]:
            config = compose(name)
            stored = folder.comparable_config(name, config)
            if changes := result_changing(stored, config, hashed=hashed):
                raise ConfigError(
                    f"Can't continue {path}: these settings would change its results.\n"
                    f"{describe(changes)}\nTo add jobs, run the -m command with this output_dir."
                )
            parallel = config["sweep"]["parallel"] or parallel
            configs[name] = config
        _refuse_what_cannot_run([*configs.values()], min(parallel or 1, len(configs)))
        check_junit_path(junit, configs.values())
        folder.choose_code_snapshot([*configs.values()])
        jobs = [folder.add(name, x, folder.jobs[name]["overrides"]) for name, x in configs.items()]
        halving = config["sweep"]["halving"]
        folder.command |= {"parallel": parallel, "halving": halving}
        strategy = Halving(halving, jobs) if halving else Grid(jobs)
        runner = _runner(jobs[0].config, path, parallel)
        dispatcher = Dispatcher(folder, lock, strategy, runner)
        return with_remote_sweep(path, config, lambda: dispatcher.run(junit, jobs[0].config))


def _repeat_program(command: Tree, overrides: Sequence[str]) -> NoReturn:
    """Become the command of a Hydra program's sweep, with these overrides after its own."""
    if not os.path.isdir(command["cwd"]):
        raise ConfigError(
            f"resume: the sweep was started in {command['cwd']}, which is gone. Repeat its "
            f"command where the program is now, and add {overrides[-1]}"
        )
    os.chdir(command["cwd"])
    arguments = [*command["before"], *overrides, *command["after"]]
    os.execv(sys.executable, [sys.executable, *arguments])


def _refuse_changed_defaults(folder: SweepFolder, composer: Composer, given: list[str]) -> None:
    """Refuse to add to an earlier release's jobs if their overrides give other settings today.

    The sweep would repeat those jobs, or mix them with others. The `given` keys are those that
    the command sets, and so their values are meant.
    """
    for name, job in folder.jobs.items():
        if not job.get("migrated"):
            continue
        number = select(job["config"], f"{META}.hydra.job.num", 0)
        try:
            today = composer.finish(
                composer.draft(job["overrides"]), complete=False, job_number=number
            )
        except ConfigError:  # an option of that job is gone, so no command can repeat it
            continue
        changes = result_changing(folder.comparable_config(name, today), today)
        for key in given:
            if key not in GROUPS:
                changes.pop(key.removesuffix("._target_"), None)
        if changes:
            raise ConfigError(
                f"{folder.path} was begun by an earlier release, and the overrides of its job "
                f"{name} give other settings today.\n{describe(changes)}\nGive these keys as "
                "overrides, with their old values to go on as before. To only finish the sweep's "
                "jobs, use launcher resume."
            )


def _describe_search(folder: SweepFolder, matrix: Matrix, first: Tree) -> Tree:
    """Return a search's ranges and objective. Refuse a folder that holds another sweep."""
    require_extra("sweep.trials", "search")
    axes = sorted(redact_override(str(axis.override)) for axis in matrix.swept)
    # Under halving, the study has the scores at the first rung, and not the final ones.
    halving = matrix.settings().get("halving")
    earlier = folder.command.get("search", {})
    is_same = (earlier.get("axes"), earlier.get("halving")) == (axes, halving)
    if folder.command and not (
        is_same and all(_composes_as_before(matrix, folder, x) for x in folder.jobs)
    ):
        raise ConfigError(
            f"output_dir: {folder.path} holds a sweep with other settings or ranges. A search can "
            "only go on as it was, with more sweep.trials. Choose another folder."
        )
    objective = select(folder.command, "search.objective") or _objective_of(first)
    return {"axes": axes, "objective": objective, "halving": halving}


def _composes_as_before(matrix: Matrix, folder: SweepFolder, name: str) -> bool:
    """Return whether the values that a trial drew give the same config today."""
    config = folder.compose_again(name, matrix).config
    if not config:
        return False
    return settings_hash(folder.comparable_config(name, config)) == settings_hash(config)


def _objective_of(config: Tree) -> Sequence[str]:
    """Return the objective's name and mode. Unless the config has both, this builds the task."""
    named = [config["objective"]["name"], config["objective"]["mode"]]
    if all(named) or is_program(config):
        return named
    if "cluster" in config:
        raise ConfigError("objective.name: a search on a cluster needs this, and objective.mode.")
    dry_run = Job(config, Path(), [], dry_run=True, log=Path(os.devnull))
    outcome = run_in_process(dry_run, from_server=True)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt
    if not outcome.objective:
        raise ConfigError(f"The search's first job can't be built. {outcome.error}")
    return outcome.objective


def _refuse_what_cannot_run(configs: Sequence[Tree], at_once: int) -> None:
    if any(config["trainer"]["pdb"] for config in configs):
        raise ConfigError("trainer.pdb: a sweep's jobs have no terminal. Debug a single run.")
    if len({config["remote_dir"] for config in configs}) > 1:
        raise ConfigError(
            "remote_dir: it differs between the jobs. Give one for the whole sweep, and each job "
            "gets a folder of its own there."
        )
    on_cluster = {"cluster" in config for config in configs}
    if len(on_cluster) > 1:
        raise ConfigError("cluster: a sweep runs either on the cluster or here. Choose one.")
    if on_cluster == {False} and any(config["trainer"]["nodes"] > 1 for config in configs):
        raise ConfigError("trainer.nodes: a sweep spans nodes only with cluster=slurm.")
    for config in configs:
        check_process_count(config, at_once)


def _runner(config: Tree, path: Path, parallel: int | None) -> Runner:
    if "cluster" not in config:
        return LocalRunner(parallel or 1)
    from launcher.execution.slurm import SlurmRunner

    return SlurmRunner(path / "slurm", parallel)


def sweep_with_plugins(
    source: Source, composer: Composer, overrides: Sequence[str], folder: str, junit: Path | None
) -> int:
    """Run a sweep under a third-party Hydra sweeper or launcher, and return the exit code."""
    if composer.saved:
        raise ConfigError("--from: Hydra's plugins compose from the config groups. Leave it out.")
    check_junit_path(junit, [], folder)

    def run_job(_config: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        own, folder = list(hydra.overrides.task), hydra.runtime.output_dir
        typed = [*(text for text in overrides if text.lstrip("+").startswith("hydra")), *own]
        composer_for_job = source.composer(typed)
        draft = composer_for_job.draft(typed)
        config = composer_for_job.finish(draft, complete=True, job_number=hydra.job.num)
        config[META]["hydra"].pop("callbacks", None)  # Hydra's runner calls them
        if not select(config, "cluster.wait", True):
            raise ConfigError("cluster.wait: Hydra's plugins need each job's result. Set true.")
        config = in_subfolder(config, os.path.relpath(folder, hydra.sweep.dir))
        outcome = launch(config | {"output_dir": folder}, own, from_server=True)
        if outcome.error:
            RunFolder(Path(folder)).write_failure(config, outcome.error)
        exit_code = print_training_outcome(outcome, config)
        if (exit_code and not outcome.unmet) or not outcome.directory:
            raise TrainingError(f"{folder}: {outcome.error or outcome.status}")
        return RunFolder(outcome.directory).read_record()["objective"]["value"]

    # Hydra saves its arguments and the values of env_copy, so secrets must stay out of both. Jobs
    # inherit the environment anyway.
    arguments = [redact_override(text) for text in overrides if not text.startswith("output_dir=")]
    arguments += [f"hydra.sweep.dir={quoted(folder)}", "hydra.job.chdir=false"]
    arguments.append("hydra.job.env_copy=[]")
    exit_code = 0
    try:
        composer.search_path.run_main(composer.root, ["--multirun", *arguments], run_job)
    except TrainingError:  # the job has printed its cause
        exit_code = 1
    # A launcher plugin may have run the jobs elsewhere, so only their folders know.
    rows = {os.path.relpath(row.dir, folder): row for row in find_rows(Path(folder))}
    jobs = [(name, Outcome.of_record(row.record, row.config)) for name, row in rows.items()]
    write_junit(junit, "launcher sweep", jobs)
    return 1 if any(row.unmet for row in rows.values()) else exit_code
