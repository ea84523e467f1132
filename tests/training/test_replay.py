"""A step that is not finite is replayed, and its cause is named."""

import inspect
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests import toys
from tests.engine.graph.test_global_batch import Contrastive, encoder
from tests.engine.keras_models import FLAGS, X, Y, stack
from tests.engine.test_phases import Game
from tests.support import start
from trainer import Config, Dataset, Generated, RunError, Task, train
from trainer.run_folder.checkpoints import Checkpoints
from trainer.training import replay

slow = pytest.mark.slow


def failure(folder, build, data=(X, Y), callbacks=(), **flags):
    config = Config(model=lambda spec: build(), dataset=data, run_dir=folder, **FLAGS | flags)
    with pytest.raises(RunError) as caught:
        train(config, callbacks=callbacks)
    return str(caught.value)


def through(function):
    def build():
        odd = layers.Lambda(function, output_shape=(5,), name="odd")
        return stack(layers.Dense(5, use_bias=False), odd, layers.Dense(3))

    return build


def with_row(row, value):
    changed = X.copy()
    changed[row] = value
    return changed, Y


def test_the_gradient_of_a_root_at_zero_is_traced_to_its_layer_line_and_example(tmp_path):
    line = inspect.currentframe().f_lineno + 1
    build = through(lambda x: tf.sqrt(x * x))
    said = failure(tmp_path, build, with_row(7, 0), batch_size=6, towers=2, steps=9)
    assert f"backward pass: the gradient of Sqrt in the layer odd ({__file__}:{line})" in said
    assert re.search(r"at row \d of the batch, which is training example 7", said)
    assert "Keep its argument above 0" in said and "learning_rate" not in said


class Late(Task):
    """Its loss fails from the fifth step on, behind infinities that do no harm."""

    def loss(self, batch, outputs):
        masked = outputs + tf.constant([0, 0, -np.inf]) + tf.math.log([1.0, 1.0, 0.0])
        unchosen = tf.where(batch.ids < 0, tf.math.log(-1 - batch.inputs[:, 0] ** 2), 0.0)
        late = tf.sqrt(3.0 - tf.cast(batch.epochs, tf.float32))[:, None]
        return tf.nn.softmax(masked + late)[:, 0] + unchosen


def test_it_starts_from_a_checkpoint_blames_no_mask_and_writes_nothing(tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def watched(*arguments):
        before, said = contents(), explained(*arguments)
        assert contents() == before
        return said

    explained = replay.Replay.explained
    monkeypatch.setattr(replay.Replay, "explained", watched)
    said = failure(tmp_path, lambda: Late(encoder()), steps=9, checkpoint_every=3, input="feed")
    assert said.startswith("Step 5: the loss is nan")
    assert "forward pass: Sqrt in the task or the loss" in said and "step 3 is kept" in said
    assert Checkpoints(tmp_path).steps() == [3]


@slow
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (
            lambda x: tf.where(x > 0, x * tf.sqrt(x), 0.0),
            "Sqrt in the layer odd .* leaves that value",
        ),
        (lambda x: tf.nn.softmax(x - np.inf), "Softmax in the layer odd .* mask's infinities"),
        (lambda x: tf.exp(x * 1e3), "Exp in the layer odd .* gave inf from values up to"),
    ],
)
def test_the_remedy_fits_the_op(tmp_path, function, words):
    assert re.search(words, failure(tmp_path, through(function)))


@slow
def test_bad_data_is_found_behind_a_global_sum(tmp_path):
    said = failure(tmp_path, lambda: Contrastive(encoder()), spoilt_data(), towers=3)
    assert "in the data: the inputs have nan at row 11 of the batch." in said


@slow
def test_an_update_that_overflows_a_weight(tmp_path):
    data = {"x_train": np.full((13, 1), 1e10, "float32")}
    flags = {"learning_rate": 1e30, "checkpoint_every": 0}
    said = failure(tmp_path, lambda: toys.OutputIsLoss(toys.Weighted(name="w")), data, **flags)
    assert "The update of step 1 left -inf in the weight w/w. Lower --learning_rate" in said


@slow
def test_a_rate_that_a_callback_raised_after_the_checkpoint(tmp_path):
    raising = keras.callbacks.LearningRateScheduler(lambda epoch: 1e30 if epoch else 0.1)
    build = through(lambda x: x)
    said = failure(tmp_path, build, (X[:12], Y[:12]), [raising], batch_size=4, steps=9)
    assert re.match(
        "Step 5: .* MatMul in the layer .* grown too large. Lower --learning_rate", said
    )


@slow
def test_a_later_phase_under_xla(tmp_path):
    class Spoilt(Game):
        def generator_loss(self, batch):
            return super().generator_loss(batch) / tf.cast(3 - batch.epochs, tf.float32)

    said = failure(tmp_path, Spoilt, steps=6, xla="on")
    assert re.match("Step 4, phase generator: .* forward pass: RealDiv .* divisor", said)


@slow
def test_float16_that_overflows_at_the_lowest_scale(tmp_path):
    flags = {"precision": "mixed_float16", "loss_scale": 4, "steps": 9}
    said = failure(tmp_path, through(lambda x: x * 6e4 * 6e4), **flags)
    assert re.match("Step 3: .* Mul in the layer odd .* float16 ends", said)


@slow
@pytest.mark.parametrize("reason", ["did not fail again", "needs more than", "replay failed"])
def test_the_first_error_stands_if_no_cause_is_found(tmp_path, monkeypatch, reason):
    made = []

    def build():
        made.append(len(made))
        if made[1:] and reason == "replay failed":
            raise LookupError("only once")
        return encoder() if made[1:] else Late(encoder())

    if reason == "needs more than":
        monkeypatch.setattr(replay, "SECONDS", -1)
    said = failure(tmp_path, build, steps=9, checkpoint_every=0)
    assert re.match(f"Step 5: the loss is nan .* Lower --learning_rate.*{reason}", said)


def spoilt_data():
    def batches(steps):
        return (with_row(11, np.nan) if step == 3 else (X, Y) for step in steps)

    return Dataset(Generated(batches))


WORKERS_MODEL = """
import keras, numpy as np, trainer

class Centred(trainer.Task):
    def loss(self, batch, outputs):
        return (outputs - batch.sum(outputs) / 13)[:, 0] ** 2

def build(spec):
    return Centred(keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]))

def data():
    def batches(steps):
        for step in steps:
            inputs = np.arange(52, dtype="float32").reshape(13, 4)
            inputs[11] *= np.nan if step == 4 else 1
            yield inputs, np.arange(13) % 3

    return trainer.Dataset(trainer.Generated(batches))
"""


@slow
def test_workers_replay_together(tmp_path):
    (tmp_path / "own.py").write_text(WORKERS_MODEL)
    flags = ["--model=own.py:build", "--dataset=own.py:data", "--xla=off", "--run_dir=run"]
    flags += ["--strategy=multi_worker", "--local_workers=2", "--batch_size=13", "--steps=9"]
    process = start(*flags, "--checkpoint_every=2", cwd=tmp_path)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 1 and "Traceback" not in output, output
    assert "the inputs have nan at row 11" in output, output
