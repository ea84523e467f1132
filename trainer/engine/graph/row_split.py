"""Makes a micro-batch's trace compute its part of what a trace on the global batch computes.

The global trace says what is wanted, and is never run. Each of its ops that keeps the rows apart
has a twin in the micro-batch's trace, which is left as it is or given other inputs. The other ops
are copied, and micro-batches meet where one needs more than their own rows. So a step whose only
sum is its final mean keeps the graph that it was traced to, and any other is still one device's.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import graph_internals, internals, scopes, spans
from trainer.base.errors import UsageError
from trainer.base.spans import Kind
from trainer.engine.graph import control_flow, layouts, op_types, strided_slices
from trainer.engine.graph.control_flow import Argument, NeedsChange
from trainer.engine.graph.layouts import Layout, Layouts
from trainer.engine.graph.meetings import Meeting, MicroBatch, can_travel
from trainer.engine.graph.row_rules import Counts, Demand, RowAxis, Sizes

_MOST_FRAMES = 200_000  # a few for each op on the way from the loss back to the inputs
_WORDS = {"Max": "maximum", "Any": "maximum", "Min": "minimum", "All": "minimum"}


class _Term(NamedTuple):
    """Asks for a term whose sum over the micro-batches is the tensor."""

    exactly: bool


class RowSplit:
    """Its methods take tensors of the global trace, and give tensors of the micro-batch's.

    Call them while that is being traced. With no `micro_batch` it changes nothing, and raises
    `NeedsChange` where it would have to.
    """

    def __init__(
        self,
        graphs: tuple[tf.Graph, tf.Graph],
        sizes: tuple[int, int],
        arguments: Iterable[Argument],
        micro_batch: MicroBatch | None = None,
    ) -> None:
        """The global trace comes first among the `graphs`, and its rows among the `sizes`."""
        (self._whole, self._own), self.micro_batch = graphs, micro_batch
        self._arguments = {each.whole.name: each for each in arguments}
        given = {name: each.layout for name, each in self._arguments.items()}
        inside = functools.partial(RowSplit, sizes=sizes)
        self.layouts = Layouts(
            *graphs, sizes, given, lambda op: control_flow.flow(op, self, inside)
        )
        self.meetings: list[Meeting] = []
        self.has_moved_functions = False  # out of the global trace, which can then serve no other
        self._made: dict[Any, Any] = {}
        self._defined: dict[str, Callable[[], tf.Tensor]] = {}
        self._prefix = ""  # of the names of new ops

    def rows(self, tensor: tf.Tensor) -> tf.Tensor:
        """This micro-batch's rows, along the first axis."""
        with _deep_recursion():
            return self._as(tensor, RowAxis(0), tensor.op)

    def term(self, tensor: tf.Tensor, exactly: bool = False) -> tf.Tensor:
        """What this micro-batch adds to it. `exactly` keeps rounding from what is no sum."""
        with _deep_recursion():
            return self._as(tensor, _Term(exactly), tensor.op)

    def whole(self, tensor: tf.Tensor) -> tf.Tensor:
        """All of it, which is the same in every micro-batch."""
        with _deep_recursion():
            return self._as(tensor, None, tensor.op)

    def define(self, tensor: tf.Tensor, make: Callable[[], tf.Tensor]) -> None:
        """`make` is to give the whole of this tensor, which has no rows, when it is needed."""
        self.layouts.give(tensor, Layout(of_weights=True))
        self._defined[tensor.name] = make

    def made_of(self, tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
        """Every form in which these have been needed so far."""
        names = {tensor.name for tensor in tensors}
        return [v for key, v in self._made.items() if isinstance(key, tuple) and key[0] in names]

    def update_effects(self) -> None:
        """Has the ops that print or check values see those that the results were made from."""
        for op in self._whole.get_operations():
            twin = op.op_def.is_stateful and self.layouts.namesake(op)
            if not twin or twin.type != op.type or len(twin.inputs) != len(op.inputs):
                continue
            for index, (tensor, own) in enumerate(zip(op.inputs, list(twin.inputs), strict=True)):
                if self._made.get((tensor.name, type(None), None), own) is not own:
                    new = self._as(tensor, self.layouts.rows_like(tensor, own), op)
                    if _fits(new, own) and op not in self.layouts.flows:
                        graph_internals.replace_input(twin, index, new)

    def is_traced(self, tensor: tf.Tensor, rows: RowAxis | None, own: tf.Tensor) -> bool:
        """Whether `own` has these rows of the tensor, or all of it, with no change to its trace."""
        before, self.micro_batch = self.micro_batch, None
        try:
            with _deep_recursion():
                return self._as(tensor, rows, tensor.op) is own
        except NeedsChange:
            return False
        finally:
            self.micro_batch = before

    def layout(self, tensor: tf.Tensor) -> Layout:
        with _deep_recursion():
            return self.layouts.of(tensor)

    def _as(self, tensor: tf.Tensor, form: RowAxis | _Term | None, user: tf.Operation) -> Any:
        """`user` is the op that needs it. None asks for the whole of it."""
        key = tensor.name, type(form), form
        if key not in self._made:
            self._made[key] = self._make(tensor, form, user)
        return self._made[key]

    def _make(self, tensor: tf.Tensor, form: RowAxis | _Term | None, user: tf.Operation) -> Any:
        layout = self.layouts.of(tensor)
        if isinstance(form, _Term) and layout.is_sum:
            return self._term(tensor, form)
        if not isinstance(form, _Term) and form == layout.rows and not layout.is_sum:
            return self._as_laid_out(tensor)
        if form is None:
            return self._joined(tensor, layout, user)
        if tensor.op.type in op_types.EMPTY_LISTS and (twin := self.layouts.namesake(tensor.op)):
            return twin.outputs[0]
        whole = self._as(tensor, None, user)
        with self._new_ops(user) as micro_batch:
            if isinstance(form, _Term):
                return micro_batch.share_of(whole, form.exactly)
            return micro_batch.own_rows(whole, form)

    def _as_laid_out(self, tensor: tf.Tensor) -> tf.Tensor:
        op, found = tensor.op, self.layouts
        if argument := self._arguments.get(tensor.name):
            if argument.own is None:
                raise NeedsChange
            return argument.own
        if tensor.name in self._defined:
            if self.micro_batch is None:
                raise NeedsChange
            return self._defined[tensor.name]()
        if tensor.name in found.declared:
            return self._declared(tensor)
        if op.type in op_types.PASS_EACH_INPUT:
            return self._once(self._passed_on, op)[tensor.value_index]
        flow = found.flows.get(op)
        if flow and flow.reduction:
            own = self._as(op.inputs[0], flow.inputs[0], op)  # type: ignore[arg-type]
            with self._meeting(_WORDS[op.type], op, op.outputs[0]) as micro_batch:
                return micro_batch.extreme(op, own)
        source = control_flow.unchanged(tensor) if flow else []
        if source and not found.of(tensor).rows:  # the loop may have its own count of rows
            return self._as(source[0], None, op)
        if flow and (flow.outputs[tensor.value_index] or layouts.is_container(op)):
            return self._once(self._on_own_rows, op)[tensor.value_index]
        return self._once(self._on_all_rows, op)[tensor.value_index]

    def _joined(self, tensor: tf.Tensor, layout: Layout, user: tf.Operation) -> tf.Tensor:
        """The whole of a tensor of which a micro-batch has its rows, or its term."""
        op = tensor.op
        if layout.is_sum and (
            op not in self.layouts.linear_in or tensor.name in self.layouts.declared
        ):
            term = self._as(tensor, _Term(False), user)
            term.set_shape(tensor.shape)
            if self.micro_batch and not can_travel(term):
                raise UsageError(_cannot_gather(user))
            with self._meeting("sum", op, tensor) as micro_batch:
                return micro_batch.batch.total(term)
        if layout.rows and op.type == "Identity":
            return self._as(op.inputs[0], None, user)
        if layout.rows and not layout.is_free and can_travel(tensor):
            own = self._as(tensor, layout.rows, user)
            own.set_shape(self.layouts.own_shape(tensor, layout.rows))
            with self._meeting("gather", user, tensor) as micro_batch:
                return micro_batch.gathered(own, layout.rows)
        if tensor.name in self._arguments:
            raise UsageError(_cannot_gather(user)) if self.micro_batch else NeedsChange
        if op.type in op_types.PASS_EACH_INPUT:
            return self._as(op.inputs[tensor.value_index], None, user)
        if layout.rows and not layout.is_free:  # what it is made from may be able to travel
            inputs = [self._as(each, None, user) for each in op.inputs]
            return self._twin_or_copy(op, inputs)[tensor.value_index]
        return self._once(self._on_all_rows, op)[tensor.value_index]

    def _term(self, tensor: tf.Tensor, form: _Term) -> tf.Tensor:
        op, found = tensor.op, self.layouts
        if argument := self._arguments.get(tensor.name):
            return argument.own
        is_declared = tensor.name in found.declared
        if not is_declared and (terms := found.linear_in.get(op)):
            inputs = [
                self._as(t, form if n in terms else None, op) for n, t in enumerate(op.inputs)
            ]
            return self._twin_or_copy(op, inputs)[tensor.value_index]
        own = self._declared(tensor) if is_declared else self._once(self._on_own_rows, op)[0]
        if not is_declared and op.type != "Mean":
            return own
        with self._new_ops(op):
            return own * (found.rows / found.batch_size)

    def _once(self, make: Callable[[tf.Operation], Sequence[Any]], op: tf.Operation) -> Any:
        if (make, op) not in self._made:
            self._made[make, op] = make(op)
        return self._made[make, op]

    def _on_own_rows(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        flow = self.layouts.flows[op]
        twin = self.layouts.twin(op, flow.outputs)
        shapes = [
            self.layouts.own_shape(*pair) for pair in zip(op.outputs, flow.outputs, strict=True)
        ]
        inputs = [
            self._input(op, n, demand, twin, shapes[0]) for n, demand in enumerate(flow.inputs)
        ]
        # A span's own results count on its ops as they are.
        is_kept = twin in self.layouts.in_spans and not layouts.is_container(op)
        if twin and all(map(operator.is_ if is_kept else _fits, inputs, twin.inputs)):
            self._set_inputs(twin, inputs)
            return twin.outputs
        return inputs if op.type == "EnsureShape" else self._copy(op, inputs, shapes)

    def _input(
        self, op: tf.Operation, index: int, demand: Demand, twin: Any, shape: tf.TensorShape
    ) -> tf.Tensor:
        tensor, found = op.inputs[index], self.layouts
        if not isinstance(demand, Sizes | Counts):
            return self._as(tensor, demand, op)
        if isinstance(demand, Sizes) and twin:
            return twin.inputs[index]
        values = np.array(shape if isinstance(demand, Sizes) else tf.get_static_value(tensor))
        for position in demand.positions if isinstance(demand, Counts) else ():
            copies, rest = divmod(values[position], found.batch_size)
            values[position] = values[position] if rest else copies * found.rows
        if twin and np.array_equal(tf.get_static_value(twin.inputs[index]), values):
            return twin.inputs[index]
        with self._new_ops(op):
            return tf.constant(values, tensor.dtype)

    def _on_all_rows(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        if op.type == "Placeholder":
            return [self._captured(op.outputs[0])]
        if (same := self.layouts.same_size(op)) is not None:
            return [same]
        if op.type in op_types.OF_SHAPES and any(self.layouts.of(t).rows for t in op.inputs):
            return self._sizes(op)
        source = op.inputs[0].op if op.type == "StridedSlice" else op
        rows = source.type == "Shape" and self.layouts.of(source.inputs[0]).rows
        if rows and rows.axis not in (strided_slices.picked(op) or [rows.axis]):  # no count of rows
            rest = [self._as(each, None, op) for each in op.inputs[1:]]
            return self._twin_or_copy(op, [*self._once(self._own_sizes, source), *rest])
        return self._twin_or_copy(op, [self._as(each, None, op) for each in op.inputs])

    def _own_sizes(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        return self._twin_or_copy(op, [self._as(t, self.layouts.of(t).rows, op) for t in op.inputs])

    def _sizes(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        """Those of the global batch, from this micro-batch's."""
        sizes, found = list(self._once(self._own_sizes, op)), self.layouts
        for number, tensor in enumerate(
            () if op.type in ("Rank", "TensorListLength") else op.inputs
        ):
            if rows := found.of(tensor).rows:
                with self._new_ops(op):
                    own = sizes[number]
                    counts = True if op.type == "Size" else tf.range(tf.size(own)) == rows.axis
                    sizes[number] = tf.where(counts, own // found.rows * found.batch_size, own)
        return sizes

    def _twin_or_copy(self, op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        twin = None if layouts.is_container(op) else self.layouts.twin(op, [None] * len(op.outputs))
        if twin and all(a is b for a, b in zip(inputs, twin.inputs, strict=True)):
            return twin.outputs
        return self._copy(op, inputs)

    def _copy(self, op: tf.Operation, inputs: Sequence[tf.Tensor], shapes: Any = None) -> Any:
        if self.micro_batch is None:
            raise NeedsChange
        self.has_moved_functions |= layouts.is_container(op)
        with self._own.name_scope(None):
            return graph_internals.copy_of(op, inputs, self._prefix + op.name, shapes).outputs

    def _captured(self, inner: tf.Tensor) -> tf.Tensor:
        """A variable, a table or a tensor from outside the traces."""
        outer = next(outer for outer, own in self._whole.captures if own is inner)
        known = [own for other, own in self._own.captures if other is outer]
        if not known and self.micro_batch is None:
            raise NeedsChange
        for variable in () if known else internals.variables_read(self._whole):
            if variable.handle is outer:
                internals.note_read(variable)
        return known[0] if known else self._own.capture(outer)

    def _declared(self, tensor: tf.Tensor) -> tf.Tensor:
        declared = self.layouts.declared[tensor.name]
        if (span := declared.span) and (key := id(span)) not in self._made:
            given = {t.name: self._as(t, rows, tensor.op) for t, rows in declared.inputs}
            if span.kind is Kind.GLOBAL and self.micro_batch is None:
                raise NeedsChange
            for op in span.ops:
                self._set_inputs(op, [given.get(each.name, each) for each in op.inputs])
            if span.kind is Kind.GLOBAL:
                self._note("sum" if "gather" not in span.label else "gather", span.label, tensor)
            self._made[key] = span
        return declared.tensor

    def _passed_on(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        """An op that gives its inputs back, with a gradient function of its own."""
        rows = [self.layouts.of(each).rows for each in op.inputs]
        inputs = [self._as(each, own, op) for each, own in zip(op.inputs, rows, strict=True)]
        twin = self.layouts.twin(op, rows)
        is_users = any(
            s.kind is Kind.USER_GRADIENT and op in s.ops for s in spans.of_graph(op.graph)
        )
        is_intact = twin and all(a is b for a, b in zip(inputs, twin.inputs, strict=True))
        if not is_users or (is_intact and self.micro_batch is None):
            return twin.outputs if twin and is_intact else inputs  # ours are the true gradients
        if twin:
            self._set_inputs(twin, inputs)
        outputs = twin.outputs if twin else self._copy(op, inputs, [each.shape for each in inputs])
        graph_internals.set_gradient_function(outputs[0].op, functools.partial(self._gradient, op))
        return outputs

    def _gradient(self, op: tf.Operation, _: tf.Operation, *upstream: Any) -> list[Any]:
        """The user's gradient function is traced on the global batch too, and divided alike."""
        stand_ins = []
        with self._whole.as_default(), self._whole.name_scope(f"gradient_{op.type}"):
            for output, own in zip(op.outputs, upstream, strict=True):
                made = None if own is None else tf.compat.v1.placeholder(output.dtype, output.shape)
                stand_ins.append(made)
            found = graph_internals.gradient_function(op)(op, *stand_ins)
            found = [None if each is None else tf.convert_to_tensor(each) for each in found]
        for gradient, tensor in zip(found, op.inputs, strict=True):
            if gradient is not None:
                gradient.set_shape(tensor.shape)
        for output, stand_in, own in zip(op.outputs, stand_ins, upstream, strict=True):
            if stand_in is not None:
                rows = self.layouts.of(output).rows
                layout = Layout(rows, is_sum=not rows, of_data=True)
                self._arguments[stand_in.name] = Argument(
                    stand_in, tf.convert_to_tensor(own), layout
                )
                self.layouts.give(stand_in, layout)
        forms = [self.layouts.of(each).rows or _Term(False) for each in op.inputs]
        self._prefix = f"{self._own.get_name_scope()}/"
        with _deep_recursion():
            pairs = zip(found, forms, strict=True)
            return [None if each is None else self._as(each, form, op) for each, form in pairs]

    def _set_inputs(self, op: tf.Operation, inputs: Sequence[tf.Tensor]) -> None:
        for index, (new, old) in enumerate(zip(inputs, list(op.inputs), strict=True)):
            if new is not old:
                if self.micro_batch is None:
                    raise NeedsChange
                graph_internals.replace_input(op, index, new)

    @contextlib.contextmanager
    def _new_ops(self, op: tf.Operation) -> Iterator[MicroBatch]:
        """They are named and placed as this op of the global trace is."""
        if self.micro_batch is None:
            raise NeedsChange
        with self._own.name_scope(f"{self._prefix}{op.name}_rows/"), tf.device(op.device or None):
            yield self.micro_batch

    def _meeting(self, kind: str, op: tf.Operation, tensor: tf.Tensor) -> Any:
        if self.micro_batch:
            self._note(kind, op.type, tensor, op)
        return self._new_ops(op)

    def _note(self, kind: str, what: str, tensor: tf.Tensor, op: Any = None) -> None:
        size = (tensor.shape.num_elements() or 0) * max(tensor.dtype.size, 4)
        self.meetings.append(Meeting(kind, what, (op or tensor.op).name, size))


def arguments_of(
    rows: Sequence[Any], weights: Sequence[Any] = ((), ()), others: Sequence[Any] = ((), ())
) -> list[Argument]:
    """Each is a pair of like structures of tensors: the global trace's, and the micro-batch's."""
    kinds = Layout(RowAxis(0), of_data=True), Layout(of_weights=True), Layout()
    return [
        Argument(whole, own, layout)
        for pair, layout in zip((rows, weights, others), kinds, strict=True)
        for whole, own in zip(*map(tf.nest.flatten, pair), strict=True)
        if whole is not None
    ]


def _fits(new: tf.Tensor, old: tf.Tensor) -> bool:
    return new.dtype == old.dtype and new.shape.is_compatible_with(old.shape)


def _cannot_gather(op: tf.Operation) -> str:
    layer = scopes.origin(op.name).layer
    return (
        f"The op {op.type}{f' in the layer {layer}' if layer else ''} may mix the examples of a "
        "batch, and its inputs are texts or have no fixed shape, so the micro-batches cannot share "
        "them. If the layer treats each example alone, set its `per_example = True`. Otherwise, "
        "move the work into a task's `encode`, or train on one tower with --grad_accum=1."
    )


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(max(before, _MOST_FRAMES))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
