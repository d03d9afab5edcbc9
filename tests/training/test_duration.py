import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.command import TINY
from tests.composing import COMPOSER
from tests.training.building import trainer_of
from trainers.duration import Duration, Interval, Timeline
from trainers.errors import InputError

TIMELINE = Timeline.of("20epochs", samples=1050, global_batch=100)


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        (7, 7),
        ("500steps", 500),
        ("1 step", 1),
        ("180_000steps", 180000),
        ("20epochs", 200),
        ("0.5epochs", 5),
        ("1e6samples", 10000),
        ("101samples", 2),
        ("29%", 58),  # 0.29 * 200 is 57.99… in floating point
    ],
)
def test_lengths_in_steps(length, steps):
    assert TIMELINE.steps(length) == steps


def test_data_smaller_than_a_batch_is_refused():
    with pytest.raises(InputError, match=r"trainer\.batch_size"):
        Timeline.of("1epochs", samples=5, global_batch=8)


def test_an_interval_of_time_restarts_when_it_is_due():
    interval = Interval("1min", TIMELINE)
    assert [interval.due(1, t) for t in (59, 61, 120, 121)] == [False, True, False, True]


@given(st.text("0123456789.e+-_ %stepochamlin٣") | st.text())
def test_any_text_is_a_duration_or_our_own_error(text):
    try:
        message = f"{Duration.parse(text).amount >= 0}"
    except InputError as error:
        message = str(error)
    assert message == "True" or "not a duration" in message


@pytest.mark.parametrize(("samples", "steps"), [(64, 600), (8008, 1001)])
def test_the_default_length_covers_a_users_own_data(own_modules, samples, steps):
    assert COMPOSER.compose([])["trainer"]["duration"] == "auto"
    trainer = trainer_of("trainer.duration=auto", f"+dataset.size={samples}")
    assert trainer.settings.timeline.total_steps == steps


@pytest.mark.parametrize(("task", "steps"), [("classification", "2,400"), ("recognition", "600")])
def test_a_task_may_state_its_length_on_generated_data(launcher, task, steps):
    given = [text for text in TINY if not text.startswith("trainer.duration")]
    run = launcher.train(f"task={task}", "trainer.stop_after=1", "eval.every=null", base=given)
    assert f"{steps} steps" in run.result.err
