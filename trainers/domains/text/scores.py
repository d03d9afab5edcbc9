"""The scores of GLUE and SQuAD."""

import math
import re
import string
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trainers.data.labels import label_key
from trainers.data.protocols import Indices

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
#: Of two classes, the one that F1 is about. Without one of these, F1 is the mean over classes.
_POSITIVE = (1, "true", "yes", "positive")


def class_scores(truth: Indices, guesses: Indices, names: Sequence[str]) -> dict[str, float]:
    actual, guessed, hits = (
        np.bincount(x, minlength=len(names)).astype(float)
        for x in (truth, guesses, truth[truth == guesses])
    )
    f1 = 2 * hits / np.maximum(actual + guessed, 1)
    positive = [i for i, name in enumerate(names) if label_key(name) in _POSITIVE]
    is_binary = len(names) == 2 and len(positive) == 1
    total = float(len(truth))
    spread = math.sqrt((total**2 - actual @ actual) * (total**2 - guessed @ guessed))
    return {
        "accuracy": hits.sum() / total,
        "f1": f1[positive[0]] if is_binary else f1[actual + guessed > 0].mean(),
        "matthews": (total * hits.sum() - actual @ guessed) / spread if spread else 0.0,
    }


def correlations(truth: NDArray[np.floating], guesses: NDArray[np.floating]) -> dict[str, float]:
    """NaN where one side is constant."""
    from scipy.stats import rankdata  # takes a second, and only regression needs it

    with warnings.catch_warnings(action="ignore"):
        return {
            "pearson": np.corrcoef(truth, guesses)[0, 1],
            "spearman": np.corrcoef(rankdata(truth), rankdata(guesses))[0, 1],
        }


def answer_scores(guesses: Sequence[str], answers: Sequence[Sequence[str]]) -> dict[str, float]:
    """By the rule of SQuAD 2.0 if any question has no answers, and otherwise by that of 1.1."""
    answerable = np.array([bool(given) for given in answers])
    version_2 = not answerable.all()
    exact, f1 = np.array(
        [
            _best_match(guess, given, version_2)
            for guess, given in zip(guesses, answers, strict=True)
        ]
    ).T
    scores = {"exact_match": exact.mean(), "f1": f1.mean()}
    if version_2 and answerable.any():
        scores |= {"has_answer/exact_match": exact[answerable].mean()}
        scores |= {"has_answer/f1": f1[answerable].mean()}
        scores |= {"no_answer/exact_match": exact[~answerable].mean()}
    return scores


def _best_match(guess: str, answers: Sequence[str], version_2: bool) -> tuple[float, float]:
    words, references = _words(guess), [_words(answer) for answer in answers]
    if version_2:
        references = [reference for reference in references if reference]
        if not references:
            return float(not words), float(not words)
    return float(words in references), max(_overlap(words, other) for other in references)


def _overlap(ours: list[str], theirs: list[str]) -> float:
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if shared else 0.0


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
