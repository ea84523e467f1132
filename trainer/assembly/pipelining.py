"""Sets a model up to run block by block, as `--pipeline` and `--strategy=sharded` have it."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.base import internals, scopes
from trainer.base.errors import UsageError
from trainer.engine import bucketing, placement
from trainer.engine.block_runner import InBlocks
from trainer.engine.blocks import Blocks
from trainer.engine.cut import Cut
from trainer.engine.fetching import Fetcher
from trainer.engine.groups import Rule
from trainer.engine.network import Network
from trainer.engine.pipeline import result_in
from trainer.engine.state import Copies, TrainState, homes, new_variable
from trainer.engine.whole_state import WholeState
from trainer.strategies.buckets import GRADIENTS, METRICS, ROWS, STATE, Bucket, Member
from trainer.strategies.sharded import Shard, Sharded
from trainer.strategies.strategy import Strategy

# A larger tensor travels alone, as packing it would hold it twice.
_PACKED_BELOW = 1 << 20


@dataclass(frozen=True)
class Pipelining(InBlocks):
    whole: WholeState | None  # under `sharded`

    @classmethod
    def placed(
        cls,
        network: Network,
        strategy: Strategy,
        cut: Cut,
        tables: frozenset[str],
        foreign: Collection[str],
        rules: Sequence[Mapping[str, Rule]],
    ) -> "Pipelining":
        """Moves each weight to its stage. `rules` has those of each phase."""
        if not isinstance(strategy, Sharded):
            weights = placement.place_weights(network, strategy, (), foreign, cut.stage_of)
            return cls(
                cut, tables, Fetcher.of_copies(weights, network.scope_of), strategy.stages, None
            )
        weights = {path: [network.variables[path].value] for path in foreign}
        shards = {**Fetcher.of_copies(weights, network.scope_of).shards}
        shards |= _shared_out(network, strategy, cut, foreign, rules)
        for path in (path for path in network.variables if path not in foreign):
            value = np.asarray(network.variables[path].numpy())
            for shard in (each for each in shards[path] if each.worker in (None, strategy.worker)):
                weights[shard.name] = [new_variable(shard.part_of(value), shard.device, path)]
            if path in weights:
                internals.rehome(network.variables[path], weights[path][0])
        collectives = strategy.collectives if strategy.workers > 1 else None
        fetcher = Fetcher(shards, weights, network.scope_of, collectives, strategy.worker)
        return cls(cut, tables, fetcher, strategy.stages, WholeState(network, shards, strategy))

    @property
    def weights(self) -> dict[str, Copies]:
        return dict(self.fetcher.variables)

    def network_of_shards(self, network: Network) -> Network:
        """As the update sees it, with a variable for each shard."""
        shards = self.fetcher.shards
        names = {path: [shard.name for shard in shards[path]] for path in network.variables}
        return network.in_shards(names, self.fetcher.variables)

    def rules_of_shards(self, rules: Mapping[str, Rule]) -> dict[str, Rule]:
        return {s.name: rule for path, rule in rules.items() for s in self.fetcher.shards[path]}

    def buckets(
        self,
        strategy: Strategy,
        network: Network,
        state: TrainState,
        sizes: Mapping[int, Blocks],
        prefix: str,
    ) -> dict[int, list[Bucket]]:
        """Those that are complete after each part of a micro-batch, by the part's number."""
        blocks, *others = sizes.values()
        outline = [part.outline for part in blocks.parts]
        if any([part.outline for part in other.parts] != outline for other in others):
            raise UsageError(
                "The model computes differently for micro-batches of different sizes, so they "
                "cannot run side by side. Give a --batch_size that replicas x grad_accum divides."
            )
        members: dict[tuple[int, str], list[Member]] = collections.defaultdict(list)
        for kind, name, member in self._members(network, state, blocks.results):
            made = max(
                each.maker_of(result_in(each.results, kind, name)) for each in sizes.values()
            )
            members[made, kind].append(member)
        found: dict[int, list[Bucket]] = collections.defaultdict(list)
        for (number, kind), own in sorted(members.items()):
            found[number] += strategy.packing(kind, _PACKED_BELOW).buckets(kind, own)
        for number, part in enumerate(blocks.parts):
            found[number] += bucketing.of_global_sums(state, part.marks, number)
        counts = collections.Counter[str]()  # so that each has a name of its own

        def numbered(bucket: Bucket) -> Bucket:
            counts[bucket.kind] += 1
            return dataclasses.replace(bucket, number=counts[bucket.kind] - 1, prefix=prefix)

        return {number: list(map(numbered, found[number])) for number in sorted(found)}

    def _members(
        self, network: Network, state: TrainState, results: Any
    ) -> list[tuple[str, str, Member]]:
        """Each with its kind, and its name among the results."""

        def of_weight(shard: Shard, value: Any) -> Member:
            copies = self.fetcher.variables.get(shard.name)
            where, scope = (
                homes(copies) if copies else (shard.device,),
                network.scope_of(shard.name),
            )
            sparse = isinstance(value, tf.IndexedSlices)
            return Member(shard.name, shard.spec, where, scope, None, sparse, shard.worker)

        def of_variable(name: str, spec: tf.TensorSpec, variable: tf.Variable) -> Member:
            return Member(name, spec, homes([variable]), scopes.variable(name))

        found = [
            (kind, path, of_weight(shard, value))
            for kind, values in ((GRADIENTS, results.gradients), (STATE, results.state))
            for path, value in values.items()
            for shard in self.fetcher.shards[path]
        ]
        for name in results.rows:
            variable = state.rows[name]
            found.append(
                (
                    ROWS,
                    name,
                    of_variable(name, tf.TensorSpec(variable.shape, variable.dtype), variable),
                )
            )
        metrics = tf.TensorSpec(results.metrics.shape, tf.float64)
        return [*found, (METRICS, METRICS, of_variable(METRICS, metrics, state.counters.step))]


def _shared_out(
    network: Network,
    strategy: Sharded,
    cut: Cut,
    foreign: Collection[str],
    rules: Sequence[Mapping[str, Rule]],
) -> dict[str, list[Shard]]:
    own = {path: [each[path] for each in rules if path in each] for path in network.variables}
    # A trained weight has a gradient, and most often two slots.
    copies = {path: 1 + 3 * len(its_rules) for path, its_rules in own.items()}
    divisible = {
        path
        for path, variable in network.variables.items()
        if variable.constraint is None and all(rule.optimizer.is_elementwise for rule in own[path])
    }
    found = collections.defaultdict(list)
    for stage in range(len(strategy.stages)):
        specs = {p: s for p, s in network.specs(but=foreign).items() if cut.stage_of(p) == stage}
        for shard in strategy.shards(specs, copies, divisible, stage):
            found[shard.path].append(shard)
    return found
