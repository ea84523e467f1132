"""Callbacks that save, watch evaluations or change the model, against the same under `fit`."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks as stock

import trainer
from tests.support import as_argv, records, saved_weights, start
from trainer import Config, UsageError, train

pytestmark = pytest.mark.usefixtures("in_tmp")
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 4)).astype("float32"), np.arange(12) % 3


def sets():
    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    return {"train": rows.batch(6), "validation": rows.take(8).batch(4)}


def build(spec=None, kind=keras.Sequential, *more):
    layers = [keras.layers.Dense(5, "tanh"), keras.layers.Rescaling(1.0), keras.layers.Dense(3)]
    model, random = kind([keras.Input((4,)), *more, *layers]), np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, 0.9), loss, metrics=["accuracy"], jit_compile=False)
    return model


def fitted(callbacks, make=build):
    model, data = make(), sets()
    model.fit(
        data["train"], validation_data=data["validation"], epochs=4, verbose=0, callbacks=callbacks
    )
    return model


def trained(callbacks, make=build, **flags):
    config = Config(
        model=lambda spec: make(), dataset=sets, epochs=4, run_dir="run", xla="off", **flags
    )
    train(config, callbacks=callbacks)
    return list(saved_weights("run").values())


def assert_close(found, wanted):
    for own, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(own, theirs, atol=1e-5)


def events(folder):
    files = sorted(Path(folder).rglob("events.*"))
    read = (e for file in files for e in tf.compat.v1.train.summary_iterator(str(file)))
    found = [(v.tag, e.step, tf.make_ndarray(v.tensor)) for e in read for v in e.summary.value]
    return sorted(
        (tag, step, float(value))
        for tag, step, value in found
        if value.dtype.kind == "f" and not value.ndim
    )


class Staged(stock.Callback):
    """It freezes a layer and sets a factor, asks for a new step an epoch later, and unfreezes."""

    def on_train_begin(self, logs=None):
        self.model.layers[1].scale = 0.5

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            self.model.layers[0].trainable, self.model.layers[1].scale = False, 2.0
        if epoch == 2:
            self.model.layers[0].trainable = True
        if epoch in (1, 2):
            self.model.make_train_function(force=True)


@pytest.mark.parametrize(
    ("flags", "stops"),
    [
        ({"towers": 2}, [None]),
        pytest.param({"towers": 2, "strategy": "mirrored"}, [3, 5, None], marks=pytest.mark.slow),
        pytest.param({"towers": 2, "strategy": "sharded"}, [4, None], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_change_to_a_layer_counts_when_it_would_in_fit(flags, stops):
    for stop in stops:
        found = trained([Staged()], **flags, stop_after=stop)
    assert_close(found, fitted([Staged()]).get_weights())


def staged_task(spec):
    class WithStages(trainer.Task):
        def callbacks(self):
            return [Staged()]

    return WithStages(build())


@pytest.mark.slow
def test_the_chief_s_change_to_a_layer_reaches_every_worker():
    flags = {"model": f"{__file__}:staged_task", "dataset": f"{__file__}:sets", "epochs": 4}
    process = start(
        *as_argv(flags), "--strategy=multi_worker", "--local_workers=2", "--run_dir=run"
    )
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert_close(saved_weights("run").values(), fitted([Staged()]).get_weights())


def test_a_change_that_cannot_be_followed_is_refused():
    def frozen():
        model = build()
        model.layers[0].trainable = False
        return model

    class Thaw(stock.Callback):
        def on_train_begin(self, logs=None):
            self.model.layers[0].trainable = True

    with pytest.raises(UsageError, match="unfreezes .*kernel"):
        trained([Thaw()], frozen)


@pytest.mark.parametrize("steps", [3, 4])
def test_what_is_added_to_the_logs_is_recorded_also_in_an_epoch_that_is_cut_short(steps):
    number = stock.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(number=epoch))
    config = Config(model=build, dataset=sets, steps=steps, run_dir="run", xla="off")
    train(config, callbacks=[number])
    assert [(r["step"], r["number"]) for r in records("run")] == [(2, 0), (steps, 1)]


def test_checkpoints_boards_testing_hooks_and_added_logs():
    class Watcher(stock.Callback):
        def on_train_begin(self, logs=None):
            self.seen = []

        def on_test_batch_end(self, batch, logs=None):
            self.seen += [batch, logs["loss"], logs["accuracy"]]

        def on_test_end(self, logs=None):
            self.seen.append(logs["loss"])

        def on_epoch_end(self, epoch, logs=None):
            logs["doubled"] = 2 * logs["val_loss"]

    def make(name):
        best = stock.ModelCheckpoint(f"{name}/{{epoch}}.keras", "val_accuracy", save_best_only=True)
        return [Watcher(), best, stock.TensorBoard(f"{name}/board", write_graph=False)]

    theirs, ours = make("fit"), make("ours")
    history = fitted(theirs).history.history
    trained(ours, eval_batch_size=4)
    assert ours[0].seen == pytest.approx(theirs[0].seen, rel=1e-4)
    added = [record["doubled"] for record in records("run") if "doubled" in record]
    assert added == pytest.approx(history["doubled"], rel=1e-4)
    names = [sorted(path.name for path in Path(name).glob("*.keras")) for name in ("fit", "ours")]
    assert names[0] == names[1]
    assert_close(*(keras.saving.load_model(f"{n}/{names[0][-1]}").weights for n in ("fit", "ours")))
    found, wanted = events("ours/board"), events("fit/board")
    assert [each[:2] for each in found] == [each[:2] for each in wanted] and len(found) > 20
    assert [each[2] for each in found] == pytest.approx([each[2] for each in wanted], rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("AdamW", {"towers": 2, "strategy": "replicated"}),
        ("Nadam", {"towers": 2}),
        ("Adafactor", {}),
        ("Muon", {}),
        ("SGD", {}),
    ],
)
def test_a_checkpoint_has_the_optimizer_state_that_fit_saves(kind, flags):
    def make():
        model = build()
        model.compile(getattr(keras.optimizers, kind)(0.01), model.loss, jit_compile=False)
        return model

    def saving(name):
        whole = stock.ModelCheckpoint(f"{name}.keras")
        return [whole, stock.ModelCheckpoint(f"{name}.weights.h5", save_weights_only=True)]

    wanted = fitted(saving("fit"), make).optimizer.variables
    trained(saving("ours"), make, **flags)
    assert_close(keras.saving.load_model("ours.keras").optimizer.variables, wanted)
    model = make()
    model.optimizer.build(model.trainable_variables)
    model.load_weights("ours.weights.h5")
    assert_close(model.optimizer.variables, wanted)


def test_a_checkpoint_has_the_weights_alone_if_a_group_has_another_optimizer():
    class Grouped(trainer.Task):
        def groups(self):
            return [trainer.Group("bias", optimizer=keras.optimizers.RMSprop)]

    model = build()
    model.compile("adam", model.loss)
    weights = trained([stock.ModelCheckpoint("ours.keras")], lambda: Grouped(model))
    with pytest.warns(UserWarning, match="Skipping variable loading for optimizer"):
        assert_close(keras.saving.load_model("ours.keras").weights, weights)


def with_summaries(folder, has_step):
    writer = tf.summary.create_file_writer(folder)

    class Watching(keras.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x, training=False):
            with writer.as_default(), tf.summary.record_if(training):
                tf.summary.scalar("spread", tf.math.reduce_std(x), model.optimizer.iterations)
            return x

    class Stepping(keras.Sequential):
        def train_step(self, data):
            logs, step = super().train_step(data), self.optimizer.iterations
            with writer.as_default(), tf.summary.record_if(step % 2 == 0):
                tf.summary.scalar("size", tf.norm(self.weights[0]), step)
            return logs

    model = build(None, Stepping if has_step else keras.Sequential, Watching())
    return model, writer


@pytest.mark.parametrize("has_step", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_summary_in_the_step_is_written_once_and_of_the_global_batch(has_step):
    def written(folder, run):
        writers = []

        def make():
            model, writer = with_summaries(folder, has_step)
            writers.append(writer)
            return model

        run(make)
        writers[0].flush()
        return [
            (tag.rpartition("/")[2], tag.count("/"), step, v) for tag, step, v in events(folder)
        ]

    wanted = written("fit", lambda make: fitted([], make))
    for found in (
        written("flags", lambda make: trained([], make, towers=2, grad_accum=2)),
        written("one line", lambda make: trainer.fit(make(), sets()["train"], epochs=4, towers=3)),
    ):
        assert len(found) == (12 if has_step else 8)
        assert sorted(each[:3] for each in found) == sorted(each[:3] for each in wanted)
        assert sorted(e[3] for e in found) == pytest.approx(sorted(e[3] for e in wanted), rel=1e-4)
