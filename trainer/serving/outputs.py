"""A task's named outputs, which `predict` and both kinds of export share.

Only Keras ops are used, so the same code serves tensors and the symbols of a .keras model.
"""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer import structures
from trainer.assembly.trained import Trained, blank_examples
from trainer.base import keras_internals
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.data import DataSpec
from trainer.engine.loss import compile_settings, keras_labels, preprocessing
from trainer.engine.loss.objective import Objective, Source
from trainer.engine.loss.task_checks import overrides
from trainer.randomness import LayerDraws
from trainer.serving.names import CLASS_ID, CLASS_NAME, LOGITS, OUTPUTS, PROBABILITIES
from trainer.task import Task


def loss_source(trained: Trained) -> Source:
    """Only the loss tells what a model's outputs are, and only a call tells whether it adds one."""
    task, added = trained.network.task, []
    objective = Objective(task, trained.spec)
    if not _is_plain(task) or objective.source_if(True) is objective.source:
        return objective.source

    def noted(layer: keras.Layer, term: tf.Tensor) -> tf.Tensor:
        added.append(layer)
        return term

    draws = LayerDraws(lambda: tf.constant(0, tf.int64))
    with tf.device(HOST), trained.network.tracing({}, draws):
        blank = trained.storer(blank_examples(trained.spec)).map(tf.constant).inputs
        with keras_internals.added_losses_mapped(noted):
            task.model(task.prepare(structures.nested(blank)), training=True)
    return objective.source_if(bool(added))


def of_raw(task: Task, spec: DataSpec, source: Source, raw: Any) -> dict[str, Any]:
    """All that lies between a file's examples and the outputs."""
    stored = _as_stored(raw)
    if task._preprocess_texts and not preprocessing.is_in_step(task, spec):
        stored = _as_stored(task._preprocess_texts(structures.nested(stored))[0])
    if overrides(task, "encode"):
        stored = _as_stored(structures.by_position(task.encode(structures.nested(stored))))
    return of_stored(task, spec, source, stored)


def of_stored(task: Task, spec: DataSpec, source: Source, stored: Any) -> dict[str, Any]:
    name, inputs = _name_of_output(task, source), task.prepare(structures.nested(stored))
    inputs = preprocessing.applied(task, spec, inputs)[0]
    given = task.model.predict_step((inputs,)) if _has_own_step(task) else task.predict(inputs)
    outputs = _by_name(given, name)
    if not spec.num_classes:
        return outputs
    by_keras = source is Source.KERAS and _is_plain(task)
    if name == PROBABILITIES and _is_one_column(outputs.get(PROBABILITIES)):
        chance = outputs[PROBABILITIES]  # of class 1
        outputs[PROBABILITIES] = keras.ops.concatenate([1 - chance, chance], 1)
    logits = outputs.get(LOGITS)
    if PROBABILITIES not in outputs and logits is not None and len(logits.shape) == 2:
        del outputs[LOGITS]
        outputs = {PROBABILITIES: _chances(logits, task.model if by_keras else None)} | outputs
    scores = outputs.get(OUTPUTS) if by_keras else None  # as of a hinge loss
    if scores is not None and keras_internals.compiled_loss(task.model) is None:
        scores = scores if scores.shape[-1] == spec.num_classes else None  # not an autoencoder's
    chances = outputs.get(PROBABILITIES, scores)
    if CLASS_ID in outputs or chances is None or not _has_all_classes(chances, spec):
        return outputs
    if by_keras and (columns := keras_labels.columns_of_classes(spec, chances.shape[1])):
        chances = keras.ops.stack([chances[:, column] for column in columns], 1)
        outputs |= {PROBABILITIES: chances} if PROBABILITIES in outputs else {}
    return {CLASS_ID: keras.ops.cast(keras.ops.argmax(chances, 1), "int64")} | outputs


def with_class_name(outputs: dict[str, tf.Tensor], spec: DataSpec) -> dict[str, tf.Tensor]:
    """Of several label columns, each one's outputs start with its name."""
    columns = {f"{column}_": classes for column, classes in (spec.label_classes or {}).items()}
    named = {}
    for prefix, classes in (columns | {"": spec.class_names}).items():
        if prefix + CLASS_ID in outputs and prefix + CLASS_NAME not in outputs and classes:
            # A model may have more logits than the data has classes. Those go by their numbers.
            ids, last = outputs[prefix + CLASS_ID], len(classes) - 1
            names = tf.gather(tf.constant(classes), tf.minimum(ids, last))
            named[prefix + CLASS_NAME] = tf.where(ids <= last, names, tf.strings.as_string(ids))
    return named | outputs


def _chances(logits: Any, compiled_model: keras.Layer | None) -> Any:
    if logits.shape[1] == 1:  # the logit of class 1 against class 0
        return keras.ops.softmax(keras.ops.concatenate([keras.ops.zeros_like(logits), logits], 1))
    each_alone = keras_labels.takes_of(compiled_model, logits.shape[1]) == "chances"
    return keras.ops.sigmoid(logits) if each_alone else keras.ops.softmax(logits)


def _has_own_step(task: Task) -> bool:
    return compile_settings.overrides(task.model, "predict_step") and not overrides(task, "predict")


def _is_plain(task: Task) -> bool:
    changed = any(overrides(task, method) for method in ("forward", "loss", "phases", "predict"))
    return not changed and not _has_own_step(task)


def _name_of_output(task: Task, source: Source) -> str:
    if not _is_plain(task):
        return OUTPUTS
    if source is Source.DEFAULT:
        return LOGITS
    kind = compile_settings.output_kind(task.model)
    return {"logits": LOGITS, "probabilities": PROBABILITIES, None: OUTPUTS}[kind]


def _is_one_column(tensor: Any) -> bool:
    return tensor is not None and tuple(tensor.shape[1:]) == (1,)


def _has_all_classes(chances: Any, spec: DataSpec) -> bool:
    return len(chances.shape) == 2 and chances.shape[1] >= spec.num_classes


def _by_name(given: Any, default: str) -> dict[str, Any]:
    given = given._asdict() if hasattr(given, "_asdict") else given
    if isinstance(given, list | tuple):
        given = {f"{OUTPUTS}{number}": value for number, value in enumerate(given, 1)}
    named = dict(given) if isinstance(given, Mapping) else {default: given}
    is_dense = [isinstance(value, tf.Tensor | keras.KerasTensor) for value in named.values()]
    if not named or not all(is_dense):
        raise UsageError(
            "The task's `predict` must return a tensor or a flat dict of tensors, with a row an "
            f"example. It gave {', '.join(type(v).__name__ for v in named.values()) or 'nothing'}."
        )
    halves = dict.fromkeys(("float16", "bfloat16"), keras.config.floatx())
    return {str(name): _cast(value, halves) for name, value in named.items()}


def _as_stored(inputs: Any) -> Any:
    """The changes of type that training makes when it stores examples."""
    changes = dict.fromkeys(("float32", "float64"), keras.config.floatx()) | {"int32": "int64"}
    return tf.nest.map_structure(lambda tensor: _cast(tensor, changes), inputs)


def _cast(tensor: Any, changes: Mapping[str, str]) -> Any:
    dtype = tf.as_dtype(tensor.dtype).name
    return keras.ops.cast(tensor, changes[dtype]) if changes.get(dtype, dtype) != dtype else tensor
