"""A task's named outputs, which `predict` and both kinds of export share.

Only Keras ops are used, so the same code serves tensors and the symbols of a .keras model.
"""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from trainer.base.errors import UsageError
from trainer.data import DataSpec
from trainer.engine import compiled
from trainer.engine.objective import Objective, Source
from trainer.engine.task_checks import overrides
from trainer.serving.names import CLASS_ID, CLASS_NAME, LOGITS, OUTPUTS, PROBABILITIES
from trainer.task import Task


def of_raw(task: Task, spec: DataSpec, raw: Any) -> dict[str, Any]:
    """All that lies between a file's examples and the outputs."""
    return of_stored(task, spec, _as_stored(task.encode(_as_stored(raw))))


def of_stored(task: Task, spec: DataSpec, stored: Any) -> dict[str, Any]:
    given = task.predict(task.prepare(stored))
    outputs = _by_name(given, _name_of_output(task, spec))
    if not spec.num_classes:
        return outputs
    if _name_of_output(task, spec) == PROBABILITIES and _is_one_column(outputs.get(PROBABILITIES)):
        chance = outputs[PROBABILITIES]  # of class 1
        outputs[PROBABILITIES] = keras.ops.concatenate([1 - chance, chance], 1)
    logits = outputs.get(LOGITS)
    if PROBABILITIES not in outputs and logits is not None and len(logits.shape) == 2:
        if logits.shape[1] == 1:  # the logit of class 1 against class 0
            logits = keras.ops.concatenate([keras.ops.zeros_like(logits), logits], 1)
        del outputs[LOGITS]
        outputs = {PROBABILITIES: keras.ops.softmax(logits)} | outputs
    scores = outputs.get(OUTPUTS) if _is_plain(task) else None  # as of a hinge loss
    chances = outputs.get(PROBABILITIES, scores)
    if CLASS_ID not in outputs and chances is not None and _has_all_classes(chances, spec):
        outputs = {CLASS_ID: keras.ops.cast(keras.ops.argmax(chances, 1), "int64")} | outputs
    return outputs


def with_class_name(outputs: dict[str, tf.Tensor], spec: DataSpec) -> dict[str, tf.Tensor]:
    if CLASS_ID not in outputs or CLASS_NAME in outputs or not spec.class_names:
        return outputs
    # A model may have more logits than the data has classes. Those go by their numbers.
    ids, last = outputs[CLASS_ID], len(spec.class_names) - 1
    names = tf.gather(tf.constant(spec.class_names), tf.minimum(ids, last))
    return {CLASS_NAME: tf.where(ids <= last, names, tf.strings.as_string(ids))} | outputs


def _is_plain(task: Task) -> bool:
    return not any(overrides(task, method) for method in ("forward", "loss", "phases", "predict"))


def _name_of_output(task: Task, spec: DataSpec) -> str:
    """Only the loss tells what the model's output is."""
    if not _is_plain(task):
        return OUTPUTS
    if Objective(task, spec).source is Source.DEFAULT:
        return LOGITS
    kind = compiled.output_kind(task.model)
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
