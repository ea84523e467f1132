"""What a traced forward pass adds to the step: its gradients, and its share of the new state."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from trainer.base import internals
from trainer.base.errors import UsageError
from trainer.base.gradients import Gradient, dense
from trainer.engine.network import Network


def gradients_of(
    network: Network,
    loss: tf.Tensor,
    sources: Mapping[str, Any],
    in_place: Collection[str],
    lazy: Collection[str],
) -> dict[str, Gradient]:
    wanted = [
        network.variables[path].value if path in in_place else sources[path]
        for path in network.trainable
    ]
    if network.layer_pins or in_place:
        found = internals.gradients_beside_their_ops(loss, wanted, "backward")
    else:
        found = tf.compat.v1.gradients(loss, wanted, name="backward")  # which ties no ops
    if missing := [path for path, g in zip(network.trainable, found, strict=True) if g is None]:
        raise UsageError(
            f"No gradient reaches {', '.join(missing)}: the loss does not depend on it. "
            "Use it in the forward pass, or make it non-trainable."
        )
    gradients = {}
    for path, gradient in zip(network.trainable, found, strict=True):
        if isinstance(gradient, tf.IndexedSlices):
            with tf.name_scope("backward"), tf.device(gradient.device):
                gradient = tf.IndexedSlices(gradient.values, tf.cast(gradient.indices, "int64"))
                if path not in in_place and path not in lazy:
                    gradient = dense(gradient, network.variables[path].shape)
        else:
            gradient.set_shape(network.variables[path].shape)
        gradients[path] = gradient
    return gradients


def share_of(
    network: Network, path: str, value: tf.Tensor, share: float, number: tf.Tensor
) -> tf.Tensor:
    """Summed over micro-batches, floats are averaged by rows, and counters are the first's."""
    if path in network.trainable:
        raise UsageError(
            f"The forward pass assigns to {path}, which is trainable. "
            "Make it non-trainable, or use a constraint."
        )
    if not value.dtype.is_floating and not value.dtype.is_integer:
        raise UsageError(
            f"The forward pass assigns to {path}, which is {value.dtype.name} and cannot be "
            "averaged. Keep it as a number."
        )
    with tf.device(value.device):
        return value * (share if value.dtype.is_floating else tf.cast(number == 0, value.dtype))


def foreign(network: Network, tables: Collection[str]) -> frozenset[str]:
    """The model's variables that were read around the scope. It refuses untracked ones."""
    ours = {id(variable.value): path for path, variable in network.variables.items()}
    read = internals.variables_read(tf.compat.v1.get_default_graph())
    for variable in read:
        if id(variable) not in ours and variable.trainable:
            raise UsageError(
                f"The model reads the tf.Variable {variable.name!r}, which Keras does not "
                "track, so it would not be trained or saved. "
                "Make it with `add_weight`, in a layer of the task's model."
            )
    return frozenset(ours[id(v)] for v in read if id(v) in ours).difference(tables)
