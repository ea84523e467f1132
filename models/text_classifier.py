"""A dense head on a text's embedding, for data like Quora's Insincere Questions (docs/text.md)."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer import DataSpec, Task, UsageError
from trainer.base import wildcards

from .text import options, sources
from .text.classifier import Head
from .text.hashed import HashedWords
from .text.saved_models import FrozenSavedModel, TunedSavedModel
from .text.sentence_encoder import SentenceEncoder
from .text.word_vectors import FrozenVectors, TunedVectors

RECIPE = {
    "batch_size": 64,
    "epochs": 4,
    "optimizer": "lazy_adam",
    "learning_rate": 0.01,
    "lr_schedule": "linear",
    "validation_split": 0.15,
    "test_split": 0.15,
}

# The task for each kind of --embeddings, frozen and fine-tuned.
_TASKS: dict[tuple[str, bool], Any] = {
    (sources.VECTORS, False): FrozenVectors,
    (sources.VECTORS, True): TunedVectors,
    (sources.SAVED_MODEL, False): FrozenSavedModel,
    (sources.SAVED_MODEL, True): TunedSavedModel,
    (sources.SENTENCE_ENCODER, False): SentenceEncoder,
}


def build(
    spec: DataSpec,
    embeddings: str | None = None,
    fine_tune: bool = False,
    hidden: int | Sequence[int] = 64,
    dropout: float = 0.2,
    positive: str | int | None = None,
    max_words: int | None = None,
    buckets: int | None = None,
    dim: int | None = None,
    ngrams: int | None = None,
    max_vectors: int | None = None,
    member: str | None = None,
    embedding_rate: float | None = None,
    encoding: str | None = None,
    recorded_args: Mapping[str, Any] | None = None,
) -> Task:
    """Each option after `positive` is for some kinds of embedding, which have its default.

    `recorded_args` are what a run found in its word vectors at its first start, and then keeps.
    """
    _check_data(spec)
    head = Head(
        spec.class_names or tuple(map(str, range(spec.num_classes or 0))),
        options.widths(hidden),
        options.fraction("dropout", dropout),
        positive,
    )
    given = options.checked(
        max_words=max_words,
        buckets=buckets,
        dim=dim,
        ngrams=ngrams,
        max_vectors=max_vectors,
        member=member,
        embedding_rate=embedding_rate,
        encoding=encoding,
    )
    recorded_args = recorded_args or {}
    if not isinstance(recorded_args, Mapping) or recorded_args.keys() - {"encoding"}:
        raise UsageError("--model_args: recorded_args is set by a stored run. Drop it.")
    if not isinstance(fine_tune, bool):
        raise UsageError(f"--model_args: fine_tune={fine_tune} must be true or false.")
    if not embeddings:
        if fine_tune:
            raise UsageError(
                "--model_args: fine_tune=true needs --embeddings. Learned ones are always trained."
            )
        return _make(HashedWords, "learned embeddings", given, head)
    kind, place = sources.find(embeddings)
    if (kind, fine_tune) not in _TASKS:
        raise UsageError(
            f"--model_args: {kind} cannot be fine-tuned. Drop fine_tune, or use word vectors or a "
            "SavedModel."
        )
    if kind == sources.SAVED_MODEL:
        place = wildcards.for_tensorflow(Path(place))
    if kind == sources.VECTORS:
        given = {**recorded_args, **given}
    what = f"{kind} with fine_tune={str(fine_tune).lower()}"
    return _make(_TASKS[kind, fine_tune], what, given, head, place)


def _make(task: Any, what: str, given: dict[str, Any], *arguments: Any) -> Task:
    takes = list(inspect.signature(task).parameters)[len(arguments) :]
    if unused := [name for name in given if name not in takes]:
        own = f" The options of this kind are {', '.join(takes)}." if takes else ""
        raise UsageError(f"--model_args: {unused[0]} would have no effect on {what}. Drop it.{own}")
    return task(*arguments, **given)


def _check_data(spec: DataSpec) -> None:
    if isinstance(spec.input_dtype, dict):
        raise UsageError(
            f"text_classifier reads one text, and this data has {', '.join(spec.input_dtype)}. "
            "Choose the text with --input_columns."
        )
    if spec.input_dtype != "string" or spec.input_shape != ():
        raise UsageError(
            "text_classifier needs a file of texts and labels, and has no data set of its own. "
            f"These inputs are {spec.input_dtype} of shape {spec.input_shape}. "
            "Name a CSV or TSV file, as in --dataset=train.csv."
        )
    if (spec.num_classes or 0) < 2 or spec.label_shape != ():
        raise UsageError(
            "text_classifier needs one label a text, from two or more classes. Name the column "
            "with --label_column; for numbers that stand for classes, add "
            "--dataset_args=labels=classes."
        )
