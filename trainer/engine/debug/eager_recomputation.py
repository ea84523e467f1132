"""Recomputation op by op, for --remat under --eager.

A region's Python runs once, off the tape, while its ops are logged. The log holds only the tensors
that come from outside, and the backward pass runs the ops again from those.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import eager_internals
from trainer.base.eager_internals import Op


class _Entry(NamedTuple):
    inputs: list[int]  # the numbers of tensors
    outputs: list[int]
    run: Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]  # gives the outputs again, on a tape


def run(region: Callable[[], Any], tapes: Sequence[tf.GradientTape]) -> Any:
    """Calls `region`, and leaves on the tapes only what it takes from outside."""
    log = _Log()
    with contextlib.ExitStack() as stack:
        for tape in tapes:
            stack.enter_context(tape.stop_recording())
        stack.enter_context(eager_internals.ops_seen(log.add_op))
        stack.enter_context(eager_internals.recordings_seen(log.add_recording))
        result = region()
    # Whatever is still referred to may be used later: the result, an added loss, an attribute.
    for number, tensor in log.still_alive():
        backward = functools.partial(log.gradients, number)
        eager_internals.record(list(log.sources.values()), [tensor], backward)
    return result


class _Log:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._tensors: list[weakref.ref[tf.Tensor]] = []  # by their numbers
        self._numbers: dict[int, int] = {}  # by their `id`
        self._outside: dict[int, tf.Tensor] = {}
        self.sources: dict[int, tf.Tensor] = {}  # those from outside that can have a gradient

    def add_op(self, op: Op) -> None:
        self._add(op.inputs, op.outputs, eager_internals.repeater_of(op))

    def add_recording(
        self, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], backward: Any
    ) -> None:
        """A custom gradient, or a copy. Its outputs are kept, as its gradient may use them."""

        def again(given: list[tf.Tensor]) -> list[tf.Tensor]:
            copies = list(map(tf.identity, outputs))
            eager_internals.record(given, copies, backward)
            return copies

        self._add(inputs, outputs, again)

    def still_alive(self) -> list[tuple[int, tf.Tensor]]:
        alive = ((n, self._tensors[n]()) for n in self._numbers.values() if n not in self._outside)
        return [(n, t) for n, t in alive if t is not None and _has_gradient(t)]

    def gradients(self, number: int, upstream: Any) -> list[Any]:
        """Those of `sources`, given that of the tensor with this number."""
        needed, entries = {number}, []
        for entry in reversed(self._entries):
            if needed.intersection(entry.outputs):
                needed.update(entry.inputs)
                entries.append(entry)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(list(self.sources.values()))
            values = dict(self._outside)
            for entry in reversed(entries):
                made = entry.run([values[n] for n in entry.inputs])
                values.update(zip(entry.outputs, made, strict=True))
        return tape.gradient(values[number], list(self.sources.values()), upstream)

    def _add(self, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor], again: Any) -> None:
        taken = list(map(self._number_of, inputs))
        self._entries.append(_Entry(taken, list(map(self._numbered, outputs)), again))

    def _number_of(self, tensor: tf.Tensor) -> int:
        number = self._numbers.get(id(tensor))
        if number is None or self._tensors[number]() is not tensor:  # an `id` is used again
            number = self._numbered(tensor)
            self._outside[number] = tensor
            if _has_gradient(tensor):
                self.sources[number] = tensor
        return number

    def _numbered(self, tensor: tf.Tensor) -> int:
        self._numbers[id(tensor)] = len(self._tensors)
        self._tensors.append(weakref.ref(tensor))
        return self._numbers[id(tensor)]


def _has_gradient(tensor: tf.Tensor) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant)
