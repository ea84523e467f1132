"""The cross-entropy at each position, without all the logits of a long batch at once."""

from typing import Any

import tensorflow as tf

from trainer.base import graph_internals, spans
from trainer.kernels import choice
from trainer.kernels.plain_attention import wide

MOST_LOGITS = 1 << 25  # at a time


def token_losses(states: tf.Tensor, table: tf.Tensor, labels: tf.Tensor, trains: bool) -> tf.Tensor:
    """For states of (rows, positions, width). Unless it `trains`, the table gets no gradient."""
    rows, length, width = states.shape
    with spans.declared(spans.Kind.PER_EXAMPLE, "token_loss") as span:
        flat, wanted = tf.reshape(states, [-1, width]), tf.reshape(labels, [-1])
        size = max(MOST_LOGITS // table.shape[0], 1)
        if choice.current().is_partitioned:
            losses = _in_shares(states, table, labels)
        elif rows is None or length is None or rows * length <= size:
            losses = _at_once(flat, table, wanted)
        else:
            losses = _in_blocks(flat, table, wanted, -(-rows * length // size), trains)
        span.outputs = tf.reshape(losses, tf.shape(labels))
    return span.outputs


def _at_once(states: tf.Tensor, table: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    logits = wide(tf.matmul(states, table, transpose_b=True))
    return tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels)[0]


def _in_shares(states: tf.Tensor, table: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """On a mesh, each device has a share of the logits, by rows, positions and tokens alike."""
    logits = wide(tf.einsum("btw,vw->btv", states, table))
    is_label = tf.range(table.shape[0], dtype=labels.dtype) == labels[..., None]
    of_labels = tf.reduce_sum(tf.where(is_label, logits, tf.zeros((), logits.dtype)), -1)
    return tf.reduce_logsumexp(logits, -1) - of_labels


def _in_blocks(
    states: tf.Tensor, table: tf.Tensor, labels: tf.Tensor, count: int, trains: bool
) -> tf.Tensor:
    """The gradient makes each block's logits again."""
    total, width = states.shape
    size = -(-total // count)

    def cut(x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(x, [(0, count * size - total), *[(0, 0)] * (x.shape.rank - 1)])
        return tf.reshape(padded, [count, size, *x.shape[1:]])

    def looped(body: Any, shape: list[int], dtype: tf.DType, *carried: tf.Tensor) -> list[Any]:
        def step(number: tf.Tensor, done: tf.TensorArray, *before: tf.Tensor) -> list[Any]:
            own, *after = body(lambda blocks: tf.gather(blocks, number), *before)
            return [number + 1, done.write(number, own), *after]

        start = [0, tf.TensorArray(dtype, count, element_shape=[size, *shape]), *carried]
        _, done, *last = tf.while_loop(
            lambda n, *_: n < count, step, start, parallel_iterations=1, maximum_iterations=count
        )
        return [tf.reshape(done.stack(), [count * size, *shape])[:total], *last]

    def losses(x: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, Any]:
        blocks, wanted = cut(x), cut(labels)

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
            given = cut(upstream)

            def add_block(own: Any, *of_table: tf.Tensor) -> list[tf.Tensor]:
                logits = wide(tf.matmul(own(blocks), weights, transpose_b=True))
                slopes = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(
                    features=logits, labels=own(wanted)
                )[1]
                slopes = tf.cast(slopes * own(given)[:, None], x.dtype)
                sums = (each + wide(tf.matmul(slopes, own(blocks), True)) for each in of_table)
                return [tf.matmul(slopes, weights), *sums]

            zeros = [tf.zeros_like(wide(weights))] if trains else []
            of_states, *of_table = looped(add_block, [width], x.dtype, *zeros)
            return of_states, tf.cast(of_table[0], weights.dtype) if trains else None

        def forward(own: Any) -> list[tf.Tensor]:
            return [_at_once(own(blocks), weights, own(wanted))]

        return looped(forward, [], wide(x).dtype)[0], gradient

    return graph_internals.with_custom_gradient(losses, (states, table), {})
