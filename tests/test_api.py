import subprocess
import sys

import pytest
from omegaconf import OmegaConf

import launcher as package
from tests.command import TINY

# With no `if __name__ == "__main__"`, as people write scripts.
SCRIPT = f"""
import sys
import launcher

cfg = launcher.compose(*{TINY}, "model=faulty", config_dir="conf")
cfg.optimizer.lr = 3e-4
first = launcher.run(cfg)
assert (first.status, first.config.optimizer.lr) == ("finished", 3e-4)
assert launcher.load_run(first.dir) == first

second = launcher.run(launcher.load_config(first.dir / "config.yaml"))
assert second.dir != first.dir
assert second.metrics["train/loss"] == first.metrics["train/loss"]

import os
os.environ["FAULT"] = "SIGKILL"
failed = launcher.run(cfg)
assert failed.status == "failed" and "SIGKILL" in failed.error

cfg.trainer.batch_size = 999
try:
    launcher.run(cfg)
except ValueError as error:
    print(error)
assert "torch" not in sys.modules
"""


def test_a_script_runs_several_jobs(launcher):
    (launcher.cwd / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=launcher.cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("trainer.batch_size: the global batch is 999")


def test_a_config_is_edited_saved_and_loaded_with_omegaconf(tmp_path):
    config = package.compose("optimizer=adamw", "amp=bf16")
    config.optimizer.lr = 3e-4
    OmegaConf.save(config, tmp_path / "saved.yaml")
    assert package.load_config(tmp_path / "saved.yaml") == config
    assert package.load_config(tmp_path / "saved.yaml", "seed=1").seed == 1
    with pytest.raises(AttributeError):
        config.optimizer.lrr = 1


def test_mistakes_raise_value_error():
    with pytest.raises(ValueError, match="Did you mean seed"):
        package.compose("sed=1")
    config = package.compose()
    config.optimizer.lr = -1
    with pytest.raises(ValueError, match=r"optimizer\.lr"):
        package.run(config)
