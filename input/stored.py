"""Examples as the step takes them: encoded once by the task, and in compact types."""

import functools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from trainer import structures
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.batching import Batched
from trainer.data import Arrays, ArraySplit, Examples, Split, map_arrays
from trainer.task import Task

from .sources import ragged
from .sources.array_parts import check_weights
from .sources.parts import FloatTargets
from .windows import Windows

_CHUNK_BYTES = 16 << 20


class Storer:
    """Turns raw examples into stored ones."""

    def __init__(self, task: Task, precision: str) -> None:
        self._task = task
        self._float = np.float64 if precision == "float64" else np.float32
        self.encodes = getattr(task.encode, "__func__", None) is not Task.encode
        self._preprocess = task._preprocess_texts

    def is_costly_for(self, examples: Examples) -> bool:
        """Whether these are to be stored once, and not at each reading."""
        return self.encodes or self._are_preprocessed(examples)

    def _are_preprocessed(self, examples: Examples) -> bool:
        kinds = (array.dtype.kind for array in Examples(examples.inputs).arrays())
        return self._preprocess is not None and any(kind in "OSU" for kind in kinds)

    def __call__(self, examples: Examples) -> Examples:
        if self._preprocess and self._are_preprocessed(examples):
            with tf.device(HOST):
                made = self._preprocess(*map(structures.nested, examples.map(tf.constant)))
            examples = Examples(*(map_arrays(np.asarray, structures.by_position(e)) for e in made))
        inputs, weights = map_arrays(self._compact, examples.inputs), examples.weights
        # A user's own split is not read ahead of time, so its weights are checked here.
        rows = len(examples.arrays()[0])
        check_weights(weights, examples.labels, rows, "Among some rows read, weights")
        if self.encodes:
            with tf.device(HOST):
                encoded = self._task.encode(structures.nested(map_arrays(tf.constant, inputs)))
            encoded = structures.by_position(tf.nest.map_structure(np.asarray, encoded))
            inputs = map_arrays(self._compact, encoded)
        return Examples(
            inputs,
            map_arrays(self._compact_labels, examples.labels),
            map_arrays(lambda array: array.astype(self._float, copy=False), weights),
        )

    def split(self, raw: Split) -> Split:
        if isinstance(raw, Batched):
            return _StoredBatches(raw, self)
        if not isinstance(raw, Windows):
            return _Stored(raw, self)
        if self.encodes:
            raise UsageError(
                "The task's `encode` would store every window of the corpus, which is token ids "
                "already. Do that work in `prepare`, or cut the text with --tokenizer."
            )
        return raw

    def _compact_labels(self, array: np.ndarray) -> np.ndarray:
        """Of the integers, a GPU's variables can hold and gather uint8 and int64."""
        if array.dtype.kind in "iu" and array.dtype != np.uint8:
            return array.astype(np.int64, copy=False)
        return self._compact(array)

    def _compact(self, array: np.ndarray) -> np.ndarray:
        if array.dtype in (np.float32, np.float64):
            return array.astype(self._float, copy=False)
        if array.dtype.kind in "SU":
            return array.astype(object)
        # A GPU has no kernels for int32 variables.
        return array.astype(np.int64) if array.dtype == np.int32 else array


def with_float_targets(split: Split, precision: str) -> Split:
    """A stored split with its labels in the run's floats, as `DataSpec.float_targets` asks."""
    return FloatTargets(split, np.float64 if precision == "float64" else np.float32)


class _Stored(Split):
    def __init__(self, raw: Split, storer: Storer) -> None:
        self._raw, self._storer = raw, storer
        self._encoded: Split | None = None

    @functools.cached_property
    def _is_costly(self) -> bool:
        return self._storer.is_costly_for(self._raw.take(np.arange(1)))

    def __len__(self) -> int:
        return len(self._raw)

    def take(self, rows: np.ndarray) -> Examples:
        if self._is_costly:
            return self.encoded().take(rows)
        return self._storer(self._raw.take(rows))

    def all_labels(self) -> Arrays:
        return self._raw.all_labels()

    def chunks(self, rows: int = 4096) -> Iterator[Examples]:
        return (
            self.encoded().chunks(rows)
            if self._is_costly
            else map(self._storer, self._raw.chunks(rows))
        )

    def encoded(self) -> Split:
        if self._encoded is None:
            self._encoded = ArraySplit(self._encode_all())
        return self._encoded

    def _encode_all(self) -> Examples:
        """Into temporary files, as the result may be larger than memory."""
        whole, start = None, 0
        with tqdm(
            total=len(self), desc="encoding", unit=" rows", leave=False, disable=None, delay=1
        ) as bar:
            for chunk in map(self._storer, self._raw.chunks()):
                whole = whole or chunk.map(lambda array: ragged.scratch(array, len(self)))
                count = len(chunk.arrays()[0])
                for target, array in zip(whole.arrays(), chunk.arrays(), strict=True):
                    if array.shape != (count, *target.shape[1:]):
                        raise UsageError(
                            f"The task's `encode` gave shape {array.shape} after rows of shape "
                            f"{target.shape[1:]}. Pad or cut every example to one size."
                        )
                    target[start : start + count] = array
                start += count
                bar.update(count)
        assert whole is not None
        return whole


class _StoredBatches(_Stored, Batched):
    _raw: Batched

    def take(self, rows: np.ndarray) -> Examples:
        return self._storer(self._raw.take(rows))

    def batches(self) -> Iterator[Examples]:
        return map(self._storer, self._raw.batches())


def chunk_rows(sample: Examples) -> int:
    return int(np.clip(_CHUNK_BYTES / sample.bytes_per_example(), 1, 65536))
