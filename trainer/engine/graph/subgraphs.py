"""Makes segments: functions of some ops of a traced function's graph."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import internals
from trainer.engine.graph.global_sums import MARK

_OPAQUE = (tf.resource, tf.string, tf.variant)  # these cannot pass in or out of a compiled function
FEWEST_COMPILED_OPS = 4  # fewer cost less by themselves than a program's launch does
_OF_SHAPE: dict[str, Callable[[list[int]], Any]] = {
    "Shape": list,
    "ShapeN": list,
    "Size": np.prod,
    "Rank": len,
}


Values = dict[str, Any]  # of one call, by the names of tensors in the traced graph
Optimize = Callable[[Any, Sequence[str]], Any]  # of a `GraphDef` and the nodes that must stay


class Place(NamedTuple):
    device: str  # empty for the caller's
    compilable: bool


class Segment(NamedTuple):
    device: str
    inputs: list[str]  # the names of tensors in the traced graph
    outputs: list[str]
    function: Any
    is_compiled: bool

    def run(self, values: Values) -> list[tf.Tensor]:
        """Adds its outputs to the values."""
        with tf.device(self.device) if self.device else contextlib.nullcontext():
            made = self.function(*(values[name] for name in self.inputs))
        values.update(zip(self.outputs, made, strict=True))
        return made


class Subgraphs:
    def __init__(
        self,
        traced: Any,
        results: Sequence[tf.Tensor],
        optimize: Optimize | None,
        after_sums: bool = False,
    ) -> None:
        """`optimize` is applied to each segment now, in place of TensorFlow's own work later.

        With `after_sums`, every global sum is given, and only the results are wanted.
        """
        self._optimize = optimize
        self._traced, graph = traced, traced.graph
        self._captured = {inner.name: outer for outer, inner in graph.captures}
        self._definition = graph.as_graph_def(add_shapes=True)
        self._nodes = {node.name: node for node in self._definition.node}
        given = {tensor.op for tensor in graph.inputs}
        given |= {op for op in graph.get_operations() if after_sums and op.type == MARK}
        ends = [*(tensor.op for tensor in results), *(() if after_sums else graph.control_outputs)]
        self.ops = _needed(graph, ends, given)
        # Each segment gets its own copy of these, as XLA must know shapes and axes to compile.
        self.repeated = _constants(self.ops)

    def compute_once(self, tensors: Iterable[tf.Tensor]) -> None:
        """These are to be a segment's outputs, so neither they nor their users are repeated."""
        once = {tensor.op for tensor in tensors} & self.repeated
        for op in self.ops:
            if op in self.repeated and not is_shape(op) and any(t.op in once for t in op.inputs):
                once.add(op)
        self.repeated -= once

    def inputs_of(self, members: Sequence[tf.Operation]) -> list[tf.Tensor]:
        inside = self._with_repeated(members)
        used = (t for op in inside if not is_shape(op) for t in op.inputs)
        return list({t.name: t for t in used if t.op not in inside}.values())

    def segment(
        self,
        place: Place,
        members: list[tf.Operation],
        ends: set[str],
        compiled: Callable[[Any], Any] | None,
    ) -> Segment:
        taken = self.inputs_of(members)
        handles = [tensor for tensor in taken if tensor.dtype == tf.resource]
        captured = {t.name: self._captured[t.name] for t in handles if t.name in self._captured}
        inputs = [tensor for tensor in taken if tensor.name not in captured]
        outputs = [tensor.name for op in members for tensor in op.outputs if tensor.name in ends]
        definition, new_names = self._definition_of(members, taken)
        wanted = [new_names.get(name, name) for name in outputs]
        if self._optimize:
            effects = [op.name for op in members if op.op_def.is_stateful]
            kept = [*(new_names[tensor.name] for tensor in taken), *wanted, *effects]
            definition = self._optimize(definition, kept)

        def run(*arguments: tf.Tensor) -> list[tf.Tensor]:
            # A loop keeps a value on the device that it comes from, so arguments are brought here.
            here = (each if each.dtype == tf.resource else tf.identity(each) for each in arguments)
            given = dict(zip((tensor.name for tensor in inputs), here, strict=True))
            for variable in self._traced.variables:
                if any(variable.handle is handle for handle in captured.values()):
                    internals.note_read(variable)
            given |= {name: tf.convert_to_tensor(handle) for name, handle in captured.items()}
            mapped = {new_names[name]: tensor for name, tensor in given.items()}
            return tf.graph_util.import_graph_def(definition, mapped, wanted, name="") or []

        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
        function = plain = tf.function(run, autograph=False).get_concrete_function(*specs)
        if compiled and place.compilable and len(members) >= FEWEST_COMPILED_OPS:
            function = compiled(function)
        names = [tensor.name for tensor in inputs]
        return Segment(place.device, names, outputs, function, function is not plain)

    def _with_repeated(self, members: Sequence[tf.Operation]) -> dict[tf.Operation, None]:
        found, waiting = dict.fromkeys(members), list(members)
        while waiting:
            op = waiting.pop()
            for source in () if is_shape(op) else (tensor.op for tensor in op.inputs):
                if source in self.repeated and source not in found:
                    found[source] = None
                    waiting.append(source)
        return found

    def _definition_of(
        self, members: Sequence[tf.Operation], taken: Iterable[tf.Tensor]
    ) -> tuple[Any, dict[str, str]]:
        """A graph of these ops, and the name in it of each tensor that they do not make."""
        definition = type(self._definition)(versions=self._definition.versions)
        new_names = {}

        def stand_in(tensor: tf.Tensor, op: str) -> Any:
            node = definition.node.add(name=f"{tensor.op.name}/{op}_{tensor.value_index}", op=op)
            node.attr["dtype"].type = tensor.dtype.as_datatype_enum
            new_names[tensor.name] = f"{node.name}:0"
            return node

        for tensor in taken:
            stand_in(tensor, "Placeholder").attr["shape"].shape.CopyFrom(tensor.shape.as_proto())
        copied = {op: not is_shape(op) for op in self._with_repeated(members)}
        for op in (op for op, whole in copied.items() if not whole):
            for source, tensor in zip(op.inputs, op.outputs, strict=True):
                value = np.array(_OF_SHAPE[op.type](source.shape.as_list()), tensor.dtype.name)
                stand_in(tensor, "Const").attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
        for op in (op for op, whole in copied.items() if whole):
            node = definition.node.add()
            node.CopyFrom(self._nodes[op.name])
            node.ClearField("device")  # the segment is called on it
            node.attr.pop("_class", None)
            names = (new_names.get(tensor.name, tensor.name) for tensor in op.inputs)
            node.input[:] = [name.removesuffix(":0") for name in names]  # as Grappler expects
            node.input.extend(f"^{each.name}" for each in op.control_inputs if copied.get(each))
        if any(a.HasField("func") or a.list.func for n in definition.node for a in n.attr.values()):
            definition.library.CopyFrom(self._definition.library)
        return definition, new_names


def _needed(
    graph: tf.Graph, ends: Iterable[tf.Operation], given: Collection[tf.Operation]
) -> list[tf.Operation]:
    """The ops on the way from those that are given to the `ends`, each after its inputs."""
    needed, waiting = set(), list(ends)
    while waiting:
        op = waiting.pop()
        if op not in needed and op not in given:
            needed.add(op)
            waiting += [*op.control_inputs, *([] if is_shape(op) else (t.op for t in op.inputs))]
    # They are in the order of their making, except that recomputed ops come after their users.
    ordered: dict[tf.Operation, None] = {}
    waiting = [op for op in reversed(graph.get_operations()) if op in needed]
    while waiting:
        op = waiting[-1]
        sources = (*op.control_inputs, *(tensor.op for tensor in op.inputs))
        if missing := [source for source in sources if source in needed and source not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return [op for op in ordered if op.type != "NoOp"]


def is_shape(op: tf.Operation) -> bool:
    return op.type in _OF_SHAPE and all(tensor.shape.is_fully_defined() for tensor in op.inputs)


def _constants(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    found = set()
    for op in ops:
        is_pure = not op.op_def.is_stateful and op.type not in ("PyFuncStateless", MARK)
        if is_shape(op) or (is_pure and all(tensor.op in found for tensor in op.inputs)):
            found.add(op)
    return found


def grouped(
    ops: Sequence[tf.Operation], places: dict[tf.Operation, Place]
) -> list[tuple[Place, list[tf.Operation]]]:
    """Groups of ops with one place each, in an order in which they can run.

    `places` has those of earlier ops, and any that are decided already. It gains the others.
    """
    stages: dict[tf.Operation, int] = {}
    before = {op: [*(tensor.op for tensor in op.inputs), *op.control_inputs] for op in ops}
    after = collections.defaultdict(list)
    for op in ops:
        place = places[op] = places.get(op) or _place(op, places)
        sources = [source for source in before[op] if source in stages]
        stages[op] = max((stages[s] + (places[s] != place) for s in sources), default=0)
        for source in sources:
            after[source].append(op)
    # An op joins its first users, or every dropout mask would be made at the start and kept.
    for op in reversed(ops):
        first = min((stages[user] for user in after[op]), default=stages[op])
        if all(places[user] == places[op] for user in after[op] if stages[user] == first):
            stages[op] = first
    groups = collections.defaultdict(list)
    for op in ops:
        groups[stages[op], places[op]].append(op)
    return [(place, groups[stage, place]) for stage, place in sorted(groups)]


def _place(op: tf.Operation, earlier: dict[tf.Operation, Place]) -> Place:
    def may_vary(tensor: tf.Tensor) -> bool:  # XLA would compile anew for each of its shapes
        from_outside = tensor.op in earlier and not earlier[tensor.op].compilable
        return from_outside and not tensor.shape.is_fully_defined()

    is_opaque = any(tensor.dtype in _OPAQUE for tensor in (*op.inputs, *op.outputs))
    return Place(_short(op.device), not is_opaque and not any(map(may_vary, op.inputs)))


@functools.cache
def _short(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index or 0}" if spec.device_type else ""
