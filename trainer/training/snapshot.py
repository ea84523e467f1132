"""Takes back what a user's hook has done to variables, arrays and Python's containers."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_LARGEST_ARRAY = 1 << 26  # bytes; a larger one is taken for data, which no hook changes
_CONTAINERS = (dict, list, set, collections.deque)
_VARIABLES = (keras.Variable, tf.Variable)
_FOLLOWED = (*_CONTAINERS, tuple, np.ndarray, *_VARIABLES)


class Snapshot:
    """Of all that `roots` hold through containers. To include an object, give its `vars`."""

    def __init__(self, *roots: Any) -> None:
        self._held: dict[int, tuple[Any, Any]] = {}
        waiting = list(roots)
        while waiting:
            value = waiting.pop()
            if id(value) in self._held or not isinstance(value, _FOLLOWED):
                continue
            contents = _contents(value)
            self._held[id(value)] = value, contents
            if isinstance(contents, dict | list):
                inside = contents.values() if isinstance(contents, dict) else contents
                if any(issubclass(kind, _FOLLOWED) for kind in set(map(type, inside))):
                    waiting += inside

    def restore(self) -> None:
        """In place, as other code may hold the same objects."""
        for value, contents in self._held.values():
            if isinstance(value, dict):
                for key in value.keys() - contents.keys():
                    del value[key]
                for key, item in contents.items():
                    if key not in value or value[key] is not item:
                        value[key] = item
            elif isinstance(value, list | set | collections.deque):
                if list(map(id, value)) != list(map(id, contents)):
                    value.clear()
                    (value.update if isinstance(value, set) else value.extend)(contents)
            elif isinstance(value, _VARIABLES):
                value.assign(contents)
            elif isinstance(value, np.ndarray) and contents is not None:
                value[...] = contents


@contextlib.contextmanager
def undone_on_failure(*roots: Any) -> Iterator[None]:
    before = Snapshot(*roots)
    try:
        yield
    except BaseException:
        before.restore()
        raise


def _contents(value: Any) -> Any:
    if isinstance(value, _VARIABLES):
        return value.numpy()
    if isinstance(value, np.ndarray):
        return value.copy() if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY else None
    return dict(value) if isinstance(value, dict) else list(value)
