"""Sliding windows: each holds a whole question and as much of its passage as fits."""

from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import chain

import numpy as np

from trainers.data.protocols import Indices
from trainers.data.ragged import Ragged
from trainers.domains.text.squad import Questions
from trainers.domains.text.tokens import Encoder, Tokens, extent


@dataclass(frozen=True)
class Windows:
    questions: Questions
    #: With the targets "passage" (its first token, and the one past its last) and "answer" (its
    #: first and last token; both 0 unless the window holds all of it).
    tokens: Tokens
    question_of: Indices
    #: The first character and the end of each of a window's passage tokens, in turn.
    characters: Ragged

    def text(self, window: int, first: int, last: int) -> tuple[str, int]:
        """What some tokens of a window spell, and where that starts in the passage."""
        offset, characters = self.tokens.targets["passage"][window, 0], self.characters[window]
        start, end = characters[2 * (first - offset)], characters[2 * (last - offset) + 1]
        text = self.questions[self.question_of[window]][1][start:end]
        return text.strip(), end - len(text.lstrip())


def slide(
    encoder: Encoder, questions: Questions, chosen: Indices, stride: int, training: bool
) -> Windows:
    """Training needs the answers' tokens, and prediction the tokens' characters."""
    ids, types, characters = Ragged(), Ragged("b"), Ragged()
    owners, passages, answers = array("q"), array("q"), array("q")
    for index, encoding in zip(chosen, encoder.whole(questions[i] for i in chosen), strict=True):
        parts, all_ids, all_types = encoding.sequence_ids, encoding.ids, encoding.type_ids
        question, passage = extent(parts, 0), extent(parts, 1)
        # A question may take half of the room.
        dropped = question[(encoder.max_tokens - parts.count(None)) // 2 :]
        before = [i for i in range(passage.start) if i not in dropped]
        after = range(passage.stop, len(parts))
        room = encoder.max_tokens - len(before) - len(after)
        offsets = encoding.offsets[passage.start : passage.stop]
        first, last = _answer_tokens(offsets, questions.span(index) if training else None)

        step = min(stride, room)
        for start in range(0, max(1, len(passage) - room + step), step):
            inside = passage[start : start + room]
            kept = [*before, *inside, *after]
            ids.append(all_ids[i] for i in kept)
            types.append(all_types[i] for i in kept)
            owners.append(index)
            passages.extend((len(before), len(before) + len(inside)))
            holds, shift = start <= first <= last < start + len(inside), len(before) - start
            answers.extend((first + shift, last + shift) if holds else (0, 0))
            characters.append(() if training else chain(*offsets[start : start + room]))
    targets = {"passage": np.reshape(passages, (-1, 2)), "answer": np.reshape(answers, (-1, 2))}
    return Windows(questions, encoder.tokens(ids, types, **targets), np.array(owners), characters)


def _answer_tokens(offsets: list[tuple[int, int]], span: tuple[int, int] | None) -> tuple[int, int]:
    if span is None:
        return -1, -1
    first = bisect_right(offsets, span[0], key=lambda token: token[1])
    return first, bisect_left(offsets, span[1], key=lambda token: token[0]) - 1
