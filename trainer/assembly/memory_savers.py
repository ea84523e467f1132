"""Says what `--pipeline`, `--remat`, `sharded` and overlapped sums have made of a model."""

import collections
import math

from trainer.assembly.experiment import Experiment
from trainer.base import console
from trainer.base.console import plural, say
from trainer.engine.state import homes


def show(experiment: Experiment) -> None:
    pipelining, recomputed = experiment.pipelining, experiment.network.recomputed
    if pipelining and pipelining.stages[1:]:
        for number, stage in enumerate(pipelining.cut.stages):
            say(
                f"{f'stage {number}':<8} {', '.join(pipelining.stages[number])}: {stage.in_words}; "
                f"{stage.cost:.0%} of the work, {console.size(stage.weight_bytes)} of weights"
            )
    if experiment.cut and experiment.cut.is_of_backward_pass:
        say(
            f"overlap  the backward pass has {len(experiment.cut.stage_of_block)} parts, and the "
            "gradients of each are summed while the next runs"
        )
    if recomputed:
        say(f"remat    {plural(len(recomputed), 'layer')}: {_some(recomputed)}")
    if pipelining and pipelining.whole:
        say(f"shards   {_of_shards(experiment)}")
    for warning in _warnings(experiment):
        console.warn(warning)


def _of_shards(experiment: Experiment) -> str:
    assert experiment.pipelining
    state, held = experiment.state, collections.Counter[str]()
    for copies in state.variables().values():
        held[homes(copies)[0]] += math.prod(copies[0].shape) * copies[0].dtype.size
    owners = experiment.strategy.workers * len(set(experiment.layout.devices))
    words = (
        f"{plural(owners, 'owner')}, with up to {console.size(max(held.values()))} of state each"
    )
    split = [path for path, own in experiment.pipelining.reader.shards.items() if own[1:]]
    return words + f"; split by rows: {_some(split)}" * bool(split)


def _warnings(experiment: Experiment) -> list[str]:
    stages, accumulated, found = experiment.layout.stages, experiment.split.grad_accum, []
    if stages > 1 and accumulated < stages and not experiment.xla.eager:
        found.append(
            f"With --grad_accum={accumulated}, each of the {stages} stages is idle for "
            f"{(stages - 1) / (accumulated + stages - 1):.0%} of the step. Raise it to "
            f"{4 * stages} or so, for micro-batches that overlap."
        )
    if (
        experiment.pipelining
        and not experiment.xla.eager
        and accumulated > 1
        and any(f.has_global_sums for f in experiment.facts)
    ):
        found.append(
            "The micro-batches wait for each other on their way, so all are in memory at "
            "once, and --grad_accum saves none."
        )
    if experiment.network.recomputed and not any(facts.recomputes for facts in experiment.facts):
        found.append(
            "--remat has no effect: the backward pass needs nothing that its layers compute. Name "
            "layers that are trained, or that come after such."
        )
    return found


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 4 else [*names[:2], "...", names[-1]])
