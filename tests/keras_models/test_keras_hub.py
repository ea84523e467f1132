"""KerasHub's tasks, with their preprocessors, against their own `fit`, `evaluate` and `predict`."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import saved_weights
from trainer.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp")]
TEXTS = np.array(["ab a", "b b ab", "a", "ab ab b", "b a", "a a a"], object)
PICTURES = np.random.default_rng(0).integers(0, 256, (6, 12, 12, 3), "uint8")
LABELS = np.arange(6) % 2
SIZES = {"num_layers": 1, "num_heads": 1, "hidden_dim": 4, "intermediate_dim": 4, "dropout": 0.0}


def ready(model):
    random = np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.SGD(0.1), loss, metrics=None, weighted_metrics=None, jit_compile=False
    )
    return model


def image_classifier(spec=None):
    import keras_hub

    backbone = keras_hub.models.ViTBackbone((8, 8, 3), 4, 1, 1, 4, 4)
    converter = keras_hub.layers.ViTImageConverter((8, 8), scale=1 / 128, offset=-1)
    preprocessor = keras_hub.models.ViTImageClassifierPreprocessor(converter)
    return ready(keras_hub.models.ViTImageClassifier(backbone, 2, preprocessor))


def text_classifier(spec=None):
    import keras_hub

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "ab"]
    tokenizer = keras_hub.models.BertTokenizer(words)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, 6)
    backbone = keras_hub.models.BertBackbone(8, **SIZES, max_sequence_length=6)
    return ready(keras_hub.models.BertTextClassifier(backbone, 2, preprocessor, dropout=0.0))


def causal_model(spec=None):
    import keras_hub

    words = {word: n for n, word in enumerate(["!", "a", "b", "Ġ", "ab", "<|endoftext|>"])}
    tokenizer = keras_hub.models.GPT2Tokenizer(words, ["a b"])
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, 8)
    backbone = keras_hub.models.GPT2Backbone(6, **SIZES, max_sequence_length=8)
    return ready(keras_hub.models.GPT2CausalLM(backbone, preprocessor))


def data(kind):
    given = {"image_classifier": (PICTURES, LABELS), "text_classifier": (TEXTS, LABELS)}
    return given.get(kind, (TEXTS, None))


def sets(kind):
    return data(kind), data(kind)


@pytest.mark.parametrize("build", [image_classifier, text_classifier, causal_model])
def test_a_task_trains_scores_predicts_and_is_exported_with_its_preprocessor(build, capsys):
    kind, stock = build.__name__, build()
    x, y = data(kind)
    x = tf.constant(x)
    history = stock.fit(x, y, batch_size=6, epochs=1, verbose=0, validation_data=(x, y)).history

    own = build()
    found = trainer.fit(
        own, x, y, batch_size=6, epochs=1, verbose=0, validation_data=(x, y), xla="off"
    )
    assert found.history["val_loss"] == pytest.approx(history["val_loss"], 1e-4)

    of_data = [f"--dataset={__file__}:sets", f"--dataset_args=kind={kind}"]
    flags = [
        f"--model={__file__}:{kind}",
        "--batch_size=6",
        "--epochs=1",
        "--towers=2",
        "--xla=off",
    ]
    assert main([*flags, *of_data, "--run_dir=run"]) == 0
    for weight, wanted in zip(saved_weights("run").values(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(weight, wanted, atol=2e-5)
    assert main(["eval", "run", "--json"]) == 0
    loss = json.loads(capsys.readouterr().out.splitlines()[-1])["eval"]["loss"]
    assert loss == pytest.approx(history["val_loss"][-1], 1e-4)

    wanted = stock.predict(x, verbose=0)
    name, wanted = ("logits", wanted) if y is None else ("probabilities", tf.nn.softmax(wanted))
    assert main(["predict", "run", *of_data, "--output=outputs.npz"]) == 0
    np.testing.assert_allclose(np.load("outputs.npz")[name], wanted, atol=1e-4)
    assert main(["export", "run", "--output=served"]) == 0
    np.testing.assert_allclose(tf.saved_model.load("served")(x)[name], wanted, atol=1e-4)
