"""A micro-batch: a pure function from weights and rows to gradients, state and metric sums.

The forward pass is written for one device. If the batch is cut, it is also traced on the global
batch, and `graph/partition.py` has the micro-batch compute its part of that.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import graph_nodes, hashing
from trainer.base.errors import UsageError, cause
from trainer.base.gradients import Gradient
from trainer.batching import BatchSplit, Rows
from trainer.engine import backward
from trainer.engine.graph import global_sums, meetings, op_types
from trainer.engine.graph.meetings import Meeting
from trainer.engine.graph.row_split import RowSplit, arguments_of
from trainer.engine.loss import forward
from trainer.engine.loss.normalizer import LossNormalizer
from trainer.engine.loss.objective import Objective
from trainer.engine.loss.stateful_metrics import Watch
from trainer.engine.model import recomputation, summaries, sync_batch_norm
from trainer.engine.model.network import Network
from trainer.engine.model.weight_scope import WeightScope
from trainer.global_batch import Add, GlobalBatch
from trainer.kernels import conv_bias
from trainer.kernels.choice import Kernels
from trainer.randomness import BatchSlice, LayerDraws, Shape, seed_of_phase

Specs = tuple[Rows, Mapping[str, Any]]  # of a micro-batch's rows, and of their state


class Inputs(NamedTuple):
    weights: Mapping[str, tf.Tensor | None]  # all but the tables that are read in place
    rows: Rows
    row_state: Mapping[str, tf.Tensor]
    step: tf.Tensor  # the steps done, or the runs of this phase
    number: tf.Tensor  # the micro-batch's
    loss_scale: tf.Tensor | None
    data_sums: tf.Tensor | None  # see `global_sums.Adder`


class Sums(NamedTuple):
    """What a micro-batch adds to the step."""

    gradients: dict[str, Gradient]
    state: dict[str, tf.Tensor]  # its share of each weight that the forward pass assigns to
    rows: dict[str, tf.Tensor]  # the new state of its own rows
    metrics: tf.Tensor  # its share of the tallies, and then what each check counted


@dataclass(frozen=True)
class OwnUpdate:
    """How a model's own `train_step` gets the new values of its variables.

    `Sums.gradients` then has terms under the names of `sums`. With one micro-batch those are the
    new values themselves. With more, the ops that turn them into `results` are left in the trace.
    """

    sums: Mapping[str, tf.TensorSpec]
    weight_of: Mapping[str, str]  # for each of those that is a weight's gradient
    results: Mapping[str, tf.Tensor] | None = None
    totals: Mapping[str, str] = field(default_factory=dict)  # the tensor's name of each of `sums`
    step: str = ""  # the name of the tensor `Inputs.step`
    waits: bool = False  # whether the micro-batches need any sum on their way


@dataclass(frozen=True)
class MicroBatchFacts:
    """What tracing shows of a task."""

    loss: forward.LossFacts
    assigned: tuple[str, ...]  # the weights that the forward pass assigns to
    sparse: frozenset[str]  # the weights whose gradients are rows
    foreign: frozenset[str]  # the weights that a SavedModel's functions read themselves
    captures: bool  # whether it reads any variable or table that is not passed to it
    random: bool  # whether a layer draws random numbers
    draws_by_micro_batch: bool  # whether another cut of the batch would give other numbers
    recomputes: bool  # whether the backward pass does
    op_count: int
    op_types: frozenset[str]
    unseeded: tuple[str, ...]  # ops that draw from a generator with state
    meetings: tuple[Meeting, ...] = ()
    data_sums: int = 0  # the length of `Inputs.data_sums`
    update: OwnUpdate | None = None  # if the step is a model's own `train_step`

    @property
    def has_global_sums(self) -> bool:
        """Whether the micro-batches wait for each other on their way."""
        return self.update.waits if self.update else global_sums.MARK in self.op_types

    @property
    def metric_count(self) -> int:
        """The length of `Sums.metrics`."""
        return self.loss.tallies.size + len(self.loss.checks)


class TracedMicroBatch(NamedTuple):
    function: Any  # a concrete function from Inputs to Sums
    facts: MicroBatchFacts
    before: Any = None  # one whose `metrics` are its terms of `Inputs.data_sums`, if there are any


class Results(NamedTuple):
    """What a forward pass gives, as if its rows were the whole batch."""

    loss: tf.Tensor
    metrics: tf.Tensor
    state: dict[str, tf.Tensor]
    rows: dict[str, tf.Tensor]
    facts: forward.LossFacts
    draws: LayerDraws
    watch: Watch
    summaries: list[summaries.Summary]  # that are still to be written, if the batch is cut


class GlobalPass(NamedTuple):
    graph: tf.Graph
    inputs: Inputs
    results: Results


class _FailsOnAMicroBatch(Exception):
    """The model is written for the size of the global batch."""


@dataclass(frozen=True)
class MicroBatchFunction:
    network: Network
    objective: Objective
    seed: int
    split: BatchSplit
    augmentation: Sequence[str]
    scales_loss: bool
    tables: Collection[str]  # those that are read in place
    lazy: Collection[str]  # the weights whose gradients must stay sparse
    kernels: Kernels
    synchronized: Sequence[keras.Layer] = ()  # batch norms
    phase: int | None = None  # its number, if the task has several
    _global_passes: dict[str, GlobalPass] = field(default_factory=dict, init=False)

    def trace(self, specs: Specs, for_xla: bool = False, data_sums: int = 0) -> TracedMicroBatch:
        """It serves all micro-batches of its size. `data_sums` saves a trace if it is known."""
        with conv_bias.installed(self.kernels):
            return self._trace_either_way(specs, for_xla, data_sums)

    def _trace_either_way(self, specs: Specs, for_xla: bool, data_sums: int) -> TracedMicroBatch:
        try:
            if self.split.micro_batches > 1:
                self._check_global_batch(specs)
            return self._trace(specs, for_xla, data_sums, runs_model=True)
        except _FailsOnAMicroBatch as error:
            if self.network.recomputed:
                raise UsageError(
                    "The model takes only the global batch, and --remat needs it to take a micro-"
                    "batch too. Drop --remat, or write it for any number of rows. "
                    + cause(error.__cause__ or error)
                ) from None
            return self._trace(specs, for_xla, data_sums, runs_model=False)

    def _check_global_batch(self, specs: Specs) -> None:
        try:
            self._global_pass(specs, True)
        except UsageError:
            raise
        except Exception as error:
            rows = specs[0].ids.shape[0]
            try:
                dataclasses.replace(self, split=BatchSplit(rows, 1, 1))._global_pass(specs, True)
            except Exception:
                raise error from None
            raise UsageError(
                f"The model takes a micro-batch of {rows} rows, and not the global batch of "
                f"{self.split.batch_size}, on which a step is defined. Write it for that size, or "
                f"for any. {cause(error)}"
            ) from None

    def _trace(
        self, specs: Specs, for_xla: bool, data_sums: int, runs_model: bool
    ) -> TracedMicroBatch:
        found: dict[str, Any] = {}

        def micro_batch(whole: GlobalPass | None, inputs: Inputs) -> Sums:
            sums, facts = self._run(inputs, backward.Pass(self.network), whole, runs_model)
            found.clear()
            found.update(facts)
            return sums

        def concrete() -> Any:
            if found:  # the fused attention of the first trace has failed its check
                self._global_passes.clear()
            whole = self._global_pass(specs, runs_model) if self.split.micro_batches > 1 else None
            function = tf.function(
                lambda inputs: micro_batch(whole, inputs), jit_compile=for_xla, autograph=False
            )
            return function.get_concrete_function(self._signature(specs, data_sums))

        function = self.kernels.checked(concrete)
        gradients, state, _, metrics = function.structured_outputs
        if not found:  # it stopped after its forward pass, at sums of the data
            function.graph.control_outputs.clear()  # what the model prints, it prints once
            return self._trace(specs, for_xla, metrics.shape[0], runs_model)._replace(
                before=function
            )
        operations = [(node.name, node.op) for node in graph_nodes.of(function.graph)]
        found.setdefault("assigned", tuple(p for p in self.network.variables if p in state))
        facts = MicroBatchFacts(
            sparse=frozenset(p for p, g in gradients.items() if isinstance(g, tf.IndexedSlices)),
            captures=any(tensor.dtype == tf.resource for tensor in function.captured_inputs),
            recomputes=any(name.startswith(recomputation.SCOPE) for name, _ in operations),
            op_count=len(operations),
            op_types=frozenset(kind for _, kind in operations),
            unseeded=tuple(name for name, kind in operations if op_types.UNSEEDED.match(kind)),
            data_sums=data_sums,
            **found,
        )
        return TracedMicroBatch(function, facts)

    def _run(
        self, inputs: Inputs, way: backward.Pass, whole: GlobalPass | None, runs_model: bool = True
    ) -> tuple[Sums, dict[str, Any]]:
        network, adder = self.network, global_sums.Adder(inputs.data_sums)
        with tf.name_scope("forward"):
            weights = network.where_used(inputs.weights)
        sources = {path: weights.get(path) for path in network.variables}
        row_split = None
        if whole is None:
            results = self._forward(inputs, weights, way)
        else:
            if runs_model:
                with tried_on_a_micro_batch():
                    self._forward(inputs, weights, way, adder, whole.results.draws.shapes)
            row_split = self._row_split(inputs, whole, adder)
            results = _part_of(whole.results, row_split)
            summaries.write_once(results.summaries, row_split.whole, inputs.number)
            row_split.update_effects()
            if row_split.has_moved_functions:
                self._global_passes.clear()
            if (terms := adder.terms_of_data_alone(inputs.weights.values())) is not None:
                return Sums({}, {}, {}, terms), {}
        with tf.name_scope("forward"):
            loss = way.scaled(results.loss, inputs.loss_scale) if self.scales_loss else results.loss
        foreign = way.foreign(self.tables)
        gradients = backward.gradients_of(way, loss, sources, {*self.tables, *foreign}, self.lazy)

        for name, value in results.rows.items():  # a loop that sums them needs their shapes
            value.set_shape(inputs.row_state[name].shape)
        found = {
            "loss": results.facts,
            "foreign": foreign,
            "random": results.draws.calls > 0,
            "draws_by_micro_batch": results.draws.by_micro_batch,
            "meetings": tuple(row_split.meetings) if row_split else (),
        }
        return Sums(gradients, results.state, results.rows, results.metrics), found

    def _forward(
        self,
        inputs: Inputs,
        weights: Mapping[str, tf.Tensor],
        way: backward.Pass,
        add: Add | None = None,
        global_draws: Sequence[Shape] | None = None,
    ) -> Results:
        """`add` is given if the batch is cut, and `global_draws` if these rows are a part of it."""
        network, rows, floatx = self.network, inputs.rows.ids.shape[0], keras.config.floatx()
        batch, part = GlobalBatch(rows, self.split.batch_size), None
        if global_draws is not None:
            batch.start, batch.add = functools.partial(self.split.start, inputs.number), add
            part = BatchSlice(rows, batch.size, batch.start, global_draws)
        draws, unwritten = self._draws(inputs, part), list[summaries.Summary]()
        with contextlib.ExitStack() as stack:
            scope = stack.enter_context(network.tracing(weights, draws, self.kernels, True))
            if network.live_optimizer and network.live_optimizer.count is not None:
                scope.show(network.live_optimizer.count, inputs.step)
            before = {path: scope.get_current_value(v) for path, v in network.variables.items()}
            stack.enter_context(way.recording(before, scope))
            if add:
                stack.enter_context(sync_batch_norm.installed(self.synchronized, add, scope))
                stack.enter_context(summaries.held_back(unwritten))
            stack.enter_context(self._around_the_model(scope, is_cut=add is not None))
            own, measured, counts, facts, watch = forward.run(
                self.objective,
                scope,
                inputs.rows,
                LossNormalizer(rows),
                self._seed(inputs),
                True,
                self.augmentation,
                inputs.row_state,
                batch,
            )
            with tf.name_scope("forward"):
                values = measured.values.items()
                means = {name: tf.reduce_sum(tf.cast(v, floatx)) / rows for name, v in values}
                means |= measured.logs.numbers if measured.logs else {}
                for term in measured.shared:
                    means["loss"] += tf.reduce_sum(tf.cast(term, floatx))
            after = {path: scope.get_current_value(v) for path, v in network.variables.items()}
        with tf.name_scope("aggregate"):
            changed = {path: value for path, value in after.items() if value is not before[path]}
            state = {path: backward.new_state(network, path, v) for path, v in changed.items()}
            kept = {name: tf.cast(own.state[name], v.dtype) for name, v in inputs.row_state.items()}
            metrics = tf.cast(tf.stack(list(means.values())), tf.float64)
            metrics = tf.concat([metrics, *counts], 0) if counts else metrics
        return Results(means["loss"], metrics, state, kept, facts, draws, watch, unwritten)

    def _around_the_model(self, scope: WeightScope, is_cut: bool) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _global_pass(self, specs: Specs, with_kernels: bool) -> GlobalPass:
        """Our kernels' forms need their twins in a micro-batch's trace."""
        specs = self._of_global_batch(specs)
        key = repr((specs, with_kernels))
        function = self if with_kernels else dataclasses.replace(self, kernels=Kernels())

        def forward_pass(inputs: Inputs) -> None:
            with tf.name_scope("forward"):
                weights = self.network.where_used(inputs.weights)
            results = function._forward(inputs, weights, backward.Pass(self.network), tf.identity)
            graph = tf.compat.v1.get_default_graph()
            self._global_passes[key] = GlobalPass(graph, inputs, results)

        if key not in self._global_passes:
            traced = tf.function(forward_pass, autograph=False)
            traced.get_concrete_function(self._signature(specs, 0))
        return self._global_passes[key]

    def _of_global_batch(self, specs: Specs) -> Specs:
        rows = self.split.batch_size
        return tf.nest.map_structure(
            lambda spec: spec and tf.TensorSpec([rows, *spec.shape[1:]], spec.dtype), specs
        )

    def _row_split(self, inputs: Inputs, whole: GlobalPass, add: Add) -> RowSplit:
        split, rows = self.split, inputs.rows.ids.shape[0]
        start = functools.partial(split.start, inputs.number)
        batch = GlobalBatch(rows, split.batch_size, start, add)
        pairs = whole.inputs, inputs
        arguments = arguments_of(
            rows=[(each.rows, each.row_state) for each in pairs],
            weights=[each.weights for each in pairs],
            others=[(each.step, each.number) for each in pairs],
        )
        graphs = whole.graph, tf.compat.v1.get_default_graph()
        micro_batch = meetings.MicroBatch(batch, inputs.number, split.micro_batches)
        return RowSplit(graphs, (split.batch_size, rows), arguments, micro_batch)

    def _seed(self, inputs: Inputs) -> Any:
        return (
            self.seed if self.phase is None else seed_of_phase(self.seed, self.phase, inputs.step)
        )

    def _draws(self, inputs: Inputs, part: BatchSlice | None) -> LayerDraws:
        return LayerDraws(lambda: self._key(inputs), part, self.kernels.on_xla_gpu)

    def _key(self, inputs: Inputs) -> tf.Tensor:
        """63 bits that differ for every step of a run, up to 2**32 steps."""
        return hashing.combine(hashing.STEP, self._seed(inputs)) // 2 * 2**32 + inputs.step % 2**32

    def _signature(self, specs: Specs, data_sums: int) -> Inputs:
        counter = tf.TensorSpec((), tf.int64)
        return Inputs(
            self.network.specs(but=self.tables),
            *specs,
            counter,
            counter,
            tf.TensorSpec(()) if self.scales_loss else None,
            tf.TensorSpec([data_sums], tf.float64) if data_sums else None,
        )


def _part_of(whole: Results, row_split: RowSplit) -> Results:
    return whole._replace(
        loss=row_split.term(whole.loss),
        metrics=row_split.term(whole.metrics),
        state={path: row_split.term(value, exactly=True) for path, value in whole.state.items()},
        rows={name: row_split.rows(value) for name, value in whole.rows.items()},
    )


@contextlib.contextmanager
def tried_on_a_micro_batch() -> Iterator[None]:
    """The same code has just taken the global batch, so an error here comes from the size."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise _FailsOnAMicroBatch from error
