"""The scope in which a traced model reads its weights, and assigns to them as to variables."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
import tensorflow as tf

from trainer.base import graph_internals, internals
from trainer.base.errors import UsageError


class WeightScope(keras.StatelessScope):
    def __init__(
        self, values: Collection[tuple[keras.Variable, Any]], trainable: Collection[keras.Variable]
    ) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        for update in values:
            super().add_update(update)
        self._weights = [variable for variable, _ in values]
        self._known, self._trainable = set(map(id, self._weights)), set(map(id, trainable))
        self._graph = tf.compat.v1.get_default_graph()
        self._readers: list[dict[int, keras.Variable]] = []
        # If it is set, each value that a weight has had is kept here, and has its own gradient.
        self.versions: dict[int, list[tf.Tensor]] | None = None
        self.on_version: Callable[[tf.Tensor], None] = lambda value: None
        self.strays: list[keras.Variable] = []  # what was assigned to, and is no weight

    def show(self, variable: keras.Variable, value: tf.Tensor) -> None:
        """A variable that is no weight reads as this value."""
        super().add_update((variable, value))
        self._weights.append(variable)

    def in_loop_or_branch(self) -> bool:
        """No tensor that is made there can be used outside."""
        is_inner = tf.compat.v1.get_default_graph() is not self._graph
        return is_inner or bool(graph_internals.iterations(self._graph))

    def may_train(self, storage: tf.Variable) -> bool:
        """TensorFlow's own flag stays on when Keras freezes a weight."""
        frozen = (weight for weight in self._weights if id(weight) not in self._trainable)
        return all(internals.storage_of(weight) is not storage for weight in frozen)

    def get_current_value(self, variable: keras.Variable) -> Any:
        for read in self._readers if id(variable) in self._trainable else ():
            read[id(variable)] = variable
        return super().get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        """A gradient goes to the weight that is read, and not on to what was assigned to it."""
        variable, value = update
        if id(variable) not in self._known:
            self.strays.append(variable)
        elif self.in_loop_or_branch():
            raise UsageError(
                f"The forward pass assigns to {variable.path} inside a loop, a branch or a "
                "tf.function, which the new value cannot leave. Return the value from there and "
                "assign it outside. In a recurrent cell, use LayerNormalization or unroll=True."
            )
        elif self.versions is not None:
            value = tf.stop_gradient(value)
            self.versions[id(variable)].append(value)
            self.on_version(value)
        elif id(variable) in self._trainable:
            old = tf.convert_to_tensor(super().get_current_value(variable))
            # The reshape makes a table's gradient dense, so that one update has it and the value.
            value = tf.stop_gradient(value) + tf.reshape(old - tf.stop_gradient(old), old.shape)
        elif value.dtype.is_floating:
            value = tf.stop_gradient(value)
        super().add_update((variable, value))

    @contextlib.contextmanager
    def trainable_reads(self) -> Iterator[dict[int, keras.Variable]]:
        """Collects the trainable weights that are read inside, by their `id`."""
        self._readers.append({})
        try:
            yield self._readers[-1]
        finally:
            self._readers.pop()

    def as_now(self) -> keras.StatelessScope:
        """A scope with the present values, for code that runs after this one is closed."""
        later = keras.StatelessScope(initialize_variables=False)
        for variable in self._weights:
            later.add_update((variable, super().get_current_value(variable)))
        return later
