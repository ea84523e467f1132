"""Makes a task's evaluator: of its own hooks or, if only its phases have a loss, of each phase."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.assembly import phases
from trainer.assembly.runtime import Runtime
from trainer.data import DataSpec, Split
from trainer.engine.evaluation import Evaluator
from trainer.engine.evaluation_batch import BatchFunction
from trainer.engine.evaluation_programs import BatchHooks, Room
from trainer.engine.graph.cut import Cut
from trainer.engine.loss.objective import Objective
from trainer.engine.loss.task_checks import overrides
from trainer.engine.model.network import Network
from trainer.kernels.choice import Kernels


@dataclass(frozen=True)
class PhaseEvaluator:
    by_phase: Mapping[str, Evaluator]

    def evaluate(
        self,
        split: Split,
        name: str,
        on_batch: Callable[[], None] = lambda: None,
        hooks: BatchHooks | None = None,
    ) -> dict[str, float]:
        found = {
            phase: each.evaluate(split, name, on_batch, hooks)
            for phase, each in self.by_phase.items()
        }
        counts = [figures.pop("examples") for figures in found.values()]
        return {"examples": counts[0]} | phases.named(found)

    def functions_for(self, split: Split) -> list[Any]:
        return [f for each in self.by_phase.values() for f in each.functions_for(split)]


def evaluator_of(
    runtime: Runtime,
    network: Network,
    spec: DataSpec,
    cut: Cut | None = None,
    kernels: Kernels | None = None,
) -> Evaluator | PhaseEvaluator:
    """`kernels` are training's, and so is `cut` if that ran block by block."""
    config, strategy, task = runtime.config, runtime.for_engine().strategy, network.task
    rows = config.batch_size // (strategy.replicas * config.grad_accum)
    # Only GPUs gain enough from compiling to earn back its time.
    compiled = runtime.xla != "off" and all(map(runtime.is_gpu, strategy.devices))
    compiled &= not config.eager
    chosen = kernels or runtime.kernels(network)

    stages = strategy.stages if runtime.runs_in_blocks else None
    is_tight = runtime.runs_in_blocks or bool(config.remat or strategy.store)

    def evaluator(own: Network) -> Evaluator:
        function = BatchFunction(
            own, Objective(own.task, spec), config.seed, config.batch_size, compiled, chosen
        )
        function = dataclasses.replace(function, eager=config.eager, stages=stages, cut=cut)
        return Evaluator(function, strategy, Room(rows, is_tight), config.eval_batch_size)

    if overrides(task, "loss") or not (declared := phases.declared(task)):
        return evaluator(network)
    return PhaseEvaluator(
        {p.name: evaluator(network.for_phase(phases.task_of(task, p), ())) for p in declared}
    )
