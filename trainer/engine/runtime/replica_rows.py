"""Cuts a replica's rows of the global batch, and their state, into its micro-batches."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from trainer.base import scopes
from trainer.batching import BatchSplit
from trainer.engine.runtime.schedule import Waves
from trainer.step_input import Cursor


def read_state(variables: Mapping[str, tf.Variable], rows: range) -> dict[str, tf.Tensor]:
    """These rows of each array of the task's `row_state`."""
    state = {}
    for name, variable in variables.items():
        with tf.device(variable.device), tf.name_scope(f"input/{scopes.variable(name)}"):
            state[name] = variable.value()[rows.start : rows.stop]
    return state


def stacked(rows: Any, split: BatchSplit, replica: int, waves: Waves) -> Any:
    """From all of a replica's rows to those of a loop, with a leading axis for its iterations."""
    first = split.numbers_of(replica).start + waves.first
    start = split.start(first) - split.rows_of(replica).start
    each = split.start(first + waves.size) - split.start(first)

    def stack(array: tf.Tensor) -> tf.Tensor:
        own = _slice(array, start, start + waves.iterations * each)
        return tf.reshape(own, [waves.iterations, each, *array.shape[1:]])

    return mapped(stack, rows)


def of_wave(
    rows: Any, split: BatchSplit, first: int, size: int, cursor: Cursor | None
) -> Iterator[tuple[Any, Any]]:
    """The number and the rows of each micro-batch of a wave.

    In a loop, `rows` are `stacked`, and `first` is the number at which the loop begins.
    """
    rows = mapped(cursor.take, rows) if cursor else rows
    for number in range(first, first + size):
        start, stop = (split.start(n) - split.start(first) for n in (number, number + 1))
        own = mapped(lambda array, edges=(start, stop): _slice(array, *edges), rows)
        yield (number + cursor.index * size if cursor else number), own


def mapped(function: Callable[..., tf.Tensor], structure: Any) -> Any:
    return tf.nest.map_structure(lambda x: None if x is None else function(x), structure)


def _slice(array: tf.Tensor, start: int, stop: int) -> tf.Tensor:
    return array if array.shape[0] == stop - start else array[start:stop]
