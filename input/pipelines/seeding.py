"""Gives seeds to the draws of a tf.data pipeline while the user's code builds it.

TensorFlow's global seed would not do. It gives the draws of any two `map`s equal numbers, and a
shuffle inside `flat_map` one order for ever.
"""

import collections
import contextlib
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import internals, patches


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, each draw that has no seed gets its own.

    `seed` moves those, and every shuffle that changes from pass to pass. A stage that does not
    change may choose a split's examples, so it is the same under every seed.
    """
    seeds = _Seeds(seed)
    with (
        patches.CREATE_OP.wrapped(seeds.create_op),
        patches.STAGE_SEEDS.wrapped(seeds.of_stage),
        patches.SHUFFLE.wrapped(seeds.shuffle),
    ):
        yield


def seed_python(name: str) -> None:
    """Seeds Python's and NumPy's global generators, from which Keras's layers take their seeds."""
    random.seed(seed := zlib.crc32(name.encode()))
    np.random.seed(seed)


class _Seeds:
    def __init__(self, seed: int) -> None:
        self._shift, self._counts = seed << 16, collections.Counter[str]()
        self._reshuffles = False  # of the stage that is being made

    def create_op(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> tf.Operation:
        """An op that draws has its seeds as attributes."""
        attributes = kwargs.get("attrs") or (args[6] if args[6:] else None) or {}
        if "seed2" in attributes and not (attributes["seed"].i or attributes["seed2"].i):
            attributes["seed"].i, attributes["seed2"].i = self._next("op")
            attributes["seed"].i += self._shift
        return stock(*args, **kwargs)

    def shuffle(self, stock: Any, rows: Any, size: Any, seed: Any, again: Any, **named: Any) -> Any:
        self._reshuffles = again is None or bool(again)
        try:
            return stock(rows, size, seed, again, **named)
        finally:
            self._reshuffles = False

    def of_stage(self, stock: Callable[[Any], Any], seed: Any) -> tuple[tf.Tensor, tf.Tensor]:
        is_open = seed is None and not internals.has_global_seed()
        if not tf.executing_eagerly():  # such a stage is made anew for each call of its function
            drawn = tf.random.uniform([2], 1, 2**31, tf.int64) if is_open else stock(seed)
            return drawn[0], drawn[1]
        first, second = self._next("anew" if self._reshuffles else "") if is_open else stock(seed)
        shift = self._shift if self._reshuffles else 0
        return tf.constant(int(first) + shift, tf.int64), tf.constant(int(second), tf.int64)

    def _next(self, kind: str) -> list[int]:
        """These decide which examples a run holds out, and so are part of the format."""
        key = kind, self._counts[kind]
        self._counts[kind] += 1
        return [1 + zlib.crc32(repr((half, key)).encode()) for half in range(2)]
