"""What stands in for tracing when the step runs op by op."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import eager_internals
from trainer.randomness import LayerDraws


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside, the user's own tf.functions run op by op. A trace would keep its first weights."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


class Draws(LayerDraws):
    """A trace numbers its draws by their places in the code, and this by the order of the calls."""

    def __init__(self, key: Callable[[], tf.Tensor], warn: Callable[[str], None]) -> None:
        super().__init__(key)
        self._warn, self._depth = warn, eager_internals.control_flow_depth()

    def _stream_of(self, generator: Any) -> int:
        if tf.executing_eagerly() and eager_internals.control_flow_depth() > self._depth:
            self._warn(
                "keras.random draws inside a loop, a branch or a tf.function. Under --eager those "
                "draws and the ones after them are other numbers than without it, so the weights "
                "will differ. Draw outside, or from batch.random."
            )
        return super()._stream_of(generator)


def filled(specs: Any, sample: Any) -> Any:
    """Tensors of these specs, from a sample's arrays, which are cut or repeated to fit."""

    def fill(spec: tf.TensorSpec | None, array: np.ndarray) -> tf.Tensor | None:
        if spec is None:
            return None
        shape: Sequence[int] = spec.shape
        return tf.constant(array[np.ix_(*map(_cycle, shape, array.shape))], spec.dtype)

    return tf.nest.map_structure(fill, specs, sample, check_types=False)


def _cycle(wanted: int, size: int) -> np.ndarray:
    return np.arange(wanted) % size
