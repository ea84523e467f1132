"""What a traced forward pass adds to the step: its gradients, and the new state."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tensorflow as tf

from trainer.base import internals
from trainer.base.errors import UsageError
from trainer.base.gradients import Gradient, dense
from trainer.engine.model import recomputation
from trainer.engine.model.network import Network

_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


class Pass:
    """The parts of a micro-batch that need its graph. One that runs op by op has its own."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def recording(
        self, weights: Mapping[str, Any], scope: Any
    ) -> contextlib.AbstractContextManager[None]:
        """Surrounds the forward pass."""
        return contextlib.nullcontext()

    def scaled(self, loss: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        return loss * factor

    def foreign(self, tables: Collection[str]) -> frozenset[str]:
        return _foreign(self.network, tables)

    def gradients(self, loss: tf.Tensor, sources: Mapping[str, Any], in_place: bool) -> list[Any]:
        return of_graph(self.network, loss, list(sources.values()), in_place)


def of_graph(
    network: Network, loss: tf.Tensor, sources: list[Any], in_place: bool = False, **options: Any
) -> list[Any]:
    """`tf.gradients`, with recomputation. `in_place` says that some sources are variables."""
    with recomputation.backward_pass(network.warn):
        if network.layer_pins or in_place:
            return internals.gradients_beside_their_ops(loss, sources, name="backward", **options)
        return tf.compat.v1.gradients(loss, sources, name="backward", **options)  # it ties no ops


def differentiable(network: Network) -> list[str]:
    """The trainable weights, and those beside the model that are not frozen."""
    beside = (path for path in network.beside_model if network.variables[path].trainable)
    return [*network.trainable, *beside]


def gradients_of(
    way: Pass,
    loss: tf.Tensor,
    sources: Mapping[str, Any],
    in_place: Collection[str],
    lazy: Collection[str],
) -> dict[str, Gradient]:
    """Of the trainable weights that a gradient reaches."""
    network = way.network
    wanted = {
        path: internals.storage_of(network.variables[path]) if path in in_place else sources[path]
        for path in differentiable(network)
    }
    found = way.gradients(loss, wanted, bool(in_place))
    reached = {path: each for path, each in zip(wanted, found, strict=True) if each is not None}
    if outside := [path for path in network.beside_model if path in reached]:
        raise UsageError(
            f"The loss depends on {outside[0]}, which is trainable, and only the task's `model` is "
            "trained. Make its layer a part of that model, or freeze it with `trainable = False`."
        )
    if not reached:
        raise UsageError(
            "No gradient reaches any trainable weight. Compute the loss from the model's outputs, "
            "with ops that have a gradient, which argmax, rounding and casts to integers lack."
        )
    gradients = {}
    for path, gradient in reached.items():
        if isinstance(gradient, tf.IndexedSlices):
            with tf.name_scope("backward"), tf.device(gradient.device):
                gradient = tf.IndexedSlices(gradient.values, tf.cast(gradient.indices, "int64"))
                if path not in in_place and path not in lazy:
                    gradient = dense(gradient, network.variables[path].shape)
        else:
            gradient.set_shape(network.variables[path].shape)
        gradients[path] = gradient
    return gradients


def new_state(network: Network, path: str, value: tf.Tensor) -> tf.Tensor:
    """What the forward pass has assigned to a weight, as the micro-batches' sum will give it."""
    if not value.dtype.is_floating and not value.dtype.is_integer:
        raise UsageError(
            f"The forward pass assigns to {path}, which is {value.dtype.name} and cannot be "
            "summed. Keep it as a number."
        )
    value = tf.convert_to_tensor(value)
    value.set_shape(network.variables[path].shape)
    return value


def refuse_untracked(network: Network, read: Iterable[tf.Variable]) -> None:
    ours = {id(internals.storage_of(variable)) for variable in network.variables.values()}
    for variable in read:
        if id(variable) not in ours and variable.trainable:
            raise UsageError(
                f"The model reads the tf.Variable {variable.name!r}, which is not among its "
                "weights, so it would not be trained or saved. Make it with `add_weight`, in a "
                "layer of the task's model. Keep a frozen model as an attribute of the task, from "
                "its `__init__` on."
            )


def _foreign(network: Network, tables: Collection[str]) -> frozenset[str]:
    """The model's variables that were read around the scope. It refuses untracked ones."""
    ours = {id(internals.storage_of(v)): path for path, v in network.variables.items()}
    graph = tf.compat.v1.get_default_graph()
    read = internals.variables_read(graph)
    handles = {id(outer): inner for outer, inner in graph.captures}
    refuse_untracked(network, read)
    for variable in read:
        handle = None if id(variable) in ours else handles.get(id(variable.handle))
        if handle is not None and any(op.type.startswith(_WRITES) for op in handle.consumers()):
            raise UsageError(
                f"The forward pass assigns to the tf.Variable {variable.name!r}, which is not "
                "among the model's weights, so towers would write it in any order. Make it with "
                "`add_weight(trainable=False)`."
            )
    return frozenset(ours[id(v)] for v in read if id(v) in ours).difference(tables)
