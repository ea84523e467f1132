"""Moves a network's variables to where the strategy and the pins want them."""

from collections.abc import Callable, Collection

import tensorflow as tf

from trainer.base import device_names, internals
from trainer.base.errors import UsageError
from trainer.engine.model.network import Network
from trainer.engine.state import Copies, new_variable
from trainer.strategies.strategy import Strategy

# Passing a table of this size by value, and summing its dense gradient, costs more than a step.
LARGE_TABLE_BYTES = 4 << 20
_LEFT_IN_PLACE_FROM = 1 << 18  # elements


def tables_in_place(network: Network, large_ones: bool = True) -> frozenset[str]:
    """The embedding tables of which only the rows that a step needs should travel."""

    def is_large(path: str) -> bool:
        table = network.variables[path]
        return table.shape.num_elements() * tf.as_dtype(table.dtype).size >= LARGE_TABLE_BYTES

    pinned = network.variable_pins
    return frozenset(p for p in network.tables() if p in pinned or (large_ones and is_large(p)))


def place_tables(network: Network, tables: Collection[str], home: str) -> None:
    """It comes before tracing, as a trace holds on to the variables that it reads in place."""
    for path in tables:
        _move(network, path, network.variable_pins.get(path, home))


def place_weights(
    network: Network,
    strategy: Strategy,
    tables: Collection[str] = (),
    foreign: Collection[str] = (),
    stage_of: Callable[[str], int] = lambda path: 0,
) -> dict[str, Copies]:
    """What is pinned, or is read in place, has one copy under every strategy."""
    single = {*network.variable_pins, *tables, *foreign}
    placed: dict[str, Copies] = {}
    for stage in range(len(strategy.stages)):
        own = (path for path in network.variables if path not in single and stage_of(path) == stage)
        # TensorFlow never gives a host's memory back, so a copy would cost it twice for good.
        own = (
            path for path in own if not _is_large_and_on(network, path, strategy.only_home(stage))
        )
        placed |= strategy.place({p: network.view(p) for p in own}, stage)
    for path, copies in placed.items():
        hand_over(network, path, copies)
    pin_weights(network, tables, foreign)
    return {path: placed.get(path, [v.value]) for path, v in network.variables.items()}


def hand_over(network: Network, path: str, copies: Copies) -> None:
    """Makes the model's variable and the first of these copies one and the same.

    A function that the caller has traced holds the variable's storage. So that is kept if it is on
    the right device, and is else emptied, for the function to fail and not to use old values.
    """
    variable = network.variables[path]
    old = internals.storage_of(variable)
    if network.is_in_use and old.device == copies[0].device:
        copies[0] = old
        return
    internals.rehome(variable, copies[0])
    if network.is_in_use:
        with tf.device(old.device):
            internals.overwrite(old, tf.zeros([0], old.dtype))


def pin_weights(network: Network, tables: Collection[str], foreign: Collection[str]) -> None:
    """Moves the pinned weights to their devices, but for `tables`, which are there already."""
    for path, pin in network.variable_pins.items():
        home = device_names.short(network.variables[path].value.device)
        if path in foreign and pin != home:
            raise UsageError(
                f"--place: {path} belongs to a SavedModel, which stays on {home}. "
                "Pin it there, or not at all."
            )
        if path not in tables:
            _move(network, path, pin)


def _is_large_and_on(network: Network, path: str, device: str | None) -> bool:
    storage = internals.storage_of(network.variables[path])
    is_large = storage.shape.num_elements() >= _LEFT_IN_PLACE_FROM
    return is_large and device_names.short(storage.device) == device


def _move(network: Network, path: str, device: str) -> None:
    variable = network.variables[path]
    if device_names.short(variable.value.device) != device:
        hand_over(network, path, [new_variable(network.view(path), device, path)])
