"""The real W&B client, offline. What it would upload is read back from its own log files."""

import json
import signal
import struct
import sys
from contextlib import suppress

import psutil
import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.command import TINY, Run, all_gone, assert_same_run, wait_until
from tests.results.folders import WANDB_OFFLINE
from trainers.errors import InputError
from trainers.monitor.wandb import WeightsAndBiases

BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, struct.Struct("<IHB")
WHOLE, LAST = 1, 4
FAULTY = ("-cd", "conf", "model=faulty", *TINY, "log.every=1", "checkpoint.every=3")
IMPATIENT = "from trainers.monitor import delivery; delivery._SECONDS_FOR_AN_OUTAGE = 0"


@pytest.fixture
def offline(tmp_path):
    folders = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    return folders | WANDB_OFFLINE


def read_log(file):
    """W&B writes LevelDB's log format."""
    data, at, message = file.read_bytes(), FILE_HEADER, b""
    while at + CHUNK_HEADER.size <= len(data):
        if (left := BLOCK - at % BLOCK) < CHUNK_HEADER.size:
            at += left
            continue
        _, size, kind = CHUNK_HEADER.unpack_from(data, at)
        at += CHUNK_HEADER.size + size
        message += data[at - size : at]
        if kind in (WHOLE, LAST) and at <= len(data):
            yield Record.FromString(message)
            message = b""


class Upload:
    def __init__(self, file):
        self.records = list(read_log(file))
        self.events = [decoded(row.item) for row in self.of("history")]

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    def series(self, name):
        return {event["step"]: event[name] for event in self.events if name in event}


def decoded(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def uploads(run):
    files = sorted(run.dir.glob("wandb/offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime)
    return [Upload(file) for file in files]


def stopped_job(launch, folder):
    """Waits for the job to stop itself, and returns it with W&B's own process."""

    def stopped():
        with suppress(psutil.NoSuchProcess):  # such as git, which may end meanwhile
            return [p for p in launch.descendants() if p.status() == psutil.STATUS_STOPPED]
        return []

    wait_until(stopped)
    wait_until(lambda: any(path.stat().st_size for path in folder.glob("wandb/*/logs/debug.log")))
    wait_until(lambda: "run started" in next(folder.glob("wandb/*/logs/debug.log")).read_text())
    return stopped()[0], next(p for p in launch.descendants() if p.name() == "wandb-core")


def test_a_crashed_run_continues_as_the_same_wandb_run(launcher, offline):
    names = ("tracker=wandb", "tracker.wandb.entity=team", "tracker.wandb.project=faces")
    fault = {"FAULT": "hang", "FAULT_AT": "6-6", "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "0.1"}
    launch = launcher.start(*FAULTY, *names, "output_dir=run", **fault, **offline)
    crashed = Run(launcher.cwd / "run")
    wait_until(lambda: any(5 in upload.series("train/loss") for upload in uploads(crashed)))
    service = next(p for p in launch.descendants() if p.name() == "wandb-core")
    tracker = service.parent()
    tracker.parent().kill()
    assert launch.wait().code == 1
    assert crashed.record["status"] == "failed"
    wait_until(lambda: all_gone([service, tracker]))
    run = Run(crashed.dir.rename(launcher.cwd / "moved"))

    result = launcher("resume", run.dir, **offline)

    assert json.loads(result.out)["status"] == "finished"
    first, second = uploads(run)
    before, after = first.of("run")[0], second.of("run")[0]
    assert (after.run_id, after.entity, after.project) == (before.run_id, "team", "faces")
    assert decoded(after.config.update)["optimizer"]["momentum"] == 0.9
    assert ("*", "step") in [(m.glob_name, m.step_metric) for m in second.of("metric")]
    losses = run.series("train/loss")
    assert first.series("train/loss") == {step: losses[step] for step in (1, 2, 3, 4, 5)}
    assert second.series("train/loss") == {step: losses[step] for step in (4, 5, 6)}
    assert second.series("val/roc._type") == {6: "image-file"}
    assert not second.series("train/inputs._type") | second.series("val/worst_pairs._type")
    assert [ending.exit_code for ending in first.of("exit")] == [1]
    assert [ending.exit_code for ending in second.of("exit")] == [0]


def test_a_failed_job_is_marked_as_failed(launcher, offline):
    offline["WANDB_SYNC_TENSORBOARD"] = "true"
    both = "tracker=[wandb,tensorboard]"
    run = launcher.train(both, base=FAULTY, code=1, FAULT="raise", **offline)
    (upload,) = uploads(run)
    assert not upload.of("tbrecord")
    assert not list(run.dir.glob("wandb/**/*tfevents*")) + list(run.dir.glob("wandb/**/inputs*"))
    assert upload.series("train/loss") == run.series("train/loss") != {}
    assert [ending.exit_code for ending in upload.of("exit")] == [1]


def test_text_and_histograms_reach_wandb_and_pass_by_a_tracker_of_numbers(launcher, offline):
    (group := launcher.cwd / "conf" / "tracker").mkdir()
    (group / "printer.yaml").write_text("printer:\n  _target_: wordy.Printer\n")
    base = ("-cd", "conf", "task=regression", "task._target_=wordy.Wordy")
    base += ("tracker=[wandb,printer]", "+key=${oc.env:MY_API_KEY}")
    run = launcher.train("trainer.duration=2steps", base=base, MY_API_KEY="s3cr3t-value", **offline)
    (upload,) = uploads(run)
    assert sum(upload.series("test/weights.values")[2]) == 9
    (page,) = run.dir.glob("wandb/offline-run-*/files/media/html/test/say*")
    assert "<pre>&lt;key&gt; ${oc.env:MY_API_KEY}</pre>" in page.read_text()
    assert not any(b"s3cr3t" in content for content in filter(None, run.snapshot().values()))
    assert "tracked 2 test/mse test/count" in run.result.out
    assert "failed" not in run.result.err


def test_training_is_the_same_when_wandb_dies_or_never_starts(launcher, offline):
    (launcher.cwd / "hydra_plugins" / "impatient.py").write_text(IMPATIENT)
    launch = launcher.start(*FAULTY, "tracker=wandb", "output_dir=run", FAULT="SIGSTOP", **offline)
    job, service = stopped_job(launch, launcher.cwd / "run")
    service.kill()
    wait_until(lambda: all_gone([service]))
    job.send_signal(signal.SIGCONT)
    result = launch.wait(timeout=60)
    assert result.code == 0
    assert "To complete it: wandb sync" in result.err

    names = ("tracker=wandb", "tracker.wandb.project=no/slashes")
    refused = launcher.train(*names, into="refused", base=FAULTY, **offline)
    assert "The tracker wandb can't start" in refused.result.err
    assert not uploads(refused)
    assert_same_run(Run(launcher.cwd / "run"), refused)


@pytest.mark.parametrize("has_log_folder", [False, True])
def test_a_missing_package_gives_the_install_command(monkeypatch, tmp_path, has_log_folder):
    if has_log_folder:
        (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(InputError, match=r'pip install "\.\[wandb\]"'):
        WeightsAndBiases(entity=None, project=None)
