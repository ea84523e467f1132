"""Whether a loop, a branch or a called function keeps the rows of a batch apart.

It does if its graph in the micro-batch's trace needs no change, as micro-batches cannot meet inside
one. Any other gets all the rows.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.base import graph_internals
from trainer.engine.graph.layouts import Layout
from trainer.engine.graph.row_rules import Demand, Flow, RowAxis, Sizes


class NeedsChange(Exception):
    """The micro-batch's trace does not give this tensor as it stands."""


class Argument(NamedTuple):
    whole: tf.Tensor  # in the global trace
    own: Any  # in the micro-batch's, or None if it has another value there
    layout: Layout


class _Result(NamedTuple):
    rows: RowAxis | None
    is_traced: bool


_FUNCTIONS = {"Case": ["branches"], "If": ["then_branch", "else_branch"], "PartitionedCall": ["f"]}


def flow(op: tf.Operation, outer: Any, partition_of: Callable[..., Any]) -> Flow | None:
    """`outer` is the `RowSplit` of the op's graph, and `partition_of` makes those inside."""
    twin = outer.layouts.namesake(op)
    if twin is None or twin.type != op.type or len(twin.inputs) != len(op.inputs):
        return None
    if not all(map(graph_internals.has_graphs, (op, twin))):
        return None
    demands = [_demand(outer, *pair) for pair in zip(op.inputs, twin.inputs, strict=True)]

    def results(attribute: str, given: Sequence[Demand]) -> list[list[_Result]]:
        functions = (graph_internals.functions_of(each, attribute) for each in (op, twin))
        pairs = zip(*functions, strict=True)
        # A gradient that was taken since may have given a function more results.
        return [_results(pair, given, partition_of)[: len(op.outputs)] for pair in pairs]

    if op.type.endswith("While"):
        demands = _steady(op, demands, lambda given: results("body", given)[0])
        is_sound = bool(demands) and results("cond", demands) == [[_Result(None, True)]]
        outputs = [each if isinstance(each, RowAxis) else None for each in demands]
    else:
        attributes = _FUNCTIONS[op.type.removeprefix("Stateless").removeprefix("Stateful")]
        first = 0 if op.type.endswith("Call") else 1  # after what chooses the branch
        demands[:first] = [None] * first
        found, *others = (each for name in attributes for each in results(name, demands[first:]))
        is_sound = all(each == found for each in others) and all(each.is_traced for each in found)
        is_sound &= len(found) == len(op.outputs)
        outputs = [each.rows for each in found]
    if not is_sound or not all(map(outer.layouts.can_cut, op.inputs, demands)):
        return None
    return Flow(demands, outputs) if outer.layouts.twin(op, outputs) else None


def unchanged(tensor: tf.Tensor) -> list[tf.Tensor]:
    """The input of a loop that this output of it is, if the loop only hands it on."""
    if not tensor.op.type.endswith("While"):
        return []
    (body,), index = graph_internals.functions_of(tensor.op, "body"), tensor.value_index
    result = body.outputs[index]
    while result.op.type == "Identity":
        result = result.op.inputs[0]
    return [tensor.op.inputs[index]] if result is body.inputs[index] else []


def _demand(outer: Any, tensor: tf.Tensor, own: tf.Tensor) -> Demand:
    if rows := outer.layouts.rows_like(tensor, own):
        return rows
    # An empty list has the shape of its items, and other integers may be sizes too.
    may_be_sizes = tensor.dtype in (tf.int32, tf.variant) and not outer.layout(tensor).of_data
    return Sizes.AS_TRACED if may_be_sizes and not outer.is_traced(tensor, None, own) else None


def _results(
    graphs: tuple[tf.Graph, tf.Graph], given: Sequence[Demand], partition_of: Callable[..., Any]
) -> list[_Result]:
    whole, own = graphs
    if not len(whole.inputs) == len(own.inputs) == len(given):
        return [_Result(None, False)]
    arguments = [
        Argument(a, b, Layout(demand, of_data=True))
        if isinstance(demand, RowAxis)
        else Argument(a, None if demand else b, Layout())
        for a, b, demand in zip(whole.inputs, own.inputs, given, strict=True)
    ]
    inside = partition_of(graphs, arguments=arguments)
    found = []
    for a, b in zip(whole.outputs, own.outputs, strict=False):
        rows = inside.layout(a).rows
        found.append(_Result(rows, inside.is_traced(a, rows, b)))
    return found


def _steady(
    op: tf.Operation, demands: list[Demand], turn: Callable[[list[Demand]], list[_Result]]
) -> list[Demand]:
    """The layouts of a loop's variables that a turn leaves as they are; none if there are none."""
    kept = [bool(unchanged(each)) for each in op.outputs]
    for _ in range(len(demands) + 1):
        after = turn(demands)
        if len(after) != len(demands):
            break
        wanted = [
            new.rows if new.rows and not is_kept else old
            for old, new, is_kept in zip(demands, after, kept, strict=True)
        ]
        if wanted == demands:
            pairs = zip(demands, after, kept, strict=True)
            return (
                demands if all(is_kept or new == (old, True) for old, new, is_kept in pairs) else []
            )
        demands = wanted
    return []
