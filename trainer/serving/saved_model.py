"""Exports a SavedModel that takes raw inputs, in batches of any size."""

import re
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from trainer.assembly.trained import Trained
from trainer.base import files, graph_nodes
from trainer.base.errors import UsageError, cause
from trainer.data import DataSpec
from trainer.serving import outputs
from trainer.serving.names import INPUTS
from trainer.serving.probes import Probes, for_each_input
from trainer.serving.table_inputs import TableInputs

_ROW_BY_ROW = (
    "An example's outputs must not depend on chance or on the rest of its batch: change the "
    "task's `predict`."
)


def write(
    trained: Trained, probes: Probes, path: Path, table: TableInputs | None = None
) -> tuple[Any, Any]:
    """Writes, loads and checks the export. Returns its signature's inputs and outputs."""
    task, spec = trained.network.task, trained.spec
    raw = table.spec if table else spec
    keys, source = _signature_keys(raw), outputs.loss_source(trained)

    def serve(inputs: Any) -> dict[str, tf.Tensor]:
        inputs = table(inputs) if table else inputs
        return outputs.with_class_name(outputs.of_raw(task, spec, source, inputs), spec)

    like = for_each_input(
        raw, lambda name, shape, dtype: tf.TensorSpec((None, *shape), dtype, keys[name])
    )
    root = tf.Module()
    root.__call__ = tf.function(serve, [like], autograph=False)
    try:
        traced = root.__call__.get_concrete_function()
    except Exception as error:
        raise UsageError(
            f"The task does not trace for a batch of unknown size ({cause(error)}). In `encode`, "
            "`prepare`, `predict` and the model, use TensorFlow or Keras ops, and tf.shape(x)[0] "
            "in place of x.shape[0]."
        ) from error
    _refuse_python(traced.graph)
    root.weights, root.resources = list(traced.variables), list(_resources(task, table))
    try:
        tf.saved_model.save(root, str(path), signatures=traced)
    except AssertionError as error:
        raise UsageError(
            "The task uses a lookup table or a SavedModel that the export cannot find "
            f"({cause(error)}). Keep it as an attribute of the task or of one of its layers."
        ) from error
    except tf.errors.OpError as error:
        raise files.cannot_write(path.parent.parent, cause(error)) from None

    loaded = tf.saved_model.load(str(path))
    signature = loaded.signatures["serving_default"]

    def call(inputs: Any) -> Mapping[str, tf.Tensor]:
        named = inputs if isinstance(inputs, dict) else {None: inputs}
        return signature(**{keys[name]: tensor for name, tensor in named.items()})

    probes.check(call, _ROW_BY_ROW)
    return signature.structured_input_signature[1], signature.structured_outputs


def _signature_keys(spec: DataSpec) -> dict[str | None, str]:
    """A signature's inputs are keywords, and nodes of a graph, which limits their names."""
    if not isinstance(spec.input_shape, dict):
        return {None: INPUTS}
    keys: dict[str | None, str] = {}
    for name in sorted(spec.input_shape):
        key = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
        key = key if key[:1].isalpha() else f"input_{key}".rstrip("_")
        while key in keys.values():
            key += "_2"
        keys[name] = key
    return keys


def _refuse_python(graph: tf.Graph) -> None:
    """Such an op would pass the check here, and fail in every other process."""
    if any("PyFunc" in node.op for node in graph_nodes.of(graph)):
        raise UsageError(
            "The task calls Python through tf.py_function or tf.numpy_function, which a "
            "SavedModel cannot hold. Use TensorFlow ops there."
        )


def _resources(*owners: Any) -> Iterator[Any]:
    """The tables, files and loaded SavedModels among the owners' attributes, at any depth.

    Keras's layers are searched and not kept: saving one would trace it again, on its own terms.
    """
    kept = (tf.saved_model.experimental.TrackableResource, tf.saved_model.Asset)
    closed = (type, types.ModuleType, tf.Tensor, tf.Variable, tf.Graph, keras.KerasTensor)
    pending: list[Any] = [*owners]
    seen: dict[int, Any] = {}  # holding each object keeps its id from being used again
    while pending:
        item = pending.pop()
        if isinstance(item, str | bytes | int | float) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif not isinstance(item, (*closed, tf.types.experimental.Callable)):
            attributes = getattr(item, "__dict__", {})
            if isinstance(item, kept) or "graph_debug_info" in attributes:
                yield item
            else:
                pending += attributes.values()
