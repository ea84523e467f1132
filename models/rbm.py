"""A Bernoulli restricted Boltzmann machine, trained by contrastive divergence.

The energy of visible units v and hidden units h is -(v W h + b v + c h).
"""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer import Batch, DataSpec, Split, Task, UsageError

RECIPE = {
    "dataset": "fashion_mnist",
    "batch_size": 64,
    "epochs": 10,
    "optimizer": "sgd",
    "learning_rate": 0.2,
    "lr_schedule": "linear",
}
# The exact pseudo-likelihood costs a hidden layer for each visible unit, so it is estimated.
_TRAINING_PROBES, _EVALUATION_PROBES = 1, 16
_ROWS_FOR_BIASES = 8192
_TILES_ACROSS, _SAMPLING_SWEEPS = 8, 200


def build(
    spec: DataSpec,
    hidden: int = 256,
    k: int = 1,
    persistent: bool = True,
    binarize: str = "threshold",
    full_scale: float | None = None,
) -> Task:
    """`k` Gibbs sweeps a step, from persistent chains (PCD) or from the data (CD-k).

    An input over `full_scale` is a number from 0 to 1. `binarize` turns its unit on above one half
    (`threshold`), or with that probability (`sample`).
    """
    if isinstance(spec.input_shape, dict) or spec.input_dtype == "string":
        raise UsageError(
            "rbm models one array of numbers, and this data has text or several inputs. "
            "Choose numeric columns with --input_columns."
        )
    if full_scale is None:
        full_scale = 255 if spec.input_dtype == "uint8" else 1
    is_width = type(hidden) is int and 0 < hidden <= 1 << 24
    is_scale = type(full_scale) in (int, float) and 0 < full_scale < 1e38
    for name, value, valid, rule in (
        ("hidden", hidden, is_width, "a whole number above 0 and at most 16,777,216"),
        ("k", k, type(k) is int and 0 < k <= 100, "a whole number from 1 to 100"),
        ("persistent", persistent, isinstance(persistent, bool), "true or false"),
        ("binarize", binarize, binarize in ("threshold", "sample"), "threshold or sample"),
        ("full_scale", full_scale, is_scale, "above 0 and below 1e38"),
    ):
        if not valid:
            raise UsageError(f"--model_args: {name}={value} must be {rule}.")
    machine = Machine(math.prod(spec.input_shape), hidden, name="rbm")
    return Boltzmann(machine, spec.input_shape, k, persistent, binarize == "sample", full_scale)


class Machine(keras.Layer):
    """Gives the hidden units' logits from visible ones or, `downward`, the reverse."""

    def __init__(self, visible: int, hidden: int, name: str) -> None:
        super().__init__(name=name, autocast=False)
        small = keras.initializers.RandomNormal(stddev=0.01)
        self.kernel = self.add_weight((visible, hidden), small, name="kernel", autocast=False)
        self.visible_bias = self.add_weight(
            (visible,), "zeros", name="visible_bias", autocast=False
        )
        self.hidden_bias = self.add_weight((hidden,), "zeros", name="hidden_bias", autocast=False)

    def call(self, units: tf.Tensor, downward: bool = False) -> tf.Tensor:
        # Only the product is in half precision: free energies are large, and get subtracted.
        left, right = (tf.cast(x, self.compute_dtype) for x in (units, self.kernel.value))
        product = tf.cast(tf.matmul(left, right, transpose_b=downward), self.variable_dtype)
        return product + (self.visible_bias if downward else self.hidden_bias).value

    def as_keras(self, units: keras.KerasTensor) -> keras.KerasTensor:
        upward = keras.layers.Dense(self.kernel.shape[1], dtype=self.variable_dtype, name=self.name)
        logits = upward(units)
        upward.set_weights([self.kernel.numpy(), self.hidden_bias.numpy()])
        return logits


class Outputs(NamedTuple):
    contrast: tf.Tensor  # the data's energy less that of the machine's own samples
    pseudo_likelihood: tf.Tensor
    reconstruction_error: tf.Tensor


class Boltzmann(Task):
    """Its draws come from `batch.random`, so how the batch is split does not change the result."""

    def __init__(
        self,
        model: Machine,
        shape: tuple[int, ...],
        sweeps: int,
        persistent: bool,
        samples_data: bool,
        full_scale: float,
    ) -> None:
        super().__init__(model)
        self.shape, self.sweeps, self.persistent = shape, sweeps, persistent
        self.samples_data, self.full_scale = samples_data, full_scale
        self.visible_units, self.hidden_units = model.kernel.shape

    def initialize(self, train: Split) -> None:
        """Starts from independent units with the data's means, as Hinton's guide advises."""
        rows = np.linspace(0, len(train) - 1, min(len(train), _ROWS_FOR_BIASES)).astype(np.int64)
        inputs = train.take(rows).inputs.reshape(len(rows), -1)
        least, most = float(inputs.min()), float(inputs.max())
        if least < 0 or not self.full_scale / 2 < most <= self.full_scale:
            remedy = (
                f"Set --model_args=full_scale={most:g}" if least >= 0 < most else "Rescale them"
            )
            raise UsageError(
                f"rbm takes inputs that range from 0 (off) to {self.full_scale:g} (on), and these "
                f"range from {least:g} to {most:g}. {remedy}."
            )
        on = inputs if self.samples_data else inputs > self.full_scale / 2
        counts = on.sum(0, dtype=np.float64) / (self.full_scale if self.samples_data else 1)
        self.model.visible_bias.assign(np.log((counts + 1) / (len(rows) - counts + 1)))

    def row_state(self, batch_size: int) -> dict[str, np.ndarray]:
        if not self.persistent:
            return {}
        return {"chains": np.zeros((batch_size, self.hidden_units), keras.config.floatx())}

    def prepare(self, inputs: Any) -> Any:
        """Keras ops, here and in `predict`, let a .keras export hold these steps."""
        values = keras.ops.cast(inputs, keras.config.floatx())
        if self.samples_data:
            return values / self.full_scale
        return keras.ops.cast(values > self.full_scale / 2, keras.config.floatx())

    def forward(self, batch: Batch) -> Outputs:
        visible = tf.reshape(batch.inputs, [-1, self.visible_units])
        if self.samples_data:
            visible = _draw(batch, visible)
        if not batch.training:
            return self._scored(batch, visible, self.model(visible), tf.zeros_like(visible[:, 0]))

        # One product serves both phases, forward and backward.
        both = tf.concat([visible, self._fantasies(batch, visible)], 0)
        logits = self.model(both)
        hidden = tf.stop_gradient(tf.sigmoid(logits))
        # The energy at the hidden means has the free energy's gradient, and needs no logarithm.
        energy = -tf.reduce_sum(both * self.model.visible_bias.value, 1)
        energy -= tf.reduce_sum(hidden * logits, 1)
        rows = visible.shape[0]
        if self.persistent:
            batch.state["chains"] = _draw(batch, hidden[rows:])
        data_energy, fantasy_energy = tf.split(energy, 2)
        return self._scored(batch, visible, logits[:rows], data_energy - fantasy_energy)

    def loss(self, batch: Batch, outputs: Outputs) -> tf.Tensor:
        """The contrast's gradient, with the value of the negative pseudo-likelihood.

        The contrast's own value says nothing of how good the machine is.
        """
        gradient_only = outputs.contrast - tf.stop_gradient(outputs.contrast)
        return gradient_only - tf.stop_gradient(outputs.pseudo_likelihood)

    def metrics(self, batch: Batch, outputs: Outputs) -> dict[str, tf.Tensor]:
        return {
            "pseudo_likelihood": outputs.pseudo_likelihood,
            "reconstruction_error": outputs.reconstruction_error,
        }

    def predict(self, inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """The probability of each hidden unit."""
        visible = keras.ops.reshape(inputs, (-1, self.visible_units))
        return {"hidden": keras.ops.sigmoid(self.model(visible))}

    def figures(self) -> dict[str, np.ndarray]:
        kernel = self.model.kernel.numpy()
        strongest = np.argsort(-np.linalg.norm(kernel, axis=0))[: _TILES_ACROSS**2]
        filters = kernel.T[strongest]
        filters = 0.5 + filters / (2 * np.abs(filters).max(1, keepdims=True) + 1e-12)
        return {
            "Filters of the strongest hidden units": _sheet(filters, self.shape),
            f"Samples after {_SAMPLING_SWEEPS} Gibbs sweeps": _sheet(self._samples(), self.shape),
        }

    def _fantasies(self, batch: Batch, data: tf.Tensor) -> tf.Tensor:
        """The visible units after `sweeps` of Gibbs sampling."""

        def across(units: tf.Tensor, downward: bool = False) -> tf.Tensor:
            return _draw(batch, tf.sigmoid(self.model(units, downward=downward)))

        visible = across(batch.state["chains"] if self.persistent else across(data), downward=True)
        for _ in range(self.sweeps - 1):
            visible = across(across(visible), downward=True)
        return tf.stop_gradient(visible)

    def _scored(
        self, batch: Batch, visible: tf.Tensor, logits: tf.Tensor, contrast: tf.Tensor
    ) -> Outputs:
        """Probes evenly spaced units from a random offset, which makes the estimates unbiased."""
        count = self.visible_units
        probes = min(_TRAINING_PROBES if batch.training else _EVALUATION_PROBES, count)
        units = (
            batch.random.integers(count)[:, None] + np.arange(probes) * count // probes
        ) % count
        values = tf.gather(visible, units, batch_dims=1)
        weights = tf.gather(self.model.kernel.value, units)
        biases = tf.gather(self.model.visible_bias.value, units)

        # log p(unit | the others) follows from the free energy that flipping the unit would lose.
        flips = 1 - 2 * values
        flipped = logits[:, None] + flips[..., None] * weights
        drop = tf.reduce_sum(tf.nn.softplus(flipped) - tf.nn.softplus(logits)[:, None], 2)
        pseudo_likelihood = -count * tf.reduce_mean(tf.nn.softplus(drop + flips * biases), 1)

        hidden = tf.sigmoid(logits)
        if batch.training:  # rebuilding every unit would add a sixth product to the step's five
            errors = tf.sigmoid(tf.reduce_sum(hidden[:, None] * weights, 2) + biases) - values
        else:
            errors = tf.sigmoid(self.model(hidden, downward=True)) - visible
        return Outputs(contrast, pseudo_likelihood, tf.reduce_mean(tf.square(errors), 1))

    def _samples(self) -> np.ndarray:
        """The visible units' probabilities at the end of new chains, which see no data."""
        kernel, visible_bias, hidden_bias = map(tf.constant, self.model.get_weights())
        random = np.random.default_rng(0)

        def draw(logits: tf.Tensor) -> tf.Tensor:
            unit = random.random(tuple(logits.shape), kernel.dtype.name)
            return tf.cast(tf.sigmoid(logits) > unit, kernel.dtype)

        logits = tf.tile(visible_bias[None], (_TILES_ACROSS**2, 1))
        for _ in range(_SAMPLING_SWEEPS):
            hidden = draw(draw(logits) @ kernel + hidden_bias)
            logits = tf.matmul(hidden, kernel, transpose_b=True) + visible_bias
        return tf.sigmoid(logits).numpy()


def _draw(batch: Batch, probabilities: tf.Tensor) -> tf.Tensor:
    on = batch.random.uniform((probabilities.shape[1],)) < probabilities
    return tf.cast(on, probabilities.dtype)


def _sheet(rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Images as a grid of tiles. Other data stays a matrix, with a row an item."""
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
        return rows
    across = min(len(rows), _TILES_ACROSS)
    down, (height, width) = -(-len(rows) // across), shape[:2]
    tiles = rows.reshape(len(rows), height, width, -1)
    margins = [(0, down * across - len(rows)), (1, 1), (1, 1), (0, 0)]
    tiles = np.pad(tiles, margins, constant_values=1).reshape(
        down, across, height + 2, width + 2, -1
    )
    sheet = tiles.swapaxes(1, 2).reshape(down * (height + 2), across * (width + 2), -1)
    return sheet[..., 0] if sheet.shape[2] == 1 else sheet
