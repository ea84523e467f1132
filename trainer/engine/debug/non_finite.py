"""Follows NaNs and infinities through a step that runs op by op, back to where they began.

Only what reaches the loss or a gradient is blamed, so a mask of infinities that a softmax takes, or
the side of a `where` that is not chosen, is not.
"""

import contextlib
import contextvars
import enum
import hashlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import eager_internals, internals, scopes
from trainer.base.eager_internals import Op
from trainer.engine.micro_batch import Inputs
from trainer.engine.model.network import Network

TRACKER: contextvars.ContextVar["Tracker | None"] = contextvars.ContextVar("tracker", default=None)
_LIBRARIES = ("tensorflow", "keras", "trainer", "contextlib", "numpy", "optree")
_VARIABLE_READS = ("ReadVariableOp", "ResourceGather")


class Kind(enum.Enum):
    OP = enum.auto()
    MASK = enum.auto()  # an op that took an infinite constant, or made infinities of 0 and 1
    DATA = enum.auto()
    WEIGHT = enum.auto()
    ROW_STATE = enum.auto()


class Location(NamedTuple):
    """Where in the model and in the user's code an op ran."""

    layer: str | None
    line: str | None
    in_input: bool  # in `prepare` or `augment`


_NOWHERE = Location(None, None, False)


@dataclass(frozen=True)
class Cause:
    kind: Kind
    name: str  # the op's type, the weight's path, or the part of an example
    value: str  # nan, inf or -inf
    dtype: str
    row: int | None = None  # of the batch
    example: int | None = None
    location: Location = _NOWHERE
    gradient_of: str | None = None  # the type of the op whose gradient was being computed
    largest: float = 0.0  # of the op's finite inputs
    of_mask: bool = False  # whether the op made a NaN of a mask's infinities
    in_loss: bool = True  # or else it reached only a gradient


class Tracker:
    """`cause` is that of the first pass of `phase` whose loss or gradient is not finite."""

    def __init__(self, network: Network, phase: str, deadline: float, may_stop: bool) -> None:
        """Past the `deadline` it raises TimeoutError, or only gives up if it may not stop."""
        self.cause: Cause | None = None
        self._network, self._phase = network, phase
        self._deadline, self._may_stop = deadline, may_stop
        self._inputs: Inputs | None = None
        self._ids, self._counts = np.zeros(0), False
        self._locations: dict[int, tuple[object, Location]] = {}
        # By the tensor and, as a copy is made by no op, by its contents too.
        self._by_id: dict[int, tuple[tf.Tensor, Cause]] = {}
        self._by_contents: dict[bytes, Cause] = {}
        variables = network.variables.items()
        self._paths = {id(internals.storage_of(v).handle): path for path, v in variables}
        self._shapes = {tuple(variable.shape) for _, variable in variables}

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        token = TRACKER.set(self)
        try:
            with eager_internals.ops_seen(self._see):
                yield
        finally:
            TRACKER.reset(token)

    def begin(self, inputs: Inputs) -> None:
        """A pass over the batch starts."""
        self._inputs, self._ids = inputs, inputs.rows.ids.numpy()
        self._locations.clear()
        is_skipped = inputs.loss_scale is not None and inputs.loss_scale.numpy() > 1
        self._counts = (_origin().task_phase or "") == self._phase and not is_skipped
        given = [(Kind.WEIGHT, *item) for item in inputs.weights.items()]
        given += [(Kind.ROW_STATE, *item) for item in inputs.row_state.items()]
        for part, held in inputs.rows.examples._asdict().items():
            part = "sample weights" if part == "weights" else part
            named = held.items() if isinstance(held, dict) else [(None, held)]
            given += [(Kind.DATA, part + f" {key!r}" * bool(key), each) for key, each in named]
        for kind, name, tensor in given:
            if (values := _if_not_finite(tensor)) is not None:
                self._note(tensor, values, self._new(kind, name, tensor, values))

    def judge(self, loss: tf.Tensor, gradients: Sequence[Any]) -> None:
        """A pass over the batch ends."""
        dense = (g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients[::-1])
        for tensor in (loss, *dense) if self._counts and not self.cause else ():
            if (values := _if_not_finite(tensor)) is not None:
                cause = self._known(tensor, values)
                self.cause = cause and replace(cause, in_loss=tensor is loss)
                return

    def _see(self, op: Op) -> None:
        if time.monotonic() > self._deadline:
            self._counts = False
            if self._may_stop:
                raise TimeoutError
            return
        if self.cause or self._inputs is None:
            return
        origin = _origin()
        location = Location(origin.layer, _users_line(), origin.phase == "input")
        self._locations[id(op.identity)] = op.identity, location
        for output in op.outputs:
            if (values := _if_not_finite(output)) is not None:
                self._note(output, values, self._cause_of(op, location, output, values))

    def _cause_of(self, op: Op, location: Location, output: tf.Tensor, values: np.ndarray) -> Cause:
        if op.type in _VARIABLE_READS and id(op.inputs[0]) in self._paths:
            return self._new(Kind.WEIGHT, self._paths[id(op.inputs[0])], output, values)
        passed = [(self._known(t, v), v) for t, v in _not_finite_inputs(op)]
        # Masks are nearly always of -inf, so any other value is the likelier fault.
        ranked = sorted(
            ((cause, v) for cause, v in passed if cause),
            key=lambda p: (not np.isnan(p[1]).any(), p[0].kind is Kind.MASK, p[1].max() < np.inf),
        )
        has_nan = bool(np.isnan(values).any())
        if ranked and not (has_nan and ranked[0][0].kind is Kind.MASK):
            return ranked[0][0]

        numbers = [_floats(tensor) for tensor in op.inputs if tensor.dtype.is_floating]
        of_flags = op.type == "Log" and np.unique(numbers[0]).tolist() == [0, 1]
        is_constant = op.type == "_EagerConst" or bool(passed)
        kind = Kind.MASK if (is_constant or of_flags) and not has_nan else Kind.OP
        gradient_of, identity = eager_internals.being_differentiated() or (None, op.identity)
        return replace(
            self._new(kind, op.type, output, values),
            location=self._locations.get(id(identity), (None, location))[1],
            gradient_of=gradient_of,
            largest=max((np.abs(v[np.isfinite(v)]).max(initial=0) for v in numbers), default=0),
            of_mask=any(not np.isnan(v).any() for _, v in passed),
        )

    def _new(self, kind: Kind, name: str, tensor: tf.Tensor, values: np.ndarray) -> Cause:
        bad = np.isnan(values) if np.isnan(values).any() else np.isinf(values)
        cause = Cause(kind, name, str(values[bad][0]), tensor.dtype.name)
        is_given = kind in (Kind.DATA, Kind.ROW_STATE)
        has_rows = values.shape[:1] == self._ids.shape and values.shape not in self._shapes
        if not is_given and (kind is Kind.WEIGHT or not has_rows):
            return cause
        rows = bad.reshape(len(bad), -1).any(1)
        if rows.all() and len(rows) > 1 and not is_given:  # no one example is to blame
            return cause
        return replace(cause, row=int(rows.argmax()), example=int(self._ids[rows.argmax()]))

    def _note(self, tensor: tf.Tensor, values: np.ndarray, cause: Cause) -> None:
        self._by_id[id(tensor)], self._by_contents[_digest(values)] = (tensor, cause), cause

    def _known(self, tensor: tf.Tensor, values: np.ndarray) -> Cause | None:
        noted = self._by_id.get(id(tensor))
        return noted[1] if noted else self._by_contents.get(_digest(values))


def _not_finite_inputs(op: Op) -> Iterator[tuple[tf.Tensor, np.ndarray]]:
    for place, tensor in enumerate(op.inputs):
        if (values := _if_not_finite(tensor)) is None:
            continue
        if op.type == "SelectV2" and len(op.inputs) == 3:
            is_chosen = op.inputs[0].numpy() == (place == 1)
            if not (is_chosen & ~np.isfinite(values)).any():
                continue
        yield tensor, values


def _if_not_finite(tensor: Any) -> np.ndarray | None:
    if not isinstance(tensor, tf.Tensor) or not tensor.dtype.is_floating:
        return None
    values = _floats(tensor)
    return None if np.isfinite(values).all() else values


def _floats(tensor: tf.Tensor) -> np.ndarray:
    values = np.asarray(tensor.numpy())
    return values if tensor.dtype.size > 2 else values.astype(np.float32)


def _digest(values: np.ndarray) -> bytes:
    return hashlib.blake2b(repr(values.shape).encode() + values.tobytes()).digest()


def _origin() -> scopes.Origin:
    return scopes.origin(f"{tf.get_current_name_scope()}/op")


def _users_line() -> str | None:
    """The innermost that is inside the step."""
    for frame in eager_internals.frames():
        module = frame.f_globals.get("__name__", "")
        if module == Inputs.__module__:
            break
        if module.partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return None
