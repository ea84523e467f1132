"""Hashes that tell one data set from another, wherever its files are."""

import collections
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data import Arrays, Examples, Split

from .sources import cache
from .sources.parts import Subset, as_floats, several_integers

_SAMPLE_ROWS = 64
_OF_SAMPLES = {"train", "validation", "test"}  # the keys that every fingerprint has, for its splits
_MOST_LABEL_BYTES = 1 << 28


def spread(split: Split, rows: int = _SAMPLE_ROWS) -> Examples:
    """A few examples from the first to the last: cheap, however large the split is."""
    return split.take(np.unique(np.linspace(0, len(split) - 1, rows).astype(np.int64)))


def digest(examples: Examples, size: int | str | None, as_targets: bool = False) -> str:
    """With `as_targets`, integer labels hash as the floats that a task's loss gets."""
    state = hashlib.sha256(str(size).encode())
    _absorb(state, _hashed(examples, as_targets))
    return state.hexdigest()[:16]


def same(left: Mapping[str, Any], right: Mapping[str, Any]) -> bool:
    """Whether two fingerprints have the same splits, and agree in each hash that both know."""
    if left.keys() & _OF_SAMPLES != right.keys() & _OF_SAMPLES:
        return False
    pairs = ((left[key], right[key]) for key in left.keys() & right.keys())
    return all(one == other or None in (one, other) for one, other in pairs)


def of_all(split: Split, rows: int, as_targets: bool) -> str | None:
    """It reads the whole split, so many rows at a time."""
    hashed = split if isinstance(split, Fingerprinted) else Fingerprinted(split, as_targets)
    collections.deque(() if hashed.digest else hashed.chunks(rows), 0)
    return hashed.digest


def of_labels(split: Split) -> str | None:
    """None unless they can be had without the inputs, and fit in memory."""
    source = split
    while isinstance(source, Fingerprinted | Subset):
        source = source.split
    first = Examples(split.take(np.arange(1)).labels).arrays()
    size = len(source) * sum(array.nbytes for array in first)
    if type(source).all_labels is Split.all_labels or not 0 < size <= _MOST_LABEL_BYTES:
        return None
    return digest(Examples(split.all_labels()), None)


def of_files(files: Sequence[Path]) -> str:
    """Of their bytes. The cache keeps it for as long as they stay untouched."""

    def build(_: Path) -> dict[str, Any]:
        state = hashlib.sha256()
        for path in cache.progress(files, "Hashing", unit=" files"):
            with path.open("rb") as file:
                state.update(hashlib.file_digest(file, "sha256").digest())
        return {"digest": state.hexdigest()[:16]}

    return cache.cached("digest", files, None, build)[1]["digest"]


class Fingerprinted(Split):
    """Hashes a split when it is read from end to end, which then costs no extra reading."""

    def __init__(self, split: Split, as_targets: bool = False) -> None:
        self.split, self._as_targets = split, as_targets
        self.digest: str | None = None

    def __len__(self) -> int:
        return len(self.split)

    def take(self, rows: np.ndarray) -> Examples:
        return self.split.take(rows)

    def all_labels(self) -> Arrays:
        return self.split.all_labels()

    def chunks(self, rows: int = 4096) -> Iterator[Examples]:
        states: dict[int, Any] = {}  # one an array, so that the size of the chunks does not count
        for chunk in self.split.chunks(rows):
            arrays = [] if self.digest else _hashed(chunk, self._as_targets).arrays()
            for number, array in enumerate(arrays):
                states.setdefault(number, hashlib.sha256()).update(_bytes(array))
            yield chunk
        if states:
            self.digest = hashlib.sha256(b"".join(s.digest() for s in states.values())).hexdigest()[
                :16
            ]


def _hashed(examples: Examples, as_targets: bool) -> Examples:
    if as_targets and several_integers(examples.labels):
        return examples._replace(labels=as_floats(examples.labels))
    return examples


def _absorb(state: Any, examples: Examples) -> None:
    if isinstance(examples.labels, dict) or examples.weights is not None:  # which array is which
        roles = [sorted(field) if isinstance(field, dict) else field is None for field in examples]
        state.update(str(roles).encode())
    for array in examples.arrays():
        state.update(str(array.shape).encode())
        state.update(_bytes(array))


def _bytes(array: np.ndarray) -> Any:
    if array.dtype.kind in "OSU":
        return "".join(f"{item}\0" for item in array.flat).encode(errors="replace")
    return np.ascontiguousarray(array).data
