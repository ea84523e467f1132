"""Follows what callbacks set on layers, such as `trainable`, and has the step traced again.

As in `fit`, a change counts if it comes before the first step, or once a callback calls
`make_train_function(force=True)`. Op by op it counts at once.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras

from trainer.base import keras_internals
from trainer.base.errors import UsageError

_PLAIN = (bool, int, float, str, type(None))
_LOST = "?"  # before the key of a setting whose value no checkpoint or message can hold


@dataclass
class LayerSettings:
    holders: Mapping[str, keras.Layer | keras.Variable]  # by path
    make_step_again: Callable[[], None]
    changed: dict[str, Any] = field(default_factory=dict)  # by `PATH:ATTRIBUTE`
    traced: dict[str, Any] = field(default_factory=dict)  # as that was at the last trace

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        before = self._now()
        yield
        for key, value in self._now().items():
            if isinstance(value, _PLAIN):
                old = before.get(key, self)
                self.changed |= {} if isinstance(old, _PLAIN) and old == value else {key: value}
            elif key in before and value is not before[key]:
                self.changed[_LOST + key] = None

    def remake(self) -> None:
        self.make_step_again()
        self.traced = dict(self.changed)

    def assign(self, changed: Mapping[str, Any], is_traced: bool) -> None:
        """Makes the changes of the chief, or of an earlier start. The step is to follow them if
        they are `is_traced`."""
        if is_traced and (lost := [key for key in changed if key.startswith(_LOST)]):
            raise UsageError(
                f"A callback has set {lost[0][1:].replace(':', '.')} to an object, which neither a "
                "resume nor another worker can be given. Have it set numbers, strings or bools."
            )
        self.changed = dict(changed)
        for key, value in changed.items():
            path, _, name = key.rpartition(":")
            if path in self.holders:
                keras_internals.set_plainly(self.holders[path], name, value)

    def _now(self) -> dict[str, Any]:
        return {
            f"{path}:{name}": value
            for path, holder in self.holders.items()
            for name, value in keras_internals.settings_of(holder).items()
        }
