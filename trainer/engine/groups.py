"""Which optimizer, rate and decay each trainable weight has, by the flags and the task's groups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from trainer.base import patterns
from trainer.base.errors import UsageError, suggest
from trainer.engine.network import Network
from trainer.engine.optimizers import Adam, KerasOptimizer, Momentum, Optimizer
from trainer.task import Group


class OptimizerFlags(NamedTuple):
    optimizer: str | Callable[..., Any]  # a built-in one's name, or the user's function
    momentum: float
    nesterov: bool
    learning_rate: float
    weight_decay: float


@dataclass(frozen=True, eq=False)
class Rule:
    """How the weights of one group are updated."""

    optimizer: Optimizer
    rate_scale: float
    decay: float
    decoupled: bool = False  # whether the decay shrinks the weight, or adds to the gradient
    lazy: bool = False  # whether a table's rows move only in the steps that saw them
    takes_rows: bool = False  # whether it can apply a sparse gradient as it is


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


def rules(groups: Mapping[str, Group], flags: OptimizerFlags) -> dict[str, Rule]:
    made = {id(group): _rule(group, flags) for group in groups.values()}
    return {path: made[id(group)] for path, group in groups.items()}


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


def _rule(group: Group, flags: OptimizerFlags) -> Rule:
    chosen, decay = group.optimizer or flags.optimizer, flags.weight_decay * group.decay_scale
    if callable(chosen):
        return Rule(KerasOptimizer(chosen, flags.learning_rate), group.rate_scale, decay)
    by_name = {"sgd": Momentum(), "momentum": Momentum(flags.momentum, flags.nesterov)}
    return Rule(
        by_name.get(chosen) or Adam(),
        group.rate_scale,
        decay,
        decoupled=chosen == "adamw",
        lazy=chosen == "lazy_adam",
        takes_rows=chosen == "lazy_adam" or (chosen == "sgd" and not decay),
    )
