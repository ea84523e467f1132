"""Batches of the user's own shapes and structures, against `fit` and `evaluate`."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support import saved_weights
from trainer import Config, Task, UsageError, train
from trainer.assembly.experiment import open_experiment
from trainer.assembly.variants import MOST_TRACES
from trainer.cli.main import main

Source = tf.data.Dataset
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(14, 4)).astype("float32"), np.arange(14) % 3
IDS, LENGTHS = RANDOM.integers(1, 9, (14, 14)), 1 + np.arange(14)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def compiled(inputs, outputs, loss=LOSS):
    model, random = keras.Model(inputs, outputs), np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
    model.compile(keras.optimizers.SGD(0.1, 0.9), loss, jit_compile=False)
    return model


def sentences():
    return Source.from_tensor_slices((IDS, LENGTHS, Y)).map(lambda row, n, y: (row[:n], y))


def dense(spec):
    x = keras.Input((4,))
    return compiled(x, layers.Dense(3)(x))


def unmasked(spec):
    words = keras.Input(spec.input_shape if spec else (None,), dtype="int64")
    mean = layers.GlobalAveragePooling1D()(layers.Embedding(9, 4)(words))
    return compiled(words, layers.Dense(3)(mean))


def pictures():
    sizes = Source.range(2, 5).map(
        lambda n: (tf.ones((4, n, n + 1, 1)) * X[:4, :1, None, None], Y[:4])
    )
    return sizes.unbatch().batch(4)


def convolutional(spec):
    x = keras.Input(spec.input_shape if spec else (None, None, 1))
    return compiled(x, layers.GlobalAveragePooling2D()(layers.Conv2D(3, 3, padding="same")(x)))


def of_ragged(spec):
    words = keras.Input((None,), dtype="int64", ragged=True)
    shares = layers.Lambda(lambda r: tf.reduce_mean(tf.one_hot(r, 9), 1), output_shape=(9,))
    return compiled(words, layers.Dense(3)(shares(words)))


def of_sparse(spec):
    x = keras.Input(spec.input_shape if spec else (4,), sparse=True)
    product = layers.Lambda(lambda s: tf.sparse.sparse_dense_matmul(s, X[:4]), output_shape=(4,))
    return compiled(x, layers.Dense(3)(product(x)))


class Pairs(keras.utils.PyDataset):
    """Its targets grow with each epoch."""

    def __init__(self, **options):
        super().__init__(**options)
        self.scale = 1.0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        x, y = X[index * 5 : index * 5 + 5], Y[index * 5 : index * 5 + 5]
        return (x, x[:, :2] * 2), (y, x[:, :1] * self.scale)

    def on_epoch_end(self):
        self.scale *= 2


def two_by_two(spec):
    inputs = [keras.Input(shape) for shape in (spec.input_shape if spec else ((4,), (2,)))]
    joined = layers.concatenate(inputs)
    return compiled(inputs, [layers.Dense(n)(joined) for n in (3, 1)], [LOSS, "mse"])


def graphs():
    def merged(ids, y):
        return (ids.flat_values, ids.value_rowids()), y

    return sentences().ragged_batch(5).map(merged)


def of_graphs(spec):
    nodes, owners = (keras.Input((), dtype="int64") for _ in range(2))
    pooled = layers.Lambda(lambda pair: tf.math.segment_mean(*pair), output_shape=(4,))
    states = pooled([layers.Embedding(9, 4)(nodes), owners])
    return compiled([nodes, owners], layers.Dense(3)(states))


CASES = {
    "a short last batch": (dense, lambda: Source.from_tensor_slices((X[:13], Y[:13])).batch(6), 3),
    "each batch's own padding": (unmasked, lambda: sentences().padded_batch(5), 2),
    "pictures of several sizes": (convolutional, pictures, 2),
    "ragged": (of_ragged, lambda: sentences().ragged_batch(7), 2),
    "sparse": (
        of_sparse,
        lambda: Source.from_tensor_slices((tf.sparse.from_dense(X * (X > 0)), Y)).batch(7),
        2,
    ),
    "lists from a PyDataset": (two_by_two, Pairs, 2),
    "merged graphs": (of_graphs, graphs, 1),
}


def check_as_fit(build, make, folder, **flags):
    stock = build(None)
    stock.fit(make(), epochs=2, verbose=0)
    sets = lambda: {"train": make(), "test": make()}  # noqa: E731
    summary = train(Config(model=build, dataset=sets, epochs=2, run_dir=folder, xla="off", **flags))
    for found, wanted in zip(saved_weights(folder).values(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    return stock, summary


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (k > 1)) for k, n in enumerate(CASES)]
)
def test_it_trains_and_evaluates_as_keras_does(name, tmp_path):
    build, make, towers = CASES[name]
    stock, summary = check_as_fit(build, make, tmp_path, towers=towers)
    if name != "merged graphs":  # where Keras weighs a batch by its nodes
        wanted = stock.evaluate(make(), verbose=0, return_dict=True)["loss"]
        assert summary["eval"]["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"strategy": "mirrored", "towers": 2, "trace_steps": "3"},
        {"strategy": "sharded", "towers": 2},
        {"pipeline": 2, "grad_accum": 2},
        {"reduce": "ordered", "towers": 2, "grad_accum": 2},
        {"eager": True},
    ],
    ids=str,
)
def test_other_shapes_work_under_each_way_to_run(flags, tmp_path):
    check_as_fit(unmasked, lambda: sentences().take(11).padded_batch(5), tmp_path, **flags)


@pytest.mark.slow
def test_shapes_that_keep_changing_are_traced_a_few_times(tmp_path):
    flags = {"model": unmasked, "dataset": sentences().padded_batch(1), "xla": "off"}
    with open_experiment(Config(**flags)) as experiment:
        experiment.advance(14)
        assert len(experiment._other_shapes._variants) == MOST_TRACES + 1
        stock = unmasked(None)
        stock.fit(sentences().padded_batch(1), verbose=0)
        assert all(map(np.allclose, experiment.weights().values(), stock.get_weights(), [1e-4] * 9))


def test_lists_of_arrays_are_several_inputs_and_outputs(tmp_path):
    data = {"x_train": [X, X[:, :2]], "y_train": [Y, X[:, :1]]}
    stock = two_by_two(None)
    stock.fit(*data.values(), batch_size=14, verbose=0)
    train(Config(model=two_by_two, dataset=data, batch_size=14, run_dir=tmp_path, epochs=1))
    for found, wanted in zip(saved_weights(tmp_path).values(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    with pytest.raises(UsageError, match="may be that many examples"):
        train(Config(model=two_by_two, dataset={"x_train": [X, X], "y_train": [Y, Y]}))


def test_what_a_batch_cannot_do_is_refused():
    class Chains(Task):
        def row_state(self, batch_size):
            return {"chain": np.zeros(batch_size, "float32")}

    with pytest.raises(UsageError, match="cannot be cut. Train on one tower"):
        open_experiment(Config(model=of_graphs, dataset=graphs, towers=2)).__enter__()
    flags = {"dataset": CASES["a short last batch"][1], "xla": "off"}
    with (
        open_experiment(Config(model=lambda spec: Chains(dense(spec)), **flags)) as experiment,
        pytest.raises(UsageError, match="step 3 has 1 rows.*drop_remainder"),
    ):
        experiment.advance(3)


def padded_sets():
    return sentences().padded_batch(5), sentences().skip(3).padded_batch(4)


def padded_test():
    return padded_sets()[1]


@pytest.mark.slow
def test_the_commands_keep_the_batches_too(tmp_path, capsys):
    flags = [f"--model={__name__}:unmasked", f"--dataset={__name__}:padded_sets"]
    run, output = tmp_path / "run", tmp_path / "outputs.npz"
    assert main(["verify", *flags, "--steps=4", "--only=keras"]) == 0
    assert main([*flags, "--epochs=2", f"--run_dir={run}", "--stop_after=2"]) == 0
    assert main([*flags, "--epochs=2", f"--run_dir={run}"]) == 0
    stock = unmasked(None)
    stock.fit(padded_sets()[0], epochs=2, verbose=0)
    for more in [], [f"--test_dataset={__name__}:padded_test"]:
        assert main(["eval", str(run), "--json", *more]) == 0
        found = json.loads(capsys.readouterr().out.splitlines()[-1])["eval"]["loss"]
        assert found == pytest.approx(stock.evaluate(padded_test(), verbose=0), rel=1e-5)
    assert (
        main(["predict", str(run), f"--dataset={__name__}:padded_test", f"--output={output}"]) == 0
    )
    logits = stock.predict(padded_test(), verbose=0)
    np.testing.assert_allclose(np.load(output)["probabilities"], tf.nn.softmax(logits), atol=1e-5)
    assert main(["export", str(run), f"--output={tmp_path}/served"]) == 0
