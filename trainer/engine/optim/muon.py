"""Muon: momentum that is orthogonalised, for a model's hidden matrices.

The settings are the defaults of `keras.optimizers.Muon`. Embeddings, biases, norms' scales,
depthwise filters, matrices of one row or column, and the last matrix are left to AdamW. Only that
one is taken for an output layer, so a model with further heads should give them a `Group`.
"""

import math
from dataclasses import dataclass

import keras
import tensorflow as tf

from trainer.base.gradients import Gradient
from trainer.engine.model.network import Network
from trainer.engine.optim.optimizers import Apply, Slots, StepParams, zero_slots
from trainer.engine.state import Copies

_MOMENTUM, _ITERATIONS = 0.95, 5
_QUINTIC = 3.4445, -4.7750, 2.0315
_ADAM_SIZE = 0.2  # about the root mean square of AdamW's updates, so that one rate serves both
_BY_CHANNEL = keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D


@dataclass(frozen=True)
class Muon:
    input_axes: int  # these first axes of a weight are the matrix's rows
    is_elementwise = False

    def new_slots(self, path: str, variable: keras.Variable, copies: Copies) -> dict[str, Copies]:
        return zero_slots(["velocity"], copies)

    def at(self, params: StepParams) -> Apply:
        def apply(weight: tf.Variable, slots: Slots, gradient: Gradient) -> None:
            velocity = _MOMENTUM * slots["velocity"] + gradient
            slots["velocity"].assign(velocity, read_value=False)
            sides = _sides(weight.shape, self.input_axes)
            direction = _orthogonalized(tf.reshape(gradient + _MOMENTUM * velocity, sides))
            size = params.rate * (_ADAM_SIZE * math.sqrt(max(sides)))
            weight.assign_sub(size * tf.reshape(direction, weight.shape), read_value=False)

        return apply


def hidden_matrices(network: Network) -> dict[str, Muon]:
    """The rule of each weight that Muon is for. The last matrix is taken for the output layer's."""
    found, last = {}, ""
    for path, variable in network.variables.items():
        layer = network.layers.get(network.layer_of(path) or "")
        if (
            variable.ndim < 2
            or variable.name in ("bias", "gamma", "beta", "depthwise_kernel")
            or "embedding" in variable.name
            or isinstance(layer, (keras.layers.Embedding, *_BY_CHANNEL))
        ):
            continue
        trainable, axes = path in network.trainable, _input_axes(layer, variable)
        last = path if trainable or variable.name == "kernel" else last
        if trainable and min(_sides(variable.shape, axes)) > 1:
            found[path] = Muon(axes)
    found.pop(last, None)
    return found


def _input_axes(layer: keras.Layer | None, variable: keras.Variable) -> int:
    """Attention's kernels have an axis for the heads, among their inputs or their outputs."""
    if isinstance(layer, keras.layers.EinsumDense) and variable.name == "kernel":
        kernel, _, outputs = layer.equation.partition(",")[2].partition("->")
        first_kept = next((n for n, axis in enumerate(kernel) if axis in outputs), 0)
        return first_kept or variable.ndim - 1
    return variable.ndim - 1


def _sides(shape: tf.TensorShape, input_axes: int) -> tuple[int, int]:
    return math.prod(shape[:input_axes]), math.prod(shape[input_axes:])


def _orthogonalized(matrix: tf.Tensor) -> tf.Tensor:
    """Newton-Schulz steps, which push the singular values towards 1."""
    a, b, c = _QUINTIC
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix / (tf.norm(matrix) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)  # the smaller of the two
        factor = b * gram + c * (gram @ gram)
        x = a * x + (x @ factor if tall else factor @ x)
    return x
