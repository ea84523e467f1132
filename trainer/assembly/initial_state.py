"""Makes the variables that a step needs beside the weights."""

from collections.abc import Mapping

import numpy as np

from trainer.engine.loss.forward import LossFacts
from trainer.engine.model.network import Network
from trainer.engine.optim.groups import Rule
from trainer.engine.state import Copies, Counters, TrainState, new_variable
from trainer.engine.whole_state import WholeState


def initial_state(
    network: Network,
    weights: dict[str, Copies],
    updates: Mapping[str, tuple[Mapping[str, Rule], LossFacts]],
    row_state: Mapping[str, np.ndarray],
    home: str,
    averaged: bool,
    loss_scale: float | None,
    settable_rates: Mapping[str, float],
    whole: WholeState | None,
) -> TrainState:
    """`updates` has each phase by its name, or the only update under the empty name.

    `weights` lacks those that another worker owns.
    """
    # A weight's average follows the last phase that trains it.
    last = {path: name for name, (rules, _) in updates.items() for path in rules if averaged}
    average = {
        path: new_variable(weights[path][0].numpy(), weights[path][0].device, "average")
        for path in last
        if path in weights
    }
    rows = {name: new_variable(value, home, "rows") for name, value in row_state.items()}
    own = {
        name: TrainState(
            weights,
            slots={
                path: rule.optimizer.new_slots(path, network.variables[path], weights[path])
                for path, rule in rules.items()
                if path in weights
            },
            average={path: variable for path, variable in average.items() if last[path] == name},
            rows=rows,
            counters=Counters.new(
                home, loss.tallies.size, len(rules) + len(loss.checks), loss_scale
            ).with_peak(settable_rates.get(name)),
            whole=whole,
        )
        for name, (rules, loss) in updates.items()
    }
    return own.get("") or TrainState(
        weights, {}, average, rows, Counters.new(home, 0, 0, None), own, whole
    )
