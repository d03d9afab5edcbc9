from trainers.data.holdout import hold_out_identities
from trainers.domains.images.dataset import Selection
from trainers.domains.images.generated import Glyphs
from trainers.domains.recognition.pairs import draw_pairs

STILL = dict.fromkeys(("flip", "rotate", "shift", "zoom", "shear", "brightness"), 0)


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
