"""Divides a traced function by a `Cut`: forward through the blocks, and then backward.

An op goes with its layer's block, or later if its inputs come later. So skip connections, layers
that are called twice and tied weights need no rule of their own.
"""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.engine import costs
from trainer.engine.cut import OF_WEIGHTS_ALONE, Cut, weight_arguments
from trainer.engine.global_sums import MARK
from trainer.engine.subgraphs import Optimize, Place, Segment, Subgraphs, Values, grouped, is_shape

_SUM, _LOOKUP = Place("sum", False), Place("lookup", False)  # for ops that the caller stands in for


class Lookup(NamedTuple):
    table: str
    ids: tf.Tensor  # in the traced graph
    rows: str


class Part(NamedTuple):
    """What a micro-batch does without meeting another device. It has one of the last three."""

    stage: int
    is_backward: bool
    weights: Mapping[str, str]  # the paths of those that the segment takes, by their tensors' names
    segment: Segment | None = None
    marks: Sequence[tf.Operation] = ()  # of global sums
    lookups: Sequence[Lookup] = ()  # in tables that stay where they are

    @property
    def outline(self) -> tuple[Any, ...]:
        """What micro-batches of different sizes must have in common, to run side by side."""
        sums = [(mark.inputs[0].shape, mark.inputs[0].dtype) for mark in self.marks]
        return *self[:2], set(self.weights.values()), sums, [each.table for each in self.lookups]


class Blocks:
    def __init__(
        self,
        cut: Cut,
        tables: Collection[str],
        traced: Any,
        compiled: Callable[[Any], Any] | None = None,
        optimize: Optimize | None = None,
    ) -> None:
        """Of `tables`, only the rows that are looked up are fetched. See `Segments` too."""
        graph = self._graph = Subgraphs(traced, traced.graph.outputs, optimize)
        self.results = graph.end({tensor.name: tensor for tensor in traced.graph.outputs})
        weights = weight_arguments(traced)
        lookups = _lookups(graph, {name: path for name, path in weights.items() if path in tables})
        marks = [op for op in graph.ops if op.type == MARK]
        ends = [*traced.graph.outputs, *(mark.inputs[0] for mark in marks)]
        ends += [lookup.ids for lookup in lookups.values()]
        # A weight that a block has cast would be kept until its backward pass, so that casts again.
        graph.repeated |= _of_weights_alone(graph, weights)
        graph.compute_once(ends)

        places = dict.fromkeys(marks, _SUM) | dict.fromkeys(lookups, _LOOKUP)
        groups = [
            (turn, place, members)
            for turn, ops in sorted(_by_turn(graph, cut, weights).items())
            for place, members in grouped(ops, places)
        ]
        for _, place, members in groups:
            ends += [] if place in (_SUM, _LOOKUP) else graph.inputs_of(members)
        names, last = {tensor.name for tensor in ends}, len(cut.stage_of_block) - 1
        self.parts: list[Part] = []
        self._makers: dict[str, int] = {}
        for turn, place, members in groups:
            part = Part(cut.stage_of_block[last - abs(last - turn)], turn > last, {})
            if place == _SUM:
                part = part._replace(marks=members)
            elif place == _LOOKUP:
                part = part._replace(lookups=[lookups[op] for op in members])
            else:
                segment = graph.segment(place, members, names, compiled)
                taken = {name: weights[name] for name in segment.inputs if name in weights}
                part = part._replace(weights=taken, segment=segment)
                self._makers |= dict.fromkeys(segment.outputs, len(self.parts))
            self.parts.append(part)

    def begin(self, *arguments: Any) -> Values:
        """The weights among the arguments may be None, as each part is given its own."""
        return self._graph.begin(*arguments)

    def end(self, values: Values) -> Any:
        return self._graph.end(values)

    def maker_of(self, result: Any) -> int:
        """The number of the part after which this one of `results` is known."""
        tensors = tf.nest.flatten(result, expand_composites=True)
        return max(self._makers[tensor.name] for tensor in tensors)


def _by_turn(
    graph: Subgraphs, cut: Cut, weights: Mapping[str, str]
) -> dict[int, list[tf.Operation]]:
    """Of n blocks, block b has turn b forward and turn 2n - 2 - b backward. The last has one."""
    last = len(cut.stage_of_block) - 1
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
            found[own].append(op)
        turns[op.name] = turn if op in graph.repeated else own
    return found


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
