"""--init_from."""

import shutil

import keras
import numpy as np
import pytest

import trainer
from tests.support import largest_difference, saved_weights, toy, trained_weights
from trainer import Config, UsageError
from trainer.assembly.experiment import open_experiment

PLAIN = toy("plain", "plain_data", xla="off")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    trainer.train(Config(**PLAIN, seed=7, ema=0.9, run_dir=folder))
    return folder


def first_values(**flags):
    with open_experiment(Config(**PLAIN | flags)) as experiment:
        return experiment.state.values()


def under(prefix, values):
    return {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}


@pytest.mark.parametrize("form", ["folder", "file", "checkpoint"])
def test_the_live_weights_are_taken_and_nothing_else(source, tmp_path, form):
    path = source / "weights.npz" if form == "file" else source
    if form == "checkpoint":  # as a killed run leaves it
        path = shutil.copytree(source, tmp_path / "killed")
        (path / "weights.npz").unlink()
    values = first_values(init_from=path, ema=0.9)
    assert largest_difference(under("weights/", values), saved_weights(source)) == 0
    assert largest_difference(under("average/", values), saved_weights(source)) == 0
    optimizer = under("optimizer/", values)
    assert optimizer
    assert values["loop/step"] == 0
    assert not any(np.any(value) for value in optimizer.values())


def test_every_copy_gets_the_weights(source):
    weights = trained_weights(**PLAIN, init_from=source)
    copied = trained_weights(**PLAIN, init_from=source, strategy="mirrored", towers=2)
    assert largest_difference(weights, copied) < 1e-6


def test_a_head_for_other_classes_starts_afresh_and_is_named(source, capsys):
    data = np.zeros((20, 6), "float32"), np.arange(20) % 5
    fresh = under("weights/", first_values(dataset=data))
    weights = under("weights/", first_values(dataset=data, init_from=source))
    assert np.array_equal(weights["hidden/kernel"], saved_weights(source)["hidden/kernel"])
    assert np.array_equal(weights["logits/kernel"], fresh["logits/kernel"])
    said = capsys.readouterr().out
    assert "2 of 4 variables" in said
    assert "logits/kernel, logits/bias" in said


def test_a_resume_does_not_read_the_source_again(source, tmp_path):
    flags = PLAIN | {"init_from": shutil.copy(source / "weights.npz", tmp_path)}
    whole = trained_weights(**flags)
    trainer.train(Config(**flags, run_dir=tmp_path / "run", stop_after=4))
    (tmp_path / "weights.npz").unlink()
    trainer.train(Config(**flags, run_dir=tmp_path / "run"))
    assert largest_difference(saved_weights(tmp_path / "run"), whole) == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "cannot be read"),
        ("text.npz", "cannot be read"),
        ("pickled.npz", "cannot be read"),
        ("one.npy", "cannot be read"),
        ("other.npz", "no variable has the same path and shape"),
        (".", "not a run folder"),
    ],
)
def test_a_source_of_no_use_is_refused(in_tmp, name, message):
    (in_tmp / "text.npz").write_text("weights")
    np.savez("pickled.npz", **{"hidden/bias": np.array([{}] * 5)})
    np.savez("other.npz", other=np.zeros(3))
    np.save("one.npy", np.zeros(3))
    with pytest.raises(UsageError, match=message):
        first_values(init_from=name)


def adapted(rank=None, alpha=None):
    def build(spec):
        ids = keras.Input((3,), dtype="int64")
        stack = [
            keras.layers.Embedding(11, 4, name="table"),
            keras.layers.Conv1D(4, 2, name="conv"),
            keras.layers.EinsumDense("abc,cd->abd", (2, 5), name="einsum"),
            keras.layers.Flatten(),
            keras.layers.Dense(3, name="logits"),
        ]
        model = keras.Sequential([ids, *stack], name="net")
        for layer in stack if rank else ():
            if layer.weights:
                layer.enable_lora(rank, lora_alpha=alpha)
        return model

    return build


IDS = np.random.default_rng(0).integers(0, 11, (39, 3))
OF_IDS = {"dataset": (IDS, IDS[:, 0] % 3), "batch_size": 13, "steps": 8, "xla": "off"}


@pytest.fixture(scope="module")
def with_lora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    trainer.train(Config(model=adapted(2, 6), **OF_IDS, learning_rate=0.05, run_dir=folder))
    return folder


@pytest.mark.parametrize("adapter", [(), (2, 6), (2, 2), (3, 6)])
def test_what_an_adapter_learned_reaches_any_model_of_those_layers(with_lora, capsys, adapter):
    trained = trainer.load(with_lora, model=adapted(2, 6))
    assert all(np.any(each.numpy()) for each in trained.weights if each.path.endswith("_b"))
    config = Config(model=adapted(*adapter), **OF_IDS, seed=5, init_from=with_lora)
    with open_experiment(config) as experiment:
        np.testing.assert_allclose(experiment.task.model(IDS), trained(IDS), atol=1e-5)
    assert ("LoRA adapters merged" in capsys.readouterr().out) == (adapter != (2, 6))


def test_an_adapter_of_unknown_alpha_is_not_dropped(with_lora, tmp_path):
    bare = shutil.copy(with_lora / "weights.npz", tmp_path)
    with pytest.raises(UsageError, match="without its `lora_alpha`"):
        trained_weights(model=adapted(), **OF_IDS, init_from=bare)
    assert trained_weights(model=adapted(2, 6), **OF_IDS, init_from=bare)


def test_the_weights_that_go_unused_are_listed(source, capsys):
    def build(spec):
        return keras.Sequential([keras.Input((6,)), keras.layers.Dense(5, name="other")])

    def same_head(spec):
        x = keras.Input((6,))
        return keras.Model(x, keras.layers.Dense(3, name="logits")(build(spec)(x)))

    first_values(model=same_head, init_from=source)
    assert "not used: hidden/kernel, hidden/bias" in capsys.readouterr().out
