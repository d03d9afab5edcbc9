from collections import Counter
from contextlib import closing

import pytest
import torch
from torch.utils.data import default_collate, get_worker_info

from tests.command import Run, assert_same_run
from tests.project.hooks import Buffered, Numbers, Remembering, Shuffling
from tests.training.building import REGRESSION, trainer_of
from trainers.data.loader import Loader
from trainers.errors import InputError
from trainers.world import World

STREAM = ("task._target_=hooks.Witness", "dataset._target_=hooks.Numbers")


def read(data, steps, workers, saved=None):
    loader = Loader(World(torch.device("cpu")), default_collate, 0, 4, 1, workers)
    if saved:
        loader.stream.load(saved)
    with closing(loader.steps(data, 0, steps)) as loaded:
        samples = [pair for (x,) in loaded for pair in zip(x["id"].tolist(), x["x"].tolist())]  # noqa: B905
    return samples, loader.stream.merged([loader.stream.positions])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("kind", "split", "parts", "workers"),
    [
        (Shuffling, "", None, 0),
        (Remembering, "", None, 3),
        (Shuffling, "worker", None, 2),
        (Remembering, "worker", 2, 3),
    ],
)
def test_an_epoch_has_each_sample_once_and_a_resume_goes_on(kind, split, parts, workers):
    whole, _ = read(kind(24, split, parts), 15, workers)
    for epoch in (whole[:24], whole[24:48]):
        assert sorted(number for number, _ in epoch) == [*range(24)]
    assert whole[:24] != whole[24:48]
    for stop, later_workers in ((5, workers), (6, 2), (7, 0)):
        first, saved = read(kind(24, split, parts), stop, workers)
        assert first + read(kind(24, split, parts), 15 - stop, later_workers, saved)[0] == whole


def test_a_stream_with_state_is_not_read_again_and_a_short_batch_is_filled_up():
    first, saved = read(Remembering(22), 5, 0)
    rest, _ = read(data := Remembering(22), 1, 0, saved)
    assert data.made == 1 + 4
    assert sorted(number for number, _ in (first + rest)[:22]) == [*range(22)]


@pytest.mark.parametrize("kind", [Numbers, Buffered])
def test_a_resume_reads_the_epoch_again_where_no_state_will_do(kind):
    first, saved = read(kind(24), 8, 0)
    assert first + read(kind(24), 6, 0, saved)[0] == read(kind(24), 14, 0)[0]


def test_a_worker_with_a_shorter_part_does_not_repeat_it_more_often():
    class Uneven(Numbers):
        def own(self):
            return [range(16), range(16, 24)][get_worker_info().id]

    whole, _ = read(Uneven(), 18, 2)
    assert Counter(number for number, _ in whole) == dict.fromkeys(range(24), 3)
    first, saved = read(Uneven(), 5, 2)
    assert first + read(Uneven(), 13, 2, saved)[0] == whole


def test_the_image_tasks_train_on_a_stream(own_modules):
    given = ("task=classification", "dataset=line", "dataset._target_=hooks.Pictures", "debug=fast")
    trainer = trainer_of(*given, "model.widths=[2]", "trainer.batch_size=4")
    trainer.train_until(3)
    assert trainer.progress.metrics["train/loss"] > 0


def test_a_stream_that_does_not_start_again_is_refused():
    class Spent(Numbers):
        def __iter__(self):
            return super().__iter__() if self.epoch == 0 else iter(())

    with pytest.raises(InputError, match="Spent gave no samples in epoch 2"):
        read(Spent(6), 2, 0)


def test_two_ranks_share_a_stream_and_one_device_continues_it(launcher):
    base = (*REGRESSION, *STREAM, "trainer.batch_size=4", "trainer.duration=5steps", "eval.every=5")
    run = launcher.train(
        "trainer.devices=2", "trainer.workers=2", "trainer.stop_after=3", base=base, SEEN="seen"
    )
    launcher("resume", "run", "trainer.devices=1", "trainer.workers=0", SEEN="seen")
    assert Counter((launcher.cwd / "seen").read_text().split()) == Counter(map(str, range(40)))
    assert set(run.series("val/sum").values()) == {sum(range(23))}


def test_a_stream_that_splits_itself_is_not_split_again(launcher):
    base = (*REGRESSION, *STREAM, "+dataset.split=rank", "trainer.batch_size=4")
    base += ("trainer.duration=5steps", "trainer.devices=2", "trainer.workers=2", "eval.every=5")
    whole = launcher.train(base=base, into="whole", SEEN="seen")
    assert Counter((launcher.cwd / "seen").read_text().split()) == Counter(map(str, range(40)))
    assert set(whole.series("val/sum").values()) == {sum(range(23))}
    launcher.train("trainer.stop_after=3", base=base)
    assert "split itself among 2" in launcher("resume", "run", "trainer.devices=1", code=2).err
    launcher("resume", "run")
    assert_same_run(Run(launcher.cwd / "run"), whole)


def test_lengths_in_tokens_follow_what_the_task_counts(launcher):
    lengths = ("trainer.duration=2e3tokens", "eval.every=500tokens", "log.every=1")
    run = launcher.train(*STREAM, *lengths, base=REGRESSION, SEEN="seen")
    seen = torch.tensor([*map(int, (launcher.cwd / "seen").read_text().split())])
    tokens = seen.view(-1, 8).sum(1).cumsum(0).tolist()
    assert [*run.series("tokens").values()] == tokens
    assert tokens[-2] < 2000 <= tokens[-1]
    passed = [1 + sum(count < mark for count in tokens) for mark in (500, 1000, 1500, 2000)]
    assert [*run.series("val/sum")] == [0, *passed]
    rates = [*run.series("lr").values()]
    assert rates[-1] < max(rates) / 10


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*STREAM, "trainer.duration=2epochs"], "the stream has no __len__"),
        ([*STREAM, "trainer.duration=auto"], "give the run's length"),
        ([*STREAM, "+dataset.size=0"], "gave no samples"),
        (["eval.every=100tokens"], "eval.every: Regression counts samples, not tokens"),
    ],
)
def test_lengths_that_the_data_or_the_task_lack_are_refused(own_modules, overrides, message):
    with pytest.raises(InputError, match=message):
        trainer_of(*overrides).train_until(1)
