"""uint8 images are divided by 255 unless the model rescales them itself."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import applications, layers, ops

from tests.engine.loss.test_losses import Wraps, compiled, from_logits, halves
from tests.engine.whole_batch import assert_same, by_keras, ours
from trainer import DataSpec, Examples, Task
from trainer.engine import pixels
from trainer.engine.loss import task_batch
from trainer.engine.model.network import Network

IMAGES = np.random.default_rng(0).integers(0, 256, (26, 4, 4, 3), "uint8")
CLASSES = np.arange(26) % 3


def after(first, dtype="float32"):
    inputs = keras.Input((4, 4, 3), dtype=dtype)
    return keras.Model(inputs, layers.Dense(3)(layers.Flatten()(first(inputs))))


def adapted(images):
    layer = layers.Normalization()
    layer.adapt(images.astype("float32"))
    return layer


def standardised(x):
    return (x - ops.mean(x, (1, 2, 3), True)) / (ops.std(x, (1, 2, 3), True) + 1e-6)


class Scales(keras.Model):
    """It has no layer with weights but itself."""

    def __init__(self):
        super().__init__()
        self.rescaling = layers.Rescaling(1 / 255)
        self.kernel = self.add_weight((3, 3))

    def call(self, inputs):
        return ops.mean(self.rescaling(inputs), (1, 2)) @ self.kernel


def rescaled(task, inputs=IMAGES):
    spec, sample = DataSpec((4, 4, 3), 3, "uint8"), Examples(inputs, CLASSES)
    task_batch.build(task, spec, sample)
    names = inputs if isinstance(inputs, dict) else [""]
    return {name for name in names if pixels.is_rescaled(Network(task), spec, sample, name)}


RESCALING = {
    "Rescaling": lambda: after(layers.Rescaling(1 / 255)),
    "to -1 and 1": lambda: after(layers.Rescaling(1 / 127.5, -1)),
    "a division": lambda: after(lambda x: x / 255),
    "after augmentation": lambda: after(
        keras.Sequential([layers.RandomFlip(), layers.Rescaling(1 / 255)])
    ),
    "in a subclass": lambda: Wraps(after(layers.Rescaling(1 / 255))),
    "beside a model's own weights": Scales,
    "MobileNetV2's": lambda: after(applications.mobilenet_v2.preprocess_input),
    "ResNet's": lambda: after(applications.resnet.preprocess_input),
    "DenseNet's": lambda: after(applications.densenet.preprocess_input),
    "Normalization of pixels": lambda: after(adapted(IMAGES)),
    "a uint8 input": lambda: after(lambda x: ops.cast(x, "float32"), "uint8"),
}
NOT_RESCALING = {
    "nothing": lambda: after(lambda x: x),
    "from 0 and 1 to -1 and 1": lambda: after(layers.Rescaling(2, -1)),
    "there and back": lambda: after(lambda x: layers.Rescaling(1 / 255)(x * 255)),
    "Normalization of 0 to 1": lambda: after(adapted(IMAGES / 255)),
    "Normalization not adapted": lambda: after(layers.Normalization()),
    "batch normalization": lambda: after(layers.BatchNormalization()),
    "each image standardised": lambda: after(standardised),
    "TensorFlow's standardisation": lambda: after(
        layers.Lambda(tf.image.per_image_standardization)
    ),
    "a threshold": lambda: after(lambda x: ops.cast(x > 0.5, "float32")),
    "pooling": lambda: after(layers.GlobalAveragePooling2D()),
}


@pytest.mark.parametrize("name", RESCALING | NOT_RESCALING)
def test_it_is_found_whether_a_model_rescales(name):
    model = (RESCALING | NOT_RESCALING)[name]()
    assert rescaled(Task(model)) == ({""} if name in RESCALING else set())


def test_each_of_several_images_has_its_own_answer():
    inputs = {name: keras.Input((4, 4, 3), name=name) for name in ("photo", "sketch")}
    both = [layers.Conv2D(2, 1)(inputs["sketch"]), layers.Conv2D(2, 1)(inputs["photo"] / 255)]
    task = Task(keras.Model(inputs, layers.Dense(3)(layers.Flatten()(layers.add(both)))))
    pixels.leave_raw(task, rescaled(task, dict.fromkeys(inputs, IMAGES)))
    prepared = task.prepare(dict.fromkeys(inputs, tf.constant(IMAGES)))
    np.testing.assert_array_equal(prepared["photo"], IMAGES)
    np.testing.assert_allclose(prepared["sketch"], IMAGES / 255, rtol=1e-6)


def test_a_tasks_own_prepare_is_left_alone():
    class Prepares(Task):
        def prepare(self, inputs):
            return 255 * super().prepare(inputs)

    assert not rescaled(Prepares(RESCALING["Rescaling"]()))


class Adapts(Task):
    def initialize(self, train):
        self.model.layers[1].adapt(train.take(np.arange(13)).inputs.astype("float32"))


@pytest.mark.parametrize(
    ("kind", "divisor", "flags"),
    [
        ("Rescaling", 1, {}),
        pytest.param("nothing", 255, {}, marks=pytest.mark.slow),
        pytest.param("DenseNet's", 1, {"towers": 3, "xla": "on"}, marks=pytest.mark.slow),
    ],
)
def test_pixels_are_scaled_once(kind, divisor, flags):
    def build(spec):
        return compiled((RESCALING | NOT_RESCALING)[kind](), from_logits())

    got = ours(build, halves(IMAGES, CLASSES), **flags)
    assert_same(got, by_keras(build, halves(IMAGES.astype("float32") / divisor, CLASSES), got))


@pytest.mark.slow
def test_a_normalization_that_the_task_adapts_to_pixels_gets_pixels():
    data = halves(IMAGES, CLASSES)
    got = ours(lambda spec: Adapts(compiled(after(layers.Normalization()), from_logits())), data)
    want = by_keras(lambda spec: compiled(after(adapted(IMAGES[:13])), from_logits()), data, got)
    assert_same(got, want)
