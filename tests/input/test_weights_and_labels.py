import dataclasses
import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from trainer.input import sources, stored
from trainer.input.loading import open_data

from trainer import Config, Dataset, Examples, Generated, Task, UsageError, train
from trainer.assembly import description
from trainer.assembly.experiment import open_experiment
from trainer.assembly.trained import blank_examples
from trainer.cli.main import main
from trainer.data import ArraySplit

ROWS = np.arange(24)
X = np.sin(ROWS[:, None] * np.arange(1, 4)).astype("float32")
Y = ROWS % 3
W = (ROWS / 4).astype("float32")
TAGS = ((ROWS[:, None] + np.arange(4)) % 3).astype("int16")
NAMED = {"tags": TAGS, "mask": TAGS.astype("uint8"), "flag": Y > 0, "size": X[:, :1]}
NAMED_WEIGHTS = {"tags": W[:, None] * np.arange(4), "size": W}


class Unsupervised(Task):
    def augment(self, batch):
        """One loss cannot take a dict of weights."""
        is_named = isinstance(batch.sample_weights, dict)
        return dataclasses.replace(batch, sample_weights=None) if is_named else batch

    def loss(self, batch, outputs):
        return tf.square(outputs[:, 0])

    def metrics(self, batch, outputs):
        return {}


class Encoding(Unsupervised):
    def encode(self, inputs):
        return inputs * 1


def linear():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])


def config(dataset, task=Unsupervised, **flags):
    flags = {"batch_size": 6, "steps": 4, "xla": "off"} | flags
    return Config(model=lambda spec: task(linear()), dataset=dataset, **flags)


def opened(dataset, **flags):
    return open_data(config(dataset, **flags))[1]


def everything(split):
    return split.take(np.arange(len(split)))


def assert_equal(found, expected):
    tf.nest.map_structure(np.testing.assert_array_equal, found, expected)


@pytest.fixture
def npz(tmp_path):
    def save(name="data", **arrays):
        np.savez(tmp_path / f"{name}.npz", **arrays)
        return str(tmp_path / f"{name}.npz")

    return save


def test_examples_are_a_pair_until_they_have_weights():
    inputs, labels = Examples(1, 2)
    assert (inputs, labels, Examples(1, 2).weights) == (1, 2, None)
    weighted = Examples(1, {"b": 3, "a": 2}, weights=4)
    assert isinstance(weighted, Examples) and weighted.arrays() == [1, 2, 3, 4]
    assert weighted.map(str) == ("1", {"a": "2", "b": "3"}, "4")
    assert weighted._replace(weights=None) == weighted[:2]
    assert Examples(1, 2)._replace(weights=3).weights == 3
    assert pickle.loads(pickle.dumps(weighted)).weights == 4
    assert repr(Examples(1, 2)) == "Examples(inputs=1, labels=2)"


@pytest.mark.parametrize("weights", [None, W, NAMED_WEIGHTS])
def test_examples_pass_through_tensorflow(weights):
    examples = Examples(X, NAMED, weights)
    tensors = examples.map(tf.constant)
    traced = tf.function(lambda given: given, autograph=False).get_concrete_function(tensors)
    piped = next(iter(tf.data.Dataset.from_tensor_slices(tensors).batch(len(X))))
    for found in (traced(tensors), piped, keras.tree.map_structure(lambda a: a, examples)):
        assert_equal(found, examples)


@pytest.mark.parametrize(
    "flags",
    [
        {"input": "resident"},
        {"resident_split": True, "task": Encoding},
        {"input": "stream"},
        {"input": "feed", "task": Encoding},
    ],
)
def test_every_mode_keeps_each_row_s_labels_and_weights(flags):
    given = Examples(X, NAMED, NAMED_WEIGHTS)
    with open_experiment(config(tuple(given), towers=2, **flags)) as experiment:
        seen = []
        for step in range(4):
            window = experiment.inputs.window(step)[0]
            for replica, own in enumerate(window.replicas):
                cursor = window.cursor(tf.constant(step, tf.int64))
                rows = experiment.inputs.rows(own, cursor, replica).map(np.asarray)
                assert_equal(rows.examples, ArraySplit(given).take(rows.ids))
                seen += list(rows.ids)
    assert sorted(seen) == list(ROWS)
    dtypes = rows.examples.map(lambda array: array.dtype.name)
    assert dtypes.labels == {"tags": "int64", "mask": "uint8", "flag": "bool", "size": "float32"}
    assert dtypes.weights == {"tags": "float32", "size": "float32"}


def weighted_batches(steps):
    for step in steps:
        rows = ROWS[6 * step - 6 : 6 * step]
        yield X[rows], {"tags": TAGS[rows]}, rows


@pytest.mark.parametrize(
    "flags",
    [
        {"input": "feed"},
        pytest.param({"feed_workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_generator_s_weights_reach_the_step(flags):
    with open_experiment(config(Generated(weighted_batches), **flags)) as experiment:
        for step, rows in enumerate(ROWS.reshape(4, 6)):
            window = experiment.inputs.window(step)[0]
            cursor = window.cursor(tf.constant(step, tf.int64))
            found = experiment.inputs.rows(window.replicas[0], cursor, 0).examples
            assert_equal(found, Examples(X[rows], {"tags": TAGS[rows]}, rows))
            assert found.weights.dtype == tf.float32


@pytest.mark.parametrize(
    ("given", "test_weights"),
    [
        (((X, Y, W), (X, Y)), None),
        (((X, Y, W), (X, Y, ROWS)), ROWS),
        ({"x_train": X, "y_train": Y, "w_train": W, "x_test": X, "y_test": Y, "w_test": W}, W),
    ],
)
def test_each_set_has_its_own_weights(given, test_weights):
    dataset = opened(given).dataset
    assert_equal(everything(dataset.train), Examples(X, Y, W))
    assert_equal(everything(dataset.test), Examples(X, Y, test_weights))


def test_three_rows_are_not_taken_for_weights():
    assert_equal(everything(opened(list(X[:3])).dataset.train), Examples(X[:3]))
    rows = opened((tuple(X[:3]), (0, 1, 0))).dataset.train
    assert_equal(everything(rows), Examples(X[:3], np.array([0, 1, 0])))
    assert_equal(everything(opened((list(X), list(TAGS))).dataset.train), Examples(X, TAGS))


@pytest.mark.parametrize("labels", [Y, TAGS, NAMED])
def test_held_out_rows_take_their_labels_and_weights_along(labels):
    given = {"x_train": X, "y_train": labels, "w_train": ROWS}
    given |= {} if labels is NAMED else {"class_names": "abc"}
    dataset = opened(given, test_split=0.25, validation_split=0.2).dataset
    for split in (dataset.train, dataset.validation, dataset.test):
        found = everything(split)
        assert_equal(found, ArraySplit(Examples(X, labels, ROWS)).take(found.weights.astype(int)))
        assert_equal(split.all_labels(), found.labels)


def yielding(*batch):
    return Generated(lambda: iter([batch]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((X, Y, W[:5]), r"w_train has shape \(5,\) for 24 examples"),
        ((X, Y, W - 1), r"w_train\[0\] is -1.0"),
        ((X, NAMED, {"size": np.where(ROWS == 7, np.nan, W)}), r"\(size\)\[7\] is nan"),
        ((X, NAMED, {"sise": W}), "has 'sise', and the labels have"),
        ((X, Y, Y.astype(str)), "is not numbers"),
        ((X, {"a": Y.astype(str)}), "Number the classes"),
        ((X, {"a": Y[:5]}), r"y_train \(a\) has 5 rows"),
        (((X, Y), Y, W), "tuple of 3.*a list or a dict"),
        (((X, Y), (X, Y), (X, Y)), "tuple of 3"),
        (((X, NAMED), (X, Y)), "the labels are one array, and the training set's are a dict"),
        (((X, Y), (X, NAMED)), "the labels are a dict with"),
        ({"x_train": X, "y_train": NAMED, "class_names": "abc"}, "these are a dict"),
        (yielding(X[:6], Y[:6], -W[:6]), r"step 1: weights\[1\] is -0.25"),
        (yielding(X[:6], Y[:6], 1.0), r"weights has shape \(\) for 6"),
        (ArraySplit(Examples(X, W, W - 1)), r"train's weights\[0\] is -1.0"),
        (Dataset(ArraySplit(Examples(X, NAMED)), ArraySplit(Examples(X, W))), "are one array"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(UsageError, match=message):
        opened(given)


def test_a_split_s_later_weights_are_checked_as_they_are_read():
    split = stored.Storer(Task(linear()), "float32").split(ArraySplit(Examples(X, W, 1 - W)))
    with pytest.raises(UsageError, match="is -0.25. Sample weights must"):
        everything(split)


def test_a_file_s_weights_are_used_only_when_named(npz, capsys):
    path = npz(x_train=X, y_train=Y, w_train=W)
    assert everything(opened(path).dataset.train).weights is None
    assert "add --dataset_args=weights=w_train" in capsys.readouterr().err
    other = npz("other", x=X, y=Y, w=2 * W)
    data = opened(path, dataset_args={"weights": "w_train"}, test_dataset=other)
    assert_equal(everything(data.dataset.train), Examples(X, Y, W))
    assert_equal(everything(data.dataset.test), Examples(X, Y, 2 * W))
    assert_equal(
        everything(sources.open_inputs(sources.Request(other), data.layout)).weights, 2 * W
    )
    with pytest.raises(UsageError, match="has no 'v'"):
        opened(path, dataset_args={"weights": "v"})


def test_other_weights_or_names_are_other_data():
    sets = [(X, W), (X, None, W), (X, W, W), (X, W, 2 * W), (X, {"a": W}), (X, {"b": W})]
    assert len({opened(given).fingerprint()["train"] for given in sets}) == len(sets)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int32", "int64"])
def test_integer_labels_stay_so_and_keep_the_fingerprint_of_their_floats(npz, dtype):
    path = npz(x=X, y=TAGS.astype(dtype))
    integers = opened(path, test_split=0.25)
    floats = opened(path, test_split=0.25, dataset_args={"labels": "regression"})
    for data in (integers, floats):
        list(data.dataset.train.chunks())
    assert integers.fingerprint() == floats.fingerprint() and "all_train" in floats.fingerprint()
    assert integers.spec.label_dtype == dtype and integers.spec.num_classes is None
    assert integers.spec.float_targets and not floats.spec.float_targets
    as_floats = stored.with_float_targets(integers.dataset.train, "float32")
    assert as_floats.all_labels().dtype == everything(as_floats).labels.dtype == np.float32
    assert_equal(as_floats.all_labels(), floats.dataset.train.all_labels())


def test_a_generator_s_floats_make_floats_of_its_test_labels(npz):
    path = npz(x=X, y=TAGS)
    for dtype, expected in (("float32", "float32"), ("int16", "int16")):
        data = opened(yielding(X[:6], TAGS[:6].astype(dtype)), test_dataset=path)
        assert everything(data.dataset.test).labels.dtype == expected
        assert not data.spec.float_targets


@pytest.mark.parametrize(("args", "count"), [({"labels": "classes"}, 3), ({"num_classes": 5}, 5)])
def test_masks_can_be_declared_classes(npz, args, count):
    like_one_hot = np.eye(4, dtype=int)[Y]
    data = opened(npz(x_train=X, y_train=TAGS, x_test=X, y_test=like_one_hot), dataset_args=args)
    assert (data.spec.num_classes, data.spec.label_shape) == (count, (4,))
    assert data.spec.label_dtype == "uint8" and not data.spec.float_targets
    assert_equal(data.dataset.test.all_labels(), like_one_hot)


@pytest.mark.parametrize("args", [{"labels": "classes"}, {"num_classes": 3}])
@pytest.mark.parametrize("stray", [-1, 255])
def test_a_mask_s_ignore_value_is_explained(npz, args, stray):
    tags = TAGS.copy()
    tags[5, 2] = stray
    with pytest.raises(UsageError, match=rf"y\[5\]: the label {stray} .*sample weight of 0"):
        opened(npz(x=X, y=tags), dataset_args=args)


@pytest.mark.parametrize(
    ("labels", "given_as"),
    [
        (Y, ()),
        (Y[:, None], ("column",)),
        (np.eye(3)[Y], ("one_hot",)),
        (Y[:, None] - 1, ("column", "value")),
        (Y.astype("float32"), ("float",)),
        (Y.astype(str), ()),
        (X[:, :1], ()),
    ],
)
def test_the_spec_says_how_classes_were_given(npz, labels, given_as):
    assert opened(npz(x=X, y=labels)).spec.labels_given_as == given_as


def test_a_column_is_noted_from_code_too():
    for given in ((X, Y[:, None]), yielding(X[:6], Y[:6, None])):
        assert opened(given).spec.labels_given_as == ("column",)


def test_a_spec_comes_back_from_json():
    spec = opened((X, NAMED)).spec
    saved = json.loads(json.dumps(dataclasses.asdict(spec)))
    assert description.spec_in({"data": {"spec": saved}}) == spec
    assert_equal(blank_examples(spec).labels, {k: np.zeros_like(v[:2]) for k, v in NAMED.items()})


def float_regression(spec):
    class Regression(Unsupervised):
        def loss(self, batch, outputs):
            return tf.reduce_mean(tf.square(outputs - batch.labels), axis=1)

    return Regression(linear())


def test_a_run_on_floats_is_evaluated_on_whole_numbers_as_floats(npz, tmp_path, capsys):
    run, path = tmp_path / "run", npz(x_train=X, y_train=TAGS * 1.0, x_test=X, y_test=TAGS * 1.0)
    flags = {"steps": 2, "batch_size": 6, "xla": "off"}
    train(Config(model=f"{__file__}:float_regression", dataset=path, run_dir=run, **flags))
    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    expected = capsys.readouterr().out
    npz(x_train=X, y_train=TAGS.astype("int64"), x_test=X, y_test=TAGS.astype("int64"))
    assert main(["eval", str(run), "--json"]) == 0
    printed = capsys.readouterr()
    assert printed.out == expected


def two_heads(spec):
    class TwoHeads(Unsupervised):
        def metrics(self, batch, outputs):
            return {"tag": tf.cast(batch.labels["tags"][:, 0], outputs.dtype)}

    return TwoHeads(linear())


def named_data(rows=24):
    labels = {"tags": TAGS[:rows], "size": W[:rows]}
    return X[:rows], labels, np.ones(rows)


def test_a_run_with_named_labels_is_evaluated_and_served(tmp_path, capsys):
    run, data = tmp_path / "run", f"{__file__}:named_data"
    flags = {"steps": 2, "batch_size": 6, "xla": "off"}
    train(Config(model=f"{__file__}:two_heads", dataset=data, run_dir=run, **flags))
    capsys.readouterr()
    assert (
        main(["eval", str(run), f"--test_dataset={data}", "--dataset_args=rows=5", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["eval"]["tag"] == pytest.approx(Y[:5].mean())
    assert main(["predict", str(run), f"--dataset={data}"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 25
    assert main(["export", str(run), f"--output={tmp_path / 'model.keras'}"]) == 0
