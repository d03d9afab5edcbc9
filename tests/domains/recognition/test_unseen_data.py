"""The people to validate on are never trained on."""

import shutil

import numpy as np
import pytest

from tests.domains.images.formats import noise, write_files, write_people
from tests.unseen import SHORT, held_out, trained_on
from trainers.domains.images.dataset import Selection
from trainers.domains.images.generated import Glyphs
from trainers.domains.recognition.pairs import draw_pairs
from trainers.domains.recognition.task import hold_out_identities

STILL = dict.fromkeys(("flip", "rotate", "shift", "zoom", "shear", "brightness"), 0)

NETWORK = (*SHORT, "dataset.image_size=8", "model.widths=[4]", "model.embedding_size=8")
FOLDER = (*NETWORK, "dataset=image_folder", "dataset.path=people")


@pytest.mark.parametrize("task", ["recognition", "classification"])
def test_removing_people_moves_no_other_image(launcher, task):
    write_people(launcher.cwd / "people", 40, each=3)
    settings = (f"task={task}", "dataset.holdout=0.25")
    before = held_out(launcher.train(*settings, base=FOLDER))
    gone = ("p00", before[1][:3])
    for name in set(gone):
        shutil.rmtree(launcher.cwd / "people" / name)
    after = held_out(launcher.train(*settings, base=FOLDER, into="next"))
    assert after == [name for name in before if not name.startswith(gone)]
    assert len(after) > 4


def test_a_fine_tune_validates_on_nobody_that_its_source_trained_on(launcher):
    write_people(launcher.cwd / "people", 40)
    first = held_out(launcher.train("dataset.holdout=0.2", base=FOLDER))
    shutil.rmtree(launcher.cwd / "people" / first[0])
    larger = ("weights=run", "dataset.holdout=0.6", "trainer.duration=2steps")
    second = launcher.train(*larger, "trainer.stop_after=1", base=FOLDER, into="second")
    assert held_out(second) == first[1:]
    shutil.rmtree(launcher.cwd / "run")
    launcher("resume", "second")
    assert held_out(second) == first[1:]
    for name in first[2:]:
        shutil.rmtree(launcher.cwd / "people" / name)
    assert "was trained on these identities" in launcher.refused(*FOLDER, "weights=second")


def test_people_with_one_image_do_not_swell_the_hold_out(launcher):
    rows = [f"a.jpg {person}" for person in range(500) for _ in range(20 if person < 40 else 1)]
    write_files(launcher.cwd / "data", {"a.jpg": noise(0), "label.txt": "\n".join(rows).encode()})
    run = launcher.train("dataset=image_list", "dataset.path=data", base=NETWORK)
    assert 2 <= len(held_out(run)) <= 8
    assert trained_on(run) == 1260 - 20 * len(held_out(run))


def test_the_limit_of_auto_lets_nobody_replace_one_who_is_removed():
    def held(names):
        return hold_out_identities(np.arange(len(names)).repeat(50), names, "auto").names()

    names = [f"person {number}" for number in range(6000)]
    before = held(names)
    assert 100 <= len(before) <= 200
    assert held([name for name in names if name not in before[:5]]) == before[5:]


def test_copies_of_training_images_are_counted(launcher):
    write_people(launcher.cwd / "people", 4)
    write_files(launcher.cwd / "val", {f"q{n % 2}/{n}.jpg": noise(n + 7) for n in range(4)})
    run = launcher.train("dataset.val_path=val", base=FOLDER)
    assert "1 of its 4 images are copies of training images" in run.result.err


def test_held_out_identities_are_unseen_and_paired_truthfully():
    data = Glyphs(30, 4, 8, 0, STILL)
    holdout = hold_out_identities(data.labels, None, 0.2)
    train, held = (Selection(data, x, data.labels[x]) for x in (holdout.kept, holdout.held))
    assert len(set(data.labels[held.indices])) == 6
    assert not set(data.labels[held.indices]) & set(data.labels[train.indices])
    assert len(set(train.labels)) == 24
    pairs = draw_pairs("val", held, held.labels)
    first, second = pairs.images.labels[pairs.members.T]
    assert ((first == second) == pairs.same).all()
    assert len({frozenset(pair) for pair in pairs.members.tolist()}) == len(pairs.same) == 2 * 6 * 6
