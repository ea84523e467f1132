"""The private parts of TensorFlow's loops, ops and custom gradients that we use.

tests/base/test_internals.py pins each one.
"""

import contextlib
import contextvars
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import record
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
    control_flow_util_v2,
    custom_gradient,
    handle_data_util,
)
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for

from trainer.base import patches

_LOOP_GRAPHS = (control_flow_util_v2.WhileBodyFuncGraph, control_flow_util_v2.WhileCondFuncGraph)
_VECTORIZED: contextvars.ContextVar[tuple[tf.Tensor, ...]] = contextvars.ContextVar(
    "vectorized", default=()
)
_RECOMPUTING = [c for c in tf.recompute_grad.__code__.co_consts if isinstance(c, types.CodeType)]
# What TensorFlow calls with a function under `tf.custom_gradient`, its arguments and its keywords.
CustomGradientCall = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_IN_A_GRAPH, _EAGERLY = custom_gradient._graph_mode_decorator, custom_gradient._eager_mode_decorator

_FILLS, _LARGEST_FOLDED = ("Fill", "ZerosLike", "OnesLike", "BroadcastTo", "Tile"), 1 << 22


def with_custom_gradient(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return (_EAGERLY if tf.executing_eagerly() else _IN_A_GRAPH)(function, args, kwargs)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as `tf.function` would trace it, with its `if` and `for` as graph ops."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled)


def iterations(outside: tf.Graph) -> list[tf.Tensor]:
    """The number of the iteration of each loop that is being traced within this graph."""
    graph, found = tf.compat.v1.get_default_graph(), []
    while graph is not outside and hasattr(graph, "outer_graph"):
        if isinstance(graph, _LOOP_GRAPHS):  # whose first argument is a counter of TensorFlow's
            found.append(graph.get_operations()[0].outputs[0])
        graph = graph.outer_graph
    return [*found, *_VECTORIZED.get()]


def vectorized_maps_counted() -> contextlib.AbstractContextManager[None]:
    """Inside, `iterations` also has the index of each `tf.vectorized_map` that is being traced."""

    def counted(vectorize: Any, body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def at(index: tf.Tensor) -> Any:
            token = _VECTORIZED.set((*_VECTORIZED.get(), index))
            try:
                return body(index)
            finally:
                _VECTORIZED.reset(token)

        return vectorize(body if parallel_for._loop_fn_has_config(body) else at, *args, **kwargs)

    return patches.VECTORIZED_MAP.wrapped(counted)


def custom_gradients_replaced(call: CustomGradientCall) -> contextlib.AbstractContextManager[None]:
    """Inside, `call` stands in for `with_custom_gradient`, whenever it was decorated."""
    return patches.CUSTOM_GRADIENT.replaced(call)


def to_recompute(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """What `tf.recompute_grad` was given, if this function with a custom gradient is from there."""
    if getattr(function, "__code__", None) not in _RECOMPUTING:
        return None
    given = inspect.getclosurevars(function).nonlocals["f"]
    return types.MethodType(given, function.__self__) if inspect.ismethod(function) else given


@contextlib.contextmanager
def trainable_reads() -> Iterator[list[tf.Variable]]:
    """Afterwards, the list has the trainable variables that were read inside."""
    found: list[tf.Variable] = []
    with record.VariableWatcher() as watcher:
        yield found
    found.extend(watcher.watched_variables())


def copy_of(
    op: tf.Operation, inputs: Sequence[tf.Tensor], name: str, shapes: Sequence[Any] | None = None
) -> tf.Operation:
    """The same op on other inputs, on the same device, in the graph that is being traced.

    A loop or a branch from another graph is of no more use there.
    """
    graph, dropped = tf.compat.v1.get_default_graph(), ("_class", "_output_shapes")
    attributes = {key: value for key, value in op.node_def.attr.items() if key not in dropped}
    for function in () if graph is op.graph else _functions(op):
        if hasattr(function, "add_to_graph"):
            function.add_to_graph(graph)
        else:
            graph._add_function_recursive(function)
    dtypes = [tensor.dtype for tensor in op.outputs]
    with graph.device(op.device or None):
        made = graph._create_op_internal(op.type, inputs, dtypes, name=name, attrs=attributes)
    for number, (old, new) in enumerate(zip(op.outputs, made.outputs, strict=True)):
        new.set_shape(shapes[number] if shapes else old.shape)
        handle_data_util.copy_handle_data(old, new)
    if graph is not op.graph:
        _hand_over_functions(op, made)
        if made._is_stateful:  # the order of making says nothing of when it may run
            graph.experimental_acd_manager.run_independently(made)
    return made


def _hand_over_functions(op: tf.Operation, copy: tf.Operation) -> None:
    """Graphs that were rebuilt from their definitions would lose their custom gradients."""
    branches = (f"_branch_graph_{n}" for n in range(len(op.node_def.attr["branches"].list.func)))
    for name in ("_body_graph", "_cond_graph", "_true_graph", "_false_graph", *branches):
        if inner := getattr(op, name, None):
            inner.outer_graph = copy.graph
            setattr(copy, name, inner)
    copy._gradient_function = op._gradient_function


def _functions(op: tf.Operation) -> list[Any]:
    named = (f for each in op.node_def.attr.values() for f in (each.func, *each.list.func))
    return [op.graph._get_function(each.name) for each in named if each.name]


def has_graphs(op: tf.Operation) -> bool:
    """Whether `functions_of` can give them, which it cannot for TensorFlow 1's functions."""
    return all(getattr(function, "graph", None) for function in _functions(op))


def functions_of(op: tf.Operation, attribute: str) -> list[tf.Graph]:
    """The graphs of a loop's body or condition, of a branch, or of a called function."""
    value = op.get_attr(attribute)
    named = value if isinstance(value, list) else [value]
    return [op.graph._get_function(each.name).graph for each in named]


def gradient_function(op: tf.Operation) -> Callable[..., Any]:
    """It takes the op and its outputs' gradients, and gives those of its inputs."""
    return ops.get_gradient_function(op)


def is_differentiable(op: tf.Operation) -> bool:
    """False only for an op that is declared to have no gradient, such as StopGradient."""
    try:
        return ops.get_gradient_function(op) is not None
    except LookupError:  # as for the call of a function
        return True


def set_gradient_function(op: tf.Operation, function: Callable[..., Any]) -> None:
    name = f"Replaced-{ops.uid()}"
    tf.RegisterGradient(name)(function)
    op._set_attr("_gradient_op_type", tf.compat.v1.AttrValue(s=name.encode()))


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def max_pools_replaced(
    pool: Callable[..., tf.Tensor | None],
) -> contextlib.AbstractContextManager[None]:
    """Inside, `pool(x, ksize, strides, padding)` stands in for the op, unless it gives None."""

    def call(stock: Any, input: Any, ksize: Any, strides: Any, padding: str, **more: Any) -> Any:
        made = pool(tf.convert_to_tensor(input), ksize, strides, padding)
        return stock(input, ksize, strides, padding, **more) if made is None else made

    return patches.MAX_POOL.wrapped(call)


def batch_products_replaced(
    product: Callable[..., tf.Tensor | None],
) -> contextlib.AbstractContextManager[None]:
    """Inside, `product(x, y, adj_x, adj_y)` stands in for BatchMatMulV2, unless it gives None."""

    def call(
        stock: Any, x: Any, y: Any, adj_x: bool = False, adj_y: bool = False, **more: Any
    ) -> Any:
        made = product(tf.convert_to_tensor(x), tf.convert_to_tensor(y), adj_x, adj_y)
        return stock(x, y, adj_x, adj_y, **more) if made is None else made

    return patches.BATCH_PRODUCT.wrapped(call)


def large_fills_kept() -> contextlib.AbstractContextManager[None]:
    """Inside, a traced op that fills a large tensor is one that TensorFlow will not fold.

    On its way to XLA it would make each on the host, in the size of the global batch, and drop it.
    """

    def create(stock: Any, graph: tf.Graph, kind: str, *arguments: Any, **options: Any) -> Any:
        op = stock(graph, kind, *arguments, **options)
        if kind in _FILLS and (op.outputs[0].shape.num_elements() or 0) > _LARGEST_FOLDED:
            op._set_attr("_scoped_allocator", tf.compat.v1.AttrValue(list={}))  # which rules it out
        return op

    return patches.CREATE_OP.wrapped(create)
