"""Small texts, tokenizers and language models."""

import json
from pathlib import Path

import keras
import numpy as np

from trainer import Task

LANGUAGE = Path(__file__)


def random_text(size=500, alphabet="abcdefg \n", seed=0):
    return "".join(np.random.default_rng(seed).choice(list(alphabet), size))


def written(path, text):
    path.write_bytes(text.encode())
    return path


def word_tokenizer(path, words):
    """It has the truncation, the padding and the added tokens of a file made for a classifier."""
    vocabulary = {word: number for number, word in enumerate(["[UNK]", "[CLS]", "[SEP]", *words])}
    padding = {"strategy": {"Fixed": 9000}, "direction": "Right", "pad_to_multiple_of": None}
    definition = {
        "version": "1.0",
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "padding": padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": "[UNK]"},
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    return written(path, json.dumps(definition))


def bigram(spec, softmax=False, mask_zero=False):
    """Its one table holds the logits of the token that follows each token."""
    size = spec.num_classes
    model = keras.Sequential(
        [
            keras.Input(spec.input_shape, dtype="int64"),
            keras.layers.Embedding(size, size, mask_zero=mask_zero, name="table"),
            *[keras.layers.Softmax()] * softmax,
        ],
        name="bigram",
    )
    if softmax:
        model.compile(loss="sparse_categorical_crossentropy")
    return model


def encoding(spec):
    class Encoding(Task):
        def encode(self, inputs):
            return inputs + 1

    return Encoding(bigram(spec))


def flags(text, **others):
    """Those of a short run of the bigram model."""
    own = {"model": f"{LANGUAGE}:bigram", "dataset": text, "context": 8, "batch_size": 7}
    return own | {"steps": 6, "learning_rate": 0.1, "xla": "off"} | others
