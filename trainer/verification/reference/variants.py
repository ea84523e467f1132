"""The built-in optimizers that Keras has in another form, or lacks."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf


class Momentum(keras.optimizers.Optimizer):
    """Its velocity leaves out the rate. Under a steady rate it is Keras's SGD."""

    def __init__(self, learning_rate: Any, momentum: float, nesterov: bool) -> None:
        super().__init__(learning_rate)
        self.momentum, self.nesterov = momentum, nesterov

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        (variable,) = variables
        self.velocity = self.add_variable_from_reference(variable, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        velocity = self.velocity.value * self.momentum + gradient
        self.velocity.assign(velocity)
        direction = gradient + velocity * self.momentum if self.nesterov else velocity
        variable.assign_sub(learning_rate * direction)


class Muon(keras.optimizers.Optimizer):
    """Keras's Muon, which takes only matrices, on a weight whose first axes are the rows."""

    def __init__(self, learning_rate: Callable[[], Any], input_axes: int, decay: float) -> None:
        super().__init__(learning_rate, weight_decay=decay)
        self.input_axes = input_axes

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        (variable,) = variables
        shape = tuple(variable.shape)
        self.sides = math.prod(shape[: self.input_axes]), math.prod(shape[self.input_axes :])
        self.move = keras.Variable(np.zeros(self.sides), dtype=variable.dtype, name="move")
        self.stock = keras.optimizers.Muon(1.0, weight_decay=None, rms_rate=None)

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        self.move.assign(np.zeros(self.sides))
        self.stock.apply([tf.reshape(gradient, self.sides)], [self.move])
        size = learning_rate * (0.2 * math.sqrt(max(self.sides)))
        variable.assign_add(size * tf.reshape(self.move.value, variable.shape))


def apply_to_rows(
    optimizer: keras.Optimizer, table: keras.Variable, gradient: tf.Tensor, rows: tf.Tensor
) -> None:
    """For `lazy_adam`: updates a table, and then puts back all other rows of it and its state."""
    if not optimizer.built:
        optimizer.build([table])
    seen = np.zeros((table.shape[0], *[1] * (table.ndim - 1)), bool)
    seen[np.asarray(rows)] = True
    before = [(v, v.numpy()) for v in (table, *optimizer.variables) if v.shape == table.shape]
    optimizer.apply([gradient], [table])
    for variable, old in before:
        variable.assign(np.where(seen, variable.numpy(), old))
