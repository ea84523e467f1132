import random
import sys
import types

import keras
import numpy as np
import pytest

import trainer
from tests import toys
from tests.support import ROOT, saved_weights, toy
from trainer import Config, UsageError, train
from trainer.run_folder.checkpoints import Checkpoints
from trainer.training.display import ProgressDisplay


def weights_of(model):
    return {variable.path: variable.numpy() for variable in model.weights}


def test_a_run_of_format_1_loads_with_its_average_its_live_weights_or_another_step():
    run = ROOT / "tests" / "runs" / "format_1" / "run"
    latest, state = Checkpoints(run).open("latest"), random.getstate()
    assert latest.average
    np.testing.assert_equal(weights_of(trainer.load(run)), latest.weights | latest.average)
    np.testing.assert_equal(weights_of(trainer.load(run, live_weights=True)), saved_weights(run))
    earlier = trainer.load(run, checkpoint=4, live_weights=True)
    np.testing.assert_equal(weights_of(earlier), Checkpoints(run).open("4").weights)
    assert keras.config.floatx() == "float32" and random.getstate() == state


def test_a_model_from_a_cell_loads_as_an_ordinary_one_while_its_function_is_known(
    in_tmp, monkeypatch
):
    cells = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", cells)
    cells.plain = toys.plain
    exec("def build(spec):\n    return plain(spec)", vars(cells))
    flags = toy(data="plain_data", xla="off", towers=2, strategy="mirrored", ema=0.5)
    summary = train(Config(**flags | {"model": cells.build}, run_dir="run"))

    model, (_, test) = trainer.load("run"), toys.plain_data()
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert model.evaluate(*test, verbose=0) == pytest.approx(summary["eval"]["loss"], rel=1e-5)
    model.save("model.keras")
    model.fit(*test, verbose=0)
    assert model.evaluate(*test, verbose=0) < summary["eval"]["loss"]

    del cells.build
    with pytest.raises(UsageError, match=r"`build` in a notebook.*model=FUNCTION"):
        trainer.load("run")
    assert trainer.load("run", model=toys.plain).name == "plain"
    with pytest.raises(UsageError, match="no longer fits"):
        trainer.load("run", model=toys.two_classes)


def test_a_notebook_gets_one_bar_that_is_updated_in_place(monkeypatch, capsys):
    made, updates = [], []

    def display(forms, raw, display_id):
        made.append(forms)
        return types.SimpleNamespace(update=lambda forms, raw: updates.append(forms))

    ipython = types.SimpleNamespace(
        get_ipython=lambda: types.SimpleNamespace(kernel=None),
        display=types.SimpleNamespace(display=display),
    )
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    progress = ProgressDisplay(["a<b"], 2, 10, every_record=False)
    for step in range(3, 11):
        progress.advance(1)
        progress.record({"step": step, "a<b": 0.5} | ({"eval": {"loss": 1.0}} if step == 6 else {}))
    progress.close()
    assert len(made) == 1 and made[0]["text/plain"].startswith("step 3/10")
    assert '<progress value="10" max="10">' in updates[-1]["text/html"]
    assert "a&lt;b 0.5" in updates[-1]["text/html"]
    assert capsys.readouterr().out == "step  6/10  a<b 0.5  | test: loss 1\n"
