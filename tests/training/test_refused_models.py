"""Models that would be trained otherwise than their authors meant are refused."""

import keras
import numpy as np
import pytest
from keras import layers

import trainer
from tests.runs.format_1_refused import models
from trainer import Config, UsageError

SPLIT = {"towers": 2}
CASES = {
    "custom_gradient": ({"dataset": models.untested}, "its gradient function takes no `variables`"),
    "float8": (SPLIT, "the values of 2 micro-batches would be added up"),
    "float8 clipped": ({"clip_norm": 0.5}, "--clip_norm would change that value"),
    "late_weight": ({}, "was made after the model was built"),
    "lost_state": ({}, "seen, which is not among the model's weights"),
    "pixel_labels": ({"dataset": models.pictures, "augment": "flip"}, "and not its labels"),
    "probabilities": ({}, "last layer gives probabilities"),
    "short_table": ({"dataset": models.ids}, "was given an id outside 0 to 4"),
    "smoothed": ({"label_smoothing": 0.1}, "has its own `compute_loss`"),
    "stateful": ({}, "stateful=True"),
}


def train(model, **flags):
    usual = {"dataset": models.vectors, "batch_size": 6, "steps": 2, "xla": "off", "run_dir": "run"}
    return trainer.train(Config(model=model, **usual | flags))


@pytest.mark.parametrize("case", CASES)
def test_each_is_told_its_cause(case, in_tmp):
    flags, cause = CASES[case]
    with pytest.raises(UsageError, match=cause):
        train(getattr(models, case.split()[0]), **flags)


def test_an_error_of_keras_s_own_in_a_compiled_loss_is_passed_on(in_tmp):
    with pytest.raises(ValueError, match="loss"):
        train(models.unfit_compile)


class Subclassed(keras.Model):
    def __init__(self, activation):
        super().__init__()
        self.head = layers.Dense(3, activation)

    def call(self, x):
        return self.head(x)


ENDINGS = {
    "dense": lambda act: keras.Sequential([keras.Input((4,)), layers.Dense(3, act)]),
    "convolution": lambda act: keras.Sequential(
        [
            keras.Input((4,)),
            layers.Reshape((4, 1)),
            layers.Conv1D(3, 4, activation=act),
            layers.Flatten(),
        ]
    ),
    "subclass": Subclassed,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_loss_of_probabilities_on_logits(ending, in_tmp):
    def build(spec, activation=None):
        model = ENDINGS[ending](activation)
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    with pytest.raises(UsageError, match="from_logits=True"):
        train(build)
    assert train(lambda spec: build(spec, "softmax"))["step"] == 2


def test_an_optimizer_whose_state_would_be_dropped(in_tmp):
    def build(spec):
        model = models._stack()
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.optimizer.iterations.assign(np.int64(7))
        return model

    with pytest.raises(UsageError, match="already taken 7 steps"):
        train(build)
    assert train(build, optimizer="adam")["step"] == 2


def test_a_rate_scale_that_its_optimizer_would_ignore(in_tmp):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 5)

    class Grouped(trainer.Task):
        def groups(self):
            return [
                trainer.Group(
                    "*/bias", lambda learning_rate: keras.optimizers.SGD(schedule), rate_scale=2
                )
            ]

    with pytest.raises(UsageError, match="holds its own rate"):
        train(lambda spec: Grouped(models._stack()))


def test_an_attribute_from_initialize_that_no_checkpoint_can_hold(in_tmp):
    class Fits(trainer.Task):
        def initialize(self, train):
            self.model.layers[0].scaler = object()

    with pytest.raises(UsageError, match="sets `scaler` of the layer"):
        train(lambda spec: Fits(models._stack()))
