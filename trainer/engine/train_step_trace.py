"""A model's own `train_step`, as a pure function of its weights and its optimizers' state.

If the batch is cut, each gradient that a tape gives is a global sum, and so is whatever else the
step takes from its rows. The micro-batches give the terms of the sums that they do not need
themselves. The rest of the step needs no rows, and runs once on each copy of the weights.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from trainer.base import graph_internals
from trainer.base.errors import UsageError
from trainer.engine import backward
from trainer.engine.graph import global_sums, op_types
from trainer.engine.graph.global_sums import MARK
from trainer.engine.graph.meetings import Meeting
from trainer.engine.graph.row_split import RowSplit
from trainer.engine.graph.subgraphs import is_shape
from trainer.engine.micro_batch import (
    GlobalPass,
    Inputs,
    MicroBatchFunction,
    OwnUpdate,
    Results,
    Sums,
    tried_on_a_micro_batch,
)
from trainer.engine.model import pure_optimizers, summaries
from trainer.engine.model.weight_scope import WeightScope
from trainer.engine.model.weight_tapes import Request, WeightTapes

METRICS, RATE = "/metrics", "/rate"  # beside the new values of variables


@dataclass
class _Notes:
    """What one pass has shown on its way."""

    rate: Any = None  # of the first optimizer, as the step begins
    requests: list[tuple[Request, Mapping[str, tf.Tensor]]] = field(default_factory=list)


@dataclass(frozen=True)
class TrainStepFunction(MicroBatchFunction):
    _notes: dict[tf.Graph, _Notes] = field(default_factory=dict, init=False)

    def _run(
        self, inputs: Inputs, way: backward.Pass, whole: GlobalPass | None, runs_model: bool = True
    ) -> tuple[Sums, dict[str, Any]]:
        with tf.name_scope("forward"):
            weights = self.network.where_used(inputs.weights)
        meetings: tuple[Meeting, ...] = ()
        if whole is None:
            results = self._forward(inputs, weights, way)
            terms = self._new_values(results, tf.compat.v1.get_default_graph(), weights)
            update = OwnUpdate(_specs(terms), {})
        else:
            results, adder = whole.results, global_sums.Adder(None)
            if runs_model:
                with tried_on_a_micro_batch():
                    self._forward(inputs, weights, way, adder, results.draws.shapes)
            terms, update, meetings = self._divided(inputs, whole, adder)
        if way.foreign(()):
            raise UsageError(
                "The model's `train_step` uses the variables of a SavedModel, which it reads in "
                "place. Return a trainer.Task with its own `loss`."
            )
        found = {
            "loss": results.facts,
            "assigned": tuple(path for path in self.network.weights if path in results.state),
            "foreign": frozenset(),
            "random": results.draws.calls > 0,
            "draws_by_micro_batch": results.draws.by_micro_batch,
            "meetings": meetings,
            "update": update,
        }
        return Sums(terms, {}, {}, tf.zeros([1], tf.float64)), found

    @contextlib.contextmanager
    def _around_the_model(self, scope: WeightScope, is_cut: bool) -> Iterator[None]:
        network, notes = self.network, _Notes(tf.zeros((), tf.float64))
        self._notes[tf.compat.v1.get_default_graph()] = notes
        for optimizer in network.optimizers[:1]:
            with tf.name_scope("update/"):
                notes.rate = tf.cast(optimizer.learning_rate, tf.float64)

        def stand_ins(request: Request) -> Mapping[str, tf.Tensor]:
            """`_divided` puts the sums in their place."""
            *made, _ = tf.identity_n(
                [*(own[0] for own in request.sources.values()), request.target]
            )
            notes.requests.append((request, dict(zip(request.sources, made, strict=True))))
            return notes.requests[-1][1]

        tapes = WeightTapes(scope, network.variables, stand_ins if is_cut else self._gradients)
        with tapes.installed(), pure_optimizers.installed(scope, network.variables.values()):
            yield

    def _gradients(self, request: Request) -> dict[str, tf.Tensor]:
        """Those of this micro-batch's rows. Rows of a table are added up, and made dense."""
        values = [value for own in request.sources.values() for value in own]
        with request.target.graph.name_scope(None):
            found = iter(
                backward.of_graph(
                    self.network, request.target, values, stop_gradients=request.stops
                )
            )
            gradients = {}
            for path, own in request.sources.items():
                reached = [each for each in (next(found) for _ in own) if each is not None]
                with tf.name_scope("backward"), tf.device(reached[0].device if reached else ""):
                    dense = list(map(tf.convert_to_tensor, reached)) or [tf.zeros_like(own[0])]
                    gradients[path] = tf.ensure_shape(sum(dense[1:], dense[0]), own[0].shape)
        return gradients

    def _new_values(
        self, results: Results, graph: tf.Graph, weights: Mapping[str, tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        """Of the variables that the step assigns to, with the metrics and the learning rate."""
        if results.watch.reaches(list(results.state.values())):
            raise UsageError(
                "The model's `train_step` computes a weight from a metric's result, and here a "
                "metric holds only the present batch during a step. Keep that running value in a "
                "weight that is not trainable."
            )
        # Op by op, another step may assign to other variables.
        unchanged = dict(weights) if tf.executing_eagerly() else {}
        return unchanged | results.state | {METRICS: results.metrics, RATE: self._notes[graph].rate}

    def _divided(
        self, inputs: Inputs, whole: GlobalPass, add: global_sums.Adder
    ) -> tuple[dict[str, tf.Tensor], OwnUpdate, tuple[Meeting, ...]]:
        row_split, graph = self._row_split(inputs, whole, add), tf.compat.v1.get_default_graph()
        weight_of: dict[Any, str] = {}  # by the term of its gradient
        for request, stand_ins in self._notes[whole.graph].requests:
            own = functools.cache(functools.partial(self._own_gradients, row_split, request))

            def summed(path: str, own: Any = own) -> tf.Tensor:
                weight_of[own()[path].ref()] = path
                with tf.name_scope("aggregate"):
                    return add(own()[path])

            for path, stand_in in stand_ins.items():
                row_split.define(stand_in, functools.partial(summed, path))
        values = self._new_values(whole.results, whole.graph, {})
        with tf.name_scope("update/"):
            wholes = {name: row_split.whole(value) for name, value in values.items()}
            results = {name: tf.identity(value) for name, value in wholes.items()}
        summaries.write_once(whole.results.summaries, row_split.whole, inputs.number)
        row_split.update_effects()
        if row_split.has_moved_functions:
            self._global_passes.clear()
        global_sums.drop_gradient_functions(graph)
        # Only the lengths of texts can differ between micro-batches.
        if not any(t is not None and t.dtype == tf.string for t in tf.nest.flatten(inputs.rows)):
            _share_open_sizes(results.values(), inputs.number, add)
            global_sums.drop_gradient_functions(graph)

        tail = global_sums.upstream((each.op for each in results.values()), through_marks=False)
        _check_needs_no_rows(results, inputs)
        marks = [op for op in graph.get_operations() if op.type == MARK]
        effects = [op for op in graph.get_operations() if op.op_def.is_stateful]
        on_the_way = global_sums.upstream([*effects, *(m.inputs[0].op for m in marks if m in tail)])
        last = [mark for mark in marks if mark in tail and mark not in on_the_way]
        names, weights = dict[str, tf.Operation](), dict[str, str]()
        for number, mark in enumerate(last):
            path = weight_of.get(mark.inputs[0].ref(), "")
            name = path if path and path not in names else f"sum_{number}"
            names[name] = mark
            weights |= {name: path} if path else {}
        terms = {name: mark.inputs[0] for name, mark in names.items()}
        totals = {name: mark.outputs[0].name for name, mark in names.items()}
        waited = [mark for mark in marks if mark in on_the_way]
        update = OwnUpdate(_specs(terms), weights, results, totals, inputs.step.name, bool(waited))
        return terms, update, _meetings(row_split.meetings, waited, weight_of)

    def _own_gradients(self, row_split: RowSplit, request: Request) -> dict[str, tf.Tensor]:
        """This micro-batch's terms of the gradients that the global trace asked for."""
        target = row_split.term(request.target)
        sources = {p: list(map(row_split.whole, own)) for p, own in request.sources.items()}
        return self._gradients(Request(target, sources, row_split.made_of(request.stops)))


def _specs(tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec(each.shape, each.dtype) for name, each in tensors.items()}


def _share_open_sizes(results: Iterable[tf.Tensor], number: tf.Tensor, add: Any) -> None:
    """What the results take from a size that only a run shows, the first micro-batch hands on."""

    @functools.cache
    def is_of_sizes(op: tf.Operation) -> bool:
        is_pure = op.inputs and not op.op_def.is_stateful and op.type != MARK
        return op.type in ("Const", *op_types.OF_SHAPES) or bool(
            is_pure and all(is_of_sizes(each.op) for each in op.inputs)
        )

    @functools.cache
    def is_open(op: tf.Operation) -> bool:
        if op.type in op_types.OF_SHAPES:
            return not is_shape(op)
        return any(is_open(each.op) for each in op.inputs)

    waiting = [each.op for each in results]
    seen = set(waiting)
    while waiting:
        op = waiting.pop()
        for index, size in enumerate(list(op.inputs)):
            if not is_of_sizes(size.op):
                waiting += [] if size.op in seen or size.op.type == MARK else [size.op]
                seen.add(size.op)
            elif is_open(size.op) and size.shape.is_fully_defined():
                with tf.name_scope("aggregate"):
                    term = tf.cast(size, tf.float64) * tf.cast(number == 0, tf.float64)
                    graph_internals.replace_input(op, index, tf.cast(add(term), size.dtype))


def _check_needs_no_rows(results: Mapping[str, tf.Tensor], inputs: Inputs) -> None:
    """Each copy of the weights computes the results alone, and all must get the same."""
    of_rows = {t.op for t in tf.nest.flatten((inputs.rows, inputs.number)) if t is not None}
    seen, waiting = set(), [(tensor.op, name) for name, tensor in results.items()]
    while waiting:
        op, name = waiting.pop()
        if op in of_rows or op_types.UNSEEDED.match(op.type):
            what = "its metrics" if name == METRICS else name
            cause = "a size that only a run shows" if op in of_rows else "TensorFlow's generator"
            raise UsageError(
                f"The model's `train_step` computes {what} from {cause}, on which the micro-"
                "batches would not agree. Use keras.random and fixed shapes, or one micro-batch."
            )
        if op not in seen and op.type != MARK and not is_shape(op):
            seen.add(op)
            waiting += [(tensor.op, name) for tensor in op.inputs]


def _meetings(
    found: list[Meeting], waited: list[tf.Operation], weight_of: Mapping[Any, str]
) -> tuple[Meeting, ...]:
    """Those that cost more than the sum of the gradients does anyway."""
    costly = [
        each
        for each in found
        if each.kind == "gather" or any(m.name.startswith(f"{each.name}_rows/") for m in waited)
    ]
    terms = [m.inputs[0] for m in waited if m.inputs[0].ref() in weight_of]
    size = sum(term.shape.num_elements() * term.dtype.size for term in terms)
    return (*costly, *([Meeting("sum", "the gradients", "", size)] if terms else []))
