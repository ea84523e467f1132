"""Sets a model up to run block by block, as `--pipeline` and `--strategy=sharded` have it."""

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trainer.engine.graph.cut import Cut
from trainer.engine.model.network import Network
from trainer.engine.optim.groups import Rule
from trainer.engine.runtime import placement
from trainer.engine.runtime.part_runner import Stages
from trainer.engine.runtime.weights import WeightReader
from trainer.engine.state import new_variable
from trainer.engine.whole_state import WholeState
from trainer.strategies.sharded import Shard, Sharded
from trainer.strategies.strategy import Strategy


@dataclass(frozen=True)
class Pipelining:
    cut: Cut
    stages: Stages
    reader: WeightReader
    whole: WholeState | None  # under `sharded`

    @classmethod
    def placed(
        cls,
        network: Network,
        strategy: Strategy,
        cut: Cut,
        foreign: Collection[str],
        rules: Sequence[Mapping[str, Rule]],
    ) -> "Pipelining":
        """Moves each weight to its stage, or to its pin. `rules` has those of each phase."""
        if not isinstance(strategy, Sharded):
            weights = placement.place_weights(network, strategy, (), foreign, cut.stage_of)
            return cls(
                cut, strategy.stages, WeightReader.of_copies(weights, network.scope_of), None
            )
        placement.pin_weights(network, (), foreign)
        single = [p for p in network.variables if p in foreign or p in network.variable_pins]
        weights = {path: [network.variables[path].value] for path in single}
        shards = {**WeightReader.of_copies(weights, network.scope_of).shards}
        shards |= _shared_out(network, strategy, cut, single, rules)
        for path in (path for path in network.variables if path not in single):
            value = network.view(path)
            for shard in (each for each in shards[path] if each.worker in (None, strategy.worker)):
                weights[shard.name] = [new_variable(shard.part_of(value), shard.device, path)]
            if path in weights:
                placement.hand_over(network, path, weights[path])
        collectives = strategy.collectives if strategy.workers > 1 else None
        reader = WeightReader(shards, weights, network.scope_of, collectives, strategy.worker)
        return cls(cut, strategy.stages, reader, WholeState(network, shards, strategy))

    def network_of_shards(self, network: Network) -> Network:
        """As the update sees it, with a variable for each shard."""
        shards = self.reader.shards
        names = {path: [shard.name for shard in shards[path]] for path in network.variables}
        return network.in_shards(names, self.reader.variables)

    def rules_of_shards(self, rules: Mapping[str, Rule]) -> dict[str, Rule]:
        return {s.name: rule for path, rule in rules.items() for s in self.reader.shards[path]}


def _shared_out(
    network: Network,
    strategy: Sharded,
    cut: Cut,
    single: Collection[str],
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
        specs = {p: s for p, s in network.specs(but=single).items() if cut.stage_of(p) == stage}
        for shard in strategy.shards(specs, copies, () if network.is_in_use else divisible, stage):
            found[shard.path].append(shard)
    return found
