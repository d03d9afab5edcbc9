import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from trainers.domains.text.classification import class_scores, correlations
from trainers.domains.text.question_answering import answer_scores


@pytest.mark.parametrize(
    ("names", "f1"),
    [
        (["0", "1"], {"pos_label": 1}),
        (["Yes", "no"], {"pos_label": 0}),
        (["ham", "spam"], {"average": "macro"}),
        (["a", "b", "c", "d"], {"average": "macro"}),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_class_scores_match_scikit_learn(names, f1, constant):
    truth, noise = np.random.default_rng(0).integers(min(3, len(names)), size=(2, 200))
    guesses = np.where(np.arange(200) % 2, truth, noise) * (not constant)
    assert class_scores(truth, guesses, names) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, guesses),
            "f1": metrics.f1_score(truth, guesses, **f1),
            "matthews": metrics.matthews_corrcoef(truth, guesses),
        }
    )


def test_correlations_match_scipy_with_ties():
    x, noise = np.random.default_rng(0).integers(5, size=(2, 50)).astype(float)
    expected = stats.pearsonr(x, x + noise)[0], stats.spearmanr(x, x + noise)[0]
    assert tuple(correlations(x, x + noise).values()) == pytest.approx(expected)


#: A guess, the answers, and (exact match, F1) from the official scripts of SQuAD 1.1 and 2.0.
OFFICIAL = [
    ("The Cat.", ["cat"], (1, 1), (1, 1)),
    ("cat cat dog", ["a cat", "cat cat cat"], (0, 2 / 3), (0, 2 / 3)),
    ("1,000 théâtres", ["1000\xa0Théâtres"], (1, 1), (1, 1)),
    ("the-cat", ["cat"], (0, 0), (0, 0)),
    ("the—cat", ["— cat"], (0, 0), (0, 0)),
    ("theatre an", ["atre"], (0, 0), (0, 0)),
    ("dog cat", ["cat dog"], (0, 1), (0, 1)),
    ("", ["cat"], (0, 0), (0, 0)),
    ("the", [".", "cat"], (1, 0), (0, 0)),
    ("", ["."], (1, 0), (1, 1)),
]


@pytest.mark.parametrize(("guess", "answers", "first", "second"), OFFICIAL)
def test_answers_score_as_the_official_scripts_have_it(guess, answers, first, second):
    assert tuple(answer_scores([guess], [answers]).values()) == pytest.approx(first)
    exact, f1 = second
    assert answer_scores([guess, "", "wrong"], [answers, [], []]) == pytest.approx(
        {
            "exact_match": (exact + 1) / 3,
            "f1": (f1 + 1) / 3,
            "has_answer/exact_match": exact,
            "has_answer/f1": f1,
            "no_answer/exact_match": 0.5,
        }
    )
