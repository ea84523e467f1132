"""Compares each kind of embedding with TF-IDF and logistic regression, on one split of one file.

    python -m benchmarks.text_embeddings SMSSpamCollection --vectors glove.6B.50d.txt \\
        --encoder hf:sentence-transformers/all-MiniLM-L6-v2

Every choice is made on the validation set: the thresholds, the baselines' C, and the best set-up.
The SavedModel is built here from --vectors, in the way of TF Hub's NNLM.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from trainer.input.loading import Data, open_data

from trainer import Config, Examples, Split
from trainer.devices.startup import load_tensorflow

FIGURES = ("precision", "recall", "f1", "auc")


def save_like_nnlm(words: list[str], table: np.ndarray, folder: Path, buckets: int = 1024) -> None:
    """A reusable SavedModel: a text's rows summed, over the square root of their count."""
    import tensorflow as tf

    model = tf.Module()
    rows = tf.lookup.KeyValueTensorInitializer(words, tf.range(len(words), dtype=tf.int64))
    model.vocabulary = tf.lookup.StaticVocabularyTable(rows, buckets)
    model.table = tf.Variable(np.pad(table, [(0, buckets), (0, 0)]), name="embeddings")

    def embed(texts: tf.Tensor) -> tf.Tensor:
        found = tf.strings.split(tf.strings.regex_replace(tf.strings.lower(texts), r"\pP", " "))
        ids = model.vocabulary.lookup(found.to_sparse())
        return tf.nn.safe_embedding_lookup_sparse(model.table, ids, combiner="sqrtn")

    model.__call__ = tf.function(embed, [tf.TensorSpec([None], tf.string)], autograph=False)
    tf.saved_model.save(model, str(folder))


def everything(split: Any) -> Examples:
    assert isinstance(split, Split)
    return split.take(np.arange(len(split)))


def baseline(data: Data, **features: Any) -> dict[str, dict[str, float]]:
    """The figures, by scikit-learn, of the C and the threshold with the best validation F1."""
    from sklearn import metrics
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    train = everything(data.dataset.train)
    held = {name: everything(split) for name, split in data.held_out().items()}
    vectorizer = TfidfVectorizer(sublinear_tf=True, **features)
    matrix = vectorizer.fit_transform(train.inputs)
    matrices = {name: vectorizer.transform(examples.inputs) for name, examples in held.items()}

    def trial(c: float) -> dict[str, dict[str, float]]:
        from trainer.models.text.scores import best_threshold

        model = LogisticRegression(C=c, solver="liblinear", random_state=0).fit(
            matrix, train.labels
        )
        scores = {name: model.decision_function(rows) for name, rows in matrices.items()}
        cut = best_threshold(scores["validation"], np.equal(held["validation"].labels, 1))
        found = {}
        for name, (_, labels) in held.items():
            three = metrics.precision_recall_fscore_support(
                labels, scores[name] >= cut, average="binary"
            )[:3]
            area = metrics.roc_auc_score(labels, scores[name])
            found[name] = dict(zip(FIGURES, (*three, area), strict=True))
        return found

    return max(map(trial, (1, 10, 100, 1000)), key=lambda found: found["validation"]["f1"])


def set_ups(vectors: str | None, encoder: str | None, scratch: Path) -> Iterator[tuple[str, Any]]:
    yield "Learned, hashed", {}
    if vectors:
        from trainer.models.text import vector_files

        read = vector_files.read(Path(vectors))
        save_like_nnlm(read.words, np.asarray(read.table), scratch)
        for name, embeddings in (("Word vectors", vectors), ("SavedModel", str(scratch))):
            yield f"{name}, frozen", {"embeddings": embeddings}
            yield f"{name}, fine-tuned", {"embeddings": embeddings, "model_args": "fine_tune=true"}
    if encoder:
        yield "Hugging Face, frozen", {"embeddings": encoder}


def trained(config: Config) -> dict[str, dict[str, float]]:
    from trainer.assembly.experiment import open_experiment

    with contextlib.redirect_stdout(io.StringIO()), open_experiment(config) as experiment:
        experiment.advance(experiment.schedule.steps)
        return experiment.evaluate()


def show(name: str, runs: list[dict[str, dict[str, float]]]) -> float:
    """Prints a row of means over the runs, and returns the validation F1."""
    validation = float(np.mean([run["validation"]["f1"] for run in runs]))
    means = [f"{np.mean([run['test'][figure] for run in runs]):.3f}" for figure in FIGURES]
    each = [run["test"]["f1"] for run in runs]
    spread = f"{min(each):.3f}-{max(each):.3f}" if len(runs) > 1 else ""
    print(f"| {name} | {validation:.3f} | {' | '.join(means)} | {spread} |", flush=True)
    return validation


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="a file of texts with two classes")
    parser.add_argument("--vectors", help="a GloVe or word2vec file")
    parser.add_argument("--encoder", help="hf:NAME")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args(argv)
    config, data = open_data(Config(model="text_classifier", dataset=arguments.dataset))
    if data.spec.num_classes != 2:
        parser.error("the comparison is for two classes")
    load_tensorflow()

    seen, test = set(everything(data.dataset.train).inputs), everything(data.dataset.test)
    print(
        f"{data.examples:,} train, {len(data.held_out()['validation']):,} validation and "
        f"{len(test.inputs):,} test texts. Of the last, {np.count_nonzero(test.labels):,} are "
        f"positive and {sum(text in seen for text in test.inputs):,} also occur in training.\n"
    )
    print("| Set-up | Validation F1 | Test precision | Recall | F1 | AUC | F1 over seeds |")
    print("|---|---|---|---|---|---|---|")
    show("TF-IDF of words and pairs", [baseline(data, ngram_range=(1, 2))])
    show("TF-IDF of 2 to 5 letters", [baseline(data, analyzer="char_wb", ngram_range=(2, 5))])
    validation = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, flags in set_ups(arguments.vectors, arguments.encoder, Path(scratch)):
            runs = [trained(config.replace(seed=seed, **flags)) for seed in range(arguments.seeds)]
            validation[name] = show(name, runs)
    print(f"\nThe best embedding by validation F1: {max(validation, key=validation.__getitem__)}")


if __name__ == "__main__":
    main(sys.argv[1:])
