"""Hashes that tell one data set from another, wherever its files are."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer.data import Arrays, Examples, Split

from .sources.parts import as_floats, several_integers

_SAMPLE_ROWS = 64


def spread(split: Split) -> Examples:
    """A few examples from the first to the last: cheap, however large the split is."""
    return split.take(np.unique(np.linspace(0, len(split) - 1, _SAMPLE_ROWS).astype(np.int64)))


def digest(examples: Examples, size: int | None, as_targets: bool = False) -> str:
    """With `as_targets`, integer labels hash as the floats that run folders know them by."""
    state = hashlib.sha256(str(size).encode())
    _absorb(state, _hashed(examples, as_targets))
    return state.hexdigest()[:16]


def same(left: dict[str, Any], right: dict[str, Any]) -> bool:
    """Whether two runs' fingerprints agree. Only a run that read all its data hashed it all."""
    keys = (left.keys() | right.keys()) - {"all_train"} | (left.keys() & right.keys())
    return all(left.get(key) == right.get(key) for key in keys)


class Fingerprinted(Split):
    """Hashes a split when it is read from end to end, which then costs no extra reading."""

    def __init__(self, split: Split, as_targets: bool = False) -> None:
        self._split, self._as_targets = split, as_targets
        self.digest: str | None = None

    def __len__(self) -> int:
        return len(self._split)

    def take(self, rows: np.ndarray) -> Examples:
        return self._split.take(rows)

    def all_labels(self) -> Arrays:
        return self._split.all_labels()

    def chunks(self, rows: int = 4096) -> Iterator[Examples]:
        states: dict[int, Any] = {}  # one an array, so that the size of the chunks does not count
        for chunk in self._split.chunks(rows):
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
