"""Which arrays of bytes a run divides by 255, and that it says and records so."""

import json

import keras
import numpy as np
import pytest
from keras import layers

from trainer import Config, UsageError, train
from trainer.assembly.experiment import open_experiment
from trainer.cli.main import main

RANDOM = np.random.default_rng(0)
PICTURES = RANDOM.integers(0, 256, (8, 4, 4, 3), "uint8")
ARRAYS = {
    "colour": (PICTURES, 255),
    "grey": (PICTURES[..., 0], 255),
    "one-hot letters": (np.eye(4, dtype="uint8")[RANDOM.integers(0, 4, (8, 5))], 1),
    "boards": (RANDOM.integers(0, 3, (8, 3, 3), "uint8"), 1),
    "planes": (RANDOM.integers(0, 256, (8, 5, 5, 17), "uint8"), 1),
    "counts": (PICTURES.reshape(8, -1), 1),
}


def total(spec, *first):
    """Its output is the sum of what it is given, and so is its loss."""
    add = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input(spec.input_shape), *first, layers.Flatten(), add])
    model.compile(keras.optimizers.SGD(1e-30), "mae")
    return model


def divisor(inputs, model=total, **flags):
    split = inputs, np.zeros((len(inputs), 1), "float32")
    flags = {"batch_size": 8, "steps": 1, "xla": "off", "run_dir": "run"} | flags
    loss = train(Config(model=model, dataset=(split, split), **flags))["eval"]["loss"]
    return round(inputs.sum() / len(inputs) / loss)


@pytest.mark.parametrize("name", ARRAYS)
def test_only_pictures_are_divided(name, in_tmp, capsys):
    inputs, wanted = ARRAYS[name]
    assert divisor(inputs) == wanted
    said = "are divided by 255" if wanted == 255 else "stay 0 to 255"
    assert (said in capsys.readouterr().out) == (inputs.ndim > 2)


@pytest.mark.parametrize(
    ("name", "pixels", "wanted"), [("colour", "raw", 1), ("boards", "scale", 255)]
)
def test_the_flag_decides_and_the_run_records_it(name, pixels, wanted, in_tmp, capsys):
    inputs = ARRAYS[name][0]
    assert divisor(inputs, f"{__file__}:total", pixels=pixels) == wanted
    assert json.loads((in_tmp / "run/run.json").read_text())["pixels"] == {"": pixels}
    np.save("new.npy", inputs[:1])
    capsys.readouterr()
    assert main(["predict", "run", "--dataset=new.npy"]) == 0
    output = float(capsys.readouterr().out.split(",")[-1])
    assert output == pytest.approx(inputs[0].sum() / wanted, rel=1e-5)
    with pytest.raises(UsageError, match=f"--pixels: {pixels} there, auto here"):
        divisor(inputs, f"{__file__}:total", steps=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"strategy": "replicated", "towers": 2, "input": "stream"},
        {"strategy": "mirrored", "towers": 2, "input": "feed"},
        {"strategy": "sharded", "towers": 2, "grad_accum": 2},
        {"towers": 2, "eager": True},
    ],
    ids=str,
)
def test_the_flag_holds_in_training_under_each_strategy(flags):
    for name, pixels, wanted in (("colour", "raw", 1), ("boards", "scale", 255)):
        inputs = ARRAYS[name][0]
        data = inputs, np.zeros((8, 1), "float32")
        config = Config(model=total, dataset=data, batch_size=8, xla="off", pixels=pixels, **flags)
        with open_experiment(config) as experiment:
            experiment.advance(1)
            assert experiment.take_metrics()["loss"] == pytest.approx(inputs.sum() / 8 / wanted)


def test_a_dark_picture_is_scaled_as_the_run_s_were(in_tmp, capsys):
    assert divisor(PICTURES[..., 0], f"{__file__}:total") == 255
    np.save("dark.npy", np.ones((1, 4, 4), "uint8"))
    capsys.readouterr()
    assert main(["predict", "run", "--dataset=dark.npy"]) == 0
    assert float(capsys.readouterr().out.split(",")[-1]) == pytest.approx(16 / 255, rel=1e-5)


def test_a_layer_that_expects_bytes_gets_them(in_tmp, capsys):
    assert divisor(PICTURES, lambda spec: total(spec, layers.RandomBrightness(0.2))) == 1
    assert "as a layer of the model expects that" in capsys.readouterr().out
    of_fractions = lambda spec: total(spec, layers.RandomBrightness(0.2, (0, 1)))  # noqa: E731
    assert divisor(PICTURES, of_fractions, run_dir="other") == 255


def test_the_flag_is_refused_where_there_are_no_bytes(in_tmp):
    with pytest.raises(UsageError, match="--pixels=scale would have no effect"):
        divisor(PICTURES.astype("float32"), pixels="scale")
