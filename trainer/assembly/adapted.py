"""State that is set from the data and is no weight, such as a vocabulary, as arrays to save.

A key is `HOLDER/ATTRIBUTE/KIND`, where the holder is a layer's path, or the task.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base import console, internals
from trainer.base.errors import UsageError
from trainer.engine.loss.task_checks import overrides
from trainer.engine.model.network import Network

Adapted = dict[str, np.ndarray]
_TASK = "task."
_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
_OF_FIT = re.compile(
    r"compiled?(_\w+)?|history|loss|optimizer|steps_per_execution|stop_\w+ing|\w+_function"
)
_LARGEST_TASK_BYTES = 16 << 20  # what is larger is a copy of the data, and no setting


@contextlib.contextmanager
def stand_ins(layer: keras.Layer) -> Iterator[None]:
    """Inside, layers that are still to be adapted can be called, so that a model can be built."""
    with contextlib.ExitStack() as stack:

        def lend(name: str, value: Any) -> None:
            stack.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        if isinstance(layer, _LOOKUPS) and not layer.invert and not layer.lookup_table.size():
            keys = tf.zeros([1], layer.lookup_table.key_dtype)
            entries = tf.lookup.KeyValueTensorInitializer(keys, tf.zeros([1], tf.int64))
            lend("lookup_table", tf.lookup.StaticHashTable(entries, 0))
        if isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is None:
            lend("bin_boundaries", [float(edge) for edge in range(layer.num_bins - 1)])
        for inner in internals.sublayers(layer):
            stack.enter_context(stand_ins(inner))
        yield


@contextlib.contextmanager
def recording(network: Network) -> Iterator[Adapted]:
    """Afterwards, it has what was set inside, and each vocabulary that no constructor was given."""
    before = {name: value for name, _, _, value in _attributes(network)}
    encoded = {name: _encoded(value) for name, value in before.items()}
    tables = {path: layer.lookup_table for path, layer in _lookups(network)}
    found: Adapted = {}
    yield found
    for name, holder, attribute, value in _attributes(network):
        old, new = encoded.get(name), _encoded(value)
        if new is None:
            if value is not before.get(name) and holder is not network.task:
                raise UsageError(
                    f"`initialize` sets `{attribute}` of the layer {holder.name} to a "
                    f"{type(value).__name__}, which no checkpoint can hold, so eval, predict and "
                    "export would lack it. Use a weight, an array or a Keras lookup layer."
                )
            continue
        kind, array = new
        is_same = old and old[0] == kind and np.array_equal(old[1], array, equal_nan=True)
        if not is_same and (holder is not network.task or array.nbytes <= _LARGEST_TASK_BYTES):
            found[f"{name}/{kind}"] = array
    for path, layer in _lookups(network):
        is_given = layer.input_vocabulary is not None and layer.lookup_table is tables[path]
        if not is_given and layer.lookup_table.size():
            found[f"{path}/vocabulary/tokens"] = _as_json(_tokens(layer))
            if layer.output_mode == "tf_idf":
                found[f"{path}/vocabulary/idf"] = layer.idf_weights.numpy()


def of_layers(network: Network, saved: Mapping[str, np.ndarray]) -> Adapted:
    """The part that is for this network's layers."""
    return {key: value for key, value in saved.items() if holder_of(key) in network.layers}


def holder_of(key: str) -> str:
    return key.rsplit("/", 2)[0]


def restore(network: Network, saved: Mapping[str, np.ndarray]) -> None:
    holders: dict[str, Any] = {_TASK: network.task, **network.layers}
    lookups = dict(_lookups(network))
    for key, array in saved.items():
        path, attribute, kind = key.rsplit("/", 2)
        holder = (lookups if kind == "tokens" else holders).get(path)
        if holder is None:
            raise UsageError(
                f"The model no longer fits the checkpoint, which has the `{attribute}` of a layer "
                f"{path}. Use the model's file as it was in training."
            )
        if kind == "tokens":
            _set_vocabulary(holder, _from_json(array), saved.get(f"{path}/vocabulary/idf"))
        elif kind == "variable" and isinstance(getattr(holder, attribute, None), tf.Variable):
            getattr(holder, attribute).assign(array)
        elif kind != "idf":
            setattr(holder, attribute, _DECODERS[kind](array))


def warn_of_empty_vocabularies(network: Network) -> None:
    for path, layer in _lookups(network):
        if not layer.lookup_table.size():
            console.warn(
                f"The layer {path} has no vocabulary, and the checkpoint holds none. If "
                "`initialize` adapts it, resume the run for one more step, which saves it."
            )


def _lookups(network: Network) -> list[tuple[str, Any]]:
    """The one inside a TextVectorization has an automatic name, so it goes by its owner's path."""
    found: dict[int, tuple[str, Any]] = {}
    for path, layer in network.layers.items():  # outer layers first
        is_owner = isinstance(layer, keras.layers.TextVectorization)
        for each in internals.sublayers(layer) if is_owner else [layer]:
            if isinstance(each, _LOOKUPS):
                found.setdefault(id(each), (path, each))
    return list(found.values())


def _attributes(network: Network) -> Iterator[tuple[str, Any, str, Any]]:
    """Keras's own private attributes are left out, and so is what follows from weights."""
    holders = (_TASK, network.task), *network.layers.items()
    for path, holder in holders if overrides(network.task, "initialize") else ():
        if isinstance(holder, (*_LOOKUPS, keras.layers.Normalization)):
            continue
        is_stock = type(holder).__module__.startswith("keras.")
        for name, value in vars(holder).items():
            is_private = name.startswith("_") and (is_stock or internals.is_keras_own(name))
            is_of_fit = isinstance(holder, keras.Model) and _OF_FIT.fullmatch(name)
            is_weight_or_code = isinstance(value, keras.Variable) or callable(value)
            if not (is_private or is_of_fit or is_weight_or_code or name == "built"):
                yield f"{path}/{name}", holder, name, value


def _encoded(value: Any) -> tuple[str, np.ndarray] | None:
    """Its kind and a copy of its value, if it is an array of numbers or is plain data."""
    if isinstance(value, tf.Tensor | tf.Variable | np.ndarray | np.generic):
        if tf.is_symbolic_tensor(value):
            return None
        kind = "variable" if isinstance(value, tf.Variable) else "array"
        kind = "tensor" if isinstance(value, tf.Tensor) else kind
        array = np.asarray(value).copy()
        return (kind, array) if array.dtype.kind in "biufc" else None
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        array = _as_json(value)
        if not isinstance(value, Mapping) or all(isinstance(key, str) for key in value):
            return "tuple" if isinstance(value, tuple) else "plain", array
    return None


def _as_json(value: Any) -> np.ndarray:
    def number(item: Any) -> Any:
        if not isinstance(item, np.number):
            raise TypeError(type(item))
        return item.item()

    return np.frombuffer(json.dumps(value, default=number).encode(), np.uint8)


def _from_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


_DECODERS: dict[str, Any] = {
    "plain": _from_json,
    "tuple": lambda array: tuple(_from_json(array)),
    "array": lambda array: array[()],
    "tensor": tf.constant,
    "variable": lambda array: tf.Variable(array, trainable=False),
}


def _tokens(layer: Any) -> list[Any]:
    """In order, without the mask's and the unknown one. Latin-1 lets JSON hold any bytes."""
    keys, values = (tensor.numpy() for tensor in layer.lookup_table.export())
    tokens, numbers = (values, keys) if layer.invert else (keys, values)
    ordered = tokens[np.argsort(numbers)].tolist()
    return [token.decode("latin-1") if isinstance(token, bytes) else token for token in ordered]


def _set_vocabulary(layer: Any, tokens: list[Any], idf: np.ndarray | None) -> None:
    is_text = isinstance(tokens[0], str)
    array = np.array([t.encode("latin-1") for t in tokens], object) if is_text else np.array(tokens)
    try:
        layer.set_vocabulary(array, None if idf is None else np.ones(len(tokens)))
        if idf is not None:
            layer.load_own_variables({"idf_weights": idf})
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"The saved vocabulary does not fit the layer {layer.name}: {error} Give the layer the "
            "settings that it was trained with, or another name to have it adapted anew."
        ) from None
