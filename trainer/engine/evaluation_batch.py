"""What a device computes for one batch of an evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base import hashing
from trainer.batching import Rows
from trainer.data import Examples
from trainer.engine.graph import cut, partition, xla
from trainer.engine.graph.batch_dependence import Dependence
from trainer.engine.graph.cut import Cut
from trainer.engine.graph.row_split import RowSplit, arguments_of
from trainer.engine.loss import compile_settings, forward, task_batch
from trainer.engine.loss.normalizer import LossNormalizer, Term
from trainer.engine.loss.objective import Objective, Source
from trainer.engine.model import eager_mode
from trainer.engine.model.network import Network
from trainer.engine.runtime import placement
from trainer.engine.runtime.part_runner import run_once
from trainer.engine.runtime.weights import WeightReader
from trainer.global_batch import GlobalBatch
from trainer.kernels.choice import Kernels
from trainer.randomness import BatchSlice, LayerDraws, Shape

COUNTS = "/counts"  # beside each example's values, one row: `Forward.counts`, or the weights


class _Tensors(NamedTuple):
    """Those of a trace that show whether its rows meet."""

    weights: Mapping[str, tf.Tensor]
    rows: Rows
    by_row: list[tf.Tensor]
    terms: list[Term]
    counts: list[tf.Tensor]
    draws: Sequence[Shape]


class TracedBatch(NamedTuple):
    function: Any  # of the weights that go by value, the rows and the mean weights
    facts: forward.LossFacts
    random: bool
    gathers: bool  # whether it looks at its whole batch, as at a global one
    denominators: bool
    pools_rows: bool  # whether anything is computed from all the rows together
    tensors: _Tensors


@dataclass(frozen=True)
class BatchFunction:
    network: Network
    objective: Objective
    seed: int
    batch_size: int  # of training
    compiled: bool
    kernels: Kernels
    weighted_means: int = 0
    sums: Collection[int] = frozenset()
    joins_rows: bool = False  # whether the size of the batches may change a figure
    eager: bool = False
    # The devices of each stage, if it runs block by block. Without a cut, it makes its own.
    stages: Sequence[Sequence[str]] | None = None
    cut: Cut | None = None

    def trace(
        self, like: Examples, rows: int, denominators: bool, part: BatchSlice | None = None
    ) -> TracedBatch:
        """With `denominators`, it gives only that of each of the loss's weighted means."""
        found: list[Any] = []

        def measure(weights: Mapping[str, tf.Tensor], own: Rows, mean_weights: Any) -> Any:
            def key() -> tf.Tensor:
                return hashing.combine(hashing.EXAMPLE, self.seed, own.ids[0])

            draws = (
                eager_mode.Draws(key, self.network.warn) if self.eager else LayerDraws(key, part)
            )
            normalizer = LossNormalizer(rows, self.batch_size, mean_weights, self.sums)
            whole = GlobalBatch(rows, rows)
            with self.network.tracing(weights, draws, self.kernels) as scope:
                _, measured, counts, facts, _ = forward.run(
                    self.objective, scope, own, normalizer, self.seed, False, whole=whole
                )
            values = dict(measured.values)
            by_row = [*values.values(), *normalizer.unreduced]
            tensors = _Tensors(weights, own, by_row, normalizer.terms, counts, draws.shapes)
            found[:] = facts, draws.calls > 0, whole.is_used, tensors
            if denominators:
                values, counts = {}, [tf.cast(tf.stack(normalizer.weights), tf.float64)]
            for term in () if denominators else measured.shared:
                values["loss"] += tf.reduce_sum(tf.cast(term, values["loss"].dtype))
            return values | {COUNTS: tf.concat([*counts, tf.zeros([0], tf.float64)], 0)[None]}

        weighed = self.weighted_means and not denominators
        function: Any
        if self.eager:
            function, ids = eager_mode.untraced()(measure), np.arange(rows)
            first = eager_mode.filled(task_batch.specs_of(like, rows), Rows(like, ids, ids * 0))
            function({}, first, tf.ones([self.weighted_means], tf.float64) if weighed else None)
        else:
            in_place = () if self.stages else placement.tables_in_place(self.network)
            specs = (
                self.network.specs(but=in_place) if self.compiled or self.stages else {},
                task_batch.specs_of(like, rows),
                tf.TensorSpec([self.weighted_means], tf.float64) if weighed else None,
            )
            function = self.kernels.checked(
                lambda: tf.function(measure, autograph=False).get_concrete_function(*specs)
            )
        (facts, random, gathers, tensors), tallies = found, found[0].tallies
        pools_rows = (
            any(
                (
                    gathers,
                    self.joins_rows,
                    facts.terms,
                    facts.weighted_means,
                    tallies.weighted,
                    tallies.stateful,
                )
            )
            or facts.source is Source.KERAS
            or compile_settings.has_metrics(self.objective.task.model)
        )
        return TracedBatch(function, facts, random, gathers, denominators, pools_rows, tensors)

    def informed_by(self, traced: TracedBatch, like: Examples, rows: int) -> "BatchFunction":
        """With what this first trace, beside one of another size, shows of the loss."""
        informed = dataclasses.replace(self, weighted_means=traced.facts.weighted_means)
        if self.eager or traced.gathers or traced.facts.source is Source.STEP:
            return dataclasses.replace(informed, joins_rows=True)
        size = max(rows, 2)  # an axis of one would pass for one that is broadcast
        try:
            whole = (traced if size == rows else self.trace(like, size, False)).tensors
            part = BatchSlice(size + 1, size, lambda: 0, whole.draws)
            own = self.trace(like, size + 1, False, part).tensors
        except Exception:  # a model that is written for one number of rows may fail in any way
            return dataclasses.replace(informed, joins_rows=True)
        sums, joins_rows = _examined(whole, own)
        return dataclasses.replace(informed, sums=sums, joins_rows=joins_rows)

    def callable(self, traced: TracedBatch) -> Callable[[int, Rows, Any], dict[str, tf.Tensor]]:
        """What a replica calls with its number, its rows and the mean weights."""
        network, function = self.network, traced.function
        if self.eager:
            return lambda _, *arguments: function({}, *arguments)
        weights = {path: [variable.value] for path, variable in network.variables.items()}
        reader, parts = WeightReader.of_copies(weights, network.scope_of), self._in_parts(traced)
        return functools.partial(run_once, parts, reader, self.stages)

    def _in_parts(self, traced: TracedBatch) -> partition.Partitioned:
        network, function = self.network, traced.function
        compiler = xla.Compiler(strict=False) if self.compiled else None
        if self.stages:
            work = () if self.cut else cut.work_of(network, function)
            blocks = self.cut or cut.into_stages(network, work, len(self.stages))
            tables = placement.tables_in_place(network)
            return partition.divided(function, compiler, cut=blocks, tables=tables)
        if traced.denominators:
            return partition.divided(function)  # which keeps only the ops that lead to them
        if not compiler:
            return partition.whole(function)
        reads = any(tensor.dtype == tf.resource for tensor in function.captured_inputs)
        if reads or network.layer_pins:
            return partition.divided(function, compiler)
        return compiler.whole(function)


def _examined(whole: _Tensors, own: _Tensors) -> tuple[frozenset[int], bool]:
    """The terms that are sums over the rows, and whether any figure depends on the batches."""
    if any(len(getattr(whole, n)) != len(getattr(own, n)) for n in ("by_row", "terms", "counts")):
        return frozenset(), True
    arguments = arguments_of((whole.rows, own.rows), (whole.weights, own.weights))
    graphs, sizes = zip(
        *((e.rows.ids.graph, e.rows.ids.shape[0]) for e in (whole, own)), strict=True
    )
    found = Dependence(RowSplit(graphs, sizes, arguments))
    sums: dict[int, tf.Tensor] = {}
    is_apart = all(map(found.is_by_row, whole.by_row, own.by_row))
    is_apart &= all(map(found.is_sum, whole.counts, own.counts))
    for number, (term, twin) in enumerate(zip(whole.terms, own.terms, strict=True)):
        if term.holds_others:
            found.take_for_means(sums.values())
        if not found.is_mean(term.value, twin.value):
            if found.is_sum(term.value, twin.value):
                sums[number] = term.value
            else:
                is_apart = False
    return frozenset(sums), not is_apart
