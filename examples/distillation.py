"""Distillation: a small network learns from a frozen teacher that an earlier run trained.

For all of Fashion-MNIST, add `--dataset=fashion_mnist --data_dir=DIR` to both commands. To compare,
`perceptron` as the model learns from the labels alone, and `soft=1` from the teacher alone.

python -m trainer --model=examples/distillation.py:convnet --run_dir=runs/teacher
python -m trainer --model=examples/distillation.py:build --model_args=teacher=runs/teacher
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import trainer
from trainer import Batch, DataSpec, Split, Task

RECIPE = {"dataset": "fashion_sample", "epochs": 8, "learning_rate": 0.005, "lr_schedule": "cosine"}


def convnet(spec: DataSpec, width: int = 16) -> keras.Model:
    """The teacher."""
    stack = [
        keras.Input(spec.input_shape),
        layers.Conv2D(width, 4, 2, "same", activation="relu", name="conv1"),
        layers.Conv2D(2 * width, 3, 2, "same", activation="relu", name="conv2"),
        layers.Flatten(name="flatten"),
        layers.Dense(8 * width, "relu", name="features"),
        layers.Dropout(0.3, name="dropout"),
        layers.Dense(spec.num_classes, name="logits"),
    ]
    return keras.Sequential(stack, name="convnet")


def perceptron(spec: DataSpec, width: int = 64) -> keras.Model:
    """The student. As a --model of its own, it learns from the labels alone."""
    stack = [
        keras.Input(spec.input_shape),
        layers.Flatten(name="flatten"),
        layers.Dense(width, "relu", name="hidden"),
        layers.Dense(spec.num_classes, name="logits"),
    ]
    return keras.Sequential(stack, name="perceptron")


def build(spec: DataSpec, teacher: str, temperature: float = 2.0, soft: float = 0.5) -> Task:
    """`teacher` is a run folder, and `soft` is the teacher's share of the loss."""
    return Distillation(perceptron(spec), trainer.load(teacher), temperature, soft)


class Distillation(Task):
    def __init__(
        self, student: keras.Model, teacher: keras.Model, temperature: float, soft: float
    ) -> None:
        super().__init__(student)
        self.teacher = teacher  # beside the model: it is placed and saved, and not trained
        self.teacher.trainable = False
        self.temperature, self.soft = temperature, soft

    def loss(self, batch: Batch, outputs: tf.Tensor) -> tf.Tensor:
        taught = tf.cast(self.teacher(batch.inputs, training=False), outputs.dtype)
        wanted, got = (tf.nn.log_softmax(each / self.temperature) for each in (taught, outputs))
        divergence = tf.reduce_sum(tf.exp(wanted) * (wanted - got), 1) * self.temperature**2
        return self.soft * divergence + (1 - self.soft) * super().loss(batch, outputs)

    def initialize(self, train: Split) -> None:
        self.gallery = train.take(np.arange(min(len(train), 2000)))

    def figures(self) -> dict[str, np.ndarray]:
        """Row i has the mean softened probabilities of the images of class i. Darker is more."""
        images, labels = self.prepare(tf.constant(self.gallery.inputs)), self.gallery.labels

        def likeness(model: keras.Model) -> np.ndarray:
            shares = np.asarray(tf.nn.softmax(model(images) / self.temperature), np.float32)
            means = np.stack([shares[labels == label].mean(0) for label in np.unique(labels)])
            return np.kron(1 - np.sqrt(means), np.ones((16, 16)))

        return {
            "The teacher's classes": likeness(self.teacher),
            "The student's": likeness(self.model),
        }
