"""The preprocessor of a KerasHub task, which `fit` applies to the data and a call does not.

It runs on texts as they are stored, and on anything else in the step.
"""

from typing import Any

import keras
import tensorflow as tf

from trainer.base import graph_nodes, keras_hub_internals
from trainer.base.errors import UsageError
from trainer.data import DataSpec
from trainer.engine.loss.task_checks import overrides
from trainer.task import Task

_SEE_RAW_INPUTS = ("encode", "prepare", "forward", "phases")


def adopt(task: Task) -> None:
    """A task whose own hooks take the raw inputs calls the preprocessor itself."""
    model = task.model
    if not keras_hub_internals.fit_only_preprocesses(model):
        return
    if getattr(model, "preprocessor", model) is None or any(
        overrides(task, n) for n in _SEE_RAW_INPUTS
    ):
        return
    traced = tf.function(model.preprocess_samples, reduce_retracing=True)

    def of_texts(*given: Any) -> tuple[Any, Any, Any]:
        nodes = graph_nodes.of(traced.get_concrete_function(*given).graph)
        if any("Random" in node.op for node in nodes):
            raise UsageError(
                "The model's preprocessor draws random numbers, and texts are stored once. Set "
                "`preprocessor = None` and `map` it over a tf.data pipeline, or use trainer.fit."
            )
        return keras.utils.unpack_x_y_sample_weight(traced(*given))

    task._preprocess_texts = of_texts


def is_in_step(task: Task, spec: DataSpec) -> bool:
    return task._preprocess_texts is not None and "string" not in tf.nest.flatten(spec.input_dtype)


def applied(task: Task, spec: DataSpec, *given: Any) -> tuple[Any, Any, Any]:
    """The inputs, labels and weights of a step, from those that were stored and prepared."""
    if is_in_step(task, spec):
        given = keras.utils.unpack_x_y_sample_weight(task.model.preprocess_samples(*given))
    inputs, labels, weights = (*given, None, None)[:3]
    return inputs, labels, weights
