"""The work of each process of a job: it builds the trainer, starts or resumes the run, and trains.

An early check of the metrics that `expect` names is here too.
"""

import atexit
import logging
import os
from collections.abc import Collection
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from fractions import Fraction

from hydra.core.utils import JobReturn

from launcher.config.schema.conditions import metrics_in, no_such_metric
from launcher.config.tree import Tree, leaves
from launcher.errors import ConfigError
from launcher.job.build import build_trainer
from launcher.job.debugger import debugging_errors, raise_on_second_ctrl_c
from launcher.job.hydra_job import HydraJob
from launcher.job.inputs import JobInputs
from launcher.job.job import ATTRIBUTES_FILE, Job, Outcome
from launcher.job.record import LiveRecord, write_attributes
from launcher.job.replay import run_replay
from launcher.job.start import (
    check_nodes_agree,
    continue_run,
    fetch_starting_point,
    keep_autos,
    keep_global_batch,
    start_run,
)
from launcher.job.summary import log_summary
from launcher.job.tasks import write_center_names, write_holdout
from launcher.runs.code import Code, CodeImporter, module_name, read_code
from launcher.runs.folder import Record, RunFolder
from launcher.runs.inputs import is_done
from launcher.runs.lock import FolderLock, lock_folder
from launcher.runs.sources import checkpoints_of
from launcher.secrets import redact, redact_record
from trainers.duration import Timeline
from trainers.errors import TrainingError, nearest
from trainers.loop import Trainer
from trainers.monitor.console import FILE_ONLY, JobLog, status_line
from trainers.monitor.tracker import RunInfo
from trainers.system import heartbeat
from trainers.system.signals import StopRequest
from trainers.world import World

log = logging.getLogger(__name__)

_SCORE_PREFIXES = ("val/", "test/")
#: An unknown metric that is this similar to a known one is taken for a typo.
_TYPO_CUTOFF = 0.93
#: Where a watchdog ends a job that hangs, ranks wait for a slow one as long as torch can count.
_LONGEST_WAIT = "500h"


def run_rank(job: Job, debugged: bool = False, ends_process: bool = False) -> Outcome:
    """Do this process's part of a job, and return its outcome. Errors become outcomes too.

    Args:
        job: The job.
        debugged: Whether to open a debugger on an error.
        ends_process: Whether to run the atexit handlers, since the process will exit without them.
    """
    rank = _Rank(job, debugged)
    with rank.cleanup:
        try:
            with debugging_errors() if debugged else nullcontext():
                outcome = rank.run()
        except (Exception, SystemExit) as error:
            outcome = Outcome.of_exception(error)
            if rank.lock and (problem := rank.lock.problem):
                outcome, rank.record = Outcome("failed", 1, problem), None
            log.error("%s", outcome.traceback or outcome.error, extra=FILE_ONLY)
            if rank.record:
                with suppress(OSError):
                    rank.record.write("failed", error=outcome.error)
        if ends_process:
            atexit._run_exitfuncs()
    return replace(outcome, directory=rank.folder.path)


def _code_of(job: Job) -> Code:
    """Return the job's code. A restart also keeps the modules that the job imported as it ran."""
    folder = RunFolder(job.directory)
    record = folder.read_record() if job.restarts and folder.holds_run else {}
    if record.get("launch") != job.id:
        return job.code
    return (read_code(folder.path, record.get("code")) or {}) | job.code


class _Rank:
    """The state of one process of a job."""

    def __init__(self, job: Job, debugged: bool) -> None:
        self.job, self.config, self.folder = job, job.config, RunFolder(job.directory)
        self.record: LiveRecord | None = None
        self.lock: FolderLock | None = None
        self.cleanup = ExitStack()
        self._importer, self._debugged = CodeImporter(_code_of(job), job.config), debugged

    def run(self) -> Outcome:
        job, config, settings = self.job, self.config, self.config["trainer"]
        size = settings["devices"] * settings["nodes"]
        rank = int(os.environ["RANK"]) if size > 1 else 0
        modules = [module_name(file) for file in job.code]
        self._log = JobLog(config["log"]["level"], rank, config["log"]["ranks"], modules)
        self._log.addFilter(redact_record)
        if "head" in config and settings["device"] != "cpu":
            from trainers.partial_fc.building import try_kernels

            try_kernels(config["head"], int(os.environ["LOCAL_RANK"]) if size > 1 else 0)
        if job.restarts:
            log.warning("%s", job.describe_restart(), extra=FILE_ONLY)
        timeout = _LONGEST_WAIT if heartbeat.is_watched() else settings["timeout"]
        world = World.join(settings["device"], size, timeout)
        if job.action:
            return job.action(job, world)
        return run_replay(job, job.replay, world) if job.replay else self._run_training(world)

    def _run_training(self, world: World) -> Outcome:
        """Build and train. All that can refuse the job comes before any write to its folder."""
        config = self.config
        self.cleanup.enter_context(self._log.capturing(redact))
        check_nodes_agree(config, world)
        self.folder = RunFolder(world.on_main(lambda: self.job.directory))
        earlier = None if self.job.dry_run else world.on_main(self._claim_existing)
        if earlier and world.on_main(lambda: is_done(self.folder, earlier, config)):
            return Outcome.of_metrics(earlier["metrics"], config)

        if earlier and earlier["status"] == "paused" and earlier.get("launch") == self.job.id:
            return Outcome("paused")  # the job died on its way out, and was restarted

        timeline = Timeline(**earlier["timeline"]) if earlier else None
        if earlier and earlier["status"] != "finished":
            self.config = config = keep_global_batch(config, earlier["timeline"]["global_batch"])
        hydra = HydraJob(config, self.folder.path, self.job.overrides)
        resolved = keep_autos(hydra.resolved(), earlier and earlier["provenance"], world)
        if not earlier or not (earlier["status"] == "finished" or checkpoints_of(self.folder.path)):
            resolved = fetch_starting_point(resolved, world)
        if not self.job.dry_run:
            hydra.enter_folder()
            self._inputs = JobInputs(resolved, self.folder, earlier, world)
        try:
            trainer = build_trainer(resolved, world, self.folder.path, timeline)
        except FileNotFoundError as error:
            raise ConfigError(f"{error.filename or error} does not exist.") from error
        if not self.job.dry_run:
            self._inputs.check(trainer)
        if earlier and earlier["status"] == "finished":
            world.on_main(self._inputs.save_acceptance)
            return Outcome.of_metrics(earlier["metrics"], config)
        log.info("%s", "Built:" if self.job.dry_run else f"Run folder: {self.folder.path}")
        log_summary(config, trainer)
        resumed = earlier is not None and continue_run(trainer, config, self.folder, earlier)
        if not resumed:
            start_run(trainer, resolved, self.job.dry_run)
        self._expected = _ExpectedMetrics(config, trainer)
        checked = world.on_main(self.folder.recorded_config).get("expect", []) if resumed else []
        self._expected.check_at_start(checked)
        if self.job.dry_run:
            trainer.dry_run()
            objective = trainer.settings.objective
            return Outcome("finished", objective=(objective.name, objective.mode))

        stop = StopRequest()
        stop.listen()
        if self._debugged:
            raise_on_second_ctrl_c(stop)
        world.on_main(lambda: self._open_folder(trainer, earlier))
        self._log.write_to(self.folder.path)
        hydra_hooks = hydra.running(self._log) if world.rank == 0 else nullcontext(JobReturn())
        outcome = Outcome("failed")
        try:
            with hydra_hooks as result:
                if config["fork_from"] and not resumed:
                    trainer.save()  # from here on, the run doesn't depend on its source
                outcome = self._train(trainer, stop, result)
        finally:
            with heartbeat.saving():
                trainer.recorder.close(outcome.status)
        return outcome

    def _claim_existing(self) -> Record | None:
        """Lock the run that this job continues, if there is one, and return its record."""
        if not self.folder.admit(self.config):
            return None
        self.lock = lock_folder(self.folder.path)
        return self.folder.admit(self.config)

    def _open_folder(self, trainer: Trainer, earlier: Record | None) -> None:
        """Write the run's first files, and start its trackers. Only rank 0 calls this."""
        if not earlier:
            self.lock = lock_folder(self.folder.path)
            if self.folder.holds_run:
                raise ConfigError(
                    f"output_dir: another launch has just used {self.folder.path}. "
                    "Run the command again to continue its run."
                )
        assert self.lock is not None
        if problem := self.lock.problem:
            raise TrainingError(problem)
        progress, inputs = trainer.progress, self._inputs
        record = LiveRecord(
            self.folder, self.lock, self.job, self.config, trainer, earlier, self._importer, inputs
        )
        self.folder.write_config(self.config)
        self.folder.write_metadata(dict(trainer.task.data_metadata))
        write_holdout(self.folder.path, trainer.task)
        write_center_names(self.folder.path, trainer.task)
        if not earlier:
            trainer.task.save_files(self.folder.path)
        record.write()
        self.record = record
        inputs.save()
        trainer.store.tidy(progress.step, progress.best_step)
        run = RunInfo(
            name=self.config["name"],
            directory=self.folder.path,
            first_step=progress.step + 1 if progress.events else 0,
            settings=dict(leaves(self.config)),
            objective=trainer.settings.objective.name,
        )
        trainer.recorder.start(run, progress.events, redact)

    def _train(self, trainer: Trainer, stop: StopRequest, result: JobReturn) -> Outcome:
        progress, total = trainer.progress, trainer.settings.timeline.total_steps
        first_step, rung = progress.step + 1, self.job.rung
        rung_step = trainer.world.on_main(lambda: self._rung_step(rung)) if rung else None
        with self._log.progress_bar(trainer.position, total) as update_bar:

            def after_step() -> None:
                update_bar(trainer.position, lambda: status_line(progress.metrics))
                self._expected.check_logged()
                if progress.step == first_step:  # a data set may open its files only now
                    self._inputs.named.note_open_files()
                if self.record:
                    self.record.refresh()

            model_file = self.folder.path / "model.safetensors"
            ending = trainer.run(stop, after_step, model_file, pause_at=rung_step)
        is_at_rung = ending.status == "paused" and progress.step == rung_step
        score = trainer.score_paused_run() if is_at_rung else None
        trainer.recorder.sync()
        result.return_value = ending.objective
        if progress.best_step is not None:
            best = progress.best_step, trainer.settings.objective.name, progress.best_value
            log.info("The best checkpoint is that of step %d, with %s %.4g.", *best)
        log.info("%s at step %d.", ending.status.capitalize(), progress.step)

        def record_ending() -> None:
            assert self.record is not None
            if rung and score is not None:
                self.record.write_rung(rung, score)
            else:
                self.record.write(ending.status, ending.objective)
            if self.job.lists_attributes:
                write_attributes(trainer, self.folder.path / ATTRIBUTES_FILE)

        # The others wait, so that no rank ends the job before its record is written.
        trainer.world.on_main(record_ending)
        if ending.status == "finished":
            return trainer.world.on_main(lambda: Outcome.of_metrics(progress.metrics, self.config))
        return Outcome(ending.status, 128 + ending.signal if ending.signal else 0)

    def _rung_step(self, rung: Fraction) -> int:
        assert self.record is not None
        return self.record.rung_step(rung)


class _ExpectedMetrics:
    """Finds a mistyped metric in `expect` early, so that no long run ends on one."""

    def __init__(self, config: Tree, trainer: Trainer) -> None:
        self._trainer, self._has_callbacks = trainer, bool(config.get("callbacks"))
        self._waiting = metrics_in(config["expect"])

    def check_at_start(self, checked: Collection[str]) -> None:
        """Check the names of scores, which an evaluation shows. Other names need a logged step.

        The conditions that an earlier launch has `checked` don't cost another evaluation.
        """
        scored = [name for name in metrics_in(checked) if name.startswith(_SCORE_PREFIXES)]
        self._waiting = [name for name in self._waiting if name not in scored]
        if not self._waiting:
            return
        known = self._trainer.known_metrics(self._waiting)
        scores = [x for x in self._waiting if x.startswith(_SCORE_PREFIXES) or f"val/{x}" in known]
        self._check(scores, known)

    def check_logged(self) -> None:
        """Check the other names after the first log line. Call this after each step."""
        progress = self._trainer.progress
        has_logged = not progress.totals  # a log line empties them
        if self._waiting and has_logged and not self._trainer.done:
            self._check(self._waiting, progress.metrics)

    def _check(self, names: Collection[str], known: Collection[str]) -> None:
        self._waiting = [name for name in self._waiting if name not in names]
        problems = []
        for name in (name for name in names if name not in known):
            # A callback, or a task's training step, may log a name only now and then.
            may_come = self._has_callbacks or name.startswith("train/")
            is_typo = f"val/{name}" in known or nearest(name, known, _TYPO_CUTOFF)
            if may_come and not is_typo:
                log.warning("expect: so far, %s", no_such_metric(name, known))
            else:
                problems.append(f"expect: {no_such_metric(name, known)}")
        if problems:
            raise ConfigError(*problems)
