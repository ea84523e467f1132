"""What a device computes for one batch of an evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import hashing
from trainer.batching import Rows
from trainer.data import Examples
from trainer.engine import compiled, dependence, forward, passes, placement, xla
from trainer.engine.network import Network
from trainer.engine.objective import Objective, Source
from trainer.engine.portion import Portion
from trainer.engine.segments import Segments
from trainer.global_batch import GlobalBatch
from trainer.randomness import LayerDraws

COUNTS = "/counts"  # beside each example's values, one row: `Forward.counts`, or the weights


class Traced(NamedTuple):
    function: Any  # of the weights that go by value, the rows and the mean weights
    facts: forward.LossFacts
    random: bool
    gathers: bool  # whether it looks at its whole batch, as at a global one
    weighing: bool
    pools_rows: bool  # whether anything is computed from all the rows together


@dataclass(frozen=True)
class BatchFunction:
    network: Network
    objective: Objective
    seed: int
    batch_size: int  # of training
    compiled: bool
    cudnn: Sequence[keras.Layer]
    weighted_means: int = 0
    sums: Collection[int] = frozenset()
    joins_rows: bool = False  # whether the size of the batches changes the loss

    def trace(self, like: Examples, rows: int, weighing: bool) -> Traced:
        """With `weighing`, it gives only the weight of each of the loss's weighted means."""
        found: list[Any] = []

        def measure(weights: Mapping[str, tf.Tensor], own: Rows, mean_weights: Any) -> Any:
            draws = LayerDraws(lambda: hashing.combine(hashing.EXAMPLE, self.seed, own.ids[0]))
            portion = Portion(rows, self.batch_size, mean_weights, self.sums)
            whole = GlobalBatch(rows, rows)
            with self.network.tracing(weights, draws, self.cudnn) as scope:
                _, measured, counts, facts = forward.run(
                    self.objective, scope, own, portion, self.seed, False, whole=whole
                )
            found[:] = facts, draws.calls > 0, whole.is_used
            values = measured.values
            if weighing:
                values, counts = {}, [tf.cast(tf.stack(portion.weights), tf.float64)]
            for term in () if weighing else measured.shared:
                values["loss"] += tf.reduce_sum(tf.cast(term, values["loss"].dtype))
            return values | {COUNTS: tf.concat([*counts, tf.zeros([0], tf.float64)], 0)[None]}

        weighed = self.weighted_means and not weighing
        function = tf.function(measure, autograph=False).get_concrete_function(
            self.network.specs(but=placement.tables_in_place(self.network))
            if self.compiled
            else {},
            passes.specs_of(like, rows),
            tf.TensorSpec([self.weighted_means], tf.float64) if weighed else None,
        )
        (facts, random, gathers), tallies = found, found[0].tallies
        pools_rows = (
            any((gathers, facts.terms, facts.weighted_means, tallies.weighted, tallies.stateful))
            or facts.source is Source.KERAS
            or compiled.has_metrics(self.objective.task.model)
        )
        return Traced(function, facts, random, gathers, weighing, pools_rows)

    def informed_by(self, traced: Traced, sample: Examples, chooses_rows: bool) -> "BatchFunction":
        """With what a first trace has shown of the loss."""
        facts, model = traced.facts, self.objective.task.model
        informed = dataclasses.replace(self, weighted_means=facts.weighted_means)
        is_unknown = facts.source is Source.KERAS and not compiled.is_known_by_example(model)
        if not facts.terms and not (is_unknown and chooses_rows):
            return informed
        types = {op.type for op in traced.function.graph.get_operations()}
        probe = dependence.Probe(
            self.network, self.objective, sample, False, dependence.is_repeatable(types)
        )
        terms = probe.terms() if facts.terms else dependence.Terms()
        joins_rows = chooses_rows and (bool(terms.neither) or any(probe.coupled(terms.sums)[1:]))
        return dataclasses.replace(informed, sums=terms.sums, joins_rows=joins_rows)

    def callable(self, traced: Traced) -> Callable[[Rows, Any], dict[str, tf.Tensor]]:
        """What a device calls with its rows and the mean weights."""
        network, function = self.network, traced.function
        weights = {
            path: network.variables[path].value
            for path in function.structured_input_signature[0][0]
        }
        if traced.weighing:
            function = Segments(function)  # which keeps only the ops that lead to the weights
        elif self.compiled:
            reads = any(tensor.dtype == tf.resource for tensor in function.captured_inputs)
            function = xla.Compiler(strict=False).around(
                function, reads or bool(network.layer_pins)
            )
        return functools.partial(function, weights)
