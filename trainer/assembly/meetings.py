"""Says where a step's micro-batches need each other's rows, and what that costs."""

from collections.abc import Sequence
from typing import Any

from trainer.assembly.experiment import Experiment
from trainer.assembly.updates import TracedUpdate
from trainer.base import console, scopes
from trainer.base.console import plural

_MOST_SHOWN = 5


def listed(experiment: Experiment) -> list[dict[str, Any]]:
    """As audit.json has them. A gradient that passes through one costs as many bytes again."""
    return [
        {
            "kind": each.kind,
            "op": each.op,
            "layer": scopes.origin(each.name).layer,
            "bytes": each.size,
        }
        for facts in experiment.facts
        for each in facts.meetings
    ]


def in_words(meeting: dict[str, Any]) -> str:
    place = f"in {meeting['layer']}" if meeting["layer"] else "outside the layers"
    return f"a {meeting['kind']} of {console.size(meeting['bytes'])} for {meeting['op']} {place}"


def lines(experiment: Experiment) -> list[str]:
    """For the run's overview. There are none if the batch is not cut."""
    split, found = experiment.split, listed(experiment)
    if split.micro_batches == 1:
        return []
    said = [f"the micro-batches share {in_words(each)}" for each in found[:_MOST_SHOWN]]
    if found[_MOST_SHOWN:]:
        said.append(f"and {len(found) - _MOST_SHOWN} more, which `audit` lists")
    rounds = max(each.traces.rounds for each in experiment.updates)
    if rounds and split.grad_accum > 1 and not experiment.pipelining:
        said.append(
            f"so each runs from its start {rounds + 1} times a step, up to the next of those"
        )
    elif rounds:
        said.append(f"so they wait for each other {plural(rounds, 'time')} a step")
    elif found:
        said.append("which they take before the model runs, from the data alone")
    if experiment.xla.eager:
        said.append("under --eager the whole batch goes through the model at once")
    return said + of_batch_norm(experiment.updates)


def of_batch_norm(updates: Sequence[TracedUpdate]) -> list[str]:
    """The line for a batch that is cut, if the model has batch norm that is not synchronised."""
    count = len({path for each in updates for path in each.traces.local_norms()})
    said = f"batch norm ({plural(count, 'layer')}) sees each micro-batch alone"
    return [f"{said}; --sync_batch_norm gives it the whole batch"] if count else []
