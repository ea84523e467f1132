"""A step's forward and backward passes, op by op. The user's code is never traced.

With no graph to show where the rows meet, the whole global batch goes through the model at once.
What a trace would show besides is learnt from one run on sample rows.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import eager_internals, internals
from trainer.base.errors import UsageError
from trainer.batching import BatchSplit, Rows
from trainer.data import Examples
from trainer.engine import backward
from trainer.engine.debug import eager_recomputation, non_finite
from trainer.engine.graph import cut, op_types
from trainer.engine.graph.partition import Part, Partitioned
from trainer.engine.graph.subgraphs import Values
from trainer.engine.micro_batch import (
    Inputs,
    MicroBatchFacts,
    MicroBatchFunction,
    Specs,
    Sums,
    TracedMicroBatch,
)
from trainer.engine.model import eager_mode, per_example, recomputation, weight_tapes
from trainer.engine.model.network import Network
from trainer.engine.train_step_trace import METRICS, TrainStepFunction
from trainer.randomness import BatchSlice, LayerDraws

_VARIES = (
    "Under --eager, {} from one step to another, and the step is laid out by a first run on "
    "sample rows. Compute both sides of the branch, and choose between them with `where`."
)


class _Taped(backward.Pass):
    """One pass, which a tape differentiates. The first is not told what is `foreign`."""

    def __init__(
        self,
        network: Network,
        split: BatchSplit,
        foreign: frozenset[str] | None = None,
        idle: Collection[str] = (),
        recomputes: bool = False,
    ) -> None:
        super().__init__(network)
        self._split, self._foreign, self._idle = split, foreign, idle
        self._recomputes, self._has_regions = recomputes, False
        self._idle_values: list[Any] = []
        self.work: list[cut.Work] = []
        self.op_types: list[str] = []
        self.read: dict[int, tf.Variable] = {}

    @contextlib.contextmanager
    def recording(self, weights: Mapping[str, Any], scope: Any) -> Iterator[None]:
        variables = self.network.variables
        layers = self.network.layers.values() if self._split.micro_batches > 1 else ()
        self._idle_values = [weights[path] for path in self._idle]
        self._tape = tf.GradientTape(watch_accessed_variables=False)
        with self._tape, per_example.norms_by_micro_batch(layers, self._split, scope):
            for path in (*backward.differentiable(self.network), *self._idle):
                self._tape.watch(weights[path])
                if isinstance(storage := internals.storage_of(variables[path]), tf.Variable):
                    self._tape.watch(storage)  # a sharded weight has none
            with (
                self._ops_noted(weights) if self._foreign is None else contextlib.nullcontext(),
                recomputation.eagerly_by(self._run_region),
            ):
                yield

    @property
    def could_recompute(self) -> bool:
        """Whether the first pass had regions to recompute, and only ops that can be run again."""
        calls_functions = any(kind.startswith("__") for kind in self.op_types)
        if self._has_regions and (self._foreign or calls_functions):
            self.network.warn(
                "Under --eager, a model with a SavedModel in it keeps all its activations."
            )
            return False
        return self._has_regions

    def _run_region(self, region: Callable[[], Any]) -> Any:
        self._has_regions = True
        tapes = [self._tape, *weight_tapes.open_tapes()]
        return eager_recomputation.run(region, tapes) if self._recomputes else region()

    def foreign(self, tables: Collection[str]) -> frozenset[str]:
        return (self._foreign or frozenset()).difference(tables)

    def gradients(self, loss: tf.Tensor, sources: Mapping[str, Any], in_place: bool) -> list[Any]:
        with tf.name_scope("backward"):
            found, idle = self._tape.gradient(loss, [list(sources.values()), self._idle_values])
        if late := [path for path, each in zip(self._idle, idle, strict=True) if each is not None]:
            raise UsageError(_VARIES.format(f"whether a gradient reaches {late[0]} changes"))
        if tracker := non_finite.TRACKER.get():
            tracker.judge(loss, found)
        return found

    def scaled(self, loss: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        with self._tape:
            return loss * factor

    @contextlib.contextmanager
    def _ops_noted(self, weights: Mapping[str, Any]) -> Iterator[None]:
        paths = {id(weight): path for path, weight in weights.items()}

        def note(op: eager_internals.Op) -> None:
            """Nothing overlaps op by op, so an op weighs what it and its weights take of memory."""
            taken = {paths[id(t)]: t for t in op.inputs if id(t) in paths}
            size = sum(t.shape.num_elements() for t in (*op.outputs, *taken.values()))
            name = f"{tf.get_current_name_scope()}/{op.type}"
            self.work.append(cut.work_of_op(self.network, name, size, taken))
            self.op_types.append(op.type)

        with (
            eager_internals.ops_seen(note),
            eager_internals.variables_seen(lambda each: self.read.update({id(each): each})),
        ):
            yield
        backward.refuse_untracked(self.network, self.read.values())
        variables = self.network.variables.items()
        self._foreign = frozenset(
            p for p, v in variables if id(internals.storage_of(v)) in self.read
        )


@dataclass(frozen=True, kw_only=True)
class EagerPass(Partitioned):
    """Stands where a traced micro-batch would. It takes the rows of the global batch."""

    run: Callable[[Inputs], Sums]
    structured_outputs: Sums  # the specs of the first run's
    variables: list[tf.Variable]  # that it reads itself
    work: Sequence[cut.Work]  # the ops of the first run's forward pass

    @property
    def captured_inputs(self) -> list[tf.Tensor]:
        return [variable.handle for variable in self.variables]

    def __call__(self, inputs: Inputs) -> Sums:
        sums, like = self.run(inputs), self.structured_outputs
        if sums.state.keys() != like.state.keys() or sums.metrics.shape != like.metrics.shape:
            raise UsageError(_VARIES.format("the metrics or the assigned weights change"))
        # A traced branch gives zeros for the weights of the side that is not taken.
        missing = {p: _zeros(spec) for p, spec in like.gradients.items() if p not in sums.gradients}
        return sums._replace(gradients=sums.gradients | missing)

    def zeros(self) -> Sums:
        return tf.nest.map_structure(_zeros, self.structured_outputs._replace(rows={}))

    def values_of(self, sums: Sums) -> Values:
        """What a call holds when its results are these."""
        return dict(zip(tf.nest.flatten(self.results), tf.nest.flatten(sums), strict=True))


@dataclass(frozen=True, kw_only=True)
class EagerMicroBatchFunction(MicroBatchFunction):
    sample: Examples
    row_state: Mapping[str, np.ndarray]
    trainable: Sequence[str] = ()  # before any was found to be idle

    @classmethod
    def of(
        cls, function: MicroBatchFunction, sample: Examples, row_state: Mapping[str, np.ndarray]
    ) -> "EagerMicroBatchFunction":
        names = (each.name for each in dataclasses.fields(function) if each.init)
        fields = {name: getattr(function, name) for name in names}
        trainable = tuple(function.network.trainable)
        kind = _EagerTrainStepFunction if isinstance(function, TrainStepFunction) else cls
        return kind(**fields, sample=sample, row_state=row_state, trainable=trainable)

    def trace(self, specs: Specs, for_xla: bool = False, data_sums: int = 0) -> TracedMicroBatch:
        first = _Taped(self.network, self.split)
        with eager_mode.untraced():
            sums, found = self._run(self._sample_inputs(self._of_global_batch(specs)), first, None)
        found.setdefault("assigned", tuple(p for p in self.network.variables if p in sums.state))
        facts = MicroBatchFacts(
            sparse=frozenset(p for p, g in sums.gradients.items() if _is_sparse(g)),
            captures=False,
            recomputes=first.could_recompute,
            op_count=len(first.op_types),
            op_types=frozenset(first.op_types),
            unseeded=tuple(filter(op_types.UNSEEDED.match, first.op_types)),
            **found,
        )
        keys = [f"result_{n}" for n in range(len(tf.nest.flatten(sums)))]
        function = EagerPass(
            [Part()],
            tf.nest.pack_sequence_as(sums, keys),
            list(self.network.specs(but={*self.tables, *facts.foreign})),
            run=functools.partial(self._pass, facts),
            structured_outputs=tf.nest.map_structure(_spec, sums),
            variables=list(first.read.values()),
            work=first.work,
        )
        return TracedMicroBatch(function, facts)

    def _pass(self, facts: MicroBatchFacts, inputs: Inputs) -> Sums:
        idle = sorted(set(self.trainable).difference(self.network.trainable))
        if tracker := non_finite.TRACKER.get():  # which must see each op once
            tracker.begin(inputs)
        recomputes = facts.recomputes and not tracker
        way = _Taped(self.network, self.split, facts.foreign, idle, recomputes)
        with eager_mode.untraced():
            return self._run(inputs, way, None)[0]

    def _draws(self, inputs: Inputs, part: BatchSlice | None) -> LayerDraws:
        return eager_mode.Draws(functools.partial(self._key, inputs), self.network.warn)

    def _sample_inputs(self, specs: Specs) -> Inputs:
        ids, zero = np.arange(len(self.sample.arrays()[0])), tf.zeros((), tf.int64)
        paths = self.network.specs(but=self.tables)
        rows, state = eager_mode.filled(specs, (Rows(self.sample, ids, ids * 0), self.row_state))
        weights = {path: self.network.variables[path].value.value() for path in paths}
        return Inputs(
            weights, rows, state, zero, zero, tf.ones(()) if self.scales_loss else None, None
        )


@dataclass(frozen=True, kw_only=True)
class _EagerTrainStepFunction(EagerMicroBatchFunction, TrainStepFunction):
    def _pass(self, facts: MicroBatchFacts, inputs: Inputs) -> Sums:
        sums = super()._pass(facts, inputs)
        if tracker := non_finite.TRACKER.get():
            tracker.judge(sums.gradients[METRICS], list(sums.gradients.values()))
        return sums


def _is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def _spec(value: Any) -> tf.TensorSpec:
    """Rows have a first axis of no fixed size."""
    shape = [None, *value.values.shape[1:]] if _is_sparse(value) else value.shape
    return tf.TensorSpec(shape, value.dtype)


def _zeros(spec: tf.TensorSpec) -> Any:
    if spec.shape.is_fully_defined():
        return tf.zeros(spec.shape, spec.dtype)
    return tf.IndexedSlices(tf.zeros([0, *spec.shape[1:]], spec.dtype), tf.zeros([0], tf.int64))
