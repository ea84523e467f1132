"""The loss that a model or a task states, against plain Keras or NumPy on the whole batch."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

from tests.engine import whole_batch
from tests.engine.whole_batch import assert_as_keras, assert_same, by_keras, ours
from trainer import Task, UsageError

slow = pytest.mark.slow
ONE, THREE, IN_TURN = {}, {"towers": 3}, {"grad_accum": 3}
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(26, 4)).astype("float32")
CLASSES, TARGETS = np.arange(26) % 3, RANDOM.normal(size=(26, 3)).astype("float32")
WEIGHTS = RANDOM.uniform(0.2, 2, 26).astype("float32")
IDS = RANDOM.integers(1, 9, (26, 6)) * (np.arange(6) < RANDOM.integers(0, 7, (26, 1)))
TAGS, TOKEN_WEIGHTS = IDS % 3, RANDOM.uniform(0.2, 2, (26, 6)).astype("float32")
REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum")
from_logits = functools.partial(losses.SparseCategoricalCrossentropy, from_logits=True)


def halves(*arrays):
    return tuple(
        keras.tree.map_structure(lambda array, rows=rows: array[rows], arrays)
        for rows in (slice(13), slice(13, None))
    )


def in_a_file(folder, data):
    """There, the labels' values say whether they are classes, and not their type."""
    (x, y), (test_x, test_y) = data
    np.savez(folder / "data.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    return {"dataset": folder / "data.npz"}


def compiled(model, loss=None, **options):
    model.compile(keras.optimizers.SGD(0.05), loss, **options)
    return model


def dense(*between, width=3, last=None):
    parts = [
        layers.Dense(5, "tanh", name="hidden"),
        *between,
        layers.Dense(width, last, name="out"),
    ]
    return keras.Sequential([keras.Input((4,)), *parts])


def tagger(mask_zero=True):
    parts = [layers.Embedding(9, 4, "he_normal", mask_zero=mask_zero), layers.Dense(3, name="out")]
    return keras.Sequential([keras.Input((6,), dtype="int64"), *parts])


# What compile() says.


@pytest.mark.parametrize(
    ("masked", "weighted"),
    [(True, True), (True, False), (False, True)],
)
@slow
def test_every_reduction_is_over_the_global_batch(masked, weighted):
    """Each output has a reduction of its own, and its loss is reported."""

    def build(spec):
        ids = keras.Input((6,), dtype="int64")
        hidden = layers.Embedding(9, 4, "he_normal", mask_zero=masked)(ids)
        model = keras.Model(ids, {name: layers.Dense(3, name=name)(hidden) for name in REDUCTIONS})
        each = {name: from_logits(reduction=name) for name in REDUCTIONS}
        return compiled(model, each, loss_weights=dict.fromkeys(REDUCTIONS, 2.0) | {"sum": 0.02})

    data = halves(
        IDS, dict.fromkeys(REDUCTIONS, TAGS), *[dict.fromkeys(REDUCTIONS, TOKEN_WEIGHTS)] * weighted
    )
    assert "sum_loss" in assert_as_keras(build, data, THREE).evaluation


@slow
def test_a_loss_with_no_reduction_trains_on_its_sum():
    def build(spec):
        return compiled(dense(), from_logits(reduction=None))

    got = ours(build, data := halves(X, CLASSES, WEIGHTS), **THREE)
    whole_batch.assert_same_weights(got, by_keras(build, data, got))


@slow
def test_outputs_in_a_list_take_labels_and_weights_by_name():
    def build(spec):
        hidden = layers.Dense(5, "tanh")(inputs := keras.Input((4,)))
        model = keras.Model(inputs, [layers.Dense(3, name=name)(hidden) for name in "ba"])
        return compiled(model, ["mse", from_logits()], weighted_metrics=[["mae"], ["accuracy"]])

    got = ours(build, halves(X, {"a": CLASSES, "b": TARGETS}, {"a": WEIGHTS, "b": 3 - WEIGHTS}))
    listed = halves(X, [TARGETS, CLASSES], [3 - WEIGHTS, WEIGHTS])
    assert_same(got, by_keras(build, listed, got))


def test_weights_that_would_fall_on_positions_in_place_of_examples_are_refused():
    """Keras lines a vector up with the last axis, which here is as long as the micro-batch."""
    with pytest.raises(UsageError, match=r"shape \(N, 1\)"):
        ours(
            lambda spec: compiled(tagger(), from_logits()), halves(IDS, TAGS, WEIGHTS), batch_size=6
        )


@pytest.mark.parametrize("how", ["compiled", pytest.param("default", marks=slow)])
def test_class_weights_count_in_training_alone(how):
    def build(spec):
        return compiled(dense(), from_logits(), weighted_metrics=["accuracy"])

    plain = {"optimizer": "sgd", "learning_rate": 0.05} if how == "default" else {}
    data = halves(X, CLASSES)
    got = ours(
        (lambda spec: dense()) if plain else build, data, class_weight="0=3,2=0.5", **plain, **THREE
    )
    want = by_keras(build, data, got, class_weight={0: 3.0, 1: 1.0, 2: 0.5})
    whole_batch.assert_same_weights(got, want)
    assert got.last_step["loss"] == pytest.approx(want.last_step["loss"], rel=1e-4)
    whole_batch.assert_same_figures(got.evaluation, want.evaluation)


@slow
@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        (np.eye(3, dtype="float32")[CLASSES], losses.CategoricalCrossentropy(from_logits=True)),
        (np.eye(3, dtype="int64")[CLASSES], losses.CategoricalCrossentropy(from_logits=True)),
        (CLASSES.astype("float32"), from_logits()),
    ],
    ids=["one-hot floats", "one-hot integers", "floats"],
)
def test_class_weights_take_classes_in_the_forms_that_keras_takes(labels, loss):
    way, weights = {"class_weight": "0=3,2=0.5"}, {0: 3.0, 1: 1.0, 2: 0.5}
    assert_as_keras(
        lambda spec: compiled(dense(), loss), halves(X, labels), way, class_weight=weights
    )


def test_class_weights_for_quantities_are_refused():
    with pytest.raises(UsageError, match="labels that are classes"):
        ours(lambda spec: compiled(dense(), "mse"), halves(X, TARGETS), class_weight="0=3")


@slow
def test_a_plain_model_leaves_padding_out_and_takes_sample_weights():
    data = halves(IDS, TAGS, TOKEN_WEIGHTS)
    got = ours(lambda spec: tagger(), data, optimizer="sgd", learning_rate=0.05, **THREE)
    assert_same(
        got,
        by_keras(lambda spec: compiled(tagger(), from_logits(), metrics=["accuracy"]), data, got),
    )


class Wraps(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, inputs):
        return self.inner(inputs)


class AddsToTheLoss(Wraps):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        given = super().compute_loss(x, y, y_pred, sample_weight, training)
        return given + (0.3 if training else 0.1) * ops.mean(ops.square(y_pred))


class SumsItsLoss(Wraps):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return 0.1 * tf.reduce_sum(tf.square(y_pred[:, 0] - y))


@pytest.mark.parametrize(
    ("build", "data"),
    [
        (lambda spec: compiled(AddsToTheLoss(tagger()), from_logits()), halves(IDS, TAGS)),
        (lambda spec: compiled(SumsItsLoss(dense())), halves(X, TARGETS[:, 0])),
    ],
    ids=["with super", "without"],
)
@slow
def test_an_overridden_compute_loss_is_the_loss(build, data):
    assert_as_keras(build, data, THREE)


def test_whole_numbers_that_a_file_has_as_floats_reach_compute_loss_as_floats(tmp_path):
    data = halves(X, CLASSES.astype("float32"))
    assert_as_keras(lambda spec: compiled(SumsItsLoss(dense())), data, in_a_file(tmp_path, data))


class Steps(Wraps):
    def train_step(self, data):
        raise AssertionError


class Squares(Task):
    def loss(self, batch, outputs):
        return tf.reduce_mean(tf.square(outputs - batch.labels), 1)


def test_the_loss_of_a_task_takes_the_place_of_compile_and_of_train_step():
    data = halves(X, TARGETS, WEIGHTS)
    got = ours(lambda spec: Squares(compiled(Steps(dense()), "mae")), data)
    assert_same(got, by_keras(lambda spec: compiled(dense(), "mse"), data, got))


@pytest.mark.parametrize(
    ("loss", "width", "last", "one_hot"),
    [
        ("categorical_crossentropy", 3, "softmax", True),
        pytest.param(losses.CategoricalHinge(name="mine"), 3, None, True, marks=slow),
        pytest.param("crossentropy", 1, "sigmoid", False, marks=slow),
        pytest.param(losses.CategoricalGeneralizedCrossEntropy(), 3, "softmax", False, marks=slow),
    ],
    ids=["categorical", "renamed", "chosen by shape", "generalized"],
)
def test_class_numbers_reach_a_loss_in_the_form_that_it_takes(loss, width, last, one_hot):
    def build(spec):
        return compiled(dense(width=width, last=last), loss, metrics=["accuracy"])

    classes = CLASSES % max(width, 2)
    got = ours(build, halves(X, classes))
    given = np.eye(3, dtype="float32")[classes] if one_hot else classes
    assert_same(got, by_keras(build, halves(X, given), got))


@pytest.mark.parametrize(
    ("loss", "last", "low"),
    [("hinge", "tanh", -1), pytest.param("binary_crossentropy", "sigmoid", 0, marks=slow)],
)
def test_labels_of_minus_one_keep_their_values_unless_the_loss_takes_chances(
    loss, last, low, tmp_path
):
    def build(spec):
        return compiled(dense(width=1, last=last), loss)

    got = ours(build, data := halves(X, np.where(CLASSES, 1, -1)), **in_a_file(tmp_path, data))
    assert_same(got, by_keras(build, halves(X, np.where(CLASSES, 1, low)), got))


@slow
def test_a_loss_that_joins_the_examples_is_evaluated_in_batches_as_large_as_in_training():
    def build(spec):
        return compiled(dense(last="sigmoid"), "dice")

    labels = (np.linspace(-2, 1, 26)[:, None] < TARGETS).astype("float32")
    assert_as_keras(build, (halves(X, labels)[0], (X, labels)), ONE, eval_batch_size=13)


@slow
def test_dice_for_each_example_trains_on_towers():
    data = halves(X, (TARGETS > 0).astype("float32"))
    assert_as_keras(lambda spec: compiled(dense(last="sigmoid"), losses.Dice(axis=1)), data, THREE)


# A task's values and weights.


class Tokens(Task):
    integer_labels = True

    def loss(self, batch, outputs):
        values = tf.nn.sparse_softmax_cross_entropy_with_logits(batch.labels, outputs)
        return values, self._weights(batch)

    def metrics(self, batch, outputs):
        return {"first": (outputs[..., 0], self._weights(batch))}

    def _weights(self, batch):
        return tf.cast(batch.inputs, tf.float32) / 4  # the id 0 is padding


def tokens_by_numpy(start):
    """The weights after plain descent on `Tokens`, the last step's figures and the test's."""

    def measure(rows):
        ids, tags = IDS[rows], TAGS[rows]
        logits, share = table[ids] @ kernel + bias, ids / ids.sum()
        chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        loss = -np.log((chances * np.eye(3)[tags]).sum(-1))
        figures = {"loss": (loss * share).sum(), "first": (logits[..., 0] * share).sum()}
        return figures, (chances - np.eye(3)[tags]) * share[..., None]

    table, kernel, bias = (each.astype(np.float64) for each in start)
    for _ in range(whole_batch.STEPS):
        figures, slopes = measure(slice(13))
        of_table = np.einsum("rtv,rtc,hc->vh", np.eye(9)[IDS[:13]], slopes, kernel)
        kernel = kernel - 0.5 * np.einsum("rth,rtc->hc", table[IDS[:13]], slopes)
        table, bias = table - 0.5 * of_table, bias - 0.5 * slopes.sum((0, 1))
    return whole_batch.Run(start, [table, kernel, bias], figures, measure(slice(13, None))[0])


def tokens(**flags):
    data = halves(IDS, TAGS)
    return ours(
        lambda spec: Tokens(tagger(False)), data, optimizer="sgd", learning_rate=0.5, **flags
    )


@pytest.mark.parametrize(
    "way",
    [
        ONE,
        THREE,
        *(
            pytest.param(way, marks=slow)
            for way in (
                IN_TURN | {"xla": "on"},
                {"grad_accum": 13},  # some micro-batches are all padding
                THREE | {"xla": "on", "input": "feed"},
                {"towers": 2, "grad_accum": 2, "strategy": "mirrored"},
                THREE | {"strategy": "replicated", "precision": "float64"},
                THREE | {"place": "out=CPU:4", "xla": "on"},
            )
        ),
    ],
    ids=str,
)
def test_a_task_divides_by_the_weight_of_the_global_batch(way):
    got = tokens(**way)
    assert_same(got, tokens_by_numpy(got.start))


@slow
@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_weighted_means_hold_in_mixed_precision(precision):
    got = tokens(precision=precision, **THREE)
    want, share = tokens_by_numpy(got.start), {"mixed_float16": 4e-3, "mixed_bfloat16": 3e-2}
    whole_batch.assert_same_weights(got, want, share[precision])
    assert got.evaluation["loss"] == pytest.approx(want.evaluation["loss"], rel=share[precision])


@slow
def test_ordered_sums_give_weighted_means_the_same_bits():
    ways = (
        {"grad_accum": 6},
        {"towers": 6},
        {"towers": 2, "grad_accum": 3, "strategy": "mirrored"},
    )
    first, *others = (tokens(reduce="ordered", **way) for way in ways)
    for run in others:
        assert whole_batch.distance(run.end, first.end) == 0 and run.last_step == first.last_step


# Labels.


def test_several_integers_reach_a_tasks_own_loss_as_floats_unless_it_asks():
    class Forgets(Tokens):
        integer_labels = False

    with pytest.raises(TypeError) as caught:
        ours(lambda spec: Forgets(tagger(False)), halves(IDS, TAGS))
    assert "integer_labels = True" in caught.value.__notes__[-1]


class MixesUp(Task):
    """With one other example that every micro-batch knows, so that Keras can follow."""

    def augment(self, batch):
        share = tf.gather(WEIGHTS / 2, batch.ids)[:, None]
        labels = share * tf.one_hot(batch.labels, 3) + (1 - share) * np.eye(3)[CLASSES[0]]
        return batch.with_inputs(share * batch.inputs + (1 - share) * X[0]).with_labels(labels)


@pytest.mark.parametrize("how", ["default", pytest.param("compiled", marks=slow)])
def test_augment_can_mix_the_labels(how):
    def build(spec):
        return compiled(
            dense(), losses.CategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
        )

    def task(spec):
        return MixesUp(dense() if how == "default" else build(spec))

    got = ours(task, halves(X, CLASSES), optimizer="sgd", learning_rate=0.05, **THREE)
    share, one_hot = WEIGHTS[:, None] / 2, np.eye(3, dtype="float32")[CLASSES]
    mixed = (share * each + (1 - share) * each[0] for each in (X, one_hot))
    assert_same(got, by_keras(build, (halves(*mixed)[0], halves(X, one_hot)[1]), got))


@pytest.mark.parametrize(
    ("how", "flags"),
    [
        ("compiled", {"precision": "float64"}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("default", {"precision": "float64"}),
                *((how, {"xla": "on"}) for how in ("default", "compiled", "task")),
                ("compiled", THREE),
            ]
        ),
    ],
    ids=str,
)
def test_a_label_past_the_logits_ends_the_run(how, flags):
    build = {
        "default": lambda spec: tagger(),
        "compiled": lambda spec: compiled(tagger(), from_logits()),
        "task": lambda spec: Tokens(tagger()),
    }[how]
    with pytest.raises(UsageError, match="Step 1: A label is not among .* 0 to 2"):
        ours(build, halves(IDS, np.where(IDS > 6, 3, TAGS)), **flags)


@slow
def test_a_test_label_past_the_logits_ends_the_run():
    train, (ids, tags) = halves(IDS, TAGS)
    with pytest.raises(UsageError, match="The test data: A label is not among"):
        ours(lambda spec: compiled(tagger(), from_logits()), (train, (ids, tags + 1)))


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_a_softmax_in_a_subclassed_model_is_not_taken_for_logits(precision):
    with pytest.raises(UsageError, match="gives probabilities"):
        ours(lambda spec: Wraps(dense(last="softmax")), halves(X, CLASSES), precision=precision)


# add_loss.


class Penalty(layers.Layer):
    def __init__(self, term):
        super().__init__()
        self.term = term

    def call(self, inputs):
        self.add_loss(self.term(ops.square(inputs)))
        return inputs


class Recomputed(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        inner.build((None, 5))

    def call(self, inputs):
        return keras.remat(self.inner)(inputs)


def penalties():
    by_example = functools.partial(ops.mean, axis=1)
    return [
        Penalty(ops.mean),
        Penalty(lambda squares: 0.02 * ops.sum(squares)),
        Penalty(lambda squares: 0.1 * by_example(squares)),
        layers.Dense(5, activity_regularizer="l1", kernel_regularizer="l2"),
    ]


@pytest.mark.parametrize(
    "way",
    [THREE, *(pytest.param(way, marks=slow) for way in (ONE, IN_TURN | {"xla": "on"}))],
    ids=str,
)
def test_added_means_sums_and_vectors_count_as_in_keras_and_in_evaluation(way):
    def build(spec):
        return compiled(dense(*penalties()), from_logits())

    data = halves(X, CLASSES)[0], (X, CLASSES)
    assert_as_keras(build, data, way, eval_batch_size=13)


@slow
def test_added_losses_count_beside_a_tasks_loss_and_inside_a_recomputed_block():
    def build(spec):
        return Squares(dense(Recomputed(keras.Sequential(penalties()))))

    got = ours(build, data := halves(X, TARGETS), optimizer="sgd", learning_rate=0.05, **THREE)
    assert_same(got, by_keras(lambda spec: compiled(dense(*penalties()), "mse"), data, got))


@pytest.mark.parametrize(
    "term",
    [
        lambda squares: ops.mean(squares) + 0.02 * ops.sum(squares),
        pytest.param(lambda squares: ops.max(squares), marks=slow),
        pytest.param(
            lambda squares: 0.01 * ops.sum(ops.square(ops.mean(squares, 0) - 0.1)),
            marks=slow,
        ),
    ],
    ids=["a mean and a sum", "a maximum", "a small function of means"],
)
def test_a_term_that_is_no_mean_and_no_sum(term):
    assert_as_keras(lambda spec: compiled(dense(Penalty(term)), "mse"), halves(X, TARGETS), THREE)


class CallsTwice(Squares):
    def forward(self, batch):
        return self.model(batch.inputs) - self.model(2 * batch.inputs)


class CallsAgainInTheLoss(Squares):
    def loss(self, batch, outputs):
        return super().loss(batch, outputs - self.model(2 * batch.inputs))


class Twice(Wraps):
    def call(self, inputs):
        return self.inner(inputs) - self.inner(2 * inputs)


@slow
@pytest.mark.parametrize("task", [CallsTwice, CallsAgainInTheLoss])
def test_a_model_that_is_called_twice_keeps_the_terms_of_both_calls(task):
    data = halves(X, TARGETS)
    got = ours(lambda spec: task(compiled(dense(*penalties()))), data, **THREE)
    assert_same(got, by_keras(lambda spec: compiled(Twice(dense(*penalties())), "mse"), data, got))


class Distils(Task):
    def __init__(self, model):
        super().__init__(model)
        self.teacher = dense(Penalty(ops.max))
        self.teacher.trainable = False

    def forward(self, batch):
        return self.model(batch.inputs) + 0 * self.teacher(batch.inputs)


@slow
def test_the_terms_of_a_teacher_are_no_part_of_the_loss():
    got = ours(lambda spec: Distils(compiled(dense())), data := halves(X, CLASSES), **THREE)
    assert_same(got, by_keras(lambda spec: compiled(dense(), from_logits()), data, got))
