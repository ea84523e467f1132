"""Work that joins the rows of a batch gives one device's result, however the batch is cut."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import trainer
from tests.engine.whole_batch import assert_same_figures, by_keras, distance, ours
from trainer import Config, UsageError
from trainer.assembly.experiment import open_experiment
from trainer.engine.graph import row_rules

ROWS, WIDTH = 13, 4
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, ROWS, WIDTH))
DATA = (X, Y), (X, Y)


def count(x):
    return ops.shape(x)[0]


@tf.custom_gradient
def normalised_gradient(x):
    return tf.identity(x), lambda upstream: upstream / tf.norm(upstream)


@tf.custom_gradient
def scaled_by_largest(x):
    largest = tf.reduce_max(tf.abs(x))
    return x / largest, lambda upstream: upstream / largest


def looped(x, step):
    turn = lambda n, state: (n + 1, step(state + x))  # noqa: E731
    return tf.while_loop(lambda n, _: n < 2, turn, (0, tf.zeros(x.shape, x.dtype)))[1]


def two_views(x):
    both = ops.tanh(ops.concatenate([x, 2 * x]))
    return both[: count(x)] * both[count(x) :] + ops.split(both, 2)[1]


def slope(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.tanh(x @ np.eye(WIDTH)[::-1])[:, :3] ** 2
    return tape.gradient(y, x)


# Each takes and gives (rows, WIDTH).
APART = {
    "softmax": ops.softmax,
    "norm": lambda x: x / ops.sqrt(ops.var(x, 1, keepdims=True) + 1),
    "folded": lambda x: ops.reshape(ops.cumsum(ops.reshape(x, (-1, 2)), 1), (-1, WIDTH)),
    "time major": lambda x: ops.transpose(
        ops.reshape(ops.sin(ops.ravel(ops.transpose(x))), (WIDTH, -1))
    ),
    "sorted": lambda x: ops.sort(x, 1),
    "outer": lambda x: ops.einsum("bi,bj->bij", x, x)[:, 0],
    "two views": two_views,
    "loop": lambda x: looped(x, ops.tanh),
    "branch": lambda x: ops.cond(tf.constant(2.0) > 1, lambda: ops.sin(x), lambda: x),
    "function": lambda x: tf.function(lambda y: tf.tanh(y) + tf.ones_like(y))(x),
    "tape": slope,
    "size": lambda x: x * 10 / count(x),
    "position": lambda x: x * ops.linspace(0, 1, count(x), dtype=x.dtype)[:, None],
}
MIXING = {
    "centred": lambda x: x - ops.mean(x, 0),
    "spread": lambda x: x / ops.std(x, 0),
    "largest": lambda x: x / ops.max(ops.abs(x)),
    "ties": lambda x: (
        x + ops.max(ops.minimum(x, x[:, :1]), 0) - ops.min(x[:, :1] * ops.ones(WIDTH, x.dtype))
    ),
    "any": lambda x: x * ops.cast(ops.any(x > 0.9, 0), x.dtype) + x,
    "product": lambda x: x * ops.prod(1 + 0.1 * x, 0),
    "rolled": lambda x: 0.7 * x + 0.3 * ops.roll(x, 1, 0),
    "reversed": lambda x: ops.flip(x, 0),
    "running": lambda x: ops.cumsum(x, 0) / 5,
    "first row": lambda x: x - 0.5 * x[0],
    "neighbours": lambda x: ops.softmax(x @ ops.transpose(x)) @ x,
    "covariance": lambda x: x @ (ops.transpose(x) @ x) / count(x),
    "across rows": lambda x: ops.softmax(x, 0),
    "reshaped across": lambda x: ops.transpose(ops.reshape(x, (WIDTH, -1))),
    "ranked": lambda x: ops.sort(x, 0),
    "python loop": lambda x: ops.stack([row * (1 + n / 9) for n, row in enumerate(ops.unstack(x))]),
    "in a loop": lambda x: looped(x, lambda y: ops.tanh(y - ops.mean(y, 0))),
    "in a branch": lambda x: ops.cond(ops.sum(x) > 0, lambda: x / ops.max(x), lambda: ops.sin(x)),
    "in a gradient": normalised_gradient,
    "in a closure": scaled_by_largest,
    "unknown op": lambda x: (
        x
        + tf.ensure_shape(
            tf.numpy_function(lambda y: np.median(y, 0), [tf.stop_gradient(x)], x.dtype), [WIDTH]
        )
    ),
}


def masked_mean(y, p):
    known = ops.cast(y > 0, p.dtype)
    return ops.sum(known * (y - p) ** 2) / ops.sum(known)


def contrastive(y, p):
    logits = p @ ops.transpose(y)
    return keras.losses.sparse_categorical_crossentropy(ops.arange(count(p)), logits, True)


def cox(y, p):
    risks = ops.take(p[:, 0], ops.argsort(y[:, 0]))
    return ops.mean(ops.log(ops.cumsum(ops.exp(risks))) - risks)


def load_balancing(y, p):
    gates = ops.softmax(p)
    loads = ops.mean(ops.one_hot(ops.argmax(gates, 1), WIDTH, dtype=p.dtype), 0)
    return ops.mean((y - p) ** 2, 1) + ops.sum(loads * ops.mean(gates, 0))


PLAIN_LOSSES = {
    "mse": lambda y, p: ops.mean((y - p) ** 2, 1),
    "sum": lambda y, p: ops.sum((y - p) ** 2) / 50,
    "mean by hand": lambda y, p: ops.sum((y - p) ** 2) / count(p),
}
LOSSES = {
    "masked mean": masked_mean,
    "picked": lambda y, p: ops.mean(tf.boolean_mask((y - p) ** 2, y > 0)),
    "rmse": lambda y, p: ops.sqrt(ops.mean((y - p) ** 2)),
    "dice": lambda y, p: keras.losses.dice(ops.cast(y > 0, p.dtype), ops.sigmoid(p)),
    "free bits": lambda y, p: ops.sum(ops.maximum(ops.mean((y - p) ** 2, 0), 1.0)),
    "ranking": lambda y, p: ops.mean(ops.softplus((p[:, :1] - p[:, 0]) * (y[:, 0] - y[:, :1]))),
    "contrastive": contrastive,
    "cox": cox,
    "load balancing": load_balancing,
}


class Applies(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)

    def compute_output_shape(self, shape):
        return shape


def model_of(functions, loss=PLAIN_LOSSES["mse"], metrics=None, rows=None):
    def build(spec):
        made = [keras.Input((WIDTH,), batch_size=rows), layers.Dense(WIDTH)]
        for function in functions:
            layer = function() if isinstance(function, type) else Applies(function)
            made += [layer, layers.Dense(WIDTH, "tanh")]
        model = keras.Sequential(made)
        model.compile(keras.optimizers.SGD(0.125), loss, metrics=metrics)
        return model

    return build


def assert_as_keras(build, *ways):
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).batch(ROWS)  # which keeps their order
    flags = {"dataset": lambda: {"train": rows, "test": rows}, "precision": "float64", "steps": 2}
    runs = [ours(build, DATA, **flags, **way) for way in ways]
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    try:
        want = by_keras(build, DATA, runs[0], steps=2)
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")
    assert distance(want.start, want.end) > 1e-3
    for run in runs:
        assert distance(run.end, want.end) < 1e-10
        assert_same_figures(run.last_step, want.last_step, 1e-6)
        assert_same_figures(run.evaluation, want.evaluation, 1e-6)


def facts_of(build, **flags):
    flags = {"dataset": DATA, "batch_size": ROWS, "towers": 3, "xla": "off"} | flags
    with open_experiment(Config(model=build, precision="float64", **flags)) as experiment:
        return experiment.facts[0]


@pytest.mark.parametrize("name", APART | MIXING)
def test_each_op(name):
    assert_as_keras(model_of([(APART | MIXING)[name]]), {"towers": 3})


@pytest.mark.parametrize("name", PLAIN_LOSSES | LOSSES)
def test_each_loss(name):
    assert_as_keras(model_of([], (PLAIN_LOSSES | LOSSES)[name]), {"grad_accum": 2})


@pytest.mark.parametrize("loss", PLAIN_LOSSES)
def test_ops_that_keep_rows_apart_need_no_meeting(loss):
    functions = APART.values() if loss == "mse" else []
    assert facts_of(model_of(functions, PLAIN_LOSSES[loss])).meetings == ()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 4))])
def test_random_models(seed):
    random = np.random.default_rng(seed)
    names = [*random.choice(list(APART), 2), *random.choice(list(MIXING), 2)]
    functions = [(APART | MIXING)[name] for name in random.permutation(names)]
    loss = (PLAIN_LOSSES | LOSSES)[random.choice(list(PLAIN_LOSSES | LOSSES))]
    assert_as_keras(model_of(functions, loss), {}, {"towers": 3}, {"towers": 2, "grad_accum": 2})


@pytest.mark.parametrize(
    "way",
    [
        {"towers": 2, "eager": True},
        {"towers": 7, "strategy": "replicated"},  # some have one row
        pytest.param({"towers": 2, "strategy": "mirrored", "xla": "on"}, marks=pytest.mark.slow),
        pytest.param({"towers": 2, "strategy": "sharded"}, marks=pytest.mark.slow),
        pytest.param({"pipeline": 2, "grad_accum": 2}, marks=pytest.mark.slow),
        pytest.param({"grad_accum": 3, "reduce": "ordered"}, marks=pytest.mark.slow),
        pytest.param({"towers": 2, "remat": "*"}, marks=pytest.mark.slow),
    ],
    ids=lambda way: "-".join(way),
)
def test_every_way_to_run(way):
    functions = [MIXING[name] for name in ("largest", "neighbours", "in a closure")]
    assert_as_keras(model_of(functions, LOSSES["rmse"]), way)


class Counts(keras.Layer):
    def build(self, shape):
        self.seen = self.add_weight((), "zeros", "int64", trainable=False)
        self.total, self.peak = (self.add_weight((WIDTH,), "zeros", trainable=False) for _ in "ab")

    def call(self, x, training=False):
        if training:
            self.seen.assign_add(ops.cast(count(x), "int64") + ops.sum(ops.cast(x > 0, "int64")))
            self.total.assign_add(ops.sum(x, 0))
            self.peak.assign(ops.maximum(self.peak, ops.max(x, 0)))
        return x / (1 + self.peak)


def test_counters_and_running_maxima():
    assert_as_keras(model_of([Counts]), {"towers": 2, "grad_accum": 2})


def test_a_metric_of_the_whole_batch():
    def correlation(y, p):
        return ops.mean((y - ops.mean(y)) * (p - ops.mean(p))) / ops.std(p)

    assert_as_keras(model_of([], metrics=[correlation]), {}, {"towers": 3})


def test_a_model_that_fixes_its_batch_size():
    mixing = RANDOM.normal(size=(ROWS, ROWS))
    build = model_of([lambda x: ops.reshape(x, (ROWS, WIDTH)), lambda x: mixing @ x], rows=ROWS)
    assert_as_keras(build, {"towers": 3})


def test_each_meeting_is_as_small_as_it_can_be():
    build = model_of([MIXING["centred"], MIXING["largest"], MIXING["rolled"]])
    found = [(each.kind, each.op, each.size) for each in facts_of(build).meetings]
    assert found == [
        ("sum", "Mean", 8 * WIDTH),
        ("maximum", "Max", 8),
        ("gather", "Roll", X.nbytes),
    ]


def test_statistics_as_wide_as_the_batch_is_long_are_not_cut():
    class Norm(layers.Dense):
        def __init__(self):
            super().__init__(WIDTH)

        def call(self, x):
            return super().call(x) - ops.mean(x, 0) * self.bias

    found = facts_of(model_of([Norm]), batch_size=WIDTH, towers=2)
    assert [each.kind for each in found.meetings] == ["sum"]


def test_the_divisor_of_a_masked_mean_makes_no_micro_batch_wait():
    facts = facts_of(model_of([], masked_mean))
    assert facts.data_sums == 1 and not facts.has_global_sums


class Words(keras.Layer):
    def call(self, texts):
        lengths = tf.strings.length(tf.strings.split(texts))
        return tf.cast(tf.reduce_sum(lengths, 1), "float32")[:, None]

    def compute_output_shape(self, shape):
        return shape[0], 1


def test_texts_that_would_have_to_be_gathered_are_asked_about():
    def build(spec, per_example):
        texts, words = keras.Input((), dtype="string"), Words(name="words")
        words.per_example = per_example
        return keras.Model(texts, layers.Dense(2)(words(texts)))

    data = np.array(["a bc", "d", "ef g hij", "k"]), np.arange(4) % 2
    flags = {"model": build, "dataset": data, "batch_size": 4, "steps": 1, "towers": 2}
    with pytest.raises(UsageError, match="in the layer words may mix.*per_example = True"):
        open_experiment(Config(**flags, model_args={"per_example": False})).__enter__()
    with open_experiment(Config(**flags, model_args={"per_example": True})) as experiment:
        assert experiment.facts[0].meetings == ()


def test_a_model_that_fixes_the_size_of_a_micro_batch_is_refused():
    build = model_of([lambda x: tf.ensure_shape(x, (6, WIDTH))], rows=6)
    with pytest.raises(UsageError, match="takes a micro-batch of 6 rows, and not the global batch"):
        facts_of(build, batch_size=12, towers=2)


def test_the_run_and_the_audit_name_each_meeting(in_tmp, capsys):
    flags = {"dataset": DATA, "batch_size": ROWS, "steps": 1, "grad_accum": 2, "xla": "off"}
    trainer.train(Config(model=model_of([MIXING["centred"]]), run_dir="run", **flags))
    said = capsys.readouterr().out
    assert "share a sum of 16 B for Mean in applies" in said and "start 3 times a step" in said
    meeting = {"kind": "sum", "op": "Mean", "layer": "applies", "bytes": 16}
    assert json.loads((in_tmp / "run/audit.json").read_text())["meetings"] == [meeting]


@tf.custom_gradient
def cubed(x):
    return x**3 / 9, lambda upstream: upstream * x**2 / 3


class PerExample(Applies):
    per_example = True


def test_gradients_inside_declared_code_follow_the_rows_that_it_is_given():
    def attends(x):
        heads = ops.reshape(x, (-1, 2, 1, 2))
        return ops.reshape(trainer.attention(ops.flip(heads, 0), heads, heads), (-1, WIDTH))

    def build(spec):
        made = [
            layers.Dense(WIDTH),
            Applies(MIXING["reversed"]),
            PerExample(cubed),
            Applies(attends),
        ]
        model = keras.Sequential([keras.Input((WIDTH,)), *made])
        model.compile(keras.optimizers.SGD(0.125), "mse")
        return model

    assert_as_keras(build, {"towers": 3})


def test_a_planted_fault_in_a_rule_is_caught(monkeypatch):
    monkeypatch.setitem(row_rules._AXES, "Roll", lambda op: row_rules._Axes([[0, 1]], [[0, 1]]))
    with pytest.raises(AssertionError):
        assert_as_keras(model_of([MIXING["rolled"]]), {"towers": 3})
