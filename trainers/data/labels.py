"""Keeps two spellings of one label from becoming two classes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

from trainers.errors import InputError

# A whole number as a float prints. With three zeros, the mark may separate thousands.
_WHOLE_FLOAT = r"^(-?\d+)[.,](?:00?|0{4,})$"
_TRUTH = {"true": Decimal(1), "false": Decimal(0)}
_MISSING = ("NaN", "nan", "NULL", "<NA>", "#N/A")
_MISSING_AMONG_NUMBERS = (*_MISSING, "NA", "N/A", "n/a", "None", "null", "?")
_LIST = re.compile(r"\[.*\]|\(.*,.*\)|\{.*\}")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,3})?")


def label_key(label: str) -> str | Decimal:
    """Return a key that ignores a label's case, spaces, final period and spelling of a number."""
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    text = re.sub(r"(?<=\w)\.$", "", text)
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text


def merge_labels(labels: Iterable[str], source: object, exact: bool = False) -> dict[str, str]:
    """Map each label to the name of its class, which is its shortest spelling.

    Outer spaces and the `.0` of a whole number never tell classes apart, so such labels merge.
    Others that share a `label_key` are refused, since `a` and `A`, or `1.1` and `1.10`, may be
    one class or two. So is a label such as `NaN`.

    Args:
        labels: The labels as they are written, with or without repeats.
        source: The file or folder that has them, for the message.
        exact: Each spelling is a class of its own.
    """
    if exact:
        return {label: label for label in labels}
    first: dict[str | Decimal, tuple[str, str]] = {}
    names = {}
    for label in sorted(set(labels), key=lambda label: (len(label.strip()), len(label), label)):
        plain = re.sub(_WHOLE_FLOAT, r"\1", unicodedata.normalize("NFC", label.strip()))
        key = label_key(label)
        names[label], other = first.setdefault(_TRUTH.get(str(key), key), (label, plain))
        if other != plain:
            raise InputError(
                f"{source} has both the labels {names[label]!r} and {label!r}. If they are one "
                "class, spell them alike. If they are two, set dataset.exact_labels=true."
            )
    words = [plain for key, (_, plain) in first.items() if isinstance(key, str)]
    spellings = _MISSING_AMONG_NUMBERS if len(words) == 1 and len(first) > 2 else _MISSING
    if missing := [word for word in words if word in spellings]:
        raise InputError(
            f"{source} has the label {missing[0]}, which stands for a missing value. Remove those "
            "samples. If it is a class, set dataset.exact_labels=true."
        )
    return names


def refuse_lists(labels: Iterable[str], source: object) -> None:
    """Refuse labels such as `[1, 0, 1]`, of which each combination would become a class."""
    distinct = sorted({label.strip() for label in labels})
    if all(map(_LIST.fullmatch, distinct)):
        raise InputError(
            f"{source} has a list as each label, such as {distinct[0][:60]}, and a sample can't "
            "have several labels. Give each one class. If these are the names of classes, set "
            "dataset.exact_labels=true."
        )


def class_numbers(labels: Iterable[str], classes: Sequence[str]) -> list[int]:
    """Return the number of each label's class, in whatever spelling, or −1 if it has none."""
    exact = {name: number for number, name in enumerate(classes)}
    by_key = {label_key(name): number for name, number in exact.items()}
    return [exact[x] if x in exact else by_key.get(label_key(x), -1) for x in labels]
