"""Documents or conversations as examples: several are packed into each row, and none is split
unless it is longer than a row."""

import bisect
import collections
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Dataset, Examples, Split

FORMAT = "documents"  # in a data set's layout
TOKENS, POSITIONS = "tokens", "positions"  # the inputs
NOT_LEARNED = -1  # the label of a prompt's token, and of padding


class Tokenized(NamedTuple):
    """All documents, end to end."""

    tokens: np.ndarray
    is_learned: np.ndarray  # for each token
    ends: np.ndarray  # of each document


class Packed(Split):
    """A token's position counts from the start of its document, which tells the documents apart."""

    def __init__(self, text: Tokenized, documents: np.ndarray, context: int) -> None:
        self.text, self.documents, self.context = text, documents, context
        # A piece is the tokens that are inputs. Its labels are those one place later.
        starts = np.concatenate([[0], text.ends[:-1]])[documents]
        inputs = text.ends[documents] - starts - 1
        counts = -(-inputs // context)
        within = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * context
        lengths = np.minimum(np.repeat(inputs, counts) - within, context)
        rows = _best_fit(lengths, context)
        order = np.argsort(rows, kind="stable")
        self._starts, self._lengths = (np.repeat(starts, counts) + within)[order], lengths[order]
        self._firsts = np.searchsorted(rows[order], np.arange(rows.max(initial=-1) + 2))

    def __len__(self) -> int:
        return len(self._firsts) - 1

    @property
    def fill(self) -> float:
        """The share of the rows' places that are no padding."""
        return self._lengths.sum() / (len(self) * self.context)

    def take(self, rows: np.ndarray) -> Examples:
        tokens, positions = np.zeros((2, len(rows), self.context), np.int64)
        labels = np.full_like(tokens, NOT_LEARNED)
        for number, row in enumerate(rows):
            end = 0
            for piece in range(self._firsts[row], self._firsts[row + 1]):
                start, length = self._starts[piece], self._lengths[piece]
                own = self.text.tokens[start : start + length + 1].astype(np.int64)
                place = number, slice(end, end := end + length)
                tokens[place], positions[place] = own[:-1], np.arange(length)
                is_learned = self.text.is_learned[start + 1 : start + length + 1]
                labels[place] = np.where(is_learned, own[1:], NOT_LEARNED)
        return Examples({TOKENS: tokens, POSITIONS: positions}, labels)


def hold_out(dataset: Dataset, shares: dict[str, float], seed: int) -> Dataset:
    """Whole documents, and at least one for each split that has a share."""
    for stream, (name, share) in enumerate(shares.items()):
        train = dataset.train
        assert isinstance(train, Packed)
        if not share:
            continue
        count = max(round(share * len(train.documents)), 1)
        if count >= len(train.documents):
            raise UsageError(
                f"{dataset.name} has too few documents to hold out {share:g} of them. Give more, "
                f"or --{name}_split=0."
            )
        order = np.random.RandomState([seed, stream]).permutation(train.documents)
        held, rest = (
            Packed(train.text, np.sort(own), train.context) for own in np.split(order, [count])
        )
        dataset = replace(dataset, train=rest, **{name: held})  # type: ignore[arg-type]
    return dataset


def _best_fit(lengths: np.ndarray, context: int) -> np.ndarray:
    """Each piece's row. The longest go first, each to the row that it leaves least room in."""
    rows, count = np.empty(len(lengths), np.int64), 0
    with_room, rooms = collections.defaultdict[int, list[int]](list), list[int]()
    for piece in np.argsort(-lengths, kind="stable").tolist():
        at = bisect.bisect_left(rooms, length := int(lengths[piece]))
        if at < len(rooms):
            row = with_room[room := rooms[at]].pop()
            if not with_room[room]:
                del rooms[at]
        else:
            row, room, count = count, context, count + 1
        rows[piece] = row
        if left := room - length:
            if not with_room[left]:
                bisect.insort(rooms, left)
            with_room[left].append(row)
    return rows
