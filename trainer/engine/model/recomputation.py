"""Recomputes a region's activations in the backward pass, in place of keeping them.

A region is a layer under --remat, or a function under `keras.remat` or `tf.recompute_grad`. Its
Python runs once, and is differentiated like any other code. Then its ops are copied, and the
backward ops read the copies. So draws, masks, state, added losses and the gradients themselves are
exactly those of the model without recomputation.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import graph_internals, internals, scopes

SCOPE = "backward/recompute"


class _Arrival(NamedTuple):
    """The first gradient that reaches one of a region's outputs."""

    graph: tf.Graph
    span: slice  # of the region's ops among the graph's
    gradient: tf.Tensor
    ops_before: int
    joins: bool  # whether it may be recomputed together with the regions beside it


_ARRIVALS: contextvars.ContextVar[list[_Arrival]] = contextvars.ContextVar("arrivals")
_ENCLOSING: contextvars.ContextVar[tf.Graph | None] = contextvars.ContextVar("region", default=None)
_EAGERLY = contextvars.ContextVar[Callable[..., Any] | None]("eagerly", default=None)


def call(region: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `region`, and marks it to be recomputed if it is differentiated in `backward_pass`."""
    return _call(functools.partial(region, *args, **kwargs), joins=False)


def call_layer(layer: keras.Layer, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As `call`. Keras's simple layers keep little but their inputs, so neighbours are joined."""
    is_simple = type(layer).__module__.startswith("keras.") and not internals.sublayers(layer)
    return _call(functools.partial(method, *args, **kwargs), joins=is_simple)


def _call(region: Callable[[], Any], joins: bool) -> Any:
    graph = tf.compat.v1.get_default_graph()
    if tf.executing_eagerly():
        run = _EAGERLY.get()
        with eagerly_by(None):  # a region inside another is recomputed with it
            return run(region) if run else region()
    # A loop or a branch is recomputed as a whole, with the region that it is in.
    if _ENCLOSING.get() not in (None, graph):
        return region()
    start, token = len(graph.get_operations()), _ENCLOSING.set(graph)
    try:
        outputs = region()
    finally:
        _ENCLOSING.reset(token)
    span = slice(start, len(graph.get_operations()))

    def arrives(gradient: Any) -> Any:
        arrivals = _ARRIVALS.get([])
        if not any(each.span is span for each in arrivals):
            values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
            arrivals.append(_Arrival(graph, span, values, len(graph.get_operations()), joins))
        return gradient

    def marked(output: Any) -> Any:
        if not isinstance(output, tf.Tensor) or not output.dtype.is_floating:
            return output
        same = graph_internals.with_custom_gradient(lambda x: (x, arrives), (output,), {})
        return internals.with_mask_of(output, same)

    return tf.nest.map_structure(marked, outputs)


@contextlib.contextmanager
def eagerly_by(run: Callable[[Callable[[], Any]], Any] | None) -> Iterator[None]:
    """Inside, a region that runs op by op is handed to `run`."""
    token = _EAGERLY.set(run)
    try:
        yield
    finally:
        _EAGERLY.reset(token)


@contextlib.contextmanager
def skipped() -> Iterator[None]:
    """For inference: inside, `keras.remat` and `tf.recompute_grad` only call their function."""

    def plainly(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if region := graph_internals.to_recompute(function):
            return region(*args, **kwargs)
        return graph_internals.with_custom_gradient(function, args, kwargs)

    with graph_internals.custom_gradients_replaced(plainly):
        yield


@contextlib.contextmanager
def backward_pass(warn: Callable[[str], None]) -> Iterator[None]:
    """The gradients that are built inside recompute the marked regions."""
    arrivals: list[_Arrival] = []
    token = _ARRIVALS.set(arrivals)
    try:
        yield
    finally:
        _ARRIVALS.reset(token)
    graph = tf.compat.v1.get_default_graph()
    if any(each.graph is not graph for each in arrivals):
        warn(
            "A layer under --remat, keras.remat or tf.recompute_grad is inside a loop, a branch or "
            "a tf.function, where its activations are kept. Recompute the whole of that instead."
        )
    ops = graph.get_operations()
    newest: dict[tf.Operation, tf.Operation] = {}
    for arrival in _joined([each for each in arrivals if each.graph is graph], ops):
        members = {newest.get(op, op): op for op in ops[arrival.span]}
        # An earlier op may be one that the gradient itself waits for.
        copies = _recompute(members, arrival.gradient, ops[arrival.ops_before :])
        newest |= {members[op]: copy for op, copy in copies.items()}


def _joined(arrivals: Sequence[_Arrival], ops: Sequence[tf.Operation]) -> list[_Arrival]:
    """In the order of arrival, so with outer regions first.

    A run of n simple layers becomes regions of about the root of n, which keeps the least.
    """
    runs: list[list[_Arrival]] = []
    for arrival in sorted((a for a in arrivals if a.joins), key=lambda a: a.span.start):
        if runs and _has_no_other_layer(ops[runs[-1][-1].span.stop : arrival.span.start]):
            runs[-1].append(arrival)
        else:
            runs.append([arrival])
    regions = [arrival for arrival in arrivals if not arrival.joins]
    for run in runs:
        size = math.ceil(math.sqrt(len(run)))
        for own in (run[start : start + size] for start in range(0, len(run), size)):
            first = min(own, key=lambda arrival: arrival.ops_before)
            regions.append(first._replace(span=slice(own[0].span.start, own[-1].span.stop)))
    return sorted(regions, key=lambda arrival: arrival.ops_before)


def _has_no_other_layer(between: Sequence[tf.Operation]) -> bool:
    """The first op marks a layer's output, so its name has that layer and those around it."""
    layers = {scopes.origin(op.name).layer for op in between}
    return all(scopes.layer(layer) in between[0].name for layer in layers if layer)


def _recompute(
    members: Mapping[tf.Operation, tf.Operation], gradient: tf.Tensor, users: Sequence[tf.Operation]
) -> dict[tf.Operation, tf.Operation]:
    """Has `users` read copies of `members`, which run once `gradient` is there.

    `members` maps each op, which may itself be a copy, to the forward op that gives it its name.
    """
    pure = {op for op in members if not op.op_def.is_stateful and op.type != "Placeholder"}
    reads = [(op, i, t) for op in users for i, t in enumerate(op.inputs) if t.op in pure]
    needed = {tensor.op for _, _, tensor in reads}
    for op in reversed(list(members)):
        if op in needed:
            needed.update(tensor.op for tensor in op.inputs if tensor.op in pure)
    with tf.name_scope(SCOPE), tf.device(gradient.device or None):
        # Always true, which no optimiser can tell. So none merges the copies with the originals.
        sample = tf.reduce_sum(tf.cast(tf.reshape(gradient, [-1])[:1], tf.float32))
        ready = ~((sample < 0) & (sample > 0))
    copies: dict[tf.Operation, tf.Operation] = {}
    held: dict[tuple[str, str], tf.Tensor] = {}

    def again(tensor: tf.Tensor, device: str, name: str) -> tf.Tensor:
        if tensor.op in copies:
            return copies[tensor.op].outputs[tensor.value_index]
        if tensor.op in pure or not _can_wait(tensor):
            return tensor
        if (tensor.name, device) not in held:
            with tf.device(device or None), tf.name_scope(name):
                held[tensor.name, device] = tf.where(ready, tensor, tf.zeros((), tensor.dtype))
        return held[tensor.name, device]

    for op in (op for op in members if op in needed):
        name = f"{SCOPE}/{members[op].name}"
        inputs = [again(tensor, op.device, name) for tensor in op.inputs]
        if any(new is not old for new, old in zip(inputs, op.inputs, strict=True)):
            copies[op] = graph_internals.copy_of(op, inputs, name)
    for op, index, tensor in reads:
        if tensor.op in copies:
            graph_internals.replace_input(op, index, copies[tensor.op].outputs[tensor.value_index])
    return copies


def _can_wait(tensor: tf.Tensor) -> bool:
    """Activations, weights and the counters that seed the draws; not what XLA needs for shapes."""
    if tensor.dtype.is_floating:
        return tensor.shape.rank != 0 and tensor.op.type != "Const"
    return tensor.dtype == tf.int64 and tensor.op.type == "Placeholder"
