"""A traced function as one flat graph: calls, loops and branches are opened, in every depth."""

import functools
import graphlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.audit import kernels
from trainer.audit.ops import ARGUMENT, BARRIER, CALLBACKS, MERGE, Loop, Op, Spec, Tensor

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_OF_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "VariableShape")
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape")
_LARGEST_FOLDED = 100 << 10  # TensorFlow's optimiser makes no larger constant


class FunctionCall(NamedTuple):
    name: str
    function: str
    specs: tuple[Spec, ...]


class XlaCall(NamedTuple):
    """A call of an XLA program from outside any."""

    name: str  # as `Op.program` has it
    function: Any  # its FunctionDef
    inputs: Sequence[Tensor]
    device: str
    stand_in: str  # the device that TensorFlow has for that one
    loops: tuple[Loop, ...]


class _Place(NamedTuple):
    """What the ops of a function inherit from its call."""

    prefix: str
    device: str
    compiled_for: str | None
    program: str | None
    waits: tuple[Op, ...] = ()
    loops: tuple[Loop, ...] = ()
    written: tuple[int, ...] = ()

    def op(self, name: str, kind: str, inputs: list[Tensor], outputs: list[Spec]) -> Op:
        op = Op(name, kind, self.device, inputs, outputs, None, self.compiled_for)
        op.program, op.waits, op.loops, op.written = self[3:]
        return op

    def after(self, ops: Sequence[Op]) -> Op:
        """A barrier. It is in no list of ops, and is reached by the `waits` of those after it."""
        return self._replace(waits=(*self.waits, *ops)).op(self.prefix, BARRIER, [], [])


class _Node(NamedTuple):
    proto: Any
    outputs: list[Spec]
    inputs: list[tuple[str, int]]  # each one's node and port
    controls: list[str]
    number: int  # in its function


class Program:
    """`ops` has those that a step runs, each after its inputs. Names are as TensorFlow inlines."""

    def __init__(
        self,
        function: Any,
        argument_devices: Sequence[str],
        home: str,
        compiled: bool,
        stands_for: Mapping[str, str],
    ) -> None:
        """`argument_devices` is for the concrete function's own arguments, not its captures."""
        graph = function.graph.as_graph_def(add_shapes=True)
        self._library = {f.signature.name: f for f in graph.library.function}
        self._bodies: dict[str, tuple[list[_Node], list[tuple[str, int]]]] = {}
        self._stands_for = stands_for
        self._roots: list[Op] = []
        self.traced: list[Op] = []  # those that nothing needs too
        self.calls: list[FunctionCall] = []
        self.xla_calls: list[XlaCall] = []
        self.captured = list(function.captured_inputs)
        self.results: dict[str, list[Tensor]] = {}  # by the name of an op, a call or a loop

        devices = [*argument_devices, *(tensor.device for tensor in function.captured_inputs)]
        home = self.device(home, home)
        self.arguments = [
            self._add(Op(t.op.name, ARGUMENT, self.device(device, home), [], [spec_of(t)]))[0].op
            for t, device in zip(function.inputs, devices, strict=True)
        ]
        # By the identity of the tensor or handle that was captured.
        self.captures = dict(
            zip(
                map(id, function.captured_inputs),
                self.arguments[len(argument_devices) :],
                strict=True,
            )
        )
        known = {op.name: [Tensor(op, 0)] for op in self.arguments}
        if compiled:
            inputs = [Tensor(op, 0) for op in self.arguments]
            self._note_xla_call(function.function_def, inputs, _Place("", home, home, ""))
        nodes = self._parse([node for node in graph.node if node.name not in known], [])[0]
        self._walk(nodes, known, _Place("", home, *((home, "") if compiled else (None, None))))
        self._roots += [known[t.op.name][t.value_index].op for t in function.outputs]
        self.ops = self._needed()

    def device(self, spelled: str, inherited: str) -> str:
        name = _short(spelled) or inherited
        return self._stands_for.get(name, name)

    def _walk(self, nodes: list[_Node], known: dict[str, list[Tensor]], place: _Place) -> None:
        ends: dict[str, Op] = {}
        for node in nodes:
            proto, name = node.proto, place.prefix + node.proto.name
            inputs = [known[source][port] for source, port in node.inputs]
            device = self.device(proto.device, place.device) if proto.device else place.device
            waits = (*place.waits, *(ends[each] for each in node.controls if each in ends))
            inner = place._replace(
                prefix=f"{name}/", device=device, waits=waits, written=(*place.written, node.number)
            )
            roots, op = len(self._roots), None
            if proto.op in _CALLS or proto.op in self._library:
                made = self._call(node, inputs, inner)
            elif proto.op in ("While", "StatelessWhile"):
                made = self._loop(node, inputs, inner)
            elif proto.op in ("If", "StatelessIf", "Case", "StatelessCase"):
                made = self._branches(node, inputs, inner)
            else:
                op = inner.op(name, proto.op, inputs, node.outputs)
                op.node = proto
                op.folded = _folds(op)
                if op.type == "ReadVariableOp" and not proto.device:  # a read asks for no device
                    op.asked = inputs[0].source().op.asked
                if op.type == "EnsureShape":  # often all that is known of a callback's result
                    inputs[0].op.outputs[inputs[0].port] = op.outputs[0]
                if "_class" in proto.attr:
                    beside = proto.attr["_class"].list.s[0].decode().removeprefix("loc:@")
                    op.colocated = next((tensor.op for tensor in known.get(beside, ())), None)
                made = self._add(op)
            known[proto.name] = self.results[name] = made
            ends[proto.name] = op or inner.after([*self._roots[roots:], *(t.op for t in made)])

    def _call(self, node: _Node, inputs: list[Tensor], place: _Place) -> list[Tensor]:
        proto = node.proto
        name = proto.attr["f"].func.name if proto.op in _CALLS else proto.op
        self.calls.append(FunctionCall(place.prefix, name, tuple(tensor.spec for tensor in inputs)))
        marks = (proto.attr, self._library[name].attr)
        compiles = any("_XlaMustCompile" in attr and attr["_XlaMustCompile"].b for attr in marks)
        if compiles and not place.compiled_for:
            place = place._replace(compiled_for=place.device, program=place.prefix)
            self._note_xla_call(self._library[name], inputs, place)
        return self._inline(name, inputs, place._replace(waits=(place.after([]),)))

    def _note_xla_call(self, function: Any, inputs: list[Tensor], place: _Place) -> None:
        real = {gpu: cpu for cpu, gpu in self._stands_for.items()}.get(place.device, place.device)
        call = XlaCall(place.prefix, function, inputs, place.device, real, place.loops)
        self.xla_calls.append(call)

    def _loop(self, node: _Node, inputs: list[Tensor], place: _Place) -> list[Tensor]:
        body, condition = (node.proto.attr[part].func.name for part in ("body", "cond"))
        changes, roots = self._changes(body), len(self._roots)
        start = place.after([tensor.op for tensor in inputs])
        loop = Loop(inputs, place.after([start]))
        place = place._replace(waits=(start,), loops=(*place.loops, loop))
        carried = [
            self._merge(f"{place.prefix}merge_{i}", [tensor], spec, place) if changes[i] else tensor
            for i, (tensor, spec) in enumerate(zip(inputs, node.outputs, strict=True))
        ]
        (loop.condition,) = self._inline(condition, carried, place, "cond/")
        self._roots.append(loop.condition.op)
        results = self._inline(body, carried, place, "body/")
        for merged, result, changed in zip(carried, results, changes, strict=True):
            if changed:
                merged.op.inputs.append(result)
                loop.carried.add(merged.op)
        loop.end.waits = (start, *self._roots[roots:], *(tensor.op for tensor in results))
        loop.end.loops = place.loops
        return carried

    def _branches(self, node: _Node, inputs: list[Tensor], place: _Place) -> list[Tensor]:
        attr = node.proto.attr
        if "branches" in attr:
            names = {f"branch{i}/": f.name for i, f in enumerate(attr["branches"].list.func)}
        else:
            names = {f"{part}/": attr[f"{part}_branch"].func.name for part in ("then", "else")}
        self._roots.append(inputs[0].op)
        place = place._replace(waits=(place.after([inputs[0].op]),))
        results = [self._inline(name, inputs[1:], place, part) for part, name in names.items()]
        return [
            self._merge(f"{place.prefix}merge_{i}", [result[i] for result in results], spec, place)
            for i, spec in enumerate(node.outputs)
        ]

    def _merge(self, name: str, inputs: list[Tensor], spec: Spec, place: _Place) -> Tensor:
        return self._add(place.op(name, MERGE, inputs, [spec]))[0]

    def _inline(
        self, function: str, inputs: list[Tensor], place: _Place, part: str = ""
    ) -> list[Tensor]:
        arguments = self._library[function].signature.input_arg
        known = {arg.name: [tensor] for arg, tensor in zip(arguments, inputs, strict=True)}
        nodes, returned = self._body(function)
        self._walk(nodes, known, place._replace(prefix=place.prefix + part))
        return [known[source][port] for source, port in returned]

    def _changes(self, body: str) -> list[bool]:
        """For each variable of a loop, whether the body returns anything but what it was given."""
        nodes, returned = self._body(body)
        copies = {node.proto.name: node.inputs[0] for node in nodes if node.proto.op == "Identity"}
        changes = []
        for argument, result in zip(self._library[body].signature.input_arg, returned, strict=True):
            while result[0] in copies:
                result = copies[result[0]]
            changes.append(result[0] != argument.name)
        return changes

    def _body(self, function: str) -> tuple[list[_Node], list[tuple[str, int]]]:
        if function not in self._bodies:  # every tower calls the same micro-batch
            found = self._library[function]
            returned = [found.ret[output.name] for output in found.signature.output_arg]
            self._bodies[function] = self._parse(found.node_def, returned)
        return self._bodies[function]

    def _parse(
        self, protos: Sequence[Any], returned: Sequence[str]
    ) -> tuple[list[_Node], list[tuple[str, int]]]:
        """A graph writes an input as `node:port`, and a function as `node:argument:index`."""
        outputs, first_ports = {}, {}
        for proto in protos:
            callee = self._library.get(proto.op)
            dtypes: list[int] = []
            for argument in (
                callee.signature if callee else kernels.definition(proto.op)
            ).output_arg:
                first_ports[proto.name, argument.name] = len(dtypes)
                dtypes += kernels.dtypes_of(argument, proto)
            shapes = list(map(shape_of, proto.attr["_output_shapes"].list.shape))
            shapes += [None] * (len(dtypes) - len(shapes))
            outputs[proto.name] = list(map(Spec, map(tf.as_dtype, dtypes), shapes))

        def edge(spelled: str) -> tuple[str, int]:
            name, *rest = spelled.split(":")
            first = first_ports[name, rest[0]] if len(rest) == 2 else 0
            return name, first + int(rest[-1] if rest else 0)

        nodes = {
            proto.name: _Node(
                proto,
                outputs[proto.name],
                [edge(each) for each in proto.input if not each.startswith("^")],
                [each[1:] for each in proto.input if each.startswith("^")],
                number,
            )
            for number, proto in enumerate(protos)
        }
        needs = {
            name: [*(source for source, _ in node.inputs), *node.controls]
            for name, node in nodes.items()
        }
        order = graphlib.TopologicalSorter(needs).static_order()
        return [nodes[name] for name in order if name in nodes], list(map(edge, returned))

    def _add(self, op: Op) -> list[Tensor]:
        self.traced.append(op)
        if op.node and op.type not in _READS and kernels.definition(op.type).is_stateful:
            self._roots.append(op)
        return [Tensor(op, port) for port in range(len(op.outputs))]

    def _needed(self) -> list[Op]:
        needed, waiting = set(), list(self._roots)
        while waiting:
            op = waiting.pop()
            if op not in needed:
                needed.add(op)
                for tensor in [] if op.folded else op.inputs:
                    tensor.op.users.append((op, tensor.port))
                    waiting.append(tensor.op)
        return [op for op in self.traced if op in needed]


def shape_of(proto: Any) -> tuple[int, ...] | None:
    sizes = tuple(dimension.size for dimension in proto.dim)
    return None if proto.unknown_rank or -1 in sizes else sizes


def spec_of(tensor: tf.Tensor | tf.TensorSpec | tf.Variable) -> Spec:
    return Spec(tensor.dtype, tuple(tensor.shape) if tensor.shape.is_fully_defined() else None)


def _folds(op: Op) -> bool:
    if op.type == "Const":
        return True
    if op.type in _OF_SHAPE:
        return all(tensor.spec.shape is not None for tensor in op.inputs)
    return (
        bool(op.inputs)
        and all(tensor.op.folded for tensor in op.inputs)
        and op.type not in CALLBACKS
        and not kernels.definition(op.type).is_stateful
        and all(spec.bytes <= _LARGEST_FOLDED for spec in op.outputs)
    )


@functools.cache
def _short(spelled: str) -> str | None:
    """None for a request that names no kind of device, such as a job alone."""
    spec = tf.DeviceSpec.from_string(spelled)
    return f"{spec.device_type}:{spec.device_index or 0}" if spec.device_type else None
