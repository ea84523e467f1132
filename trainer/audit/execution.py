"""The order in which a step's ops run. A loop's body runs once, and stands for all its turns."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from trainer.audit.ops import Op, Tensor
from trainer.audit.program import Program

Node = TypeVar("Node", bound=Hashable)
Launch = Op | str  # an op outside XLA, or the name of a program


class Execution:
    """`order` has the ops that run, with the barriers among them. An XLA program's are together."""

    def __init__(self, program: Program, devices: Mapping[Op, str]) -> None:
        self._devices = devices
        self.reads: dict[Op, list[Tensor]] = {}
        self._after: dict[Op, list[Op]] = {}
        waiting = list(program.ops)
        while waiting:
            if (op := waiting.pop()) not in self._after:
                self._link(op)
                waiting += self._after[op]

        members: dict[Launch, list[Op]] = collections.defaultdict(list)
        for op in sorted(self._after, key=lambda op: op.written):
            members[_launch(op)].append(op)
        self._between = {
            launch: {_launch(source) for op in ops for source in self._after[op]} - {launch}
            for launch, ops in members.items()
        }
        self.order: list[Op] = []
        self._spans: dict[Launch, range] = {}
        for launch in _as_they_get_ready(self._between):
            self._spans[launch] = range(len(self.order), len(self.order) + len(members[launch]))
            self.order += self._within(members[launch])
        self.time = {op: time for time, op in enumerate(self.order)}
        self._latest: dict[str, dict[Launch, int]] = {}

    def device(self, op: Op) -> str:
        return self._devices.get(op) or op.compiled_for or op.asked

    def span(self, op: Op) -> range:
        """The times of the op's XLA program, or its own if it is in none."""
        return self._spans[_launch(op)]

    def earliest(self, op: Op, device: str) -> int:
        """The first time of another device at which this op could be done, were its own faster."""
        if device not in self._latest:
            latest = self._latest[device] = {}
            for launch, span in self._spans.items():
                is_there = self.device(self.order[span[-1]]) == device
                before = max((latest[source] for source in self._between[launch]), default=0)
                latest[launch] = span.stop if is_there else before
        return self._latest[device][_launch(op)]

    def _link(self, op: Op) -> None:
        given = op.inputs[:1] if op.is_carried else op.inputs
        self.reads[op] = [] if op.folded else [_last_value(tensor, op) for tensor in given]
        # A constant reads nothing, but may carry a control dependency to its users.
        makers = [tensor.op for tensor in given if tensor.op.folded or not op.folded]
        # What needs anything of a loop that it is not in needs all of that loop.
        self._after[op] = [
            next((loop.end for loop in source.loops if loop not in op.loops), source)
            for source in (*makers, *op.waits)
        ]

    def _within(self, ops: Sequence[Op]) -> Sequence[Op]:
        if len(ops) == 1:
            return ops
        inside = set(ops)
        return _as_they_get_ready({op: inside.intersection(self._after[op]) for op in ops})


def _last_value(tensor: Tensor, user: Op) -> Tensor:
    """After a loop, its variable is what the body gave it."""
    while tensor.op.is_carried and tensor.op.loops[-1] not in user.loops:
        last = tensor.op.inputs[1]
        if last.op.loops == tensor.op.loops:
            return last
        tensor = last
    return tensor


def _launch(op: Op) -> Launch:
    return op if op.program is None else op.program


def _as_they_get_ready(after: Mapping[Node, set[Node]]) -> list[Node]:
    """First come, first served, as TensorFlow's executor takes a GPU's ops."""
    missing, followers = {node: len(sources) for node, sources in after.items()}, _followers(after)
    order = [node for node, count in missing.items() if not count]
    for node in order:
        for follower in followers[node]:
            missing[follower] -= 1
            if not missing[follower]:
                order.append(follower)
    assert len(order) == len(after), "the step's graph has a cycle"
    return order


def _followers(after: Mapping[Node, Iterable[Node]]) -> dict[Node, list[Node]]:
    followers = collections.defaultdict(list)
    for node, sources in after.items():
        for source in sources:
            followers[source].append(node)
    return followers
