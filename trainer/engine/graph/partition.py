"""Divides a traced function into parts, between which a micro-batch meets other devices.

A part computes, or takes sums over all micro-batches, or looks up rows of a table. A `Cut` divides
the computation further, forward through its blocks and then backward. An op goes with its layer's
block, or later if its inputs come later, so skip connections, layers that are called twice and tied
weights need no rule of their own.

XLA ignores a device inside a compiled function, and takes a variable only whole and from its own
device. So a computing part has a segment for each run of ops that share a device and can compile.
"""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.engine.graph import costs
from trainer.engine.graph.cut import OF_WEIGHTS_ALONE, Cut, weight_arguments
from trainer.engine.graph.global_sums import MARK
from trainer.engine.graph.subgraphs import (
    Optimize,
    Place,
    Segment,
    Subgraphs,
    Values,
    grouped,
    is_shape,
)

Ops = list[tf.Operation]


class Lookup(NamedTuple):
    table: str
    ids: tf.Tensor  # in the traced graph
    rows: str  # the name of its result there


@dataclass(frozen=True)
class Part:
    """It has segments, or marks of global sums, or lookups."""

    stage: int = 0
    is_backward: bool = False
    segments: Sequence[Segment] = ()
    # The path of each weight that the segments take, by the name of its tensor.
    weights: Mapping[str, str] = field(default_factory=dict)
    marks: Sequence[tf.Operation] = ()
    lookups: Sequence[Lookup] = ()

    @property
    def outline(self) -> tuple[Any, ...]:
        """What micro-batches of different sizes must have in common to share a schedule."""
        sums = [(mark.inputs[0].shape, mark.inputs[0].dtype) for mark in self.marks]
        return self.stage, self.is_backward, sums, [lookup.table for lookup in self.lookups]


@dataclass(frozen=True)
class _SparseResult:
    values: str
    indices: str


@dataclass(frozen=True)
class Partitioned:
    """A function whose first argument is, or has, the model's weights."""

    parts: Sequence[Part]
    results: Any  # the structure that it returns, with a key of `Values` for each result
    weights: Sequence[str] = ()  # the paths of those that it has an argument for
    given: Callable[..., Values] = dict  # from its arguments to the values that a call begins with
    completed_by: Mapping[str, int] = field(default_factory=dict)  # part numbers, by tensor name

    def ready_after(self, key: Any) -> int:
        """The number of the part after which this one of `results` is known."""
        names = (key.values, key.indices) if isinstance(key, _SparseResult) else (key,)
        return max(self.completed_by.get(name, len(self.parts) - 1) for name in names)


def result(key: Any, values: Values) -> Any:
    """The value of one of `Partitioned.results`."""
    if isinstance(key, _SparseResult):
        return tf.IndexedSlices(values[key.values], values[key.indices])
    return values[key]


def whole(traced: Any, function: Any = None) -> Partitioned:
    """One part, which calls the traced function as it is, or this compiled form of it."""
    signature, names = traced.structured_input_signature[0], _argument_names(traced)
    outputs = [tensor.name for tensor in traced.graph.outputs]

    def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
        rest = iter(tensors)
        arguments = tf.nest.map_structure(lambda spec: spec and next(rest), signature)
        return tf.nest.flatten((function or traced)(*arguments), expand_composites=True)

    segment = Segment("", names, outputs, call, function not in (None, traced))
    part = Part(segments=[segment], weights=weight_arguments(traced))
    return _partitioned(traced, [part], outputs, {})


def divided(
    traced: Any,
    compiled: Callable[[Any], Any] | None = None,
    optimize: Optimize | None = None,
    cut: Cut | None = None,
    tables: Collection[str] = (),
) -> Partitioned:
    """Keeps only the ops that lead to a result or have an effect.

    `compiled` takes a segment's concrete function, and gives what to call in its place. Of
    `tables`, only the rows that are looked up are fetched.
    """
    results = list(map(_where_it_is_made, traced.graph.outputs))
    graph, weights = Subgraphs(traced, results, optimize), weight_arguments(traced)
    parts, completed_by = _parts(graph, results, weights, compiled, cut, tables)
    return _partitioned(traced, parts, [tensor.name for tensor in results], completed_by)


def after_sums(
    traced: Any,
    results: Mapping[str, tf.Tensor],
    gradients: Mapping[str, str],
    compiled: Callable[[Any], Any] | None = None,
    cut: Cut | None = None,
) -> Partitioned:
    """What computes these tensors of a micro-batch's trace from its weights and its global sums.

    Its arguments are the weights, and the sums and counters by the names of their tensors.
    `gradients` has the weight of each such sum that is a gradient.
    """
    wanted, weights = list(results.values()), weight_arguments(traced)
    graph = Subgraphs(traced, wanted, None, after_sums=True)
    parts, _ = _parts(graph, wanted, weights, compiled, cut, (), gradients)
    captured = {inner.name: outer for outer, inner in traced.graph.captures}
    keys = {name: tensor.name for name, tensor in results.items()}
    return Partitioned(parts, keys, list(weights.values()), lambda _, given: given | captured)


def _parts(
    graph: Subgraphs,
    results: Sequence[tf.Tensor],
    weights: Mapping[str, str],
    compiled: Callable[[Any], Any] | None,
    cut: Cut | None,
    tables: Collection[str],
    gradients: Mapping[str, str] | None = None,
) -> tuple[list[Part], dict[str, int]]:
    """With the number of the part after which each tensor that leaves a segment may travel."""
    lookups = _lookups(graph, {name: path for name, path in weights.items() if path in tables})
    stops = {op for op in graph.ops if op.type == MARK or op in lookups}
    ends = [*results, *(lookups[op].ids if op in lookups else op.inputs[0] for op in stops)]
    if cut:  # A weight that a block has cast would be kept until its backward pass.
        graph.repeated |= _of_weights_alone(graph, weights)
    graph.compute_once(ends)

    places: dict[tf.Operation, Place] = {}
    rounds = [
        (turn, grouped(work, places), waiting)
        for turn, ops in _turns(graph, cut, {**weights, **(gradients or {})})
        for work, waiting in _rounds(ops, stops)
    ]
    ends += [t for _, groups, _ in rounds for _, ops in groups for t in graph.inputs_of(ops)]
    names, parts = {tensor.name for tensor in ends}, list[Part]()
    completed_by, unfinished = dict[str, int](), list[str]()
    for turn, groups, waiting in rounds:
        segments = [graph.segment(place, ops, names, compiled) for place, ops in groups]
        taken = {name: weights[name] for s in segments for name in s.inputs if name in weights}
        unfinished += [name for segment in segments for name in segment.outputs]
        if segments or not waiting:
            parts.append(Part(*turn, segments, taken))
        if wanted := [lookups[op] for op in waiting if op in lookups]:
            parts.append(Part(*turn, lookups=wanted))
        if marks := [op for op in waiting if op not in lookups]:
            parts.append(Part(*turn, marks=marks))
        if not waiting:  # the turn is over, and its results travel together
            completed_by |= dict.fromkeys(unfinished, len(parts) - 1)
            unfinished.clear()
    return parts, completed_by


def count_rounds(traced: Any) -> int:
    """How often a micro-batch waits for global sums on its way."""
    ops = Subgraphs(traced, traced.graph.outputs, None).ops
    return len(_rounds(ops, {op for op in ops if op.type == MARK})) - 1


def _partitioned(
    traced: Any, parts: Sequence[Part], results: Iterable[str], completed_by: Mapping[str, int]
) -> Partitioned:
    signature = tf.nest.flatten(traced.structured_input_signature[0])
    arguments, names = _argument_names(traced), iter(results)
    captured = {inner.name: outer for outer, inner in traced.graph.captures}

    def given(*values: Any) -> Values:
        pairs = zip(tf.nest.flatten(values), signature, strict=True)
        return dict(zip(arguments, (v for v, spec in pairs if spec), strict=True)) | captured

    def key(output: Any) -> Any:
        is_sparse = isinstance(output, tf.IndexedSlices)
        return _SparseResult(next(names), next(names)) if is_sparse else next(names)

    keys = tf.nest.map_structure(key, traced.graph.structured_outputs)
    return Partitioned(parts, keys, list(weight_arguments(traced).values()), given, completed_by)


def _argument_names(traced: Any) -> list[str]:
    captured = {inner.name for _, inner in traced.graph.captures}
    return [tensor.name for tensor in traced.graph.inputs if tensor.name not in captured]


def _where_it_is_made(output: tf.Tensor) -> tf.Tensor:
    """A function's output is an Identity on the caller's device, which a pinned one would visit."""
    source = output.op.inputs[0]
    return output if source.op.type == "Placeholder" else source


def _turns(
    graph: Subgraphs, cut: Cut | None, weights: Mapping[str, str]
) -> Iterator[tuple[tuple[int, bool], Ops]]:
    """The stage of each turn and whether it goes backward, with its ops.

    Of n blocks, block b has turn b forward and turn 2n - 2 - b backward. The last has one for both.
    """
    if cut is None:
        yield (0, False), [op for op in graph.ops if op not in graph.repeated]
        return
    last = len(cut.stage_of_block) - 1
    first = last if cut.is_of_backward_pass else 0
    turns = {name.partition(":")[0]: cut.block_of_weight.get(p, 0) for name, p in weights.items()}
    forward: dict[str, int] = {}
    found = collections.defaultdict(list)
    for op in graph.ops:
        sources = () if is_shape(op) else (*(t.op for t in op.inputs), *op.control_inputs)
        turn = max((turns.get(source.name, 0) for source in sources), default=0)
        own = turn
        if not costs.is_backward(op):
            own = forward[op.name] = max(turn, cut.block_of(op) or 0)
        elif (served := costs.served_by(op, forward)) is not None:
            own = max(turn, 2 * last - forward[served])
        if op not in graph.repeated:
            found[max(own, first)].append(op)
        turns[op.name] = turn if op in graph.repeated else own
    for turn in range(first, 2 * last + 1):
        yield (cut.stage_of_block[last - abs(last - turn)], turn > last), found[turn]


def _rounds(ops: Ops, stops: Collection[tf.Operation]) -> list[tuple[Ops, Ops]]:
    """The ops of each round, with the sums and lookups that end it. Nothing ends the last.

    A sum is in the first round that it can be in. Any other op is in the last that it can be in, as
    under accumulation the early rounds run again and again.
    """
    before = {op: [*(tensor.op for tensor in op.inputs), *op.control_inputs] for op in ops}
    depth: dict[tf.Operation, int] = {}  # the rounds that an op's result waits for
    for op in ops:
        depth[op] = max((depth.get(source, 0) for source in before[op]), default=0) + (op in stops)
    count = max(depth.values(), default=0)
    latest = dict.fromkeys(ops, count)
    for op in reversed(ops):
        latest[op] = depth[op] - 1 if op in stops else latest[op]
        for source in (source for source in before[op] if source in latest):
            latest[source] = min(latest[source], latest[op])
    rounds: list[tuple[Ops, Ops]] = [([], []) for _ in range(count + 1)]
    for op in ops:
        work, waiting = rounds[latest[op]]
        (waiting if op in stops else work).append(op)
    return rounds


def _of_weights_alone(graph: Subgraphs, weights: Collection[str]) -> set[tf.Operation]:
    found: set[tf.Operation] = set()
    for op in (op for op in graph.ops if op.type in OF_WEIGHTS_ALONE):
        weight, *others = op.inputs
        if (weight.name in weights or weight.op in found) and all(
            tensor.op in graph.repeated for tensor in others
        ):
            found.add(op)
    return found


def _lookups(graph: Subgraphs, tables: Mapping[str, str]) -> dict[tf.Operation, Lookup]:
    found, tables = {}, dict(tables)
    for op in graph.ops:
        if not op.inputs or (path := tables.get(op.inputs[0].name)) is None:
            continue
        if op.type == "Identity":
            tables[op.outputs[0].name] = path
        elif (
            op.type == "GatherV2"
            and tf.get_static_value(op.inputs[2]) == 0 == op.get_attr("batch_dims")
            and op.inputs[1].shape.is_fully_defined()
        ):
            found[op] = Lookup(path, op.inputs[1], op.outputs[0].name)
    return found
