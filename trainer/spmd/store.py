"""Keeps the values of TensorFlow's variables on a mesh, and lends the host those that it uses.

Any code may read or set such a variable at any time, and sees no difference. The host has the
value from then until the next program runs, or until others have taken its place.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import internals, variable_internals
from trainer.config.mesh import AXES, Axes
from trainer.run_folder import bundles
from trainer.spmd.mesh import Mesh
from trainer.spmd.requests import Requests

# The host may borrow this much, and in any case enough variables for one op.
LENT_BYTES, _ALWAYS_LENT = 1 << 30, 8


class MeshValue(bundles.Spread):
    """One variable's value, which is on the mesh unless the host has borrowed it."""

    store: "Store"

    def __init__(self, store: "Store", handle: tf.Tensor, spec: tf.TensorSpec, number: int) -> None:
        self.store, self.handle, self.number = store, handle, number
        self.shape, self.dtype = tuple(spec.shape), np.dtype(spec.dtype.as_numpy_dtype)
        self.axes: Axes = ()
        self.array: Any = None  # JAX's. It may be out of date while the host has the value.
        self.lent: np.ndarray | None = None  # the value as the host was given it
        self.is_read_aside = False  # by another thread, under which the value must not vanish

    def fetch(self, alone: bool) -> None:
        self.store.lend(self, alone)

    def takes(self, value: Any) -> bool:
        is_array = isinstance(value, np.ndarray | bundles.Stored)
        if not (is_array and value.shape == self.shape and value.dtype == self.dtype):
            return False
        return self.store.replace(self, value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.store.whole(self).astype(dtype or self.dtype, copy=False)

    @property
    def is_written_in_pieces(self) -> bool:
        """TensorFlow reads no slices of float16."""
        return (any(self.axes) or self.size >= bundles.LARGE) and self.dtype != np.float16

    @property
    def bytes_on_a_device(self) -> int:
        return self.nbytes // math.prod(map(self.store.mesh.parts, self.axes))

    def on_host(self) -> np.ndarray:
        """With no copy. TensorFlow copies a buffer that is in use before it writes."""
        return internals.view_of(tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype))


class Store(bundles.Spreader):
    def __init__(self, mesh: Mesh, requests: Requests) -> None:
        self.mesh, self.requests = mesh, requests
        requests.serve = self._serve
        # Numbers are the same on all workers, which make their variables in one order.
        self._by_number, self._count = weakref.WeakValueDictionary[int, MeshValue](), 0
        self._on_host = weakref.WeakValueDictionary[
            int, MeshValue
        ]()  # the latest to be used is last
        self._unwatched: dict[int, MeshValue] = {}  # by the `id` of the handle
        self._lock = threading.RLock()

    def adopt(self, variable: tf.Variable) -> MeshValue:
        handle = variable_internals.handle_of(variable)
        if (held := variable_internals.keeper_of(handle)) and held.store is self:
            return held
        if held:
            held.fetch(alone=False)
        held = self._new(handle, tf.TensorSpec(variable.shape, variable.dtype))
        variable_internals.keep(variable, held)
        return held

    def by_handle(self, handle: tf.Tensor) -> MeshValue:
        """A variable that was not adopted cannot be watched, and so is lent back at once."""
        held = variable_internals.keeper_of(handle)
        if held and held.store is self:
            return held
        if id(handle) not in self._unwatched:
            self._unwatched[id(handle)] = self._new(handle, variable_internals.spec_of(handle))
        return self._unwatched[id(handle)]

    def taking_large_variables(self) -> contextlib.AbstractContextManager[None]:
        """Inside, each one goes to the mesh as it is made, split in any way that saves room."""

        def create(make: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
            variable = make(**options)
            size = variable.shape.num_elements() or 0
            if size >= bundles.LARGE and variable.dtype.is_floating and tf.executing_eagerly():
                even = [
                    n for n, size in enumerate(variable.shape) if not size % self.mesh.parts(AXES)
                ]
                self.lay_out({self.adopt(variable): (*[()] * even[0], AXES) if even else ()})
            return variable

        return tf.variable_creator_scope(create)

    def lay_out(self, wanted: Mapping[MeshValue, Axes]) -> None:
        """All workers call it together."""
        if any(held.array is not None for held in wanted):
            self.requests.exchange(b"")
        with self._lock:
            for held, axes in wanted.items():
                if held.array is not None:
                    held.array = self.mesh.split_anew(held.array, axes)
                held.axes = axes
                if not self.mesh.is_imagined and held.size >= bundles.LARGE:
                    self._take_back(held)
                elif self._is_on_host(held):
                    held.lent = None  # so that it is sent anew

    @contextlib.contextmanager
    def in_use(self, used: Sequence[MeshValue], written: Collection[MeshValue]) -> Iterator[None]:
        """Inside, their arrays are current, and those `written` may be replaced.

        All workers enter it together, straight after an exchange.
        """
        with self._lock:
            for held in filter(self._is_on_host, used):
                self._update(held)
                if held.size >= bundles.LARGE or held in written:
                    self._drop_from_host(held)
            try:
                yield
            finally:
                for held in self._unwatched.values():
                    self.lend(held, alone=False)

    @contextlib.contextmanager
    def standing_in(self, others: Mapping[MeshValue, MeshValue]) -> Iterator[None]:
        """Inside, each key has the value of its partner, and no program may assign to either."""
        with self._lock:
            for held in (*others, *others.values()):
                self._take_back(held)
            own = {held: held.array for held in others}
            for held, other in others.items():
                held.array = other.array
        try:
            yield
        finally:
            with self._lock:
                for held, array in own.items():
                    held.array = array
                    self._drop_from_host(held)

    def lend(self, held: MeshValue, alone: bool) -> None:
        with self._lock:
            held.is_read_aside |= threading.current_thread() is not self.requests.thread
            if self._on_host.pop(held.number, None) is None:
                value = internals.borrowed(self.whole(held))
                tf.raw_ops.AssignVariableOp(resource=held.handle, value=value)
                held.lent = held.on_host()
                if alone and not self.requests.is_over:
                    self._make_room(held.nbytes)
            self._on_host[held.number] = held

    def replace(self, held: MeshValue, value: Any) -> bool:
        """False if there is no mesh to take the value."""
        if self.mesh.is_imagined or self.requests.is_over:
            return False
        with self._lock:
            held.array = self.mesh.put(value, held.axes)
            self._drop_from_host(held)
        return True

    def whole(self, held: MeshValue) -> np.ndarray:
        with self._lock:
            if self._is_on_host(held):
                return held.on_host()
            if held.array.is_fully_replicated:
                return self.mesh.whole(held.array)
            return self.requests.ask("whole", held.number)

    def edges(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return self.requests.ask("edges", {key: held.number for key, held in values.items()})

    def write(self, prefix: str, values: Mapping[str, Any]) -> list[str]:
        numbers = {key: held.number for key, held in values.items()}
        told = self.requests.ask("write", numbers, prefix)
        for worker, theirs in enumerate(told):
            if "failure" in theirs:
                raise OSError(0, f"worker {worker}: {theirs['failure']}")
        return [each for theirs in told for each in theirs["prefixes"]]

    def _serve(self, work: str, numbers: Any, prefix: str = "") -> Any:
        if work == "whole":
            return self.mesh.whole(self._current(numbers))
        arrays = {key: self._current(number) for key, number in numbers.items()}
        pieces = (
            bundles.Piece(key, array.shape, shard.index, shard.data)
            for key, array in arrays.items()
            for shard in array.addressable_shards
            if shard.replica_id == 0
        )
        if work == "edges":
            own = [(key, float(data.min()), float(data.max())) for key, _, _, data in pieces]
            found = [each for theirs in self.requests.answers(own) for each in theirs]
            edges: dict[str, list[float]] = {key: [] for key in arrays}
            for key, *pair in found:
                edges[key] += pair
            return {key: np.array(each) for key, each in edges.items()}
        told: dict[str, Any]
        try:
            told = {"prefixes": bundles.write_pieces(f"{prefix}_{self.requests.worker}", pieces)}
        except OSError as error:
            told = {"failure": error.strerror}
        return self.requests.answers(told)

    def _is_on_host(self, held: MeshValue) -> bool:
        return held.number in self._on_host

    def _current(self, number: int) -> Any:
        held = self._by_number[number]
        with self._lock:
            self._update(held)
        return held.array

    def _new(self, handle: tf.Tensor, spec: tf.TensorSpec) -> MeshValue:
        self._count += 1
        held = MeshValue(self, handle, spec, self._count)
        self._by_number[held.number] = self._on_host[held.number] = held
        return held

    def _make_room(self, needed: int) -> None:
        large = [each for each in self._on_host.values() if each.size >= bundles.LARGE]
        large = [each for each in large if id(each.handle) not in self._unwatched]
        needed += sum(each.nbytes for each in large)
        for held in large[:-_ALWAYS_LENT]:
            if needed > LENT_BYTES and not self.mesh.is_imagined:
                self._take_back(held)
                needed -= held.nbytes

    def _take_back(self, held: MeshValue) -> None:
        if self._is_on_host(held):
            self._update(held)
            self._drop_from_host(held)

    def _update(self, held: MeshValue) -> None:
        """Gives the mesh what the host has assigned."""
        if self._is_on_host(held):
            now = held.on_host()
            if held.lent is None or now.ctypes.data != held.lent.ctypes.data:
                held.array, held.lent = self.mesh.put(now, held.axes), now

    def _drop_from_host(self, held: MeshValue) -> None:
        """What is left there is empty, so that a use which nobody sees fails and is not wrong."""
        held.lent = None
        if self._on_host.pop(held.number, None) and not held.is_read_aside:
            tf.raw_ops.AssignVariableOp(resource=held.handle, value=tf.zeros([0], held.dtype))
