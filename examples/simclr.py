"""SimCLR: negatives from the whole global batch, and synchronised batch norm. It uses no labels.

For all of Fashion-MNIST, add `--dataset=fashion_mnist --data_dir=DIR`. Debian's package
dataset-fashion-mnist has the files. benchmarks/research.py scores the run.

python -m trainer --model=examples/simclr.py:build --towers=2
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from trainer import Batch, DataSpec, Split, Task

RECIPE = {
    "dataset": "fashion_sample",
    "batch_size": 256,
    "epochs": 5,
    "learning_rate": 0.005,
    "lr_schedule": "cosine",
}


def build(spec: DataSpec, width: int = 16, temperature: float = 0.2) -> Task:
    def normalized(layer: keras.Layer) -> list[keras.Layer]:
        return [layer, layers.BatchNormalization(momentum=0.9, synchronized=True), layers.ReLU()]

    encoder = keras.Sequential(
        [
            keras.Input(spec.input_shape),
            *normalized(layers.Conv2D(width, 4, 2, use_bias=False)),
            *normalized(layers.Conv2D(2 * width, 3, 2, use_bias=False)),
            layers.Flatten(),
            *normalized(layers.Dense(16 * width, use_bias=False)),
        ],
        name="encoder",
    )
    head = [*normalized(layers.Dense(8 * width, use_bias=False)), layers.Dense(4 * width)]
    return SimClr(keras.Sequential([encoder, *head], name="simclr"), temperature)


def random_view(batch: Batch) -> tf.Tensor:
    """A crop of each image at full size, mirrored half of the time, with other grey levels."""

    def resampling(size: int) -> tf.Tensor:
        """For each image, the matrix that stretches a part of one axis linearly."""
        share, pixels = batch.random.uniform((1, 1), 0.6, 1), np.arange(size)
        start = batch.random.uniform((1, 1)) * (1 - share) * (size - 1)
        return tf.nn.relu(1 - tf.abs(start + share * pixels[:, None] - pixels))

    _, height, width, _ = batch.inputs.shape
    images = tf.einsum("nih,nhwc->niwc", resampling(height), batch.inputs)
    images = tf.einsum("njw,niwc->nijc", resampling(width), images)
    images = tf.where(batch.random.uniform((1, 1, 1)) < 0.5, images[:, :, ::-1], images)
    return images * batch.random.uniform((1, 1, 1), 0.5, 1.5)


class SimClr(Task):
    def __init__(self, model: keras.Model, temperature: float) -> None:
        super().__init__(model)
        self.temperature = temperature

    def forward(self, batch: Batch) -> tf.Tensor:
        """Each of an example's two views scores all 2N views of the global batch: (rows, 2, 2N)."""
        views = tf.concat([random_view(batch), random_view(batch)], 0)
        codes = tf.cast(self.model(views, training=batch.training), views.dtype)
        own = tf.stack(tf.split(tf.nn.l2_normalize(codes, 1), 2), 1)
        everyone = tf.reshape(batch.gather(own), [-1, own.shape[-1]])
        scores = tf.einsum("nvc,mc->nvm", own, everyone) / self.temperature
        itself = 2 * batch.positions[:, None] + [0, 1]
        return scores - 1e9 * tf.one_hot(itself, everyone.shape[0], dtype=scores.dtype)

    def loss(self, batch: Batch, outputs: tf.Tensor) -> tf.Tensor:
        twins = 2 * batch.positions[:, None] + [1, 0]
        return tf.reduce_mean(keras.ops.sparse_categorical_crossentropy(twins, outputs, True), 1)

    def metrics(self, batch: Batch, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        found = tf.argmax(outputs, 2) == 2 * batch.positions[:, None] + [1, 0]
        return {"twin_found": tf.reduce_mean(tf.cast(found, outputs.dtype), 1)}

    def predict(self, inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"features": self.model.get_layer("encoder")(inputs, training=False)}

    def initialize(self, train: Split) -> None:
        self.gallery = train.take(np.arange(min(len(train), 2000))).inputs

    def figures(self) -> dict[str, np.ndarray]:
        images = self.prepare(tf.constant(self.gallery))
        features = keras.utils.normalize(np.asarray(self.predict(images)["features"], np.float32))
        nearest = np.argsort(-features[:16] @ features.T)[:, :5]
        columns = [np.vstack(self.gallery[column]) for column in nearest]
        return {"Images, each above its four nearest neighbours": np.hstack(columns).squeeze()}
