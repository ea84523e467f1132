"""Attention in ordinary ops: all at once, or for a block of queries at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import graph_internals
from trainer.base.random_bits import Keys

BLOCK = 128  # queries
SECOND_PASS = "scores_again"  # the name scope of what the gradient computes a second time
_MASKED = -1e30  # finite, so that a search for the first op that is not finite passes it by


class Pattern(NamedTuple):
    """Which keys a query may see: those that all of these allow."""

    masks: tuple[tf.Tensor, ...] = ()  # booleans that broadcast to (batch, heads, queries, keys)
    causal: bool = False
    reach: int | None = None  # a key is fewer than this many positions from its query
    # What a query gets that may see no key: zeros, or the mean of all values.
    empty_is_mean: bool = False

    def allowed(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """`queries` and `keys` are positions."""
        parts, distance = list(self.masks), queries[:, None] - keys
        if self.causal:
            parts.append(distance >= 0)
        if self.reach is not None:
            parts.append(tf.abs(distance) < self.reach)
        return functools.reduce(tf.logical_and, parts)

    @property
    def is_simple(self) -> bool:
        """Whether it is no more than causal."""
        return not self.masks and self.reach is None


class Dropout(NamedTuple):
    rate: Any
    keys: Keys  # of a draw of (batch, heads, queries, keys)


def at_once(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    scale: float,
    pattern: Pattern,
    dropout: Dropout | None = None,
) -> tf.Tensor:
    """It takes and gives (batch, positions, heads, size), and holds all scores."""
    query, key, value = _heads_first(query, key, value)
    return _swapped(_attend(query, key, value, 0, scale, pattern, dropout))


def in_blocks(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    scale: float,
    pattern: Pattern,
    dropout: Dropout | None = None,
) -> tf.Tensor:
    """As `at_once`, but it holds one block's scores, and the gradient makes them again."""
    length = query.shape[1]
    if length <= BLOCK:
        return at_once(query, key, value, scale, pattern, dropout)
    count = -(-length // BLOCK)

    def cut(x: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
        """Gives a block of a tensor whose third axis runs over the queries, or broadcasts."""
        if x.shape[2] == 1:
            return lambda _: x
        if spare := count * BLOCK - length:
            x = tf.pad(x, [(0, 0), (0, 0), (0, spare), (0, 0)])
        outer, last = tf.shape(x)[:2], x.shape[3]
        blocks = tf.reshape(x, tf.concat([outer, [count, BLOCK, last]], 0))
        blocks.set_shape([*x.shape[:2], count, BLOCK, last])
        return lambda number: tf.gather(blocks, number, axis=2)

    def joined(blocks: tf.TensorArray, like: tf.Tensor, size: int) -> tf.Tensor:
        whole = tf.transpose(blocks.stack(), [1, 2, 0, 3, 4])
        whole = tf.reshape(whole, [-1, like.shape[1], count * BLOCK, size])[:, :, :length]
        return tf.ensure_shape(whole, [*like.shape[:3], size])

    def block_function() -> Callable[..., tf.Tensor]:
        masks = list(map(cut, pattern.masks))
        # A GPU gathers no uint32.
        lines = cut(tf.cast(dropout.keys.lines, tf.int64)) if dropout else None

        def attend(number: tf.Tensor, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
            own, dropped = pattern._replace(masks=tuple(mask(number) for mask in masks)), None
            if dropout and lines:
                keys = dropout.keys._replace(lines=tf.cast(lines(number), tf.uint32))
                dropped = dropout._replace(keys=keys)
            return _attend(q, k, v, number * BLOCK, scale, own, dropped)

        return attend

    def attended(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def empty(size: int) -> tf.TensorArray:
            return tf.TensorArray(q.dtype, count, element_shape=[*q.shape[:2], BLOCK, size])

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            attend, queries, given = block_function(), cut(q), cut(upstream)

            def add_block(number: tf.Tensor, dq: Any, dk: tf.Tensor, dv: tf.Tensor) -> Any:
                operands = [queries(number), tf.identity(k), tf.identity(v)]
                with tf.GradientTape(watch_accessed_variables=False) as tape:
                    tape.watch(operands)
                    with tf.name_scope(SECOND_PASS):
                        result = attend(number, *operands)
                found = tape.gradient(result, operands, given(number))
                return dq.write(number, found[0]), dk + wide(found[1]), dv + wide(found[2])

            zeros = (tf.zeros_like(wide(each)) for each in (k, v))
            dq, dk, dv = _repeat(count, add_block, empty(q.shape[3]), *zeros)
            return joined(dq, q, q.shape[3]), tf.cast(dk, k.dtype), tf.cast(dv, v.dtype)

        attend, queries = block_function(), cut(q)
        (blocks,) = _repeat(
            count, lambda n, done: [done.write(n, attend(n, queries(n), k, v))], empty(v.shape[3])
        )
        return joined(blocks, q, v.shape[3]), gradient

    operands = _heads_first(query, key, value)
    return _swapped(graph_internals.with_custom_gradient(attended, operands, {}))


def _attend(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    first: Any,
    scale: float,
    pattern: Pattern,
    dropout: Dropout | None,
) -> tf.Tensor:
    """On (batch, heads, positions, size). `first` is the position of the first query."""
    scores = wide(tf.matmul(query * scale, key, transpose_b=True))
    if pattern.causal or not pattern.is_simple:
        queries, keys = (positions(keras.ops.shape(each)[2]) for each in (query, key))
        allowed = pattern.allowed(queries + tf.cast(first, queries.dtype), keys)
        if pattern.is_simple:  # every query sees a key, and a sum has the cheaper gradient
            scores += tf.cast(~allowed, scores.dtype) * _MASKED
        else:
            scores = tf.where(allowed, scores, tf.constant(_MASKED, scores.dtype))
    weights = tf.cast(tf.nn.softmax(scores), value.dtype)
    if not pattern.is_simple and not pattern.empty_is_mean:
        weights = tf.where(allowed, weights, tf.zeros((), weights.dtype))
    return tf.matmul(dropout.keys.dropout(weights, dropout.rate) if dropout else weights, value)


def positions(count: Any) -> tf.Tensor:
    """As floats, which are exact this far, since a GPU keeps int32 on the host."""
    return tf.range(count, dtype=tf.float32)


def wide(x: tf.Tensor) -> tf.Tensor:
    """Half precision is too coarse for a softmax or a long sum."""
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x


def for_each_head(x: tf.Tensor, heads: int) -> tf.Tensor:
    """Repeats each head of keys or values for its group of queries' heads."""
    if x.shape[2] == heads:
        return x
    repeated = tf.stack([x] * (heads // x.shape[2]), 3)  # `tf.repeat` is six times as many ops
    return tf.reshape(repeated, [*keras.ops.shape(x)[:2], heads, x.shape[3]])


def _heads_first(query: tf.Tensor, *others: tf.Tensor) -> tuple[tf.Tensor, ...]:
    return tuple(_swapped(for_each_head(x, query.shape[2])) for x in (query, *others))


def _swapped(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, [0, 2, 1, 3])


def _repeat(count: int, body: Callable[..., Any], *start: Any) -> list[Any]:
    return tf.while_loop(
        lambda number, *_: number < count,
        lambda number, *carried: [number + 1, *body(number, *carried)],
        [0, *start],
        parallel_iterations=1,
        maximum_iterations=count,
    )[1:]
