"""Turns plain Python values into JSON and arrays and back, exactly and with no pickle."""

import collections
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

_TREE = "tree"
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class NotPlain(TypeError):
    """A value that has no such form."""


def to_arrays(value: Any) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    tree = json.dumps(_encoded(value, arrays))
    return arrays | {_TREE: np.frombuffer(tree.encode(), np.uint8)}


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Any:
    return _decoded(json.loads(arrays[_TREE].tobytes()), arrays)


def _encoded(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [_encoded(item, arrays) for item in value]]
    if kind is dict:
        return ["dict", [_encoded(pair, arrays) for pair in value.items()]]
    if kind is collections.deque:
        return ["deque", _encoded((list(value), value.maxlen), arrays)]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return [
            "scalar",
            [value.dtype.name, float(value) if value.dtype.kind == "f" else int(value)],
        ]
    if isinstance(value, np.ndarray | tf.Tensor) and np.asarray(value).dtype.kind in "biufc":
        key = str(len(arrays))
        arrays[key] = np.array(value)
        return ["array" if isinstance(value, np.ndarray) else "tensor", key]
    raise NotPlain(kind.__name__)


def _decoded(tree: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content = tree
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    if kind in ("array", "tensor"):
        return np.array(arrays[content]) if kind == "array" else tf.constant(arrays[content])
    if kind == "deque":
        return collections.deque(*_decoded(content, arrays))
    items = [_decoded(item, arrays) for item in content]
    return dict(items) if kind == "dict" else _COLLECTIONS[kind](items)
