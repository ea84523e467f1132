"""Puts the norms of each phase's latest update into the words of a record."""

import collections
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.assembly.phases import Update
from trainer.engine.graph import xla
from trainer.engine.model.network import Network
from trainer.engine.optim.norms import PhaseNorms, Wanted
from trainer.strategies.strategy import Strategy


@dataclass(frozen=True)
class NormReader:
    network: Network
    by_phase: Mapping[str, PhaseNorms]
    exchange: Callable[[bytes], list[bytes]] | None  # if other workers own some of the weights

    @classmethod
    def of(
        cls,
        network: Network,
        updates: Sequence[Update],
        plan: xla.Plan,
        by_layer: bool,
        strategy: Strategy,
    ) -> "NormReader":
        by_branch = plan.on_cpus and plan.update_in_xla
        every = {update.name: update.phase.every if update.phase else 1 for update in updates}
        by_phase = {name: PhaseNorms(Wanted(by_layer, n, by_branch)) for name, n in every.items()}
        return cls(network, by_phase, strategy.exchange if strategy.is_sharded else None)

    def expect_end(self, step: int) -> None:
        """Call it before the steps up to this one, whose norms may then be taken."""
        for own in self.by_phase.values():
            for norms in own.parts.values():
                norms.expect_end(step)

    def take(self) -> dict[str, Any]:
        """Of the phases that have run since the last call."""
        found: dict[str, Any] = {}
        for phase, own in self.by_phase.items():
            prefix = f"{phase}_" if phase else ""
            parts = [norms.take() for norms in own.parts.values()]
            if self.exchange:
                messages = self.exchange(json.dumps(parts).encode())
                parts = [part for message in messages for part in json.loads(message)]
            squares = [
                {path: value for part in kind for path, value in part.items()}
                for kind in zip(*filter(None, parts), strict=True)
            ]
            if squares:
                found[f"{prefix}gradient_norm"] = math.sqrt(sum(squares[0].values()))
            if squares[1:]:
                found[f"{prefix}layer_gradient_norms"] = self._by_layer(squares[0])
                found[f"{prefix}layer_update_norms"] = self._by_layer(squares[1])
        return found

    def _by_layer(self, squares: Mapping[str, float]) -> dict[str, float]:
        sums: dict[str, float] = collections.defaultdict(float)
        for path in filter(squares.__contains__, self.network.variables):
            sums[self.network.layer_of(path) or path] += squares[path]
        return {layer: math.sqrt(total) for layer, total in sums.items()}
