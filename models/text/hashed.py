"""Embeddings learned from nothing, with no vocabulary, after fastText (Joulin et al., 2016)."""

import keras
import tensorflow as tf

from trainer import Split

from . import words
from .classifier import EMBEDDING, Head, TextClassifier
from .layers import BagOfWords

# These scripts put no spaces between words. Each character counts as one, and n-grams join them.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"


class HashedWords(TextClassifier):
    def __init__(
        self,
        head: Head,
        max_words: int = words.MAX_WORDS,
        buckets: int = 1 << 18,
        dim: int = 16,
        ngrams: int = 2,
        embedding_rate: float = 1.0,
    ) -> None:
        self.max_words, self.buckets, self.embedding_rate = max_words, buckets, embedding_rate
        embedding = BagOfWords(1 + buckets, dim, ngrams, power=0.5, name=EMBEDDING)
        super().__init__(head, keras.Input((None,), dtype="int64"), embedding)

    def encode(self, texts: tf.Tensor) -> tf.Tensor:
        found = words.split(tf.strings.regex_replace(words.fold(texts), _UNSPACED, r" \0 "))
        ids = 1 + tf.strings.to_hash_bucket_fast(found.values, self.buckets)
        return words.padded(found.with_values(ids), self.max_words)

    def initialize(self, train: Split) -> None:
        super().initialize(train)
        words.tell_of_cuts(train)
