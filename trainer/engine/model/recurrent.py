"""Decides when an LSTM or a GRU runs as cuDNN's op, which Keras takes whenever it sees a GPU."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import keras

from trainer.base import internals

_OWN_LOOPS = {kind: kind.inner_loop for kind in (keras.layers.LSTM, keras.layers.GRU)}


def drop_unused_state(layers: Iterable[keras.Layer]) -> None:
    """A stateful layer that was saved with no state begins every batch at zero, of any size."""
    for layer in layers:
        if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.built:
            layer.stateful = any(state.numpy().any() for state in keras.tree.flatten(layer.states))


@contextlib.contextmanager
def cudnn_only_for(layers: Collection[keras.Layer]) -> Iterator[None]:
    """Inside, every other recurrent layer runs its plain loop, which any device can run.

    So does a masked sequence, unless its layer has `use_cudnn=True`: cuDNN refuses padding on the
    left, and gives zeros at masked steps where the loop repeats its last output.
    """
    allowed = set(map(id, layers))

    def inner_loop(
        layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
    ) -> Any:
        masked = any(part is not None for part in keras.tree.flatten(mask))
        loop = keras.layers.RNN.inner_loop
        if id(layer) in allowed and (layer.use_cudnn is True or not masked):
            loop = next(own for kind, own in _OWN_LOOPS.items() if isinstance(layer, kind))
        with internals.keras_sees_gpu():
            return loop(layer, sequences, initial_state, mask, training)

    before = {kind: kind.inner_loop for kind in _OWN_LOOPS}
    for kind in before:
        kind.inner_loop = inner_loop
    try:
        yield
    finally:
        for kind, loop in before.items():
            kind.inner_loop = loop
