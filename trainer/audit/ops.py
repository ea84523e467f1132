"""The ops and tensors of a step, as the audit sees them."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import scopes

ARGUMENT = "_Arg"
MERGE = "Merge"  # a loop's variable, or a conditional's result
BARRIER = "NoOp"  # the start or the end of a call, a loop or a branch
CALLBACKS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
# These hand a value on, or hold one, and compute nothing.
PLUMBING = (ARGUMENT, MERGE, "Identity", "IdentityN", "StopGradient", "Const", BARRIER)

_CLUTTER = re.compile(
    r"^loop/body/(loop/)?|(Stateful)?PartitionedCall(_\d+)?/|layer\.[^/]*\.(_\d+)?/|replica_\d+/"
    r"|(?<=backward/)([^/]+/){0,3}?forward(_\d+)?/|(?<=/forward)_\d+|(?<=/input)_\d+"
)


class Spec(NamedTuple):
    dtype: tf.DType
    shape: tuple[int, ...] | None  # None unless all of it is known before the step runs

    @property
    def bytes(self) -> int:
        """0 where the size is not known in advance, as for text."""
        sized = self.dtype not in (tf.string, tf.resource, tf.variant)
        return math.prod(self.shape) * self.dtype.size if sized and self.shape is not None else 0

    def __str__(self) -> str:
        return f"{self.dtype.name}[{'?' if self.shape is None else ','.join(map(str, self.shape))}]"


@dataclass(eq=False, repr=False)
class Op:
    name: str  # with the names of the calls, loops and branches around it
    type: str
    asked: str  # its own device, or else that of its caller
    inputs: list["Tensor"]
    outputs: list[Spec]
    node: Any = None  # its NodeDef
    compiled_for: str | None = None  # the device of the XLA program that holds it
    folded: bool = False  # whether its value is known before the first step
    colocated: "Op | None" = None
    users: list[tuple["Op", int]] = field(default_factory=list)  # each with the output it takes
    waits: Sequence["Op"] = ()  # what it runs after, besides its inputs
    program: str | None = None  # the call of the XLA program that holds it
    loops: tuple["Loop", ...] = ()  # those around it, from the outermost
    written: tuple[int, ...] = ()  # its place in its function, after those of the calls around it

    @functools.cached_property
    def origin(self) -> scopes.Origin:
        return scopes.origin(self.name)

    @property
    def label(self) -> str:
        return _CLUTTER.sub("", self.name)

    @property
    def computes(self) -> bool:
        return self.type not in PLUMBING and not self.folded

    @property
    def is_carried(self) -> bool:
        return bool(self.loops) and self in self.loops[-1].carried

    def handle(self) -> "Op | None":
        """Where the variable or table that this op uses comes from."""
        handles = (tensor for tensor in self.inputs if tensor.spec.dtype == tf.resource)
        return next((tensor.source().op for tensor in handles), None)


class Tensor(NamedTuple):
    op: Op
    port: int

    @property
    def spec(self) -> Spec:
        return self.op.outputs[self.port]

    def source(self) -> "Tensor":
        """The tensor of which this one is a copy, or itself."""
        tensor = self
        while tensor.op.type in ("Identity", "IdentityN", "StopGradient"):
            tensor = tensor.op.inputs[tensor.port]
        return tensor

    def users(self) -> Iterator[Op]:
        """The ops that take this tensor or a copy of it."""
        for user, port in self.op.users:
            if port == self.port and user.type in ("Identity", "IdentityN", "StopGradient"):
                yield from Tensor(user, user.inputs.index(self)).users()
            elif port == self.port:
                yield user


@dataclass(eq=False, repr=False)
class Loop:
    inputs: list[Tensor]
    end: Op  # a barrier after all of its body
    condition: Tensor | None = None
    carried: set[Op] = field(default_factory=set)  # its variables: a first value, and the next


class Crossing(NamedTuple):
    source: str
    destination: str
    name: str
    spec: Spec
    tensor: Tensor | None  # None if TensorFlow's optimiser made it
    each_step: bool = True  # else once a call


@dataclass
class Placement:
    """Where a step's ops are, as read from TensorFlow or as predicted."""

    devices: dict[Op, str]
    crossings: list[Crossing]
    op_counts: dict[str, int]
