"""The optimizer given to compile(), against plain Keras, and the flags beside it."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers as o
from keras.optimizers import schedules as s

from tests.engine.beside_keras import assert_close, compiled, flags_for, ours, stock
from tests.support import largest_difference, records, saved_weights
from trainer import Config, Group, Task, UsageError, train
from trainer.config import flagfile

slow = pytest.mark.slow


class Signs(o.Optimizer):
    """It has no `get_config`, and a variable from before it is built."""

    def __init__(self, learning_rate, size=1.0):
        super().__init__(learning_rate)
        self.sizes, self.seen = [size], keras.Variable(0.0)

    def apply_gradients(self, pairs):
        self.seen.assign_add(1.0)
        return super().apply_gradients(pairs)

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * self.sizes[0] * tf.sign(gradient) / self.seen)


class Normalizes(o.SGD):
    def apply(self, gradients, variables=None):
        super().apply(tf.clip_by_global_norm(list(gradients), 0.1)[0], variables)


class Lookahead(o.SGD):
    def __init__(self):
        super().__init__()
        self.fast = o.Adam()


class Branches(s.LearningRateSchedule):
    def __call__(self, step):
        return keras.ops.cond(step < 2, lambda: 0.2, lambda: 0.05)


def excluding(kind):
    def make(model):
        optimizer = kind(0.02, weight_decay=2.0)
        optimizer.exclude_from_weight_decay([model.layers[0].kernel], ["bias"])
        return optimizer

    return make


def built(model, steps=0):
    optimizer = o.RMSprop(0.02)
    optimizer.build(model.trainable_weights)
    optimizer.iterations.assign(steps)
    return optimizer


def case(name, *values, marks=slow):
    return pytest.param(*values, id=name, marks=marks)


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        case("default", None, {}, marks=()),
        case("exclusions", excluding(o.AdamW), {}, marks=()),
        case("exclusions of Lion", excluding(o.Lion), {"strategy": "mirrored", "towers": 2}),
        case("clipnorm", lambda m: o.SGD(0.5, clipnorm=0.1), {"towers": 3}),
        case("clipvalue", lambda m: o.Adam(0.05, clipvalue=0.01, amsgrad=True), {"xla": "on"}),
        case("global norm", lambda m: o.Adagrad(0.5, global_clipnorm=0.1), {"towers": 3}),
        case("subclass", lambda m: Signs(0.01, size=3.0), {"strategy": "replicated", "towers": 2}),
        case("own schedule", lambda m: o.SGD(Branches(), 0.9), {"xla": "on"}),
        case("built", built, {}),
    ],
)
def test_it_trains_as_in_keras(make, flags):
    build = compiled(make)
    assert_close(ours(build, **flags)[0], stock(build), build)


@slow
@pytest.mark.parametrize("kind", [o.SGD, o.Adam, o.Nadam, o.Adagrad])
def test_a_sparse_gradient_trains_as_in_keras(kind):
    """No row is looked up twice, which Keras gets wrong."""

    def first():
        table = keras.layers.Embedding(40, 2, name="table")
        return [keras.Input((2,), dtype="int64"), table, keras.layers.Flatten()]

    build, ids = compiled(lambda model: kind(0.05), first), np.arange(26).reshape(13, 2)
    assert_close(ours(build, ids, towers=3)[0], stock(build, ids), build)


@pytest.mark.parametrize(
    ("make", "flags", "same"),
    [
        case("optimizer", o.Lion, {"optimizer": "sgd", "learning_rate": 0.1}, lambda: o.SGD(0.1)),
        case("rate", o.RMSprop, {"learning_rate": 0.02}, lambda: o.RMSprop(0.02), marks=()),
        case(
            "schedule",
            lambda: o.SGD(0.2, 0.9),
            {"lr_schedule": "cosine"},
            lambda: o.SGD(s.CosineDecay(0.2, 4), 0.9),
        ),
        case(
            "warm-up",
            lambda: o.SGD(Branches()),
            {"warmup_steps": 2},
            lambda: o.SGD(s.PiecewiseConstantDecay([0, 1], [0.1, 0.2, 0.05])),
        ),
        case(
            "both",
            lambda: o.SGD(Branches()),
            {"lr_schedule": "constant", "learning_rate": 0.1},
            lambda: o.SGD(0.1),
        ),
        case(
            "decay",
            lambda: o.Lamb(0.02, weight_decay=0.1),
            {"weight_decay": 2},
            lambda: o.Lamb(0.02, weight_decay=2.0),
        ),
        case("no decay", lambda: o.AdamW(0.02, 2.0), {"weight_decay": 0}, lambda: o.Adam(0.02)),
        case(
            "clipping",
            lambda: o.SGD(0.5, global_clipnorm=9.0),
            {"clip_norm": 0.1},
            lambda: o.SGD(0.5, global_clipnorm=0.1),
        ),
    ],
)
def test_a_flag_beside_it_does_what_it_says(make, flags, same):
    want = compiled(lambda model: same())
    assert_close(ours(compiled(lambda model: make()), **flags)[0], stock(want), want)


def two(first, **options):
    return o.MultiOptimizer(o.OptimizerMap(o.SGD(first, **options), {".*bias": o.Adam()}))


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (lambda m: o.SGD(Branches()), {"learning_rate": 0.1}, "Give both"),
        (lambda m: o.SGD(Branches()), {"lr_schedule": "linear"}, "Give both"),
        (lambda m: two(0.1), {"learning_rate": 0.1}, "several rates"),
        (lambda m: two(Branches()), {"warmup_steps": 2}, "several rates"),
        (lambda m: two(0.1, global_clipnorm=1.0), {}, "--clip_norm"),
        (lambda m: o.Adam(), {"adam_beta_1": 0.5}, "add --optimizer=adam"),
        (lambda m: o.SGD(lambda: 0.1), {}, "a function as its rate"),
        (lambda m: Normalizes(), {}, "depends on the others"),
        (lambda m: Lookahead(), {}, "wraps other optimizers"),
        (lambda m: None, {"optimizer": "compiled"}, "was not compiled"),
        (
            lambda m: o.LossScaleOptimizer(o.SGD(), initial_scale=8.0),
            {"precision": "mixed_float16"},
            "--loss_scale=8",
        ),
    ],
)
def test_what_would_not_train_as_written_is_refused(make, flags, message):
    with pytest.raises(UsageError, match=message):
        ours(compiled(make), **flags)


@slow
def test_under_float16_its_schedule_does_not_count_a_skipped_step():
    build = compiled(lambda model: o.SGD(s.InverseTimeDecay(1.0, 1, 1)))
    rates = ours(build, precision="mixed_float16", loss_scale=2**22, steps=12)[1]
    skipped = rates.count(1.0) - 1
    assert 0 < skipped < 10 and rates[skipped + 1] == 0.5


@slow
def test_groups_scale_it_or_take_its_place():
    def build(spec):
        task = Task(compiled(lambda model: o.Adam(0.02))(spec))
        task.groups = lambda: [Group("hidden", o.Lion), Group("*/bias", rate_scale=3)]
        return task

    named = {".*hidden.*": o.Lion(0.02), ".*logits/bias": o.Adam(0.06)}
    want = compiled(lambda model: o.MultiOptimizer(o.OptimizerMap(o.Adam(0.02), named)))
    assert_close(ours(build)[0], stock(want), want)


MODEL = """
import keras
from tests.engine import beside_keras
def data(): return beside_keras.INPUTS, beside_keras.LABELS
def build(spec):
    falling = keras.optimizers.schedules.InverseTimeDecay(0.04, 1, 1)
    return beside_keras.compiled(lambda m: keras.optimizers.{}(falling, weight_decay=0.5))(spec)
"""


@pytest.fixture
def from_file(tmp_path):
    (path := tmp_path / "model.py").write_text(MODEL.format("Nadam"))
    return flags_for(f"{path}:build", log_every=1) | {"dataset": f"{path}:data"}


def test_a_run_says_which_it_has_and_gets_it_again(from_file, tmp_path, capsys):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    train(Config(**from_file, run_dir=whole))
    said = capsys.readouterr().out
    assert "Nadam(weight_decay=0.5) at InverseTimeDecay(" in said and "from compile()" in said
    rates = [record["learning_rate"] for record in records(whole)]
    np.testing.assert_allclose(rates, 0.04 / np.arange(1, 5), rtol=1e-6)
    train(Config(config=whole, run_dir=cut, stop_after=2))
    train(Config(**from_file, run_dir=cut))
    assert largest_difference(saved_weights(cut), saved_weights(whole)) == 0

    with pytest.raises(UsageError, match="--learning_rate: compiled there"):
        train(Config(**from_file, run_dir=cut, learning_rate=0.001, lr_schedule="constant"))
    (tmp_path / "model.py").write_text(MODEL.format("Adamax"))
    with pytest.raises(UsageError, match=r"compiled Nadam.* there, compiled Adamax"):
        train(Config(**from_file, run_dir=cut))


def test_flags_for_workers_leave_it_in_place(from_file, tmp_path):
    written = flagfile.text(Config(**from_file, clip_norm=2))
    assert "--clip_norm=2" in written
    assert not any(name in written for name in ("optimizer", "learning_rate", "weight_decay"))


@slow
def test_a_run_from_when_compile_was_ignored_keeps_its_optimizer(from_file, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    train(Config(**from_file, optimizer="adam", run_dir=whole))
    train(Config(**from_file, optimizer="adam", run_dir=cut, stop_after=2))
    described = json.loads((cut / "run.json").read_text())
    del described["optimizer"], described["starts"], described["experiment"]["adam_beta_1"]
    (cut / "run.json").write_text(json.dumps(described | {"format_version": 1}))
    with pytest.raises(UsageError, match=r"--adam_beta_1: 0.9 there, 0.5 here"):
        train(Config(**from_file, run_dir=cut, adam_beta_1=0.5))
    train(Config(**from_file, run_dir=cut))
    assert largest_difference(saved_weights(cut), saved_weights(whole)) == 0
