"""Each example, by the command that its docstring gives."""

import json
import runpy
import shlex

import keras
import numpy as np
import pytest
from trainer.input.sources import Request, open_dataset

from tests.support import ROOT
from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.cli.main import main

EXAMPLES = ROOT / "examples"


def evaluation_of(name, *more):
    told = runpy.run_path(str(EXAMPLES / name))["__doc__"].partition("python -m trainer")[2]
    argv = shlex.split(told.replace("\\\n", " "))
    argv = [word.replace("=examples/", f"={EXAMPLES}/") for word in argv]
    assert main([*argv, "--run_dir=run", "--eval_every=0", *more]) == 0
    with open("run/summary.json") as file:
        return json.load(file)["eval"]


def test_the_regression_comes_near_the_noise_and_its_export_agrees(in_tmp):
    figures = evaluation_of("regression.py")
    assert 0.9 < figures["rms_error"] < 1.3  # the noise is 1; a straight line leaves about 2.6
    assert main(["export", "run", "--output=model.keras"]) == 0
    _, (x, y) = runpy.run_path(str(EXAMPLES / "regression.py"))["friedman"]()
    errors = np.asarray(keras.saving.load_model("model.keras")(x)["outputs"])[:, 0] - y
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(figures["rms_error"], rel=1e-4)


def test_the_autoencoder_beats_the_mean_image(in_tmp):
    loss = evaluation_of("autoencoder.py", "--epochs=3")["loss"]
    images = open_dataset(Request("fashion_sample")).test.take(np.arange(1000)).inputs / 255
    assert loss < 0.4 * images.var(0).mean()
    assert main(["predict", "run", "--dataset=fashion_sample", "--output=codes.npz"]) == 0
    assert np.load("codes.npz")["code"].shape == (1000, 16)
    config = Config(model=f"{EXAMPLES}/autoencoder.py:build", init_from="run", model_args="code=16")
    with open_experiment(config.replace(xla="off")) as experiment:
        (picture,) = experiment.task.figures().values()
    assert picture.shape == (2 * 28, 12 * 28)
    assert 0 <= picture.min() < picture.max() <= 1


def test_training_from_python_leaves_a_run_that_predicts(in_tmp):
    runpy.run_path(str(EXAMPLES / "from_python.py"), run_name="__main__")
    (run,) = (in_tmp / "runs").iterdir()
    assert json.loads((run / "summary.json").read_text())["eval"]["accuracy"] > 0.95
    np.save("points.npy", np.array([[0, 0], [2, 2]], "float32"))
    assert main(["predict", str(run), "--dataset=points.npy", "--output=out.npz"]) == 0
    assert np.load("out.npz")["class_name"].tolist() == ["inside", "outside"]


def test_the_generator_teaches_the_held_out_waves(in_tmp, capsys):
    assert evaluation_of("generator.py")["accuracy"] > 0.95
    np.save("short.npy", np.zeros((2, 5), "float32"))
    assert main(["predict", "run", "--dataset=short.npy"]) == 2
    assert "shape (5,)" in capsys.readouterr().err


@pytest.mark.slow
def test_the_dqn_learns_to_catch():
    assert runpy.run_path(str(EXAMPLES / "dqn.py"))["learn"](towers=2) > 0.9
