"""A result belongs to its config, data, code and starting weights."""

import csv
import io
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from launcher.job.start import why_inexact
from tests.command import Run, assert_same_run, wait_until

BRIEF = ("-cd", "conf", "task=regression", "trainer.duration=4steps", "tracker=none")
PAUSE = "trainer.stop_after=2"
OWN = '''
import os, mine, safetensors.torch, torch

def line(**paths):
    return mine.Line()

def model(**paths):
    return torch.nn.Linear(1, 1)

def splits():
    return mine.Line(), mine.Line()

def reader(root):
    if not os.path.exists(cache := f"{root}/cache.pt"):
        with open(f"{root}/rows.txt") as file:
            torch.save(int(file.read()), cache)
    return mine.Line(torch.load(cache))

class Writer(mine.Line):
    """Writes a lock file as it is built, a cache once, and a log and samples as it is read."""

    def __init__(self, path, log_file):
        super().__init__()
        self.path, self.log_file = path, log_file
        torch.save(os.getpid(), f"{path}/lock.mdb")
        if not os.path.exists(f"{path}/cache.pt"):
            torch.save(1, f"{path}/cache.pt")

    def __getitem__(self, index):
        with open(self.log_file, "a") as file:
            print(index, file=file)
        torch.save(index, f"{self.path}/{index}.pt")
        safetensors.torch.save_file({"x": self.x}, filename=f"{self.path}/{index}.safetensors")
        return super().__getitem__(index)
'''


@pytest.fixture
def own(launcher):
    (launcher.cwd / "own.py").write_text(OWN)
    return launcher


def write_weights(path, value):
    save_file({"weight": torch.full((1, 1), value), "bias": torch.zeros(1)}, path)


def edit_in_place(file, offset=0):
    """Keeps the size and the modification time."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(offset)
        stream.write(b"!")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_overwritten_weights_stop_a_run_and_removed_ones_do_not(launcher):
    write_weights(file := launcher.cwd / "w.safetensors", 1.0)
    start = (*BRIEF, "weights=w.safetensors")
    finished, paused = launcher.train(base=start, into="a"), launcher.train(PAUSE, base=start)
    write_weights(file, 2.0)
    for folder in ("a", "run"):
        assert str(file) in launcher.refused(*start, f"output_dir={folder}")
    launcher.train("seed=1", base=start, into="b")
    assert "weights (content)" in launcher("diff", "a", "b").out
    assert "Over seeds" not in launcher("runs", ".").out

    file.unlink()
    launcher("resume", "run")
    assert_same_run(paused, finished)
    assert paused.record["inputs"]["files"] == finished.record["inputs"]["files"]


@pytest.mark.parametrize("key", ["weights", "fork_from"])
def test_a_source_run_that_was_trained_again_is_noticed(launcher, key):
    source = launcher.train("trainer.duration=2steps", base=BRIEF, into="source")
    launcher.train(f"{key}=source", base=BRIEF)
    shutil.rmtree(source.dir)
    launcher("resume", "run")
    launcher.train("trainer.duration=3steps", base=BRIEF, into="source")
    assert str(source.dir) in launcher.refused(*BRIEF, f"{key}=source", "output_dir=run")


def test_a_local_models_files_are_inputs_until_they_are_gone(launcher):
    bert = Path(__file__).parents[1] / "format-1/text_classification"
    folder = shutil.copytree(bert, launcher.cwd / "bert", ignore=shutil.ignore_patterns("run.json"))
    text = ("task=text_classification", "model.name=bert", "model.config=null", "eval.every=null")
    text += ("dataset.num_samples=16", "trainer.batch_size=4", *BRIEF[3:])
    unbroken, run = launcher.train(base=text, into="a"), launcher.train(PAUSE, base=text)
    edit_in_place(file := folder / "model.safetensors", file.stat().st_size - 2)
    assert str(file) in launcher.refused(*text, "output_dir=a")
    shutil.rmtree(folder)
    launcher("resume", "run")
    assert_same_run(run, unbroken)


@pytest.mark.parametrize(
    "setting",
    [
        "dataset._target_=own.line +dataset.log_file=rows.txt",
        "model._target_=own.model +model.tables=[{cache:rows.txt}]",
        "dataset._target_=own.reader +dataset.root=.",
    ],
)
def test_a_file_that_any_setting_names_is_an_input(own, setting):
    (file := own.cwd / "rows.txt").write_text("64")
    own.train(PAUSE, *setting.split(), base=BRIEF)
    (own.cwd / "notes.txt").write_text("no input")
    own("resume", "run")
    file.write_text("63")
    assert str(file) in own.refused("resume", "run")


@pytest.mark.parametrize("pattern", ["shards/*.tar", "shards/{0..9}.tar"])
def test_the_files_that_match_a_pattern_are_inputs(own, pattern):
    (folder := own.cwd / "shards").mkdir()
    (folder / "0.tar").write_text("1")
    own.train(PAUSE, "dataset._target_=own.line", f"+dataset.urls='{pattern}'", base=BRIEF)
    (folder / "notes.txt").write_text("no input")
    own("resume", "run")
    for file in (folder / "0.tar", folder / "1.tar"):
        file.write_text("2")
        assert str(file) in own.refused("resume", "run")


def test_a_users_data_and_the_starting_weights_may_move(own):
    for name, value in (("old", 1.0), ("other", 2.0)):
        (own.cwd / name).mkdir()
        (own.cwd / name / "rows.txt").write_text(name)
        write_weights(own.cwd / f"{name}.safetensors", value)
    command = (*BRIEF, "dataset._target_=own.line", "+paths.data=old", "weights=old.safetensors")
    command += ("+dataset.mix=[[${paths.data},0.5]]",)
    unbroken, run = own.train(base=command, into="a"), own.train(PAUSE, base=command)
    own(*command, PAUSE, "-m", "output_dir=sweep")
    for name in ("old", "old.safetensors"):
        (own.cwd / name).rename(own.cwd / name.replace("old", "new"))
    moved = (*command, "paths.data=new", "weights=new.safetensors")
    for other in ("paths.data=other", "weights=other.safetensors"):
        for folder in ("a", "run"):
            assert "inputs have changed" in own.refused(*moved, other, f"output_dir={folder}")
    assert "dataset.mix: was" in own.refused("resume", "run", "dataset.mix=[[new,0.7]]")
    own.train(base=moved)
    assert_same_run(run, unbroken)
    own("resume", "sweep", "dataset.mix=[[new,0.5]]")


def test_a_wrong_data_set_or_a_part_of_a_run_is_explained(own):
    assert "returns the training split" in own.refused(*BRIEF, "dataset._target_=own.splits")
    run = own.train(PAUSE, base=BRIEF)
    assert f"Name the run's folder, {run.dir}" in own.refused("resume", run.checkpoint())


def test_a_search_goes_on_without_a_deleted_trial(launcher):
    search = ("-m", "sweep.trials=1", "optimizer.lr=interval(0.01,0.1)", "output_dir=search")
    launcher(*BRIEF, *search)
    shutil.rmtree(next(launcher.cwd.glob("search/trial-*")))
    assert "finished" in launcher("resume", "search", "sweep.trials=2").out


def test_what_jobs_write_is_no_input(own):
    (own.cwd / "db").mkdir()
    (rows := own.cwd / "db/rows.txt").write_text("1")
    (own.cwd / "reads.log").write_text("of an earlier program\n")
    writer = ("dataset._target_=own.Writer", "+dataset.path=db", "+dataset.log_file=reads.log")
    sweep = (*BRIEF, *writer, "trainer.workers=1", "-m", "seed=0,1", "output_dir=sweep")
    own(*sweep, PAUSE)
    assert "Over seeds" in own(*sweep).out
    for file in (rows, own.cwd / "db/cache.pt"):
        file.write_text("2")
        assert str(file) in own.refused(*sweep)


def test_a_run_that_lost_its_list_of_files_is_judged_by_its_record(own):
    (file := own.cwd / "rows.txt").write_text("1")
    run = own.train("dataset._target_=own.line", "+dataset.path=rows.txt", base=BRIEF)
    (run.dir / "data_files.zip").unlink()
    own("resume", "run")
    file.write_text("2")
    assert str(file) in own.refused("resume", "run")


def test_an_edit_in_a_large_file_is_noticed_and_a_copy_is_not_one(own):
    with (file := own.cwd / "big.bin").open("wb") as stream:
        stream.truncate(130 * 2**20)
    own.train("dataset._target_=own.line", "+dataset.path=big.bin", base=BRIEF)
    os.utime(file, (1, 1))
    own("resume", "run")
    edit_in_place(file, 100 * 2**20 + 12345)
    assert str(file) in own.refused("resume", "run")


def test_data_too_large_to_hash_needs_data_current_which_is_recorded(own):
    with (file := own.cwd / "huge.bin").open("wb") as stream:
        stream.truncate(2**36)
    command = (*BRIEF, "dataset._target_=own.line", "+dataset.path=huge.bin", "+data.own=1")
    run = own.train(PAUSE, base=command)
    for accepted in (1, 2):  # paused, and then finished
        edit_in_place(file)
        message = own.refused("resume", "run")
        assert all(text in message for text in (str(file), "too much data", "data=current"))
        own("resume", "run", "data=current")
        own("resume", "run")
        entries = run.record["inputs"]["accepted"]
        assert [entry["paths"] for entry in entries] == [[str(file)]] * accepted
    assert "current" not in (run.dir / "config.yaml").read_text()


def test_seeds_with_other_data_are_not_averaged(own):
    (file := own.cwd / "rows.txt").write_text("1")
    sweep = (*BRIEF, "dataset._target_=own.line", "+dataset.path=rows.txt", "output_dir=sweep")
    own(*sweep, "-m", "seed=0,1")
    file.write_text("2")
    assert "data=current" in own.refused(*sweep, "-m", "seed=0,1,2")
    out = own(*sweep, "-m", "seed=0,1,2", "data=current").out
    assert "not averaged" in out
    scores = [Run(next(own.cwd.glob(f"sweep/seed-{n}*"))).record["objective"] for n in range(3)]
    first, second, third = (score["value"] for score in scores)
    means = [line.split()[0] for line in out.partition("Over seeds:\n")[2].splitlines()[1:]]
    assert sorted(map(float, means)) == pytest.approx(sorted([(first + second) / 2, third]), 1e-3)
    own("report", "sweep", "--out", "report.html")
    assert "dataset.path (content)" in (own.cwd / "report.html").read_text()


def test_a_run_whose_code_changed_midway_is_not_averaged_with_the_new_code(own):
    (module := own.cwd / "log.py").write_text(OWN)  # named like a section that may change
    command = (*BRIEF, "model._target_=log.model")
    own.train(PAUSE, base=command, into="runs/a")
    module.write_text(OWN + "CHANGED = True\n")
    own("resume", "runs/a", "code=current")
    own.train(PAUSE, "seed=1", base=command, into="runs/b")
    own("resume", "runs/b")
    out = own("runs", "runs").out
    assert "log.py" in out
    assert "Over seeds" not in out


def test_an_edited_or_truncated_config_is_refused(launcher):
    run = launcher.train(PAUSE, "optimizer.lr=0.125", base=BRIEF)
    text = (file := run.dir / "config.yaml").read_text()
    file.write_text(text.replace("0.125", "0.5"))
    for command in (("resume", "run"), ("eval", "run")):
        assert "optimizer.lr: was 0.125, now 0.5" in launcher.refused(*command)
    assert "was 0.125" in launcher.refused(*BRIEF, "optimizer.lr=0.5", "output_dir=run")
    for end in (text.index("\ntrainer:") + 1, text.rindex("\n", 0, -1) + 1, len(text) // 2):
        file.write_text(text[:end])
        assert f"{file} can't be read" in launcher.refused("resume", "run")
    file.write_text(text.replace("keep: 2", "keep: 1").replace("name: run", "name: edited"))
    launcher("resume", "run")
    assert (run.record["status"], run.record["name"]) == ("finished", "edited")


def test_a_truncated_config_of_format_2_is_refused(launcher):
    stored = Path(__file__).parents[1] / "stored/format-2/paused/glyphs"
    file = shutil.copytree(stored, launcher.cwd / "run") / "config.yaml"
    file.write_text(file.read_text().partition("\nscheduler:")[0] + "\n")
    assert "cut short" in launcher.refused("resume", "run")


@pytest.mark.parametrize("replaced", [False, True])
def test_a_job_stops_when_its_folder_is_deleted(launcher, replaced):
    endless = (*BRIEF, "model=moody", "model.delay=0.02", "trainer.duration=1e6steps")
    first = launcher.start(*endless, "log.every=1", "checkpoint.every=3", "output_dir=run")
    run = Run(launcher.cwd / "run")
    wait_until(lambda: run.step > 1)
    first.signal(signal.SIGSTOP, whole_group=True)
    shutil.rmtree(run.dir)
    if replaced:
        launcher.train(base=BRIEF)
    before = run.snapshot()
    first.signal(signal.SIGCONT, whole_group=True)
    result = first.wait(30)
    assert result.code == 1
    assert "was deleted or moved" in result.err
    assert "Traceback" not in result.err
    assert run.snapshot() == before


def test_a_resume_says_why_it_is_inexact(launcher):
    run = launcher.train(PAUSE, base=BRIEF)
    assert "bit for bit" not in launcher("resume", "run", "trainer.stop_after=3").err
    record = run.record
    assert record["provenance"]["hardware"]["threads"] == 1
    record["provenance"]["hardware"]["threads"] = 7
    record["provenance"]["versions"]["torch"] = "2.0"
    (run.dir / "run.json").write_text(json.dumps(record))
    message = launcher("resume", "run").err
    assert "threads: was 7, now 1" in message
    assert "torch: was 2.0" in message


@pytest.mark.parametrize("deterministic", [False, True])
def test_on_cuda_it_is_exact_only_with_deterministic_kernels(deterministic):
    launch = {"auto": {"trainer.device": "cuda"}}
    causes = why_inexact({"trainer": {"deterministic": deterministic}}, {}, launch, launch)
    assert ("trainer.deterministic" in "".join(causes)) != deterministic


def test_jobs_that_fail_before_their_first_step_are_listed(launcher):
    sweep = (*BRIEF, "-m", "seed=0,1", "trainer.batch_size=8,1000", "output_dir=sweep")
    launcher(*sweep, code=1)
    rows = list(csv.DictReader(io.StringIO(launcher("runs", "sweep", "--csv").out)))
    found = sorted((row["trainer.batch_size"], row["status"]) for row in rows)
    assert found == [("1000", "failed")] * 2 + [("8", "finished")] * 2
    assert "only 64 training samples" in rows[-1]["error"]
    launcher("report", "sweep", "--out", "report.html")
    assert "2 failed" in (launcher.cwd / "report.html").read_text()


def test_one_jobs_empty_record_stops_no_other(launcher):
    sweep = (*BRIEF, "-m", "output_dir=sweep")
    launcher(*sweep, "seed=0")
    (file := next(launcher.cwd.glob("sweep/*/run.json"))).write_text("")
    assert f"{file} can't be read" in launcher(*sweep, "seed=0,1", code=1).err
    assert Run(next(launcher.cwd.glob("sweep/seed-1*"))).record["status"] == "finished"
