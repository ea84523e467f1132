"""Training on batches of a few lengths, against a plain eager loop over the same batches."""

import csv
import io
import json
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from trainer.input.loading import open_data

import trainer
from tests import sequence_toys as toys
from tests.sequence_toys import LENGTHS, flags
from tests.support import as_argv, largest_difference, saved_weights, start, trained_weights
from trainer import Config, Phase, Task, UsageError
from trainer.assembly.experiment import open_experiment
from trainer.audit import result, text
from trainer.cli.main import main
from trainer.verification import against_keras

ANY_LENGTH = types.SimpleNamespace(input_shape=(None,))


def padded(rows, length):
    return np.array([[*row, *[0] * (length - len(row))] for row in rows])


def batches(experiment, *lists):
    """Each step's length, and its rows of these lists, padded here."""
    order, steps = experiment.length_buckets, experiment.schedule.steps
    ids = order.examples_at(0, steps, range(experiment.config.batch_size))[0]
    for length, own in zip(order.lengths_at(0, steps), ids, strict=True):
        rows = ([each[n] for n in own] for each in lists)
        yield [padded(r, length) if np.ndim(r[0]) else np.array(r) for r in rows]


def assert_follows_keras(experiment, model, lists, tolerance):
    rate = lambda: tf.constant(0.1, keras.config.floatx())  # noqa: E731
    optimizer, seen = keras.optimizers.SGD(rate, momentum=0.5), set()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for words, *rest in batches(experiment, *lists):
        with tf.GradientTape() as tape:
            value = loss(rest[0], model(tf.constant(words)), *rest[1:])
        gradients = map(tf.convert_to_tensor, tape.gradient(value, model.trainable_weights))
        optimizer.apply(list(gradients), model.trainable_weights)
        seen.add(words.shape[1])
    assert seen == set(LENGTHS)
    experiment.advance(2)
    experiment.advance(experiment.schedule.steps - 2)
    for got, right in zip(experiment.network.values().values(), model.get_weights(), strict=True):
        np.testing.assert_allclose(got, right, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "way",
    [
        {"xla": "on"},
        {"towers": 2, "input": "feed", "steps_per_loop": 4},
        *(
            pytest.param(way, marks=pytest.mark.slow)
            for way in (
                {"towers": 2, "strategy": "mirrored", "input": "stream"},
                {"towers": 2, "grad_accum": 2, "strategy": "replicated", "xla": "on"},
                {"towers": 2, "grad_accum": 2, "place": "embedding=CPU:3", "reduce": "ordered"},
            )
        ),
    ],
    ids=str,
)
def test_weights_and_evaluation_are_those_of_keras(way, capsys):
    with open_experiment(Config(**flags(precision="float64", momentum=0.5, **way))) as experiment:
        model = toys.tagger(ANY_LENGTH)
        assert_follows_keras(experiment, model, toys.tagged(), 1e-8)
        words, tags, weights = (padded(rows, 10) for rows in toys.tagged(9, 1))
        wanted = float(model.loss(tags, model(tf.constant(words)), weights))
        assert experiment.evaluate()["test"]["loss"] == pytest.approx(wanted, abs=1e-7)
    assert "padding" not in "".join(capsys.readouterr())


def test_a_model_with_no_mask_is_refused():
    given = flags("classifier", "sentence_data", model_args="mask=False")
    with (
        pytest.raises(UsageError, match="depends on the padding"),
        open_experiment(Config(**given)),
    ):
        pass


@pytest.mark.slow
def test_a_recurrent_model_under_xla():
    given = flags("classifier", "sentence_data", model_args="recurrent=True", xla="on")
    with open_experiment(Config(**given, momentum=0.5)) as experiment:
        model = toys.classifier(ANY_LENGTH, recurrent=True)
        assert_follows_keras(experiment, model, toys.sentence_data()[0], 1e-5)


class Texts(Task):
    """It makes its sequences in `encode`, wider than any bucket, and notes what it is given."""

    def __init__(self, spec):
        super().__init__(toys.classifier(ANY_LENGTH))
        self.traced, self.shape = [], spec.input_shape

    def encode(self, texts):
        ids = tf.strings.to_number(tf.strings.split(texts), tf.int64)
        return ids.to_tensor(0, shape=[None, 12])

    def forward(self, batch):
        if batch.training and tf.is_symbolic_tensor(batch.inputs):
            self.traced.append(tuple(batch.inputs.shape))
        return super().forward(batch)

    def metrics(self, batch, outputs):
        words = tf.math.count_nonzero(batch.inputs, 1, dtype=tf.float32)
        return {"words_by_id": words * tf.cast(batch.ids, tf.float32)}


def test_sequences_from_encode_are_traced_once_a_bucket_and_keep_their_ids():
    words, labels = toys.sentence_data()[0]
    data = [" ".join(map(str, row)) for row in words], labels
    with open_experiment(Config(**flags() | {"model": Texts, "dataset": data})) as experiment:
        experiment.advance(11)
        assert experiment.task.shape == () and experiment.task.traced == [(5, 10), (5, 6), (5, 3)]
        ids = experiment.length_buckets.examples_at(0, 11, range(5))[0].ravel()
        wanted = np.mean([len(words[n]) * n for n in ids])
        assert experiment.take_metrics()["words_by_id"] == pytest.approx(wanted)


class Centred(Task):
    """Two phases, with a global sum whose shape goes by the length, and draws."""

    def __init__(self, spec):
        super().__init__(toys.tagger(spec))

    def phases(self):
        return [Phase("a", self.spread, "embedding"), Phase("b", self.spread, "dense", every=2)]

    def spread(self, batch):
        outputs = self.model(batch.inputs) * batch.random.uniform([1, 1], 0.5, 1.5)
        return tf.reduce_mean((outputs - batch.sum(outputs) / 5) ** 2, [1, 2])


@pytest.fixture
def padding_may_count(monkeypatch):
    """For a model that shows to which length each batch was cut."""
    monkeypatch.setattr("trainer.engine.padding.is_ignored", lambda *_: True)


@pytest.mark.slow
def test_phases_and_global_sums_give_the_same_weights_however_the_batch_is_cut(padding_may_count):
    given = flags(precision="float64") | {"model": Centred, "dataset": toys.tagged()[:2]}
    whole = trained_weights(**given | {"xla": "on"})
    assert largest_difference(whole, trained_weights(**given, towers=2)) < 1e-12


def test_a_run_resumes_exactly_says_its_buckets_and_serves_any_length(in_tmp, capsys):
    given = flags("classifier", "sentence_data", run_dir="run")
    trainer.train(Config(**given, stop_after=4, trace_steps="2-3"))
    counts = np.bincount(np.searchsorted(LENGTHS, list(map(len, toys.tagged()[0]))))
    saved = 1 - counts @ LENGTHS / 400
    out = capsys.readouterr().out
    assert "lengths  {} at 3, {} at 6, {} at 10: ".format(*counts) + f"{saved:.0%} fewer" in out
    with pytest.raises(UsageError, match="--length_buckets: 3,6,10 there, 5,10 here"):
        trainer.train(Config(**given | {"length_buckets": "5,10"}))
    trainer.train(Config(**given, input="stream"))
    with open_experiment(Config(**flags("classifier", "sentence_data"))) as experiment:
        experiment.advance(11)
        weights, lengths = experiment.network.values(), experiment.length_buckets.lengths_at(1, 2)
        assert largest_difference(weights, saved_weights("run")) == 0
        assert "a step of length 10, of the buckets 3, 6, 10" in text.describe(
            result.audit(experiment)
        )
    assert [line.split()[-1] for line in out.splitlines() if line.startswith("  bucket")] == list(
        map(str, lengths)
    )
    assert json.loads((in_tmp / "run" / "audit.json").read_text())["length"] == 10

    def chances(row):
        table, kernel, bias = weights.values()
        return tf.nn.softmax(table[row].mean(0) @ kernel + bias).numpy()

    capsys.readouterr()
    assert main(["predict", "run", f"--dataset={given['dataset']}"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    got = [[float(row[f"probability:{n}"]) for n in range(3)] for row in rows]
    np.testing.assert_allclose(got, list(map(chances, toys.tagged(9, 1)[0])), atol=1e-4)
    assert main(["eval", "run"]) == main(["export", "run", "--output=served"]) == 0
    served = tf.saved_model.load("served")(tf.constant([[4, 2]], tf.int64))
    np.testing.assert_allclose(served["probabilities"][0], chances([4, 2]), atol=1e-6)


@pytest.mark.slow
def test_two_workers_give_the_weights_of_one_tower(tmp_path):
    argv = "--strategy=multi_worker", "--local_workers=2", f"--run_dir={tmp_path}"
    process = start(*argv, *as_argv(flags()))
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    assert largest_difference(saved_weights(tmp_path), trained_weights(**flags())) < 1e-5


@pytest.mark.slow
def test_verify_takes_the_same_batches_in_plain_keras(padding_may_count):
    given = flags("classifier", "sentence_data", model_args="mask=False", steps=4)
    config, data = open_data(Config(**given))
    outcome = against_keras.check(config, data, types.SimpleNamespace(unseeded=(), random=False))
    assert not outcome.skipped and not outcome.mismatch and outcome.largest < 1e-5


def test_a_fault_in_a_step_of_any_bucket_ends_the_call():
    words, labels = toys.sentence_data()[0]
    words[-1] = [99]  # past the few rows that are tried before the first step
    given = flags("classifier", length_buckets="6,10") | {"dataset": (words, labels), "steps": 24}
    with open_experiment(Config(**given)) as experiment:
        step = (
            1 + np.argwhere(experiment.length_buckets.examples_at(0, 24, range(5))[0] == 39)[0, 0]
        )
        with pytest.raises(UsageError, match=rf"Step {step}\b"):
            experiment.advance(24)


def fixed(spec):
    words = keras.Input((10,), dtype="int64")
    return keras.Model(words, toys.classifier(spec)(words))


def flattening(spec):
    return keras.Sequential([keras.Input(spec.input_shape), layers.Flatten(), layers.Dense(3)])


def generated(batch_size):
    while True:
        yield np.ones((batch_size, 10), int), np.zeros(batch_size, int)


WORDS, LABELS = toys.sentence_data()[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": fixed}, r"fixed length.*from 10 positions to 6.*Input\(spec.input_shape\)"),
        ({"model": lambda _: flattening(types.SimpleNamespace(input_shape=(10,)))}, "fixed length"),
        ({"model": flattening}, "cannot be built for inputs of any length"),
        (
            {"dataset": (padded(WORDS, 10), LABELS), "length_buckets": "4,8"},
            r"in its inputs, has length 10.*Add a longer bucket",
        ),
        ({"dataset": trainer.Generated(generated)}, "a generator makes its own batches"),
        ({"resident_split": True, "towers": 2}, "Drop --resident_split"),
    ],
)
def test_refusals(changes, words):
    with pytest.raises(UsageError, match=words):
        trained_weights(**flags("classifier", "sentence_data") | changes)
