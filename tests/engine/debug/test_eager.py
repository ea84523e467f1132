"""--eager runs the user's code op by op, and gives the weights of the traced step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import trainer
from tests.engine.graph.test_global_batch import (
    Contrastive,
    assert_same,
    by_hand,
    encoder,
    on_the_whole,
)
from tests.engine.keras_models import FLAGS, IDS, X, Y, opened, ours, stack
from tests.engine.test_phases import Game, Noisy
from tests.support import largest_difference, records, saved_weights, toy, trained_weights
from trainer import Config, Task, UsageError
from trainer.base import eager_internals
from trainer.cli.main import main

EXACT = {"precision": "float64"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def both(build, data=(X, Y), **flags):
    """Asserts that the weights, the metrics and the checkpoint's keys are the same either way."""
    found = []
    for eager in (False, True):
        with opened(build, (data, data), **EXACT | flags, eager=eager) as experiment:
            experiment.advance(experiment.schedule.steps)
            figures = experiment.take_metrics() | experiment.norms.take()
            figures |= {f"test {k}": v for k, v in experiment.evaluate()["test"].items()}
            found.append((experiment.state.values(), figures))
    assert largest_difference(found[0][0], found[1][0]) < 1e-6
    assert found[1][1] == pytest.approx(found[0][1], abs=1e-6)


@pytest.mark.parametrize(
    "way",
    [
        {"towers": 2, "grad_accum": 2},
        slow({"towers": 3, "strategy": "mirrored", "clip_norm": 0.5, "ema": 0.9}),
        slow({"towers": 2, "strategy": "replicated", "reduce": "ring", "input": "feed"}),
        slow({"grad_accum": 3, "place": "table=CPU:3", "optimizer": "lazy_adam"}),
        slow({"towers": 2, "grad_accum": 2, "reduce": "ordered", "input": "stream"}),
    ],
)
def test_draws_batch_statistics_and_tables_give_the_same_weights(way):
    flags = toy(steps=3, xla="off", **EXACT, **way)
    assert largest_difference(trained_weights(**flags), trained_weights(**flags, eager=True)) < 1e-9


def test_every_hook_sees_numbers_in_every_step():
    seen = {"critic": 0, "after": [], "evaluated": 0}

    class Looked(Game):
        def critic_loss(self, batch):
            seen["critic" if batch.training else "evaluated"] += len(batch.inputs.numpy())
            return super().critic_loss(batch)

        def after_update(self, step):
            seen["after"].append(int(step.numpy()))
            super().after_update(step)

    with opened(Looked, ((X, Y), (X, Y)), eager=True, towers=2) as experiment:
        seen["critic"] = 0
        experiment.advance(3)
        assert seen["critic"] == 3 * 2 * 13 and seen["after"] == [1, 2, 3]
        seen["evaluated"] = 0
        experiment.evaluate()
        assert seen["evaluated"] >= 13


@pytest.mark.slow
def test_phases_with_draws_and_second_order_gradients():
    both(Noisy, towers=2, strategy="replicated", steps=4)


@pytest.mark.parametrize("way", [{"towers": 3}, slow({"towers": 2, "grad_accum": 2})])
def test_a_loss_over_the_global_batch(way):
    with opened(lambda: Contrastive(encoder()), **EXACT, **way, eager=True) as experiment:
        experiment.advance(3)
        assert_same(experiment.network.values().values(), by_hand(encoder(), on_the_whole))


@pytest.mark.slow
def test_synchronised_batch_norm():
    def build():
        return stack(layers.Dense(5), layers.BatchNormalization(), layers.Dense(3))

    assert_same(
        ours(build, towers=3, sync_batch_norm=True, eager=True, **EXACT), ours(build, **EXACT)
    )


@pytest.mark.slow
def test_masks_recurrent_dropout_and_stateful_metrics():
    def build():
        model = stack(
            layers.Embedding(9, 3, mask_zero=True),
            layers.GRU(3, return_sequences=True, recurrent_dropout=0.3),
            layers.Dense(9),
            shape=(5,),
            dtype="int64",
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(loss=loss, metrics=[keras.metrics.SparseCategoricalAccuracy()])
        return model

    both(build, (IDS, IDS[::-1].copy()), towers=2)


@pytest.mark.slow
def test_length_buckets():
    def build():
        pooled = layers.Embedding(9, 3, mask_zero=True), layers.GlobalAveragePooling1D()
        return stack(*pooled, layers.Dense(3), shape=(None,), dtype="int64")

    ids = np.where(np.arange(5) < 2 + 3 * (np.arange(13)[:, None] % 2), IDS % 8 + 1, 0)
    both(build, (ids, Y), length_buckets="2,5", batch_size=3, steps=5)


class Wrapped(layers.Layer):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.dense, self.dropout = wrap, layers.Dense(3), layers.Dropout(0.3)

    def build(self, shape):
        self.dense.build(shape)

    def compute_output_shape(self, shape):
        return (*shape[:-1], 3)

    def call(self, x):
        return self.wrap(self, x)


def doubled(layer, x):
    @tf.custom_gradient
    def inner(x):
        def gradient(upstream, variables):
            return x * 0, [2 * tf.transpose(x) @ upstream]

        return x @ layer.dense.kernel, gradient

    return inner(x) + layer.dense.bias


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        doubled,
        lambda own, x: tf.recompute_grad(lambda x: own.dropout(own.dense(x), training=True))(x),
    ],
)
def test_custom_gradients_and_recomputed_draws(wrap):
    both(lambda: stack(Wrapped(wrap)))


def test_draws_inside_a_loop_are_told_of(capsys):
    def looped(own, x):
        return tf.map_fn(lambda row: own.dropout(row, training=True), own.dense(x))

    ours(lambda: stack(layers.Dropout(0.5), layers.Dense(3)), eager=True, grad_accum=2, steps=1)
    assert "inside a loop" not in capsys.readouterr().err
    ours(lambda: stack(Wrapped(looped)), eager=True, steps=1)
    assert "draws inside a loop" in capsys.readouterr().err


def test_probabilities_in_place_of_logits_are_still_refused():
    class Squashes(Task):
        def forward(self, batch):
            return keras.activations.softmax(self.model(batch.inputs))

    with pytest.raises(UsageError, match="gives probabilities"):
        ours(lambda: Squashes(encoder()), eager=True)


def test_a_weight_that_only_a_later_branch_reaches_is_refused():
    class Late(Task):
        def loss(self, batch, outputs):
            is_late = batch.epochs[0] > 0
            return (
                outputs[:, 0] if is_late else tf.reduce_sum(self.model.layers[0](batch.inputs), 1)
            )

    with pytest.raises(UsageError, match="whether a gradient reaches .* changes"):
        ours(lambda: Late(encoder()), eager=True)


@pytest.mark.slow
def test_a_run_is_resumed_with_or_without_it(tmp_path):
    flags = toy(steps=6, xla="off", **EXACT)
    trainer.train(Config(**flags, run_dir=tmp_path / "whole"))
    for changes in ({"stop_after": 2}, {"stop_after": 4, "eager": True}, {}):
        trainer.train(Config(**flags, **changes, run_dir=tmp_path / "cut"))
    assert largest_difference(*(saved_weights(tmp_path / run) for run in ("whole", "cut"))) < 1e-9
    assert "gradient_norm" in records(tmp_path / "cut")[-1]


@pytest.mark.parametrize(
    "argv", [["--xla=on"], ["--trace_steps=2"], ["audit"], ["bench"], ["verify"]]
)
def test_what_needs_a_trace_is_refused(argv, capsys):
    assert main([*argv, "--eager"]) == 2
    assert "--eager" in capsys.readouterr().err


@pytest.mark.slow
def test_a_callback_s_variable_is_saved_alike(tmp_path):
    def train(folder, **flags):
        factor = tf.Variable(1.0, trainable=False)
        halving = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: factor.assign(factor / 2))
        scaled = layers.Lambda(lambda x: x * factor)
        flags |= {"model": lambda spec: stack(layers.Dense(3), scaled), "dataset": (X, Y)}
        trainer.train(Config(**FLAGS | flags, run_dir=tmp_path / folder), callbacks=[halving])
        return saved_weights(tmp_path / folder)

    train("cut", stop_after=2, eager=True)
    assert largest_difference(train("cut"), train("whole")) < 1e-6


def test_the_private_parts_of_eager_mode():
    seen, x = [], tf.constant(4.0)
    with eager_internals.ops_seen(
        lambda op: seen.append((op, eager_internals.being_differentiated()))
    ):
        with tf.GradientTape() as tape:
            tape.watch(x)
            root = tf.sqrt(x)
        tape.gradient(root, x)
    (forward, outside), (backward, inside) = seen[0], seen[-1]
    assert (forward.type, outside, backward.type) == ("Sqrt", None, "SqrtGrad")
    assert forward.inputs[0] is x and forward.outputs[0] is root
    assert inside[0] == "Sqrt" and inside[1] is forward.identity

    read, frozen = [], tf.Variable(1.0, trainable=False)
    with eager_internals.variables_seen(read.append):
        assert x * frozen == 4
    assert read[0] is frozen

    def depth(*_):
        return np.int32(eager_internals.control_flow_depth())

    assert depth() == 0 and tf.cond(x > 0, depth, depth) > 0
    assert tf.while_loop(lambda n: n == 0, lambda n: [depth() or -1], [0])[0] > 0
