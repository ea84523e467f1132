"""Places the weights of a traced step, and decides where its micro-batch is cut."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from trainer.assembly.pipelining import Pipelining
from trainer.assembly.runtime import Runtime
from trainer.assembly.updates import TracedUpdate
from trainer.engine.debug.eager_micro_batch import EagerPass
from trainer.engine.graph import cut, partition
from trainer.engine.graph.cut import Cut
from trainer.engine.graph.partition import Partitioned
from trainer.engine.model.network import Network
from trainer.engine.runtime import placement
from trainer.engine.runtime.weights import WeightReader


@dataclasses.dataclass(frozen=True)
class Placement:
    reader: WeightReader
    in_place: frozenset[str]  # the weights that the micro-batch reads where they live
    looked_up: frozenset[str]  # the other tables of which only rows travel
    cut: Cut | None  # into stages and blocks, or of the backward pass alone
    pipelining: Pipelining | None = None

    def divide(self, traced: Any, compiled: Any = None, optimize: Any = None) -> Partitioned:
        """A micro-batch in its parts."""
        return partition.divided(traced, compiled, optimize, self.cut, self.looked_up)

    def divide_forward(self, traced: Any, compiled: Any = None) -> Partitioned:
        """The same for a function that has no backward pass."""
        return (self.divide if self.pipelining else partition.divided)(traced, compiled)

    def in_shards(self, updates: Sequence[TracedUpdate]) -> list[TracedUpdate]:
        """The same updates, in which each shard is a variable."""
        if (pipelining := self.pipelining) is None:
            return list(updates)
        return [
            TracedUpdate(
                update._replace(network=pipelining.network_of_shards(update.network)),
                dataclasses.replace(chosen, rules=pipelining.rules_of_shards(chosen.rules)),
                traces,
            )
            for update, chosen, traces in updates
        ]


def place(
    runtime: Runtime,
    network: Network,
    updates: Sequence[TracedUpdate],
    tables: frozenset[str],
) -> Placement:
    config, strategy = runtime.config, runtime.strategy
    foreign = frozenset[str]().union(*(each.traces.facts.foreign for each in updates))
    if not runtime.runs_in_blocks:
        weights = placement.place_weights(network, strategy, tables, foreign)
        reader = WeightReader.of_copies(weights, network.scope_of)
        overlapped = _overlap(runtime, network, updates)
        return Placement(reader, tables | foreign, frozenset(), overlapped)
    work = _work(network, updates)
    chosen = cut.into_stages(network, work, config.pipeline, config.pipeline_cuts)
    if config.eager:
        network.run_on(*chosen.devices([devices[0] for devices in strategy.stages]))
    by_phase = [each.optimization.rules for each in updates]
    pipelining = Pipelining.placed(network, strategy, chosen, foreign, by_phase)
    return Placement(pipelining.reader, foreign, tables, chosen, pipelining)


def _overlap(runtime: Runtime, network: Network, updates: Sequence[TracedUpdate]) -> Cut | None:
    """A cut of the backward pass, where summing gradients beside it pays.

    Between logical CPUs a sum takes the cores of the backward pass, and under accumulation only the
    last micro-batch could hide it. In a fixed order, the programs must not depend on the replicas.
    """
    config = runtime.config
    if not runtime.sums_travel or config.grad_accum > 1 or config.eager or runtime.strategy.ordered:
        return None
    for facts in (each.traces.facts for each in updates):
        # A loop and its gradient compile only together.
        if facts.has_global_sums or any(kind.endswith("While") for kind in facts.op_types):
            return None
    return cut.for_overlap(network, _work(network, updates))


def _work(network: Network, updates: Sequence[TracedUpdate]) -> list[cut.Work]:
    """The ops of each update's forward pass."""
    found: list[cut.Work] = []
    for function in (each.traces.by_rows[max(each.traces.by_rows)] for each in updates):
        is_eager = isinstance(function, EagerPass)
        found += function.work if is_eager else cut.work_of(network, function)
    return found
