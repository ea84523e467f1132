"""A run does not go on, and is not scored, on data that changed where no sample would show it."""

import numpy as np
import pytest
import tensorflow as tf
from trainer.input import fingerprint, loading

from tests.support import toy
from trainer import Config, Dataset, Examples, UsageError, train
from trainer.cli.main import main
from trainer.data import ArraySplit

ROWS = 1024
SAMPLED = np.linspace(0, ROWS - 1, fingerprint._SAMPLE_ROWS).astype(int)
UNSAMPLED = np.setdiff1d(np.arange(ROWS), SAMPLED)


@pytest.fixture
def arrays():
    x = np.random.default_rng(0).normal(size=(2, ROWS, 3)).astype("float32")
    y = (x[..., 0] > 0).astype(int)
    return {"x_train": x[0], "y_train": y[0], "x_test": x[1], "y_test": y[1]}


def flags(**more):
    return toy("plain", xla="off", run_dir="run") | {"dataset": "data.npz"} | more


@pytest.mark.parametrize("is_slow_to_read", [False, True])
@pytest.mark.parametrize("name", ["y_train", "x_train", "y_test"])
def test_a_streamed_run(name, is_slow_to_read, arrays, in_tmp, monkeypatch):
    monkeypatch.setattr(loading, "_MOST_HASHING_SECONDS", -1 if is_slow_to_read else np.inf)
    np.savez("data.npz", **arrays)
    train(Config(**flags(input="stream", stop_after=2)))
    changed = arrays[name].copy()
    changed[UNSAMPLED[100]] = 1 - changed[UNSAMPLED[100]]
    np.savez("data.npz", **arrays | {name: changed})
    with pytest.raises(UsageError, match="other contents"):
        train(Config(**flags(input="stream")))
    np.savez("data.npz", **arrays)
    assert train(Config(**flags(input="stream")))["step"] == 10


def test_a_pipeline(arrays, in_tmp):
    def pipeline():
        return tf.data.Dataset.from_tensor_slices((arrays["x_train"], arrays["y_train"])).batch(13)

    train(Config(**flags(dataset=pipeline, stop_after=2)))
    arrays["y_train"][900] ^= 1
    with pytest.raises(UsageError, match="other contents"):
        train(Config(**flags(dataset=pipeline)))


def test_classes_that_swapped_their_names(arrays, in_tmp):
    def named(*names):
        split = ArraySplit(Examples(arrays["x_train"], arrays["y_train"]))
        return flags(dataset=Dataset(split, class_names=names))

    train(Config(**named("cat", "dog"), stop_after=2))
    with pytest.raises(UsageError, match="class 0: 'cat' there, 'dog' here"):
        train(Config(**named("dog", "cat")))


def test_eval_scores_changed_examples_only_if_they_are_named(arrays, in_tmp, capsys):
    np.savez("data.npz", **arrays)
    train(Config(**flags(steps=1)))
    arrays["y_train"][UNSAMPLED] ^= 1
    np.savez("data.npz", **arrays)
    assert main(["eval", "run"]) == 0
    arrays["y_test"][UNSAMPLED[100]] ^= 1
    np.savez("data.npz", **arrays)
    assert main(["eval", "run"]) == 2
    assert "are not those of the run" in capsys.readouterr().err
    assert main(["eval", "run", "--test_dataset=data.npz"]) == 0
