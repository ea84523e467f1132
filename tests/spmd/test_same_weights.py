"""A step on any mesh gives the weights of TensorFlow's own kernels on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.spmd import models
from tests.support import largest_difference, toy, trained_weights
from tests.toys import plain_data
from trainer import Config, UsageError
from trainer.assembly.experiment import open_experiment
from trainer.audit import on_mesh
from trainer.spmd.store import Store

pytestmark = pytest.mark.usefixtures("in_tmp")
slow = pytest.mark.slow


def assert_same(flags, mesh, tolerance=1e-5, **others):
    found = trained_weights(**flags, strategy="spmd", mesh=mesh, **others)
    assert largest_difference(found, trained_weights(**flags, xla="off")) < tolerance


@slow
@pytest.mark.parametrize(
    ("flags", "mesh"),
    [
        (models.gpt, "fsdp=2,sequence=2,model=2"),
        (models.llama, "data=2,fsdp=2,model=2"),
        (models.residual, "data=2,fsdp=2,model=2"),
        (models.train_step, "fsdp=2,model=2"),
    ],
)
def test_four_kinds_of_model(flags, mesh):
    assert_same(flags(), mesh)


@pytest.mark.parametrize(
    ("flags", "mesh", "others"),
    [
        (toy(clip_norm=0.5, ema=0.9, optimizer="adam"), "fsdp=2,model=2", {}),  # 13 rows
        pytest.param(toy(batch_size=12, grad_accum=3), "data=4", {"input": "feed"}, marks=slow),
        pytest.param(toy("attending", batch_size=8), "data=2,model=2", {"remat": "*"}, marks=slow),
        pytest.param(toy("phased", "plain_data", batch_size=12), "fsdp=3", {}, marks=slow),
        pytest.param(
            toy("compiled_tagger", "token_data", batch_size=8, optimizer="sgd", grad_accum=2),
            "data=2,sequence=2",
            {"input": "stream", "layout": "embeddings=-:data"},
            marks=slow,
        ),
    ],
    ids=["uneven", "accumulated", "recomputed", "phases", "masked"],
)
def test_other_flags_change_nothing(flags, mesh, others):
    assert_same(flags, mesh, **others)


@slow
def test_a_step_that_overflows_in_float16_is_skipped_on_all_devices():
    flags = toy("plain", "plain_data", batch_size=8, precision="mixed_float16", loss_scale=2**20)
    with open_experiment(Config(**flags, strategy="spmd", mesh="fsdp=2,data=2")) as experiment:
        experiment.advance(10)
        assert 0 < int(experiment.state.counters.skipped_steps) < 10
        assert largest_difference(experiment.weights(), trained_weights(**flags)) < 2e-3


@slow
def test_fit_and_distribute_are_keras_s_and_their_weights_are_always_current():
    (x, y), _ = plain_data(rows=20)
    ours, theirs = models.two_passes(), models.two_passes()
    traced_before = tf.function(lambda: tf.reduce_sum(ours.weights[0]))
    traced_before()
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    options["validation_data"] = x, y
    found = trainer.fit(ours, x, y, **options, strategy="spmd", mesh="fsdp=2,model=2").history
    wanted = theirs.fit(x, y, **options).history
    assert found["val_loss"] == pytest.approx(wanted["val_loss"], abs=1e-5)
    with trainer.distribute(ours, strategy="spmd", mesh="data=4") as step:
        for own in (step, theirs):
            own.train_on_batch(x, y)
            kernel = getattr(own, "model", own).weights[0]
            kernel.assign(kernel * 0.5)
            own.train_on_batch(x, y)
    assert float(traced_before()) == pytest.approx(theirs.get_weights()[0].sum(), abs=1e-5)
    for own, other in zip(ours.optimizer.variables, theirs.optimizer.variables, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-5)


@slow
def test_fit_validates_on_the_mesh_and_lends_the_host_no_weight(monkeypatch):
    (x, y), _ = plain_data(rows=22)
    model, lent, lend = (
        keras.Sequential([keras.layers.Dense(8), keras.layers.Dense(4)]),
        [],
        Store.lend,
    )
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    with monkeypatch.context() as patch:
        patch.setattr(
            Store, "lend", lambda s, held, alone: (lent.append(held.shape), lend(s, held, alone))
        )
        found = trainer.fit(
            model,
            x,
            y,
            8,
            validation_data=(x, y),
            verbose=0,
            strategy="spmd",
            mesh="data=2,model=2",
        ).history
    assert lent and not {tuple(weight.shape) for weight in model.weights} & {*lent}
    wanted = model.evaluate(x, y, 8, verbose=0)
    assert found["val_loss"] + found["val_accuracy"] == pytest.approx(wanted, abs=1e-5)


@slow
@pytest.mark.parametrize("mesh", ["fsdp=4", "model=4"])
def test_each_of_four_devices_has_a_quarter_of_the_work_and_of_the_state(mesh):
    def shares(mesh):
        flags = toy(data="plain_data", batch_size=64) | {"model": f"{models.__file__}:wide"}
        with open_experiment(Config(**flags, strategy="spmd", mesh=mesh)) as experiment:
            found = on_mesh.entries(experiment)
        held = found["memory"]["devices"][0]["bytes_by_role"]
        return np.array([found["mesh"]["flops"], held["weights"] + held["optimizer"]])

    assert max(shares(mesh) / shares("data=1")) < 0.3


def python(x):
    return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape)


def positives(x):
    return x * tf.reduce_mean(tf.boolean_mask(x, x > 0))


def hashed(x):
    return x + tf.cast(tf.strings.to_hash_bucket_fast(tf.strings.as_string(x), 3), x.dtype)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (python, "lacks the op PyFunc in the layer odd"),
        (positives, "the op Where in the layer odd has no fixed size"),
        (hashed, "the op (AsString|StringToHashBucketFast) in the layer odd"),
    ],
)
def test_an_op_that_xla_lacks_is_refused_by_name(function, message):
    def model(spec):
        odd = keras.layers.Lambda(function, output_shape=(6,), name="odd")
        return keras.Sequential([keras.Input((6,)), odd, keras.layers.Dense(3)])

    with pytest.raises(UsageError, match=message):
        trained_weights(**toy(data="plain_data") | {"model": model}, strategy="spmd")


def test_a_variable_that_xla_would_take_for_a_constant_is_refused():
    class Shrinking(keras.Layer):
        def build(self, shape):
            self.count = self.add_weight((), keras.initializers.Constant(3), trainable=False)

        def call(self, x):
            return x * tf.reduce_sum(tf.math.top_k(x, tf.cast(self.count, tf.int32)).values)

    def model(spec):
        return keras.Sequential([keras.Input((6,)), Shrinking(), keras.layers.Dense(3)])

    with pytest.raises(UsageError, match="--strategy=spmd"):
        trained_weights(**toy(data="plain_data") | {"model": model}, strategy="spmd")
