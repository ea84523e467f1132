"""`trainer.distribute` takes the steps that Keras's `train_on_batch` takes."""

import json
import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import trainer
from tests.engine.keras_models import X, Y, assert_close, seeded, stack
from tests.support import ROOT
from trainer import Task, UsageError
from trainer.assembly import variants
from trainer.in_place import batches
from trainer.timeline import trace_files

LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def compiled(model=None, optimizer=keras.optimizers.Adam):
    model = model or stack(layers.Dense(5, "tanh"), layers.Dense(3))
    model.compile(optimizer(0.05), LOGITS, metrics=["accuracy"], jit_compile=False)
    return model


@pytest.mark.parametrize(
    "flags",
    [
        {"towers": 3, "strategy": "mirrored"},
        pytest.param({"xla": "on"}, marks=pytest.mark.slow),
        pytest.param({"strategy": "sharded", "towers": 2, "grad_accum": 2}, marks=pytest.mark.slow),
        pytest.param({"pipeline": 2, "grad_accum": 3, "eager": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_loop_reads_and_sets_the_model_between_batches_of_any_size(flags):
    def learn(model, trained):
        logs = []
        for rows in (13, 13, 2, 13):
            logs += trained.train_on_batch(X[:rows], np.argmin(model(X[:rows]), 1))
            model.weights[0].assign(0.9 * model.weights[0])
            model.optimizer.learning_rate = 0.5 * float(model.optimizer.learning_rate)
        logs += trained.test_on_batch(X, Y)
        model.train_on_batch(X, Y)  # Keras goes on with the same optimizer
        return [logs, trained.predict_on_batch(X), *model.get_weights(), *model.optimizer.variables]

    model, plain = compiled(), compiled()
    with trainer.distribute(model, **{"xla": "off"} | flags) as trained:
        assert_close(learn(model, trained), learn(plain, plain))


@pytest.mark.parametrize(
    "flags", [{"towers": 2, "strategy": "mirrored"}, {"place": "*=CPU:1"}], ids=str
)
def test_a_function_that_was_traced_before_never_uses_old_weights(flags):
    model = compiled()
    act = tf.function(model).get_concrete_function(tf.constant(X))
    trainer.distribute(model, xla="off", **flags).train_on_batch(X, Y)
    if "place" in flags:
        with pytest.raises(tf.errors.InvalidArgumentError):
            act(tf.constant(X))
    else:
        assert_close(act(tf.constant(X)), model(X))


def test_traces_are_bounded_whatever_the_shapes(monkeypatch):
    def build():
        made = layers.Dense(3), layers.GlobalAveragePooling1D()
        return compiled(stack(*made, shape=(None, 2)))

    for module in batches, variants:
        monkeypatch.setattr(module, "MOST_TRACES", 2)
    model, plain, random = build(), build(), np.random.default_rng(0)
    plain.run_eagerly, trained = True, trainer.distribute(model, towers=2, xla="off")
    for rows, length in [(4, 1), (4, 2), (4, 3), (4, 4), *((n, n) for n in range(5, 12))]:
        x = random.normal(size=(rows, length, 2)).astype("float32")
        assert_close(trained.train_on_batch(x, Y[:rows]), plain.train_on_batch(x, Y[:rows]))
    assert_close(model.get_weights(), plain.get_weights())
    assert len(trained._stepper._given) == 6


def test_batch_norm_by_micro_batch_is_said_once(capsys):
    trained = trainer.distribute(compiled(stack(layers.BatchNormalization())), towers=2, xla="off")
    for rows in (4, 6):
        trained.train_on_batch(X[:rows], Y[:rows])
    assert capsys.readouterr().err.count("sync_batch_norm=True") == 1


def test_ragged_and_sparse_inputs_reach_the_model_as_they_are():
    def build():
        words = keras.Input((None,), dtype="int64", ragged=True)
        counts = keras.Input((4,), sparse=True)
        shares = layers.Lambda(lambda r: tf.reduce_mean(tf.one_hot(r, 9), 1), output_shape=(9,))
        logits = layers.Dense(3)(shares(words)) + layers.Dense(3)(counts)
        return compiled(seeded(keras.Model([words, counts], logits)))

    x = [
        tf.ragged.constant([[1], [2, 3, 8], [4, 4]], "int64"),
        tf.sparse.from_dense(X[:3] * (X[:3] > 0)),
    ]
    model, plain = build(), build()
    trained = trainer.distribute(model, towers=2)
    assert_close(trained.train_on_batch(x, Y[:3]), plain.train_on_batch(x, Y[:3]))
    assert_close(model.get_weights(), plain.get_weights())


class Plain(Task):
    def loss(self, batch, outputs):
        return keras.losses.sparse_categorical_crossentropy(batch.labels, outputs, from_logits=True)


@pytest.mark.parametrize("kind", ["model", "task"])
def test_a_new_model_resumes_the_run_folder(kind, tmp_path):
    def opened(folder, **flags):
        model = stack(layers.Dense(5, "tanh"), layers.Dropout(0.3), layers.Dense(3))
        given = compiled(model) if kind == "model" else Plain(model)
        return model, trainer.distribute(given, run_dir=tmp_path / folder, xla="off", **flags)

    whole, trained = opened("whole", seed=3)
    losses = [trained.train_on_batch(X, Y, return_dict=True)["loss"] for _ in range(4)]
    cut, first = opened("cut", seed=3, towers=2, trace_steps="2")
    with first:
        for _ in range(2):
            first.train_on_batch(X, Y)
        first.save()
    resumed, second = opened("cut")
    assert second.step == 2
    assert_close(resumed.get_weights(), cut.get_weights())
    assert [second.train_on_batch(X, Y)[0] for _ in range(2)] == pytest.approx(losses[2:], rel=1e-5)
    assert_close(resumed.get_weights(), whole.get_weights())
    assert second.test_on_batch(X, Y)[0] == pytest.approx(LOGITS(Y, second.predict_on_batch(X)))
    (traced,) = trace_files.summaries(tmp_path / "cut", 0, [2])
    assert traced["step"] == 2 and "length" not in traced


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"precision": "mixed_float16"}, "dtype policy"),
        ({"dataset": "x.csv"}, "`dataset` does not apply"),
        ({"learning_rate": 0.1}, "its own optimizers"),
        ({"trace_steps": "2"}, "Give `run_dir`"),
        ({"steps": 3}, "only the length"),
        ({"steps_per_loop": 3}, "one step"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        trainer.distribute(compiled(), **flags).train_on_batch(X, Y)


SEQUENCE_LAYERS = {
    "dense": lambda x: layers.Dense(4)(layers.LayerNormalization()(x)),
    "attention": lambda x: layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True),
    "convolution": lambda x: layers.Conv1D(4, 2, padding="causal")(x),
    "recurrent": lambda x: layers.GRU(4, return_sequences=True)(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_towers_share_batches_whose_length_is_left_open(name, monkeypatch):
    def build():
        ids = keras.Input((None,), dtype="int32")
        hidden = SEQUENCE_LAYERS[name](layers.Embedding(3, 4, mask_zero=True)(ids))
        return compiled(seeded(keras.Model(ids, layers.Dense(3)(hidden))), keras.optimizers.SGD)

    monkeypatch.setattr(variants, "MOST_TRACES", 1)
    model, plain, random = build(), build(), np.random.default_rng(0)
    plain.run_eagerly, trained = True, trainer.distribute(model, towers=2, xla="off")
    steps = []
    for length in (2, 3, 5):
        x, y = random.integers(0, 3, (2, 5, length))
        steps.append((trained.train_on_batch(x, y), plain.train_on_batch(x, y)))
    assert_close(*zip(*steps, strict=True))
    assert not trained._stepper.latest.is_exact and not trained._stepper.latest.is_alone


def beside_keras(kind, environment=None, **flags):
    argv = sys.executable, "-m", "tests.in_place.beside_keras", kind, json.dumps(flags)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(argv, cwd=ROOT, env=os.environ | (environment or {}), **pipes)


@pytest.mark.slow
def test_workers_begin_from_the_chief_s_weights_and_take_keras_s_steps():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        workers = ",".join(f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b))
    flags = {"strategy": "multi_worker", "workers": workers, "xla": "off"}
    with pytest.raises(UsageError, match="a function that builds the model"):
        trainer.distribute(compiled(), worker_index=0, **flags)
    for job in [beside_keras("distribute", worker_index=n, **flags) for n in range(2)]:
        assert "The same, on /job:worker" in job.communicate(timeout=300)[0]
