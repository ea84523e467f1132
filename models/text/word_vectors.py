"""The mean of a text's GloVe or word2vec vectors, frozen or fine-tuned."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from trainer import Split, UsageError
from trainer.base import console
from trainer.base.encoding import UNICODE

from . import vector_files, words
from .classifier import EMBEDDING, Head, OnFrozenVectors, TextClassifier
from .layers import BagOfWords

_UNKNOWN = -1
_COPY_ROWS = 1 << 16


class FrozenVectors(OnFrozenVectors):
    """The table serves `encode` alone, so neither the step nor a checkpoint holds it."""

    def __init__(
        self,
        head: Head,
        path: Path,
        max_vectors: int | None = None,
        member: str | None = None,
        encoding: str | None = None,
    ) -> None:
        vectors = vector_files.read(path, member, max_vectors, encoding)
        self.vocabulary, self.recorded_args = _vocabulary(vectors.words), _recorded(vectors)
        # A variable, because an export could not hold a constant of more than 2 GB.
        self.table = tf.Variable(tf.zeros(vectors.table.shape), trainable=False, name="vectors")
        _copy(vectors.table, self.table, 0)
        self._path, self._known, self._seen = path, 0, 0
        super().__init__(head, vectors.table.shape[1], vectors.checksum)

    def encode(self, texts: tf.Tensor) -> tf.Tensor:
        found = words.split(texts)
        rows = _look_up(self.vocabulary, found.values)
        known = rows != _UNKNOWN
        if tf.executing_eagerly():
            self._known += int(np.count_nonzero(known))
            self._seen += len(known)
        owners = tf.boolean_mask(found.value_rowids(), known)
        return tf.sparse.segment_mean(
            self.table, tf.boolean_mask(rows, known), owners, num_segments=found.nrows()
        )

    def initialize(self, train: Split) -> None:
        super().initialize(train)
        _tell_of_coverage(self._path, self._known, self._seen, "are left out")


class TunedVectors(TextClassifier):
    """The table's rows are the padding, the file's vectors, and `buckets` for the other words."""

    def __init__(
        self,
        head: Head,
        path: Path,
        max_vectors: int | None = None,
        member: str | None = None,
        max_words: int = words.MAX_WORDS,
        buckets: int = 1 << 15,
        embedding_rate: float = 1.0,
        encoding: str | None = None,
    ) -> None:
        vectors = vector_files.read(path, member, max_vectors, encoding)
        self.vocabulary, self.recorded_args = _vocabulary(vectors.words), _recorded(vectors)
        self.max_words, self.buckets, self.embedding_rate = max_words, buckets, embedding_rate
        self._path, (self._size, dim) = path, vectors.table.shape
        embedding = BagOfWords(1 + self._size + buckets, dim, name=EMBEDDING)
        inputs = keras.Input((None,), dtype="int64")
        super().__init__(head, inputs, embedding, vectors.checksum)
        _copy(vectors.table, embedding.table.embeddings.value, 1)

    def encode(self, texts: tf.Tensor) -> tf.Tensor:
        found = words.split(texts)
        rows = _look_up(self.vocabulary, found.values)
        spare = self._size + tf.strings.to_hash_bucket_fast(words.fold(found.values), self.buckets)
        ids = 1 + tf.where(rows == _UNKNOWN, spare, rows)
        return words.padded(found.with_values(ids), self.max_words)

    def initialize(self, train: Split) -> None:
        super().initialize(train)
        seen = unknown = 0
        for chunk in train.chunks():
            seen += int(np.count_nonzero(chunk.inputs))
            unknown += int(np.count_nonzero(chunk.inputs > self._size))
        _tell_of_coverage(self._path, seen - unknown, seen, "are hashed and learned")
        words.tell_of_cuts(train)


def _recorded(vectors: vector_files.Vectors) -> dict[str, str]:
    """A run keeps a code page, as another chardet may find another, and so other words."""
    return {} if vectors.encoding in UNICODE else {"encoding": vectors.encoding}


def _vocabulary(listed: list[str]) -> tf.lookup.StaticHashTable:
    rows = tf.range(len(listed), dtype=tf.int64)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(listed, rows), _UNKNOWN)


def _look_up(vocabulary: tf.lookup.StaticHashTable, found: tf.Tensor) -> tf.Tensor:
    """Each word's row as it is written, or else in lower case."""
    rows = vocabulary.lookup(found)
    return tf.where(rows == _UNKNOWN, vocabulary.lookup(words.lower(found)), rows)


def _copy(source: np.ndarray, target: tf.Variable, first: int) -> None:
    """In parts, so that memory never holds a table of gigabytes twice."""
    for start in range(0, len(source), _COPY_ROWS):
        part = tf.constant(source[start : start + _COPY_ROWS], target.dtype)
        target[first + start : first + start + len(part)].assign(part)


def _tell_of_coverage(path: Path, known: int, seen: int, fate: str) -> None:
    if not known:
        raise UsageError(
            f"{path} has no vector for any word of the training texts. Use vectors of their "
            "language, or drop --embeddings."
        )
    console.say(f"text     {path.name} has {known / seen:.0%} of the words; the others {fate}")
