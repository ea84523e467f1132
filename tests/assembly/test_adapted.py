"""What a run keeps besides its model's weights: vocabularies, other adapted state, a teacher."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import trainer
from tests.support import TOYS, largest_difference, saved_weights
from trainer import Config, Task
from trainer.assembly import adapted
from trainer.assembly.experiment import open_experiment
from trainer.cli.main import main
from trainer.engine.model.network import Network
from trainer.run_folder import checkpoint_keys
from trainer.run_folder.checkpoints import Checkpoints

TEXTS = np.array(["red red", "green red tea", "blue", "café au lait"], object)


def texts(words=4):
    labels = np.arange(14) % words
    return (TEXTS[labels], labels % 3), (TEXTS, np.arange(4) % 3)


class Adapts(Task):
    def initialize(self, train):
        self.model.layers[0].adapt(train.take(np.arange(len(train))).inputs)


def reader(spec):
    made = [layers.TextVectorization(12, name="words"), layers.Embedding(12, 4, mask_zero=True)]
    with keras.RematScope("full"):
        made += [layers.GlobalAveragePooling1D(), layers.Dropout(0.2), layers.Dense(3)]
    return Adapts(keras.Sequential([keras.Input((), dtype="string"), *made], name="reader"))


def flags(model="reader", **more):
    own = {"model": f"{__file__}:{model}", "dataset": f"{__file__}:texts"}
    return own | {"batch_size": 7, "steps": 4, "learning_rate": 0.1} | more


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    return folder, trainer.train(Config(**flags(towers=3, run_dir=folder)))


@pytest.mark.slow
def test_an_adapted_vocabulary_serves_eval_predict_and_export(run, tmp_path):
    folder, summary = run
    assert main(["eval", str(folder)]) == 0
    assert main(["predict", str(folder), f"--dataset={__file__}:texts"]) == 0
    for name in ("saved", "model.keras"):
        assert main(["export", str(folder), f"--output={tmp_path / name}"]) == 0
    served = tf.saved_model.load(str(tmp_path / "saved"))(tf.constant(TEXTS))["probabilities"]
    loss = -np.log(served.numpy()[np.arange(4), np.arange(4) % 3]).mean()
    assert loss == pytest.approx(summary["eval"]["loss"], abs=1e-5)


@pytest.mark.slow
def test_such_a_run_resumes_exactly(run, tmp_path):
    for stop_after in (2, None):
        trainer.train(Config(**flags(towers=3, run_dir=tmp_path, stop_after=stop_after)))
    assert largest_difference(saved_weights(tmp_path), saved_weights(run[0])) == 0


@pytest.mark.slow
def test_a_table_that_is_taken_over_brings_its_vocabulary(run):
    def vocabulary(**more):
        with open_experiment(Config(**flags(xla="off", **more))) as experiment:
            return experiment.task.model.layers[0].get_vocabulary()

    other = {"dataset": (TEXTS[np.arange(14) % 2], np.arange(14) % 3)}
    assert vocabulary(**other, init_from=run[0] / "weights.npz") == vocabulary()
    assert vocabulary(**other) != vocabulary()


def test_a_subclassed_model_is_built_before_its_vocabulary_is_adapted(capfd):
    class Reader(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = layers.TextVectorization(9, output_sequence_length=2)
            self.table = layers.Embedding(9, 3)

        def call(self, texts):
            return tf.reduce_mean(self.table(self.words(texts)), 1)

    with open_experiment(Config(**flags() | {"model": lambda spec: Adapts(Reader())})) as run:
        run.advance(1)
        assert run.task.model.words(["red tea", "other"]).numpy().all(1).tolist() == [True, False]
    assert "stack trace" not in capfd.readouterr().err


class Shift(keras.Layer):
    def __init__(self):
        super().__init__(name="shift")
        self._by, self.times = np.zeros(1, "float32"), tf.Variable(1.0, trainable=False)

    def call(self, x):
        return x * self.times + self._by


def test_state_that_is_no_weight_comes_back_from_a_checkpoint(tmp_path):
    def fresh():
        holder = keras.Layer(name="holder")
        holder.parts = [
            layers.TextVectorization(9, output_mode="tf_idf", pad_to_max_tokens=True, name="idf"),
            layers.StringLookup(encoding="latin-1", name="raw"),
            layers.IntegerLookup(name="numbers"),
            layers.Discretization(num_bins=3, name="bins"),
        ]
        holder.shift = Shift()
        holder.given = layers.StringLookup(vocabulary=["a"], name="given")
        return Network(Adapts(holder))

    inputs = [TEXTS, [b"\xff", b"a\n", b"a\n"], [7, 7, -4], np.linspace(0, 1, 9, dtype="float32")]
    inputs = list(map(tf.constant, inputs))

    def outputs(model):
        pairs = zip([*model.parts, model.shift], [*inputs, inputs[-1]], strict=True)
        return [layer(x).numpy().tolist() for layer, x in pairs]

    first, second = fresh(), fresh()
    with adapted.recording(first) as found:
        for layer, x in zip(first.task.model.parts, inputs, strict=True):
            layer.adapt(x)
        first.task.model.shift._by += 3
        first.task.model.shift.times.assign(2)
        first.task.names = ("a", "b")
    assert "given" not in map(adapted.holder_of, found)
    Checkpoints(tmp_path).save(1, checkpoint_keys.of_adapted(found), {})
    adapted.restore(second, Checkpoints(tmp_path).open("latest").adapted)
    assert outputs(second.task.model) == outputs(first.task.model)
    assert second.task.names == ("a", "b")


class Distils(Task):
    def loss(self, batch, outputs):
        return tf.reduce_sum((outputs - self.teachers[0](batch.inputs)) ** 2, 1)


def student(spec):
    task = Distils(keras.Sequential([keras.Input((6,)), layers.Dense(3)], name="student"))
    task.teachers = [layers.Dense(3, trainable=False, name="teacher")]
    task.teachers[0].build((None, 6))
    return task


@pytest.mark.slow
def test_a_teacher_is_saved_and_a_checkpoint_without_it_still_opens(tmp_path):
    own = flags("student", dataset=f"{TOYS}:plain_data", xla="off")
    trainer.train(Config(**own, run_dir=tmp_path / "whole"))
    trainer.train(Config(**own, run_dir=tmp_path / "old", stop_after=2))
    checkpoints = Checkpoints(tmp_path / "old")
    step, values, progress, _ = checkpoints.open("latest")
    assert "weights/task.teachers.0/teacher/kernel" in values
    checkpoints.save(step, {k: v for k, v in values.items() if "teacher" not in k}, progress)
    assert main(["eval", str(tmp_path / "old")]) == 0
    trainer.train(Config(**own, run_dir=tmp_path / "old"))
    assert largest_difference(*(saved_weights(tmp_path / name) for name in ("old", "whole"))) == 0
