"""A perceptron with one hidden layer: 784-128-10 on MNIST. It also takes tables and regressions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from trainer import Batch, DataSpec, Split, Task, UsageError

RECIPE = {
    "dataset": "mnist",
    "batch_size": 32,
    "epochs": 5,
    "optimizer": "momentum",
    "learning_rate": 0.02,
    "lr_schedule": "cosine",
}
# That is made for 60,000 pictures, and its five epochs of a small table are a few steps.
TABLE_RECIPE = {
    "clip_norm": 2.0,
    "least_steps": 1000,
    # The weight decay is this over the number of rows, as a prior's share is.
    "decay": {"classes": 5.0, "quantities": 20.0, "fewest_rows": 300},
}


def build(
    spec: DataSpec, hidden: int | Sequence[int] = 128, dropout: float = 0.0
) -> keras.Model | Task:
    if isinstance(spec.input_shape, dict) or spec.input_dtype == "string":
        raise UsageError(
            "mlp takes a table or one array of numbers. For text use --model=text_classifier; for "
            "other data, write a model (docs/models.md)."
        )
    _check_arguments(hidden, dropout)
    inputs = keras.Input(spec.input_shape)
    x = keras.layers.Flatten(name="flatten")(inputs)
    if spec.input_dtype == "uint8" and len(spec.input_shape) == 1:  # pixels, already flat
        x = keras.layers.Rescaling(1 / 255, name="scale")(x)
    for number, width in enumerate([hidden] if isinstance(hidden, int) else hidden, 1):
        x = keras.layers.Dense(width, "relu", name=f"hidden{number}")(x)
        if dropout:
            x = keras.layers.Dropout(dropout, name=f"dropout{number}")(x)
    if not spec.num_classes:
        return Targets(inputs, x, spec)
    return keras.Model(inputs, keras.layers.Dense(spec.num_classes, name="logits")(x), name="mlp")


class Targets(Task):
    """A regression, or an output for each of a table's label columns.

    A quantity is learned in units of its standard deviation, and predicted in its own.
    """

    def __init__(self, inputs: Any, hidden: Any, spec: DataSpec) -> None:
        if spec.label_classes is None and not str(spec.label_dtype).startswith("float"):
            raise UsageError(
                "mlp needs labels that are one class or some floats an example, or a table's "
                "columns. Name them with --label_column, or write a model (docs/models.md)."
            )
        self._is_one = spec.label_classes is None
        shapes = {"": spec.label_shape} if self._is_one else spec.label_shape
        self._scales: dict[str, keras.Layer] = {}
        outputs = {}
        for number, (name, shape) in enumerate(shapes.items(), 1):
            if classes := (spec.label_classes or {}).get(name):
                outputs[name] = keras.layers.Dense(len(classes), name=f"logits{number}")(hidden)
                continue
            size = math.prod(shape)
            standard = keras.layers.Dense(size, kernel_initializer="zeros", name=f"values{number}")
            self._scales[name] = keras.layers.EinsumDense(
                "ab,b->ab",
                size,
                bias_axes="b",
                kernel_initializer="ones",
                trainable=False,
                dtype=keras.config.floatx(),  # Half precision cannot hold a price.
                name=f"units{number}",
            )
            outputs[name] = self._scales[name](standard(hidden))
        super().__init__(keras.Model(inputs, outputs[""] if self._is_one else outputs, name="mlp"))

    def initialize(self, train: Split) -> None:
        labels = self._by_name(train.all_labels())
        for name, scale in self._scales.items():
            values = np.asarray(labels[name], np.float64).reshape(len(train), -1)
            deviations = values.std(0)
            scale.set_weights([np.where(deviations > 0, deviations, 1), values.mean(0)])

    def loss(self, batch: Batch, outputs: Any) -> Any:
        labels, losses = self._by_name(batch.labels), []
        for name, output in self._by_name(outputs).items():
            if name in self._scales:
                errors = (output - _rows_like(labels[name], output)) / self._scales[name].kernel
                losses.append(ops.mean(ops.square(errors), 1))
            else:
                losses.append(ops.sparse_categorical_crossentropy(labels[name], output, True))
        return sum(losses[1:], losses[0])

    def metrics(self, batch: Batch, outputs: Any) -> Mapping[str, Any]:
        labels, found = self._by_name(batch.labels), {}
        for name, output in self._by_name(outputs).items():
            if name in self._scales:
                errors = output - _rows_like(labels[name], output)
                found[_of(name, "mae")] = ops.mean(ops.abs(errors), 1)
                if not batch.training:
                    found[_of(name, "rmse")] = ops.mean(ops.square(errors), 1)
            else:
                is_right = ops.equal(ops.cast(ops.argmax(output, 1), "int64"), labels[name])
                found[_of(name, "accuracy")] = ops.cast(is_right, output.dtype)
        return found

    def summarize(self, values: Mapping[str, np.ndarray], split: str) -> Mapping[str, float]:
        means = dict(super().summarize(values, split))
        return means | {_of(n, "rmse"): math.sqrt(means[_of(n, "rmse")]) for n in self._scales}

    def predict(self, inputs: Any) -> Any:
        found = {}
        for name, output in self._by_name(self.model(inputs, training=False)).items():
            if name in self._scales:
                found[_of(name, "prediction")] = output[:, 0] if output.shape[1] == 1 else output
            else:
                found[_of(name, "class_id")] = ops.cast(ops.argmax(output, 1), "int64")
                found[_of(name, "probabilities")] = ops.softmax(output)
        return found

    def _by_name(self, values: Any) -> Mapping[str, Any]:
        return {"": values} if self._is_one else values


def _rows_like(labels: Any, output: Any) -> Any:
    return ops.cast(ops.reshape(labels, (-1, output.shape[1])), output.dtype)


def _of(column: str, name: str) -> str:
    return f"{column}_{name}" if column else name


def _check_arguments(hidden: object, dropout: object) -> None:
    widths = hidden if isinstance(hidden, list | tuple) else [hidden]
    if not all(type(width) is int and 1 <= width <= 1 << 24 for width in widths):
        raise UsageError(
            f"--model_args: hidden={hidden} must be a whole number from 1 to {1 << 24:,}, or a "
            "list of them such as [256,64]. Write [] for no hidden layer."
        )
    if dropout is not None and not (isinstance(dropout, int | float) and 0 <= dropout < 1):
        raise UsageError(f"--model_args: dropout={dropout} must be at least 0 and below 1.")
