"""Runs a user's tf.data pipeline: once to learn what it gives, and pass after pass in training.

Python code in a pipeline starts with NumPy's and Python's global generators seeded, so a resume is
exact only if no callback draws from them. Sequences are padded with zeros to the longest of all
splits. Validation and test pipelines are read once, into temporary files.
"""

import functools
import itertools
import random
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import console, internals
from trainer.base.device_names import HOST
from trainer.base.errors import RunError, UsageError
from trainer.cluster import discovery
from trainer.config import rules
from trainer.config.schema import Config
from trainer.data import Arrays, Examples, Split, join_arrays

from . import sequences
from .fingerprint import digest
from .pipeline_graph import PipelineGraph
from .sources import ragged
from .sources.cache import progress
from .sources.given_arrays import examples_of
from .sources.request import notify

_BLOCK_BYTES, _BLOCK_ROWS = 4 << 20, 256
# How much is looked at, where the whole is not.
_SURVEYED_ROWS, _SURVEYED_BYTES, _HEAD_ROWS = 4096, 256 << 20, 64
_GLANCED = 1024  # values of each variable


class Pipeline:
    """A pipeline's examples as blocks of NumPy rows, whether or not it batches them."""

    def __init__(self, dataset: tf.data.Dataset, name: str, split: str) -> None:
        """`name` is for messages."""
        self.name, self._split = name, split
        kinds = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)
        specs = [s for s in tf.nest.flatten(dataset.element_spec) if s != tf.NoneTensorSpec()]
        if not all(isinstance(spec, kinds) for spec in specs):
            raise UsageError(f"{name} gives data sets, not tensors. Add flat_map after `window`.")
        self.graph = PipelineGraph(dataset)
        if split == "train" and self.graph.samples_inside():
            raise UsageError(
                f"{name} has `shuffle` and `take` inside a function, and here that would draw the "
                "same examples in every pass. Use trainer.fit, which leaves it to TensorFlow."
            )
        copied = internals.variables_in(dataset) if self.graph.is_known else []
        self._copied = [(variable, _glance(variable)) for variable in copied]
        self._elements = int(dataset.cardinality())
        self.is_endless = self._elements == tf.data.INFINITE_CARDINALITY
        self.is_finite = self._elements >= 0
        first = next(self._elements_of(lambda copy: copy.take(1), 0), None)
        if first is None:
            raise UsageError(f"{name} is empty. Check its files, and its `filter` and `skip`.")
        arrays = [array for array in tf.nest.flatten(first) if array is not None]
        self.is_batched = self._has_batches(specs, arrays)
        fixed = (isinstance(s, tf.TensorSpec) and s.shape.is_fully_defined() for s in specs)
        rows = np.clip(_BLOCK_BYTES // (1 + sum(a.nbytes for a in arrays)), 1, _BLOCK_ROWS)
        self._joins = int(rows) if all(fixed) and not self.is_batched else None

    def check_variables(self) -> None:
        """It runs on its own copies of them, which no assignment reaches."""
        for variable, first in self._copied:
            if _glance(variable) != first:
                raise UsageError(
                    f"The variable {variable.name!r} has changed, and {self.name} would go on with "
                    "its first value. Read it in a layer or in a task's `augment` instead."
                )

    def blocks(self, seed: int = 0) -> Iterator[Examples]:
        """The first pass."""
        return (block for _, block in self.passes(seed, 1))

    def passes(self, seed: int, count: int | None) -> Iterator[tuple[int, Examples]]:
        """Each block with the number of its pass. One iterator makes them all, so draws go on."""

        def numbered(copy: tf.data.Dataset) -> tf.data.Dataset:
            return (copy.batch(self._joins) if self._joins else copy).enumerate().repeat(count)

        number = -1
        for place, element in self._elements_of(numbered, seed):
            number += int(place == 0)
            if not self.is_batched and not self._joins:
                element = tf.nest.map_structure(lambda a: a if a is None else a[None], element)
            yield number, examples_of(element, f"An element of {self.name}", rows=0)

    def _elements_of(self, extend: Callable[[Any], Any], seed: int) -> Iterator[Any]:
        if self.graph.runs_python:
            own = zlib.crc32(f"{self._split} {seed}".encode())
            random.seed(own)
            np.random.seed(own)
        with tf.device(HOST):
            iterator = iter(extend(self.graph.copy(seed, self._split)))
        for element in iterator:
            yield tf.nest.map_structure(self._as_array, element)

    def _as_array(self, tensor: Any) -> np.ndarray | None:
        if isinstance(tensor, tf.RaggedTensor | tf.SparseTensor):
            with tf.device(HOST):
                is_ragged = isinstance(tensor, tf.RaggedTensor)
                tensor = tensor.to_tensor() if is_ragged else tf.sparse.to_dense(tensor)
        if tensor is None or tensor.dtype != tf.string:
            return None if tensor is None else np.asarray(tensor)
        try:
            texts = [text.decode() for text in np.asarray(tensor.numpy(), object).flat]
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{self.name} gives the bytes {error.object[:20]!r}, which are not UTF-8 text. "
                "Parse records and decode images in a `map`."
            ) from None
        return np.array(texts, object).reshape(tensor.shape)

    def _has_batches(self, specs: list[Any], first: list[np.ndarray]) -> bool:
        if len({array.shape[:1] for array in first}) > 1 or not first[0].ndim:
            return False
        if (batched := self.graph.ends_batched()) is not None:
            return batched
        if all(array.ndim == 1 and array.dtype != object for array in first):
            return False
        shapes = [spec.shape for spec in specs]
        if all(s.rank and s[0] is None and s[1:].is_fully_defined() for s in shapes):
            return True
        if self.graph.reads_examples and all(s.rank and s[0] is not None for s in shapes):
            return False
        raise UsageError(
            f"{self.name} gives arrays of shape {', '.join(str(a.shape) for a in first)}, which "
            "may be one example or a batch. End it with .batch(N) if they are one example, and "
            "with .unbatch() if they are a batch."
        )

    def surveyed(self, whole: bool) -> "Survey":
        """Looks at a pass, or at its start. `whole` asks for all though no end is declared."""
        found, size = Survey(), 0
        to_the_end = self.is_finite or (whole and not self.is_endless)
        if to_the_end and not self.is_finite:
            notify(f"counting the examples of {self.name}. If it has no end, give --steps.")
        started = 0.0
        for block in progress(self.blocks(), "reading", unit=" blocks"):
            started = started or time.perf_counter()
            found.add(block, self.name)
            size += sum(array.nbytes for array in block.arrays())
            if not to_the_end and (found.rows > _SURVEYED_ROWS or size > _SURVEYED_BYTES):
                break
            if not self.is_finite and found.rows > ragged.MOST_ROWS:
                raise UsageError(
                    f"{self.name} has not ended after {ragged.MOST_ROWS:,} examples. Give --steps, "
                    "or declare its length with tf.data.experimental.assert_cardinality."
                )
        else:
            found.examples = found.rows
        found.seconds_per_example = (time.perf_counter() - started) / found.rows
        return found

    def start_digest(self) -> str | None:
        """A hash of the first examples. None if they differ from one reading to the next."""

        def read() -> str:
            blocks = itertools.islice(self.blocks(), 4 if self.is_batched or self._joins else 64)
            return digest(Examples(np.array([digest(block, None) for block in blocks])), None)

        first, is_governed = read(), self.graph.is_known and not self.graph.runs_python
        return first if is_governed or first == read() else None

    def check_padding(self, widths: dict[str, int]) -> None:
        if widths and not self.graph.pads_with_zeros():
            raise UsageError(
                f"{self.name} pads each batch to its own length, with a value other than 0. A step "
                "needs one shape, so give padded_batch its padded_shapes."
            )

    def check_fixed(self, first: Examples, widths: dict[str, int], flag: str) -> None:
        """Refuses to let the rows of the `first` pass stand for passes that have others."""

        def total(blocks: Iterator[Examples]) -> int:
            rows = (zip(*ragged.to_widths(b, widths).arrays(), strict=True) for b in blocks)
            return sum(map(_hash, itertools.chain.from_iterable(rows)))

        if self.graph.draws or total(iter([first])) != total(
            block for number, block in self.passes(0, 2) if number
        ):
            raise UsageError(
                f"{flag} reads {self.name} once, and its examples change from pass to pass, so one "
                "draw would be trained on for ever. Drop the flag, or move random changes to the "
                "task's `augment` and batch without drop_remainder."
            )


def _hash(row: tuple[Any, ...]) -> int:
    arrays = map(np.asarray, row)
    return hash(tuple(tuple(a.flat) if a.dtype.kind in "OU" else a.tobytes() for a in arrays))


@dataclass
class Survey:
    rows: int = 0  # that were seen
    examples: int | None = None  # in a pass, if its end was seen
    seconds_per_example: float = 0
    head: list[Examples] = field(default_factory=list)
    largest_block: int = 0
    labels: set[Any] = field(default_factory=set)  # where each example has one integer or word
    shapes: ragged.Shapes = field(default_factory=ragged.Shapes)
    contents: str = ""  # a hash of the rows that were seen

    def first_rows(self) -> Examples:
        return ragged.to_widths(self.head[0], self.shapes.widths())

    def add(self, block: Examples, name: str) -> None:
        rows, labels = len(block.arrays()[0]), block.labels
        if self.rows < _HEAD_ROWS:
            self.head.append(block)
        self.rows += rows
        self.largest_block = max(self.largest_block, rows)
        self.shapes.add(block, name)
        self.contents = digest(block, self.contents)
        if isinstance(labels, np.ndarray) and labels.dtype.kind in "biuO" and labels.size == rows:
            self.labels.update(labels.ravel().tolist())


class PipelineBatches:
    """A pipeline as the function of `Generated`: its passes end to end, cut into batches."""

    def __init__(
        self,
        pipeline: Pipeline,
        survey: Survey,
        widths: dict[str, int],
        as_split: Callable[[Examples], Split],
    ) -> None:
        """`as_split` checks padded rows, and converts their labels as the run's layout says."""
        self.survey, self._pipeline = survey, pipeline
        self._widths, self._as_split = widths, as_split
        first = ragged.to_widths(survey.head[0], widths)
        self._shapes = {key: array.shape[1:] for key, array in sequences.named(first).items()}
        self.head = as_split(self._joined(survey.head))
        self.first_pass: Split = _Lazy(survey.rows, self._read_first_pass)
        self.pass_size: int | None = None  # known once training has begun the second
        self._start = pipeline.start_digest()

    def __call__(self, batch_size: int, seed: int, steps: range) -> Iterator[Examples]:
        skipped, seen, pending, count = (steps.start - 1) * batch_size, 0, [], 0
        if skipped:
            console.say(f"resume   running the pipeline again past its first {skipped:,} examples")
        for number, block in self._pipeline.passes(seed, None):
            if number and not self.pass_size:
                self.pass_size = seen
            before, seen = seen, seen + len(block.arrays()[0])
            if seen <= skipped:
                continue
            pending.append(_rows(block, max(skipped - before, 0), None))
            count += len(pending[-1].arrays()[0])
            if count >= batch_size:
                rows, whole = self._joined(pending), count - count % batch_size
                split = self._converted(_rows(rows, 0, whole))
                yield from split.chunks(batch_size)
                pending, count = [_rows(rows, whole, None)], count - whole
        raise RunError(
            f"{self._pipeline.name} gave nothing when it was read again. Give from_generator a "
            "function that starts anew at each call."
        )

    def fingerprint(self) -> dict[str, str]:
        counted = {"all_train": str(self.survey.examples)} if self.survey.examples else {}
        whole = {"pass": self.survey.contents} if self._start and counted else {}
        return {"train": self._start or "unrepeatable"} | counted | whole

    def check_variables(self) -> None:
        self._pipeline.check_variables()

    def fitted(self, config: Config) -> Config:
        """The config to train with. It says what order the run gets, and how it resumes."""
        name, graph = self._pipeline.name, self._pipeline.graph
        order = "its own order" if graph.shuffles else "its own order, as it has no `shuffle`"
        notify(f"{name} is read in {order}. A resume runs it again from its start.")
        if self._start is None:
            cause = (
                "Seed the generators that its Python code draws from, each time that it starts."
                if graph.is_known
                else "It is too large to be seeded here: return its arrays, or read from files."
            )
            problem = f"{name} gives other examples each time that it starts"
            if discovery.is_wanted(config):
                raise UsageError(f"{problem}, so workers cannot share its batches. {cause}")
            console.warn(f"{problem}, so this run cannot be repeated or resumed exactly. {cause}")
        elif graph.runs_python:
            notify("it runs Python code, so a resume is exact only if that does the same again.")
        if not self._pipeline.is_batched:
            return config
        size = self.survey.largest_block
        is_all = size == self.survey.examples  # so its batches may be meant to be larger
        if size == config.batch_size or (is_all and size < config.batch_size):
            return config
        if rules.chosen(config, "batch_size"):
            raise UsageError(
                f"{name} makes batches of {size}, and --batch_size={config.batch_size}. Make them "
                "agree, drop the flag, or end the pipeline with .unbatch()."
            )
        notify(f"the batch size is {size}, as in the pipeline.")
        return config.replace(batch_size=size)

    def _joined(self, blocks: list[Examples]) -> Examples:
        padded = [ragged.to_widths(block, self._widths) for block in blocks]
        shapes = self._shapes
        for key, array in (item for block in padded for item in sequences.named(block).items()):
            if array.shape[1:] != shapes[key]:
                raise UsageError(
                    f"{self._pipeline.name} gives {key} of shape {array.shape[1:]}, and those seen "
                    f"at the start fit {shapes[key]}. Pad or cut all to one shape, as "
                    "padded_batch(padded_shapes=...) does."
                )
        return Examples(*(join_arrays(np.concatenate, each) for each in zip(*padded, strict=True)))

    def _converted(self, rows: Examples) -> Split:
        try:
            return self._as_split(rows)
        except UsageError as error:
            seen = self.survey.labels
            if not seen or not (new := set(rows.labels.ravel().tolist()) - seen):
                raise
            raise UsageError(
                f"{self._pipeline.name} gives labels such as {max(new)!r}, which its first "
                f"{self.survey.rows:,} examples lack. Name every class, as in "
                "trainer.Dataset(pipeline, class_names=...)."
            ) from error

    def _read_first_pass(self) -> Split:
        def blocks() -> Iterator[Examples]:
            left = self.survey.rows
            for _, block in self._pipeline.passes(0, None):
                yield self._joined([_rows(block, 0, left)])
                if (left := left - len(block.arrays()[0])) <= 0:
                    return

        return self._as_split(ragged.gathered(blocks(), self._pipeline.name, True)[0])


def _rows(block: Examples, start: int, stop: int | None) -> Examples:
    return block.map(lambda array: array[start:stop])


class _Lazy(Split):
    """Most tasks never read the examples that they may initialize themselves from."""

    def __init__(self, size: int, read: Callable[[], Split]) -> None:
        self._size, self._read = size, functools.cache(read)

    def __len__(self) -> int:
        return self._size

    def take(self, rows: np.ndarray) -> Examples:
        return self._read().take(rows)

    def all_labels(self) -> Arrays:
        return self._read().all_labels()


def _glance(variable: tf.Variable) -> bytes:
    return tf.io.serialize_tensor(tf.reshape(variable, [-1])[:_GLANCED]).numpy()
