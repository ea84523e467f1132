"""The numbers that `keras.random` and `batch.random` give in a step.

Floats are made from integers, as TensorFlow's own floats differ with and without XLA.
"""

import collections
import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer.base import graph_internals, hashing, internals, patches, random_bits, spans
from trainer.base.random_bits import Keys, Window
from trainer.base.spans import Kind

KeySource = Callable[[Any, Any], Keys]  # takes a shape, and a seed as `keras.random` does
Shape = tuple[int | None, ...]  # with None for a size that only a run gives
_KEY_SOURCE: contextvars.ContextVar[KeySource] = contextvars.ContextVar("key_source")
_SCOPE = "draw"


def keys_for(shape: Any, seed: Any) -> Keys:
    """The keys of the draw that `keras.random` would make now, for a caller that draws in parts."""
    if source := _KEY_SOURCE.get(None):
        return source(shape, seed)
    key, stream = tf.unstack(keras.random.randint((2,), 0, 2**31 - 1, seed=seed))
    return random_bits.keys_of(shape, key, 0, within=[stream])


@contextlib.contextmanager
def keys_from(source: KeySource) -> Iterator[None]:
    token = _KEY_SOURCE.set(source)
    try:
        yield
    finally:
        _KEY_SOURCE.reset(token)


def gaussian(unit: tf.Tensor) -> tf.Tensor:
    return tf.math.erfinv(2 * unit - 1) * math.sqrt(2)


def scaled(unit: tf.Tensor, offset: Any, scale: Any, dtype: Any) -> tf.Tensor:
    offset, scale = (tf.cast(v, unit.dtype) if tf.is_tensor(v) else v for v in (offset, scale))
    return tf.cast(unit * scale + offset, dtype)


def stateless_normal(shape: Any, seed: Any, mean: Any, stddev: Any, dtype: Any) -> tf.Tensor:
    """Stands in for `tf.random.stateless_normal`, which draws other numbers under XLA."""
    key, stream = tf.unstack(tf.cast(seed, tf.int64))
    keys = random_bits.keys_of(shape, key, 0, within=[stream, stream // 2**32])
    return scaled(gaussian(keys.unit(dtype)), mean, stddev, dtype)


def seed_of_phase(seed: int, phase: int, runs: Any) -> Any:
    """The seed of a phase, by its number from 0, after it has run so many times."""
    return hashing.combine(hashing.PHASE, seed, phase, runs)


class BatchSlice(NamedTuple):
    """Where a micro-batch lies in the global batch."""

    rows: int
    batch_size: int
    start: Callable[[], tf.Tensor]  # gives its first row
    shapes: Sequence[Shape]  # of each draw in turn, in a pass over the global batch


class LayerDraws:
    """Stands in for `keras.random` while a forward pass is traced.

    A number depends on the key, on the call, in a loop on the iteration, and on its place in the
    draw of the global batch, of which `part` is given if this pass has only some rows. Generators
    with one seed share their streams, call for call.
    """

    def __init__(
        self,
        key: Callable[[], tf.Tensor],
        part: BatchSlice | None = None,
        on_xla_gpu: Callable[[], bool] = bool,
    ) -> None:
        self._key, self._part, self._on_xla_gpu = key, part, on_xla_gpu
        self.calls = 0
        self.shapes: list[Shape] = []
        self.by_micro_batch = False  # whether another cut of the batch would give other numbers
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
            patches.ELASTIC_TRANSFORM.wrapped(_with_our_noise),
            patches.JAX_SEED.wrapped(lambda seed_of, layer: _folded(seed_of(layer))),
            keys_from(self.keys),
        ):
            yield

    def keys(self, shape: Any, seed: Any) -> Keys:
        """As in Keras, an integer seed asks for the same draw every time."""
        self.calls += 1
        is_fixed = isinstance(seed, int | np.integer)
        with tf.name_scope(_SCOPE):
            key, stream = (int(seed), 0) if is_fixed else (self._key(), self._stream_of(seed))
            turns, sizes = graph_internals.iterations(self._graph), random_bits.sizes_of(shape)
            window = self._window(sizes)
            self.shapes.append(sizes)
            self.by_micro_batch |= None in sizes
            within = [] if is_fixed else [*turns, *self._own_stream(bool(turns) and not window)]
            label = f"{key if is_fixed else ''} {stream} {len(turns)}"
            with spans.declared(Kind.OWN_ROWS, label) as span:
                keys = random_bits.keys_of(shape, key, stream, window, within)
                span.outputs = keys.lines, keys.columns
                if window:
                    span.axes = (None, 0) if window.axis == len(sizes) - 1 else (window.axis, None)
        return keys._replace(signed=self._on_xla_gpu())

    def _window(self, sizes: Shape) -> Window | None:
        """The axis that is longer in the global batch's draw runs over the rows."""
        part = self._part
        whole = part.shapes[len(self.shapes)] if part and part.shapes[len(self.shapes) :] else sizes
        if not part or len(whole) != len(sizes):
            return None
        changed = [axis for axis, size in enumerate(sizes) if size != whole[axis]]
        if len(changed) != 1 or (None in sizes and changed != [0]):
            return None
        each = (sizes[changed[0]] or 0) // part.rows
        if (sizes[changed[0]], whole[changed[0]]) != (each * part.rows, each * part.batch_size):
            return None
        return Window(changed[0], part.start() * each, part.batch_size * each)

    def _own_stream(self, may_repeat: bool) -> list[tf.Tensor]:
        """A draw that is not its rows of the global one is replaced by those, outside a span.

        Inside one it stays, and so must differ from micro-batch to micro-batch.
        """
        stays = may_repeat and spans.is_inside(Kind.PER_EXAMPLE)
        self.by_micro_batch |= stays
        return [self._part.start()] if stays and self._part else []

    def _next_seed(self, generator: Any = None) -> tf.Tensor:
        self.calls += 1
        number = self._stream_of(generator)
        with tf.name_scope(_SCOPE):
            within = [tf.cast(turn, tf.int64) for turn in graph_internals.iterations(self._graph)]
            stream = number + hashing.combine(number, *within, *self._own_stream(True)) * 2**31
            return tf.stack([self._key(), tf.cast(stream, tf.int64)])

    def _stream_of(self, generator: Any) -> int:
        self._streams += 1  # even if it goes unused, so that a seed changes no other layer's draws
        is_generator = isinstance(generator, keras.random.SeedGenerator)
        seed = generator.get_config()["seed"] if is_generator else None
        if seed is None:
            return self._streams
        self._asked[generator] += 1
        return self._shared.setdefault((seed, self._asked[generator]), self._streams)

    def _unit(self, shape: Any, dtype: Any, seed: Any) -> tf.Tensor:
        return self.keys(shape, seed).unit(dtype)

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
        return tf.cast(low + self.keys(shape, seed).below(high - low), dtype)

    def categorical(
        self, logits: Any, num_samples: int, dtype: Any = "int64", seed: Any = None
    ) -> tf.Tensor:
        logits = tf.convert_to_tensor(logits)
        shape = keras.ops.shape(logits)
        unit = self._unit([shape[0], num_samples, shape[1]], logits.dtype, seed)
        gumbel = -tf.math.log(-tf.math.log(unit))
        return tf.cast(tf.argmax(tf.cast(logits, unit.dtype)[:, None] + gumbel, axis=-1), dtype)

    def dropout(
        self, inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None
    ) -> tf.Tensor:
        inputs = tf.convert_to_tensor(inputs)
        if not tf.is_tensor(rate) and rate in (0, 1):
            return tf.zeros_like(inputs) if rate else inputs
        shape = keras.ops.shape(inputs)
        if noise_shape is not None:
            shape = [shape[axis] if n is None else n for axis, n in enumerate(noise_shape)]
        return self.keys(shape, seed).dropout(inputs, rate)

    def shuffle(self, x: Any, axis: int = 0, seed: Any = None) -> tf.Tensor:
        x = tf.convert_to_tensor(x)
        count = keras.ops.shape(x)[axis]
        # The position breaks ties, which sorts would otherwise break in their own ways.
        drawn = tf.cast(self.keys([count], seed).bits(), tf.int64)
        ranks = drawn * 2**31 + tf.range(count, dtype=tf.int64)
        return tf.gather(x, tf.argsort(ranks), axis=axis)


def _with_our_noise(transform: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with patches.STATELESS_NORMAL.replaced(stateless_normal):
        return transform(*args, **kwargs)


def _folded(seed: tf.Tensor) -> tf.Tensor:
    """Mixes the stream into the key, for a reader that drops the stream."""
    stream = hashing.combine(seed[1] % 2**31, seed[1] // 2**31) // 2 * 2**32
    return tf.stack([tf.bitwise.bitwise_xor(seed[0], stream), seed[1]])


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
        return scaled(self._unit(shape, dtype), low, high - low, dtype)

    def normal(self, shape: tuple[int, ...] = ()) -> tf.Tensor:
        return gaussian(self._unit(shape, keras.config.floatx()))

    def integers(self, high: int, shape: tuple[int, ...] = ()) -> tf.Tensor:
        """int64 values from 0 to `high` - 1."""
        return self._bits(shape) % high

    def _unit(self, shape: tuple[int, ...], dtype: Any) -> tf.Tensor:
        return random_bits.unit_interval(self._bits(shape) & 2**23 - 1, dtype)

    def _bits(self, shape: tuple[int, ...]) -> tf.Tensor:
        if self._keys is None:
            self._keys = hashing.combine(hashing.EXAMPLE, self._seed, self._epochs, self._ids)
        self._calls += 1
        # Offsets are hashed too, or examples with nearby keys would share shifted sequences.
        offsets = hashing.combine(self._calls, np.arange(math.prod(shape), dtype=np.int64))
        bits = hashing.mix(self._keys[:, None] + offsets)
        return tf.reshape(bits, [-1, *shape])
