"""The group of each trainable weight, and the form of the rule by which it is updated."""

from dataclasses import dataclass

import keras

from trainer.base import patterns
from trainer.base.errors import UsageError, suggest
from trainer.engine.model.network import Network
from trainer.engine.optim.learning_rates import Rate
from trainer.engine.optim.optimizers import Optimizer
from trainer.task import Group


@dataclass(frozen=True, eq=False)
class Rule:
    """How the weights of one group are updated."""

    optimizer: Optimizer
    rate_scale: float
    decay: float
    decoupled: bool = False  # whether the decay shrinks the weight, or adds to the gradient
    lazy: bool = False  # whether a table's rows move only in the steps that saw them
    takes_rows: bool = False  # whether it can apply a sparse gradient as it is
    own_rate: Rate | None = None  # in place of the run's schedule


def assign(network: Network) -> dict[str, Group]:
    """The group of each trainable weight."""
    if not network.trainable:
        raise UsageError(
            "The model has no trainable variable. Make its weights with `add_weight`, in a layer "
            "of the task's model."
        )
    assigned: dict[str, Group] = {}
    for group in network.task.groups():
        if isinstance(group.optimizer, keras.Optimizer):
            raise UsageError(
                "A Group's optimizer is made once for each variable and copy. "
                "Give its class, or a function that takes `learning_rate`."
            )
        matched = _matched(group, network, [p for p in network.trainable if p not in assigned])
        assigned |= dict.fromkeys(matched, group)
    rest = Group("*")
    return {path: assigned.get(path, rest) for path in network.trainable}


def _matched(group: Group, network: Network, paths: list[str]) -> list[str]:
    if callable(group.match):
        return [path for path in paths if group.match(network.variables[path])]
    # A variable's own path comes first. It lacks the models around its layer, in some models.
    for name_of in (str, lambda path: network.layer_of(path) or ""):
        if matched := [p for p in paths if patterns.matches_within(group.match, name_of(p))]:
            return matched
    raise UsageError(
        f"Group({group.match!r}) matches no trainable variable that earlier groups left. "
        f"{suggest(group.match, network.trainable, most=100)}"
    )
