"""Ten models of the kinds that Keras's own guides teach train here unchanged."""

import functools
import inspect
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.engine import whole_batch
from tests.keras_models import sequences, tables, vision
from trainer import Config, train
from trainer.cli.main import main

pytestmark = pytest.mark.slow
MODULES = {
    **dict.fromkeys(("efficientnet", "convnet", "unet", "vae"), vision),
    **dict.fromkeys(("tagger", "reviews", "translator"), sequences),
    **dict.fromkeys(("houses", "fraud", "ratings"), tables),
}
FLAGS = {"fraud": {"class_weight": "0=0.6,1=3"}}


def parts_of(name):
    """The model's function, the arguments that switch its draws off, and its data."""
    build = getattr(MODULES[name], name)
    quiet = {"noise": 0} if "noise" in inspect.signature(build).parameters else {}
    return build, quiet, getattr(MODULES[name], f"{name}_data")()


@functools.cache
def on_one_tower_and_by_keras(name):
    build, quiet, data = parts_of(name)
    got = whole_batch.ours(build, data, model_args=quiet, **FLAGS.get(name, {}))
    weights = {0: 0.6, 1: 3.0} if name == "fraud" else None
    return got, whole_batch.by_keras(
        functools.partial(build, **quiet), data, got, class_weight=weights
    )


@pytest.mark.parametrize("name", MODULES)
def test_one_tower_trains_and_evaluates_as_keras(name):
    whole_batch.assert_same(*on_one_tower_and_by_keras(name))


@pytest.fixture(scope="module")
def on_three_towers(tmp_path_factory):
    """Gives a model's run folder, and the run's summary."""

    @functools.cache
    def run(name):
        folder, file = tmp_path_factory.mktemp(name) / "run", MODULES[name].__file__
        flags = {"model": f"{file}:{name}", "dataset": f"{file}:{name}_data", **FLAGS.get(name, {})}
        flags |= {"steps": whole_batch.STEPS, "batch_size": 13, "towers": 3, "xla": "off"}
        config = Config(**flags, model_args=parts_of(name)[1], eval_every=0, run_dir=folder)
        return folder, train(config)

    return run


@pytest.mark.parametrize("name", MODULES)
def test_three_uneven_towers_train_and_evaluate_as_keras(name, on_three_towers):
    (folder, summary), (_, want) = on_three_towers(name), on_one_tower_and_by_keras(name)
    with np.load(folder / "weights.npz") as weights:
        got = want._replace(end=[weights[path] for path in weights.files])
    whole_batch.assert_same_weights(got, want)
    whole_batch.assert_same_figures(summary["eval"], want.evaluation)


@pytest.mark.parametrize("name", ["convnet", "vae"])
def test_with_its_draws_it_learns_and_towers_are_as_accumulation(name):
    build, _, data = parts_of(name)
    towers, in_turn = (
        whole_batch.ours(build, data, steps={"convnet": 30, "vae": 100}[name], **way)
        for way in ({"towers": 3}, {"grad_accum": 3})
    )
    whole_batch.assert_same(towers, in_turn)
    first = on_one_tower_and_by_keras(name)[1].evaluation["loss"]  # after three steps
    assert towers.evaluation["loss"] < 0.7 * first


@pytest.mark.parametrize("name", sorted(MODULES.keys() - {"efficientnet", "translator", "fraud"}))
def test_in_sharded_stages_with_recomputation_it_is_as_under_accumulation(name):
    build, _, data = parts_of(name)
    plain = {"grad_accum": 2, "batch_size": 12, **FLAGS.get(name, {})}
    spread = plain | {"strategy": "sharded", "pipeline": 2, "remat": "*"}
    whole_batch.assert_same(*(whole_batch.ours(build, data, **flags) for flags in (spread, plain)))


def both_classes(chance):
    return np.hstack([1 - chance, chance])


SERVED = {
    "efficientnet": lambda y: {"probabilities": y, "class_id": y.argmax(1)},
    "convnet": lambda y: {"probabilities": y},  # floats from code are not declared to be classes
    "unet": lambda y: {"probabilities": y},
    "vae": lambda y: {"outputs": y},
    "reviews": lambda y: {"probabilities": both_classes(y), "class_id": y[:, 0] > 0.5},
    "houses": lambda y: {"outputs1": y[0], "outputs2": y[1]},
    "ratings": lambda y: {"outputs": y},
}


@pytest.mark.parametrize("name", SERVED)
def test_eval_predict_and_export_give_what_the_model_gives(name, on_three_towers, in_tmp, capsys):
    folder, want = str(on_three_towers(name)[0]), on_one_tower_and_by_keras(name)[1]
    inputs = parts_of(name)[2][1][0]
    tensors = tf.nest.map_structure(tf.constant, inputs)
    expected = SERVED[name](tf.nest.map_structure(np.asarray, want.model(tensors)))

    def check(found):
        assert found.keys() - {"example", "input", "class_name"} == expected.keys()
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=1e-3, atol=1e-4)

    (in_tmp / "new.py").write_text(
        "from tests.keras_models import sequences, tables, vision\n"
        f"def data():\n    return {MODULES[name].__name__.rpartition('.')[2]}.{name}_data()[1]\n"
    )
    assert main(["predict", folder, "--dataset=new.py:data", "--output=found.npz"]) == 0
    check(dict(np.load("found.npz")))
    if name == "efficientnet":  # the small convnet goes the same ways in a tenth of the time
        return
    capsys.readouterr()
    assert main(["eval", folder, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out.splitlines()[-1])["eval"]
    whole_batch.assert_same_figures(figures, want.evaluation)
    assert main(["export", folder, "--output=exported"]) == 0
    check(tf.saved_model.load("exported")(tensors))
    if name in ("convnet", "houses"):
        assert main(["export", folder, "--output=exported.keras"]) == 0
        check(keras.saving.load_model("exported.keras")(inputs))
