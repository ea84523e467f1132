"""Finds, from a trace on the global batch, what a micro-batch can have of each tensor.

It has its own rows of one, or its term of a sum over the rows, or else the whole of it. A second
trace, on a micro-batch, shows which constants only repeat one row, and what is inside a span.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import spans
from trainer.base.spans import Kind, Span
from trainer.engine.graph import meetings, op_types, row_rules, strided_slices
from trainer.engine.graph.row_rules import Counts, Demand, Flow, RowAxis, Sizes


class Layout(NamedTuple):
    rows: RowAxis | None = None
    is_sum: bool = False  # over the micro-batches, of which each has a term
    is_free: bool = False  # it has rows, and any micro-batch can compute all of them alone
    of_data: bool = False
    of_weights: bool = False


class Declared(NamedTuple):
    """A result of a span, which the micro-batch's trace has as it is needed."""

    tensor: tf.Tensor  # in that trace
    span: Span | None = None  # in that trace too, if it has inputs
    inputs: Sequence[tuple[tf.Tensor, RowAxis | None]] = ()  # of the global one, and their rows


class Layouts:
    def __init__(
        self,
        whole: tf.Graph,
        own: tf.Graph,
        sizes: tuple[int, int],
        arguments: Mapping[str, Layout],
        flow_of_container: Callable[[tf.Operation], Flow | None],
    ) -> None:
        """`sizes` are the rows of the two traces. The other layouts follow from the arguments'."""
        (self.batch_size, self.rows), self._found = sizes, dict(arguments)
        self._flow_of_container = flow_of_container
        self._whole, self._namesakes = whole, {op.name: op for op in own.get_operations()}
        self._spans = dict(_paired_results(spans.of_graph(whole), spans.of_graph(own)))
        declaring = (s for s in spans.of_graph(own) if s.kind is not Kind.USER_GRADIENT)
        self.in_spans = {op for span in declaring for op in span.ops}  # of the micro-batch's trace
        self.flows: dict[tf.Operation, Flow] = {}
        self.declared: dict[str, Declared] = {}
        self.linear_in: dict[tf.Operation, list[int]] = {}  # the inputs of which it takes terms

    def of(self, tensor: tf.Tensor) -> Layout:
        if tensor.name not in self._found:
            pair = self._spans.get(tensor.name)
            found = (pair and self._of_span(tensor, *pair)) or self._of_op(tensor)
            self._found[tensor.name] = found
        return self._found[tensor.name]

    def give(self, tensor: tf.Tensor, layout: Layout) -> None:
        self._found[tensor.name] = layout

    def namesake(self, op: tf.Operation) -> tf.Operation | None:
        """The op of that name in the micro-batch's trace, which need not be the same."""
        return self._namesakes.get(op.name)

    def own_shape(self, tensor: tf.Tensor, rows: RowAxis | None) -> tf.TensorShape:
        if rows is None or tensor.dtype == tf.variant or tensor.shape.rank is None:
            return tensor.shape
        dims = tensor.shape.as_list()
        if dims[rows.axis] is not None:
            dims[rows.axis] = dims[rows.axis] // self.batch_size * self.rows
        return tf.TensorShape(dims)

    def rows_like(self, tensor: tf.Tensor, own: tf.Tensor) -> RowAxis | None:
        """The layout in which this tensor has the shape that the micro-batch's trace gave it."""
        found = self.of(tensor).rows
        if found and self.own_shape(tensor, found).is_compatible_with(own.shape):
            return found
        return self._shrunk_axis(tensor, own)

    def can_cut(self, tensor: tf.Tensor, rows: Demand) -> bool:
        if not isinstance(rows, RowAxis) or self.of(tensor).rows == rows:
            return True
        if tensor.dtype == tf.variant:  # an empty list, here or outside a loop, has any layout
            return tensor.op.type in (*op_types.EMPTY_LISTS, "Placeholder") and bool(
                self.twin(tensor.op, [None])
            )
        size = tensor.shape[rows.axis] if (tensor.shape.rank or 0) > rows.axis else None
        return size is not None and size > 0 and size % (rows.copies * self.batch_size) == 0

    def twin(self, op: tf.Operation, outputs: Any) -> tf.Operation | None:
        """Its namesake, if that is the same op, and gives these outputs from the right inputs."""
        own = self.namesake(op)
        if own is None or own.type != op.type or len(own.inputs) != len(op.inputs):
            return None
        shapes = map(self.own_shape, op.outputs, outputs)
        fits = len(own.outputs) == len(op.outputs) and all(
            shape.is_compatible_with(each.shape) and tensor.dtype == each.dtype
            for shape, tensor, each in zip(shapes, op.outputs, own.outputs, strict=True)
        )
        return own if fits and _settings(op) == _settings(own) else None

    def same_size(self, op: tf.Operation) -> tf.Tensor | None:
        """Its namesake, if both take the same entries from shapes that may differ in their rows."""
        own = self.namesake(op)
        if own is None or not op.type == own.type == "StridedSlice":
            return None
        value, other = _sizes_taken(op), _sizes_taken(own)
        return own.outputs[0] if value is not None and np.array_equal(value, other) else None

    def _shrunk_axis(self, tensor: tf.Tensor, own: tf.Tensor) -> RowAxis | None:
        if not tensor.shape.rank or tensor.shape.rank != own.shape.rank:
            return None
        pairs = list(zip(tensor.shape, own.shape, strict=True))
        changed = [axis for axis, (big, small) in enumerate(pairs) if big != small]
        if len(changed) != 1 or None in pairs[changed[0]]:
            return None
        (big, small), size = pairs[changed[0]], self.batch_size
        return RowAxis(changed[0]) if big % size == 0 and big // size * self.rows == small else None

    def _of_op(self, tensor: tf.Tensor) -> Layout:
        op = tensor.op
        if op.type in op_types.PASS_EACH_INPUT:
            return self.of(op.inputs[tensor.value_index])._replace(is_sum=False, is_free=False)
        given = [self.of(each) for each in op.inputs]
        plain = Layout(
            of_data=any(each.of_data for each in given) and op.type not in op_types.OF_SHAPES,
            of_weights=any(each.of_weights for each in given) or op.type == "ReadVariableOp",
        )
        has_rows = any(each.rows for each in given)
        if op.type in op_types.OF_SHAPES:
            return plain
        if not has_rows and (terms := self._terms(op, given)):
            self.linear_in[op] = terms
            return plain._replace(is_sum=True)
        if rows := self._repeated_row(tensor):
            return Layout(rows, is_free=True)
        has_work = self._cuts_anew(op, given) is not None or (is_container(op) and plain.of_data)
        is_free = not has_work and all(each.is_free for each in given if each.rows)
        flow = self.flows.get(op) or self._flow(op, given)
        if flow is None or (flow.reduction and is_free):
            return plain
        self.flows[op] = flow
        if flow.reduction:
            return plain._replace(is_sum=flow.reduction in op_types.SUMS)
        rows = flow.outputs[tensor.value_index]
        return plain._replace(rows=rows, is_free=is_free and bool(rows))

    def _flow(self, op: tf.Operation, given: list[Layout]) -> Flow | None:
        if is_container(op):
            return self._flow_of_container(op)
        choices = [(n, each.rows) for n, each in enumerate(given) if each.rows]
        choices.sort(key=lambda choice: given[choice[0]].is_free)
        if (index := self._cuts_anew(op, given)) is not None and not choices:
            choices = [(index, RowAxis(0))]
        for index, rows in choices:
            flow = row_rules.flow(op, index, rows, self.batch_size)
            if flow and self._can_run(op, flow):
                return flow
        return None if choices else self._of_sizes_alone(op)

    def _can_run(self, op: tf.Operation, flow: Flow) -> bool:
        if not all(map(self.can_cut, op.inputs, flow.inputs)):
            return False
        if flow.reduction and not meetings.can_travel(op.outputs[0]):
            return False
        is_known = Sizes.OF_OUTPUT not in flow.inputs or op.outputs[0].shape.is_fully_defined()
        return (is_known and Sizes.AS_TRACED not in flow.inputs) or bool(
            self.twin(op, flow.outputs)
        )

    def _cuts_anew(self, op: tf.Operation, given: list[Layout]) -> int | None:
        """The input to divide again after a meeting, as the model's weights now work on it."""
        if any(each.rows and not each.is_free for each in given):
            return None
        if not any(each.of_weights and not each.of_data for each in given):
            return None
        return next(
            (n for n, t in enumerate(op.inputs) if given[n].of_data and self._has_rows(t)), None
        )

    def _has_rows(self, tensor: tf.Tensor) -> bool:
        """Whether its first axis is the batch's, and is not just as long, as channels may be."""
        own = self.namesake(tensor.op)
        if own is None or len(own.outputs) <= tensor.value_index:
            return self.can_cut(tensor, RowAxis(0))
        return self._shrunk_axis(tensor, own.outputs[tensor.value_index]) == RowAxis(0)

    def _terms(self, op: tf.Operation, given: list[Layout]) -> list[int]:
        """The inputs in which it is linear, if one of them is a sum over the rows."""
        numbers = list(range(len(given)))
        if op.type in op_types.PRODUCTS:
            return [n for n in numbers if given[n].is_sum][:1]
        terms = numbers[op_types.ADDITIVE.get(op.type, slice(0))]
        if not any(given[n].is_sum for n in terms):
            return []
        result = op.outputs[0].dtype
        rounds = op.type == "Mean" or (op.type == "Cast" and op.inputs[0].dtype.is_floating)
        return terms if result.is_floating or (result.is_integer and not rounds) else []

    def _of_sizes_alone(self, op: tf.Operation) -> Flow | None:
        """An op that makes an axis as long as the batch, along which all is alike."""
        own = self.namesake(op)
        rows = (
            own and own.outputs and op.outputs and self._shrunk_axis(op.outputs[0], own.outputs[0])
        )
        if not rows:
            return None
        inputs: list[Demand]
        if op.type == "Fill" or op.type in op_types.UNSEEDED_BY_SHAPE:
            inputs = [Sizes.OF_OUTPUT, *[None] * (len(op.inputs) - 1)]
        elif op.type in ("BroadcastTo", "Tile") and op.inputs[0].shape.rank is not None:
            axis = rows.axis + op.inputs[0].shape.rank - op.outputs[0].shape.rank
            if axis >= 0 and op.inputs[0].shape[axis] != 1:
                return None
            is_known = op.type == "Tile" and tf.get_static_value(op.inputs[1]) is not None
            sizes = Sizes.AS_TRACED if op.type == "Tile" else Sizes.OF_OUTPUT
            inputs = [None, Counts([rows.axis]) if is_known else sizes]
        else:
            return None
        return flow if self._can_run(op, flow := Flow(inputs, [rows])) else None

    def _repeated_row(self, tensor: tf.Tensor) -> RowAxis | None:
        """Where it and its namesake are constants that differ only in their number of rows."""
        own = self.namesake(tensor.op)
        if own is None or not {own.type, tensor.op.type} <= {"Const", "Fill"}:
            return None
        (namesake,) = own.outputs
        if not (rows := self._shrunk_axis(tensor, namesake)) or tensor.dtype != namesake.dtype:
            return None
        big, small = (_constant(each) for each in (tensor, namesake))
        if big is None or small is None:
            return None
        first = np.take(big, [0], rows.axis) if np.ndim(big) else big
        if not (np.all(big == first) and np.all(small == first)):
            return None
        self.declared[tensor.name] = Declared(namesake)
        return rows

    def _of_span(self, tensor: tf.Tensor, span: Span, number: int) -> Layout | None:
        """None if the span's word does not hold here, as when its rows are on another axis."""
        results = _results(span)
        own, is_averaged = results[number], number >= len(results) - len(span.averaged)
        if span.kind is Kind.OWN_ROWS:
            axis = span.axes[number] if span.axes else None
            rows = None if axis is None else RowAxis(axis)
            if not span.axes or not self.own_shape(tensor, rows).is_compatible_with(own.shape):
                return None
            self.declared[tensor.name] = Declared(own)
            return Layout(rows, is_free=bool(rows))
        inputs = [(each, self.rows_like(each, twin)) for each, twin in self._inputs_of(span)]
        axes = {rows for each, rows in inputs if rows and self.of(each).of_data}
        if len(axes) != 1 or (rows := axes.pop()).axis:
            return None
        inputs = [(each, rows if found and not found.axis else found) for each, found in inputs]
        result = None if is_averaged or span.kind is Kind.GLOBAL else rows
        has_axis = not result or (tensor.shape.rank and tensor.shape[0] != own.shape[0])
        fits = self.own_shape(tensor, result).is_compatible_with(own.shape) if has_axis else False
        is_open = result and tensor.shape.rank and tensor.shape[0] is own.shape[0] is None
        if not (fits or is_open) or not all(self.can_cut(*pair) for pair in inputs):
            return None
        self.declared[tensor.name] = Declared(own, span, inputs)
        of_weights = any(self.of(each).of_weights for each, _ in inputs)
        return Layout(result, is_sum=is_averaged, of_data=True, of_weights=of_weights)

    def _inputs_of(self, span: Span) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
        """What the span reads in the micro-batch's trace, each after its global namesake."""
        read = {t.name: t for op in span.ops for t in op.inputs if t.op not in span.ops}
        for name, own in read.items():
            try:
                tensor = self._whole.get_tensor_by_name(name)
            except KeyError:
                continue
            # A layer that is called twice goes on from its own micro-batch's statistics.
            if not (self.of(tensor).is_sum and name in self.declared):
                yield tensor, own


def is_container(op: tf.Operation) -> bool:
    return op.type.removeprefix("Stateless").removeprefix("Stateful") in CONTAINERS


CONTAINERS = ("Case", "If", "PartitionedCall", "While")
_OF_A_TRACE = ("_", "output_shapes", "seed", "shape")


def _settings(op: tf.Operation) -> dict[str, Any]:
    attributes = op.node_def.attr.items()
    return {
        name: value
        for name, value in attributes
        if not (name.startswith(_OF_A_TRACE) or value.HasField("func") or value.list.func)
    }


def _sizes_taken(op: tf.Operation) -> Any:
    vector = op.inputs[0]
    if not vector.dtype.is_integer or vector.shape.rank != 1:
        return None
    sizes, places = tf.get_static_value(vector), strided_slices.picked(op)
    return None if sizes is None or places is None else sizes[places].reshape(op.outputs[0].shape)


def _constant(tensor: tf.Tensor) -> Any:
    return tf.get_static_value(tensor.op.inputs[1] if tensor.op.type == "Fill" else tensor)


def _results(span: Span) -> list[Any]:
    return [*tf.nest.flatten(span.outputs), *span.averaged]


def _is_looked_into(span: Span) -> bool:
    """As by a tape, whose gradient through a batch norm would not be that of one micro-batch."""
    results = set(map(id, _results(span)))
    inner = (each for op in span.ops for each in op.outputs if id(each) not in results)
    return any(user not in span.ops for each in inner for user in each.consumers())


def _paired_results(whole: list[Span], own: list[Span]) -> Iterator[tuple[str, tuple[Span, int]]]:
    """For each result of a span of the global trace, the other trace's span and its number."""
    waiting: dict[Any, collections.deque[Span]] = collections.defaultdict(collections.deque)
    for span in own:
        waiting[span.kind, span.label, span.scope].append(span)
    for span in whole:
        twins = waiting[span.kind, span.label, span.scope]
        if span.kind is Kind.USER_GRADIENT or not twins:
            continue
        twin = twins.popleft()
        if span.averaged and _is_looked_into(span):
            continue
        pairs = zip(_results(span), _results(twin), strict=False)
        for number, (result, other) in enumerate(pairs):
            is_made = all(map(tf.is_symbolic_tensor, (result, other))) and result.op in span.ops
            if is_made and len(_results(span)) == len(_results(twin)):
                yield result.name, (twin, number)
