import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import erf, log_softmax, softmax
from trainer.models import gpt

from tests.language import random_text, written
from tests.support import largest_difference, records, saved_weights
from trainer import Config, DataSpec, UsageError, train
from trainer.assembly import model_loading
from trainer.assembly.experiment import open_experiment
from trainer.cli.main import main

TEXT = random_text()
SMALL = {"model": "gpt", "model_args": "layers=2,heads=3,width=12", "context": 8, "xla": "off"}


def spec_of(context, size=65):
    return DataSpec((context,), size, "int64", (context,), label_dtype="int64")


def weights_of(model):
    return {variable.path: variable.numpy().astype(np.float64) for variable in model.weights}


def bucket_of(ids, end, length, buckets):
    """In Python's integers, which cannot overflow."""
    earlier = [int(ids[end - back]) + 1 if back <= end else 0 for back in range(1, length)]
    digits = enumerate(reversed([int(ids[end]), *earlier]))
    return sum(digit * 1_000_003**place for place, digit in digits) % (2**31 - 1) % buckets


def logits_of(w, ids, heads, ngrams=1):
    """Of one window, a position and a head at a time."""

    def norm(x, gain):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * w[gain]

    x = w["tokens/embeddings"][ids] + w["positions/embeddings"]
    for end, extra in np.ndindex(len(ids), ngrams - 1):
        table = w["ngrams/embeddings"]
        x[end] += table[bucket_of(ids, end, extra + 2, len(table))]
    for block in sorted({path.partition("/")[0] for path in w if path.startswith("block")}):
        qkv = norm(x, f"{block}/attention_gain") @ w[f"{block}/qkv"]
        q, k, v = qkv.reshape(len(ids), 3, heads, -1).swapaxes(0, 1)
        mixed = np.zeros_like(q)
        for t, h in np.ndindex(len(ids), heads):
            mixed[t, h] = softmax(k[: t + 1, h] @ q[t, h] / np.sqrt(q.shape[2])) @ v[: t + 1, h]
        x = x + mixed.reshape(x.shape) @ w[f"{block}/projection"]
        hidden = norm(x, f"{block}/mlp_gain") @ w[f"{block}/up"]
        x = x + hidden * (1 + erf(hidden / np.sqrt(2))) / 2 @ w[f"{block}/down"]
    return norm(x, "norm/gain") @ w["tokens/embeddings"].T


@pytest.mark.parametrize(("precision", "error"), [("float64", 1e-12), ("mixed_bfloat16", 0.15)])
def test_the_forward_pass_is_numpys(precision, error):
    random = np.random.default_rng(0)
    ids = random.integers(0, 11, (3, 7))
    with model_loading.precision(precision):
        model = gpt.build(spec_of(7, 11), layers=2, heads=3, width=12, dropout=0.5).model
        model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
        found, dropped = (np.asarray(model(ids, training=t), float) for t in (False, True))
    expected = [logits_of(weights_of(model), row, heads=3) for row in ids]
    np.testing.assert_allclose(found, expected, atol=error, rtol=0)
    assert np.abs(dropped - found).max() > 0.5


@pytest.mark.parametrize("context", [2, 7])
def test_ngrams_add_a_hashed_vector_for_each_length(context):
    random = np.random.default_rng(0)
    ids = random.integers(0, 5000, (2, context))
    with model_loading.precision("float64"):
        model = gpt.build(spec_of(context, 5000), 1, 2, 4, ngrams=4, buckets=101).model
        model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
        found = model(ids)
    expected = [logits_of(weights_of(model), row, heads=2, ngrams=4) for row in ids]
    np.testing.assert_allclose(found, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("preset", "parameters", "sizes"),
    [
        ("shakespeare", 804_096, (64, 12, 2000, 0)),
        ("shakespeare_gpu", 10_745_088, (256, 64, 5000, 0.2)),
    ],
)
def test_a_preset_is_the_published_recipe(preset, parameters, sizes):
    c = Config(config=preset, dataset="elsewhere.txt")
    assert (c.context, c.batch_size, c.steps, c.model_args["dropout"]) == sizes
    assert (c.optimizer, c.adam_beta_1, c.adam_beta_2) == ("adamw", 0.9, 0.99)
    assert (c.learning_rate, c.warmup_steps, c.lr_schedule, c.lr_final) == (
        1e-3,
        100,
        "cosine",
        0.1,
    )
    assert (c.weight_decay, c.clip_norm) == (0.1, 1)
    with model_loading.precision("float32"):
        model = model_loading.load_task(c, spec_of(c.context), {}).model
    layers = c.model_args["layers"]
    assert model.count_params() == parameters
    names = [layer.name for layer in model.layers if "block" in layer.name]
    assert names == [f"block{number}" for number in range(layers)]
    for path, weight in weights_of(model).items():
        deviation = 0.02 / np.sqrt(2 * layers) if path.endswith(("projection", "down")) else 0.02
        assert np.all(weight == 1) if weight.ndim == 1 else abs(weight.std() / deviation - 1) < 0.03
    same_shape = [weight.numpy() for weight in model.weights if weight.name == "qkv"]
    assert not np.array_equal(same_shape[0], same_shape[1])


def test_only_matrices_decay_and_the_perplexity_is_that_of_the_validation_text(tmp_path):
    config = Config(**SMALL, dataset=written(tmp_path / "a.txt", TEXT), precision="float64")
    with open_experiment(config) as experiment:
        rules, weights = experiment.updates[0].optimization.rules, experiment.network.values()
        found = experiment.evaluate()["validation"]
    assert {path: rule.decay for path, rule in rules.items()} == {
        path: 0.1 * (weight.ndim == 2) for path, weight in weights.items()
    }
    ids = np.searchsorted(sorted(set(TEXT)), list(TEXT))[-57:]
    logits = np.concatenate([logits_of(weights, row, 3) for row in ids[:-1].reshape(7, 8)])
    loss = -log_softmax(logits, 1)[np.arange(56), ids[1:]].mean()
    assert (found["loss"], found["perplexity"]) == pytest.approx((loss, np.exp(loss)), rel=1e-9)


@pytest.mark.parametrize(
    ("spec", "arguments", "words"),
    [
        (DataSpec((28, 28, 1), 10, "uint8"), {}, "--dataset=book.txt"),
        (DataSpec((8,), 2, "int64"), {}, "--dataset=book.txt"),
        (spec_of(8), {"heads": 5}, "a multiple of the heads"),
        (spec_of(8), {"layers": 0}, "layers=0 must be a whole number"),
        (spec_of(8), {"width": None}, "must be whole numbers"),
        (spec_of(8), {"ngrams": 0}, "ngrams=0 must be a whole number"),
        (spec_of(8), {"buckets": 100}, "Add ngrams=2 or more"),
        (spec_of(8), {"dropout": 1.5}, "dropout=1.5 must be at least 0 and below 1"),
    ],
)
def test_what_is_refused(spec, arguments, words):
    with pytest.raises(UsageError, match=words):
        gpt.build(spec, **arguments)


@pytest.mark.slow
def test_cutting_it_at_its_blocks_changes_neither_the_weights_nor_the_sample(tmp_path):
    flags = SMALL | {"dataset": written(tmp_path / "a.txt", TEXT), "precision": "float64"}
    ways = {
        "whole": {"grad_accum": 2},
        "recomputed": {"grad_accum": 2, "remat": "block*"},
        "pipelined": {"grad_accum": 2, "pipeline": 2, "pipeline_cuts": "block1"},
        "sharded": {"towers": 2, "strategy": "sharded"},
    }
    for name, way in ways.items():
        run, whole = tmp_path / name, tmp_path / "whole"
        train(Config(**flags, **way, steps=3, run_dir=run))
        assert largest_difference(saved_weights(run), saved_weights(whole)) < 1e-12
        assert (run / "sample.json").read_text() == (whole / "sample.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "ngrams"), [(None, 1), ("shakespeare_fast", 4)])
def test_it_learns_and_both_exports_give_its_logits(in_tmp, preset, ngrams):
    text = "the cat sat on the mat. " * 40
    flags = SMALL | {"config": preset, "steps": 60, "learning_rate": 0.02}
    summary = train(Config(**flags, dataset=written(in_tmp / "a.txt", text), run_dir="run"))
    assert summary["eval"]["loss"] < records("run")[0]["loss"] / 2
    assert main(["export", "run", "--output=served"]) == 0
    assert main(["export", "run", "--output=gpt.keras"]) == 0
    characters = json.loads((in_tmp / "served/assets.extra/characters.json").read_text())
    with zipfile.ZipFile("gpt.keras") as archive:
        assert json.loads(archive.read("characters.json")) == characters == sorted(set(text))
    ids = np.array([[characters.index(character) for character in "cat sat "]])
    expected = logits_of(saved_weights("run"), ids[0], heads=3, ngrams=ngrams)
    for exported in (tf.saved_model.load("served"), keras.saving.load_model("gpt.keras")):
        np.testing.assert_allclose(exported(tf.constant(ids))["logits"][0], expected, atol=1e-4)
