"""What a checkpoint keeps of a callback or a task: its attributes, and what its hooks capture."""

import contextlib
import hashlib
import inspect
import io
import os
import pickle
from collections.abc import Container, Iterator
from typing import Any

import tensorflow as tf
from keras.callbacks import (
    Callback,
    CSVLogger,
    EarlyStopping,
    ModelCheckpoint,
    ReduceLROnPlateau,
    TensorBoard,
)

from trainer.base import console, fit_internals
from trainer.base.errors import UsageError
from trainer.task import Task
from trainer.training.callbacks import captured, encoding, held_variables
from trainer.training.callbacks.held_variables import VARIABLES

# What each start makes anew. Keras turns `min_delta`'s sign when it sets `monitor_op`.
_REMADE = (
    (Callback, tuple(vars(Callback()))),
    (CSVLogger, ("writer", "csv_file", "append_header")),
    ((EarlyStopping, ModelCheckpoint, ReduceLROnPlateau), ("monitor_op", "min_delta")),
    (TensorBoard, fit_internals.TENSORBOARD_FILES),
)
_KEEP_IT = (
    "Keep state in numbers, strings, arrays, variables and layers, or in lists, dicts and objects "
    "of your own."
)


class Attributes:
    """One that the run has changed is state. The others are settings, and follow the code."""

    def __init__(self, callback: Callback | Task, of_run: Container[int]) -> None:
        """`of_run` has the ids of the variables that are saved as the run's weights."""
        self._callback, self._name, self._of_run = callback, type(callback).__name__, of_run
        own = self._own().items()
        self._variables = {n for n, v in own if isinstance(v, VARIABLES) and id(v) not in of_run}
        self._was_used = getattr(callback, "params", None) is not None
        plain = self._plain()
        self._first = {name: _digest(value) for name, value in plain.items()}
        self._first_of_opaque = {n: _opaque_digest(v) for n, v in own if n not in plain}
        self._changed: set[str] = set()
        self._lost: set[str] = set()

    def saved(self, with_settings: bool = True) -> dict[str, Any]:
        plain = self._plain()
        self._changed |= {name for name in plain if _digest(plain[name]) != self._first.get(name)}
        self._note_lost({n: value for n, value in self._own().items() if n not in plain})
        unchanged = (plain.keys() - self._changed) & vars(self._callback).keys()
        return {
            "state": {name: value for name, value in plain.items() if name in self._changed},
            "settings": {  # but no arrays, which may be a whole data set
                name: plain[name]
                for name in sorted(unchanged)
                if with_settings and len(encoding.to_arrays(plain[name])) == 1
            },
        } | ({"lost": sorted(self._lost)} if self._lost else {})

    def restore(self, saved: dict[str, Any]) -> None:
        if lost := sorted(self._own().keys() & set(saved.get("lost", ()))):
            raise UsageError(
                f"{self._name}.{lost[0]} changed during the run, and no checkpoint could hold it. "
                f"To resume with it made anew, give it another name. {_KEEP_IT}"
            )
        self._changed = set(saved["state"])
        for name, value in saved["state"].items():
            self._set(name, value)
        arguments, now = inspect.signature(type(self._callback)).parameters, self._plain()
        for name, value in saved["settings"].items():
            if name not in now or _digest(now[name]) == _digest(value):
                continue
            if self._was_used and name not in arguments:  # it went on after the checkpoint
                self._set(name, value)
            else:
                console.warn(
                    f"{self._name}.{name} was {value!r} and is {now[name]!r} now, so the run may "
                    "not match an unbroken one."
                )

    def _own(self) -> dict[str, Any]:
        remade = {n for kind, names in _REMADE if isinstance(self._callback, kind) for n in names}
        own = {name: value for name, value in vars(self._callback).items() if name not in remade}
        return own | {name: slot.value for name, slot in self._captured().items()}

    def _captured(self) -> dict[str, captured.Slot]:
        holder = self._callback
        methods = [each for kind in type(holder).__mro__ for each in vars(kind).values()]
        hooks = (
            [holder.on_record] if isinstance(holder, Task) else [*methods, *vars(holder).values()]
        )
        return {n: slot for n, slot in captured.slots(hooks).items() if slot.value is not holder}

    def _plain(self) -> dict[str, Any]:
        found = {}
        for name, value in self._own().items():
            is_given = name in self._variables and isinstance(value, VARIABLES)
            with contextlib.suppress(RecursionError):
                value = value.numpy() if is_given else held_variables.as_plain(value, self._of_run)
            if _digest(value):
                found[name] = value
        return found

    def _set(self, name: str, value: Any) -> None:
        value = held_variables.restored(self._own().get(name), value, f"{self._name}.{name}")
        if name.isidentifier():
            vars(self._callback)[name] = value
        elif slot := self._captured().get(name):
            slot.set(value)

    def _note_lost(self, opaque: dict[str, Any]) -> None:
        for name in sorted(opaque.keys() - self._lost):
            value = opaque[name]
            is_running = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
            if is_running or _opaque_digest(value) != self._first_of_opaque.get(name):
                self._lost.add(name)
                console.warn(
                    f"No checkpoint can hold {self._name}.{name}, a {type(value).__name__} that "
                    f"changes, so this run cannot be resumed as it is. {_KEEP_IT}"
                )


def _opaque_digest(value: Any) -> bytes | None:
    """Shows whether a library's object changes. None for code, a connection or a file."""
    kinds = (Task, Callback, os.PathLike, tf.data.Dataset)
    if isinstance(value, kinds) or inspect.isroutine(value) or inspect.isclass(value):
        return None
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()  # which is never loaded
    except Exception:
        return None


def _digest(value: Any) -> bytes | None:
    """None if it is not plain."""
    try:
        arrays = encoding.to_arrays(value)
    except (encoding.NotPlain, RecursionError):
        return None
    digest = hashlib.sha256()
    for array in arrays.values():
        digest.update(repr((array.dtype, array.shape)).encode() + array.tobytes())
    return digest.digest()
