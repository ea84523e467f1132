"""A micro-batch: a pure function from weights and rows to gradients, state and metric sums."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import hashing
from trainer.base.gradients import Gradient
from trainer.batching import Rows
from trainer.data import DataSpec
from trainer.engine import backward, passes
from trainer.engine.network import Network
from trainer.randomness import LayerDraws

_STATEFUL_RANDOM = re.compile(
    r"Random|Multinomial|(Parameterized)?TruncatedNormal|Rng|Stateful(?!Part)"
)


class Inputs(NamedTuple):
    weights: Mapping[str, tf.Tensor | None]  # all but the tables that are read in place
    rows: Rows
    row_state: Mapping[str, tf.Tensor]
    step: tf.Tensor
    number: tf.Tensor  # the micro-batch's
    loss_scale: tf.Tensor | None


class Sums(NamedTuple):
    """What a micro-batch adds to the step."""

    gradients: dict[str, Gradient]
    state: dict[str, tf.Tensor]  # its share of each weight that the forward pass assigns to
    rows: dict[str, tf.Tensor]  # the new state of its own rows
    metrics: tf.Tensor  # its share of the mean loss, and of each metric


@dataclass(frozen=True)
class Facts:
    """What tracing shows of a task."""

    metric_names: tuple[str, ...]
    assigned: tuple[str, ...]  # the weights that the forward pass assigns to
    sparse: frozenset[str]  # the weights whose gradients are rows
    foreign: frozenset[str]  # the weights that a SavedModel's functions read themselves
    captures: bool  # whether it reads any variable or table that is not passed to it
    random: bool  # whether a layer draws random numbers
    op_count: int
    op_types: frozenset[str]
    unseeded: tuple[str, ...]  # ops that draw from a generator with state

    @property
    def depends_on_micro_batches(self) -> bool:
        """Through batch statistics or random layers."""
        return self.random or bool(self.assigned)


class Traced(NamedTuple):
    function: Any  # a concrete function from Inputs to Sums
    facts: Facts


@dataclass(frozen=True)
class MicroBatchFunction:
    network: Network
    spec: DataSpec
    seed: int
    batch_size: int
    augmentation: Sequence[str]
    scales_loss: bool
    tables: Collection[str]  # those that are read in place
    lazy: Collection[str]  # the weights whose gradients must stay sparse
    cudnn: Sequence[keras.Layer]

    def trace(self, specs: tuple[Rows, Mapping[str, Any]], for_xla: bool = False) -> Traced:
        """`specs` are of the rows and their state. A trace serves all micro-batches of its size."""
        rows, row_state = specs
        found: dict[str, Any] = {}

        def micro_batch(inputs: Inputs) -> Sums:
            sums, found["metric_names"], found["foreign"], found["random"] = self._run(inputs)
            return sums

        counter, scale = tf.TensorSpec((), tf.int64), tf.TensorSpec(())
        weights = self.network.specs(but=self.tables)
        function = tf.function(micro_batch, jit_compile=for_xla, autograph=False)
        function = function.get_concrete_function(
            Inputs(weights, rows, row_state, counter, counter, scale if self.scales_loss else None)
        )
        gradients, state, *_ = function.structured_outputs
        operations = list(_operations(function.graph))
        facts = Facts(
            assigned=tuple(path for path in self.network.variables if path in state),
            sparse=frozenset(p for p, g in gradients.items() if isinstance(g, tf.IndexedSlices)),
            captures=any(tensor.dtype == tf.resource for tensor in function.captured_inputs),
            op_count=len(operations),
            op_types=frozenset(kind for _, kind in operations),
            unseeded=tuple(name for name, kind in operations if _STATEFUL_RANDOM.match(kind)),
            **found,
        )
        return Traced(function, facts)

    def _run(self, inputs: Inputs) -> tuple[Sums, tuple[str, ...], frozenset[str], bool]:
        network = self.network
        share = inputs.rows.ids.shape[0] / self.batch_size
        draws = LayerDraws(lambda: _key(self.seed, inputs.step, inputs.number))
        with tf.name_scope("forward"):
            weights = network.where_used(inputs.weights)
        with network.tracing(weights, draws, self.cudnn) as scope:
            before = {path: scope.get_current_value(v) for path, v in network.variables.items()}
            with tf.name_scope("input"):
                batch = passes.to_batch(
                    network.task, inputs.rows, self.seed, True, self.augmentation, inputs.row_state
                )
            with tf.name_scope("forward"):
                values = passes.measure(network.task, self.spec, batch)
                floatx = keras.config.floatx()
                means = {
                    name: tf.reduce_sum(tf.cast(v, floatx)) / self.batch_size
                    for name, v in values.items()
                }
                # By its share of the rows each adds a part, and all add a regulariser once.
                for regulariser in network.task.model.losses:
                    means["loss"] += tf.reduce_sum(tf.cast(regulariser, floatx)) * share
                loss = means["loss"] * inputs.loss_scale if self.scales_loss else means["loss"]
            after = {path: scope.get_current_value(v) for path, v in network.variables.items()}
        foreign = backward.foreign(network, self.tables)
        gradients = backward.gradients_of(
            network, loss, before, {*self.tables, *foreign}, self.lazy
        )

        with tf.name_scope("aggregate"):
            state = {
                path: backward.share_of(network, path, value, share, inputs.number)
                for path, value in after.items()
                if value is not before[path]
            }
            rows = {k: tf.cast(batch.state[k], v.dtype) for k, v in inputs.row_state.items()}
            metrics = tf.cast(tf.stack(list(means.values())), tf.float64)
        for name, value in rows.items():  # a loop that sums them needs their shapes
            value.set_shape(inputs.row_state[name].shape)
        for path, value in state.items():
            value.set_shape(network.variables[path].shape)
        return Sums(gradients, state, rows, metrics), tuple(means), foreign, draws.calls > 0


def _operations(graph: tf.Graph) -> Iterator[tuple[str, str]]:
    """The name and type of every op in a graph and in the functions that it calls."""
    definition = graph.as_graph_def()
    for nodes in (definition.node, *(each.node_def for each in definition.library.function)):
        for node in nodes:
            yield node.name, node.op


def _key(seed: int, step: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    """63 bits that differ for every step of a micro-batch, up to 2**32 steps."""
    return hashing.combine(hashing.MICRO_BATCH, seed, number) // 2 * 2**32 + step % 2**32
