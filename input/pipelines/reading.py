"""Reads a pipeline's elements as NumPy rows, pass after pass, from its start or a checkpoint.

Python code in a pipeline starts with NumPy's and Python's global generators seeded, so a resume is
exact only if no callback draws from them.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer import structures
from trainer.base import data_internals
from trainer.base.device_names import HOST
from trainer.base.errors import RunError, UsageError
from trainer.data import Examples
from trainer.devices.startup import no_stderr

from ..iterators import elements
from ..sources.given_arrays import examples_of
from . import seeding
from .stages import Stages

_BLOCK_BYTES, _BLOCK_ROWS, _TEXT_BYTES = 4 << 20, 256, 1024
_GLANCED = 1024  # values of each variable
# An iterator's checkpoint holds its buffers. One is taken as each iterator begins, when they are
# empty, and then at these distances.
_MARK_BLOCKS, _MARK_SECONDS, _LARGEST_MARK = 1000, 60, 64 << 20


class Place(NamedTuple):
    """How much has been read."""

    blocks: int = 0
    rows: int = 0
    number: int = -1  # of the last block's pass
    rows_of_pass: int = 0


class Block(NamedTuple):
    """One batch of a pipeline that makes batches, and else some of its examples."""

    examples: Examples
    end: Place

    @property
    def rows(self) -> int:
        return len(self.examples.arrays()[0])


class Mark(NamedTuple):
    place: Place
    state: bytes  # the iterator's checkpoint


class Pipeline:
    def __init__(self, source: Any, name: str, split: str, seed: int, dense: bool) -> None:
        """`name` is for messages. With `dense`, ragged and sparse tensors are filled with zeros."""
        self.name, self._split, self._seed, self._dense = name, split, seed, dense
        self._is_batched: bool | None = None
        if isinstance(source, keras.utils.PyDataset):
            source = data_internals.of_py_dataset(source, split == "train", seed)
            self._is_batched = True
        kinds = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)
        specs = [s for s in tf.nest.flatten(source.element_spec) if s != tf.NoneTensorSpec()]
        if not all(isinstance(spec, kinds) for spec in specs):
            raise UsageError(f"{name} gives data sets, not tensors. Add flat_map after `window`.")
        self._dataset, self._specs, self.stages = source, specs, Stages(source)
        self._elements = int(source.cardinality())
        self.is_endless = self._elements == tf.data.INFINITE_CARDINALITY
        self.is_finite = self._elements >= 0
        self.has_fixed_rows = all(s.shape.rank and s.shape[1:].is_fully_defined() for s in specs)
        self._is_whole: bool | None = None  # whether a batch has no axis that all its arrays share
        self._joins = None
        if all(isinstance(s, tf.TensorSpec) and s.shape.is_fully_defined() for s in specs):
            self._decide([tuple(spec.shape) for spec in specs])
            size = sum(s.shape.num_elements() * _item_bytes(s.dtype) for s in specs)
            rows = int(np.clip(_BLOCK_BYTES // (1 + size), 1, _BLOCK_ROWS))
            self._joins = None if self._is_batched else rows
        self.advanced: list[int] = []  # the variables that the last look at it changed
        self._first_values = [variable.read_value() for variable in self.stages.variables]
        self._glances = list(map(_glance, self.stages.variables))

    @property
    def is_batched(self) -> bool:
        """It may be known only once an element has been read."""
        assert self._is_batched is not None
        return self._is_batched

    def changed_variables(self) -> list[int]:
        """The places in `stages.variables` of those that differ from when the pipeline was made."""
        pairs = enumerate(zip(self.stages.variables, self._glances, strict=True))
        return [number for number, (variable, first) in pairs if _glance(variable) != first]

    @contextlib.contextmanager
    def looked_at(self, in_turn: bool, is_again: bool = False) -> Iterator[Iterator[Block]]:
        """One pass, after which the generators of its random layers are as they were.

        `in_turn` takes any race between its threads away. With `is_again`, its Python code goes on
        with the numbers that the last pass left, as it would in training.
        """
        if not is_again:
            self._seed_python()
        try:
            with contextlib.closing(self._blocks(self._prepared(in_turn), Place(), True)) as blocks:
                yield blocks
        finally:
            self.advanced = self.changed_variables()
            self.rewind(self.advanced)

    def rewind(self, numbers: list[int]) -> None:
        """Gives these variables the values that they had when the pipeline was made."""
        for number in numbers:
            self.stages.variables[number].assign(self._first_values[number])

    def passes(
        self,
        in_turn: bool,
        blocks_a_pass: int | None,
        start: Mark | None,
        keep: Callable[[Mark], Any],
    ) -> Generator[Block, None, None]:
        """Without end. `keep` is given checkpoints, if TensorFlow can make whole ones."""
        stages = self.stages
        self._seed_python()
        has_state = stages.draws or stages.runs_python or stages.variables or stages.caches
        # A new iterator would begin the draws again, and takes longer to make than a short pass.
        together = None if has_state else max(_MARK_BLOCKS // (blocks_a_pass or _MARK_BLOCKS), 1)
        dataset = self._prepared(in_turn).repeat(together)
        place, marker = (
            start.place if start else Place(),
            None if has_state else _Marker(stages, keep),
        )
        for state in itertools.chain([start and start.state], itertools.repeat(None)):
            began = place
            with contextlib.closing(self._blocks(dataset, place, False, state, marker)) as blocks:
                for block in blocks:
                    place = block.end
                    yield block
            if place == began and not state:
                raise RunError(
                    f"{self.name} gave nothing when it was read again. Give from_generator a "
                    "function that starts anew at each call."
                )

    def _seed_python(self) -> None:
        if self.stages.runs_python:
            seeding.seed_python(f"{self._split} {self._seed}")

    def _prepared(self, in_turn: bool) -> tf.data.Dataset:
        with tf.device(HOST):
            dataset = _in_turn(self._dataset) if in_turn else self._dataset
            return (dataset.batch(self._joins) if self._joins else dataset).enumerate()

    def _blocks(
        self,
        dataset: tf.data.Dataset,
        place: Place,
        is_first: bool,
        state: bytes | None = None,
        marker: "_Marker | None" = None,
    ) -> Generator[Block, None, None]:
        with tf.device(HOST):
            iterator = iter(dataset)
            if state:
                data_internals.restore(iterator, state)
        if marker:
            marker.take(iterator, place)
        for count, element in elements(iterator):
            examples = self._examples(element)
            blocks, rows, number, of_pass = place
            number, of_pass = (number, of_pass) if int(count) else (number + 1, 0)
            own = len(examples.arrays()[0])
            place = Place(blocks + 1, rows + own, number, of_pass + own)
            if marker and marker.is_due(place):
                marker.take(iterator, place)
            yield Block(examples, place)
        if is_first and not place.blocks:
            raise UsageError(f"{self.name} is empty. Check its files, and its `filter` and `skip`.")

    def _examples(self, element: Any) -> Examples:
        if self._is_whole is None:
            leaves = (leaf for leaf in tf.nest.flatten(element) if leaf is not None)
            self._decide([tuple(leaf.shape) for leaf in leaves])
        convert = self._as_array if self._dense else self._as_arrays
        element = tf.nest.map_structure(convert, element)
        examples = examples_of(element, f"An element of {self.name}", rows=0)
        if self._is_whole:
            return Examples(*map(structures.as_one_row, examples))
        return examples if self._is_batched or self._joins else examples.map(lambda a: a[None])

    def _as_arrays(self, tensor: Any) -> np.ndarray | structures.Parts | None:
        if not isinstance(tensor, tf.RaggedTensor | tf.SparseTensor):
            return self._as_array(tensor)
        if not self._is_batched:
            raise UsageError(
                f"{self.name} gives single examples that are ragged or sparse. End it with "
                ".batch(N), or give --rebatch to fill them with zeros."
            )
        with tf.device(HOST):
            form, parts = structures.parts_of(tensor, self._static_shape(tensor))
        return structures.Parts(form, list(map(self._as_array, parts)))

    def _static_shape(self, tensor: Any) -> tf.TensorShape:
        """What the pipeline declares of it, which an eager sparse tensor does not carry."""
        fitting = [
            s.shape for s in self._specs if s.is_compatible_with(tf.type_spec_from_value(tensor))
        ]
        return max(fitting, key=lambda shape: sum(map(bool, shape or ())), default=tensor.shape)

    def _as_array(self, tensor: Any) -> Any:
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

    def _decide(self, shapes: list[tuple[int, ...]]) -> None:
        """From the shapes in the first element."""
        has_rows = len({shape[:1] for shape in shapes}) == 1 and bool(shapes[0])
        # Arrays of several lengths are one example, unless a batch was merged to sizes of its own.
        is_merged = all(shapes) and not all(s.shape.is_fully_defined() for s in self._specs)
        if self._is_batched is None and (has_rows or is_merged):
            self._is_batched = self.stages.ends_batched()
        if self._is_batched is None:
            self._is_batched = has_rows and self._has_batches(shapes)
        self._is_whole = self._is_batched and not has_rows
        self.has_fixed_rows &= not self._is_whole

    def _has_batches(self, first: list[tuple[int, ...]]) -> bool:
        specs, shapes = self._specs, [spec.shape for spec in self._specs]
        if all(len(own) == 1 and s.dtype != tf.string for own, s in zip(first, specs, strict=True)):
            return False
        if self.has_fixed_rows and all(shape[0] is None for shape in shapes):
            return True
        if self.stages.reads_examples and all(s.rank and s[0] is not None for s in shapes):
            return False
        raise UsageError(
            f"{self.name} gives arrays of shape {', '.join(map(str, first))}, which "
            "may be one example or a batch. End it with .batch(N) if they are one example, and "
            "with .unbatch() if they are a batch."
        )


class _Marker:
    """Takes an iterator's checkpoints, for as long as they are small."""

    def __init__(self, stages: Stages, keep: Callable[[Mark], Any]) -> None:
        self._shuffles, self._keep = stages.reshuffles, keep
        self._blocks, self._time, self._is_small = 0, time.monotonic(), True

    def is_due(self, place: Place) -> bool:
        is_far = place.blocks - self._blocks >= _MARK_BLOCKS
        return self._is_small and is_far and time.monotonic() - self._time >= _MARK_SECONDS

    def take(self, iterator: tf.data.Iterator, place: Place) -> None:
        state = None
        with contextlib.suppress(tf.errors.OpError), tf.device(HOST):  # some stages have none
            state = data_internals.state_of(iterator, self._shuffles)
        self._blocks, self._time = place.blocks, time.monotonic()
        if state and len(state) > _LARGEST_MARK:
            self._is_small = False
        elif state:
            self._keep(Mark(place, state))


def _in_turn(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """As under TensorFlow's op determinism: what has state runs in turn, and the order is fixed."""
    flat = tf.nest.flatten(dataset.element_spec)
    with no_stderr():  # it logs an error about an attribute that it leaves behind
        handle = tf.raw_ops.OptimizeDatasetV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            optimizations_enabled=["make_deterministic"],
            optimizations_disabled=tf.constant([], tf.string),
            optimizations_default=tf.constant([], tf.string),
            output_types=[s.dtype if isinstance(s, tf.TensorSpec) else tf.variant for s in flat],
            output_shapes=[s.shape if isinstance(s, tf.TensorSpec) else None for s in flat],
        )
    options = tf.data.Options()
    options.deterministic = True
    return tf.data.experimental.from_variant(handle, dataset.element_spec).with_options(options)


def _item_bytes(dtype: tf.DType) -> int:
    return _TEXT_BYTES if dtype == tf.string else dtype.size


def _glance(variable: tf.Variable) -> bytes:
    return tf.io.serialize_tensor(tf.reshape(variable, [-1])[:_GLANCED]).numpy()
