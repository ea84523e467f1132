"""Products of matrices in forms that move fewer bytes on a GPU under XLA."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer.base import graph_internals, patches, xla_internals
from trainer.kernels import choice


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Inside, a batch of matrices times one matrix is a single product.

    Keras's `EinsumDense`, and so its attention, multiplies in this way. TensorFlow's gradient for
    the one matrix makes a whole copy of it for each example, and adds those up.
    """
    with graph_internals.batch_products_replaced(_replacement), patches.TENSORDOT.wrapped(_dense):
        yield


def each_with(x: tf.Tensor, matrices: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`x` times each matrix. XLA would make one product of them, and then copy its parts out."""
    if choice.current().is_partitioned or not choice.current().on_xla_gpu():
        return [tf.matmul(x, matrix) for matrix in matrices]

    def products(x: tf.Tensor, *matrices: tf.Tensor) -> tuple[list[tf.Tensor], Any]:
        def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
            pairs = zip(upstream, matrices, strict=True)
            of_x = tf.add_n([tf.matmul(each, matrix, transpose_b=True) for each, matrix in pairs])
            return [of_x, *(tf.matmul(x, each, transpose_a=True) for each in upstream)]

        copies = xla_internals.behind_barrier(*[x] * len(matrices))
        return list(map(tf.matmul, copies, matrices)), gradient

    return graph_internals.with_custom_gradient(products, (x, *matrices), {})


def _dense(stock: Any, a: Any, b: Any, axes: Any, name: str | None = None) -> tf.Tensor:
    """`Dense` multiplies in this way, which joins all of the input's axes but the last."""
    made = None
    if choice.current().is_partitioned and str(axes) == "[[-1], [0]]":
        made = _replacement(tf.convert_to_tensor(a), tf.convert_to_tensor(b), False, False)
    return stock(a, b, axes, name) if made is None else made


def _replacement(x: tf.Tensor, y: tf.Tensor, turn_x: bool, turn_y: bool) -> tf.Tensor | None:
    is_batch = x.shape.is_fully_defined() and x.shape.rank > 2 and y.shape.rank == 2
    if not is_batch or turn_x or not x.dtype.is_floating:
        return None
    if choice.current().is_partitioned:  # which can split rows and positions only if they are apart
        outer = "abcdefgh"[: x.shape.rank - 1]
        return tf.einsum(f"{outer}i,{'ji' if turn_y else 'ij'}->{outer}j", x, y)
    if not choice.current().on_xla_gpu():
        return None
    product = tf.matmul(tf.reshape(x, [-1, x.shape[-1]]), y, transpose_b=turn_y)
    return tf.reshape(product, [*x.shape[:-1], -1])
