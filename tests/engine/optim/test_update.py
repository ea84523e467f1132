"""The update against the same arithmetic in NumPy, in float64."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from trainer.input import order

from tests import toys
from tests.support import largest_difference, toy, trained_weights
from trainer import Config, Group, Task, UsageError
from trainer.assembly.experiment import open_experiment

STEPS, BATCH, RATE = 6, 13, 0.1
(INPUTS, LABELS), _ = toys.plain_data()


def gradients_of(w, step, smoothing):
    rows, _ = order.examples_at(np.arange(step * BATCH, (step + 1) * BATCH), len(LABELS), 0)
    x = INPUTS[rows].astype(np.float64)
    hidden = np.tanh(x @ w["hidden/kernel"] + w["hidden/bias"])
    scores = np.exp(hidden @ w["logits/kernel"] + w["logits/bias"])
    targets = np.eye(3)[LABELS[rows]] * (1 - smoothing) + smoothing / 3
    top = (scores / scores.sum(1, keepdims=True) - targets) / BATCH
    below = top @ w["logits/kernel"].T * (1 - hidden**2)
    return {
        "hidden/kernel": x.T @ below,
        "hidden/bias": below.sum(0),
        "logits/kernel": hidden.T @ top,
        "logits/bias": top.sum(0),
    }


def rate_at(step, c):
    warmup = c.warmup_steps or 0
    if step < warmup:
        return RATE * (step + 1) / warmup
    progress = (step - warmup) / (STEPS - warmup)
    falling = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
    if c.lr_schedule in falling:
        return RATE * (c.lr_final + (1 - c.lr_final) * falling[c.lr_schedule])
    return RATE * (0.5 ** (step // 2) if c.lr_schedule == "step" else 1)


def in_numpy(start, c):
    w = {path: value.astype(np.float64) for path, value in start.items()}
    average, first, second = dict(w), dict.fromkeys(w, 0), dict.fromkeys(w, 0)
    for step in range(STEPS):
        gradients, rate, t = gradients_of(w, step, c.label_smoothing), rate_at(step, c), step + 1
        norm = math.sqrt(sum((g**2).sum() for g in gradients.values()))
        for path, g in gradients.items():
            g = g * min(1, c.clip_norm / norm) if c.clip_norm else g
            if c.optimizer == "adamw":
                w[path] = w[path] * (1 - rate * c.weight_decay)
            else:
                g = g + c.weight_decay * w[path]
            if c.optimizer == "momentum":
                first[path] = c.momentum * first[path] + g
                g = g + c.momentum * first[path] if c.nesterov else first[path]
            elif c.optimizer != "sgd":
                first[path] = 0.9 * first[path] + 0.1 * g
                second[path] = 0.999 * second[path] + 0.001 * g * g
                g = (
                    math.sqrt(1 - 0.999**t)
                    / (1 - 0.9**t)
                    * first[path]
                    / (np.sqrt(second[path]) + 1e-7)
                )
            w[path] = w[path] - rate * g
            decay = min(c.ema, (1 + t) / (10 + t))
            average[path] = decay * average[path] + (1 - decay) * w[path]
    return w, average


@pytest.mark.parametrize(
    "flags",
    [
        {
            "optimizer": "sgd",
            "lr_schedule": "step",
            "lr_decay_steps": 2,
            "lr_decay_factor": 0.5,
            "xla": "on",
        },
        {
            "optimizer": "momentum",
            "lr_schedule": "cosine",
            "warmup_steps": 2,
            "clip_norm": 0.3,
            "towers": 3,
        },
        {
            "optimizer": "momentum",
            "nesterov": True,
            "momentum": 0.7,
            "weight_decay": 0.1,
            "ema": 0.3,
            "strategy": "mirrored",
            "towers": 2,
        },
        {
            "optimizer": "adam",
            "lr_schedule": "linear",
            "lr_final": 0.2,
            "weight_decay": 0.1,
            "grad_accum": 4,
        },
        {
            "optimizer": "adamw",
            "weight_decay": 0.1,
            "label_smoothing": 0.2,
            "clip_norm": 0.3,
            "ema": 0.99,
            "xla": "on",
        },
        {"optimizer": "momentum", "precision": "float32", "strategy": "replicated", "towers": 2},
    ],
    ids=lambda flags: flags["optimizer"],
)
def test_the_update_is_the_textbook_one(flags):
    flags = {"xla": "off", "precision": "float64", "steps": STEPS, "learning_rate": RATE} | flags
    config = Config(**toy("plain", "plain_data", **flags))
    tolerance = 1e-11 if config.precision == "float64" else 1e-6
    with open_experiment(config) as experiment:
        live, average = in_numpy(experiment.network.values(), config)
        experiment.advance(STEPS)
        with experiment.averaged_weights():
            assert largest_difference(experiment.network.values(), average) < tolerance
        assert largest_difference(experiment.network.values(), live) < tolerance


def test_a_regulariser_is_added_once_however_many_shards():
    def model(spec):
        layer = keras.layers.Dense(
            1,
            use_bias=False,
            kernel_initializer="ones",
            kernel_regularizer=keras.regularizers.L2(0.5),
            name="d",
        )
        return toys.OutputIsLoss(keras.Sequential([keras.Input((1,)), layer], name="s"))

    flags = {"steps": 1, "batch_size": 7, "optimizer": "sgd", "learning_rate": 0.1, "xla": "off"}
    weights = trained_weights(
        model=model,
        dataset={"x_train": np.zeros((7, 1), "float32")},
        towers=2,
        grad_accum=2,
        **flags,
    )
    assert weights["s/d/kernel"] == pytest.approx(0.9)


def grouped(*groups):
    def model(spec):
        task = Task(toys.plain(spec))
        task.groups = lambda: list(groups)
        return task

    return toy(data="plain_data", xla="off", steps=1, optimizer="sgd") | {"model": model}


def test_groups_have_their_own_optimizer_and_rate():
    start = trained_weights(**grouped() | {"learning_rate": 0})
    plain = trained_weights(**grouped())
    own = trained_weights(
        **grouped(Group("hidden", keras.optimizers.Lion), Group("*/bias", rate_scale=3)),
        strategy="replicated",
        towers=2,
    )
    moved = {path: own[path] - start[path] for path in start}
    np.testing.assert_allclose(np.abs(moved["hidden/kernel"]), 0.05, rtol=1e-5)  # Lion takes signs
    np.testing.assert_allclose(moved["logits/bias"], 3 * plain["logits/bias"], rtol=1e-4)
    np.testing.assert_allclose(own["logits/kernel"], plain["logits/kernel"], atol=1e-6)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        (lambda: Group("hiden"), "matches no trainable variable"),
        (lambda: Group("hidden", keras.optimizers.SGD()), "Give its class"),
        (lambda: Group("hidden", lambda learning_rate: keras.optimizers.SGD(0.1)), "fixed rate"),
        (
            lambda: Group("hidden", lambda **rate: keras.optimizers.SGD(**rate, global_clipnorm=1)),
            "--clip_norm",
        ),
        (lambda: Group("*", keras.optimizers.SGD), "--optimizer=sgd would have no effect"),
    ],
)
def test_a_group_that_would_mislead_is_refused(group, message):
    with pytest.raises(UsageError, match=message):
        trained_weights(**grouped(group()))


def test_lazy_adam_moves_only_the_rows_that_a_step_saw():
    def model(spec):
        table = keras.layers.Embedding(4, 1, embeddings_initializer="zeros", name="table")
        return toys.OutputIsLoss(
            keras.Sequential([keras.Input((1,), dtype="int64"), table], name="s")
        )

    flags = {
        "model": model,
        "dataset": {"x_train": np.arange(4)[:, None]},
        "batch_size": 2,
        "steps": 2,
        "learning_rate": 0.1,
        "towers": 2,
    }
    lazy = np.sort(trained_weights(**flags, optimizer="lazy_adam")["s/table/embeddings"][:, 0])
    eager = np.sort(
        trained_weights(**flags, optimizer="adam", xla="off")["s/table/embeddings"][:, 0]
    )
    late = -0.1 * math.sqrt(1 - 0.999**2) / (1 - 0.9**2) * 0.1 / math.sqrt(0.001)
    np.testing.assert_allclose(lazy, [-0.1, -0.1, late, late], rtol=1e-3)
    assert eager[0] < -0.16  # its momentum goes on moving the first step's rows


def test_a_group_may_name_a_layer_by_its_path():
    def model(spec):
        task = Task(toys.attending(spec))
        task.groups = lambda: [Group("block2/attention", rate_scale=0)]
        return task

    with open_experiment(Config(**toy(xla="off") | {"model": model})) as experiment:
        before, network = experiment.network.values(), experiment.network
        experiment.advance(2)
        still = {p for p, value in network.values().items() if np.array_equal(value, before[p])}
    moved = {network.layer_of(path).rpartition("/")[0] for path in before.keys() - still}
    assert "block1/attention" in moved and "block2/attention" not in moved


@pytest.mark.parametrize("xla", ["on", "off"])
def test_a_built_in_optimizer_keeps_a_weight_s_constraint(xla):
    def model(spec):
        layer = keras.layers.Dense(3, kernel_constraint=keras.constraints.UnitNorm(), name="d")
        return keras.Sequential([keras.Input((6,)), layer], name="s")

    flags = toy(data="plain_data", strategy="replicated", towers=3, xla=xla) | {"model": model}
    with open_experiment(Config(**flags)) as experiment:
        experiment.advance(3)
        for copy in experiment.state.weights["s/d/kernel"]:
            np.testing.assert_allclose(np.linalg.norm(copy, axis=0), 1, atol=1e-5)


def test_an_optimizer_that_xla_cannot_compile_runs_outside_it():
    class InPython(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            signs = tf.numpy_function(np.sign, [gradient], gradient.dtype)
            self.assign_sub(variable, learning_rate * tf.reshape(signs, variable.shape))

    start = trained_weights(**grouped() | {"learning_rate": 0})
    own = trained_weights(**grouped(Group("hidden", InPython)) | {"xla": "auto"})
    np.testing.assert_allclose(np.abs(own["hidden/kernel"] - start["hidden/kernel"]), 0.05, 1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "lazy_adam", "keras.optimizers:Adam"])
def test_a_skipped_step_changes_no_state_and_is_not_counted(optimizer):
    flags = toy(optimizer=optimizer, precision="mixed_float16", ema=0.5, xla="off", towers=2)
    with open_experiment(Config(**flags, loss_scale=8)) as experiment:
        experiment.advance(2)
        experiment.state.counters.loss_scale.assign(2.0**24)
        before = experiment.state.values()
        experiment.advance(1)
        after = experiment.state.values()
    changed = {key for key in before if not np.array_equal(before[key], after[key])}
    assert changed == {
        f"loop/{n}" for n in ("step", "loss_scale", "finite_streak", "skipped_steps")
    }
    assert after["optimizer/table/embeddings/0"] == 2


@pytest.mark.parametrize("optimizer", ["sgd", "lazy_adam", "keras.optimizers:SGD"])
def test_a_skipped_step_takes_back_a_constraint_that_joins_a_table_s_rows(optimizer):
    def build(spec):
        table = keras.layers.Embedding(50, 4, embeddings_constraint=keras.constraints.UnitNorm())
        stack = [table, keras.layers.Flatten(), keras.layers.Dense(2)]
        return keras.Sequential([keras.Input((3,), dtype="int64"), *stack])

    ids = np.arange(24).reshape(8, 3)
    flags = {"dataset": (ids, ids[:, 0] % 2), "batch_size": 8, "precision": "mixed_float16"}
    config = Config(model=build, **flags, optimizer=optimizer, loss_scale=2**24, xla="off")
    with open_experiment(config) as experiment:
        before = experiment.weights()
        experiment.advance(1)
        assert experiment.state.values()["loop/skipped_steps"] == 1
        np.testing.assert_equal(experiment.weights(), before)


def test_in_bfloat16_xla_is_as_near_float32_as_tensorflow_s_kernels_are():
    """Under Adam the two drift apart, as a gradient near zero can round to either sign."""
    flags = toy(optimizer="adamw", learning_rate=0.003, weight_decay=0.01, steps=20)
    exact = trained_weights(**flags, xla="off")["table/embeddings"]
    on, off = (
        trained_weights(**flags, precision="mixed_bfloat16", xla=xla)["table/embeddings"] - exact
        for xla in ("on", "off")
    )
    assert 0 < np.linalg.norm(on) < 3 * np.linalg.norm(off)
