import subprocess
import sys

import pytest
import yaml

from launcher.config.schema import SETTINGS
from tests.command import TINY


@pytest.mark.parametrize("arguments", [["sed=1"], ["--help"], ["--cfg", "job"], ["check"]])
def test_answers_come_without_importing_torch(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "launcher", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (2 if arguments == ["sed=1"] else 0)
    assert "hydra" in imported
    assert not {"torch", "numpy"} & imported
    assert not list(tmp_path.iterdir())


def test_mistakes_exit_2_with_a_line_each(launcher):
    lines = launcher.refused("sed=1", "optimizer.lr=-1").splitlines()
    assert [line.split(":")[1].strip() for line in lines] == ["sed", "optimizer.lr"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--clip-norm", "3"], "Did you mean trainer.clip_norm=VALUE?"),
        (["--confg-dir=x"], "Did you mean --config-dir?"),
        (["chek"], "Did you mean check?"),
        (["optimizer=adamw\r"], "Windows line ends"),
        (["seed=1", "\r"], "Windows line ends"),
        (["runs", "outputs\r/a"], "Windows line ends"),
        (["--build"], "goes with check"),
        (["--config-dir", "absent"], "no folder absent"),
        (["--config-name", "absent"], "no absent.yaml"),
        (["--from", "absent.yaml"], "absent.yaml: can't be read"),
        (["resume", "."], "not a run folder"),
        (["output_dir=mine.py/run"], "mine.py is a file"),
        (["trainer.nodes=2"], "trainer.rendezvous"),
        (["check", "trainer.nodes=2"], "trainer.rendezvous"),
    ],
)
def test_a_wrong_command_line_is_explained(launcher, arguments, message):
    assert message in launcher.refused(*arguments)


def test_help_explains_groups_and_keys(launcher):
    text = launcher("optimizer=lamb", "--help", "--config-dir", "conf").out
    assert "RMSprop, from a folder of my own." in text
    assert "optimizer.betas=[0.9, 0.999]" in text
    assert SETTINGS["head.sample_rate"].help in text


def test_flags_work_between_overrides(launcher):
    config = yaml.safe_load(launcher("seed=3", "--cfg", "job", "amp=bf16", "--resolve").out)
    assert (config["seed"], config["amp"]["level"]) == (3, "O1")
    assert launcher("seed=3", "-c", "job", "-p", "seed").out == "3\n"


def test_info_shows_hydras_view(launcher):
    assert "optimizer/lamb" in launcher("--info", "defaults", "optimizer=lamb", "name=é").out
    assert "Config search path" in launcher("--info").out


def test_shell_completion(launcher):
    assert launcher("-sc", "install=bash").out.rstrip().endswith("launcher")
    for line, expected in {
        "optimizer=ad": "optimizer=adam optimizer=adamw",
        "see": "seed=",
    }.items():
        assert launcher("-sc", "query=bash", COMP_LINE=f"launcher {line}").out.strip() == expected


def test_check_prints_the_heads_memory(launcher):
    sizes = ("dataset=synthetic", "dataset.num_classes=1e8", "model.embedding_size=512")
    out = launcher("check", *sizes, "head.dtype=bf16", "trainer.devices=8").out
    tables = 1e8 / 8 * 512 * 2 * 2 / 2**30
    assert float(out.split("head memory: ")[1].split(" GiB")[0]) == pytest.approx(tables, rel=0.03)


def test_a_head_that_cannot_fit_is_refused_before_it_is_allocated(launcher):
    message = launcher.refused("dataset=synthetic", "dataset.num_classes=1e12")
    assert "per device" in message
    assert "head.dtype=bf16" in message


def test_check_build_takes_a_step_and_leaves_nothing(launcher):
    before = set(launcher.cwd.iterdir())
    faulty = ("check", "-cd", "conf", "model=faulty", *TINY)
    assert launcher(*faulty, FAULT="raise", FAULT_AT="1-1").out.startswith("ok")
    assert "planted" in launcher(*faulty, "--build", FAULT="raise", FAULT_AT="1-1", code=1).err
    (launcher.cwd / "conf/model/unsized.yaml").write_text(
        "{_target_: mine.Faulty, _args_: [[1, 8, 8], [4], 8, 0.0]}"
    )
    unsized = [each for each in faulty if not each.startswith("model")] + ["model=unsized"]
    assert "or --build" in launcher(*unsized).out
    assert launcher(*unsized, "--build").out == "ok\n"
    assert {path.name for path in set(launcher.cwd.iterdir()) - before} <= {"__pycache__"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "outputs"], "status: no such command. The commands are check, resume"),
        (["list-runs"], "list-runs: no such command."),
        (["train", "seed=1"], "To train, give launcher only the overrides."),
        (["sweep", "seed=0,1"], "To sweep, add -m"),
        (["trainer.batch_size", "8"], "trainer.batch_size: expected KEY=VALUE"),
        (["width", "=", "8"], "width: expected KEY=VALUE"),
    ],
)
def test_a_word_that_is_no_override_is_taken_for_a_command(launcher, arguments, message):
    assert message in launcher.refused(*arguments)
