"""Random floats made from integer draws, as TensorFlow's own floats differ with and without XLA."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base import graph_internals, hashing, internals, keras_internals


def unit_interval(bits: tf.Tensor, dtype: Any) -> tf.Tensor:
    """Floats strictly between 0 and 1, from 23 random bits. They are exact in float32."""
    wide = tf.float64 if tf.as_dtype(dtype) == tf.float64 else tf.float32
    kept = tf.bitwise.bitwise_and(bits, tf.constant(2**23 - 1, bits.dtype))
    return (tf.cast(kept, wide) + 0.5) * 2.0**-23


def gaussian(unit: tf.Tensor) -> tf.Tensor:
    return tf.math.erfinv(2 * unit - 1) * math.sqrt(2)


def scaled(unit: tf.Tensor, offset: Any, scale: Any, dtype: Any) -> tf.Tensor:
    offset, scale = (tf.cast(v, unit.dtype) if tf.is_tensor(v) else v for v in (offset, scale))
    return tf.cast(unit * scale + offset, dtype)


def stateless_normal(shape: Any, seed: Any, mean: Any, stddev: Any, dtype: Any) -> tf.Tensor:
    """What `tf.random.stateless_normal` gives without XLA, up to rounding, and under XLA too."""
    # TensorFlow scrambles the seed with Philox, and then uses the Box-Muller transform.
    fixed = tf.constant([0x02461E293EC8F720], tf.int64)
    scrambled = tf.bitcast(_philox([2, 2], fixed, tf.cast(seed, tf.int64)), tf.int64)
    stream = scrambled[:1], scrambled * tf.constant([0, 1], tf.int64)
    pairs = (math.prod(shape) + 1) // 2
    if tf.as_dtype(dtype) == tf.float64:
        high, low = tf.unstack(tf.cast(_philox([pairs, 2, 2], *stream), tf.int64), axis=-1)
        unit = tf.cast(high % 2**20 * 2**32 + low, tf.float64) * 2.0**-52
    else:
        unit = unit_interval(_philox([pairs, 2], *stream), tf.float32) - 2.0**-24
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(unit[:, :1], 1e-7)))
    angle = 2 * math.pi * unit[:, 1:]
    drawn = tf.reshape(radius * tf.concat([tf.sin(angle), tf.cos(angle)], 1), [-1])
    return scaled(tf.reshape(drawn[: math.prod(shape)], shape), mean, stddev, dtype)


def _philox(shape: Any, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """uint32 draws, from one int64 as the key and two as the counter."""
    shape = shape if tf.is_tensor(shape) else list(shape)
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=tf.cast(tf.convert_to_tensor(shape, dtype_hint=tf.int32), tf.int32),
        key=tf.bitcast(key, tf.uint64),
        counter=tf.bitcast(counter, tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.uint32,
    )


def seed_of_phase(seed: int, phase: int, runs: Any) -> Any:
    """The seed of a phase, by its number from 0, after it has run so many times."""
    return hashing.combine(hashing.PHASE, seed, phase, runs)


class LayerDraws:
    """Stands in for `keras.random` while a micro-batch is traced.

    Each call gets a Philox stream of its own, from the micro-batch's key and the call's number, and
    in a loop from the iteration too. Generators with one seed share their streams, call for call.
    """

    def __init__(self, key: Callable[[], tf.Tensor]) -> None:
        self._key = key
        self.calls = 0
        self.corrections: set[str] = set()  # how these draws differ from those of format 1
        self._graph = tf.compat.v1.get_default_graph()
        self._streams = 0
        self._asked: collections.Counter[keras.random.SeedGenerator] = collections.Counter()
        self._shared: dict[tuple[int, int], int] = {}  # by the generator's seed and its own call

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # Gamma, beta and binomial draws keep TensorFlow's samplers, with seeds from here. XLA
        # compiles none of them, so they are the same whatever --xla is.
        names = (
            "uniform",
            "normal",
            "truncated_normal",
            "randint",
            "categorical",
            "dropout",
            "shuffle",
        )
        with (
            internals.keras_random_replaced({n: getattr(self, n) for n in names}, self._next_seed),
            graph_internals.vectorized_maps_counted(),
            keras_internals.elastic_noise_replaced(stateless_normal),
            keras_internals.jax_seeds_mapped(self._folded),
        ):
            yield

    def _folded(self, seed: tf.Tensor) -> tf.Tensor:
        """Mixes the stream into the key, for a reader that drops the stream."""
        self.corrections.add("each call of a JaxLayer now gets a random key of its own")
        stream = hashing.combine(seed[1] % 2**31, seed[1] // 2**31) // 2 * 2**32
        return tf.stack([tf.bitwise.bitwise_xor(seed[0], stream), seed[1]])

    def _next_seed(self, generator: Any = None) -> tf.Tensor:
        self.calls += 1
        number = self._stream_of(generator)
        stream = tf.constant(number, tf.int64)
        if iterations := graph_internals.iterations(self._graph):
            self.corrections.add("a random layer inside a loop now draws anew in each iteration")
            stream += hashing.combine(number, *(tf.cast(i, tf.int64) for i in iterations)) * 2**31
        return tf.stack([self._key(), stream])

    def _stream_of(self, generator: Any) -> int:
        self._streams += 1  # even if it goes unused, so that a seed changes no other layer's draws
        is_generator = isinstance(generator, keras.random.SeedGenerator)
        seed = generator.get_config()["seed"] if is_generator else None
        if seed is None:
            return self._streams
        self._asked[generator] += 1
        number = self._shared.setdefault((seed, self._asked[generator]), self._streams)
        if number != self._streams:
            self.corrections.add("random layers with the same seed now draw the same numbers")
        return number

    def _fixed_seed(self, seed: int | np.integer) -> tf.Tensor:
        """As in Keras, an integer seed asks for the same draw every time."""
        self.calls += 1
        if not isinstance(seed, int):
            self._streams += 1  # format 1 gave it one, and the later calls keep theirs
            self.corrections.add("a draw whose seed is a NumPy integer is now the same every time")
        return tf.constant([int(seed), 0], tf.int64)

    def _bits(self, shape: Any, seed: Any) -> tf.Tensor:
        is_fixed = isinstance(seed, int | np.integer)
        pair = self._fixed_seed(seed) if is_fixed else self._next_seed(seed)
        # The call is the counter's high word; the elements count in its low word.
        return _philox(shape, pair[:1], pair * tf.constant([0, 1], tf.int64))

    def _unit(self, shape: Any, dtype: Any, seed: Any) -> tf.Tensor:
        return unit_interval(self._bits(shape, seed), dtype)

    def uniform(
        self, shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> tf.Tensor:
        dtype = dtype or keras.config.floatx()
        return scaled(self._unit(shape, dtype, seed), minval, maxval - minval, dtype)

    def normal(
        self, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> tf.Tensor:
        dtype = dtype or keras.config.floatx()
        return scaled(gaussian(self._unit(shape, dtype, seed)), mean, stddev, dtype)

    def truncated_normal(
        self, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> tf.Tensor:
        dtype = dtype or keras.config.floatx()
        within_two_deviations = math.erf(math.sqrt(2))
        unit = (self._unit(shape, dtype, seed) - 0.5) * within_two_deviations + 0.5
        return scaled(gaussian(unit), mean, stddev, dtype)

    def randint(
        self, shape: Any, minval: Any, maxval: Any, dtype: Any = "int32", seed: Any = None
    ) -> tf.Tensor:
        low, high = tf.cast(minval, tf.int64), tf.cast(maxval, tf.int64)
        return tf.cast(low + tf.cast(self._bits(shape, seed), tf.int64) % (high - low), dtype)

    def categorical(
        self, logits: Any, num_samples: int, dtype: Any = "int64", seed: Any = None
    ) -> tf.Tensor:
        logits = tf.convert_to_tensor(logits)
        shape = tf.shape(logits)
        unit = self._unit([shape[0], num_samples, shape[1]], logits.dtype, seed)
        gumbel = -tf.math.log(-tf.math.log(unit))
        return tf.cast(tf.argmax(tf.cast(logits, unit.dtype)[:, None] + gumbel, axis=-1), dtype)

    def dropout(
        self, inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None
    ) -> tf.Tensor:
        inputs = tf.convert_to_tensor(inputs)
        if not tf.is_tensor(rate) and rate in (0, 1):
            return tf.zeros_like(inputs) if rate else inputs
        shape = tf.shape(inputs)
        if noise_shape is not None:
            shape = [shape[axis] if n is None else n for axis, n in enumerate(noise_shape)]
        keep = self._unit(shape, tf.float32, seed) >= tf.cast(rate, tf.float32)
        kept = tf.cast(1 - rate, inputs.dtype) if tf.is_tensor(rate) else 1 - rate
        return tf.where(keep, inputs / kept, tf.zeros((), inputs.dtype))

    def shuffle(self, x: Any, axis: int = 0, seed: Any = None) -> tf.Tensor:
        count = tf.shape(x)[axis]
        # The position breaks ties, which sorts would otherwise break in their own ways.
        keys = tf.cast(self._bits([count], seed), tf.int64) * 2**31 + tf.range(
            count, dtype=tf.int64
        )
        return tf.gather(x, tf.argsort(keys), axis=axis)


class ExampleDraws:
    """Random numbers that depend on the seed, the epoch and the example, and on nothing else.

    Each method gives one array of `shape` for every example of the batch.
    """

    def __init__(self, seed: int, epochs: tf.Tensor, ids: tf.Tensor) -> None:
        self._seed, self._epochs, self._ids = seed, epochs, ids
        self._keys: tf.Tensor | None = None
        self._calls = 0

    def uniform(self, shape: tuple[int, ...] = (), low: Any = 0.0, high: Any = 1.0) -> tf.Tensor:
        dtype = keras.config.floatx()
        return scaled(unit_interval(self._bits(shape), dtype), low, high - low, dtype)

    def normal(self, shape: tuple[int, ...] = ()) -> tf.Tensor:
        return gaussian(unit_interval(self._bits(shape), keras.config.floatx()))

    def integers(self, high: int, shape: tuple[int, ...] = ()) -> tf.Tensor:
        """int64 values from 0 to `high` - 1."""
        return self._bits(shape) % high

    def _bits(self, shape: tuple[int, ...]) -> tf.Tensor:
        if self._keys is None:
            self._keys = hashing.combine(hashing.EXAMPLE, self._seed, self._epochs, self._ids)
        self._calls += 1
        # Offsets are hashed too, or examples with nearby keys would share shifted sequences.
        offsets = hashing.combine(self._calls, np.arange(math.prod(shape), dtype=np.int64))
        bits = hashing.mix(self._keys[:, None] + offsets)
        return tf.reshape(bits, [-1, *shape])
