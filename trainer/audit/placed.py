"""Reads the graphs that TensorFlow placed. They have no shapes, which come from the traced ops."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainer.audit.ops import Crossing, Op, Placement, Spec, Tensor
from trainer.audit.program import Program, shape_of
from trainer.base import device_names

_SENDS, _RECEIVES = ("_Send", "_HostSend"), ("_Recv", "_HostRecv")
_ARGUMENTS = ("_Arg", "_DeviceArg")
_PASSING = ("Identity", "Enter", "Switch", "Merge", "Exit", "NextIteration", "Snapshot", "LoopCond")
_NO_WORK = {*_SENDS, *_RECEIVES, *_ARGUMENTS, *_PASSING, "_Retval", "_DeviceRetval"}
_NO_WORK |= {"Const", "NoOp", "ControlTrigger", "PartitionedCall", "StatefulPartitionedCall"}
# What inlining and the optimiser add to the name that an op was traced with.
_ADDED = re.compile(r"(?<=/)_\d+/|ArithmeticOptimizer/[A-Za-z]+_")


def read(program: Program, collected: Sequence[Any]) -> Placement:
    """`collected` has a `FunctionGraphs` for each function that was placed with the loop."""
    graph = _Graph(program, collected)
    devices = {op: op.compiled_for or op.asked for op in program.traced}
    counts = collections.Counter(op.compiled_for for op in program.ops if op.computes)
    op_counts = collections.Counter({device: n for device, n in counts.items() if device})
    for node in graph.nodes.values():
        if node.op not in _NO_WORK:
            op_counts[device_names.short(node.device)] += 1
            if (op := graph.traced.get(_ADDED.sub("", node.name))) and not op.compiled_for:
                devices[op] = device_names.short(node.device)
    return Placement(devices, graph.crossings(devices), dict(op_counts))


class _Graph:
    """The partitions as one graph. It is empty when XLA holds the whole loop."""

    def __init__(self, program: Program, collected: Sequence[Any]) -> None:
        self._program = program
        self.traced = {op.name: op for op in program.traced}
        self.nodes: dict[str, Any] = {}
        self._arguments: dict[str, int] = {}
        for graphs in collected:
            before = graphs.pre_optimization_graph.node
            if any(node.name == "loop" or node.name.startswith("loop/") for node in before):
                self.nodes = {n.name: n for part in graphs.partition_graphs for n in part.node}
                self._arguments = {n.name: n.attr["index"].i for n in before if n.op in _ARGUMENTS}
        self._sends = {_channel(n): n for n in self.nodes.values() if n.op in _SENDS}
        self._followers = collections.defaultdict(list)
        for node in self.nodes.values():
            for edge in self._inputs(node):
                self._followers[edge.lstrip("^").partition(":")[0]].append(node)

    def crossings(self, devices: dict[Op, str]) -> list[Crossing]:
        depths, found = self._loop_depths(), []
        for receive in self.nodes.values():
            if receive.op not in _RECEIVES:
                continue
            send = self._sends[_channel(receive)]
            source, destination = (
                device_names.HOST
                if node.op.startswith("_Host")
                else device_names.short(node.device)
                for node in (send, receive)
            )
            dtype, each_step = tf.as_dtype(send.attr["T"].type), depths[send.name] > 0
            # An edge that only orders two ops sends an empty constant. It counts only where it
            # makes the host wait for a GPU.
            orders = re.fullmatch(r"(.*)/ctrl/_\d+", send.input[0])
            if orders and (device_names.kind(source), device_names.kind(destination)) == (
                "GPU",
                "CPU",
            ):
                name = f"the end of {_ADDED.sub('', orders[1])}"
                found.append(
                    Crossing(source, destination, name, Spec(dtype, (0,)), None, each_step)
                )
            if orders or source == destination:
                continue
            tensor, shape = self._by_maker(send.input[0])
            if tensor is None and shape is None:
                sender = device_names.short(send.device)
                taken = (t for t in self._taken_after(receive) if devices[t.source().op] == sender)
                tensor = next((t for t in taken if t.spec.dtype == dtype), None)
            spec = Spec(dtype, tensor.spec.shape if tensor else shape)
            name = _ADDED.sub("", send.input[0])
            found.append(Crossing(source, destination, name, spec, tensor, each_step))
        return found

    def _inputs(self, node: Any) -> Sequence[str]:
        return [self._sends[_channel(node)].name] if node.op in _RECEIVES else node.input

    def _by_maker(self, edge: str) -> tuple[Tensor | None, tuple[int, ...] | None]:
        """The traced tensor on this edge, or else the shape of the constant that it has become."""
        while True:
            name, _, port = edge.partition(":")
            node, results = self.nodes[name], self._program.results.get(_ADDED.sub("", name), [])
            if name in self._arguments:
                results = [Tensor(self._program.arguments[self._arguments[name]], 0)]
            if int(port or 0) < len(results):
                return results[int(port or 0)], None
            if node.op == "Const":
                return None, shape_of(node.attr["value"].tensor.tensor_shape)
            # Behind an Exit lies a loop's first value, not its result. A GPU adds transposes.
            passes = node.op in (*_PASSING, *_SENDS, *_RECEIVES) and node.op != "Exit"
            if not passes and not name.endswith("LayoutOptimizer"):
                return None, None
            edge = self._inputs(node)[0]

    def _taken_after(self, receive: Any) -> Iterator[Tensor]:
        """The traced inputs of the ops that take what is received: for a fused op's outputs."""
        reached, seen = list(self._followers[receive.name]), set()
        for node in reached:
            if node.op in _PASSING and node.name not in seen:
                seen.add(node.name)
                reached += self._followers[node.name]
            elif op := self.traced.get(_ADDED.sub("", node.name)):
                yield from op.inputs

    def _loop_depths(self) -> dict[str, int]:
        """How many loops are around each node's outputs."""
        depths = {name: 0 for name, node in self.nodes.items() if not self._inputs(node)}
        waiting = list(depths)
        while waiting:
            name = waiting.pop()
            for node in self._followers[name]:
                if node.name not in depths:
                    depths[node.name] = depths[name] + (node.op == "Enter") - (node.op == "Exit")
                    waiting.append(node.name)
        return depths


def _channel(node: Any) -> tuple[bytes, ...]:
    return tuple(node.attr[key].s for key in ("tensor_name", "send_device", "recv_device"))
