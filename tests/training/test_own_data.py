"""A user's own data set is read as a plain DataLoader would, or is refused by name."""

import gc
import os
import random
from collections import Counter, UserDict
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from tests.command import TINY, assert_same_run
from tests.fake_cuda import FakeCuda
from tests.project.own_data import Batched, Noisy, Shuffled
from tests.training.building import REGRESSION, trainer_of
from trainers.data.loader import Loader
from trainers.errors import InputError
from trainers.world import World

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


NOTES = (*REGRESSION, "task._target_=own_data.Notes", "trainer.batch_size=4")
SHUFFLED = (*REGRESSION, "task._target_=hooks.Witness", "dataset._target_=own_data.Shuffled")
SHUFFLED += (
    "trainer.batch_size=4",
    "trainer.duration=6steps",
    "trainer.devices=2",
    "eval.every=null",
)


def seen(launcher, name="seen"):
    return (launcher.cwd / name).read_text().split()


def batches(data, count, workers=0, collate=default_collate, seed=0, device=None):
    loader = Loader(World(device or torch.device("cpu")), collate, seed, 4, 1, workers)
    return [batch for (batch,) in loader.steps(data, 0, count)]


def test_held_generators_never_repeat_a_draw_and_resume_exactly(launcher):
    base = (*NOTES, "dataset._target_=own_data.Noisy", "trainer.duration=6steps")
    whole = launcher.train("trainer.workers=2", base=base, into="whole", SEEN="seen")
    assert len(seen(launcher)) == len(set(seen(launcher))) == 6 * 4 * 9
    run = launcher.train("trainer.stop_after=3", base=base, SEEN="again")
    launcher("resume", "run", SEEN="again")
    assert seen(launcher, "again") == seen(launcher)
    assert_same_run(run, whole)


def test_the_generators_of_many_joined_data_sets_are_seeded_too():
    data = ConcatDataset([Noisy(lazy=random.Random(7)) for _ in range(300)])
    first, again = (batches(data, 3, workers, collate=list) for workers in (0, 2))
    draws = [sample[0] for batch in first for sample in batch]
    assert draws == [sample[0] for batch in again for sample in batch]
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("task", ["recognition", "classification"])
def test_reading_leaves_a_generator_of_the_model_alone(task):
    trainer = trainer_of(f"task={task}", *TINY[:4], "trainer.batch_size=8", "eval.every=1")
    trainer.task.model.noise = random.Random(3)
    trainer.train_until(2)
    assert trainer.task.model.noise.random() == random.Random(3).random()


def test_a_batch_is_read_by_getitems(launcher):
    launcher.train(
        "dataset._target_=own_data.Batched", "trainer.duration=2steps", base=NOTES, SEEN="seen"
    )
    assert sorted(map(float, seen(launcher)[::3])) == [*range(8)]
    assert set(seen(launcher)[1::3]) == {"4.0"}


def test_getitems_is_reached_through_a_subset_and_bypasses_no_wrapper():
    class Wrapper:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return -1

        def __getattr__(self, name):
            return getattr(Batched(), name)

    (batch,) = batches(Subset(Batched(), [1, 3, 5, 7]), 1, collate=sorted)
    assert batch == [[1, 4], [3, 4], [5, 4], [7, 4]]
    assert batches(Wrapper(), 1, collate=list) == [[-1] * 4]


def test_a_workers_seed_follows_the_runs():
    def worker_seed(seed):
        return batches(range(4), 1, 1, lambda _: get_worker_info().seed, seed)

    assert worker_seed(0) == worker_seed(0) != worker_seed(1)


def test_lengths_that_mean_something_else_are_refused(launcher):
    given = ("dataset._target_=own_data.Corners", "+dataset.lengths=[10,14]")
    message = launcher.refused(*REGRESSION, *given)
    assert "`lengths` of Corners must be a number for each sample, but it is" in message


def test_attributes_that_the_job_has_no_use_for_are_left_alone(own_modules):
    attributes = ("test=true", "val=0.1", "name=mine", "targets=[a]", "augment=true", "grouped=g")
    given = ("dataset._target_=own_data.Corners", *(f"+dataset.{each}" for each in attributes))
    assert trainer_of(*given, "task._target_=own_data.Notes").progress.step == 0


@pytest.mark.parametrize(
    ("generator", "overrides", "cause"),
    [
        ("anew", [], "gives other samples each time"),
        ("anew", ["trainer.devices=1", "trainer.workers=2"], "gives other samples each time"),
        ("at_first", [], "each time that it is constructed"),
        ("unseeded", [], "seeded differently on each rank"),
        ("seeded", ["+dataset.splits=true"], "would all draw the same numbers"),
    ],
)
def test_a_stream_whose_split_cannot_be_told_must_declare_it(launcher, generator, overrides, cause):
    message = launcher.refused(*SHUFFLED, f"+dataset.generator={generator}", *overrides)
    assert cause in message
    assert "is_sharded = True" in message


def test_a_stream_that_declares_its_split_gives_each_sample_once(launcher):
    given = ("+dataset.generator=anew", "+dataset.splits=true", "+dataset.declares=true")
    launcher.train(*given, "trainer.workers=2", base=SHUFFLED, SEEN="seen")
    assert sorted(map(int, seen(launcher))) == [*range(48)]


@pytest.mark.parametrize(
    ("stream", "workers"),
    [
        (Shuffled("anew"), 1),
        (Shuffled("unseeded"), 2),
        (Shuffled("seeded", declares=True), 2),  # though it doesn't split itself
        (Shuffled("anew", splits=True, declares=True, padding=32), 2),
    ],
)
def test_an_epoch_of_a_shuffled_stream_has_each_sample_once(stream, workers):
    expected = Counter([*range(48), *[48] * workers * stream.padding])
    read = batches(stream, expected.total() // 4, workers)
    assert Counter(number for batch in read for number in batch["id"].tolist()) == expected


def test_a_validation_stream_must_declare_its_split_too(launcher):
    base = (*REGRESSION, "task._target_=own_data.ScoresShuffled", "trainer.devices=2")
    base += ("trainer.duration=1steps",)
    assert "is_sharded = True" in launcher.refused(*base)
    assert set(launcher.train(base=base, DECLARED="1").series("val/ids").values()) == {48}


@pytest.mark.parametrize(
    ("target", "remedy"),
    [("Module", "DataModule"), ("generator", "subclass torch"), ("splits", "the training split")],
)
def test_a_task_of_ones_own_needs_a_data_set_too(own_modules, target, remedy):
    with pytest.raises(InputError, match=remedy):
        trainer_of(f"dataset._target_=own_data.{target}")


@pytest.mark.parametrize("kind", [list, Shuffled])
def test_a_forked_reader_never_frees_its_parents_garbage(tmp_path, kind):
    """Under CUDA it may hold a pinned batch, which only the parent can free."""

    class Pinned:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    class Collecting(Shuffled):
        def sample(self, number):
            gc.collect()
            return number

    gc.disable()
    try:
        cycle = SimpleNamespace(batch=Pinned())
        cycle.itself = cycle
        del cycle
        if kind is list:
            batches([0] * 4, 1, workers=1, collate=lambda _: gc.collect())
        else:
            batches(Collecting("seeded"), 1, workers=2)
    finally:
        gc.enable()
    gc.collect()
    assert os.listdir(tmp_path) == [str(os.getpid())]


def test_a_batch_with_expanded_tensors_can_be_pinned():
    def collate(samples):
        positions = torch.arange(3).expand(len(samples), 3)
        return positions, UserDict(positions=positions)

    with FakeCuda() as gpu:
        with pytest.raises(RuntimeError, match="single memory location"):
            pin_memory(collate(range(4)))
        (batch,) = batches(range(4), 1, collate=collate, device=gpu.device)
        alone, within = pin_memory(batch)
    assert alone.tolist() == within["positions"].tolist() == [[0, 1, 2]] * 4
