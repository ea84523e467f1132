"""Cuts texts into words, in TensorFlow ops so that an export does the same."""

import tensorflow as tf

from trainer import Split
from trainer.base import console

from .layers import PADDING

MAX_WORDS = 64


def split(texts: tf.Tensor) -> tf.RaggedTensor:
    """Runs of letters and digits, and each punctuation mark or symbol by itself."""
    texts = tf.strings.regex_replace(texts, r"[^\pL\pM\pN\pP\pS ]", " ")
    return tf.strings.split(tf.strings.regex_replace(texts, r"[\pP\pS]", r" \0 "))


def lower(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.lower(texts, "utf-8")


def fold(texts: tf.Tensor) -> tf.Tensor:
    """Lower case with 0 for each digit: a telephone number is rare, and its shape is not."""
    return tf.strings.regex_replace(lower(texts), "[1-9]", "0")


def padded(ids: tf.RaggedTensor, length: int) -> tf.Tensor:
    return ids.to_tensor(PADDING, shape=[None, length])


def tell_of_cuts(train: Split) -> None:
    """Says how many of the padded texts had no room to spare."""
    full = length = 0
    for chunk in train.chunks():
        full += int((chunk.inputs[:, -1] != PADDING).sum())
        length = chunk.inputs.shape[1]
    if full:
        console.say(
            f"text     {full:,} of {len(train):,} training texts reach max_words={length}, and any "
            "later words are left out"
        )
