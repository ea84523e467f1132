"""Traces the micro-batch for each size and each length that a run has."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.base.errors import UsageError
from trainer.data import Examples
from trainer.engine.graph import partition
from trainer.engine.graph.cut import Cut
from trainer.engine.graph.partition import Partitioned
from trainer.engine.loss import task_batch
from trainer.engine.micro_batch import MicroBatchFacts, MicroBatchFunction, Specs
from trainer.engine.model import per_example


@dataclass(frozen=True)
class MicroBatchTraces:
    function: MicroBatchFunction
    sample: Examples  # stored
    row_state: Mapping[str, np.ndarray]
    by_rows: dict[int, Any]  # the concrete function for each size of micro-batch
    before: dict[int, Any]  # and the one that gives its terms of the data's sums, if there are any
    facts: MicroBatchFacts
    # With length buckets, these are the traces of the longest, and it has those of the others.
    length: int | None = None
    shorter: tuple["MicroBatchTraces", ...] = ()

    @property
    def by_length(self) -> dict[int | None, "MicroBatchTraces"]:
        return {each.length: each for each in (self, *self.shorter)}

    @property
    def rounds(self) -> int:
        """How often a micro-batch waits for the others on its way."""
        meets = self.facts.has_global_sums
        return partition.count_rounds(self.by_rows[min(self.by_rows)]) if meets else 0

    @classmethod
    def of(
        cls, function: MicroBatchFunction, sample: Examples, row_state: Mapping[str, np.ndarray]
    ) -> "MicroBatchTraces":
        split = function.split
        traced = {rows: function.trace(_specs(sample, row_state, rows)) for rows in split.sizes}
        facts = traced[min(traced)].facts
        if facts.has_global_sums and facts.unseeded and split.grad_accum > 1:
            raise UsageError(
                f"{facts.unseeded[0]} draws from TensorFlow's own generator, and under "
                "--grad_accum a micro-batch that meets the others runs several times, with other "
                "draws each time. Use keras.random or batch.random."
            )
        by_rows = {rows: each.function for rows, each in traced.items()}
        before = {rows: each.before for rows, each in traced.items() if each.before}
        return cls(function, sample, row_state, by_rows, before, facts)

    def for_sample(self, sample: Examples) -> "MicroBatchTraces":
        """The same loss, traced for examples of other shapes."""
        return self.of(self.function, sample, self.row_state)

    def without_xla(self) -> "MicroBatchTraces":
        """The same loss, with the stock forms of the ops that were made for XLA."""
        function = dataclasses.replace(self.function, kernels=self.function.kernels.without_xla())
        shorter = tuple(each.without_xla() for each in self.shorter)
        traces = self.of(function, self.sample, self.row_state)
        return dataclasses.replace(traces, length=self.length, shorter=shorter)

    def for_xla(self, rows: int) -> Any:
        specs = _specs(self.sample, self.row_state, rows)
        return self.function.trace(specs, True, self.facts.data_sums).function

    def after_sums(self, compiler: Any, cut: Cut | None = None) -> Partitioned | None:
        """The rest of a model's own `train_step`, if the micro-batches leave any."""
        update = self.facts.update
        if update is None or update.results is None:
            return None
        gradients = {update.totals[name]: path for name, path in update.weight_of.items()}
        traced = self.by_rows[min(self.by_rows)]
        return partition.after_sums(traced, update.results, gradients, compiler, cut)

    def local_norms(self) -> list[str]:
        """The paths of the batch norms that take their statistics from one micro-batch."""
        network = self.function.network
        assigning = dict.fromkeys(network.layer_of(path) or "" for path in self.facts.assigned)
        return [path for path in assigning if per_example.is_local_norm(network.layers.get(path))]

    def why_micro_batches_matter(self) -> list[str]:
        """Each reason why the weights depend on the number of micro-batches, beyond rounding."""
        reasons = []
        if norms := self.local_norms():
            others = f" and {len(norms) - 1} more" if len(norms) > 1 else ""
            reasons.append(f"batch norm ({norms[0]}{others}) sees one micro-batch at a time")
        if self.facts.unseeded or self.facts.draws_by_micro_batch:
            reasons.append("some random numbers are drawn for each micro-batch")
        return reasons


def _specs(sample: Examples, row_state: Mapping[str, np.ndarray], rows: int) -> Specs:
    state = {name: task_batch.spec_of(array, rows) for name, array in row_state.items()}
    return task_batch.specs_of(sample, rows), state
