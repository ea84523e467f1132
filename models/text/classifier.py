"""What all kinds of embedding share: the head, the figures, the threshold and the prediction."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer import Batch, Group, Split, Task, UsageError
from trainer.base import console
from trainer.base.errors import suggest

from . import scores
from .layers import FeatureScale, SavedScalar

EMBEDDING = "embedding"  # the name of the layer that --place can pin


class Head(NamedTuple):
    classes: tuple[str, ...]
    hidden: tuple[int, ...]
    dropout: float
    positive: str | int | None

    def positive_index(self) -> int | None:
        """The class that precision and recall are about. None for more than two classes."""
        if self.positive is None:
            return 1 if len(self.classes) == 2 else None
        wanted, flag = str(self.positive), f"--model_args: positive={self.positive}"
        if len(self.classes) > 2:
            raise UsageError(f"{flag} is for two classes, not {len(self.classes)}. Drop it.")
        if wanted in self.classes:
            return self.classes.index(wanted)
        folded = [name.lower() for name in self.classes]  # the flag's `true` arrives as True
        if wanted.lower() not in folded:
            raise UsageError(f"{flag} is not a class. {suggest(wanted, self.classes)}")
        return folded.index(wanted.lower())


class TextClassifier(Task):
    """A head on `embedding`, which takes `inputs` and gives one vector a text."""

    embedding_rate = 1.0

    def __init__(self, head: Head, inputs: Any, embedding: keras.Layer, checksum: str = "") -> None:
        self.classes, self.positive = head.classes, head.positive_index()
        self.embedding, floatx = embedding, keras.config.floatx()
        x = embedding(inputs)
        if checksum:
            # Checkpoints lack the vocabulary and frozen vectors. With their checksum in a weight's
            # name, a checkpoint is refused beside other ones.
            x = SavedScalar(f"checksum_{checksum[:12]}", name="embeddings_file")(x)
        for number, width in enumerate(head.hidden, 1):
            x = keras.layers.Dense(width, "relu", name=f"hidden{number}")(self._dropped(x, head))
        x = keras.layers.Dense(len(self.classes), name="logits", dtype=floatx)(
            self._dropped(x, head)
        )
        if self.positive is not None:
            # As log-odds, because float32 probabilities near 1 are all the same number.
            self.threshold = SavedScalar("log_odds", name="threshold", dtype=floatx)
            x = self.threshold(x)
        super().__init__(keras.Model(inputs, x, name="text_classifier"))

    @staticmethod
    def _dropped(x: Any, head: Head) -> Any:
        return keras.layers.Dropout(head.dropout)(x) if head.dropout else x

    def groups(self) -> list[Group]:
        own = {id(variable) for variable in self.embedding.trainable_weights}
        return [Group(lambda variable: id(variable) in own, rate_scale=self.embedding_rate)]

    def initialize(self, train: Split) -> None:
        labels = train.all_labels()
        if self.positive is None or labels is None:
            return
        share, name = np.mean(labels == self.positive), self.classes[self.positive]
        console.say(f"text     precision, recall and F1 are of class {name}: {share:.1%} of texts")
        if share > 0.6:
            other = self.classes[1 - self.positive]
            console.say(f"         for the rarer class, pass --model_args=positive={other}")

    def metrics(self, batch: Batch, outputs: tf.Tensor) -> Mapping[str, tf.Tensor]:
        if batch.training:
            return super().metrics(batch, outputs)
        return {"logits": outputs, "labels": batch.labels}

    def summarize(self, values: Mapping[str, np.ndarray], split: str) -> Mapping[str, float]:
        logits, labels = values["logits"], values["labels"]
        loss = {"loss": float(np.mean(values["loss"], dtype=np.float64))}
        if self.positive is None:
            return loss | scores.of_many_classes(logits, labels)
        log_odds, positive = self._log_odds(logits, self.positive), labels == self.positive
        if split == "validation":
            self.threshold.number.assign(scores.best_threshold(log_odds, positive))
        cut = float(self.threshold.number.numpy())
        probability = float(np.exp(-np.logaddexp(0, -cut)))
        return loss | scores.of_two_classes(log_odds, positive, cut) | {"threshold": probability}

    def predict(self, inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = self.model(inputs, training=False)
        if self.positive is None:
            chosen = tf.argmax(logits, -1)
        else:
            called = self._log_odds(logits, self.positive) >= self.threshold.number
            chosen = tf.cast(tf.where(called, self.positive, 1 - self.positive), tf.int64)
        return {"class_id": chosen, "probabilities": tf.nn.softmax(logits)}

    @staticmethod
    def _log_odds(logits: Any, positive: int) -> Any:
        return logits[:, positive] - logits[:, 1 - positive]


class OnFrozenVectors(TextClassifier):
    """For an `encode` that gives each text's final vector, so that a step runs the head alone."""

    length_buckets_refusal = (
        "a frozen embedding makes each text one vector before training, so a step has no padding "
        "to save"
    )

    def __init__(self, head: Head, dim: int, checksum: str) -> None:
        super().__init__(head, keras.Input((dim,)), FeatureScale(name="standardize"), checksum)

    def initialize(self, train: Split) -> None:
        """Standardises the vectors, so that one learning rate suits every encoder."""
        super().initialize(train)
        sums = squares = np.float64(0)
        for chunk in train.chunks():
            vectors = chunk.inputs.astype(np.float64)
            sums, squares = sums + vectors.sum(0), squares + np.square(vectors).sum(0)
        mean = sums / len(train)
        variance = np.maximum(squares / len(train) - mean**2, 0)
        # The floor keeps a feature that hardly varies in training from exploding later.
        floor = 0.01 * variance.mean() or 1.0
        self.embedding.mean.assign(mean)
        self.embedding.scale.assign(np.maximum(variance, floor) ** -0.5)
