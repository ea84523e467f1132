"""batch.gather, batch.sum and synchronised batch norm give one device's result."""

import functools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import trainer
from tests.engine.keras_models import IDS, X, Y, opened, ours, stack, stock
from trainer import Task, UsageError

EXACT = {"precision": "float64"}
WAYS = [
    {"towers": 3},
    {"grad_accum": 3},
    pytest.param({"towers": 2, "grad_accum": 2, "xla": "on"}, marks=pytest.mark.slow),
    pytest.param({"towers": 3, "xla": "on", "strategy": "replicated"}, marks=pytest.mark.slow),
    pytest.param({"towers": 3, "strategy": "mirrored"}, marks=pytest.mark.slow),
    pytest.param({"towers": 2, "place": "last=CPU:3"}, marks=pytest.mark.slow),
]


def encoder():
    return stack(layers.Dense(5, "tanh"), layers.Dense(3, name="last"))


def contrastive(own, labels, gather, total, positions):
    """Two rounds of sums each way: the second needs the first's result."""
    centred = own - total(own) / total(tf.ones_like(own))
    scores = centred @ tf.transpose(gather(centred))
    itself = tf.one_hot(positions, scores.shape[1], dtype=scores.dtype)
    alike = tf.cast(labels[:, None] == gather(labels)[None], scores.dtype) * (1 - itself)
    return -tf.reduce_sum(alike * tf.nn.log_softmax(scores - 1e9 * itself), 1)


class Contrastive(Task):
    def loss(self, batch, outputs):
        return contrastive(outputs, batch.labels, batch.gather, batch.sum, batch.positions)


def by_hand(model, loss):
    for _ in range(3):
        with tf.GradientTape() as tape:
            value = loss(model(X.astype("float64"), training=True))
        weights = model.trainable_weights
        for weight, gradient in zip(weights, tape.gradient(value, weights), strict=True):
            weight.assign_sub(0.1 * gradient)
    return model.get_weights()


def on_the_whole(outputs):
    total = functools.partial(tf.reduce_sum, axis=0)
    return tf.reduce_mean(contrastive(outputs, tf.constant(Y), tf.identity, total, tf.range(13)))


def assert_same(got, wanted, within=1e-12):
    for left, right in zip(got, wanted, strict=True):
        np.testing.assert_allclose(left, right, rtol=0, atol=within)


def advanced(experiment):
    experiment.advance(3)
    return list(experiment.network.values().values())


@pytest.mark.parametrize("way", [{}, *WAYS])
def test_a_loss_over_the_global_batch_is_that_of_one_device(way):
    with opened(lambda: Contrastive(encoder()), ((X, Y), (X, Y)), **EXACT, **way) as experiment:
        reference = encoder()
        assert_same(advanced(experiment), by_hand(reference, on_the_whole))
        assert experiment.why_micro_batches_matter() == []
        wanted = float(on_the_whole(reference(X.astype("float64"))))
        assert experiment.evaluate()["test"]["loss"] == pytest.approx(wanted, abs=1e-10)


@pytest.mark.stock_xla
@pytest.mark.parametrize("xla", ["off", "on"])
def test_in_a_fixed_order_towers_and_accumulation_give_the_same_bits(xla):
    ways = {"towers": 4}, {"grad_accum": 4}, {"towers": 2, "grad_accum": 2}
    first, *rest = (
        ours(lambda: Contrastive(encoder()), reduce="ordered", xla=xla, **way) for way in ways
    )
    for other in rest:
        assert_same(first, other, within=0)


def test_a_weight_of_the_mean_may_depend_on_a_global_sum():
    def loss(outputs, total):
        above = outputs[:, 0] > total(outputs[:, 0]) / 13
        return tf.reduce_sum(outputs**2, 1), tf.cast(above, outputs.dtype)

    class AboveAverage(Task):
        def loss(self, batch, outputs):
            return loss(outputs, batch.sum)

    def mean(outputs):
        values, weights = loss(outputs, tf.reduce_sum)
        return tf.reduce_sum(values * weights) / tf.reduce_sum(weights)

    with opened(lambda: AboveAverage(encoder()), **EXACT, towers=3) as experiment:
        assert_same(advanced(experiment), by_hand(encoder(), mean))


def test_gathered_integers_and_booleans_keep_every_bit():
    class Checks(Task):
        def metrics(self, batch, outputs):
            large, odd = batch.ids * (2**53 + 1) - 2**60, batch.ids % 2 == 1
            same = tf.gather(batch.gather(large), batch.positions) == large
            same &= tf.gather(batch.gather(odd), batch.positions) == odd
            return {"same": tf.cast(same & (batch.sum(odd) == 6), tf.float32)}

    with opened(lambda: Checks(encoder()), towers=3) as experiment:
        experiment.advance(1)
        assert experiment.take_metrics()["same"] == pytest.approx(1)


def normalised(synchronized=True):
    def norm():
        return layers.BatchNormalization(synchronized=synchronized, momentum=0.5)

    return stack(layers.Dense(5), norm(), layers.ReLU(), layers.Dense(3, name="last"), norm())


@pytest.mark.parametrize("way", [way for way in WAYS if "grad_accum" not in str(way)])
def test_synchronised_batch_norm_is_that_of_one_device(way):
    with opened(normalised, **EXACT, **way) as experiment:
        assert_same(advanced(experiment), stock(lambda: normalised(False)), 1e-8)
        assert experiment.why_micro_batches_matter() == []


def test_the_flag_synchronises_every_batch_norm_and_masks_count():
    def build():
        made = layers.Embedding(9, 4, mask_zero=True), layers.BatchNormalization(momentum=0.5)
        return stack(*made, layers.Dense(3), shape=(5,), dtype="int64")

    data = IDS, IDS % 3
    assert_same(ours(build, data, towers=3, sync_batch_norm=True), stock(build, data), 1e-5)


@pytest.mark.slow
def test_a_gradient_penalty_and_recomputation_pass_through_synchronised_batch_norm():
    class Penalised(Task):
        def forward(self, batch):
            with tf.GradientTape() as tape:
                tape.watch(batch.inputs)
                first = tf.tanh(self.model(batch.inputs, training=batch.training)[:, 0])
            return tape.gradient(first, batch.inputs)

        def loss(self, batch, outputs):
            return tf.reduce_sum(outputs**2, 1)

    class Recomputed(Task):
        def forward(self, batch):
            return keras.remat(lambda x: self.model(x, training=batch.training))(batch.inputs)

    for task in (Penalised, Recomputed):
        one, three = (ours(lambda t=task: t(normalised()), **EXACT, towers=n) for n in (1, 3))
        assert_same(one, three, 1e-8)


class Looping(Task):
    def loss(self, batch, outputs):
        return tf.map_fn(lambda row: tf.reduce_sum(batch.sum(outputs) * row), outputs)


class ByContext(Task):
    def loss(self, batch, outputs):
        everyone = tf.distribute.get_replica_context().all_gather(outputs, 0)
        return tf.reduce_sum(outputs @ tf.transpose(everyone), 1)


class Scalar(Task):
    def loss(self, batch, outputs):
        return outputs[:, 0] * batch.sum(tf.reduce_sum(outputs))


class OwnNorm(layers.BatchNormalization):
    def call(self, inputs, training=None):
        self.moving_mean.assign(tf.reduce_mean(inputs, 0))
        return inputs * self.gamma + self.beta - tf.reduce_mean(inputs, 0)


@pytest.mark.parametrize(
    ("build", "flags", "words"),
    [
        (normalised, {"grad_accum": 2}, "needs all micro-batches at once"),
        (encoder, {"sync_batch_norm": True}, "trains no BatchNormalization"),
        (lambda: stack(layers.Dense(3), OwnNorm(synchronized=True)), {}, "a way of its own"),
        (lambda: Looping(encoder()), {}, "inside a loop"),
        (lambda: Scalar(encoder()), {}, "a row an example"),
    ],
)
def test_what_cannot_be_joined_is_refused(build, flags, words):
    with pytest.raises(UsageError, match=words):
        ours(build, towers=2, **flags)


def test_the_replica_context_holds_the_global_batch():
    got = ours(lambda: ByContext(encoder()), towers=2, strategy="mirrored", **EXACT)
    assert_same(got, ours(lambda: ByContext(encoder()), **EXACT))


def test_the_audit_shows_the_global_sums(tmp_path):
    flags = {"dataset": (X, Y), "batch_size": 13, "steps": 2, "towers": 2, "run_dir": tmp_path}
    trainer.train(trainer.Config(model=lambda spec: normalised(), xla="off", **flags))
    audit = json.loads((tmp_path / "audit.json").read_text())
    sums = [(t["source"], t["shape"]) for t in audit["transfers"] if t["kind"] == "global_sums"]
    # Each layer's sums go there and back, in the forward and in the backward pass.
    assert sorted(sums) == [(d, [3, n]) for d in ("CPU:0", "CPU:1") for n in (3, 3, 5, 5)]
    assert not audit["findings"]
