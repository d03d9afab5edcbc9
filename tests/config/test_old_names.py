import re

import pytest

from launcher.cli import run_command
from launcher.config.keys import FOREIGN_NAMES
from launcher.config.schema import SETTINGS
from tests.composing import COMPOSER


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("--sample_ratio 0.1", "head.sample_rate="),
        ("--warmup_steps 500", "scheduler.warmup=500steps"),
        ("--micro-batch-size=4", "trainer.batch_size="),
        ("--do_lower_case", "model.lower_case=true"),
        ("--config x.json", "--from FILE"),
        ("sample_ratio=0.1", "head.sample_rate="),
        ("+trainer.num_epochs=3", "trainer.duration="),
    ],
)
def test_an_old_tools_flag_is_answered_with_our_key(capsys, typed, ours):
    assert run_command(typed.split()) == 2
    assert ours in capsys.readouterr().err


def test_the_answers_name_keys_and_options_that_exist():
    for key, value in re.findall(r"([a-z_.]+)=(\w*)", " ".join(FOREIGN_NAMES.values())):
        assert key in SETTINGS or value in ("NAME", *COMPOSER.search_path.options(key)), key
