"""How an experiment differs from what the release that wrote format 1 made of the same model."""

from trainer.assembly.experiment import Experiment
from trainer.engine.objective import Source


def in_training(experiment: Experiment) -> list[str]:
    """A sentence for each thing that changes the weights."""
    found = []
    for _, _, traces in experiment.updates:
        loss = traces.facts.loss
        if loss.source is Source.KERAS:
            found.append("the loss is now the one that the model states, not the default one")
        if loss.masked:
            found.append("the loss now leaves out masked positions")
        if traces.function.sums:
            found.append(
                "an `add_loss` that sums over the batch is no longer divided by the towers"
            )
        if loss.called_again:
            found.append(
                "the `add_loss` terms of every call of the model now count, not the last's"
            )
        found += traces.facts.corrections
    return list(dict.fromkeys(found))


def changes_evaluation(experiment: Experiment) -> bool:
    """Whether its loss is on another scale, so that an earlier best value says nothing."""
    return any(facts.loss.shared or facts.loss.masked for facts in experiment.facts)
