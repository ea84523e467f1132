"""A small use of each Keras loss, on a few classes at each position of a short sequence."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import losses as k

LENGTH, CLASSES = 4, 3


class Case(NamedTuple):
    make: Callable[[], keras.Loss]
    labels: str
    activation: str | None


def labels(kind, count, random):
    classes = random.integers(0, CLASSES, (count, LENGTH))
    made = {
        "classes": classes,
        "class": classes[:, 0],
        "transcript": classes[:, :2] % 2 + 1,
        "one_hot": np.eye(CLASSES)[classes],
        "bits": random.integers(0, 2, (count, LENGTH, CLASSES)).astype(float),
        "positive": random.uniform(0.5, 2, (count, LENGTH, CLASSES)),
    }[kind]
    return made.astype("float32") if made.dtype == float else made


def case(loss, labels, activation=None, **arguments):
    return Case(functools.partial(loss, **arguments), labels, activation)


_SPARSE = k.SparseCategoricalCrossentropy
MATCHING = {
    "BinaryCrossentropy": case(k.BinaryCrossentropy, "bits", "sigmoid"),
    "BinaryFocalCrossentropy": case(k.BinaryFocalCrossentropy, "bits", from_logits=True),
    "CategoricalCrossentropy": case(
        k.CategoricalCrossentropy, "one_hot", "softmax", label_smoothing=0.1
    ),
    "CategoricalFocalCrossentropy": case(k.CategoricalFocalCrossentropy, "one_hot", "softmax"),
    "CategoricalGeneralizedCrossEntropy": case(
        k.CategoricalGeneralizedCrossEntropy, "classes", "softmax"
    ),
    "CategoricalHinge": case(k.CategoricalHinge, "one_hot"),
    "CosineSimilarity": case(k.CosineSimilarity, "positive", "sigmoid"),
    "Hinge": case(k.Hinge, "bits"),
    "Huber": case(k.Huber, "positive"),
    "KLDivergence": case(k.KLDivergence, "one_hot", "softmax"),
    "LogCosh": case(k.LogCosh, "positive"),
    "MeanAbsoluteError": case(k.MeanAbsoluteError, "positive"),
    "MeanAbsolutePercentageError": case(k.MeanAbsolutePercentageError, "positive", "sigmoid"),
    "MeanSquaredError": case(k.MeanSquaredError, "positive"),
    "MeanSquaredLogarithmicError": case(k.MeanSquaredLogarithmicError, "positive", "softplus"),
    "Poisson": case(k.Poisson, "positive", "softplus"),
    "SparseCategoricalCrossentropy": case(_SPARSE, "classes", "softmax"),
    "SparseCategoricalCrossentropy_ignoring": case(
        _SPARSE, "classes", from_logits=True, ignore_class=0
    ),
    "SparseCategoricalFocalCrossentropy": case(
        k.SparseCategoricalFocalCrossentropy, "classes", "softmax", ignore_class=1
    ),
    "SquaredHinge": case(k.SquaredHinge, "bits"),
    "Dice_axis": case(k.Dice, "bits", "sigmoid", axis=-1),
    "Tversky_axis": case(k.Tversky, "bits", "sigmoid", alpha=0.3, axis=-1),
    **{
        f"MeanSquaredError_{reduction}": case(
            k.MeanSquaredError, "positive", "sigmoid", reduction=reduction
        )
        for reduction in ("sum", "mean", "mean_with_sample_weight")
    },
}
BY_SEQUENCE = {
    "CTC": case(k.CTC, "transcript"),
    "Dice_axes": case(k.Dice, "bits", "sigmoid", axis=(1, 2)),
}
JOINING = {
    "Circle": case(k.Circle, "class", "tanh", gamma=2.0),
    "Dice": case(k.Dice, "bits", "sigmoid"),
    "Dice_by_class": case(k.Dice, "bits", "sigmoid", axis=(0, 1)),
    "Tversky": case(k.Tversky, "bits", "sigmoid", alpha=0.3),
}
