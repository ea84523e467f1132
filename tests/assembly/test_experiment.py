import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests import toys
from tests.support import homes_by_key, largest_difference, toy, trained_weights
from trainer import Config, Task, UsageError
from trainer.assembly.experiment import open_experiment
from trainer.base import scopes
from trainer.batching import BatchSplit
from trainer.engine.step import Step


def with_model(model, **flags):
    return toy(data="plain_data", **{"xla": "off", "steps": 1} | flags) | {"model": model}


def stack(*made):
    return keras.Sequential([keras.Input((6,)), *made], name="s")


def test_micro_batches_cover_the_batch_once_and_the_first_are_longer():
    random = np.random.default_rng(0)
    for replicas, accum, spare in random.integers(1, 9, (200, 3)).tolist():
        split = BatchSplit(replicas * accum + spare * spare - 1, replicas, accum)
        rows = [
            list(range(each.start + index * each.rows, each.start + (index + 1) * each.rows))
            for replica in range(replicas)
            for each in split.micro_batches_of(replica)
            for index in range(len(each.numbers))
        ]
        expected = np.array_split(np.arange(split.batch_size), split.micro_batches)
        assert rows == [list(part) for part in expected]


@pytest.mark.parametrize(
    "flags",
    [
        {"eval_batch_size": 1000},
        {"towers": 3, "eval_batch_size": 5, "strategy": "mirrored"},
        {"towers": 8, "eval_batch_size": 36},
    ],
)
def test_evaluation_counts_each_example_once(flags):
    _, (inputs, labels) = toys.plain_data()
    with open_experiment(Config(**toy("plain", "plain_data", xla="off", **flags))) as experiment:
        w, figures = experiment.network.values(), experiment.evaluate()["test"]
    logits = np.tanh(inputs.astype(float) @ w["hidden/kernel"]) @ w["logits/kernel"]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(37), labels]
    assert figures == pytest.approx(
        {"examples": 37, "loss": losses.mean(), "accuracy": (logits.argmax(1) == labels).mean()}
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"towers": 4, "xla": "off"},
        {"towers": 2, "grad_accum": 2, "xla": "on"},
        {"towers": 2, "grad_accum": 2, "place": "hidden=CPU:2"},
    ],
    ids=str,
)
def test_tracing_does_not_grow_with_the_run_the_towers_or_the_pins(flags, monkeypatch):
    steps, forwards = [], []
    step, forward = Step.__call__, Task.forward
    monkeypatch.setattr(Step, "__call__", lambda *given: steps.append(1) or step(*given))
    monkeypatch.setattr(Task, "forward", lambda *given: forwards.append(1) or forward(*given))
    with open_experiment(Config(**toy("plain", "plain_data", steps=500, **flags))) as experiment:
        for count in (1, 7, 200, 33):
            experiment.advance(count)
    assert (len(steps), len(forwards)) == (1, 3)  # the global batch, and 4 and 3 rows


@pytest.mark.parametrize("reduce", ["auto", "ordered"])
def test_the_graph_does_not_grow_with_accumulation(reduce):
    def products(accum):
        flags = toy("plain", "plain_data", batch_size=64, xla="off", reduce=reduce)
        with open_experiment(Config(**flags, grad_accum=accum)) as experiment:
            experiment.compile()
        parts = experiment.loop.placed[-1].partition_graphs
        return sum("MatMul" in node.op for part in parts for node in part.node)

    assert products(32) == products(1) == 5


def test_the_data_is_in_variables_and_not_in_the_graph_or_the_state():
    flags = toy("plain", "image_data", dataset_args="rows=3000", towers=2, xla="off")
    with open_experiment(Config(**flags)) as experiment:
        experiment.compile()
        images = [v for v in experiment.loop.function.graph.variables if v.shape == (3000, 8, 8, 3)]
        images.sort(key=lambda variable: variable.device)
        assert [(v.dtype, v.trainable, v.device[-5:]) for v in images] == [
            (tf.uint8, False, "CPU:0"),
            (tf.uint8, False, "CPU:1"),
        ]
        assert experiment.loop.function.graph.as_graph_def().ByteSize() < 3000 * 8 * 8 * 3 / 2
        assert all(3000 not in copies[0].shape for copies in experiment.state.variables().values())


def test_balanced_variables_go_largest_first_to_the_emptiest_device():
    with open_experiment(
        Config(**toy("plain", "plain_data", towers=2, variable_device="balanced", xla="off"))
    ) as experiment:
        homes = {
            path: homes_by_key(experiment)[f"weights/{path}"]
            for path in experiment.network.variables
        }
        assert homes.pop("hidden/kernel") == ["CPU:0"] and list(homes.values()) == [["CPU:1"]] * 3
        assert homes_by_key(experiment)["optimizer/logits/kernel/1"] == ["CPU:1"]


@pytest.mark.parametrize(
    ("flags", "level"),
    [
        (toy("plain", "plain_data"), "loop"),
        (toy("plain", "plain_data", towers=2), "micro_batch"),
        (toy("plain", "plain_data", place="hidden=CPU:0"), "micro_batch"),
        (toy(data="image_data") | {"model": "cifar_cnn"}, "off"),
    ],
)
def test_xla_auto_chooses_by_device_and_model(flags, level):
    with open_experiment(Config(**flags)) as experiment:
        assert experiment.xla.level == level


def test_a_model_that_xla_cannot_compile_runs_without_it_or_is_refused():
    def model(spec):
        echo = layers.Lambda(
            lambda x: tf.ensure_shape(tf.numpy_function(np.abs, [x], tf.float32), x.shape),
            output_shape=(6,),
        )
        return stack(echo, layers.Dense(3))

    assert trained_weights(**with_model(model, xla="auto"))
    with pytest.raises(UsageError, match="XLA cannot compile"):
        trained_weights(**with_model(model, xla="on"))


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_is_near_float32_and_keeps_float32_weights(precision):
    flags = toy("plain", "plain_data", towers=2, xla="off")
    weights = trained_weights(**flags, precision=precision)
    assert {value.dtype for value in weights.values()} == {np.dtype("float32")}
    assert 1e-6 < largest_difference(weights, trained_weights(**flags)) < 0.02
    assert keras.config.dtype_policy().name == "float32"


def test_the_loss_scale_doubles_after_enough_finite_steps():
    flags = toy(
        "plain",
        "plain_data",
        precision="mixed_float16",
        loss_scale=8,
        steps=2000,
        learning_rate=0.001,
    )
    with open_experiment(Config(**flags)) as experiment:
        scale = experiment.state.variables()["loop/loss_scale"][0]
        experiment.advance(1999)
        assert scale.numpy() == 8
        experiment.advance(1)
        assert scale.numpy() == 16


@pytest.mark.slow
def test_a_subclassed_model_with_a_recurrent_layer_is_built_and_trained():
    class Late(keras.Model):
        def __init__(self):
            super().__init__(name="late")
            self.rnn, self.out = layers.GRU(3, dropout=0.2, name="rnn"), layers.Dense(3, name="out")

        def call(self, x, training=False):
            return self.out(self.rnn(x[..., None], training=training))

    flags = with_model(lambda spec: Late(), steps=3)
    assert (
        largest_difference(
            trained_weights(**flags, towers=2),
            trained_weights(**flags | {"xla": "on"}, grad_accum=2),
        )
        < 1e-6
    )


class Unused(keras.Layer):
    def build(self, shape):
        self.spare = self.add_weight((1,), name="spare")

    def call(self, x):
        return x


class Untracked(keras.Layer):
    def __init__(self):
        super().__init__()
        self.gain = tf.Variable(1.0, name="gain")

    def call(self, x):
        return x * self.gain


class MeanLoss(Task):
    def loss(self, batch, outputs):
        return tf.reduce_mean(outputs)


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (
            lambda spec: stack(Unused(name="idle"), layers.Dense(3, trainable=False)),
            {},
            "No gradient reaches any trainable weight",
        ),
        (lambda spec: stack(Untracked(), layers.Dense(3)), {}, "tf.Variable 'gain"),
        (lambda spec: stack(layers.Dense(3, "softmax")), {}, "probabilities"),
        (lambda spec: stack(layers.Dense(2)), {}, "2 logits, and the data has 3 classes"),
        (
            lambda spec: stack(
                layers.BatchNormalization(synchronized=True, name="n"), layers.Dense(3)
            ),
            {"grad_accum": 2},
            "n is synchronised",
        ),
        (lambda spec: MeanLoss(stack(layers.Dense(3))), {}, "one value an example"),
        (
            lambda spec: toys.OutputIsLoss(stack(layers.Dense(3))),
            {"label_smoothing": 0.1},
            "loss of its own",
        ),
        (lambda spec: None, {}, "returned a NoneType"),
        (toys.plain, {"model_args": "widht=3"}, "Did you mean width"),
        (toys.plain, {"place": "hiden=CPU:1"}, "matches no layer. Did you mean hidden"),
        (toys.plain, {"augment": "flip"}, "is for images"),
        (toys.plain, {"embeddings": "glove.txt"}, "takes no `embeddings`"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(model, flags, message):
    with pytest.raises(UsageError, match=message):
        trained_weights(**with_model(model, **flags))


@pytest.mark.parametrize(
    ("name", "origin"),
    [
        (
            "loop/tower_1/Call/backward/forward_1/m/layer.m./input/layer.dense_1._2/MatMul_grad/MatMul",
            (1, "backward", "dense_1", None),
        ),
        (
            "loop/update/variable.s>dense>kernel._1/Apply",
            (None, "update", "dense", "s/dense/kernel"),
        ),
        ("loop/add", (None, None, None, None)),
        ("loop/phase.critic._1/tower_0/forward/Mul", (0, "forward", None, None, "critic")),
    ],
)
def test_an_op_name_tells_its_origin(name, origin):
    assert scopes.origin(name) == scopes.Origin(*origin)
