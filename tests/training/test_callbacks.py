import collections
import csv
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks as stock

import trainer
from tests import toys
from tests.support import as_argv, largest_difference, records, saved_weights, start, toy
from trainer import Config, Phase, Task, UsageError, train
from trainer.assembly import callbacks as declaring
from trainer.assembly.experiment import open_experiment
from trainer.training.callbacks import encoding
from trainer.training.callbacks.attributes import Attributes

pytestmark = pytest.mark.usefixtures("in_tmp")
PLAIN = toy("plain", "plain_data", xla="off", epochs=3, batch_size=40)
CONTROLLED = PLAIN | {
    "model": f"{Path(__file__).with_name('controlled.py')}:build",
    "epochs": 9,
    "log_every": 2,
    "precision": "float64",
}


def rows(path="log.csv"):
    with open(path) as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


class Diary(stock.Callback):
    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at, self.calls, self.losses = stop_at, [], []

    def on_epoch_begin(self, epoch, logs=None):
        self.calls.append(("epoch", epoch, self.params["epochs"], self.params["steps"]))

    def on_train_batch_begin(self, batch, logs=None):
        self.calls.append(("batch", batch, int(self.model.optimizer.iterations)))

    def on_batch_end(self, batch, logs=None):
        self.losses.append(logs["loss"])
        self.model.stop_training = len(self.losses) == self.stop_at

    def on_epoch_end(self, epoch, logs=None):
        self.calls.append(("end", epoch))
        self.losses.append(float(self.model(np.ones((1, 6)))[0, 0]))

    def on_train_end(self, logs=None):
        self.calls.append(("done", sorted(set(logs) - {"learning_rate"})))


def compiled(spec=None):
    dense = [
        keras.layers.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(units))
        for units in (5, 3)
    ]
    model = keras.Sequential([keras.Input((6,)), dense[0], keras.layers.ReLU(), dense[1]])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5, momentum=0.9), loss, metrics=["accuracy"])
    return model


def with_fit_and_here(make, data, batch_size, epochs, **flags):
    """Each side's callbacks and weights, and our summary."""
    model, theirs, ours = compiled(), make("fit.csv"), make("log.csv")
    model.fit(*data[0], batch_size, epochs, 0, theirs, validation_data=data[1], shuffle=False)
    flags |= {"batch_size": batch_size, "epochs": epochs, "xla": "off", "run_dir": "run"}
    summary = train(Config(model=compiled, dataset=data, **flags), callbacks=ours)
    loaded = trainer.load("run", model=compiled).get_weights()
    for mine, reference in zip(loaded, model.get_weights(), strict=True):
        np.testing.assert_allclose(mine, reference, atol=2e-5)
    return theirs, ours, summary


def test_the_stock_callbacks_do_what_they_do_in_fit():
    def make(log):
        return [
            stock.LearningRateScheduler(lambda epoch, rate: rate * 1.05),
            stock.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.02, cooldown=2),
            stock.EarlyStopping(patience=3, min_delta=0.02, restore_best_weights=True),
            stock.TerminateOnNaN(),
            stock.CSVLogger(log),
            stock.History(),
        ]

    theirs, ours, summary = with_fit_and_here(
        make, toys.plain_data(24), 24, 60, strategy="replicated", towers=2
    )
    expected, stopper = rows("fit.csv"), theirs[2]
    assert rows() == [pytest.approx(row, abs=2e-5) for row in expected]
    assert min(np.diff([row["learning_rate"] for row in expected])) < 0
    assert (summary["status"], summary["step"]) == ("stopped_early", stopper.stopped_epoch + 1)
    assert summary["eval"]["loss"] == pytest.approx(stopper.best, abs=2e-5)
    assert ours[-1].history["val_loss"] == pytest.approx(theirs[-1].history["val_loss"], abs=2e-5)
    used = [row["learning_rate"] for row in expected]
    assert [record["learning_rate"] for record in records("run")] == pytest.approx(used)


def test_batch_hooks_are_called_for_each_step_with_the_epoch_s_mean_so_far():
    (inputs, labels), test = toys.plain_data(1)
    alike = np.repeat(inputs, 6, 0), np.repeat(labels, 6)  # so that the order does not matter
    (theirs,), (ours,), summary = with_fit_and_here(
        lambda log: [Diary(stop_at=6)], (alike, test), 2, 4, log_every=2
    )
    assert ours.calls == theirs.calls and summary["step"] == 5
    assert ours.losses == pytest.approx(theirs.losses, abs=2e-5)


def test_a_resume_gives_the_same_weights_stop_and_file(capsys):
    whole = train(Config(**CONTROLLED, run_dir="whole"))
    log = Path("log.csv").read_text()
    assert (whole["status"], whole["step"]) == ("stopped_early", 13)  # 5 epochs of 101 / 40 steps
    assert [row["learning_rate"] for row in rows()] == [0.2, 0.2, 0.2, 0.1, 0.05]

    train(Config(**CONTROLLED, run_dir="cut", stop_after=7))
    shutil.copytree("cut", "killed")
    train(Config(**CONTROLLED, run_dir="cut", stop_after=11))  # rows that `killed` never saved
    assert train(Config(**CONTROLLED, run_dir="killed"))["eval"] == whole["eval"]
    assert largest_difference(saved_weights("killed"), saved_weights("whole")) == 0
    assert Path("log.csv").read_text() == log
    assert "callback" not in capsys.readouterr().err.replace("A callback is judging", "")


@pytest.mark.slow
def test_a_run_that_ended_inside_an_epoch_and_restored_weights_can_be_made_longer():
    flags = {name: value for name, value in CONTROLLED.items() if name != "epochs"}
    whole = train(Config(**flags, steps=20, run_dir="whole"))
    expected = [pytest.approx(row) for row in rows()]
    train(Config(**flags, steps=9, run_dir="longer"))
    assert len(rows()) == 4
    for _ in range(2):  # the second start has nothing to train
        assert train(Config(**flags, steps=20, run_dir="longer"))["eval"] == whole["eval"]
        assert largest_difference(saved_weights("longer"), saved_weights("whole")) == 0
        assert rows() == expected


@pytest.mark.slow
def test_every_copy_and_worker_follows_the_callbacks():
    train(Config(**CONTROLLED, run_dir="one"))
    expected = [pytest.approx(row) for row in rows()]
    train(Config(**CONTROLLED | {"xla": "on"}, run_dir="mirrored", strategy="mirrored", towers=2))
    assert rows() == expected
    flags = CONTROLLED | {"run_dir": "workers", "strategy": "multi_worker", "local_workers": 2}
    for more in (["--stop_after=7"], []):
        process = start(*as_argv(flags), *more)
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output
    assert rows() == expected
    for other in ("mirrored", "workers"):
        assert largest_difference(saved_weights(other), saved_weights("one")) < 1e-9


@pytest.mark.slow
def test_a_set_rate_reaches_every_phase_and_is_warmed_up():
    class Two(Task):
        def phases(self):
            def loss(batch):
                return self.loss(batch, self.forward(batch))

            return [Phase("a", loss, "hidden/*"), Phase("b", loss, "logits/*", rate_scale=0.5)]

    def set_rate(logs):
        setter.model.optimizer.learning_rate.assign(0.3)
        assert setter.model.predict(np.ones((2, 6)), verbose=0).shape == (2, 3)

    setter = stock.LambdaCallback(on_train_begin=set_rate)
    flags = PLAIN | {"model": lambda spec: Two(toys.plain(spec)), "warmup_steps": 4}
    train(
        Config(**flags, run_dir="set"), callbacks=[setter, stock.EarlyStopping("val_a_loss", 0, 9)]
    )
    train(Config(**flags | {"learning_rate": 0.3}, run_dir="flag"))
    assert largest_difference(saved_weights("set"), saved_weights("flag")) == 0
    assert records("set")[0]["learning_rate"] == pytest.approx(0.3 * 3 / 4)


def test_a_run_with_no_callback_has_no_variable_for_its_rate():
    with open_experiment(Config(**PLAIN)) as experiment:
        assert "peak" not in experiment.state.counters.existing()


def test_a_generator_s_epoch_is_the_steps_between_records():
    flags = toy("two_classes", "counted_batches", xla="off", steps=5)
    with pytest.raises(UsageError, match="a generator has none. Give --eval_every or --log_every"):
        train(Config(**flags), callbacks=[stock.History()])
    train(Config(**flags, log_every=2, run_dir="run"), callbacks=[history := stock.History()])
    assert history.history["loss"] == pytest.approx([each["loss"] for each in records("run")])
    assert history.epoch == [0, 1, 2]


def test_a_resume_needs_the_same_callbacks():
    train(Config(**PLAIN, run_dir="run", stop_after=1), callbacks=[stock.History()])
    with pytest.raises(UsageError, match=r"callbacks were History and are \(none\) now"):
        train(Config(**PLAIN, run_dir="run"))


class SetsRate(stock.Callback):
    def on_train_begin(self, logs=None):
        self.model.optimizer.learning_rate = -1


@pytest.mark.parametrize(
    ("callback", "flags", "message"),
    [
        (stock.EarlyStopping("val_acuracy"), {}, "Did you mean val_accuracy"),
        (stock.ReduceLROnPlateau(), {"eval_every": 0}, "monitors 'val_loss', which no epoch gives"),
        (stock.ReduceLROnPlateau("loss"), {"lr_schedule": "cosine"}, "so does --lr_schedule=cos"),
        (SetsRate(), {"lr_schedule": "cosine"}, "A callback sets the learning rate, and so"),
        (SetsRate(), {}, "finite number, at least 0"),
        (stock.EarlyStopping("loss", restore_best_weights=True), {"ema": 0.9}, "--best_metric"),
        (stock.ModelCheckpoint("m.keras", "val_los", save_best_only=True), {}, "mean val_loss"),
        (stock.SwapEMAWeights(), {}, "that of --ema"),
        (stock.History, {}, "instances of keras.callbacks.Callback"),
    ],
)
def test_what_would_not_work_is_refused_before_the_first_step(callback, flags, message):
    with pytest.raises(UsageError, match=message):
        train(Config(**PLAIN | flags, run_dir="run"), callbacks=[callback])
    assert not Path("run").exists()


def test_callbacks_whose_work_the_run_does_are_left_out():
    history, task = stock.History(), Task(compiled())
    given = [stock.BackupAndRestore("backup"), stock.SwapEMAWeights(), stock.ProgbarLogger()]
    config = Config(run_dir="run", ema=0.9)
    assert declaring.declared(task, [stock.CallbackList([*given, history])], config) == [history]
    with pytest.raises(UsageError, match="--run_dir"):
        declaring.declared(task, given[:1], Config())


def test_a_task_may_still_have_an_attribute_called_callbacks():
    task = Task(None)
    task.callbacks = {"mine": print}
    assert declaring.declared(task, (), Config()) == []
    task.callbacks = [stock.History()]
    assert declaring.declared(task, (), Config()) == task.callbacks


def test_plain_values_come_back_as_they_were():
    value = {
        1: (np.float32(0.1), np.int64(2**62 + 1), np.True_, -np.inf, 0.1, None, {"a"}),
        "b": [collections.deque([1], maxlen=3), np.eye(2, dtype="float16"), tf.constant([1, 2])],
    }
    assert repr(encoding.from_arrays(encoding.to_arrays(value))) == repr(value)


def test_state_is_restored_settings_follow_the_code_and_the_rest_draws_a_warning(capsys):
    first, second = Diary(stop_at=3), Diary(stop_at=5)
    kept = Attributes(first, ())
    first.losses.append(0.5)
    first.rows = iter([1, 2])
    Attributes(second, ()).restore(kept.saved())
    assert (second.losses, second.stop_at) == ([0.5], 5)
    said = capsys.readouterr().err
    assert "Diary.rows, a list_iterator" in said and "Diary.stop_at was 3 and is 5" in said
