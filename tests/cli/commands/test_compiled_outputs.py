"""What `predict` makes of the outputs of a compiled model."""

import keras
import numpy as np
import pytest

from tests.engine.loss.test_losses import CLASSES, Wraps, X, compiled, dense, from_logits
from tests.support import saved_weights
from trainer import Config, train
from trainer.cli.main import main

pytestmark = pytest.mark.slow


class PredictsSigns(Wraps):
    def predict_step(self, data):
        return keras.ops.sign(super().predict_step(data))


def build(spec, kind):
    return {
        "by_value": lambda: compiled(dense(width=6), from_logits(), metrics=["accuracy"]),
        "each_alone": lambda: compiled(dense(), keras.losses.BinaryCrossentropy(from_logits=True)),
        "no_loss": lambda: compiled(dense()),
        "own_step": lambda: compiled(PredictsSigns(dense()), from_logits()),
    }[kind]()


def predicted(kind, labels, **flags):
    """What `predict` writes for the training examples, their logits, and the run's summary."""
    np.savez("data.npz", x_train=X, y_train=labels, x_test=X, y_test=labels)
    np.save("new.npy", X)
    flags |= {"model": f"{__file__}:build", "model_args": {"kind": kind}, "dataset": "data.npz"}
    summary = train(
        Config(**flags, steps=30, batch_size=26, xla="off", eval_every=0, run_dir="run")
    )
    assert main(["predict", "run", "--dataset=new.npy", "--output=found.npz"]) == 0
    kernel, bias, last_kernel, last_bias = saved_weights("run").values()
    logits = np.tanh(X @ kernel + bias) @ last_kernel + last_bias
    return dict(np.load("found.npz")), logits, summary


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def test_labels_that_keras_took_for_columns_are_named_by_those_columns(in_tmp):
    values = np.array([1, 2, 5])
    found, logits, summary = predicted("by_value", values[CLASSES], dataset_args="labels=classes")
    assert found["class_name"].astype(int).tolist() == values[logits[:, values].argmax(1)].tolist()
    np.testing.assert_allclose(found["probabilities"], softmax(logits)[:, values], atol=1e-5)
    right = np.mean(logits.argmax(1) == values[CLASSES])
    assert right > 0.3 and summary["eval"]["accuracy"] == pytest.approx(right)


def test_logits_of_a_binary_loss_each_get_a_sigmoid(in_tmp):
    found, logits, _ = predicted("each_alone", np.eye(3)[CLASSES])
    np.testing.assert_allclose(found["probabilities"], 1 / (1 + np.exp(-logits)), atol=1e-5)


def test_a_model_that_is_compiled_with_no_loss_and_adds_none_gives_logits(in_tmp):
    found, logits, _ = predicted("no_loss", CLASSES)
    np.testing.assert_allclose(found["probabilities"], softmax(logits), atol=1e-5)


def test_an_overridden_predict_step_gives_the_outputs(in_tmp):
    found, logits, _ = predicted("own_step", CLASSES)
    np.testing.assert_array_equal(found["outputs"], np.sign(logits))
