"""The variables, layers and objects that a callback holds, as values that a checkpoint can keep.

Each becomes a pair of a tag and its values, at any depth of lists, tuples and dicts.
"""

import inspect
import random
import sys
import types
from collections.abc import Container
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainer.base import imports
from trainer.base.errors import UsageError
from trainer.task import Task

VARIABLES = (keras.Variable, tf.Variable)
_MAKERS = {"<keras.Variable>": keras.Variable, "<tf.Variable>": tf.Variable}
_LAYER, _OF_THE_RUN = "<Layer>", "<of the run>"
_OBJECT, _GENERATOR = "<object>", "<generator>"
_TAGS = (*_MAKERS, _LAYER, _OF_THE_RUN, _OBJECT, _GENERATOR)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def as_plain(value: Any, of_run: Container[int]) -> Any:
    """`of_run` has the ids of the variables that are saved as the run's weights."""
    if isinstance(value, VARIABLES):
        is_keras = isinstance(value, keras.Variable)
        if id(value) in of_run or (is_keras and id(value.value) in of_run):
            return _OF_THE_RUN, None
        return "<keras.Variable>" if is_keras else "<tf.Variable>", value.numpy()
    if isinstance(value, keras.Optimizer) and id(value) in of_run:
        return _OF_THE_RUN, None
    if isinstance(value, keras.Layer):
        weights = as_plain(value.weights, of_run)
        return (
            (_LAYER, weights) if weights and _tag(weights) != _OF_THE_RUN else (_OF_THE_RUN, None)
        )
    if isinstance(value, _GENERATORS):
        return _GENERATOR, _state_of(value)
    if _is_users_object(value):
        return _OBJECT, as_plain(dict(vars(value)), of_run)
    if type(value) not in (list, tuple) and not isinstance(value, dict):  # a defaultdict is one
        return value
    is_dict = isinstance(value, dict)
    items = [as_plain(item, of_run) for item in (value.values() if is_dict else value)]
    if set(map(_tag, items)) == {_OF_THE_RUN}:
        return _OF_THE_RUN, None
    return dict(zip(value, items, strict=True)) if is_dict else type(value)(items)


def restored(held: Any, saved: Any, name: str) -> Any:
    """It changes `held` in place where it can, as other code may hold the same object."""
    tag = _tag(saved)
    values = saved[1] if tag else saved
    if tag == _OF_THE_RUN:
        return held
    if isinstance(held, VARIABLES) and saved is not None:
        held.assign(values)
        return held
    if tag in _MAKERS:
        return _MAKERS[tag](values, dtype=values.dtype.name, trainable=False)
    if tag == _LAYER:
        if not isinstance(held, keras.Layer) or len(held.weights) != len(values):
            raise _not_there(name)
        restored(list(held.weights), values, name)
        return held
    if tag in (_OBJECT, _GENERATOR):
        if not (_is_users_object(held) if tag == _OBJECT else isinstance(held, _GENERATORS)):
            raise _not_there(name)
        if tag == _OBJECT:
            restored(vars(held), values, name)
        else:
            _set_state(held, values)
        return held
    if type(saved) in (list, tuple):
        before = dict(enumerate(held)) if isinstance(held, list | tuple) else {}
        items = [_part(before.get(n), item, name) for n, item in enumerate(saved)]
        if not (isinstance(held, list) and isinstance(saved, list)):
            return type(saved)(items)
        held[:] = items
        return held
    if isinstance(saved, dict):
        held = held if isinstance(held, dict) else {}
        entries = {key: _part(held.get(key), item, name) for key, item in saved.items()}
        held.clear()
        for key, item in entries.items():
            held[key] = item
        return held
    return saved


def _is_users_object(value: Any) -> bool:
    """One whose attributes are all its state, as far as no library's class is behind it."""
    if isinstance(value, Task | type) or inspect.isroutine(value) or not hasattr(value, "__dict__"):
        return False
    modules = (sys.modules.get(kind.__module__) for kind in type(value).__mro__[:-1])
    sources = [getattr(module, "__file__", None) for module in modules]
    is_built_in = any(kind.__module__ == "builtins" for kind in type(value).__mro__[:-1])
    is_own = not is_built_in and not any(imports.is_library(Path(s)) for s in sources if s)
    return is_own or type(value) is types.SimpleNamespace


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _part(held: Any, saved: Any, name: str) -> Any:
    if held is None and _tag(saved) == _OF_THE_RUN:
        raise _not_there(name)
    return restored(held, saved, name)


def _tag(plain: Any) -> str:
    is_pair = type(plain) is tuple and len(plain) == 2 and isinstance(plain[0], str)
    return plain[0] if is_pair and plain[0] in _TAGS else ""


def _not_there(name: str) -> UsageError:
    return UsageError(
        f"The checkpoint has the state of {name}, and nothing is there yet to take it. Make "
        "and build it in `__init__` or `on_train_begin`, and resume."
    )
